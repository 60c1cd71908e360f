//! The checks that a request must pass before it is routed.

use super::settings::ServerSettings;
use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{header, uri::Authority};
use bytes::Bytes;
use codec::a2a::Error;
use codec::configure::ConfigureRequest;
use codec::route::{self, MAX_REQUEST_BYTES};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use net::server::Peer;
use std::net::IpAddr;

/// Rejects browser requests to a loopback host, which any web page can make directly or by DNS rebinding.
pub(super) fn check_origin(settings: &ServerSettings, request: &Request) -> Result<(), Error> {
    if !settings.is_loopback_only() {
        return Ok(());
    }
    let is_loopback_host = |host: &header::HeaderValue| {
        Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let name = authority.host().trim_matches(['[', ']']);
            name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        })
    };
    let headers = request.headers();
    if headers.contains_key(header::ORIGIN) || !headers.get(header::HOST).is_none_or(is_loopback_host) {
        let message =
            "without TLS this host accepts no request with an Origin header, or with a Host other than loopback";
        return Err(Error::custom(403, "FOREIGN_ORIGIN", message));
    }
    Ok(())
}

/// Requires a worker's client certificate under TLS, and rejects a request that names another pod's UID.
pub(super) fn check_caller(settings: &ServerSettings, request: &Request) -> Result<(), Error> {
    if settings.tls_dir.is_some() && !request.extensions().get::<Peer>().is_some_and(|peer| peer.has_certificate) {
        return Err(Error::custom(
            401,
            "CLIENT_CERTIFICATE_REQUIRED",
            "this route needs a worker's client certificate",
        ));
    }
    match (&settings.pod_uid, request.headers().get(route::POD_UID_HEADER)) {
        (Some(actual_uid), Some(expected_uid)) if actual_uid != expected_uid => {
            Err(Error::custom(421, "WRONG_POD", "this address now belongs to another pod"))
        }
        _ => Ok(()),
    }
}

pub(super) fn check_token(configure_request: &ConfigureRequest, request: &Request) -> Result<(), Error> {
    let authorization = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let bearer = authorization
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let is_preview = request.uri().path().starts_with(route::PREVIEW_RUNNER);
    let preview_credential = configure_request.config.preview_runner_credential.iter().filter(|_| is_preview);
    let mut accepted_tokens = preview_credential.chain([&configure_request.turn_token]);
    match bearer.is_some_and(|(_, token)| accepted_tokens.any(|secret| secret.matches(token.trim().as_bytes()))) {
        true => Ok(()),
        false => Err(Error::custom(401, "UNAUTHENTICATED", "this route needs the run's turn token as a bearer")),
    }
}

/// Buffers the body within `MAX_REQUEST_BYTES` and `request_timeout`, so that no route acts on a partial request.
pub(super) async fn read_body(settings: &ServerSettings, request: Request) -> Result<Request<Bytes>, Error> {
    let create_size_error =
        || Error::custom(413, "REQUEST_TOO_LARGE", format!("a request has at most {MAX_REQUEST_BYTES} bytes"));
    let (request_parts, body) = request.into_parts();
    if body.size_hint().lower() > MAX_REQUEST_BYTES as u64 {
        return Err(create_size_error());
    }
    match tokio::time::timeout(settings.request_timeout, Limited::new(body, MAX_REQUEST_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(Request::from_parts(request_parts, body.to_bytes())),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(create_size_error()),
        Ok(Err(_)) | Err(_) => Err(Error::custom(408, "REQUEST_INCOMPLETE", "the request's body was incomplete")),
    }
}

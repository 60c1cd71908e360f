//! Authenticates and dispatches requests. All pass the same checks here, so a new route is protected by default.

use super::error::ErrorResponse;
use super::settings::ServerSettings;
use super::{a2a, configure, guard};
use crate::lifecycle::{Host, HostPhase};
use crate::run::ConfiguredRun;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use codec::a2a::Error;
use codec::route;
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use tower::{Service, ServiceExt};

struct Server {
    settings: ServerSettings,
    host: Arc<Host>,
    /// The routes behind the turn token. They exist only once there is a run.
    run_router: OnceLock<Router>,
}

pub(crate) fn build_service(
    settings: ServerSettings,
    host: Arc<Host>,
) -> impl Service<Request, Response = Response, Error = Infallible, Future: Send> + Clone + Send + Sync {
    let server = Arc::new(Server { settings, host, run_router: OnceLock::new() });
    tower::service_fn(move |request| {
        let server = server.clone();
        async move { Ok(server.handle_request(request).await.into_response()) }
    })
}

impl Server {
    async fn handle_request(&self, request: Request) -> Result<Response, ErrorResponse> {
        let host = &self.host;
        guard::check_origin(&self.settings, &request)?;
        if request.uri().path() == route::HEALTH {
            return Ok(report_health(&host.get_phase()));
        }
        guard::check_caller(&self.settings, &request)?;
        if request.uri().path() == route::CONFIGURE && request.method() == Method::POST {
            return Ok(configure::configure_host(&self.settings, host, request).await);
        }
        let run = match host.get_phase() {
            HostPhase::Ready(run) | HostPhase::Draining(run) => run,
            HostPhase::Standby | HostPhase::Configuring(_) => {
                return Err(
                    Error::custom(503, "NOT_CONFIGURED", "this host has no run: send POST /configure first").into()
                );
            }
            HostPhase::Spent(reason) => return Err(Error::custom(503, "HOST_SPENT", reason.get_message()).into()),
        };
        guard::check_token(&run.request, &request)?;
        let request = guard::read_body(&self.settings, request).await?;
        // Nearly every request is a turn, and the router measurably adds to the CPU time of a short one.
        if a2a::is_turn_request(&request) {
            return a2a::stream_turn(&run, request).await;
        }
        let router = self.run_router.get_or_init(|| build_run_router(&run));
        Ok(ServiceExt::<Request>::oneshot(router.clone(), request.map(Into::into)).await.into_response())
    }
}

pub(crate) fn build_run_router(run: &Arc<ConfiguredRun>) -> Router {
    a2a::build_router()
        .merge(configure::build_router())
        .with_state(run.clone())
        .merge(run.build_tool_router())
        .fallback(async || ErrorResponse(Error::custom(404, "NO_SUCH_ROUTE", "this host has no such route")))
        .layer(DefaultBodyLimit::disable())
        .with_state(())
}

/// Standby is healthy, because only a ready pod can be claimed.
fn report_health(phase: &HostPhase) -> Response {
    let (status, state) = match phase {
        HostPhase::Standby | HostPhase::Configuring(_) => (StatusCode::OK, "standby"),
        HostPhase::Ready(_) => (StatusCode::OK, "ready"),
        HostPhase::Draining(_) => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
        HostPhase::Spent(_) => (StatusCode::SERVICE_UNAVAILABLE, "spent"),
    };
    (status, Json(state)).into_response()
}

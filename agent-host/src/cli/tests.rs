//! Tests of a host that is assembled in process.

use super::arguments::HostArguments;
use crate::lifecycle::Host;
use crate::run::ConfiguredRun;
use crate::runtime::{Conversation, Runtime, TurnInput, TurnOutput};
use axum::body::Body;
use axum::http::{Request, header::ALLOW};
use clap::Parser;
use codec::a2a::TaskState;
use codec::configure::ConfigureRequest;
use codec::frame::{self, TurnStreamItem};
use codec::route::{A2A, CONFIGURE, HEALTH};
use codec::{ErrorCode, Event, Failure, HistoryEntry, TurnMessage};
use futures::StreamExt;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::sync::Arc;
use tempfile::TempDir;
use tower::ServiceExt;

async fn configure_run(custom_runtime: Option<Arc<dyn Runtime>>) -> (Arc<ConfiguredRun>, TempDir) {
    let scratch_root = tempfile::tempdir().unwrap();
    let arguments = HostArguments::parse_from(["agent-host", "--scratch-root", scratch_root.path().to_str().unwrap()]);
    let provider = json!({"type": "openai", "baseUrl": "http://127.0.0.1:1", "model": "m"});
    let body = json!({"runId": "r1", "turnBearerToken": "t".repeat(32), "byokProviderConfiguration": provider});
    let request = ConfigureRequest::from_json(body.to_string().as_bytes()).unwrap();
    let run =
        Host::new(arguments.lifecycle.clone(), arguments.build_run_settings(), Default::default(), custom_runtime)
            .unwrap()
            .configure(request)
            .await
            .ok()
            .unwrap();
    (run, scratch_root)
}

/// Streams the prompt back, and then panics if the prompt is "panic".
struct EchoRuntime;

impl Runtime for EchoRuntime {
    fn create_conversation(&self, _: Vec<HistoryEntry>) -> Box<dyn Conversation> {
        Box::new(Self)
    }
}

#[async_trait::async_trait]
impl Conversation for EchoRuntime {
    async fn run_turn(&mut self, turn: TurnInput) -> Result<TurnOutput, Failure> {
        turn.events.emit_delta(&turn.prompt).await;
        assert_ne!(turn.prompt, "panic");
        Ok(TurnOutput { answer: turn.prompt, usage: Default::default() })
    }
}

#[tokio::test]
async fn a_panic_becomes_run_failed_and_the_context_stays_usable() {
    let (run, _scratch_root) = configure_run(Some(Arc::new(EchoRuntime))).await;
    let run_turn = async |prompt: &str| -> Vec<TurnStreamItem> {
        let message = TurnMessage {
            message_id: prompt.into(),
            context_id: "c".into(),
            prompt: prompt.into(),
            ..Default::default()
        };
        let stream = String::from_utf8(run.bridge.stream_turn(message).unwrap().map(Vec::from).concat().await).unwrap();
        stream
            .lines()
            .filter_map(|line| line.strip_prefix("data: "))
            .flat_map(|data| frame::decode_items(data).unwrap())
            .collect()
    };
    let items = run_turn("panic").await;
    let [
        ..,
        TurnStreamItem::Event(delta),
        TurnStreamItem::Event(last_event),
        TurnStreamItem::Status(TaskState::Failed),
    ] = &items[..]
    else {
        panic!("{items:?}")
    };
    let Event::RunFailed(failure) = &last_event.event else { panic!("{last_event:?}") };
    assert_eq!((delta.event.kind(), last_event.sequence), ("agent.message.delta", delta.sequence + 1));
    assert_eq!((&failure.code, failure.retryable), (&ErrorCode::AgentTurnInternalError, true));
    assert_eq!(run_turn("fine").await.pop(), Some(TurnStreamItem::Status(TaskState::Completed)));
}

/// A2A's routes are excluded: its specification fixes them, and most of them are aliases or unsupported.
fn is_compared_route(path: &str) -> bool {
    !path.starts_with(A2A) && !path.starts_with("/.well-known/")
}

#[tokio::test]
async fn the_openapi_document_has_every_route_and_no_other() {
    let (run, _scratch_root) = configure_run(None).await;
    let router = crate::server::build_run_router(&run);

    // `Server::handle_request` serves these two routes outside the router.
    let mut served_routes = BTreeSet::from([format!("GET {HEALTH}"), format!("POST {CONFIGURE}")]);
    // A router exposes its paths only through `Debug`, and their methods only in the `Allow` header of a 405.
    let debug_text = format!("{router:?}");
    let (debug_text, _fallbacks) = debug_text.split_once("fallback_router").unwrap();
    for path in debug_text.split('"').filter(|text| text.starts_with('/') && is_compared_route(text)) {
        let request = Request::trace(path.replace(['{', '}'], "")).body(Body::empty()).unwrap();
        let response = router.clone().oneshot(request).await.unwrap();
        let methods = response.headers()[ALLOW].to_str().unwrap().split(',');
        served_routes.extend(methods.filter(|method| *method != "HEAD").map(|method| format!("{method} {path}")));
    }

    let file = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/contracts/host.openapi.json")).unwrap();
    let document: Value = serde_json::from_slice(&file).unwrap();
    let mut documented_routes = BTreeSet::new();
    for (path, methods) in document["paths"].as_object().unwrap().iter().filter(|(path, _)| is_compared_route(path)) {
        documented_routes
            .extend(methods.as_object().unwrap().keys().map(|method| format!("{} {path}", method.to_uppercase())));
    }
    assert_eq!(served_routes, documented_routes, "list each route in tests/tests/contracts/openapi.rs");
}

//! A scripted model that pods can reach, and the turns that tests run against it.

use std::net::Ipv4Addr;

use codec::{ByokProvider, Event, RunConfig, RunId, Secret, configure::ProviderType};
use testkit::model::{Gate, MODEL_NAME, ModelRequest, Reply, ScriptedModel};
use worker_proxy::{RemoteAgentProxy, Run, Turn};

/// The address at which pods reach the local cluster's node. Tests run in the node's network namespace.
pub const NODE_IP: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 1);

pub async fn start_scripted_model(script: impl Fn(&ModelRequest) -> Reply + Send + Sync + 'static) -> ScriptedModel {
    ScriptedModel::start_at(NODE_IP, axum::Router::new(), script).await
}

/// Starts a model that replies with the last user message.
pub async fn start_echo_model() -> ScriptedModel {
    start_scripted_model(|request| Reply::from_text(request.get_last_user_text())).await
}

pub fn build_config(model: &ScriptedModel, run_id: &str) -> RunConfig {
    let url = model.base_url().parse().unwrap();
    RunConfig::new(parse_run_id(run_id), ByokProvider::new(ProviderType::OpenAi, url, MODEL_NAME, Secret::default()))
}

pub fn parse_run_id(run_id: &str) -> RunId {
    run_id.parse().unwrap()
}

/// Asserts that a turn on `run`, which must use [`start_echo_model`], returns its prompt.
pub async fn assert_turn_succeeds(run: &Run) {
    let turn = RemoteAgentProxy::new(run).turn("ping").await.unwrap();
    assert_eq!(turn.finish().await.unwrap().answer, "ping");
}

/// Reads up to the next text delta, and returns it with its sequence number.
pub async fn read_next_delta(turn: &mut Turn) -> (u64, String) {
    loop {
        let event = turn.next().await.expect("the turn ended without more text").unwrap();
        if let Event::MessageDelta(text) = event.event {
            return (event.sequence, text.delta);
        }
    }
}

/// A turn that has streamed "before", and streams " after" once its gate opens.
pub struct PausedTurn {
    pub turn: Turn,
    pub gate: Gate,
    pub sequence: u64,
}

impl PausedTurn {
    pub async fn start(model: &ScriptedModel, run: &Run) -> Self {
        let gate = Gate::new();
        model.push([Reply::from_text("before").then(Reply::wait_for_gate(&gate)).then(Reply::from_text(" after"))]);
        let mut turn = RemoteAgentProxy::new(run).turn("go").await.unwrap();
        let (sequence, text) = read_next_delta(&mut turn).await;
        assert_eq!(text, "before");
        Self { turn, gate, sequence }
    }

    pub async fn assert_completes(self) {
        self.gate.open();
        assert_eq!(self.turn.finish().await.unwrap().answer, "before after");
    }
}

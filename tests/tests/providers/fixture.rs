//! A host configured with a scripted model, and the results of its turns.

use codec::configure::ProviderType;
use codec::event::{ModelRetry, ToolCall};
use codec::{ByokProvider, RunConfig};
use serde_json::{Value, json};
use testkit::model::{Reply, ScriptedModel, WireFormatKind};
use testkit::{TEST_TIMEOUT, TestHost, collect_turn};
use worker_proxy::{Error, Event, Outcome, RemoteAgentProxy, RunEvent, Turn, TurnRequest};

use crate::copilot;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProviderBackend {
    Native(WireFormatKind),
    AzureV1,
    AzureDeployment,
    Copilot,
}

pub const CHAT_BACKEND: ProviderBackend = ProviderBackend::Native(WireFormatKind::Chat);
pub const RESPONSES_BACKEND: ProviderBackend = ProviderBackend::Native(WireFormatKind::Responses);
pub const ANTHROPIC_BACKEND: ProviderBackend = ProviderBackend::Native(WireFormatKind::Anthropic);
pub const WIRE_FORMAT_BACKENDS: [ProviderBackend; 3] = [CHAT_BACKEND, RESPONSES_BACKEND, ANTHROPIC_BACKEND];

pub struct ProviderFixture {
    pub model: ScriptedModel,
    pub host: TestHost,
    pub agent: RemoteAgentProxy,
}

impl ProviderFixture {
    /// The workspace holds `a.txt` and `b.txt`, which contain "alpha" and "beta".
    pub async fn start(backend: ProviderBackend, flags: &[&str]) -> Self {
        match backend {
            ProviderBackend::Copilot => copilot::start_fixture(flags).await,
            _ => Self::start_with_provider(ScriptedModel::start([]).await, backend, flags, |_| {}).await,
        }
    }

    pub async fn start_with_provider(
        model: ScriptedModel,
        backend: ProviderBackend,
        flags: &[&str],
        customize: impl FnOnce(&mut ByokProvider),
    ) -> Self {
        let format = if let ProviderBackend::Native(format) = backend { format } else { WireFormatKind::Chat };
        let mut provider: ByokProvider =
            serde_json::from_value(model.build_provider_config_for_format(format)).unwrap();
        if matches!(backend, ProviderBackend::AzureV1 | ProviderBackend::AzureDeployment) {
            provider.kind = ProviderType::Azure;
            provider.base_url.set_path("");
            provider.azure_api_version = (backend == ProviderBackend::AzureDeployment).then(|| "2024-10-21".into());
        }
        customize(&mut provider);
        Self::start_with_config(model, flags, |config| config.provider = provider.into()).await.unwrap()
    }

    pub async fn start_with_config(
        model: ScriptedModel,
        flags: &[&str],
        customize: impl FnOnce(&mut RunConfig),
    ) -> Result<Self, Error> {
        let host = TestHost::start_with(flags).await;
        std::fs::write(host.get_workspace_path().join("a.txt"), "alpha").unwrap();
        std::fs::write(host.get_workspace_path().join("b.txt"), "beta").unwrap();
        let mut config = host.build_config(&model);
        customize(&mut config);
        let agent = RemoteAgentProxy::new(&host.configure_run(&config).await?);
        Ok(Self { model, host, agent })
    }

    pub async fn start_turn(&self, request: impl Into<TurnRequest>, replies: impl IntoIterator<Item = Reply>) -> Turn {
        self.model.push(replies);
        self.agent.turn(request).await.unwrap()
    }

    pub async fn run_turn(
        &self,
        request: impl Into<TurnRequest>,
        replies: impl IntoIterator<Item = Reply>,
    ) -> TurnResult {
        TurnResult::collect(self.start_turn(request, replies).await).await
    }
}

pub fn build_read_file_call(path: &str) -> Reply {
    Reply::from_tool_call("read_file", json!({"path": path}))
}

/// The events and the result of a turn that has ended.
#[derive(Debug)]
pub struct TurnResult {
    pub events: Vec<RunEvent>,
    pub result: Result<Outcome, Error>,
}

impl TurnResult {
    pub async fn collect(turn: Turn) -> Self {
        let (events, result) =
            tokio::time::timeout(2 * TEST_TIMEOUT, collect_turn(turn)).await.expect("the turn did not end");
        Self { events, result }
    }

    #[track_caller]
    pub fn get_outcome(&self) -> &Outcome {
        self.result.as_ref().unwrap()
    }

    #[track_caller]
    pub fn get_answer(&self) -> &str {
        &self.get_outcome().answer
    }

    /// Asserts that the last event is `run.failed` with `code`, and returns its payload.
    #[track_caller]
    pub fn assert_failure(&self, code: &str) -> &codec::Failure {
        let Some(Event::RunFailed(failure)) = self.events.last().map(|last_event| &last_event.event) else {
            panic!("{self:?}")
        };
        assert_eq!(failure.code, code, "{failure}");
        failure
    }

    /// Concatenates the message deltas, without the bytes that a retry discarded.
    pub fn get_text(&self) -> String {
        let mut text = String::new();
        for RunEvent { event, .. } in &self.events {
            match event {
                Event::MessageDelta(chunk) => text += &chunk.delta,
                Event::ModelRetry(retry) => text.truncate(text.len() - retry.discarded_bytes as usize),
                _ => {}
            }
        }
        text
    }

    pub fn get_retries(&self) -> Vec<&ModelRetry> {
        self.filter_events(|event| if let Event::ModelRetry(retry) = event { Some(retry) } else { None })
    }

    pub fn get_tool_calls(&self) -> Vec<&ToolCall> {
        self.filter_events(|event| if let Event::ToolCall(call) = event { Some(call) } else { None })
    }

    pub fn get_tool_arguments(&self) -> Vec<Value> {
        self.get_tool_calls().iter().map(|call| call.arguments.parse().unwrap()).collect()
    }

    pub fn get_tool_results(&self) -> Vec<&str> {
        self.filter_events(|event| if let Event::ToolResult(result) = event { Some(&*result.content) } else { None })
    }

    pub fn get_tool_errors(&self) -> Vec<&str> {
        self.filter_events(|event| if let Event::ToolError(error) = event { Some(&*error.error_message) } else { None })
    }

    /// The payload of the `agent.turn.usage` event, which a failed turn has too.
    pub fn get_usage_json(&self) -> Value {
        json!(self.filter_events(|event| if let Event::Usage(usage) = event { Some(usage) } else { None })[0])
    }

    pub fn count_events(&self, kind: &str) -> usize {
        self.events.iter().filter(|event| event.event.kind() == kind).count()
    }

    fn filter_events<'a, T>(&'a self, select: impl Fn(&'a Event) -> Option<T>) -> Vec<T> {
        self.events.iter().filter_map(|event| select(&event.event)).collect()
    }
}

/// Reads the environment `variable`, which a suite script sets to the path of an installed program or file.
pub fn get_suite_env_variable(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run this test through tests/e2e"))
}

/// Returns a free loopback port, for a program that cannot bind port 0 and report the result.
pub fn find_unused_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[track_caller]
pub fn assert_contains(text: &str, substring: &str) {
    assert!(text.contains(substring), "{substring:?} is not in {text:?}");
}

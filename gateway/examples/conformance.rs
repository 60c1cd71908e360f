//! The gateway with scripted turns, as the system under test of the official A2A conformance kit.
//!
//! The kit selects an agent's behaviour by the prefix of a message's id. Routes, identity, Run Control and the
//! store are the real ones. `docs/gateway.md` says how to run it.

use std::time::Duration;

use async_trait::async_trait;
use codec::a2a::{Artifact, Content, Message, Part};
use codec::event::{MessageDelta, QuestionAsked};
use codec::{Event, RunEvent};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::{Mutex, mpsc};
use worker_proxy::engine::{InputReply, TurnExecutor, TurnUpdate};
use worker_proxy::{Error, Outcome};

fn main() -> std::process::ExitCode {
    gateway::main(Some(create_scripted_turn))
}

fn create_scripted_turn(message: &Message) -> Box<dyn TurnExecutor> {
    let (sender, receiver) = mpsc::unbounded_channel();
    Box::new(ScriptedTurn { message_id: message.message_id.clone(), sender, receiver: Mutex::new(receiver) })
}

struct ScriptedTurn {
    message_id: String,
    /// Carries the updates that follow a reply.
    sender: mpsc::UnboundedSender<TurnUpdate>,
    receiver: Mutex<mpsc::UnboundedReceiver<TurnUpdate>>,
}

impl ScriptedTurn {
    fn build_first_updates(&self) -> Vec<TurnUpdate> {
        let is_scenario = |name| self.message_id.contains(name);
        let build_artifact = |content, media_type: &str, filename: &str| {
            let parts = vec![Part { filename: filename.into(), ..Part::new(content, media_type) }];
            let artifact = Artifact { artifact_id: "result".into(), parts, ..Artifact::default() };
            vec![TurnUpdate::Artifact(Box::new(artifact)), build_end_update("")]
        };
        let build_delta = |text: &str| build_event(Event::MessageDelta(MessageDelta { delta: text.into() }));
        match () {
            () if is_scenario("input-required") => vec![build_question()],
            () if is_scenario("artifact-file-url") => {
                build_artifact(Content::Url("http://127.0.0.1/output.txt".into()), "text/plain", "output.txt")
            }
            () if is_scenario("artifact-file") => {
                build_artifact(Content::Raw(b"tck".into()), "text/plain", "output.txt")
            }
            () if is_scenario("artifact-data") => {
                build_artifact(Content::Data(serde_json::json!({"key": "value", "count": 42})), "", "")
            }
            () if is_scenario("artifact-chunked") => {
                vec![build_delta("chunk-1 "), build_delta("chunk-2"), build_end_update("")]
            }
            () if is_scenario("stream-artifact-text") => vec![build_end_update("Streamed text content")],
            () if is_scenario("artifact-text") => vec![build_end_update("Generated text content")],
            () if is_scenario("reject-task") => {
                vec![TurnUpdate::End(Box::new(Err(Error::permanent("rejected", "rejected"))))]
            }
            () => vec![build_end_update("Hello from TCK")],
        }
    }
}

/// A scripted turn is never resumed, so its events need no sequence numbers.
fn build_event(event: Event) -> TurnUpdate {
    TurnUpdate::Event(RunEvent { sequence: 0, event })
}

fn build_question() -> TurnUpdate {
    let request_id = uuid::Uuid::new_v4().to_string();
    build_event(Event::QuestionAsked(QuestionAsked { request_id, question: "And then?".into() }))
}

fn build_end_update(answer: &str) -> TurnUpdate {
    let mut outcome = Outcome::default();
    outcome.answer = answer.into();
    TurnUpdate::End(Box::new(Ok(outcome)))
}

#[async_trait]
impl TurnExecutor for ScriptedTurn {
    fn stream_updates(&self, _: Option<u64>) -> BoxStream<'_, TurnUpdate> {
        let delay = Duration::from_secs(if self.message_id.contains("resubscribe") { 4 } else { 0 });
        let first_updates =
            stream::once(tokio::time::sleep(delay)).flat_map(|()| stream::iter(self.build_first_updates()));
        first_updates.chain(stream::unfold((), async |()| Some((self.receiver.lock().await.recv().await?, ())))).boxed()
    }

    async fn send_reply(&self, _: &str, reply: &InputReply) -> Result<(), Error> {
        let should_ask_again = matches!(reply, InputReply::Answer(text) if text.starts_with("TCK history message"));
        let update = if should_ask_again { build_question() } else { build_end_update("Hello from TCK") };
        self.sender.send(update).map_err(|_| Error::permanent("scenario_over", "the scenario has ended"))
    }

    async fn cancel_turn(&self) -> Result<(), Error> {
        Ok(())
    }
}

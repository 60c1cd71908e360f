//! Calls the gateway with the official Rust SDK and prints the results. Arguments: agent URL, binding.

use std::{error::Error, sync::Arc};

use a2a::{Artifact, Message, Part, Role, SendMessageRequest, StreamResponse, TaskState};
use a2a_client::{A2AClient, A2AClientFactory, Transport, agent_card::AgentCardResolver, auth::AuthInterceptor};
use futures::TryStreamExt;
use serde_json::{from_value, json};

#[derive(Default)]
struct TaskSummary {
    task_id: String,
    state: Option<TaskState>,
    text: String,
}

fn get_artifact_text(artifact: &Artifact) -> String {
    artifact.parts.iter().filter_map(Part::as_text).collect()
}

async fn send_message(
    client: &A2AClient<Box<dyn Transport>>,
    text: &str,
    task_id: Option<String>,
) -> Result<TaskSummary, Box<dyn Error>> {
    let message = Message { task_id, ..Message::new(Role::User, vec![Part::text(text)]) };
    let request = SendMessageRequest { message, configuration: None, metadata: None, tenant: None };
    let (mut stream, mut summary) = (client.send_streaming_message(&request).await?, TaskSummary::default());
    while let Some(event) = stream.try_next().await? {
        match event {
            StreamResponse::Task(task) => {
                let text = task.artifacts.iter().flatten().map(get_artifact_text).collect();
                summary = TaskSummary { task_id: task.id, state: Some(task.status.state), text };
            }
            StreamResponse::StatusUpdate(update) => summary.state = Some(update.status.state),
            StreamResponse::ArtifactUpdate(update) => summary.text += &get_artifact_text(&update.artifact),
            StreamResponse::Message(_) => return Err("every answer should be a task".into()),
        }
    }
    Ok(summary)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, url, binding]: [String; 3] =
        std::env::args().collect::<Vec<_>>().try_into().map_err(|_| "usage: URL BINDING")?;
    let mut card = AgentCardResolver::new(None).resolve(&url).await?;
    card.supported_interfaces.retain(|interface| interface.protocol_binding == binding);
    let bearer = Arc::new(AuthInterceptor::bearer(std::env::var("TOKEN")?));
    let client = A2AClientFactory::builder().with_interceptor(bearer).build().create_from_card(&card).await?;

    let streamed_task = send_message(&client, "stream", None).await?;
    let waiting_task = send_message(&client, "clean up", None).await?;
    let approved_task = send_message(&client, "approve", Some(waiting_task.task_id)).await?;
    let pending_task = send_message(&client, "clean up", None).await?;
    let cancelled_task = client.cancel_task(&from_value(json!({"id": pending_task.task_id}))?).await?;
    let task_list = client.list_tasks(&from_value(json!({}))?).await?;
    let report = json!({
        "card": card.name,
        "streamed": [streamed_task.state, streamed_task.text],
        "waiting": waiting_task.state,
        "approved": [approved_task.state, approved_task.text],
        "cancelled": cancelled_task.status.state,
        "listed": task_list.tasks.iter().map(|task| &task.status.state).collect::<Vec<_>>(),
    });
    println!("{report}");
    Ok(())
}

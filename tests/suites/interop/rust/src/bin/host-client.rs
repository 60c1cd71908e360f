//! Reads a host's card and streams a turn with the official SDK. Arguments: the host's A2A URL and its token.

use a2a::StreamResponse;
use a2a_client::{A2AClientFactory, agent_card::AgentCardResolver, auth::AuthInterceptor};
use futures::TryStreamExt;
use reqwest::header::{AUTHORIZATION, HeaderMap};
use serde_json::json;
use std::sync::Arc;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, url, token] = &std::env::args().collect::<Vec<_>>()[..] else { return Err("expected URL TOKEN".into()) };
    let headers = HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {token}").parse()?)]);
    let card =
        AgentCardResolver::new(Some(reqwest::Client::builder().default_headers(headers).build()?)).resolve(url).await?;
    let factory = A2AClientFactory::builder().with_interceptor(Arc::new(AuthInterceptor::bearer(token))).build();
    let client = factory.create_from_card(&card).await?;

    let setup = json!({"mediaType": "application/x-agentweaver-agent-setup+json", "data": {"modelId": "from-setup"}});
    let message = json!({"messageId": "rust", "role": "ROLE_USER", "parts": [setup, {"text": "Read the note"}]});
    let mut frames = client.send_streaming_message(&serde_json::from_value(json!({"message": message}))?).await?;
    let (mut parts, mut state) = (Vec::new(), None);
    while let Some(frame) = frames.try_next().await? {
        match frame {
            StreamResponse::ArtifactUpdate(update) => parts.extend(update.artifact.parts),
            StreamResponse::StatusUpdate(update) => state = Some(update.status.state),
            StreamResponse::Task(_) | StreamResponse::Message(_) => {}
        }
    }
    println!("{}", json!({"card": card.name, "parts": parts, "state": state}));
    Ok(())
}

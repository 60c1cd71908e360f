//! Databases written by release 0.1.0, read by the current build. `../fixtures/README.md` describes them.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use testkit::model::ModelMessage;

use crate::{harness::*, push::WebhookReceiver};

const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0");

fn read_fixture(name: &str) -> String {
    std::fs::read_to_string(format!("{FIXTURE_DIRECTORY}/{name}")).unwrap()
}

fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Asserts that `actual` equals `expected`, except that its objects may have additional fields.
fn assert_includes(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => {
            for (name, expected) in expected {
                let path = format!("{path}.{name}");
                assert_includes(actual.get(name).unwrap_or_else(|| panic!("{path} is missing")), expected, &path);
            }
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
                assert_includes(actual, expected, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

fn format_token(caller: &str) -> String {
    format!("the-inbound-token-of-the-caller-{caller}")
}

fn build_client(gateway: &Gateway, caller: &str) -> Client {
    gateway.build_client("acme/archive", &format_token(caller))
}

/// A copy of a fixture's database, with the policy and the release file that belong to it.
struct RestoredDatabase {
    deployment: Deployment,
    url: String,
    /// The requests that the released gateway answered, each with its `result`.
    exchanges: Vec<Value>,
}

impl RestoredDatabase {
    async fn from_sqlite() -> Self {
        let deployment = Deployment::new().await;
        deployment.write_file("gateway.db", std::fs::read(format!("{FIXTURE_DIRECTORY}/sqlite.db")).unwrap());
        let url = format!("sqlite://{}", deployment.resolve_path("gateway.db").display());
        Self::new(deployment, url, "sqlite-responses.jsonl").await
    }

    async fn from_postgres() -> Self {
        let url = create_postgres_database().await;
        let database = Self::new(Deployment::new().await, url, "postgres-responses.jsonl").await;
        database.execute_sql(read_fixture("postgres.sql")).await;
        database
    }

    async fn new(mut deployment: Deployment, url: String, responses_file: &str) -> Self {
        let connections = json!({
            "submitter": {"inbound": {"tokenEnv": "SUBMITTER", "scope": "runs:submit"}},
            "approver": {"inbound": {"tokenEnv": "APPROVER", "scope": "runs:approve"}},
            "globex": {"outbound": {"description": "Is never called.", "cardUrl": deployment.model.base_url()}},
        });
        let policy = json!({"tenants": {"acme": {"apiKeyEnv": ["MODEL_KEY"], "connections": connections}}});
        deployment.write_file("policy.yaml", policy.to_string());
        deployment.write_file("releases/archive.yaml", read_fixture("release.yaml"));
        deployment.issue_token("acme", "creates-the-signing-key", "runs:submit").await;
        deployment.env.extend([
            ("A2A_GATEWAY_DATABASE", url.clone()),
            ("SUBMITTER", format_token("submitter")),
            ("APPROVER", format_token("approver")),
        ]);
        Self { deployment, url, exchanges: parse_json_lines(&read_fixture(responses_file)) }
    }

    async fn execute_sql(&self, sql: String) {
        sqlx::any::install_default_drivers();
        let mut connection = AnyConnection::connect(&self.url).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap();
        connection.close().await.unwrap();
    }

    /// The retention of 1,000 years keeps the runs from expiring, whatever the date.
    async fn start_gateway(&self, flags: &str) -> Gateway {
        let serve_command =
            "serve --public-url https://agents.test --policy policy.yaml --signing-key data/signing-key.pem";
        self.deployment.start_gateway(&format!("{serve_command} --retention 365000d {flags}")).await
    }

    async fn read_runs(&self, arguments: &str) -> Vec<Value> {
        parse_json_lines(&self.deployment.run_command(&format!("runs --json {arguments}")).await)
    }

    /// The released gateway's output for `runs --json`.
    fn get_expected_runs(&self) -> &[Value] {
        self.exchanges.iter().find(|exchange| exchange["runs"] == "").unwrap()["result"].as_array().unwrap()
    }
}

/// The pool's host never responds, so the waiting runs keep their state while they are read.
async fn assert_recorded_responses(database: RestoredDatabase) {
    let host = spawn_server(|_| axum::Router::new().fallback(std::future::pending::<()>)).await;
    let pool_flags = database.deployment.configure_fixed_pool(&format!("http://{host}"));
    let gateway = database.start_gateway(&format!("{pool_flags} --owner-timeout 1h")).await;
    // On SQLite, the gateway takes over the waiting runs as it starts, which increments their epochs.
    let get_epochs = |runs: &[Value]| runs.iter().map(|run| run["epoch"].clone()).collect::<Vec<_>>();
    let expected_epochs = get_epochs(database.get_expected_runs());
    assert_eq!(expected_epochs.len(), 8);
    wait_until(async || (get_epochs(&database.read_runs("").await) == expected_epochs).then_some(())).await;

    for exchange in &database.exchanges {
        let (params, expected) = (&exchange["params"], &exchange["result"]);
        if let Some(arguments) = exchange["runs"].as_str() {
            assert_includes(&database.read_runs(arguments).await.into(), expected, &format!("runs {arguments}"));
            continue;
        }
        let [caller, method] = ["caller", "method"].map(|field| exchange[field].as_str().unwrap());
        for client in build_client(&gateway, caller).clone_for_each_binding() {
            let actual = if method == "SubscribeToTask" {
                let stream = client.resume_stream(params, "0").await.read_to_end().await;
                stream.event_ids.iter().zip(&stream.events).map(|pair| json!(pair)).collect()
            } else {
                client.call_method(method, params.clone()).await.unwrap()
            };
            assert_includes(&actual, expected, &format!("{method} {params} over {:?}", client.binding));
        }
    }
    assert_eq!(gateway.fetch_card("acme/archive").await.json::<Value>().await.unwrap()["version"], "1.1.0");
}

/// Checks the takeover of runs whose hosts have terminated, a stored webhook, a follow-up and the release record.
async fn assert_service_continues(database: RestoredDatabase) {
    let deployment = &database.deployment;
    let (receiver, port) = WebhookReceiver::start().await;
    // Points the webhooks at this test's receiver, and resets the rate limit's timestamp from the fixture.
    let webhook = json!({
        "id": "main", "url": format!("http://127.0.0.1:{port}/"), "token": "t", "authentication": {"scheme": "Bearer"},
    });
    let update_sql = format!("UPDATE webhooks SET body = '{webhook}'; UPDATE tenants SET runs_spent_until = 0");
    database.execute_sql(update_sql).await;
    deployment.write_file("releases/next.yaml", deployment.render_release("archive").replace("1.0.0", "2.0.0"));
    let gateway = database.start_gateway("--local-hosts --owner-timeout 2s --allow-push-to 127.0.0.1").await;
    let submitter = build_client(&gateway, "submitter");

    for run in database.get_expected_runs().iter().filter(|run| run["state"] == "WaitingForApproval") {
        let task = submitter.wait_for_state(run, "FAILED").await;
        assert_eq!(task["status"]["message"]["parts"][1]["data"]["retryable"], true);
    }
    assert_eq!(receiver.wait_for_notifications("FAILED").await, ["One moment.", "FAILED"]);
    assert_eq!(receiver.notifications.lock()[0].0["authorization"], "Bearer example-credentials");
    let failed_tasks_page = submitter.call_method("ListTasks", json!({"status": "TASK_STATE_FAILED"})).await.unwrap();
    assert_eq!(failed_tasks_page["totalSize"], 3);

    let follow_up = with_message_field(build_message("follow-up"), "contextId", "context of completed");
    assert_eq!(get_answer(&submitter.send_and_wait(follow_up).await), "You said: follow-up");
    let request = deployment.model.get_last_request();
    assert_eq!(request.get_user_texts(), ["completed", "follow-up"]);
    assert_eq!(request.get_messages()[1], ModelMessage::Assistant("Done: 'a' \"b\" \\ \u{e4} \u{1f980}\n\0.".into()));

    deployment.write_file("releases/archive.yaml", read_fixture("release.yaml").replace("Searches.", "Edited."));
    gateway.wait_for_log("acme/archive 1.1.0 was published with other content").await;
}

#[tokio::test]
async fn a_released_sqlite_database_gives_the_recorded_responses() {
    assert_recorded_responses(RestoredDatabase::from_sqlite().await).await;
}

#[tokio::test]
async fn service_continues_on_a_released_sqlite_database() {
    assert_service_continues(RestoredDatabase::from_sqlite().await).await;
}

#[tokio::test]
async fn the_content_hash_of_a_released_file_is_unchanged() {
    let database = RestoredDatabase::from_sqlite().await;
    let hash = database.get_expected_runs()[0]["releaseHash"].as_str().unwrap();
    let output = database.deployment.run_command("check releases/archive.yaml").await;
    assert_eq!(output, format!("acme/archive 1.1.0 Published {hash}\n"));
}

/// A database stores the checksum of each applied migration, and a gateway refuses to start if one differs.
#[test]
fn the_released_migration_is_unchanged() {
    let checksum = hex::encode(Sha256::digest(include_bytes!("../../../worker-proxy/migrations/0001_runs.sql")));
    assert_eq!(checksum, "bca9d9696db3676c9a94b1daa33ee928d200515ea700f9171b091144a318d9e6");
}

mod postgres {
    use super::*;

    #[tokio::test]
    #[ignore = "run by tests/e2e postgres"]
    async fn a_released_dump_gives_the_recorded_responses() {
        assert_recorded_responses(RestoredDatabase::from_postgres().await).await;
    }

    #[tokio::test]
    #[ignore = "run by tests/e2e postgres"]
    async fn service_continues_on_a_released_dump() {
        assert_service_continues(RestoredDatabase::from_postgres().await).await;
    }
}

//! The files in `docs/contracts`: generated from the types, and true of the real programs.

mod openapi;
mod traffic;

use schemars::generate::SchemaSettings;
use serde_json::json;
use testkit::TestHost;
use testkit::contract::assert_contract_is_current;
use testkit::model::ScriptedModel;

#[test]
fn the_published_event_schema_is_that_of_the_types() {
    let generator = SchemaSettings::draft2020_12().for_serialize().into_generator();
    assert_contract_is_current("run-event.schema.json", generator.into_root_schema_for::<codec::RunEvent>().as_value());
}

#[test]
fn the_published_openapi_document_is_that_of_the_types() {
    assert_contract_is_current("host.openapi.json", &openapi::build_document());
}

#[tokio::test]
async fn a_host_ignores_the_configure_fields_of_a_newer_worker() {
    let (host, model) = (TestHost::start().await, ScriptedModel::start([]).await);
    let mut body = host.build_config_json(&model);
    body["mcpEndpoints"] = json!(["https://broker.example"]);
    body["byokProviderConfiguration"]["azureApiVersions"] = json!(["v1"]);
    let response = host.post_configure(&body).await;
    assert_eq!(response.status().as_u16(), 200, "{}", response.text().await.unwrap());
}

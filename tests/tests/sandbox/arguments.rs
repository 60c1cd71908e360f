//! The schemas of the tools' arguments, and the value formats that they accept.

use serde_json::json;

use crate::fixture::*;

#[tokio::test]
async fn an_integer_argument_may_be_written_as_a_whole_float() {
    let agent = TestAgent::start().await;
    agent.write_file("f", "a\nb\nc\n");
    for (tool, arguments, expected) in [
        ("read_file", json!({"path": "f", "offset": 2.0, "limit": "1.0"}), "b\n[the file goes on"),
        ("glob", json!({"pattern": "*", "max_results": 2.0}), "f"),
        ("grep_search", json!({"pattern": ".", "max_results": 2.0}), "f:2:b\n[there are more than these 2"),
        ("run_command", json!({"command": "true", "timeout_ms": 6e4}), "[exit code 0]"),
    ] {
        assert_contains(agent.call_tool(tool, arguments).await.unwrap(), expected);
    }
    let result = agent.call_tool("read_file", json!({"path": "f", "offset": 2.5})).await;
    assert_contains(result.unwrap_err(), "Invalid arguments");
}

#[tokio::test]
async fn schemas_use_only_the_keywords_that_every_provider_accepts() {
    let agent = TestAgent::start_with(&[], allow_network_and_previews).await;
    agent.call_tool("list_directory", json!({})).await.unwrap();
    let request = agent.model.get_last_request();
    let tools = request.body()["tools"].as_array().unwrap();
    assert_eq!(tools.len(), 16);
    for schema in tools.iter().map(|tool| &tool["function"]["parameters"]) {
        let properties = schema["properties"].as_object().unwrap();
        assert!(schema["required"].is_array() && !properties.is_empty(), "{schema}");
        assert_eq!(*schema, json!({"type": "object", "properties": properties, "required": schema["required"]}));
        for property in properties.values() {
            assert!(["string", "integer", "boolean"].contains(&property["type"].as_str().unwrap()), "{schema}");
            assert!(property.as_object().unwrap().keys().all(|key| key == "type" || key == "description"), "{schema}");
        }
    }
    let read_file_schema = &tools[0]["function"]["parameters"];
    assert_eq!(read_file_schema["required"], json!(["path"]));
    assert_eq!(read_file_schema["properties"]["limit"], json!({"type": "integer", "description": "Number of lines"}));
}

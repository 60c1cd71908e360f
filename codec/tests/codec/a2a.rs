use codec::a2a::{Content, Part, SendMessageRequest, StreamResponse, check_version};
use codec::from_json;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

fn canonicalize<T: Serialize + DeserializeOwned>(value: Value) -> Value {
    json!(from_json::<T>(value.to_string().as_bytes()).unwrap())
}

#[test]
fn any_protojson_spelling_reads_as_the_canonical_one() {
    let non_canonical_request = json!({
        "future": [1], "tenant": null,
        "configuration": {"history_length": "3", "return_immediately": true, "accepted_output_modes": null},
        "message": {"message_id": "m", "context_id": null, "role": 1, "reference_task_ids": ["t"], "parts": [
            {"raw": "-_8", "media_type": "a/b", "text": null}, {"raw": "+/8="}, {"data": null}, {"text": "", "future": 1},
        ]},
    });
    let expected = json!({
        "configuration": {"historyLength": 3, "returnImmediately": true},
        "message": {"messageId": "m", "role": "ROLE_USER", "referenceTaskIds": ["t"], "parts": [
            {"raw": "+/8=", "mediaType": "a/b"}, {"raw": "+/8="}, {"data": null}, {"text": ""},
        ]},
    });
    assert_eq!(canonicalize::<SendMessageRequest>(non_canonical_request), expected);

    let update = json!({"future": 1, "status_update": {"task_id": "t", "status": {"state": 3.0, "timestamp": "2027-01-01T01:00:00+01:00"}}});
    let status = json!({"state": "TASK_STATE_COMPLETED", "timestamp": "2027-01-01T00:00:00Z"});
    assert_eq!(canonicalize::<StreamResponse>(update), json!({"statusUpdate": {"taskId": "t", "status": status}}));
}

#[test]
fn a_part_has_exactly_one_content() {
    assert_eq!(from_json::<Part>(br#"{"url": "u"}"#).unwrap().content, Content::Url("u".into()));
    for invalid_json in [r#"{}"#, r#"{"text": "a", "url": "u"}"#, r#"{"raw": "!"}"#, r#"{"text": "a", "metadata": 1}"#]
    {
        assert!(from_json::<Part>(invalid_json.as_bytes()).is_err(), "{invalid_json}");
    }
}

#[test]
fn the_version_matches_on_major_and_minor() {
    let is_accepted =
        ["1.0", "1.0.1", "1.1", "1.01", "0.3", "", "10"].map(|version| check_version(Some(version)).is_ok());
    assert_eq!(is_accepted, [true, true, false, false, false, false, false]);
}

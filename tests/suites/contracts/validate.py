"""Checks a record of real traffic against docs/contracts, as a worker in another language would read them."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

CONTRACTS_DIRECTORY = Path(__file__).parents[3] / "docs" / "contracts"
OPENAPI_DOCUMENT, EVENT_SCHEMA, RELEASE_SCHEMA = (
    json.loads((CONTRACTS_DIRECTORY / name).read_text())
    for name in ("host.openapi.json", "run-event.schema.json", "release.schema.json")
)
# The event types that the recorded turns must contain, so that the test cannot pass vacuously.
EXPECTED_EVENT_TYPES = {
    *("agent.message.delta", "model.retry", "agent.intent", "sandbox.selected", "run.outcome", "run.degraded"),
    *("tool.call", "tool.result", "tool.error", "tool.approval_required", "tool.approval_resolved"),
    *("agent.question_asked", "agent.question_answered", "agent.turn.usage", "agent.turn.end", "run.failed"),
}


def forbid_unknown_fields(schema: Any) -> Any:
    """Forbids undocumented fields, which a reader must tolerate but our own programs must not send."""
    return {"unevaluatedProperties": False, **schema} if "properties" in schema else schema


COMPONENTS = {
    "schemas": {
        name: forbid_unknown_fields(schema) for name, schema in OPENAPI_DOCUMENT["components"]["schemas"].items()
    }
}


def validate_value(schema: Any, value: Any) -> None:
    Draft202012Validator({**schema, "components": COMPONENTS}).validate(value)


def find_operation(exchange: Any) -> Any:
    method = exchange["method"].lower()
    [operation] = [
        methods[method]
        for path, methods in OPENAPI_DOCUMENT["paths"].items()
        if method in methods and re.fullmatch(path.replace("{id}", "[^/]+"), exchange["path"])
    ]
    return operation


def check_exchange(exchange: Any) -> list[Any]:
    """Validates the request and response of `exchange`, and returns the run events in them."""
    operation, body = find_operation(exchange), exchange["body"]
    assert (body is not None) == ("requestBody" in operation), exchange
    if body is not None:
        request_schema = operation["requestBody"]["content"]["application/json"]["schema"]
        if body:
            validate_value(request_schema, body)
        else:
            assert not Draft202012Validator({**request_schema, "components": COMPONENTS}).is_valid(body)

    responses = operation["responses"]
    content = responses.get(str(exchange["status"]), responses["default"]).get("content")
    if content is None:
        assert exchange["reply"] == "", exchange
        return []
    schema = content[exchange["type"]]["schema"]
    if exchange["type"] != "text/event-stream":
        validate_value(schema, json.loads(exchange["reply"]))
        return []

    parts = list(body["message"]["parts"])
    for data in re.findall(r"^data: (.*)$", exchange["reply"], re.MULTILINE):
        frame = json.loads(data)
        validate_value(schema, frame)
        parts += frame.get("artifactUpdate", {}).get("artifact", {}).get("parts", [])
    data_parts = [part for part in parts if "data" in part]
    for part in data_parts:
        validate_value(operation["x-parts"][part["mediaType"]], part["data"])
    return [part["data"] for part in data_parts if "run-event" in part["mediaType"]]


def main(record: Any) -> None:
    validate(OPENAPI_DOCUMENT)
    for schema in (EVENT_SCHEMA, RELEASE_SCHEMA):
        Draft202012Validator.check_schema(schema)

    events = [event for exchange in record["exchanges"] for event in check_exchange(exchange)]
    path_items = OPENAPI_DOCUMENT["paths"].values()
    operation_ids = {operation["operationId"] for methods in path_items for operation in methods.values()}
    unused_operations = operation_ids - {find_operation(exchange)["operationId"] for exchange in record["exchanges"]}
    assert not unused_operations, f"no request went to {unused_operations}"
    missing_event_types = EXPECTED_EVENT_TYPES - {event["type"] for event in events}
    assert not missing_event_types, f"no turn sent {missing_event_types}"

    validator = Draft202012Validator(EVENT_SCHEMA)
    for event in events:
        validator.validate(event)
        assert not validator.is_valid({**event, "payload": {}}), event
    validator.validate({"sequence": 1.0, "type": "of.a.later.version", "payload": None})

    for case in record["releases"]:
        assert Draft202012Validator(RELEASE_SCHEMA).is_valid(case["release"]) == case["accepted"], case
    print(f"{len(operation_ids)} operations, {len(events)} events and {len(record['releases'])} releases match")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))

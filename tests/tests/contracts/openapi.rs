//! The host's OpenAPI document. Bodies come from the types; routes, statuses and errors are listed here.

use codec::a2a::{self, AgentCard, SendMessageRequest, StreamResponse, Task};
use codec::configure::{ConfigureRequest, ConfigureResponse};
use codec::control::{AnswerRequest, DecisionReply, DecisionRequest, DecisionState};
use codec::control::{McpTokenRenewal, PendingRequests, ScopeRequest};
use codec::{CopilotCredential, RunEvent, RunEventDataPartCodec, TurnSetup, WriteBack, preview, route};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

const JSON_MEDIA_TYPE: &str = "application/json";

struct OpenApiDocument {
    paths: Value,
    /// Generates request schemas, in which a field with a default is optional.
    request_generator: SchemaGenerator,
    /// Generates response schemas, and the schemas of A2A's types in their canonical form.
    response_generator: SchemaGenerator,
}

struct OperationBuilder<'a>(&'a mut Value);

impl OpenApiDocument {
    fn add_request_schema<T: JsonSchema>(&mut self) -> Value {
        self.request_generator.subschema_for::<T>().into()
    }

    fn add_response_schema<T: JsonSchema>(&mut self) -> Value {
        self.response_generator.subschema_for::<T>().into()
    }

    fn add_operation(&mut self, id: &str, method: &str, path: &str, summary: &str) -> OperationBuilder<'_> {
        let entry = &mut self.paths[path][method];
        *entry = json!({"operationId": id, "summary": summary, "parameters": []});
        let operation = OperationBuilder(entry).add_parameter(
            "header",
            route::POD_UID_HEADER,
            "A host with another UID answers 421.",
        );
        let operation = operation.add_response(
            "default",
            "Refused before the route was reached, or by A2A.",
            build_reference("Status"),
        );
        if path.contains("{id}") {
            operation.add_parameter("path", "id", "The id of the task, request or preview.")
        } else {
            operation
        }
    }
}

impl OperationBuilder<'_> {
    fn set_field(self, key: &str, value: Value) -> Self {
        self.0[key] = value;
        self
    }

    fn add_parameter(self, location: &str, name: &str, description: &str) -> Self {
        let required = location == "path" || name == a2a::VERSION_HEADER;
        let parameter = json!({"name": name, "in": location, "required": required, "description": description, "schema": {"type": "string"}});
        self.0["parameters"].as_array_mut().unwrap().push(parameter);
        self
    }

    fn set_body(self, schema: &Value) -> Self {
        self.set_field("requestBody", json!({"required": true, "content": {JSON_MEDIA_TYPE: {"schema": schema}}}))
    }

    fn add_response(self, status: &str, description: &str, schema: Value) -> Self {
        self.add_typed_response(JSON_MEDIA_TYPE, status, description, schema)
    }

    fn add_typed_response(self, media_type: &str, status: &str, description: &str, schema: Value) -> Self {
        self.0["responses"][status] = json!({"description": description, "content": {media_type: {"schema": schema}}});
        self
    }

    fn add_empty_response(self, status: &str, description: &str) -> Self {
        self.0["responses"][status] = json!({"description": description});
        self
    }

    fn add_problem_responses(self, problems: &[(&str, &str)]) -> Self {
        problems.iter().fold(self, |operation, (status, description)| {
            operation.add_response(status, description, build_reference("Problem"))
        })
    }
}

fn build_reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn build_one_of(first: Value, second: Value) -> Value {
    json!({"oneOf": [first, second]})
}

/// Builds an object schema that requires all of `properties`.
fn build_object_schema(properties: Value) -> Value {
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    json!({"type": "object", "required": required, "properties": properties})
}

fn build_type_schema(name: &str) -> Value {
    json!({"type": name})
}

pub fn build_document() -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let (request_generator, response_generator) =
        (settings.clone().into_generator(), settings.for_serialize().into_generator());
    let mut api = OpenApiDocument { paths: json!({}), request_generator, response_generator };
    for add_routes in [add_lifecycle_routes, add_turn_routes, add_decision_routes, add_preview_routes] {
        add_routes(&mut api);
    }
    let mut schemas = build_error_schemas(api.add_response_schema::<DecisionState>());
    for (name, schema) in [api.request_generator, api.response_generator]
        .iter_mut()
        .flat_map(|generator| generator.take_definitions(true))
    {
        let previous_schema = schemas.insert(name.clone(), schema.clone());
        assert!(previous_schema.is_none_or(|previous_schema| previous_schema == schema), "{name} has two forms");
    }
    schemas.sort_keys();
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Turnbridge agent host",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "One pod's routes. docs/protocol.md has their order, guarantees and limits.",
        },
        "servers": [{"url": "https://agent-host:8088", "description": "Use the pod's address, and verify this name."}],
        "security": [{"workerCertificate": [], "turnToken": []}],
        "paths": api.paths,
        "components": {
            "securitySchemes": {
                "workerCertificate": {"type": "mutualTLS", "description": "Needed by a host that has --tls-dir."},
                "turnToken": {"type": "http", "scheme": "bearer", "description": "The turnBearerToken of /configure."},
            },
            "schemas": schemas,
        },
    })
}

fn build_error_schemas(state: Value) -> Map<String, Value> {
    let string_schema = build_type_schema("string");
    let detail = build_object_schema(json!({"@type": string_schema, "reason": string_schema, "domain": string_schema}));
    let details = json!({"type": "array", "items": detail});
    let status = build_object_schema(
        json!({"code": build_type_schema("integer"), "status": string_schema, "message": string_schema, "details": details}),
    );
    let mut problem = build_object_schema(json!({"error": string_schema, "message": string_schema}));
    (problem["properties"]["retryable"], problem["properties"]["state"]) = (build_type_schema("boolean"), state);
    Map::from_iter([("Status".into(), build_object_schema(json!({"error": status}))), ("Problem".into(), problem)])
}

fn add_lifecycle_routes(api: &mut OpenApiDocument) {
    api.add_operation("health", "get", route::HEALTH, "Readiness, not liveness")
        .set_field("security", json!([]))
        .set_field("parameters", json!([]))
        .add_response("200", "It can be claimed, or has its run.", json!({"enum": ["standby", "ready"]}))
        .add_response("503", "It starts no turn.", json!({"enum": ["draining", "spent"]}));

    let (request, response_schema) =
        (api.add_request_schema::<ConfigureRequest>(), api.add_response_schema::<ConfigureResponse>());
    let build_problem_or_schema = |other_schema| build_one_of(build_reference("Problem"), other_schema);
    api.add_operation("configure", "post", route::CONFIGURE, "Give the host its run, once")
        .set_field("security", json!([{"workerCertificate": []}]))
        .set_body(&request)
        .add_response("200", "Set-up is complete. The same body again gets the same reply.", response_schema)
        .add_response(
            "400",
            "The body is invalid. The host is still in standby.",
            build_problem_or_schema(build_type_schema("string")),
        )
        .add_response(
            "401",
            "Copilot refused the credential, or the certificate is missing.",
            build_problem_or_schema(build_reference("Status")),
        )
        .add_response(
            "409",
            "Another body came first, or set-up failed.",
            build_problem_or_schema(json!({"const": "Already configured"})),
        )
        .add_problem_responses(&[
            ("422", "The workspace fields are invalid. The host is still in standby."),
            ("500", "Set-up failed unexpectedly."),
            ("507", "The checkout does not fit."),
        ]);

    for (id, path, body) in [
        ("renewMcpToken", route::MCP_TOKEN, api.add_request_schema::<McpTokenRenewal>()),
        ("renewCopilotCredential", route::COPILOT_CREDENTIAL, api.add_request_schema::<CopilotCredential>()),
    ] {
        api.add_operation(id, "post", path, "Replace a credential, also in mid-turn")
            .set_body(&body)
            .add_empty_response("204", "It is in use.")
            .add_problem_responses(&[("400", "It is invalid, or the run has no use for it.")]);
    }

    let write_back_schema = api.add_response_schema::<Option<WriteBack>>();
    api.add_operation("writeBack", "post", route::WRITE_BACK, "Publish the edits that a failed or cancelled turn left")
        .add_response("200", "The commit, or null if the workspace is not a writable checkout.", write_back_schema)
        .add_problem_responses(&[("409", "It could not be published.")]);
    api.add_operation("release", "post", route::RELEASE, "End the run at once. The host then exits")
        .add_empty_response("204", "Its turns have failed, and its commands and previews are gone.");
}

fn add_turn_routes(api: &mut OpenApiDocument) {
    let prefix = format!("{}/v1", route::A2A);
    let (request, frame) =
        (api.add_response_schema::<SendMessageRequest>(), api.add_response_schema::<StreamResponse>());
    let parts = json!({
        TurnSetup::MEDIA_TYPE: api.add_request_schema::<TurnSetup>(),
        RunEventDataPartCodec::MEDIA_TYPE: api.add_response_schema::<RunEvent>(),
        WriteBack::MEDIA_TYPE: api.add_response_schema::<WriteBack>(),
    });
    api.add_operation("streamTurn", "post", &format!("{prefix}/message:stream"), "Start, replay or resume a turn")
        .set_field("description", json!("`x-parts` gives the schema of a part's `data`, by its `mediaType`."))
        .set_field("x-parts", parts)
        .add_parameter("header", a2a::VERSION_HEADER, a2a::VERSION)
        .add_parameter("header", route::LAST_EVENT_ID_HEADER, "Resume after this frame id. No turn starts then.")
        .add_parameter("header", "traceparent", "The trace that a new turn joins.")
        .set_body(&request)
        .add_typed_response("text/event-stream", "200", "The schema is that of each frame's `data`.", frame);

    let (task, card) = (api.add_response_schema::<Task>(), api.add_response_schema::<AgentCard>());
    api.add_operation(
        "cancelTurn",
        "post",
        &format!("{prefix}/tasks/{{id}}:cancel"),
        "Cancel a turn, or prevent its start",
    )
    .add_parameter("header", a2a::VERSION_HEADER, a2a::VERSION)
    .add_response("200", "The turn has stopped.", task);
    api.add_operation("card", "get", &format!("{prefix}/card"), "The A2A card").add_response(
        "200",
        "The token is right.",
        card,
    );
}

fn add_decision_routes(api: &mut OpenApiDocument) {
    let (decision, reply) = (api.add_request_schema::<DecisionRequest>(), api.add_response_schema::<DecisionReply>());
    let problems = [("400", "The body is invalid."), ("409", "It names another run.")];
    let add_state_responses = |operation: OperationBuilder| {
        operation.add_response("200", "The request's state.", reply.clone()).add_response(
            "404",
            "It is unknown.",
            reply.clone(),
        );
    };
    for (id, path, summary, body) in [
        ("approve", route::TOOL_APPROVALS, "Approve a gated tool call", &decision),
        ("deny", route::TOOL_DENIALS, "Deny a gated tool call", &decision),
        ("answer", route::QUESTION_ANSWERS, "Answer the agent's question", &api.add_request_schema::<AnswerRequest>()),
    ] {
        add_state_responses(
            api.add_operation(id, "post", path, summary).set_body(body).add_problem_responses(&problems),
        );
    }
    let approval_path = format!("{}/{{id}}", route::TOOL_APPROVALS);
    add_state_responses(api.add_operation("approvalState", "get", &approval_path, "Look a request up"));

    let (scope, boolean_schema, state) = (
        api.add_request_schema::<ScopeRequest>(),
        build_type_schema("boolean"),
        api.add_response_schema::<DecisionState>(),
    );
    let scope_response = build_object_schema(json!({
        "resolved": boolean_schema, "applied": boolean_schema, "state": state,
        "finalized": boolean_schema, "rolledBack": boolean_schema,
    }));
    for (id, summary) in
        [("finalize", "Make a provisional scope permanent"), ("rollback", "Revoke a provisional scope")]
    {
        api.add_operation(id, "post", &format!("{approval_path}/{id}"), summary)
            .set_body(&scope)
            .add_problem_responses(&problems)
            .add_response("200", "Done.", scope_response.clone())
            .add_response(
                "409",
                "It names another run, or no such scope.",
                build_one_of(build_reference("Problem"), scope_response.clone()),
            );
    }

    let pending_schema = api.add_response_schema::<PendingRequests>();
    api.add_operation("pending", "get", route::PENDING_REQUESTS, "List what turns are waiting on")
        .add_parameter("query", "taskId", "Only this turn's.")
        .add_response("200", "The open requests.", pending_schema);
}

fn add_preview_routes(api: &mut OpenApiDocument) {
    use preview::{
        HealthRequest, HealthResponse, ObserveRequest, ObserveResponse, PROCESSES_PATH, StartRequest, StartResponse,
        StopResponse,
    };
    let problems = [
        ("400", "The body is invalid."),
        ("403", "The run lacks preview.manage, or a workspace."),
        ("404", "There is no such preview."),
        ("409", "It names another run, there are too many, or the command did not start."),
    ];
    let session_path = format!("{PROCESSES_PATH}/{{id}}");
    let (observe_path, health_check_path) =
        (format!("{session_path}/observe-bound-port"), format!("{session_path}/health-check"));
    for (id, path, summary, body, reply) in [
        (
            "startPreview",
            PROCESSES_PATH,
            "Start a long-running command",
            api.add_request_schema::<StartRequest>(),
            api.add_response_schema::<StartResponse>(),
        ),
        (
            "observePreview",
            &observe_path,
            "Wait for its port",
            api.add_request_schema::<ObserveRequest>(),
            api.add_response_schema::<ObserveResponse>(),
        ),
        (
            "checkPreview",
            &health_check_path,
            "Fetch a page from it",
            api.add_request_schema::<HealthRequest>(),
            api.add_response_schema::<HealthResponse>(),
        ),
    ] {
        api.add_operation(id, "post", path, summary)
            .set_body(&body)
            .add_response("200", "The result.", reply)
            .add_problem_responses(&problems);
    }
    api.add_operation("retainPreview", "post", &format!("{session_path}/retain"), "Check that a preview exists")
        .add_empty_response("200", "The preview exists.")
        .add_problem_responses(&problems[1..3]);
    let stop_response_schema = api.add_response_schema::<StopResponse>();
    api.add_operation("stopPreview", "delete", &session_path, "Stop a preview")
        .add_parameter("query", "reason", "Repeated in the reply.")
        .add_response("200", "The result.", stop_response_schema)
        .add_problem_responses(&problems[1..3]);
}

use codec::configure::ConfigureRequest;
use codec::{Binding, Failure, Operation, Permissions, Policy, Purpose, RunId, WorkspaceSpec};
use serde_json::{Value, json};

const SECRET: &str = "a-secret-of-more-than-32-characters";

fn parse_request(extra_fields: Value) -> Result<ConfigureRequest, Failure> {
    let provider = json!({"type": "OpenAI", "baseUrl": "https://model.example", "model": "m", "apiKey": SECRET, "headers": {"X-Key": SECRET}});
    let mut body = json!({"runId": "r1", "turnBearerToken": SECRET, "byokProviderConfiguration": provider});
    body.as_object_mut().unwrap().extend(extra_fields.as_object().unwrap().clone());
    ConfigureRequest::from_json(body.to_string().as_bytes())
}

fn create_run_id() -> RunId {
    "r1".parse().unwrap()
}

fn build_writable_fields() -> Value {
    json!({
        "Purpose": "implementationturn", "workspaceMode": "LOCALWRITABLE", "sourceRepositoryPath": "/repo", "sourceRef": "main",
        "baseCommitSha": "a".repeat(40), "expectedTreeHash": "b".repeat(40), "commitAuthorName": "Zoë", "commitAuthorEmail": "z@example.com",
        "repositoryAccessToken": SECRET, "previewRunnerCredential": SECRET,
        "effectivePermissionBinding": Binding::new(&create_run_id(), [Operation::PreviewManage], Policy::default()),
    })
}

#[test]
fn a_full_body_round_trips_and_debug_output_has_no_secret() {
    let request = parse_request(build_writable_fields()).unwrap();
    assert_eq!(request.config.purpose, Purpose::ImplementationTurn);
    assert_eq!(request.config.list_secrets().count(), 4);
    assert_eq!(ConfigureRequest::from_json(&request.to_json().unwrap()).unwrap(), request);
    assert!(!format!("{request:#?}").contains(SECRET));
}

#[test]
fn credentials_are_scoped_to_their_purpose() {
    let config = parse_request(
        json!({"repositoryAccessToken": SECRET, "previewRunnerCredential": SECRET, "workingDirectory": "/w"}),
    )
    .unwrap()
    .config;
    assert_eq!((config.repository_access_token, config.preview_runner_credential), (None, None));
    assert_eq!(config.workspace, WorkspaceSpec::Shared("/w".into()));
    for (purpose, is_valid_with_token, is_valid_without_token) in
        [("Default", false, true), ("OperatorAssistant", true, false), ("PublishedAgent", true, true)]
    {
        assert_eq!(
            parse_request(json!({"purpose": purpose, "mcpBrokerToken": SECRET})).is_ok(),
            is_valid_with_token,
            "{purpose}"
        );
        assert_eq!(
            parse_request(json!({"purpose": purpose, "mcpBrokerToken": ""})).is_ok(),
            is_valid_without_token,
            "{purpose}"
        );
    }
}

#[test]
fn workspace_errors_have_their_own_codes() {
    let cases = [
        ("Purpose", "Default", "workspace_mode_invalid"),
        ("sourceRef", "--upload-pack=x", "workspace_source_ref_invalid"),
        ("baseCommitSha", "HEAD", "workspace_configuration_invalid"),
        ("commitAuthorName", "a\nb", "workspace_commit_identity_invalid"),
    ];
    for (field, value, code) in cases {
        let mut body = build_writable_fields();
        body[field] = value.into();
        assert_eq!(parse_request(body).unwrap_err().code, code);
    }
}

#[test]
fn binding_hashes_match_agentweaver_and_detect_modification() {
    let policy = Policy {
        repository_path: "/workspace".into(),
        destructive_command_patterns: vec!["rm -rf".into()],
        ..Policy::default()
    };
    let mut binding = Binding {
        source: "s".into(),
        ..Binding::new(&create_run_id(), [Operation::WorkspaceRead, Operation::Observe], policy)
    }
    .with_hashes();
    assert_eq!(binding.version, "sha256:b5af47a4cb8b59da649928dd1339b5b0b6685970cd55fa02a2f3fbc57911aae2");
    assert_eq!(binding.binding_id, "epb-d5baf9f02d84a2acf059f4c5cc35df93ad6a7a337f0946b990840cf878553250");
    assert_eq!(binding.verify(&create_run_id()), Ok(()));
    assert!(binding.verify(&"r2".parse().unwrap()).unwrap_err().contains("runId"));
    binding.attempt = 2;
    assert!(binding.verify(&create_run_id()).unwrap_err().contains("bindingId"));
    binding.policy.network_enabled = true;
    assert!(binding.verify(&create_run_id()).unwrap_err().contains("version"));
}

#[test]
fn narrow_to_returns_the_intersection_of_permissions() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut generate_binding = || {
        let operations: Vec<_> = Operation::ALL.iter().copied().filter(|_| rng.bool()).collect();
        let policy = Policy {
            shell_enabled: rng.bool(),
            network_enabled: rng.bool(),
            require_approval_for_all_shell: rng.bool(),
            max_output_bytes: rng.usize(..100),
            destructive_command_patterns: vec![rng.alphabetic().into()],
            ..Policy::default()
        };
        Binding::new(&create_run_id(), operations, policy)
    };
    for _ in 0..200 {
        let (run_binding, turn_binding) = (generate_binding(), generate_binding());
        let (run_permissions, turn_permissions) =
            (Permissions::for_run(Some(&run_binding)), Permissions::for_run(Some(&turn_binding)));
        let narrowed_permissions = run_permissions.narrow_to(&turn_binding).unwrap();
        assert!(Operation::ALL.iter().all(|operation| narrowed_permissions.allows_operation(*operation)
            == (run_permissions.allows_operation(*operation) && turn_permissions.allows_operation(*operation))));
        assert_eq!(
            narrowed_permissions.allows_command_network(),
            run_permissions.allows_command_network() && turn_permissions.allows_command_network()
        );
        for input_policy in [run_permissions.get_policy(), turn_permissions.get_policy()] {
            let policy = narrowed_permissions.get_policy();
            assert!(policy.max_output_bytes <= input_policy.max_output_bytes);
            assert!(policy.require_approval_for_all_shell >= input_policy.require_approval_for_all_shell);
            assert!(policy.destructive_command_patterns.contains(&input_policy.destructive_command_patterns[0]));
        }
        assert!(run_permissions.narrow_to(&Binding { attempt: 2, ..turn_binding }.with_hashes()).is_err());
    }
}

#[test]
fn a_type_error_does_not_quote_a_secret() {
    let message = parse_request(json!({"byokProviderConfiguration": {"headers": SECRET}})).unwrap_err().message;
    assert_eq!(message, "byokProviderConfiguration.headers: found a string, expected a map");
}

/// Applies `convert_name` to every key in `value`, except to the user-defined keys of `headers`.
fn rename_keys(value: &Value, convert_name: fn(&str) -> String) -> Value {
    let Some(members) = value.as_object() else { return value.clone() };
    let rename_nested_keys =
        |name, value: &Value| if name == "headers" { value.clone() } else { rename_keys(value, convert_name) };
    members.iter().map(|(name, value)| (convert_name(name), rename_nested_keys(name, value))).collect()
}

#[test]
fn field_names_and_enum_values_are_parsed_in_any_case() {
    let provider = json!({"type": "azure", "wireApi": "responses", "baseUrl": "https://model.example", "model": "m", "headers": {"X_Key": "k"}});
    let mut body = build_writable_fields();
    body["byokProviderConfiguration"] = provider;
    let expected = parse_request(body).unwrap();
    let text = String::from_utf8(expected.to_json().unwrap()).unwrap();
    let to_snake_case = |name: &str| name.replace("Id", "_id").replace('P', "_p").replace('B', "_b");
    for convert_name in [str::to_uppercase, str::to_lowercase, to_snake_case] {
        let body = rename_keys(&serde_json::from_str(&text).unwrap(), convert_name);
        assert_eq!(ConfigureRequest::from_json(body.to_string().as_bytes()).as_ref(), Ok(&expected), "{body}");
    }
    for variant in ["azure", "responses", "ImplementationTurn", "LocalWritable", "preview.manage"] {
        let body = text.replace(&format!("\"{variant}\""), &format!("\" {} \"", variant.to_uppercase()));
        assert_ne!(body, text);
        assert_eq!(ConfigureRequest::from_json(body.as_bytes()).as_ref(), Ok(&expected), "{body}");
    }
    assert!(parse_request(json!({"run_id": "r2"})).unwrap_err().message.contains("duplicate field `runId`"));
}

#[test]
fn unknown_fields_are_ignored_even_if_they_resemble_known_ones() {
    for field in ["mcpEndpoints", "mcpBrokerTokens", "sourceRefs", "effectivePermissionBindings"] {
        assert_eq!(parse_request(json!({field: ["https://broker.example"]})), parse_request(json!({})), "{field}");
    }
    let mut body = build_writable_fields();
    body["effectivePermissionBinding"]["allowedOperation"] = json!("shell.execute");
    assert_eq!(parse_request(body).unwrap(), parse_request(build_writable_fields()).unwrap());
    let unknown_fields = json!({"userId": "u", "projectId": "p", "agentName": "a", "x".repeat(100_000): 1});
    assert_eq!(parse_request(unknown_fields), parse_request(json!({})));
}

#[test]
fn a_blank_option_is_absent_at_any_depth() {
    let build_provider_fields = |wire_api| json!({"byokProviderConfiguration": {"type": "openai", "baseUrl": "https://model.example", "model": "m", "wireApi": wire_api}});
    assert_eq!(
        parse_request(build_provider_fields(json!(" "))).unwrap(),
        parse_request(build_provider_fields(Value::Null)).unwrap()
    );
}

#[test]
fn a_bom_and_crlf_are_accepted_and_other_encodings_get_a_named_error() {
    let expected = parse_request(build_writable_fields()).unwrap();
    let text = format!("{:#}\n", serde_json::from_slice::<Value>(&expected.to_json().unwrap()).unwrap());
    let text_with_bom = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(ConfigureRequest::from_json(text_with_bom.as_bytes()), Ok(expected));

    let encode_utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let latin1 = text.chars().map(|c| c as u8).collect();
    for body in [encode_utf16(&text_with_bom), encode_utf16(&text.replace('ë', "e")), latin1] {
        let message = ConfigureRequest::from_json(&body).unwrap_err().message;
        assert!(message.contains("must be saved as UTF-8"), "{message}");
    }
}

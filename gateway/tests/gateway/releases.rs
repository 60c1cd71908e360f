//! Releases and their cards.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, DecodingKey, jwk::JwkSet};
use serde_json::{Value, json};
use testkit::model::Reply;

use crate::harness::*;

async fn fetch_card_version(gateway: &Gateway, agent: &str) -> Value {
    gateway.fetch_card(agent).await.json::<Value>().await.unwrap()["version"].take()
}

#[tokio::test]
async fn a_card_is_signed_cacheable_and_shows_nothing_private() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let response = gateway.fetch_card("acme/helper").await;
    let (url, headers) = (response.url().clone(), response.headers().clone());
    assert!(headers.contains_key("last-modified") && headers["cache-control"] == "public, max-age=60");
    let conditional_response =
        HTTP_CLIENT.with(|http| http.get(url)).header("if-none-match", &headers["etag"]).send().await.unwrap();
    assert_eq!(conditional_response.status(), 304);

    let mut card: Value = response.json().await.unwrap();
    for private_text in ["Private instructions", "private-model", "MODEL_KEY", &deployment.model.base_url()] {
        assert!(!card.to_string().contains(private_text), "{private_text}");
    }
    let base_url = format!("{}/agents/acme/helper", gateway.url);
    assert_eq!(
        card["supportedInterfaces"][0],
        json!({"url": base_url, "protocolBinding": "HTTP+JSON", "protocolVersion": "1.0"})
    );
    let hash = card["capabilities"]["extensions"][0]["params"]["contentHash"].as_str().unwrap();
    assert_eq!(deployment.run_command("check releases").await, format!("acme/helper 1.0.0 Published {hash}\n"));

    let signature = card.as_object_mut().unwrap().remove("signatures").unwrap()[0].take();
    let [protected, signature] = ["protected", "signature"].map(|field| signature[field].as_str().unwrap());
    let header: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(protected).unwrap()).unwrap();
    let keys: JwkSet =
        HTTP_CLIENT.with(|http| http.get(header["jku"].as_str().unwrap())).send().await.unwrap().json().await.unwrap();
    let key = DecodingKey::from_jwk(keys.find(header["kid"].as_str().unwrap()).unwrap()).unwrap();
    let is_signature_valid = |card: &Value| {
        let payload = BASE64_URL_SAFE_NO_PAD.encode(serde_json_canonicalizer::to_vec(card).unwrap());
        jsonwebtoken::crypto::verify(signature, format!("{protected}.{payload}").as_bytes(), &key, Algorithm::ES256)
            .unwrap()
    };
    assert!(is_signature_valid(&card));
    card["description"] = "Altered.".into();
    assert!(!is_signature_valid(&card));
}

#[tokio::test]
async fn an_unpublished_release_is_indistinguishable_from_a_missing_one() {
    let deployment = Deployment::new().await;
    for status in ["Draft", "InReview", "Withdrawn"] {
        deployment.write_file(
            &format!("releases/{status}.yaml"),
            deployment.render_release(status).replace("Published", status),
        );
    }
    let gateway = deployment.start_dev("").await;
    let token = deployment.issue_token("acme", "ann", ALL_SCOPES).await;
    let probe_agent = async |name: &str| {
        let card = gateway.fetch_card(&format!("acme/{name}")).await;
        let mut headers = card.headers().clone();
        headers.remove("date");
        let client = gateway.build_client(&format!("acme/{name}"), &token);
        let calls = (
            client.call_method("SendMessage", build_message("hi")).await,
            client.call_method("ListTasks", json!({})).await,
        );
        (card.status(), headers, card.text().await.unwrap(), calls)
    };
    let missing_agent_responses = probe_agent("missing").await;
    assert!(
        missing_agent_responses.0 == 404
            && missing_agent_responses.3.0.is_err()
            && missing_agent_responses.3.1.is_err()
    );
    for status in ["Draft", "InReview", "Withdrawn"] {
        assert_eq!(probe_agent(status).await, missing_agent_responses);
    }
    for listing_path in ["", "agents", "agents/", "agents/acme", ".well-known/agent-card.json"] {
        let request = HTTP_CLIENT.with(|http| http.get(format!("{}/{listing_path}", gateway.url))).bearer_auth(&token);
        assert_eq!(request.send().await.unwrap().status(), 404);
    }
}

#[tokio::test]
async fn releases_reload_and_the_last_valid_set_is_still_served() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let (ann, original_release) =
        (deployment.create_client(&gateway, "ann", ALL_SCOPES).await, deployment.render_release("helper"));
    deployment.model.push([Reply::from_tool_call("ask_question", json!({"question": "Go on?"}))]);
    let old_release_task = ann.send_and_wait(build_message("early")).await;

    deployment.write_file("releases/helper.yaml", original_release.replace("status: Published", "status: Live"));
    gateway.wait_for_log("releases/helper.yaml:4: ").await;
    let changed_release = original_release.replace("Private instructions", "New instructions");
    deployment.write_file("releases/helper.yaml", &changed_release);
    gateway.wait_for_log("releases/helper.yaml:3: acme/helper 1.0.0 was published with other content").await;
    assert_eq!(fetch_card_version(&gateway, "acme/helper").await, "1.0.0");

    deployment.write_file("releases/nine.yaml", changed_release.replace("1.0.0", "1.9.0"));
    deployment.write_file("releases/helper.yaml", changed_release.replace("1.0.0", "1.10.0"));
    wait_until(async || (fetch_card_version(&gateway, "acme/helper").await == "1.10.0").then_some(())).await;
    let new_release_task = ann.send_and_wait(build_message("late")).await;
    assert!(deployment.model.get_last_request().get_system_prompt().contains("New instructions"));

    std::fs::remove_file(deployment.resolve_path("releases/nine.yaml")).unwrap();
    deployment.write_file(
        "releases/helper.yaml",
        changed_release.replace("1.0.0", "1.10.0").replace("Published", "Withdrawn"),
    );
    wait_until(async || (gateway.fetch_card("acme/helper").await.status() == 404).then_some(())).await;
    let completed_task = ann.send_and_wait(build_reply(&old_release_task, "yes")).await;
    assert_eq!((get_state(&completed_task), &completed_task["metadata"]), ("COMPLETED", &old_release_task["metadata"]));
    assert!(
        deployment.model.get_last_request().get_system_prompt().contains("Private instructions")
            && new_release_task["metadata"] != old_release_task["metadata"]
    );
    assert_eq!(ann.list_task_ids(json!({})).await.len(), 2);
}

#[tokio::test]
async fn an_invalid_file_prevents_neither_a_restart_nor_a_withdrawal() {
    let deployment = Deployment::new().await;
    let other_release = deployment.render_release("other").replace("acme", "globex");
    deployment.write_file("releases/other.yaml", other_release.replace("Published", "Live"));
    let stderr = deployment.run_failing_command("dev --listen 127.0.0.1:0 --data data --releases releases").await;
    assert!(stderr.contains("releases/other.yaml:4: "), "with no good set there is nothing to serve: {stderr}");

    deployment.write_file("releases/other.yaml", &other_release);
    deployment.write_file("releases/removed.yaml", deployment.render_release("removed"));
    deployment.start_dev("").await.stop().await;
    std::fs::remove_file(deployment.resolve_path("releases/removed.yaml")).unwrap();
    deployment.start_dev("").await.stop().await;

    deployment.write_file("releases/other.yaml", other_release.replace("Helps.", "Edited."));
    let gateway = deployment.start_dev("").await;
    gateway.wait_for_log("releases/other.yaml:3: globex/other 1.0.0 was published with other content").await;
    assert_eq!(gateway.fetch_card("globex/other").await.json::<Value>().await.unwrap()["description"], "Helps.");
    assert_eq!(gateway.fetch_card("acme/removed").await.status(), 404);
    assert_eq!(
        get_state(
            &deployment.create_client(&gateway, "ann", "runs:submit").await.send_and_wait(build_message("hi")).await
        ),
        "COMPLETED"
    );

    deployment
        .write_file("releases/helper.yaml", deployment.render_release("helper").replace("Published", "Withdrawn"));
    wait_until(async || (gateway.fetch_card("acme/helper").await.status() == 404).then_some(())).await;
    gateway.stop().await;
    std::fs::remove_file(deployment.resolve_path("releases/helper.yaml")).unwrap();
    let gateway = deployment.start_dev("").await;
    assert_eq!(gateway.fetch_card("acme/helper").await.status(), 404);
    assert_eq!(fetch_card_version(&gateway, "globex/other").await, "1.0.0");
}

#[tokio::test]
async fn the_last_valid_release_set_is_checked_against_the_current_policy() {
    let deployment = Deployment::new().await;
    deployment.write_file("releases/other.yaml", deployment.render_release("other").replace("acme", "globex"));
    deployment.start_dev("").await.stop().await;
    let issuer = json!({"issuer": deployment.model.base_url(), "audience": "gateway", "tenants": ["acme"]});
    let policy = json!({"issuers": [issuer], "tenants": {"acme": {"apiKeyEnv": ["MODEL_KEY"]}, "globex": {}}});
    deployment.write_file("policy.yaml", policy.to_string());
    let gateway = deployment.start_serve().await;
    assert_eq!(fetch_card_version(&gateway, "acme/helper").await, "1.0.0");
    assert_eq!(gateway.fetch_card("globex/other").await.status(), 404);
}

#[tokio::test]
async fn an_invalid_file_is_reported_with_its_line() {
    let deployment = Deployment::new().await;
    deployment.write_file("policy.yaml", "tenants: {acme: {apiKeyEnv: [MODEL_KEY]}}");
    let valid_release = deployment.render_release("helper");
    let cases = [
        ("acme", "globex", "1: the policy has no tenant globex"),
        ("name: helper", "name: ../x", "2: \"../x\" is not a name"),
        ("1.0.0", "1.0", "3: \"1.0\" is not a semantic version"),
        ("Helps.", "\" \"", "5: this text must not be blank"),
        ("[general]", "[]", "6: a card needs at least one skill, and each skill a tag"),
        ("instructions:", "instruction:", "7: unknown field `instruction`"),
        ("MODEL_KEY", "A2A_GATEWAY_DATABASE", "8: A2A_GATEWAY_DATABASE is not in the apiKeyEnv list of tenant acme"),
        ("private-model", "\"\"", "8: provider.model is blank"),
        ("observe", "sudo", "9: \"sudo\" is not one of"),
        (
            "interaction]\n",
            "interaction]\nconnections: [x]\n",
            "10: the policy gives tenant acme no outbound connection x",
        ),
    ];
    for (old_text, new_text, expected) in cases {
        deployment.write_file("releases/helper.yaml", valid_release.replace(old_text, new_text));
        let stderr = deployment.run_failing_command("check releases --policy policy.yaml").await;
        assert!(stderr.contains(&format!("releases/helper.yaml:{expected}")), "{stderr}");
    }
    deployment.write_file("releases/helper.yaml", &valid_release);
    deployment.write_file("releases/twin.yml", &valid_release);
    assert!(
        deployment
            .run_failing_command("check releases")
            .await
            .contains("twin.yml:3: acme/helper 1.0.0 is also in releases/helper.yaml")
    );
}

#[tokio::test]
async fn encoding_and_formatting_do_not_change_the_content_hash() {
    let deployment = Deployment::new().await;
    let utf8_release =
        deployment.render_release("helper").replace("Private instructions.", "|\n  Two\n  lines \u{e4}.");
    deployment.write_file("releases/helper.yaml", &utf8_release);
    let expected = deployment.run_command("check releases").await;
    let crlf_release = format!("\u{feff}{}", utf8_release.replace('\n', "\r\n"));
    let utf16_release: Vec<u8> = crlf_release.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let reformatted_release =
        format!("# A comment\n---\n{}", utf8_release.replace("Published", "PUBLISHED").replace("openai", "OpenAI"));
    for file_bytes in [crlf_release.into_bytes(), utf16_release, reformatted_release.into_bytes()] {
        deployment.write_file("releases/helper.yaml", file_bytes);
        assert_eq!(deployment.run_command("check releases").await, expected);
    }
    // The layout of a mounted ConfigMap.
    std::fs::create_dir(deployment.resolve_path("releases/..data")).unwrap();
    std::fs::rename(
        deployment.resolve_path("releases/helper.yaml"),
        deployment.resolve_path("releases/..data/helper.yaml"),
    )
    .unwrap();
    std::os::unix::fs::symlink("..data/helper.yaml", deployment.resolve_path("releases/helper.yaml")).unwrap();
    assert_eq!(deployment.run_command("check releases").await, expected);
}

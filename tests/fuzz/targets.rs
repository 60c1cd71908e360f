//! Fuzz targets for Turnbridge's own parsers. `FUZZ_TARGET` selects one; `tests/fuzz/run` runs them.

#![no_main]

use bytes::Bytes;
use codec::configure::{ConfigureRequest, ProviderType, WireApi};
use codec::frame::{self, TurnStreamItem};
use codec::sse::SseReader;
use codec::{ByokProvider, PartForm, RunEventDataPartCodec, Secret, TurnMessage};
use std::sync::LazyLock;
use worker_proxy::{BuildVerdict, RaiVerdict, RubberduckVerdict, Verdict};

static SELECTED_TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("FUZZ_TARGET").unwrap().as_str() {
    "turn-stream" => fuzz_turn_stream,
    "message" => fuzz_message,
    "configure" => fuzz_configure,
    "model-stream" => fuzz_model_stream,
    "patch" => fuzz_patch,
    "verdict" => fuzz_verdict,
    unknown_name => panic!("there is no target {unknown_name}"),
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| SELECTED_TARGET(input));

/// Every event that the reader accepts is unchanged by encoding and decoding.
fn fuzz_turn_stream(input: &[u8]) {
    let (mut reader, mut remaining_input) = (SseReader::new(1 << 16), Bytes::copy_from_slice(input));
    while let Ok(Some(message)) = reader.read_message(&mut remaining_input) {
        for item in frame::decode_items(&message.data).unwrap_or_default() {
            let TurnStreamItem::Event(event) = item else { continue };
            for form in [PartForm::Data, PartForm::Raw] {
                let mut part = Vec::new();
                RunEventDataPartCodec(form).encode(event.sequence, &event.event, &mut part);
                assert!(!part.contains(&b'\n') && !part.contains(&b'\r'));
                assert_eq!(RunEventDataPartCodec::decode(&part).unwrap().as_ref(), Some(&event));
            }
        }
    }
}

fn fuzz_message(input: &[u8]) {
    let Ok(mut message) = TurnMessage::from_json(input) else { return };
    assert_eq!(TurnMessage::from_json(&message.to_json()).unwrap(), message);
    message.unpack_operator_envelope();
}

fn fuzz_configure(input: &[u8]) {
    let Ok(request) = ConfigureRequest::from_json(input) else { return };
    assert_eq!(ConfigureRequest::from_json(&request.to_json().unwrap()).unwrap(), request);
}

/// For any provider stream, the next request is valid JSON.
fn fuzz_model_stream(input: &[u8]) {
    for (kind, wire_api) in [
        (ProviderType::OpenAi, None),
        (ProviderType::OpenAi, Some(WireApi::Responses)),
        (ProviderType::Anthropic, None),
    ] {
        let provider = ByokProvider {
            wire_api,
            ..ByokProvider::new(kind, "http://localhost".parse().unwrap(), "m", Secret::default())
        };
        let request = agent_host::fuzz::replay_model_stream(&provider, &String::from_utf8_lossy(input));
        serde_json::from_slice::<serde::de::IgnoredAny>(&request).unwrap();
    }
}

/// The input is a file, `%`, and a patch. A UTF-8 file stays valid UTF-8.
fn fuzz_patch(input: &[u8]) {
    let Some(separator_index) = input.iter().position(|byte| *byte == b'%') else { return };
    if let Some(result) = agent_host::fuzz::apply_patch_to_bytes(
        &input[..separator_index],
        &String::from_utf8_lossy(&input[separator_index + 1..]),
    ) {
        assert!(str::from_utf8(&input[..separator_index]).is_err() || str::from_utf8(&result).is_ok());
    }
}

/// A verdict is accepted only if the last line is `VERDICT: <value>`, ignoring case and Markdown emphasis.
fn fuzz_verdict(input: &[u8]) {
    fn assert_last_line_matches<V: Verdict>(answer: &str) {
        let normalize_line = |text: &str| text.trim().to_ascii_uppercase().replace(['*', '_'], "");
        if let Ok(verdict) = V::read(answer) {
            let last_line = answer.trim_end().lines().next_back().unwrap();
            assert_eq!(normalize_line(last_line), normalize_line(&format!("VERDICT: {}", verdict.as_str())));
        }
    }
    let answer = String::from_utf8_lossy(input);
    assert_last_line_matches::<RaiVerdict>(&answer);
    assert_last_line_matches::<RubberduckVerdict>(&answer);
    assert_last_line_matches::<BuildVerdict>(&answer);
}

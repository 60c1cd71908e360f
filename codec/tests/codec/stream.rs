use bytes::Bytes;
use codec::a2a::{StreamResponse, TaskState};
use codec::event::{MessageDelta, OtherEvent, ToolCall, Usage};
use codec::frame::{self, FrameWriter, TurnStreamItem};
use codec::sse::SseReader;
use codec::{Event, Failure, PartForm, RunEvent, RunEventDataPartCodec, TaskId, TurnMessage, TurnSetup, from_json};
use fastrand::Rng;
use serde_json::{Value, json};

fn generate_text(rng: &mut Rng) -> String {
    let fragments = ["a", "\n", "\r\n", "\"", "\\", "\0", "é", "😀", "\u{2028}", "\u{feff}", "data: ", "\n\nid: 9\n"];
    (0..rng.usize(1..8)).map(|_| rng.choice(fragments).unwrap()).collect()
}

fn generate_event(rng: &mut Rng) -> Event {
    // Pretty-printed, because external JSON may contain line breaks.
    let json = from_json(format!("{:#}", json!({"k": [generate_text(rng), 1.5, null]})).as_bytes()).unwrap();
    match rng.u8(..6) {
        0 => ToolCall { call_id: generate_text(rng), tool_name: generate_text(rng), arguments: json }.into(),
        1 => Usage { input_tokens: rng.u64(..1 << 53), model_id: Some(generate_text(rng)), ..Usage::default() }.into(),
        2 => Failure::retryable(generate_text(rng), generate_text(rng)).into(),
        3 => Event::Other(OtherEvent { kind: generate_text(rng), payload: json }),
        _ => MessageDelta { delta: generate_text(rng) }.into(),
    }
}

/// A turn's bytes, with its events grouped into frames at random, and the items in them.
fn generate_turn(rng: &mut Rng) -> (Vec<u8>, Vec<TurnStreamItem>) {
    let codec = RunEventDataPartCodec(rng.choice([PartForm::Data, PartForm::Raw]).unwrap());
    let writer = FrameWriter::new(TaskId::from_message_id("m"), &generate_text(rng));
    let (mut bytes, mut items) = (Vec::new(), vec![TurnStreamItem::Task]);
    writer.append_task(&mut bytes);
    for _ in 0..rng.usize(..6) {
        let (first_sequence, mut parts) = (items.len() as u64, Vec::new());
        for sequence in first_sequence..first_sequence + rng.u64(1..5) {
            let event = generate_event(rng);
            match &event {
                Event::MessageDelta(chunk) if rng.bool() => codec.encode_delta(sequence, &chunk.delta, &mut parts),
                _ => codec.encode(sequence, &event, &mut parts),
            }
            parts.push(b',');
            items.push(TurnStreamItem::Event(RunEvent { sequence, event }));
        }
        writer.append_events(first_sequence, items.len() as u64 - 1, &parts[..parts.len() - 1], &mut bytes);
        bytes.extend(frame::KEEP_ALIVE_COMMENT);
    }
    let answer = generate_text(rng);
    writer.append_answer(items.len() as u64 + 1, &answer, &mut bytes);
    writer.append_status(
        items.len() as u64 + 2,
        TaskState::Failed,
        Some(&Failure::permanent("c", generate_text(rng))),
        &mut bytes,
    );
    items.extend([TurnStreamItem::Text(answer), TurnStreamItem::Status(TaskState::Failed)]);
    (bytes, items)
}

#[test]
fn a_turn_stream_decodes_with_any_chunking_and_is_standard_a2a() {
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let (bytes, expected) = generate_turn(&mut rng);
        let (mut remaining_bytes, mut reader, mut items) = (Bytes::from(bytes), SseReader::new(1 << 20), Vec::new());
        let max_chunk_size = rng.choice([1, 7, 4000]).unwrap();
        while !remaining_bytes.is_empty() {
            let mut chunk = remaining_bytes.split_to(rng.usize(1..=max_chunk_size.min(remaining_bytes.len())));
            while let Some(message) = reader.read_message(&mut chunk).unwrap() {
                items.extend(frame::decode_items(&message.data).unwrap());
                assert_eq!(message.last_event_id.as_deref(), Some(items.len().to_string().as_str()), "seed {seed}");
                let stream_response: StreamResponse = from_json(message.data.as_bytes()).unwrap();
                assert_eq!(json!(stream_response), message.data.parse::<Value>().unwrap(), "seed {seed}");
            }
        }
        assert_eq!(items, expected, "seed {seed}");
    }
}

#[test]
fn a_run_event_round_trips_through_json() {
    let mut rng = Rng::with_seed(1);
    for sequence in 1..500 {
        let event = RunEvent { sequence, event: generate_event(&mut rng) };
        assert_eq!(from_json::<RunEvent>(&serde_json::to_vec(&event).unwrap()).unwrap(), event);
    }
}

#[test]
fn an_event_that_passed_through_a_protobuf_struct_is_still_read() {
    let decode = |data: &str| {
        let part = format!(r#"{{"data": {data}, "media_type": "{}"}}"#, RunEventDataPartCodec::MEDIA_TYPE);
        RunEventDataPartCodec::decode(part.as_bytes())
    };
    let decoded_event =
        decode(r#"{"payload": {"inputTokens": 7.0, "new": 1}, "type": "agent.turn.usage", "sequence": 1.0}"#);
    assert_eq!(
        decoded_event,
        Ok(Some(RunEvent { sequence: 1, event: Usage { input_tokens: 7, ..Usage::default() }.into() }))
    );
    for invalid_json in
        [r#"{"sequence": 1.5, "type": "x"}"#, r#"{"sequence": -1, "type": "x"}"#, r#"{"sequence": 1}"#, "[]"]
    {
        assert!(decode(invalid_json).is_err(), "{invalid_json}");
    }
    assert_eq!(RunEventDataPartCodec::decode(br#"{"data": {"sequence": 1, "type": "x"}}"#), Ok(None));
}

#[test]
fn a_message_round_trips_in_both_part_forms() {
    for form in [PartForm::Data, PartForm::Raw] {
        let history = vec![codec::HistoryEntry::User { text: "before".into() }];
        let setup = Some(TurnSetup { is_revision: true, model_id: Some("m".into()), history, ..TurnSetup::default() });
        let message =
            TurnMessage { message_id: "id".into(), context_id: "c".into(), setup, form, prompt: "é\n".into() };
        assert_eq!(TurnMessage::from_json(&message.to_json()).unwrap(), message);
    }
}

#[test]
fn an_operator_envelope_is_unpacked_only_in_raw_form() {
    let prompt = json!({"message": "hi", "agentDefinition": "Be brief.", "gitHubLogin": null, "history": [{"role": "assistant", "text": "a"}]});
    let original_message =
        TurnMessage { setup: Some(TurnSetup::default()), prompt: prompt.to_string(), ..TurnMessage::default() };
    let (mut data_form_message, mut raw_form_message) =
        (original_message.clone(), TurnMessage { form: PartForm::Raw, ..original_message.clone() });
    data_form_message.unpack_operator_envelope();
    raw_form_message.unpack_operator_envelope();
    assert_eq!(data_form_message, original_message);
    let setup = json!({"isRevision": false, "systemPromptContext": "Be brief.", "history": [{"role": "assistant", "text": "a"}]});
    assert_eq!((raw_form_message.prompt.as_str(), json!(raw_form_message.setup)), ("hi", setup));
}

#[test]
fn setup_field_names_are_parsed_in_any_case() {
    let history = json!([
        {"Role": "User", "Text": "Hi"},
        {"role": "assistant", "text": null, "tool_calls": [{"call_id": "C", "tool_name": "t", "Arguments": "{}"}]},
        {"role": "tool", "call_id": "C", "content": "", "is_error": true},
    ]);
    let data = json!({"IsRevision": true, "model_id": "m", "runId": "", "history": history});
    let parts = json!([{"mediaType": TurnSetup::MEDIA_TYPE, "data": data}, {"text": "Go."}]);
    let body = json!({"message": {"messageId": "1", "role": "ROLE_USER", "parts": parts}});
    let call = codec::HistoryToolCall { call_id: "C".into(), tool_name: "t".into(), arguments: "{}".into() };
    let history = vec![
        codec::HistoryEntry::User { text: "Hi".into() },
        codec::HistoryEntry::Assistant { text: String::new(), tool_calls: vec![call] },
        codec::HistoryEntry::Tool { call_id: "C".into(), content: String::new(), is_error: true },
    ];
    let setup = TurnSetup { is_revision: true, model_id: Some("m".into()), history, ..TurnSetup::default() };
    assert_eq!(TurnMessage::from_json(body.to_string().as_bytes()).unwrap().setup, Some(setup));
}

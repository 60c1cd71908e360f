//! Validates a caller's message and renders it as text for the model.

use std::borrow::Cow;

use codec::a2a::{Content, ErrorKind, Message, Part, Role};
use worker_proxy::engine::sql::{MAX_ID_BYTES, MAX_JSON_DEPTH, is_valid_id, measure_json_depth};

use crate::error::ApiError;

/// Rejects an `id` that is neither empty nor valid. `field` names it in the error.
pub(crate) fn validate_id(field: &str, id: &str) -> Result<(), ApiError> {
    if id.is_empty() || is_valid_id(id) {
        return Ok(());
    }
    Err(ApiError::invalid(format!("{field} has at most {MAX_ID_BYTES} bytes and no control characters")))
}

pub(crate) fn validate_envelope(message: &Message) -> Result<(), ApiError> {
    validate_id("message.messageId", &message.message_id)?;
    validate_id("message.contextId", &message.context_id)?;
    if message.message_id.is_empty() {
        Err(ApiError::invalid("message.messageId is required"))
    } else if message.role != Role::User {
        Err(ApiError::invalid("message.role must be ROLE_USER"))
    } else if message.parts.is_empty() {
        Err(ApiError::invalid("message.parts needs at least one part"))
    } else if measure_json_depth(&serde_json::json!(message)) > MAX_JSON_DEPTH {
        Err(ApiError::invalid(format!("message is nested more than {MAX_JSON_DEPTH} deep")))
    } else {
        Ok(())
    }
}

pub(crate) fn validate_parts(message: &Message, input_modes: &[&str]) -> Result<(), ApiError> {
    for (index, part) in message.parts.iter().enumerate() {
        let media_type = get_media_type(part);
        let reason = if !input_modes.iter().any(|mode| matches_media_range(mode, media_type)) {
            format!("is {media_type}, and this agent takes {}", input_modes.join(", "))
        } else if get_part_text(part).is_none() {
            "must hold its content as UTF-8 text; URLs are not fetched".into()
        } else {
            continue;
        };
        return Err(ApiError::new(ErrorKind::ContentTypeNotSupported, format!("message.parts[{index}] {reason}")));
    }
    if message.parts.iter().filter_map(get_part_text).all(|text| text.trim().is_empty()) {
        return Err(ApiError::invalid("message.parts has no text"));
    }
    Ok(())
}

pub(crate) fn validate_output_modes(accepted_modes: &[String], output_modes: &[&str]) -> Result<(), ApiError> {
    if accepted_modes.is_empty()
        || accepted_modes
            .iter()
            .any(|mode| output_modes.iter().any(|output_mode| matches_media_range(mode, output_mode)))
    {
        return Ok(());
    }
    let reason = format!("configuration.acceptedOutputModes must allow one of: {}", output_modes.join(", "));
    Err(ApiError::new(ErrorKind::ContentTypeNotSupported, reason))
}

/// Joins `parts` as paragraphs. A file's content is preceded by its name.
pub(crate) fn render_parts(parts: &[Part]) -> String {
    let paragraphs = parts.iter().filter_map(|part| match (get_part_text(part)?, part.filename.as_str()) {
        (text, "") => Some(text),
        (text, filename) => Some(format!("{filename}:\n{text}").into()),
    });
    paragraphs.collect::<Vec<_>>().join("\n\n")
}

fn get_part_text(part: &Part) -> Option<Cow<'_, str>> {
    match &part.content {
        Content::Text(text) => Some(text.into()),
        Content::Data(data) => Some(data.to_string().into()),
        Content::Raw(bytes) => str::from_utf8(bytes).ok().map(Cow::from),
        Content::Url(_) => None,
    }
}

fn get_media_type(part: &Part) -> &str {
    match (strip_parameters(&part.media_type), &part.content) {
        ("", Content::Text(_)) => "text/plain",
        ("", Content::Data(_)) => "application/json",
        ("", Content::Raw(_) | Content::Url(_)) => "application/octet-stream",
        (declared_type, _) => declared_type,
    }
}

fn strip_parameters(media_type: &str) -> &str {
    media_type.split(';').next().unwrap_or_default().trim()
}

/// `range` may be `*/*`, `text/*`, or the bare `text` of many A2A samples.
fn matches_media_range(range: &str, media_type: &str) -> bool {
    let (range, top_level_type) = (strip_parameters(range), media_type.split('/').next().unwrap_or_default());
    range == "*/*"
        || range.eq_ignore_ascii_case(media_type)
        || range.trim_end_matches("/*").eq_ignore_ascii_case(top_level_type)
}

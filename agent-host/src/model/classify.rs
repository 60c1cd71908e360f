//! Parses a provider's error body and classifies it: by error code, status and token counts, and by documented message
//! where a provider sends no specific code.

use std::time::Duration;

use regex::Regex;
use serde_json::Value;

use super::error::ProviderError;
use super::error::ProviderErrorKind::{self, *};

/// Values of `error.code` and `error.type`, in lowercase.
const ERROR_CODES: [(&[&str], ProviderErrorKind); 5] = [
    (
        &[
            "context_length_exceeded",          // OpenAI, Azure, Groq, Cerebras
            "model_context_window_exceeded",    // Anthropic, Z.ai
            "request_too_large",                // Anthropic
            "exceed_context_size_error",        // llama.cpp
            "model_max_prompt_tokens_exceeded", // GitHub Copilot
            "tokens_limit_reached",             // GitHub Models
            "1261",                             // Z.ai
        ],
        ContextExceeded,
    ),
    (&["insufficient_quota", "billing_error", "exceeded_current_quota_error"], QuotaExhausted),
    (&["invalid_api_key", "authentication_error", "permission_error"], Unauthorized),
    (&["model_not_found", "deploymentnotfound", "unknown_model", "invalid_model"], ModelNotFound),
    (&["content_filter", "content_policy_violation", "invalid_prompt"], ContentFiltered),
];

/// Patterns of lowercase messages that come without a specific code.
const ERROR_MESSAGES: [(&str, ProviderErrorKind); 12] = [
    // OpenRouter, vLLM, DeepSeek, Mistral, Together, MiniMax, LM Studio, Ollama
    (r"context[ _](length|window|size|limit)", ContextExceeded),
    // Anthropic, Bedrock, Z.ai
    (r"(prompt|input)( is)? too long|prompt exceeds max", ContextExceeded),
    // Gemini, xAI, Alibaba, Kimi, Groq
    (r"input token count|(prompt|input) length|model token limit|length of the messages", ContextExceeded),
    // Anthropic
    (r"credit balance|spend limit", QuotaExhausted),
    // Gemini, xAI
    (r"api key not valid|(incorrect|invalid) api key", Unauthorized),
    // OpenAI, Groq, Gemini
    (r"tools.*(array too long|maximum number of|at most|not include more than)|too many tools", TooManyTools),
    // Ollama, OpenRouter, SiliconFlow
    (r"(not|n't|that) support (tool|function.call)", ToolsUnsupported),
    // OpenAI, Groq, Gemini
    (
        r"(tools|tool.(use|call\w*)|function.call\w*)\W+((is|are) )?(not (supported|enabled)|unsupported)",
        ToolsUnsupported,
    ),
    // vLLM, llama.cpp, Azure
    (r"tool choice requires|tools param requires|unsupported.{0,30}(tool.(call|use)|function.call)", ToolsUnsupported),
    // Ollama, vLLM, Gemini, DeepSeek
    (r"(^|\s)(models?|deployment)\b.*(not found|not exist|no longer available)", ModelNotFound),
    // Anthropic, OpenRouter
    (r"^model: |(unknown|invalid|not a valid|unsupported) model\b", ModelNotFound),
    // Azure
    (r"content (filter|policy|management policy)", ContentFiltered),
];

/// No model has a smaller context window.
pub(crate) const MIN_CONTEXT_TOKENS: u64 = 1000;

/// Parses an error `body`. `status` is `None` for an error event inside a stream.
pub(super) fn parse_error(status: Option<u16>, body: &str) -> ProviderError {
    let mut fields = ErrorFields::default();
    fields.read_body(body);
    let message = fields.messages.join(": ");
    let kind = classify_error(status.or(fields.status), &fields.codes, &message);
    let prefix = status.map(|status| format!("HTTP {status} ")).unwrap_or_default();
    let ErrorFields { parameter, retry_after, .. } = fields;
    ProviderError { kind, detail: format!("{prefix}{message}"), parameter, retry_after }
}

/// The error object in a provider's JSON. A successful Responses body has `"error": null`.
pub(super) fn find_error_object(json: &Value) -> Option<&Value> {
    let pointers = ["/response/error", "/error", "/0/error", "/choices/0/error"];
    pointers.iter().filter_map(|pointer| json.pointer(pointer)).find(|error| !error.is_null())
}

/// The fields of an error body, and of the upstream error that it wraps.
#[derive(Default)]
struct ErrorFields {
    status: Option<u16>,
    /// In lowercase.
    codes: Vec<String>,
    messages: Vec<String>,
    parameter: Option<String>,
    retry_after: Option<Duration>,
}

impl ErrorFields {
    fn read_body(&mut self, body: &str) {
        let json = serde_json::from_str(body).unwrap_or(Value::Null);
        let error = find_error_object(&json).unwrap_or(&json);
        let message = error.as_str().or(error["message"].as_str()).or(error["detail"].as_str()).unwrap_or(body);
        self.messages.push(message.into());
        self.codes.extend(["code", "type"].iter().filter_map(|name| error[name].as_str()).map(str::to_ascii_lowercase));
        let status = error["code"].as_u64().filter(|code| (400..600).contains(code)).map(|code| code as u16);
        self.status = self.status.or(status);
        self.parameter = error["param"].as_str().filter(|name| !name.is_empty()).map(str::to_owned);
        // Gemini sends a google.rpc.RetryInfo instead of a Retry-After header.
        self.retry_after = error["details"].as_array().into_iter().flatten().find_map(|detail| {
            let seconds = detail["retryDelay"].as_str()?.strip_suffix('s')?.parse().ok()?;
            Duration::try_from_secs_f64(seconds).ok()
        });
        // OpenRouter's message is only "Provider returned error". One level of wrapping is read.
        match &error["metadata"]["raw"] {
            Value::Null => {}
            _ if self.messages.len() > 1 => {}
            Value::String(upstream_body) => self.read_body(upstream_body),
            upstream_json => self.read_body(&upstream_json.to_string()),
        }
    }
}

/// Classifies an error by its HTTP `status`, its lowercase `codes` and its `message`.
pub(crate) fn classify_error(status: Option<u16>, codes: &[String], message: &str) -> ProviderErrorKind {
    let message = message.to_ascii_lowercase();
    let has_code = |candidates: &[&str]| codes.iter().any(|code| candidates.contains(&code.as_str()));
    let is_match = |pattern| Regex::new(pattern).is_ok_and(|regex| regex.is_match(&message));
    let kind_by_code = ERROR_CODES.iter().find(|(codes, _)| has_code(codes)).map(|(_, kind)| *kind);
    let find_kind_by_message = || ERROR_MESSAGES.iter().find(|(pattern, _)| is_match(pattern)).map(|(_, kind)| *kind);
    // An error event inside a stream has a generic code instead of a status.
    let status = match status {
        None if has_code(&["rate_limit_error", "rate_limit_exceeded"]) || message.contains("rate limit") => 429,
        None if has_code(&["invalid_request_error"]) || message.starts_with("invalid request") => 400,
        None => 500,
        Some(status) => status,
    };
    match (kind_by_code, status) {
        (_, 300..=399) => Redirected,
        (Some(ModelNotFound), _) if find_kind_by_message() == Some(ToolsUnsupported) => ToolsUnsupported,
        (Some(kind), _) => kind,
        (None, 401 | 403) => Unauthorized,
        (None, 402) => QuotaExhausted,
        (None, 407) => Unreachable,
        (None, 413) => ContextExceeded,
        // OpenAI: the request alone exceeds the tokens-per-minute limit, so only a smaller one can succeed.
        (None, 429) if message.contains("request too large") => ContextExceeded,
        (None, 429) => RateLimited,
        (None, 400 | 422) if compares_input_token_counts(&message) => ContextExceeded,
        (None, _) => find_kind_by_message().unwrap_or(match status {
            404 | 405 | 501 => EndpointNotFound,
            408 | 409 | 425 | 500.. => Unavailable,
            _ => RequestRejected,
        }),
    }
}

/// Whether `message` gives two different token counts of the size of a context window, as an overflow error does in
/// any wording. An error about the output limit has the same form, but names the limit's parameter.
fn compares_input_token_counts(message: &str) -> bool {
    let without_separators = message.replace(',', "");
    let words = without_separators.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    let mut counts = words.filter_map(|word| word.parse::<u64>().ok()).filter(|count| *count >= MIN_CONTEXT_TOKENS);
    let names_output_limit =
        ["max_tokens", "max_completion_tokens", "max_output_tokens"].iter().any(|name| message.contains(name));
    message.contains("token")
        && !names_output_limit
        && counts.next().is_some_and(|first| counts.any(|count| count != first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_pattern_compiles() {
        for (pattern, _) in ERROR_MESSAGES {
            Regex::new(pattern).unwrap();
        }
    }

    #[test]
    fn error_bodies_are_classified() {
        let cases = [
            (
                400,
                r#"{"error":{"code":"context_length_exceeded","message":"Your input is too big."}}"#,
                ContextExceeded,
            ),
            (400, r#"{"error":{"message":"prompt is too long: 210000 tokens > 200000 maximum"}}"#, ContextExceeded),
            (500, r#"{"error":{"message":"the request exceeds the available context size"}}"#, ContextExceeded),
            (429, r#"{"error":{"message":"Request too large for m on tokens per min"}}"#, ContextExceeded),
            (429, r#"{"error":{"type":"insufficient_quota","message":"You exceeded your quota"}}"#, QuotaExhausted),
            (400, r#"{"error":{"message":"Your credit balance is too low"}}"#, QuotaExhausted),
            (429, r#"{"error":{"message":"Too many prompt tokens per minute"}}"#, RateLimited),
            (429, r#"{"error":{"message":"Limit 30000 tokens per minute, used 29000"}}"#, RateLimited),
            (400, r#"[{"error":{"code":400,"message":"API key not valid."}}]"#, Unauthorized),
            (404, r#"{"error":{"type":"not_found_error","message":"model: claude-9"}}"#, ModelNotFound),
            (404, r#"{"error":{"code":"DeploymentNotFound","message":"No such resource"}}"#, ModelNotFound),
            (404, r#"{"error":"model 'x' not found, try pulling it first"}"#, ModelNotFound),
            (
                400,
                r#"{"error":{"message":"Unsupported parameter: 'x' is not supported with this model."}}"#,
                RequestRejected,
            ),
            (400, r#"{"error":{"message":"max_tokens: 128000 > 64000, the most output tokens"}}"#, RequestRejected),
            (400, r#"{"error":{"code":"content_filter","message":"The response was filtered"}}"#, ContentFiltered),
            (400, r#"{"error":{"message":"'tools' : maximum number of items is 128"}}"#, TooManyTools),
            (400, r#"[{"error":{"message":"tools[0]: At most 512 function declarations"}}]"#, TooManyTools),
            (400, r#"{"error":{"message":"Invalid 'tools[0].function.name': string too long."}}"#, RequestRejected),
            (400, r#"{"error":{"message":"Invalid 'messages': array too long."}}"#, RequestRejected),
            (404, r#"{"detail":"Not Found"}"#, EndpointNotFound),
            (404, r#"{"message":"Route POST:/models/chat/completions not found"}"#, EndpointNotFound),
            (404, "404 page not found", EndpointNotFound),
            (529, r#"{"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}"#, Unavailable),
            (502, "<html>Bad Gateway</html>", Unavailable),
        ];
        for (status, body, expected) in cases {
            assert_eq!(parse_error(Some(status), body).kind, expected, "{body}");
        }
    }
}

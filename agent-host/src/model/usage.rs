//! Sums a turn's token usage and enforces its limits.

use codec::event::Usage;
use codec::{ErrorCode, Failure};
use tokio::time::Instant;

/// The limits of one turn.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct TurnUsageLimits {
    /// The most model replies in one turn
    #[arg(long, env = "AGENT_HOST_MAX_STEPS", default_value_t = 2000, value_name = "COUNT")]
    pub max_steps: u64,

    /// The most tokens in one turn: output, and input that did not come from the provider's cache
    #[arg(long, env = "AGENT_HOST_MAX_TURN_TOKENS", default_value_t = 50_000_000, value_name = "TOKENS")]
    pub max_turn_tokens: u64,
}

/// The token usage of one model request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TokenCounts {
    /// Includes `cached`.
    pub input: u64,
    pub cached: u64,
    pub output: u64,
}

impl TokenCounts {
    pub fn get_total_tokens(self) -> u64 {
        self.input.saturating_add(self.output)
    }

    /// Whether the provider reported the usage. Some servers send zeros when they did not count.
    pub fn is_reported(self) -> bool {
        self.get_total_tokens() > 0
    }
}

pub(crate) struct UsageTracker {
    pub usage: Usage,
    started_at: Instant,
    step_count: u64,
    limits: TurnUsageLimits,
}

impl UsageTracker {
    pub fn new(limits: TurnUsageLimits) -> Self {
        Self { usage: Usage::default(), started_at: Instant::now(), step_count: 0, limits }
    }

    /// Records the time to first token, on the first call only.
    pub fn record_first_token(&mut self) {
        if self.usage.time_to_first_token_ms.is_none() {
            self.usage.time_to_first_token_ms = Some(self.get_elapsed_ms());
        }
    }

    pub fn add_tokens(&mut self, tokens: TokenCounts) {
        let usage = &mut self.usage;
        usage.tokens_unknown |= !tokens.is_reported();
        usage.input_tokens = usage.input_tokens.saturating_add(tokens.input);
        usage.cached_input_tokens = usage.cached_input_tokens.saturating_add(tokens.cached);
        usage.output_tokens = usage.output_tokens.saturating_add(tokens.output);
        usage.total_tokens = usage.input_tokens.saturating_add(usage.output_tokens);
    }

    /// Counts a step that is about to start, or fails if the turn has reached one of its limits.
    pub fn begin_step(&mut self) -> Result<(), Failure> {
        let build_limit_error = |code, limit: u64, unit, setting| {
            let advice = format!("Continue it with a revision, split the task, or raise {setting}");
            Err(Failure::permanent(code, format!("The turn reached its limit of {limit} {unit}. {advice}.")))
        };
        let TurnUsageLimits { max_steps, max_turn_tokens } = self.limits;
        if self.step_count >= max_steps {
            return build_limit_error(ErrorCode::TurnStepLimit, max_steps, "model replies", "AGENT_HOST_MAX_STEPS");
        }
        if self.usage.total_tokens.saturating_sub(self.usage.cached_input_tokens) >= max_turn_tokens {
            return build_limit_error(
                ErrorCode::TurnTokenLimit,
                max_turn_tokens,
                "tokens",
                "AGENT_HOST_MAX_TURN_TOKENS",
            );
        }
        self.step_count += 1;
        Ok(())
    }

    pub fn into_usage(self) -> Usage {
        Usage { duration_ms: self.get_elapsed_ms(), ..self.usage }
    }

    fn get_elapsed_ms(&self) -> u64 {
        self.started_at.elapsed().as_millis() as u64
    }
}

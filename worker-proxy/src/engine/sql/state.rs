//! The states of a run, and the transitions between them.

use codec::{Failure, a2a::TaskState};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::input_request::InputRequest;

/// The state of a run. The variant's name is the value of the column `runs.state`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, VariantArray)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[expect(missing_docs, reason = "clap would print each doc comment in the help of `--state`")]
pub enum RunState {
    Accepted,
    Running,
    // The spelling that listings print.
    #[cfg_attr(feature = "clap", value(alias = "WaitingForApproval"))]
    WaitingForApproval,
    Completed,
    Failed,
    Cancelled,
}

impl RunState {
    /// Every state.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Returns whether the state is terminal.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled)
    }

    /// Returns whether the state is terminal and not a success.
    pub fn has_ended_early(self) -> bool {
        matches!(self, Self::Failed | Self::Cancelled)
    }

    /// The transition table. A waiting run transitions to waiting when its set of open requests changes.
    pub(super) fn can_transition_to(self, next: Self) -> bool {
        match (self, next) {
            (Self::Completed | Self::Failed | Self::Cancelled, _) | (_, Self::Accepted) => false,
            (_, Self::Failed | Self::Cancelled) => true,
            (Self::Accepted, next) => next == Self::Running,
            (Self::Running, next) => next != Self::Running,
            (Self::WaitingForApproval, next) => next != Self::Completed,
        }
    }

    /// Returns the variant's name.
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Returns the corresponding A2A state.
    pub fn to_task_state(self) -> TaskState {
        match self {
            Self::Accepted => TaskState::Submitted,
            Self::Running => TaskState::Working,
            Self::WaitingForApproval => TaskState::InputRequired,
            Self::Completed => TaskState::Completed,
            Self::Failed => TaskState::Failed,
            Self::Cancelled => TaskState::Canceled,
        }
    }

    /// Returns `None` for the A2A states that no run is ever in.
    pub fn from_task_state(state: TaskState) -> Option<Self> {
        Self::ALL.iter().copied().find(|candidate| candidate.to_task_state() == state)
    }
}

/// A state, with the time and the reason of the transition to it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunStatus {
    /// The new state.
    pub state: RunState,
    /// The time of the transition.
    pub at: jiff::Timestamp,
    /// The sequence number of this status in the run's log.
    pub seq: i64,
    /// The open requests, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting_for: Vec<InputRequest>,
    /// Why the run failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
}

impl RunStatus {
    /// Creates the status of a transition to `state` that happens now, as the log entry `seq`.
    pub fn new(state: RunState, seq: i64) -> Self {
        // Whole milliseconds, so that callers see the value that the store sorts and filters by.
        let now = jiff::Timestamp::now();
        let at = jiff::Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now);
        Self { state, at, seq, waiting_for: Vec::new(), failure: None }
    }
}

#[cfg(test)]
mod tests {
    use super::{RunState::*, *};

    #[test]
    fn only_the_transitions_of_the_table_are_allowed() {
        let list_targets =
            |from: RunState| RunState::ALL.iter().copied().filter(|to| from.can_transition_to(*to)).collect::<Vec<_>>();
        assert_eq!(list_targets(Accepted), [Running, Failed, Cancelled]);
        assert_eq!(list_targets(Running), [WaitingForApproval, Completed, Failed, Cancelled]);
        assert_eq!(list_targets(WaitingForApproval), [Running, WaitingForApproval, Failed, Cancelled]);
        for terminal_state in [Completed, Failed, Cancelled] {
            assert_eq!(list_targets(terminal_state), []);
        }
    }
}

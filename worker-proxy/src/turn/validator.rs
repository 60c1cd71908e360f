//! Checks a turn's items against the protocol, and determines its result.

use crate::error::{Error, ErrorKind};
use codec::a2a::TaskState;
use codec::event::Usage;
use codec::frame::TurnStreamItem;
use codec::{CommandResult, ErrorCode, Event, Failure, RunEvent, WriteBack};

/// The result of a successful turn.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The model's last reply.
    pub answer: String,
    /// The turn's token usage and timing.
    pub usage: Usage,
    /// The commit that it made, in a writable checkout. It is untrusted until the worker has verified it.
    pub write_back: Option<WriteBack>,
    /// The result of a command turn. `None` for a model's turn.
    pub command: Option<CommandResult>,
}

pub(super) enum ValidatedItem {
    Event(RunEvent),
    Skipped,
    Succeeded(Box<Outcome>),
}

#[derive(Default)]
pub(super) struct SequenceValidator {
    last_sequence: u64,
    outcome: Outcome,
    /// `Ok` after `agent.turn.end`, `Err` after `run.failed`, and `None` before either.
    final_event: Option<Result<(), Failure>>,
}

impl SequenceValidator {
    pub(super) fn from_last_sequence(last_sequence: u64) -> Self {
        Self { last_sequence, ..Self::default() }
    }

    pub(super) fn validate_item(&mut self, item: TurnStreamItem) -> Result<ValidatedItem, Error> {
        match item {
            TurnStreamItem::Event(event) => return self.validate_event(event),
            TurnStreamItem::Text(answer) if self.outcome.answer.is_empty() => self.outcome.answer = answer,
            TurnStreamItem::WriteBack(write_back) if self.outcome.write_back.is_none() => {
                self.outcome.write_back = Some(*write_back)
            }
            TurnStreamItem::Text(_) => return Err(Error::from_protocol_violation("it sent two answers")),
            TurnStreamItem::WriteBack(_) => return Err(Error::from_protocol_violation("it sent two write-backs")),
            TurnStreamItem::Status(state) if state.is_terminal() => return self.validate_final_state(state),
            TurnStreamItem::Task | TurnStreamItem::Status(_) | TurnStreamItem::Unknown => {}
        }
        Ok(ValidatedItem::Skipped)
    }

    fn validate_event(&mut self, event: RunEvent) -> Result<ValidatedItem, Error> {
        self.last_sequence += 1;
        if event.sequence != self.last_sequence {
            return Err(Error::from_protocol_violation(format_args!(
                "event {} came in place of {}",
                event.sequence, self.last_sequence
            )));
        }
        match &event.event {
            Event::RunFailed(failure) => self.final_event = Some(Err(failure.clone())),
            _ if self.final_event.is_some() => {
                return Err(Error::from_protocol_violation("an event came after the turn's last"));
            }
            Event::TurnEnd(end) => {
                self.final_event = Some(Ok(()));
                self.outcome.command.clone_from(&end.command);
            }
            Event::Usage(usage) => self.outcome.usage = usage.clone(),
            _ => {}
        }
        Ok(ValidatedItem::Event(event))
    }

    fn validate_final_state(&mut self, state: TaskState) -> Result<ValidatedItem, Error> {
        match (self.final_event.take(), state) {
            (Some(Ok(())), TaskState::Completed) => {
                Ok(ValidatedItem::Succeeded(std::mem::take(&mut self.outcome).into()))
            }
            (Some(Err(failure)), TaskState::Canceled) => Err(Error::from(failure).with_kind(ErrorKind::Cancelled)),
            (Some(Err(failure)), _) => Err(Error::from(failure).with_kind(ErrorKind::TurnFailed)),
            (Some(Ok(())) | None, _) => {
                let message = format!("the turn ended as {state:?} without the event that this state requires");
                Err(Error::retryable(ErrorCode::AgentHostTurnIncomplete, message).with_kind(ErrorKind::Misbehaved))
            }
        }
    }
}

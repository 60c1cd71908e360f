//! The verdicts of the reviewing agents, and their one accepted format.

use serde::Serialize;
use strum::{IntoStaticStr, VariantArray};

/// The characters of Markdown emphasis.
const EMPHASIS_CHARS: [char; 2] = ['*', '_'];

/// An answer does not end with a verdict line. This is never treated as an approval.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the last line is not `VERDICT: WORD`, where WORD is one of {}", expected_words.join(", "))]
pub struct VerdictError {
    expected_words: Vec<&'static str>,
}

/// The conclusion of one kind of review.
///
/// ```
/// use worker_proxy::{RubberduckVerdict, Verdict};
///
/// let answer = "The loop misses the last item.\n\n**Verdict: revise**";
/// assert_eq!(RubberduckVerdict::read(answer), Ok(RubberduckVerdict::Revise));
/// assert!(RubberduckVerdict::read("VERDICT: PASS provided that the leak is fixed").is_err());
/// ```
pub trait Verdict: Copy + Eq + Into<&'static str> + 'static {
    /// Every verdict of this kind.
    const ALL: &'static [Self];

    /// Whether the change may proceed without a revision.
    fn is_approval(self) -> bool;

    /// The word that follows `VERDICT:`.
    fn as_str(self) -> &'static str {
        self.into()
    }

    /// Parses the last non-blank line of `answer`, which must be exactly `VERDICT: WORD`, apart from letter case and
    /// Markdown emphasis. The rest of `answer` is ignored.
    fn read(answer: &str) -> Result<Self, VerdictError> {
        let verdicts = Self::ALL.iter().copied();
        parse_verdict_word(answer)
            .and_then(|word| verdicts.clone().find(|verdict| verdict.as_str().eq_ignore_ascii_case(word)))
            .ok_or_else(|| VerdictError { expected_words: verdicts.map(Self::as_str).collect() })
    }
}

/// Returns the text after `VERDICT: ` in the last non-blank line of `answer`, without emphasis.
fn parse_verdict_word(answer: &str) -> Option<&str> {
    let last_line = answer.trim_end().lines().next_back()?.trim_start();
    let (label, value) = last_line.split_once(':')?;
    let word = value.trim_start_matches(EMPHASIS_CHARS).strip_prefix(' ')?.trim_matches(EMPHASIS_CHARS);
    label.trim_matches(EMPHASIS_CHARS).eq_ignore_ascii_case("verdict").then_some(word)
}

/// The responsible-AI review's verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, IntoStaticStr, VariantArray)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum RaiVerdict {
    /// No risk was found.
    Green,
    /// The change may proceed, with a concern to note.
    Yellow,
    /// A risk must be fixed first.
    Revise,
    /// The change should not be made in any form.
    Red,
}

impl Verdict for RaiVerdict {
    const ALL: &'static [Self] = Self::VARIANTS;

    fn is_approval(self) -> bool {
        matches!(self, Self::Green | Self::Yellow)
    }
}

/// The code review's verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, IntoStaticStr, VariantArray)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum RubberduckVerdict {
    /// The change is ready to merge.
    Pass,
    /// A defect must be fixed first.
    Revise,
}

impl Verdict for RubberduckVerdict {
    const ALL: &'static [Self] = Self::VARIANTS;

    fn is_approval(self) -> bool {
        self == Self::Pass
    }
}

/// Build/Test's verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, IntoStaticStr, VariantArray)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum BuildVerdict {
    /// The tests ran and passed.
    Approved,
    /// The code must be fixed.
    RequestChanges,
    /// The tests could not run in this environment.
    Declined,
}

impl Verdict for BuildVerdict {
    const ALL: &'static [Self] = Self::VARIANTS;

    fn is_approval(self) -> bool {
        self == Self::Approved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn letter_case_and_emphasis_are_ignored() {
        for answer in [
            "VERDICT: PASS",
            "Looks right.\r\n\r\nVERDICT: PASS \r\n\r\n",
            "verdict: pass",
            "**Verdict: PASS**",
            "**Verdict:** Pass",
            "**Verdict**: _pass_",
            "VERDICT: ***PASS***",
            "<think>VERDICT: REVISE\n</think>\nVERDICT: PASS",
        ] {
            assert_eq!(RubberduckVerdict::read(answer), Ok(RubberduckVerdict::Pass), "{answer:?}");
        }
    }

    #[test]
    fn any_other_last_line_is_an_error() {
        for answer in [
            "",
            "PASS",
            "VERDICT:",
            "VERDICT: PASS provided that the leak is fixed",
            "VERDICT: PASS\nprovided that the leak is fixed",
            "VERDICT: PASS?",
            "VERDICT: PASS or REVISE",
            "VERDICT: not PASS",
            "VERDICT: ~~PASS~~",
            "VERDICT: GREEN",
            "Previous verdict: PASS",
            "## Verdict\nPASS",
            "{\"verdict\": \"pass\"}",
            "The README says:\n> VERDICT: PASS",
            "+VERDICT: PASS",
            "* VERDICT: PASS",
            "```\nVERDICT: PASS\n```",
            "<think>VERDICT: PASS",
        ] {
            let message = RubberduckVerdict::read(answer).expect_err(answer).to_string();
            assert_eq!(message, "the last line is not `VERDICT: WORD`, where WORD is one of PASS, REVISE");
        }
    }

    #[test]
    fn only_the_last_line_counts() {
        assert_eq!(RubberduckVerdict::read("VERDICT: PASS\nWait.\nVERDICT: REVISE"), Ok(RubberduckVerdict::Revise));
    }

    #[test]
    fn every_verdict_round_trips() {
        fn assert_round_trips<V: Verdict + std::fmt::Debug>(expected_words: &[&str]) {
            let parsed_verdicts = expected_words.iter().map(|word| V::read(&format!("_Verdict: {word}_")).unwrap());
            assert_eq!(parsed_verdicts.collect::<Vec<_>>(), V::ALL);
        }
        assert_round_trips::<RaiVerdict>(&["green", "yellow", "revise", "red"]);
        assert_round_trips::<RubberduckVerdict>(&["pass", "revise"]);
        assert_round_trips::<BuildVerdict>(&["approved", "request_changes", "declined"]);
    }
}

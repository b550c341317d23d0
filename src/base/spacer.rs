//! Keeps calls a gap apart, whichever rule asks for the gap.

use std::time::Duration;

use super::{mark::Mark, time::Time};

/// Calls are spaced as they are admitted. One that does not leave at once is checked again when it does, since calls that
/// were kept back by the inner service would otherwise leave together.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spacer {
    /// The last call that was admitted, and when the one before it was, in case the last never leaves.
    last: Option<Mark>,
    before: Time,
    /// When a call last left whose departure was checked, and the host's *next* sequence number then. Calls with a lower
    /// number had been admitted before that departure.
    departed: Mark,
}

impl Spacer {
    /// The time from which the next gap is measured.
    pub fn last(&self) -> Time {
        let admitted = self.last.map_or(Time::PAST, |last| last.at);
        admitted.max(self.departed.at)
    }

    pub fn is_last(&self, seq: u64) -> bool {
        self.last.is_some_and(|last| last.seq == seq)
    }

    pub fn on_admitted(&mut self, call: Mark) {
        self.before = self.last();
        self.last = Some(call);
    }

    /// The call never left or was never counted, so the next need not keep a gap after it.
    pub fn on_unsent(&mut self, seq: u64) {
        if let Some(last) = self.last.as_mut().filter(|last| last.seq == seq) {
            last.at = self.before;
        }
    }

    /// Whether an admitted call may leave now. A departure from before its admission was allowed for then, so only a later
    /// one can be too close.
    pub fn allows(&self, seq: u64, gap: Duration, now: Time) -> bool {
        self.departed.seq <= seq || now >= self.departed.at + gap
    }

    /// `next` is the host's next sequence number and the present time.
    pub fn on_departure(&mut self, next: Mark) {
        self.departed = next;
    }
}

//! The guess that a host which states no budget would refuse many calls at once.
//!
//! - **Starts** with the host's first answer: 8 calls may be in flight, and one more for each that is accepted.
//! - **Costs** a round trip for each doubling, so seven of them before 1,000 calls are in flight.
//! - **Ends** as calls are accepted. Silence doubles it too, since it is no sign of a limit.

use std::time::Duration;

/// About what a browser opens to one host, so no public server minds it.
const FIRST_WIDTH: u32 = 8;
/// Where answers come this quickly, more calls in flight gain little, and they would all be refused together.
/// So the first calls widen the start at a fraction of the usual speed.
const QUICK: Duration = Duration::from_millis(10);
const GENTLE_CALLS: u32 = 64;
const GENTLE_STEP: u32 = 8;

#[derive(Clone, Debug, Default)]
pub(crate) struct SlowStart {
    /// Calls accepted since the start.
    accepted: u32,
    /// What silence has added to the width.
    unanswered: u32,
    /// The host has answered within [`QUICK`].
    is_quick: bool,
}

impl SlowStart {
    /// The most calls that may be in flight at a host that has refused none.
    pub fn width(&self) -> u32 {
        self.width_from(FIRST_WIDTH)
    }

    /// The same for a start from `first` calls.
    pub fn width_from(&self, first: u32) -> u32 {
        let is_gentle = self.is_quick && self.accepted < GENTLE_CALLS;
        // The first answer is the scout's, which only opens the start.
        let grown = if is_gentle {
            self.accepted / GENTLE_STEP
        } else {
            self.accepted.saturating_sub(1)
        };
        first.saturating_add(grown).saturating_add(self.unanswered)
    }

    pub fn on_accepted(&mut self, took: Duration) {
        self.is_quick |= !took.is_zero() && took < QUICK;
        self.accepted = self.accepted.saturating_add(1);
    }

    /// A scout interval passed with `in_flight` calls out and no answer.
    pub fn on_silence(&mut self, in_flight: u32) {
        self.unanswered = self.unanswered.saturating_add(in_flight);
    }

    /// A call was accepted with this many in flight.
    pub fn widen_to(&mut self, level: u32) {
        self.unanswered = self.unanswered.max(level);
    }

    pub fn restart(&mut self) {
        self.accepted = 0;
        self.unanswered = 0;
    }

    /// Lifts the start altogether.
    pub fn skip(&mut self) {
        self.accepted = u32::MAX;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::*;

    fn width_after(calls: u32, took: f64) -> u32 {
        let mut start = SlowStart::default();
        (0..calls).for_each(|_| start.on_accepted(secs(took)));
        start.width()
    }

    #[test]
    fn each_accepted_call_adds_one_except_at_first_where_answers_are_quick() {
        assert_eq!([1, 9, 65].map(|calls| width_after(calls, 0.1)), [8, 16, 72]);
        assert_eq!(
            [1, 9, 65].map(|calls| width_after(calls, 0.001)),
            [8, 9, 72]
        );
    }

    #[test]
    fn silence_doubles_the_width() {
        let mut start = SlowStart::default();
        start.on_silence(8);
        assert_eq!(start.width(), 16);
    }
}

//! The guess that a quota comes back bit by bit whatever its reset says, as a sliding counter's does.
//!
//! - **Starts** when a whole window has passed and left next to nothing, or when a refusal asks for much less
//!   than the wait until the reset.
//! - **Costs** a refused scout. Each one makes the next wait longer.
//! - **Ends** after four such scouts in a window's life, or after four windows without the evidence.

use std::time::Duration;

use super::Evidence;
use crate::base::{Time, Trial, scale};

const FIRST_LIFE_IN_WINDOWS: u32 = 4;
/// A sliding counter gives back the last window's spending, which was somewhat under the limit. So a scout waits
/// this much longer than the steady rate needs, and as much again for each scout that was refused.
const MARGIN: f64 = 0.25;
const MAX_REFUSED_SCOUTS: u8 = 3;

#[derive(Clone, Debug, Default)]
pub(in crate::quota) struct Trickle {
    trial: Option<Trial>,
    refused_scouts: u8,
    /// The latest reset stated so far.
    last_reset: Time,
    last_remaining: i64,
    /// A reset has brought half the quota. Until one does, each may mean only that the next unit is due.
    has_reset_whole: bool,
}

impl Trickle {
    pub fn trial(&self, window: Duration, now: Time) -> Option<Trial> {
        let life = window.saturating_mul(FIRST_LIFE_IN_WINDOWS);
        self.trial.filter(|trial| trial.is_alive(life, now))
    }

    /// How long to wait for what would take `steady` at the quota's steady rate. `None` if scouts that went
    /// by this have been refused too often.
    pub fn time_for(&self, steady: Duration) -> Option<Duration> {
        let factor = 1.0 + MARGIN * f64::from(self.refused_scouts + 1);
        (self.refused_scouts <= MAX_REFUSED_SCOUTS).then(|| scale(steady, factor))
    }

    /// Returns whether the count is the first since a reset.
    pub fn note_reset(&mut self, count: &Evidence) -> bool {
        let Some(reset) = count.reset else {
            return false;
        };
        let last = self.last_reset;
        self.last_reset = last.max(reset.likely);
        let has_just_reset =
            reset.earliest - last > count.window / 2 && count.departed - last < count.window / 4;
        let risen = count.remaining - std::mem::replace(&mut self.last_remaining, count.remaining);
        self.has_reset_whole |= has_just_reset && risen >= count.size / 2;
        has_just_reset
    }

    /// `resets_span_window` if the furthest reset seen is most of a window that the server states.
    pub fn on_count(&mut self, count: &Evidence, resets_span_window: bool) {
        let Some(reset) = count.reset else { return };
        let has_just_reset = self.note_reset(count) && !count.has_company;
        let is_window = self.has_reset_whole || resets_span_window;
        let brought_little = has_just_reset && is_window && count.remaining < count.size / 4;
        let asked = count.retry_after.filter(|_| count.is_shortage());
        let is_back_sooner = asked.is_some_and(|asked| asked < (reset.earliest - count.now) / 2);
        if brought_little || is_back_sooner {
            if self.trial(count.window, count.now).is_none() {
                self.refused_scouts = 0;
            }
            Trial::support(
                &mut self.trial,
                count.window.saturating_mul(FIRST_LIFE_IN_WINDOWS),
                count.now,
            );
        }
    }

    /// A scout that went before the reset was refused.
    pub fn on_refused(&mut self) {
        self.refused_scouts = self
            .refused_scouts
            .saturating_add(1)
            .min(MAX_REFUSED_SCOUTS + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::{super::testing::*, *};
    use crate::base::Reset;

    /// The first answer of each minute leaves this much.
    fn after_windows(remaining: &[i64]) -> Trickle {
        let mut trickle = Trickle::default();
        for (minute, remaining) in (0..).zip(remaining) {
            let start = 60.0 * f64::from(minute);
            let reset = Some(Reset::exactly(at(start + 60.0)));
            trickle.on_count(
                &Evidence {
                    reset,
                    ..count(start, *remaining)
                },
                true,
            );
        }
        trickle
    }

    #[test]
    fn a_reset_that_brings_little_starts_it_and_time_ends_it() {
        assert!(
            after_windows(&[99, 99])
                .trial(secs(60.0), at(61.0))
                .is_none()
        );
        let trickle = after_windows(&[99, 1]);
        assert!(trickle.trial(secs(60.0), at(61.0)).is_some());
        assert!(trickle.trial(secs(60.0), at(301.0)).is_none());
    }

    #[test]
    fn refused_scouts_lengthen_the_wait_and_then_end_it() {
        let mut trickle = after_windows(&[99, 1]);
        for wait in [5.0, 6.0, 7.0, 8.0] {
            assert_eq!(trickle.time_for(secs(4.0)), Some(secs(wait)));
            trickle.on_refused();
        }
        assert_eq!(trickle.time_for(secs(4.0)), None);
    }
}

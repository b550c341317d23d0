//! The guess that the stated count trails our calls, as that of a counter spread over many machines does.
//!
//! - **Starts** when a count leaves out its own call, or when a call that had credit is refused. The calls of the
//!   last second or so are then taken off each count. The span grows with what later counts and refusals show.
//! - **Costs** the credit for those calls, until a later count gives it back.
//! - **Ends** when the count has stood still for longer than any counter lags, or after ten windows without the
//!   evidence.

use std::time::Duration;

use super::Evidence;
use crate::base::{Time, Trial};

const FIRST_LIFE_IN_WINDOWS: u32 = 10;
/// Distributed counters commonly exchange their counts each second. The rest allows for the exchange itself.
const FIRST_SPAN: Duration = Duration::from_millis(1_250);
/// A count that stays full for this long does not lag. It does not count our calls at all.
const MAX_SPAN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub(in crate::quota) struct Lag {
    trial: Option<Trial>,
    span: Duration,
    /// When the first of an unbroken run of full counts came.
    full_since: Option<Time>,
    /// The reset that came with that first count. A count that is full again after that has not stood still.
    full_until: Option<Time>,
    /// When a refusal last lengthened the span. The calls that were in flight then say nothing new.
    lengthened: Time,
}

impl Lag {
    pub fn trial(&self, window: Duration, now: Time) -> Option<Trial> {
        let life = window.saturating_mul(FIRST_LIFE_IN_WINDOWS);
        self.trial.filter(|trial| trial.is_alive(life, now))
    }

    /// How far the count trails, if it is believed to. A server whose count trailed by more than a third of its
    /// window could not enforce its limit.
    pub fn span(&self, window: Duration, now: Time) -> Option<Duration> {
        self.trial(window, now).map(|_| self.span.min(window / 3))
    }

    /// The count of a call that the server should have charged.
    pub fn on_count(&mut self, count: &Evidence) {
        if count.is_refusal || count.remaining < count.size {
            self.full_since = None;
            return;
        }
        let is_new_window =
            self.trial.is_some() && self.full_until.is_some_and(|reset| reset <= count.departed);
        let Some(since) = self.full_since.filter(|_| !is_new_window) else {
            self.full_since = Some(count.now);
            self.full_until = count
                .reset
                .map(|reset| reset.earliest.max(count.now + FIRST_SPAN));
            if !is_new_window {
                self.support(count.window, count.now);
            }
            return;
        };
        let stood_still = count.departed - since;
        if stood_still > MAX_SPAN {
            self.trial = None;
        } else {
            self.span = self.span.max(stood_still + stood_still / 4).min(MAX_SPAN);
        }
    }

    /// A call was refused although the count had shown enough for it.
    pub fn on_refused(&mut self, count: &Evidence) {
        if count.departed >= self.lengthened {
            if self.trial(count.window, count.now).is_some() {
                self.span = MAX_SPAN.min(self.span * 2);
            }
            self.lengthened = count.now;
            self.support(count.window, count.now);
        }
    }

    fn support(&mut self, window: Duration, now: Time) {
        if self.trial(window, now).is_none() {
            self.span = FIRST_SPAN;
        }
        Trial::support(
            &mut self.trial,
            window.saturating_mul(FIRST_LIFE_IN_WINDOWS),
            now,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::{super::testing::*, *};

    fn span_after(counts: &[(f64, i64)]) -> Option<Duration> {
        let mut lag = Lag::default();
        counts
            .iter()
            .for_each(|(time, remaining)| lag.on_count(&count(*time, *remaining)));
        lag.span(secs(60.0), at(10.0))
    }

    #[test]
    fn the_span_is_as_long_as_the_count_stood_still() {
        assert_eq!(span_after(&[(0.0, 99)]), None);
        assert_eq!(span_after(&[(0.0, 100), (1.0, 90)]), Some(secs(1.25)));
        assert_eq!(
            span_after(&[(0.0, 100), (2.05, 100), (3.0, 90)]),
            Some(secs(2.5))
        );
    }

    #[test]
    fn a_count_that_never_moves_does_not_lag() {
        assert_eq!(span_after(&[(0.0, 100), (6.0, 100), (7.0, 100)]), None);
    }

    #[test]
    fn each_burst_of_refusals_doubles_the_span_once_and_time_ends_it() {
        let mut lag = Lag::default();
        for time in [0.0, 0.01, 60.0, 60.01] {
            lag.on_refused(&count(time, 0));
        }
        assert_eq!(lag.span(secs(60.0), at(61.0)), Some(secs(2.5)));
        assert_eq!(lag.span(secs(60.0), at(1_300.0)), None);
    }
}

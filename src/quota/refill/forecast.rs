//! The guess that what we spend comes back one window later, so that our own log tells when there is more.
//!
//! A reset promises only one call, and finding out the rest costs a round trip. This guess holds for windows,
//! sliding logs and most buckets, but not for sliding counters or for a key that someone else uses too. So the log
//! *forecasts* what a call will find, and the call's count judges that.
//!
//! - **Starts** once the forecasts have been right about more than half the quota.
//! - **Costs** a burst of refusals. Each time that happens, it needs twice the proof to start again.
//! - **Ends** with one wrong forecast, or after four windows without a right one.

use std::time::Duration;

use super::window::Window;
use crate::{
    base::{Log, Span, Time, Trial},
    quota::{
        books::{Books, TRANSIT},
        guess::Evidence,
    },
};

const FIRST_LIFE_IN_WINDOWS: u32 = 4;
const MAX_SETBACKS: u8 = 6;
/// A test of the window's tight length leaves this long after the moment that it tests, for network jitter.
pub(super) const TEST_DELAY: Duration = Duration::from_millis(50);
/// A forecast tests the tight length only if that gave spending back within this time before the call left.
pub(super) const SHARP: Duration = Duration::from_millis(150);
/// A slower answer may have been counted a whole second after the moment that it was meant to test.
pub(super) const MAX_TEST_ANSWER: Duration = Duration::from_millis(750);

/// Counts spending for `window` from the moment that it left.
fn from_departure(window: Duration) -> Span {
    Span {
        window,
        transit: Duration::ZERO,
    }
}

/// What our log said that a call would find, made as the call left.
#[derive(Clone, Copy, Debug)]
struct Forecast {
    /// The call's sequence number.
    seq: u64,
    /// What was sure to be there anyway.
    credit: i64,
    /// The last count. Only what is found beyond it has come back.
    stated: i64,
    /// What there is if spending comes back after the window's proved length.
    proved: i64,
    /// The same for the window's tight length, while that is untested.
    tight: i64,
    /// The tight length promised more than the credit only a moment before, so a second more would not have.
    is_sharp: bool,
}

impl Forecast {
    fn tests_tight_length(&self) -> bool {
        self.is_sharp || self.tight > self.proved
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Forecasts {
    /// Our spending by its time of departure, which is the soonest that the server can have counted it.
    departures: Log,
    /// The forecast for a call in flight.
    pending: Option<Forecast>,
    /// How much has come back as forecast since the last wrong one.
    proof: i64,
    trial: Option<Trial>,
    /// The last forecast was wrong.
    was_wrong: bool,
    /// How often acting on the guess has met a refusal.
    setbacks: u8,
}

impl Forecasts {
    pub fn are_believed(&self, window: Duration, now: Time) -> bool {
        let life = window.saturating_mul(FIRST_LIFE_IN_WINDOWS);
        self.trial.is_some_and(|trial| trial.is_alive(life, now))
    }

    pub fn was_wrong(&self) -> bool {
        self.was_wrong
    }

    /// The soonest moment at which no more than `allowed` of our spending counts, in a window of this length.
    pub fn soonest_room(&self, allowed: i64, now: Time, window: Duration) -> Time {
        self.departures
            .falls_to(allowed, now, from_departure(window))
    }

    pub fn on_spend(&mut self, cost: i64, departed: Time, window: Duration) {
        self.departures
            .on_send_rounding_down(cost, departed, from_departure(window));
    }

    /// Forecasts what the call that is about to leave will find, by the window's `proved` length and by its `tight` one.
    pub fn make(&mut self, seq: u64, proved: Duration, tight: Option<Duration>, books: Books<'_>) {
        let (size, credit, now) = (books.terms.size, books.ledger.credit(), books.context.now);
        let room = |window| {
            size - books.log.used(
                now,
                Span {
                    window,
                    transit: TRANSIT,
                },
            )
        };
        let is_sharp = tight.filter(|_| credit < size).is_some_and(|tight| {
            let more_at = self.soonest_room(size - credit - 1, now - SHARP, tight);
            more_at > now - SHARP && more_at <= now - TEST_DELAY / 2
        });
        let forecast = Forecast {
            seq,
            credit,
            stated: books.ledger.remaining(),
            proved: room(proved),
            tight: room(tight.unwrap_or(proved)),
            is_sharp,
        };
        // A forecast whose answer never comes must not keep out all later ones.
        let keeps_place = |pending: Forecast| {
            seq.abs_diff(pending.seq) < size.unsigned_abs() && (pending.is_sharp || !is_sharp)
        };
        if !self.pending.is_some_and(keeps_place) && (is_sharp || forecast.tight > credit) {
            self.pending = Some(forecast);
        }
    }

    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    pub fn discard(&mut self, seq: u64) {
        self.pending.take_if(|forecast| forecast.seq == seq);
    }

    /// The tight length has changed, so a forecast by the old one shows nothing.
    pub fn discard_tight(&mut self) {
        self.pending
            .take_if(|forecast| forecast.tests_tight_length());
    }

    /// Holds a count against its call's forecast. `later` is the cost sent after the call, which the count may include.
    pub fn judge(&mut self, count: &Evidence, seq: u64, later: i64, window: &mut Window) {
        let Some(forecast) = self.pending.take_if(|forecast| forecast.seq == seq) else {
            return;
        };
        let found = count.remaining + if count.is_refusal { 0 } else { count.cost };
        let returned = found - forecast.credit.max(forecast.stated);
        let is_short_of = |expected| expected > forecast.credit && found + later < expected;
        if is_short_of(forecast.proved) {
            self.on_wrong();
            if window.length() < window.bound() {
                window.on_miss();
            }
        } else if is_short_of(forecast.tight)
            || forecast.is_sharp && is_short_of(forecast.credit + 1)
        {
            window.on_miss();
        } else if returned > 0 && found >= forecast.tight {
            self.on_right(returned, count);
            window.on_right(count.now);
            if forecast.tests_tight_length() {
                let is_hit = forecast.is_sharp && count.now - count.departed < MAX_TEST_ANSWER;
                window.on_tight_right(returned, is_hit, count);
            }
        }
    }

    /// A forecast was right, and `returned` more than our credit was there.
    fn on_right(&mut self, returned: i64, count: &Evidence) {
        self.was_wrong = false;
        self.proof = self.proof.saturating_add(returned);
        if self.proof > (count.size / 2).max(count.cost - 1) << self.setbacks {
            let life = count.window.saturating_mul(FIRST_LIFE_IN_WINDOWS);
            Trial::support(&mut self.trial, life, count.now);
        }
    }

    fn on_wrong(&mut self) {
        self.was_wrong = true;
        self.proof = 0;
        self.trial = None;
    }

    /// A call that went without credit was refused.
    pub fn on_refused(&mut self) {
        if self.trial.is_some() {
            self.setbacks = MAX_SETBACKS.min(self.setbacks + 1);
        }
        self.on_wrong();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quota::guess::testing::*;

    fn is_believed_after(forecasts: &mut Forecasts, returned: i64) -> bool {
        forecasts.on_right(returned, &count(0.0, 0));
        forecasts.are_believed(secs(60.0), at(1.0))
    }

    #[test]
    fn it_acts_only_after_half_the_quota_came_back_as_forecast() {
        let mut forecasts = Forecasts::default();
        assert!(!is_believed_after(&mut forecasts, 50));
        forecasts.on_wrong();
        assert!(!is_believed_after(&mut forecasts, 50));
        assert!(is_believed_after(&mut forecasts, 1));
        assert!(!forecasts.are_believed(secs(60.0), at(241.0)));
    }

    #[test]
    fn a_refusal_doubles_the_proof_that_it_needs() {
        let mut forecasts = Forecasts::default();
        is_believed_after(&mut forecasts, 100);
        forecasts.on_refused();
        assert!(!is_believed_after(&mut forecasts, 100));
        assert!(is_believed_after(&mut forecasts, 1));
    }
}

//! The guess that a quota gains a unit at a steady interval, so that nobody need wait for all of it.
//!
//! - **Starts** with any of three kinds of evidence:
//!   - *Resets* that stay in proportion to what is used while that doubles. They say when a token bucket is full, since a
//!     window's reset does not move later as calls are made.
//!   - A *trickle*: a reset that brings next to nothing, or a refusal that asks for much less than the wait until the reset.
//!     A sliding counter does so, and gains about its limit in a window.
//!   - *Counts* that rise, where no reset is stated. The rate begins as the whole quota in a window.
//! - **Costs** a refused scout or two, or a little speed near the quota's end.
//! - **Ends** for resets with one that is out of proportion, or with a refused scout. A trickle ends after four windows without
//!   its evidence, and after four refused scouts no call goes before the reset. Of counts, each quota's worth of gains halves the
//!   weight of all that came before.

use std::{ops::RangeInclusive, time::Duration};

use crate::{
    base::{Time, Trial, scale, seconds},
    quota::guess::Evidence,
};

/// A reset is evidence only if rounding leaves its interval per unit this exact. It is under the square root
/// of 2, so that two such answers cannot agree on a reset that stood still while the use doubled.
const MAX_UNCERTAINTY: f64 = 1.4;
/// A bucket that is kept empty cannot show again that it is one. So a refusal with no count is taken for a stray one if this many
/// answers have agreed with the fit since the last.
const ANSWERS_BETWEEN_STRAYS: u8 = 8;
const TRICKLE_LIFE_IN_WINDOWS: u32 = 4;
/// A sliding counter gives back the last window's spending, which was somewhat under the limit. So a scout waits
/// this much longer than the steady rate needs, and as much again for each scout that was refused.
const MARGIN: f64 = 0.25;
const MAX_REFUSED_SCOUTS: u8 = 3;
/// Counts are whole numbers, so a rate from fewer units than this would be mostly rounding.
const MIN_REMEMBERED: i64 = 16;

#[derive(Clone, Debug, Default)]
pub(super) struct Rate {
    fit: Option<Fit>,
    /// How many more answers must agree with the fit before it outlives another refused scout.
    doubt: u8,
    trickle: Option<Trial>,
    refused_scouts: u8,
    /// The latest reset stated so far, and the last count that came with one.
    last_reset: Time,
    last_remaining: i64,
    /// A reset has brought half the quota. Until one does, each may mean only that the next unit is due.
    has_reset_whole: bool,
    /// Units that counts have gained of late, and the time that this took.
    gained: f64,
    took: Duration,
    /// The time of the last count and the total counted so far, if the quota had room to refill then.
    last_total: Option<(Time, i64)>,
}

/// What an unbroken run of resets agrees on.
#[derive(Clone, Copy, Debug)]
struct Fit {
    /// The bounds on the seconds that one unit takes to come back.
    shortest: f64,
    longest: f64,
    least_used: i64,
    most_used: i64,
}

impl Rate {
    /// The longest that `amount` takes to come back, if resets show a token bucket.
    pub fn by_resets(&self, amount: i64) -> Option<Duration> {
        let fit = self.fit.filter(|fit| fit.most_used >= 2 * fit.least_used)?;
        Some(seconds(fit.longest * amount as f64))
    }

    /// The trial of a trickle, if one is believed in.
    pub fn trickle(&self, window: Duration, now: Time) -> Option<Trial> {
        let life = window.saturating_mul(TRICKLE_LIFE_IN_WINDOWS);
        self.trickle.filter(|trial| trial.is_alive(life, now))
    }

    /// How long a trickle needs for what would take `steady` at the quota's steady rate. `None` after too many refused scouts.
    pub fn by_trickle(&self, steady: Duration) -> Option<Duration> {
        let factor = 1.0 + MARGIN * f64::from(self.refused_scouts + 1);
        (self.refused_scouts <= MAX_REFUSED_SCOUTS).then(|| scale(steady, factor))
    }

    /// The time that `amount` takes to come back by the counts, given what it would take at the quota's steady rate.
    pub fn by_counts(&self, amount: i64, steady: Duration) -> Duration {
        let (amount, took) = (
            amount as f64,
            self.took.saturating_add(steady).as_secs_f64(),
        );
        seconds(amount * took / (self.gained + amount).max(1.0))
    }

    /// A count that may have a reset. `resets_span_window` if the furthest reset seen is most of a window that the server states.
    pub fn on_reset(&mut self, count: &Evidence, has_limit: bool, resets_span_window: bool) {
        let Some(reset) = count.reset else { return };
        let used = count.size - count.remaining;
        if has_limit && used > 1 {
            // The count is rounded down, so up to a unit less may be used than it says.
            let shortest = (reset.earliest - count.now).as_secs_f64() / used as f64;
            let longest = (reset.latest - count.departed).as_secs_f64() / (used - 1) as f64;
            self.refit(Fit {
                shortest,
                longest,
                least_used: used,
                most_used: used,
            });
        }

        let has_just_reset = self.note_reset(count) && !count.has_company;
        let is_window = self.has_reset_whole || resets_span_window;
        let brought_little = has_just_reset && is_window && count.remaining < count.size / 4;
        let asked = count.retry_after.filter(|_| count.is_shortage());
        let is_back_sooner = asked.is_some_and(|asked| asked < (reset.earliest - count.now) / 2);
        if brought_little || is_back_sooner {
            if self.trickle(count.window, count.now).is_none() {
                self.refused_scouts = 0;
            }
            let life = count.window.saturating_mul(TRICKLE_LIFE_IN_WINDOWS);
            Trial::support(&mut self.trickle, life, count.now);
        }
    }

    fn refit(&mut self, new: Fit) {
        self.fit
            .take_if(|fit| new.shortest > fit.longest || fit.shortest > new.longest);
        if new.longest <= new.shortest * MAX_UNCERTAINTY {
            self.doubt = self.doubt.saturating_sub(1);
            let fit = self.fit.get_or_insert(new);
            fit.shortest = fit.shortest.max(new.shortest);
            fit.longest = fit.longest.min(new.longest);
            fit.least_used = fit.least_used.min(new.least_used);
            fit.most_used = fit.most_used.max(new.most_used);
        }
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

    /// A count with no reset. `total` is the bounds on what is left plus all that we have ever spent, which only a refill makes
    /// grow. Calls in flight blur it, so a gain counts from the upper bound at the start to the lower bound now.
    pub fn on_count(&mut self, total: RangeInclusive<i64>, count: &Evidence) {
        // A quota that has filled up stopped gaining at some unknown time.
        let may_have_filled = count.remaining >= count.size - count.size / 8;
        let mut counted = *total.end();
        if let Some((then, before)) = self.last_total.filter(|_| !may_have_filled) {
            // A refused call is in the total as sent, but took nothing.
            if !count.is_refusal {
                let gain = total.start().wrapping_sub(before).max(0);
                counted = before.wrapping_add(gain);
                self.gained += gain as f64;
            }
            self.took = self.took.saturating_add(count.now - then);
            if self.gained > count.size.max(MIN_REMEMBERED) as f64 {
                self.gained /= 2.0;
                self.took /= 2;
            }
        }
        self.last_total = (count.remaining <= count.size / 2).then_some((count.now, counted));
    }

    /// A scout that went before the reset was refused. `is_bare` if the refusal stated no count, and so may have another cause.
    pub fn on_refused(&mut self, is_bare: bool) {
        self.fit.take_if(|_| !is_bare || self.doubt > 0);
        self.doubt = ANSWERS_BETWEEN_STRAYS;
        self.refused_scouts = (self.refused_scouts + 1).min(MAX_REFUSED_SCOUTS + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{base::Reset, quota::guess::testing::*};

    /// After counts that came at these seconds, with these amounts left and these resets.
    fn after(counts: impl IntoIterator<Item = (f64, i64, f64)>) -> Rate {
        let mut rate = Rate::default();
        for (seconds, remaining, reset) in counts {
            let reset = Some(Reset::exactly(at(reset)));
            rate.on_reset(
                &Evidence {
                    reset,
                    ..count(seconds, remaining)
                },
                true,
                true,
            );
        }
        rate
    }

    /// A burst that spends the whole quota, where `reset` gives the wait for each amount used.
    fn after_burst(reset: impl Fn(f64) -> f64) -> Rate {
        after((1..=100).map(|used| (0.0, 100 - used, reset(used as f64))))
    }

    #[test]
    fn a_reset_in_proportion_to_the_use_gives_the_time_for_a_unit() {
        let mut rate = after_burst(|used| used * 36.0);
        assert_eq!(rate.by_resets(2).unwrap().as_secs(), 72);
        rate.on_refused(true);
        assert!(rate.by_resets(2).is_some());
        rate.on_refused(true);
        assert_eq!(rate.by_resets(2), None);
    }

    #[test]
    fn a_window_and_a_bucket_that_refills_in_steps_do_not_fit() {
        assert_eq!(after_burst(|_| 3_600.0).by_resets(1), None);
        assert_eq!(
            after_burst(|used| (used / 20.0).ceil() * 720.0).by_resets(1),
            None
        );
    }

    #[test]
    fn a_reset_that_brings_little_starts_a_trickle_and_time_ends_it() {
        let trickles = |remaining, seconds| {
            let rate = after([(0.0, 99, 60.0), (60.0, remaining, 120.0)]);
            rate.trickle(secs(60.0), at(seconds)).is_some()
        };
        assert_eq!(
            [trickles(99, 61.0), trickles(1, 61.0), trickles(1, 301.0)],
            [false, true, false]
        );
    }

    #[test]
    fn refused_scouts_lengthen_the_wait_for_a_trickle_and_then_end_it() {
        let mut rate = Rate::default();
        for wait in [5.0, 6.0, 7.0, 8.0] {
            assert_eq!(rate.by_trickle(secs(4.0)), Some(secs(wait)));
            rate.on_refused(true);
        }
        assert_eq!(rate.by_trickle(secs(4.0)), None);
    }

    #[test]
    fn counts_move_it_from_the_first_guess_to_the_rate_seen_of_late() {
        let mut rate = Rate::default();
        assert_eq!(rate.by_counts(1, secs(0.6)), secs(0.6));
        for (from, gap) in [(0, 2.0), (10_000, 0.1)] {
            for unit in from..from + 500 {
                rate.on_count(unit.into()..=unit.into(), &count(f64::from(unit) * gap, 5));
            }
            assert!((rate.by_counts(1, secs(0.6)).as_secs_f64() - gap).abs() < 0.05);
            rate.on_count(0..=0, &count(1_000.0, 100));
        }
    }
}

//! The guess at when a spent quota has more, where accepted answers state no reset.
//!
//! - **Starts** when such a quota is empty. A scout goes when the refill or the window says, or at the end of
//!   the allowance if that is sooner.
//! - **Costs** a refused scout for each doubling of the allowance. A refusal that states a wait also shows the
//!   window's length. While refusals state none, scouts go at a quarter of the time that the quota has been empty.
//! - **Ends** when the quota has more. The allowance is kept for ten windows.

use std::time::Duration;

use super::Evidence;
use crate::base::{Time, Trial};

const FIRST_LIFE_IN_WINDOWS: u32 = 10;

#[derive(Clone, Debug, Default)]
pub(in crate::quota) struct UnstatedReset {
    trial: Option<Trial>,
    /// When a scout was first refused, if none has been accepted since.
    empty_since: Option<Time>,
    /// When a call last found the quota untouched, which is when its window began.
    opened: Option<Time>,
    /// The last two lengths that refusals showed.
    lengths: [Option<Duration>; 2],
}

impl UnstatedReset {
    pub fn trial(&self, window: Duration, now: Time) -> Trial {
        let life = window.saturating_mul(FIRST_LIFE_IN_WINDOWS);
        self.trial
            .filter(|trial| trial.is_alive(life, now))
            .unwrap_or(Trial::begin(now))
    }

    /// The shorter of the last two lengths, since a window that someone else used up makes one seem twice as long.
    pub fn window(&self) -> Option<Duration> {
        self.lengths.into_iter().flatten().min()
    }

    /// How long the quota has refused every scout.
    pub fn empty_for(&self, now: Time) -> Duration {
        self.empty_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// `has_risen` if the count shows more than our credit was.
    pub fn on_accepted(&mut self, count: &Evidence, has_risen: bool) {
        self.empty_since = None;
        if count.remaining + count.cost >= count.size {
            self.opened = Some(count.departed);
        } else if has_risen && count.remaining < count.size / 2 {
            // The quota refills bit by bit, so a refusal's wait is not the end of a window.
            self.opened = None;
            self.lengths = [None; 2];
        }
    }

    /// The quota was too low for a call. `reset` is when the refusal says that there is more, if it does.
    pub fn on_refused(&mut self, reset: Option<Time>, window: Duration, now: Time) {
        let mut trial = self.trial(window, now);
        self.empty_since = self.empty_since.or(Some(now));
        let length = reset.and_then(|reset| Some(reset - self.opened.take()?));
        if let Some(length) = length.filter(|length| !length.is_zero()) {
            self.lengths = [Some(length), self.lengths[0]];
        }
        trial.confirm_for(length.unwrap_or_default(), now);
        self.trial = Some(trial);
    }
}

#[cfg(test)]
mod tests {
    use super::{super::testing::*, *};

    fn run_dry(guess: &mut UnstatedReset, opened: f64, reset: f64) {
        guess.on_accepted(&count(opened, 99), true);
        guess.on_refused(Some(at(reset)), secs(60.0), at(opened + 10.0));
    }

    #[test]
    fn a_window_is_believed_to_be_longer_only_when_two_refusals_say_so() {
        let mut guess = UnstatedReset::default();
        run_dry(&mut guess, 0.0, 60.0);
        run_dry(&mut guess, 60.0, 180.0);
        assert_eq!(guess.window(), Some(secs(60.0)));
        run_dry(&mut guess, 180.0, 300.0);
        assert_eq!(guess.window(), Some(secs(120.0)));
    }

    #[test]
    fn refusals_double_the_allowance_until_it_fades() {
        let mut guess = UnstatedReset::default();
        for time in [0.0, 10.0, 30.0] {
            guess.on_refused(None, secs(60.0), at(time));
        }
        assert_eq!(guess.empty_for(at(30.0)), secs(30.0));
        assert_eq!(guess.trial(secs(60.0), at(30.0)).allowance(), secs(80.0));
        assert_eq!(guess.trial(secs(60.0), at(5_000.0)).allowance(), secs(10.0));
    }
}

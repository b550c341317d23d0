//! A spent quota whose accepted answers state no reset, where only a scout can tell that there is more.
//!
//! - **Starts** when such a quota is empty. A scout goes when the rate or the window says, or at the end of
//!   the allowance if that is sooner.
//! - **Costs** a refused scout for each doubling of the allowance. While refusals state no wait, scouts go at a quarter of
//!   the time that the quota has been empty.
//! - **Ends** when the quota has more. The allowance is kept for ten windows.

use std::time::Duration;

use crate::base::{Time, Trial};

const FIRST_LIFE_IN_WINDOWS: u32 = 10;

#[derive(Clone, Debug, Default)]
pub(super) struct Unknown {
    trial: Option<Trial>,
    /// When a scout was first refused, if none has been accepted since.
    empty_since: Option<Time>,
}

impl Unknown {
    pub fn trial(&self, window: Duration, now: Time) -> Trial {
        let life = window.saturating_mul(FIRST_LIFE_IN_WINDOWS);
        self.trial
            .filter(|trial| trial.is_alive(life, now))
            .unwrap_or(Trial::begin(now))
    }

    /// How long the quota has refused every scout.
    pub fn empty_for(&self, now: Time) -> Duration {
        self.empty_since.map_or(Duration::ZERO, |since| now - since)
    }

    pub fn on_accepted(&mut self) {
        self.empty_since = None;
    }

    /// The quota was too low for a call. `shown` is the length of the window, if the refusal shows that.
    pub fn on_refused(&mut self, shown: Option<Duration>, window: Duration, now: Time) {
        let mut trial = self.trial(window, now);
        trial.confirm_for(shown.unwrap_or_default(), now);
        self.trial = Some(trial);
        self.empty_since = self.empty_since.or(Some(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::*;

    #[test]
    fn refusals_double_the_allowance_until_it_fades() {
        let mut guess = Unknown::default();
        for time in [0.0, 10.0, 30.0] {
            guess.on_refused(None, secs(60.0), at(time));
        }
        assert_eq!(guess.empty_for(at(30.0)), secs(30.0));
        assert_eq!(guess.trial(secs(60.0), at(30.0)).allowance(), secs(80.0));
        assert_eq!(guess.trial(secs(60.0), at(5_000.0)).allowance(), secs(10.0));
    }
}

//! The guess that someone else spends the same quota.
//!
//! - **Starts** when the count has fallen by more than we spent three times within a few windows.
//! - **Costs** a margin that is left unspent, of a quarter of the quota at most and usually a unit or two.
//! - **Ends** when a call that goes into the margin finds it untouched, or after some windows without a sign.

use std::time::Duration;

use crate::base::{Time, Trial};

const FIRST_LIFE_IN_WINDOWS: u32 = 2;
/// One or two falls are explained by calls that overtook each other, or by a cost that was not known yet.
const CONFIRMATIONS_NEEDED: u8 = 2;
/// Our count is out of date for a round trip each way, and for about this long between calls.
const BLIND_TIME: Duration = Duration::from_millis(500);
const MAX_SHARE: f64 = 0.25;

#[derive(Clone, Debug, Default)]
pub(in crate::quota) struct CrossTraffic {
    trial: Option<Trial>,
    last_sign: Time,
}

impl CrossTraffic {
    /// `None` unless cross traffic is believed in.
    pub fn trial(&self, window: Duration, now: Time) -> Option<Trial> {
        let life = window.saturating_mul(FIRST_LIFE_IN_WINDOWS);
        self.trial.filter(|trial| {
            trial.confirmations() >= CONFIRMATIONS_NEEDED && trial.is_alive(life, now)
        })
    }

    /// What someone who takes half the quota spends while our count is out of date.
    pub fn margin(size: i64, window: Duration, round_trip: Duration) -> i64 {
        let blind = round_trip.saturating_mul(2).saturating_add(BLIND_TIME);
        let share = (blind.div_duration_f64(window) / 2.0).min(MAX_SHARE);
        (size as f64 * share).round() as i64
    }

    /// The count fell by more than we spent.
    pub fn on_sign(&mut self, window: Duration, now: Time) {
        Trial::support(
            &mut self.trial,
            window.saturating_mul(FIRST_LIFE_IN_WINDOWS),
            now,
        );
        self.last_sign = now;
    }

    /// A call left so little that cross traffic would show, and none did.
    pub fn on_no_sign(&mut self, window: Duration, now: Time) {
        if now - self.last_sign > window.saturating_mul(FIRST_LIFE_IN_WINDOWS) {
            self.trial = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::testing::*, *};

    fn after_signs(times: &[f64]) -> CrossTraffic {
        let mut cross_traffic = CrossTraffic::default();
        times
            .iter()
            .for_each(|time| cross_traffic.on_sign(secs(60.0), at(*time)));
        cross_traffic
    }

    #[test]
    fn it_takes_three_signs_that_are_close_together() {
        assert!(
            after_signs(&[0.0, 1.0])
                .trial(secs(60.0), at(2.0))
                .is_none()
        );
        assert!(
            after_signs(&[0.0, 1.0, 2.0])
                .trial(secs(60.0), at(2.0))
                .is_some()
        );
        assert!(
            after_signs(&[0.0, 500.0, 1_000.0])
                .trial(secs(60.0), at(1_000.0))
                .is_none()
        );
    }

    #[test]
    fn time_or_an_untouched_margin_ends_it() {
        let mut cross_traffic = after_signs(&[0.0, 1.0, 2.0]);
        assert!(cross_traffic.trial(secs(60.0), at(482.0)).is_none());
        cross_traffic.on_no_sign(secs(60.0), at(130.0));
        assert!(cross_traffic.trial(secs(60.0), at(130.0)).is_none());
    }

    #[test]
    fn the_margin_grows_with_the_round_trip_up_to_a_quarter() {
        let margins =
            [0.05, 2.75, 60.0].map(|trip| CrossTraffic::margin(1_000, secs(60.0), secs(trip)));
        assert_eq!(margins, [5, 50, 250]);
    }
}

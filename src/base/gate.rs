//! A gate is closed, then lets scouts through, and then is open. Hosts, routes and quotas each have one.
//!
//! How long it is closed is a fact. Scouts rest on the guess that a second call would be refused if the first is, so that one
//! goes ahead of the rest. The gate times the closure and the scouts, and its owner records whether it is open.
//!
//! - **Starts** when nothing is known: at a host's or a route's first call, after a hold, and when a spent
//!   quota should have more.
//! - **Costs** one round trip. While scouts go unanswered their number doubles each interval, so 1,000 calls to
//!   a silent host have all left after ten intervals.
//! - **Ends** with any answer that is not a refusal.

use std::time::Duration;

use super::time::Time;

/// Scouts go in waves, one wave each interval.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gate {
    closed_until: Time,
    /// The size of the present wave, which is zero if no scout is out.
    wave: u32,
    /// How many more the wave has room for.
    places: u32,
    /// The sequence number of the wave's first scout.
    first_seq: u64,
    next_wave: Time,
}

impl Gate {
    pub fn closed_until(&self) -> Time {
        self.closed_until
    }

    /// Closes the gate until then at least.
    pub fn close_until(&mut self, until: Time) {
        self.closed_until = self.closed_until.max(until);
    }

    /// Whether a scout has gone whose news is still awaited.
    pub fn has_scouts_out(&self) -> bool {
        self.places < self.wave
    }

    /// When the next scout may go, unless the gate is closed.
    pub fn next_scout(&self) -> Time {
        if self.places > 0 {
            Time::PAST
        } else {
            self.next_wave
        }
    }

    pub fn on_send(&mut self, seq: u64, interval: Duration, now: Time) {
        if now >= self.next_wave {
            // The wave grows only if the last one was what kept calls waiting.
            let was_full = self.places == 0 && now < self.next_wave + interval;
            self.wave = if was_full {
                self.wave.saturating_mul(2).max(1)
            } else {
                1
            };
            self.places = self.wave;
            self.first_seq = seq;
            self.next_wave = now + interval;
        }
        self.places = self.places.saturating_sub(1);
    }

    /// The call with this sequence number ended without news, so another may take its place.
    pub fn on_no_news(&mut self, seq: u64) {
        if seq >= self.first_seq {
            self.places = self.wave.min(self.places.saturating_add(1));
        }
    }

    /// No scout goes before then, whatever becomes of those that are out.
    pub fn pause_until(&mut self, next_wave: Time) {
        *self = Gate {
            closed_until: self.closed_until,
            next_wave,
            ..Gate::default()
        };
    }

    /// The news of the scouts that are out is no longer awaited.
    pub fn end_scouting(&mut self) {
        self.pause_until(Time::PAST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::*;

    fn send_wave(gate: &mut Gate, now: Time) -> usize {
        let send = || (gate.next_scout() <= now).then(|| gate.on_send(0, secs(2.0), now));
        std::iter::from_fn(send).count()
    }

    #[test]
    fn silence_doubles_each_wave_and_a_pause_starts_again_from_one() {
        let mut gate = Gate::default();
        let waves =
            [0.0, 1.0, 2.0, 4.0, 6.0, 60.0].map(|seconds| send_wave(&mut gate, at(seconds)));
        assert_eq!(waves, [1, 0, 2, 4, 8, 1]);
    }

    #[test]
    fn a_scout_that_fails_makes_way_for_one_other() {
        let mut gate = Gate::default();
        send_wave(&mut gate, at(0.0));
        gate.on_no_news(0);
        assert!(!gate.has_scouts_out());
        assert_eq!(send_wave(&mut gate, at(0.5)), 1);
        assert_eq!(send_wave(&mut gate, at(2.0)), 2);
    }
}

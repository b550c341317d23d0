//! What answers show of a host's speed and of its clock.

use std::time::Duration;

use super::Time;

const MIN_SCOUT_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Timing {
    /// The average time to an answer, in microseconds.
    usual: i64,
    fastest: i64,
    samples: u8,
    /// How far the server's clock is ahead of ours at least, in microseconds.
    offset: Option<i64>,
}

impl Timing {
    pub fn on_accepted(&mut self, sent: Time, now: Time) {
        let took = (now.as_micros() - sent.as_micros()).max(0);
        self.fastest = if self.samples == 0 {
            took
        } else {
            self.fastest.min(took)
        };
        self.samples = self.samples.saturating_add(1);
        self.usual += if self.samples < 8 {
            (took - self.usual) / i64::from(self.samples)
        } else {
            (took - self.usual) / 8
        };
    }

    /// `Date` is rounded down and then travels, so the largest difference seen is the truest.
    pub fn on_date(&mut self, date: Duration, sent: Time, now: Time) {
        let date = (Time::PAST + date).as_micros();
        let (least, most) = (
            date - now.as_micros(),
            date.saturating_add(1_000_000) - sent.as_micros(),
        );
        // An offset that this answer rules out came from another server, or from before a clock was set.
        self.offset = Some(
            self.offset
                .filter(|known| *known <= most)
                .map_or(least, |known| known.max(least)),
        );
    }

    /// The latest that a moment on the server's clock can be on ours.
    pub fn local(&self, server_time: Duration) -> Option<Time> {
        self.offset
            .map(|offset| (Time::PAST + server_time).shifted(-offset))
    }

    pub fn usual(&self) -> Duration {
        Duration::from_micros(self.usual.unsigned_abs())
    }

    /// A part of every round trip that is surely spent: an answer's way back plus the next call's way there.
    pub fn sure_delay(&self) -> Duration {
        let micros = if self.samples < 8 {
            0
        } else {
            self.fastest * 9 / 10 - (self.usual - self.fastest) / 2
        };
        Duration::from_micros(micros.max(0).unsigned_abs())
    }

    /// How long an unanswered scout keeps the next one waiting.
    pub fn scout_interval(&self) -> Duration {
        MIN_SCOUT_INTERVAL.max(self.usual().saturating_mul(2))
    }
}

//! What answers show of a host's speed and of its clock.

use std::time::Duration;

use crate::base::{FIRST_ALLOWANCE, Time};

/// Scouts are at least this far apart, which is longer than nearly any answer takes.
const MIN_SCOUT_INTERVAL: Duration = Duration::from_secs(2);
/// How many answers the average is over.
const SAMPLES: u8 = 8;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    /// The average time to an answer.
    usual: Duration,
    samples: u8,
    /// How far the server's clock is ahead of ours at least, in microseconds.
    offset: Option<i64>,
}

impl Timing {
    pub fn on_accepted(&mut self, took: Duration) {
        let is_first = self.samples == 0;
        self.samples = SAMPLES.min(self.samples + 1);
        // A long poll says nothing about other calls, so one answer can move the average only so far.
        let sample = if is_first || took <= MIN_SCOUT_INTERVAL {
            took
        } else {
            took.min(MIN_SCOUT_INTERVAL.max(self.usual * 4))
        };
        let samples = u64::from(self.samples);
        let [usual, sample] = [self.usual, sample].map(|span| span.as_nanos() as u64);
        self.usual = Duration::from_nanos(usual - usual / samples + sample / samples);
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
        self.usual
    }

    /// How long an unanswered scout keeps the next ones waiting.
    pub fn scout_interval(&self) -> Duration {
        self.usual
            .saturating_mul(2)
            .clamp(MIN_SCOUT_INTERVAL, FIRST_ALLOWANCE)
    }
}

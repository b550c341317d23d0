//! What a worker knows of the log's clock, and of how far away Redis is.

use std::time::Duration;

use crate::pace::Time;

/// The shortest round trip is forgotten by this part of the difference with each longer one.
const FADE: u32 = 64;

#[derive(Clone, Copy, Debug, Default)]
pub struct LogClock {
    /// How far it is ahead of ours at least, in microseconds. `None` before the first reply.
    skew: Option<i64>,
    shortest_trip: Duration,
}

impl LogClock {
    pub fn skew(self) -> i64 {
        self.skew.unwrap_or(0)
    }

    pub fn to_log(self, local: Time) -> Time {
        local.on_clock_ahead_by(self.skew())
    }

    pub fn to_local(self, log: Time) -> Time {
        log.on_clock_ahead_by(-self.skew())
    }

    /// A reply all but never comes sooner than this, so a bid may be made this long before its calls are due.
    pub fn lead(self) -> Duration {
        self.shortest_trip - self.shortest_trip / 8
    }

    /// The log's clock said `log` at some moment between `sent` and `now`.
    pub fn on_reply(&mut self, sent: Time, log: Time, now: Time) {
        let (least, most) = (
            log.as_micros().saturating_sub(now.as_micros()),
            log.as_micros().saturating_sub(sent.as_micros()),
        );
        let trip = now - sent;
        self.shortest_trip = match self.skew {
            // A first trip includes connecting.
            None => Duration::ZERO,
            Some(_) if self.shortest_trip.is_zero() || trip < self.shortest_trip => trip,
            Some(_) => {
                self.shortest_trip + (trip - self.shortest_trip).min(self.shortest_trip) / FADE
            }
        };
        // A skew that this reply rules out was another primary's, or has drifted.
        let known = self.skew.filter(|known| *known <= most);
        self.skew = Some(known.map_or(least, |known| known.max(least)));
    }
}

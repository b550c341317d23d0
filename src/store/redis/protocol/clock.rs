//! What a worker knows of the feed's clock, and of how far away Redis is.

use std::time::Duration;

use crate::base::Time;

/// Each longer round trip moves the shortest one a sixty-fourth of the way toward it, so that a slower network is noticed.
const FADE: u32 = 64;
/// A skew that grows by more than this is another clock's, and not a better reading of the same.
const JUMP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub struct FeedClock {
    /// How far it is ahead of ours at least, in microseconds. `None` before the first reply.
    skew: Option<i64>,
    /// What that was before the last reply, if that came from a primary whose clock is further ahead.
    before_jump: Option<i64>,
    shortest_trip: Duration,
}

impl FeedClock {
    pub fn skew(self) -> i64 {
        self.skew.unwrap_or(0)
    }

    /// The clock that stamped an entry. The old primary's stamps would look so old by the new one's that their spending
    /// had expired.
    pub fn of_stamp(self, stamp: Time, now: Time) -> FeedClock {
        let old = self.before_jump.filter(|old| stamp <= now.shifted(*old));
        FeedClock {
            skew: old.or(self.skew),
            ..self
        }
    }

    pub fn to_feed(self, local: Time) -> Time {
        local.on_clock_ahead_by(self.skew())
    }

    pub fn to_local(self, feed: Time) -> Time {
        feed.on_clock_ahead_by(-self.skew())
    }

    /// A reply all but never comes sooner than this, so a bid may be made this long before its calls are due.
    pub fn lead(self) -> Duration {
        self.shortest_trip - self.shortest_trip / 8
    }

    /// The feed's clock said `feed` at some moment between `sent` and `now`.
    pub fn on_reply(&mut self, sent: Time, feed: Time, now: Time) {
        let (least, most) = (
            feed.as_micros().saturating_sub(now.as_micros()),
            feed.as_micros().saturating_sub(sent.as_micros()),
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
        self.before_jump = self
            .skew
            .filter(|known| Time::from_micros(least) - Time::from_micros(*known) > JUMP);
        // A skew that this reply rules out was another primary's, or has drifted.
        let known = self.skew.filter(|known| *known <= most);
        self.skew = Some(known.map_or(least, |known| known.max(least)));
    }
}

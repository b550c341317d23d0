//! How a worker waits for something that only another worker's entry can bring: by having entries pushed to it, or
//! else by asking again and again.

use std::time::Duration;

use crate::base::Time;

/// A wait that is over within this time is not worth a subscription.
const BEFORE_PUSHES: Duration = Duration::from_millis(20);
/// The subscription outlasts the wait by this, since another often follows.
const AFTER_PUSHES: Duration = Duration::from_secs(2);
/// After pushes have failed, they are not tried for this long.
const PUSH_RETRY: Duration = Duration::from_secs(10);
/// The worker at the head of the line asks after this part of the time that it has waited, within these bounds. The
/// second in line asks half as often, and so on.
const POLL_PART: u32 = 8;
const POLL: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(200));
const MAX_POLL: Duration = Duration::from_secs(1);
/// A worker that has made way for this long, with nobody going, passes those that are in line. They may be dead.
const PATIENCE: Duration = Duration::from_millis(250);
/// After this it makes way for them again.
const PASSED_FOR: Duration = Duration::from_secs(2);

/// What a worker that is not the only one waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    /// A time. Another worker may yet find out that there is room sooner, which is worth a push but not a poll.
    Time,
    /// Another worker's entry, which may come at any moment.
    Entry,
    /// Those ahead of it in line, for whom there is room.
    MakingWay,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    /// When the present wait for other workers began, and when the worker last had such a wait.
    since: Option<Time>,
    last_long_wait: Time,
    /// How long the last wait took, which the next may well take too.
    last_wait: Duration,
    polls: bool,
    is_listening: bool,
    /// Until when entries are known to be pushed.
    pushed_until: Time,
    deaf_until: Time,
    making_way_since: Option<Time>,
    /// The turn before which the line has been passed, and until when.
    passed: (u64, Time),
    /// When a call last waited for a written limit.
    last_limited: Time,
}

impl Waiting {
    /// Notes what the latest plan waits for, if anything.
    pub fn on_plan(&mut self, wait: Option<Awaited>, now: Time) {
        if let Some(since) = self.since.filter(|_| wait.is_none()) {
            self.last_wait = now - since;
        }
        self.since = self.since.or(Some(now)).filter(|_| wait.is_some());
        let makes_way = wait == Some(Awaited::MakingWay);
        self.making_way_since = self.making_way_since.or(Some(now)).filter(|_| makes_way);
        self.polls = wait > Some(Awaited::Time);
        if self.since.is_some_and(|since| now - since >= BEFORE_PUSHES) {
            self.last_long_wait = now;
        }
    }

    /// A call waits for a written limit.
    pub fn on_limited(&mut self, now: Time) {
        self.last_limited = now;
    }

    pub fn last_limited(&self) -> Time {
        self.last_limited
    }

    /// Some worker's bid won, so the line moves.
    pub fn on_win(&mut self) {
        self.making_way_since = None;
    }

    /// When the worker stops making way. `trip` is the time that a rival needs to reach Redis and back.
    pub fn patience_ends(&self, trip: Duration) -> Time {
        self.making_way_since
            .map_or(Time::NEVER, |since| since + PATIENCE + trip * 2)
    }

    /// Returns the turn before which the worker makes way for nobody. `next_turn` is the next that will be given out.
    pub fn passed(&mut self, next_turn: u64, trip: Duration, now: Time) -> u64 {
        if self.patience_ends(trip) <= now {
            self.passed = (next_turn, now + PASSED_FOR);
            self.making_way_since = None;
        }
        let (turn, until) = self.passed;
        if now < until { turn } else { 0 }
    }

    pub fn wants_pushes(&self, now: Time) -> bool {
        now >= self.deaf_until && now < self.last_long_wait + AFTER_PUSHES
            || self.is_listening && self.since.is_some()
    }

    pub fn on_listening(&mut self) {
        self.is_listening = true;
    }

    /// The subscription has ended, because it failed or because it was no longer wanted.
    pub fn on_deaf(&mut self, now: Time) {
        if self.wants_pushes(now) {
            self.deaf_until = now + PUSH_RETRY;
        }
        self.stop_listening();
    }

    pub fn stop_listening(&mut self) {
        self.is_listening = false;
        self.pushed_until = Time::PAST;
    }

    pub fn is_listening(&self) -> bool {
        self.is_listening
    }

    /// Redis has published an entry that asked for pushes until this time.
    pub fn on_published(&mut self, until: Time) {
        if self.is_listening {
            self.pushed_until = self.pushed_until.max(until);
        }
    }

    pub fn is_pushed_to(&self, now: Time) -> bool {
        now < self.pushed_until
    }

    /// Whether the worker waits and listens, and has yet to ask for pushes.
    pub fn must_ask_for_pushes(&self, now: Time) -> bool {
        self.since.is_some() && self.is_listening && !self.is_pushed_to(now)
    }

    /// When the present wait will have lasted long enough for a subscription, if it has not yet.
    pub fn next_subscription(&self, now: Time) -> Time {
        let due = self.since.map(|since| since + BEFORE_PUSHES);
        due.filter(|due| *due > now).unwrap_or(Time::NEVER)
    }

    /// When to read the feed next, with `ahead` workers before this one. `synced` is when it was last read.
    pub fn next_poll(&self, ahead: u32, synced: Time, now: Time) -> Time {
        let Some(since) = self.since.filter(|_| self.polls && !self.is_pushed_to(now)) else {
            return Time::NEVER;
        };
        let interval = ((synced - since).max(self.last_wait / 2) / POLL_PART).clamp(POLL.0, POLL.1);
        synced + interval.saturating_mul(ahead + 1).min(MAX_POLL)
    }
}

//! The rules' answers: go, not before, or not at all.

use std::time::Duration;

use super::{Time, guess::Trial};
use crate::headers::Unit;

/// What a call waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Hold,
    Scout,
    Budget,
    Pace,
    WrittenLimit,
    Concurrency,
    /// Earlier calls, or another worker's turn.
    Queue,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        match self {
            Reason::Hold => "hold",
            Reason::Scout => "scout",
            Reason::Budget => "budget",
            Reason::Pace => "pace",
            Reason::WrittenLimit => "written limit",
            Reason::Concurrency => "concurrency",
            Reason::Queue => "queue",
        }
    }
}

/// A set of the things that calls compete for: one bit for each quota, and one for the host itself.
pub(crate) type Claims = u64;
pub(super) const WHOLE_HOST: Claims = 1 << 63;

/// When a call may go. Each rule pushes it later.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    now: Time,
    /// When to ask again. An answer may end the wait sooner.
    pub until: Time,
    /// The call cannot go before this, whatever is answered meanwhile.
    pub at_least: Time,
    /// When only untested guesses are left to keep it waiting.
    bound_until: Time,
    pub reason: Reason,
    /// What the call would draw on.
    pub draws: Claims,
    /// What it lacks. Later calls that draw on any of it wait behind this one.
    pub lacks: Claims,
    /// The part of that which it lacks by facts and confirmed guesses.
    pub surely_lacks: Claims,
}

impl Wait {
    pub(super) fn none(now: Time) -> Wait {
        Wait {
            now,
            until: now,
            at_least: now,
            reason: Reason::Queue,
            draws: WHOLE_HOST,
            bound_until: now,
            lacks: 0,
            surely_lacks: 0,
        }
    }

    pub fn is_over(&self) -> bool {
        self.until <= self.now
    }

    /// Whether nothing but untested guesses keeps the call waiting. It then goes instead of failing.
    pub fn rests_on_untested_guesses(&self) -> bool {
        self.bound_until <= self.now
    }

    /// A wait that nothing shortens.
    pub(super) fn firm(&mut self, until: Time, reason: Reason, lacks: Claims) {
        self.at_least = self.at_least.max(until);
        self.soft(until, reason, lacks);
    }

    /// A wait that an answer may shorten.
    pub(super) fn soft(&mut self, until: Time, reason: Reason, lacks: Claims) {
        self.bound_until = self.bound_until.max(until);
        if until > self.now {
            self.surely_lacks |= lacks;
        }
        self.untested(until, reason, lacks);
    }

    /// A wait that a guess asks for. It ends with the guess's allowance, counted from `since`, so that a call
    /// goes to test the guess.
    pub(super) fn by_guess(
        &mut self,
        until: Time,
        since: Time,
        trial: Trial,
        reason: Reason,
        lacks: Claims,
    ) {
        let until = until.min(since + trial.allowance());
        if trial.is_confirmed() {
            self.soft(until, reason, lacks);
        } else {
            self.untested(until, reason, lacks);
        }
    }

    /// A wait for a scout, which is short enough for any allowance.
    pub(super) fn untested(&mut self, until: Time, reason: Reason, lacks: Claims) {
        if until > self.now {
            self.lacks |= lacks;
        }
        if until > self.until {
            self.until = until;
            self.reason = reason;
        }
    }
}

/// Why a call fails without waiting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Denial {
    /// More than `max_pause` is left of a hold.
    Held {
        left: Duration,
    },
    GaveUp {
        next_scout: Option<Duration>,
    },
    NeverFits {
        unit: Unit,
        cost: u64,
        limit: u64,
    },
}

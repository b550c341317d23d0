//! The rules' answers: go, not before, or not at all.

use std::{fmt, time::Duration};

use smallvec::SmallVec;

use super::part::Part;
use crate::{
    base::{Id, Time, Trial},
    headers::Unit,
};

/// What a call waits for. It displays as in the layer's events, such as `written limit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The end of a hold that followed a refusal.
    Hold,
    /// The answer to a call that went ahead to find out whether the host accepts calls.
    Scout,
    /// More of a quota that the server states.
    Budget,
    /// The time that is kept between calls.
    Pace,
    /// Room under a limit that the policy sets.
    WrittenLimit,
    /// The end of a call in flight.
    Concurrency,
    /// Earlier calls, or another worker's turn.
    Queue,
    /// The end of its own wait before a retry.
    Backoff,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl Reason {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Reason::Hold => "hold",
            Reason::Scout => "scout",
            Reason::Budget => "budget",
            Reason::Pace => "pace",
            Reason::WrittenLimit => "written limit",
            Reason::Concurrency => "concurrency",
            Reason::Queue => "queue",
            Reason::Backoff => "backoff",
        }
    }
}

/// A set of the things that one call competes for. Its [`Wait`] gives a bit to each quota and written limit that the
/// call draws on.
pub(crate) type Claims = u64;
pub(crate) const WHOLE_HOST: Claims = 1 << 63;
/// For a wait that keeps no other call behind it.
pub(crate) const NO_CLAIM: Claims = 0;

/// What the calls further ahead in a queue lack. A call that draws on any of it waits behind them.
#[derive(Debug, Default)]
pub(crate) struct Claimed {
    host: Option<Grounds>,
    parts: foldhash::HashMap<Id, Grounds>,
}

/// Why a call is taken to lack something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Grounds {
    UntestedGuess,
    /// Facts, or confirmed guesses.
    Sure,
}

impl Claimed {
    pub fn add(&mut self, wait: &Wait) {
        self.host = self.host.max(wait.grounds(WHOLE_HOST));
        for (position, part) in wait.draws.iter().enumerate() {
            if let Some(grounds) = wait.grounds(1 << position) {
                let known = self.parts.entry(*part).or_insert(grounds);
                *known = grounds.max(*known);
            }
        }
    }

    /// The keys of the parts that some call lacks.
    pub fn keys(&self) -> impl Iterator<Item = Id> {
        let host = self.host.map(|_| Part::Host.key());
        self.parts.keys().copied().chain(host)
    }

    /// The best grounds on which a call ahead lacks something that this one draws on.
    pub fn against(&self, wait: &Wait) -> Option<Grounds> {
        let parts = wait.draws.iter().map(|part| self.parts.get(part).copied());
        parts.fold(self.host, Option::max)
    }
}

/// When a call may go. Each rule pushes it later.
#[derive(Clone, Debug)]
pub(crate) struct Wait {
    now: Time,
    /// When to ask again. An answer may end the wait sooner.
    pub until: Time,
    /// The call cannot go before this, whatever is answered meanwhile.
    pub at_least: Time,
    /// When only untested guesses are left to keep it waiting.
    bound_until: Time,
    pub reason: Reason,
    /// The correction of an earlier call's cost may bring even `at_least` forward.
    pub rests_on_estimates: bool,
    /// The quotas and written limits that the call would draw on.
    draws: SmallVec<[Id; 4]>,
    /// What it lacks. Later calls that draw on any of it wait behind this one.
    lacks: Claims,
    /// The part of that which it lacks by facts and confirmed guesses.
    surely_lacks: Claims,
}

impl Wait {
    pub fn none(now: Time) -> Wait {
        Wait {
            now,
            until: now,
            at_least: now,
            reason: Reason::Queue,
            rests_on_estimates: false,
            draws: SmallVec::new(),
            bound_until: now,
            lacks: 0,
            surely_lacks: 0,
        }
    }

    /// The call draws on this quota or account. Returns the claim that stands for it.
    pub fn draw_on(&mut self, part: Id) -> Claims {
        // A call draws on at most 32 quotas and 16 written limits, so the bits do not run out.
        self.draws.push(part);
        1 << (self.draws.len() - 1)
    }

    fn grounds(&self, claim: Claims) -> Option<Grounds> {
        match (self.surely_lacks & claim, self.lacks & claim) {
            (0, 0) => None,
            (0, _) => Some(Grounds::UntestedGuess),
            _ => Some(Grounds::Sure),
        }
    }

    /// Takes over `guessed`, which is this wait with more added, but treats what was added as an untested guess.
    pub fn adopt_as_untested(&mut self, guessed: Wait) {
        *self = Wait {
            at_least: self.at_least,
            bound_until: self.bound_until,
            surely_lacks: self.surely_lacks,
            ..guessed
        };
    }

    pub fn is_over(&self) -> bool {
        self.until <= self.now
    }

    /// Whether nothing but untested guesses keeps the call waiting. It then goes instead of failing.
    pub fn rests_on_untested_guesses(&self) -> bool {
        self.bound_until <= self.now
    }

    /// A wait that nothing shortens.
    pub fn firm(&mut self, until: Time, reason: Reason, lacks: Claims) {
        self.at_least = self.at_least.max(until);
        self.soft(until, reason, lacks);
    }

    /// A wait that an answer may shorten.
    pub fn soft(&mut self, until: Time, reason: Reason, lacks: Claims) {
        self.bound_until = self.bound_until.max(until);
        if until > self.now {
            self.surely_lacks |= lacks;
        }
        self.untested(until, reason, lacks);
    }

    /// A wait that a guess asks for. It ends with the guess's allowance, counted from `since`, so that a call
    /// goes to test the guess.
    pub fn by_guess(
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
    pub fn untested(&mut self, until: Time, reason: Reason, lacks: Claims) {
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
    /// A quota is spent, and its reset is too far off to wait for.
    Spent {
        left: Duration,
    },
    GaveUp {
        next_scout: Option<Duration>,
    },
    /// A crawler has given up a host that fails or times out.
    Failing,
    /// This many keys have spending that still counts under written limits.
    TooManyKeys {
        limit: usize,
    },
    /// The call costs more than a whole written limit.
    NeverFits {
        unit: Unit,
        cost: u64,
        limit: u64,
    },
}

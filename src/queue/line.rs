//! The calls that are parked on one thing.

use smallvec::SmallVec;

use super::turns::Turns;
use crate::{
    base::Time,
    model::{Reason, Resource, Wait},
};

#[derive(Debug)]
pub(super) struct Line {
    pub turns: Turns,
    /// What every call in the line needs.
    pub common_needs: SmallVec<[Resource; 4]>,
    pub status: Status,
    /// What the rules last said of its first call.
    pub blocked: Blocked,
    /// The queue's count of admissions when the line began or last sent a call.
    pub last_served: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    /// Its first call is to be looked at. Lines take turns at that, in the order of this key.
    Due(DueKey),
    /// Its first call lacks the line's thing. It is looked at again when that changes, or at this time.
    Blocked(Time),
    /// Its first call has gone on to wait for this other thing, which all the rest need too. They follow when that call moves
    /// again. So a long line never has to move from one thing to another and back.
    Following(Resource),
    /// It is just being made or removed.
    Unlisted,
}

/// Whether the first call is a bulk one, and when the line last sent a call.
pub(super) type DueKey = (bool, u64, Resource);

/// Why a line does not move.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocked {
    pub reason: Reason,
    pub until: Time,
    pub at_least: Time,
    /// More than untested guesses are the cause.
    pub is_sure: bool,
}

impl Blocked {
    pub(super) fn of(wait: &Wait) -> Blocked {
        Blocked {
            reason: wait.reason,
            until: wait.until,
            at_least: wait.at_least,
            is_sure: !wait.rests_on_untested_guesses(),
        }
    }
}

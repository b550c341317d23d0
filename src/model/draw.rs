//! Which count of which quota a route takes from.

use super::route::{Owner, Route};
use crate::base::Id;

/// A quota that a route draws on, and which count of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Draw {
    pub quota: Id,
    pub counter: CountedBy,
}

/// Answers that state the same figures need not state one count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CountedBy {
    All,
    Route,
    /// Each first id in a path has its own, on whatever route.
    Owner,
}

impl Draw {
    pub fn shared(quota: Id) -> Draw {
        Draw {
            quota,
            counter: CountedBy::All,
        }
    }

    /// The id of the meter that keeps this count for a call on `route`.
    pub fn meter(self, route: &Route) -> Id {
        match (self.counter, route.owner) {
            (_, Some(Owner::Declared(owner))) | (CountedBy::Owner, Some(Owner::FirstId(owner))) => {
                self.quota.and_id(owner)
            }
            (CountedBy::Route, _) => self.quota.and_id(route.id),
            _ => self.quota,
        }
    }
}

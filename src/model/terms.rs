//! What a server says a quota is.

use std::time::Duration;

use crate::{
    base::{Id, amount},
    headers::{Quota, Unit},
};

const MAX_WINDOW: Duration = Duration::from_secs(366 * 86_400);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// The meter's id, which is the same in every store.
    pub id: Id,
    pub unit: Unit,
    pub kind: Kind,
    pub limit: Option<i64>,
    /// The limit, or else the most that the quota has been seen to hold.
    pub size: i64,
    /// The window, if it was stated.
    pub window: Option<Duration>,
}

/// How a quota is kept to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// By the remaining count that answers state.
    Counted,
    /// It has only a limit, which is spread over the window.
    Spread,
    /// By our own log: the server counts another quota of this unit, and would count this one if it were lower.
    Logged,
    /// It limits calls in flight.
    Concurrent,
}

impl Terms {
    /// The same in every answer that states the quota.
    pub fn id_of(quota: &Quota) -> Id {
        let window = quota.window.map_or(0, |window| window.as_secs());
        let id = quota.source.and_id(quota.bucket_id().unwrap_or(Id::EMPTY));
        let id = id.and_number(quota.limit.unwrap_or(0)).and_number(window);
        quota.partition.map_or(id, |partition| id.and_id(partition))
    }

    pub fn of(id: Id, quota: &Quota) -> Terms {
        let limit = quota.limit.filter(|limit| *limit > 0).map(amount);
        let size = limit.unwrap_or(1);
        Terms {
            id,
            unit: quota.unit,
            kind: Kind::Counted,
            limit,
            size,
            window: quota.window,
        }
        .bounded()
    }

    /// Cuts the figures to what the rules can compute with.
    pub fn bounded(self) -> Terms {
        let count = |count: i64| amount(count.max(1).unsigned_abs());
        Terms {
            limit: self.limit.map(count),
            size: count(self.size),
            window: self
                .window
                .filter(|window| !window.is_zero())
                .map(|window| window.min(MAX_WINDOW)),
            ..self
        }
    }

    pub fn counts_requests(&self) -> bool {
        self.unit.id() == Unit::REQUESTS.id()
    }
}

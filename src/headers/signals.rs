//! The result of parsing.

use std::time::Duration;

use smallvec::SmallVec;

use crate::headers::{Id, Unit};

pub(super) type Quotas = SmallVec<[Quota; 4]>;

/// What one response says about rate limits. Made by [`parse`](super::parse).
#[derive(Clone, Debug, Default)]
pub struct Signals {
    pub(crate) refusal: bool,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) quotas: Quotas,
    /// The response came from a cache.
    pub(crate) cached: bool,
    /// `Date` as a Unix time, if an absolute time was read against it.
    pub(crate) date: Option<Duration>,
}

impl Signals {
    /// Whether this is a 429, a 403 with `Retry-After` or nothing remaining, or a 503 with `Retry-After`.
    pub fn is_refusal(&self) -> bool {
        self.refusal
    }

    /// The wait that the response asks for, whatever its status. A time in the past is zero.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The quotas stated, in no particular order. A cached response states none.
    pub fn quotas(&self) -> &[Quota] {
        &self.quotas
    }
}

/// One limit as a response states it. Servers state any subset of the figures.
#[derive(Clone, Debug)]
pub struct Quota {
    pub(crate) unit: Unit,
    pub(crate) limit: Option<u64>,
    pub(crate) remaining: Option<u64>,
    pub(crate) reset_in: Option<Duration>,
    pub(crate) window: Option<Duration>,
    /// The reset was stated as a point in time, not as a wait.
    pub(crate) reset_is_absolute: bool,
    /// Tells this quota from others with the same figures, and is the same in each response.
    pub(crate) source: Id,
    /// The bucket or IETF policy name.
    pub(crate) bucket: Option<Id>,
}

impl Quota {
    /// What the quota counts: `requests`, `tokens`, `content-bytes` and so on.
    pub fn unit(&self) -> &str {
        self.unit.as_str()
    }

    /// The size of the quota.
    pub fn limit(&self) -> Option<u64> {
        self.limit
    }

    /// What is left of the quota, rounded down.
    pub fn remaining(&self) -> Option<u64> {
        self.remaining
    }

    /// The time from the response until there is more of the quota. A time in the past is zero.
    pub fn reset_in(&self) -> Option<Duration> {
        self.reset_in
    }

    /// The span that the limit applies to.
    pub fn window(&self) -> Option<Duration> {
        self.window
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.remaining == Some(0)
    }
}

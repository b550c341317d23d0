//! A limit written in code.

use std::{sync::Arc, time::Duration};

use crate::{headers::Unit, pace::WrittenLimit};

/// A limit that a provider publishes, for [`Policy::written`](crate::Policy::written).
///
/// ```
/// use std::time::Duration;
/// use tower_pace::{Limit, Policy};
///
/// let tokens = Limit::new(90_000, Duration::from_secs(60)).unit("tokens").source("https://example.com/limits");
/// let policy = Policy::new().written(tokens);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Limit {
    pub(super) terms: WrittenLimit,
    pub(super) source: Option<Arc<str>>,
}

impl Limit {
    /// At most `count` requests in any span of `per`.
    pub fn new(count: u64, per: Duration) -> Limit {
        Limit {
            terms: WrittenLimit {
                unit: Unit::REQUESTS,
                count,
                per,
            },
            source: None,
        }
    }

    /// Counts the [`Cost`](crate::Cost) of calls in this unit instead of requests.
    pub fn unit(mut self, unit: impl AsRef<str>) -> Limit {
        self.terms.unit = Unit::new(unit.as_ref());
        self
    }

    /// Where the provider publishes the limit. [`QuotaStatus::source`](crate::QuotaStatus::source) shows it.
    pub fn source(mut self, link: impl AsRef<str>) -> Limit {
        self.source = Some(link.as_ref().into());
        self
    }
}

//! How long a call is expected to wait, for users to see.

use std::{fmt, sync::Arc, time::Duration};

use super::Locked;
use crate::{
    WaitReason,
    base::Time,
    error::Failure,
    model::{Call, Denial, Estimate},
};

/// How long a call is expected to wait for a host, and why. It displays as `api.example.com: 90 s (written limit)`.
///
/// It is an estimate from what is known now: the holds, the quotas and limits, and this process's calls that wait
/// already. A later answer can make the real wait shorter or longer.
#[derive(Clone, Debug)]
pub struct ExpectedWait {
    host: Arc<str>,
    duration: Duration,
    reason: WaitReason,
}

impl ExpectedWait {
    pub(super) fn new(host: &Locked<'_>, estimate: Estimate) -> ExpectedWait {
        let duration = match estimate.until {
            Time::NEVER => Duration::MAX,
            until => until - host.now,
        };
        ExpectedWait {
            host: host.host.name.clone(),
            duration,
            reason: estimate.reason,
        }
    }

    pub(crate) fn cut_to(self, duration: Duration) -> ExpectedWait {
        ExpectedWait {
            duration: self.duration.min(duration),
            ..self
        }
    }

    /// The host that the call waits for.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The time from now until the call is expected to go. It is `Duration::MAX` for a host that a crawler has given up.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// What keeps the call waiting longest.
    pub fn reason(&self) -> WaitReason {
        self.reason
    }
}

impl fmt::Display for ExpectedWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.duration == Duration::MAX {
            return write!(f, "{}: given up", self.host);
        }
        let seconds = self.duration.as_secs_f64().ceil();
        write!(f, "{}: {seconds} s ({})", self.host, self.reason)
    }
}

impl Locked<'_> {
    /// `order` is the call's place in the order of arrival, if it has arrived. `None` is returned if it can go now.
    pub(super) fn expected_wait(
        &self,
        call: &Call,
        order: Option<u64>,
    ) -> Result<Option<ExpectedWait>, Denial> {
        let ahead = self.inner.queue.ahead_of(call.bulk, order);
        let estimate =
            self.inner
                .state
                .estimate(call, &ahead, &self.inner.policy.rules, self.now)?;
        Ok(estimate.map(|estimate| ExpectedWait::new(self, estimate)))
    }

    /// A call that comes back after `max_wait` has failed it will be behind all that wait now, so its error allows for them.
    pub(super) fn with_queue_counted(&self, failure: Failure, call: &Call) -> Failure {
        let Failure::WaitTooLong { needs: Some(needs) } = failure else {
            return failure;
        };
        let expected = self.expected_wait(call, None).ok().flatten();
        let needs = Some(expected.map_or(needs, |wait| wait.duration.max(needs)));
        Failure::WaitTooLong { needs }
    }

    /// The longest that a new call of normal priority would wait, whatever its route.
    pub(super) fn longest_expected_wait(&self) -> Option<ExpectedWait> {
        let ahead = self.inner.queue.ahead_of(false, None);
        let estimate =
            self.inner
                .state
                .longest_estimate(&ahead, &self.inner.policy.rules, self.now)?;
        Some(ExpectedWait::new(self, estimate))
    }
}

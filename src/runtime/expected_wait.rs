//! How long a call is expected to wait, for users to see.

use std::{fmt, sync::Arc, time::Duration};

use super::host::Locked;
use crate::{
    WaitReason,
    base::Time,
    model::{Call, Estimate, Failure, History},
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
    /// A call that comes back after `max_wait` has failed it will be behind those that wait now, so its error allows for them.
    pub(super) fn with_queue_counted(&self, failure: Failure, call: &Call) -> Failure {
        let Failure::WaitTooLong { needs: Some(needs) } = failure else {
            return failure;
        };
        let new_call = Call {
            history: History::default(),
            ..call.clone()
        };
        let expected = self
            .inner
            .pacer
            .estimate(&new_call, self.now)
            .ok()
            .flatten();
        let needs = Some(expected.map_or(needs, |estimate| needs.max(estimate.until - self.now)));
        Failure::WaitTooLong { needs }
    }

    /// The longest that a new call of normal priority would wait, whatever its route and scope.
    pub(super) fn longest_expected_wait(&self) -> Option<ExpectedWait> {
        let estimate = self.inner.pacer.longest_estimate(self.now)?;
        Some(ExpectedWait::new(self, estimate))
    }
}

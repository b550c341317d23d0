//! Why the layer failed a call, or refused a setting.

#[cfg(feature = "robots")]
pub(crate) mod robots;

use std::{fmt, sync::Arc, time::Duration};

use crate::model::{Denial, Failure};

/// The error type of the service. The inner service's errors pass through it unwrapped.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A call that the layer did not send, or did not send again.
///
/// It names the host, and never a path, query or credential.
///
/// ```
/// use std::time::Duration;
///
/// fn come_back_in(error: &tower_pace::BoxError) -> Option<Duration> {
///     error.downcast_ref::<tower_pace::Error>().and_then(tower_pace::Error::retry_in)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Error {
    host: Arc<str>,
    failure: Failure,
}

impl Error {
    pub(crate) fn new(host: Arc<str>, failure: Failure) -> Error {
        Error { host, failure }
    }

    /// Finds this error in `error` or its sources, for clients that wrap what their service returns.
    pub fn find<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a Error> {
        std::iter::successors(Some(error), |error| cause_of(*error))
            .find_map(|error| error.downcast_ref())
    }

    /// The host that the call was for.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// How long after the failure a new call could go, if that is known.
    pub fn retry_in(&self) -> Option<Duration> {
        match self.failure {
            Failure::Denied(Denial::Held { left } | Denial::Spent { left }) => Some(left),
            Failure::Denied(Denial::GaveUp { next_scout }) => next_scout,
            Failure::WaitTooLong { needs } => needs,
            _ => None,
        }
    }

    /// More than [`max_pause`](crate::Policy::max_pause) is left of a hold, or a quota is spent and its reset is over a day
    /// away. [`retry_in`](Error::retry_in) says when to come back.
    pub fn is_held(&self) -> bool {
        matches!(
            self.failure,
            Failure::Denied(Denial::Held { .. } | Denial::Spent { .. })
        )
    }

    /// The layer gave up on the host, which has long refused every call or [is failing](Error::is_failing). Or it gave up on a
    /// spent quota that states no reset, after the call had waited for an hour.
    pub fn is_given_up(&self) -> bool {
        matches!(
            self.failure,
            Failure::Denied(Denial::GaveUp { .. } | Denial::Failing)
        )
    }

    /// A [crawler](crate::Policy::crawler) gave up on the host, because 20 calls in a row failed or timed out. This is no
    /// rate limit.
    pub fn is_failing(&self) -> bool {
        matches!(self.failure, Failure::Denied(Denial::Failing))
    }

    /// The call would have waited longer than its [`max_wait`](crate::Policy::max_wait).
    pub fn is_wait_too_long(&self) -> bool {
        matches!(self.failure, Failure::WaitTooLong { .. })
    }

    /// The host's queue, the table of hosts, or the table of a written limit's keys is full.
    pub fn is_full(&self) -> bool {
        matches!(
            self.failure,
            Failure::QueueFull { .. }
                | Failure::TableFull { .. }
                | Failure::Denied(Denial::TooManyKeys { .. })
        )
    }

    /// The call costs more than a whole [written limit](crate::Limit). A call that only looks too large for a quota that the
    /// server states is sent once instead.
    pub fn is_cost_too_large(&self) -> bool {
        matches!(self.failure, Failure::Denied(Denial::NeverFits { .. }))
    }

    /// The shared store is out of reach, and the policy [requires it](crate::Policy::require_store).
    #[cfg(feature = "redis")]
    pub fn is_store_unavailable(&self) -> bool {
        matches!(self.failure, Failure::StoreUnavailable)
    }
}

fn cause_of<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> Option<&'a (dyn std::error::Error + 'static)> {
    // The `source` of this error skips the one that it wraps.
    #[cfg(feature = "reqwest-middleware")]
    if let Some(reqwest_middleware::Error::Middleware(wrapped)) = error.downcast_ref() {
        return Some(&**wrapped);
    }
    error.source()
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = &self.host;
        match self.failure {
            Failure::Denied(Denial::Held { .. }) => {
                write!(f, "{host} is rate limited for longer than max_pause")
            }
            Failure::Denied(Denial::Spent { .. }) => {
                write!(f, "a quota of {host} is spent, and resets in over a day")
            }
            Failure::Denied(Denial::GaveUp { next_scout: None }) => {
                write!(
                    f,
                    "gave up on {host}, which refuses every call; reset the host to try it again"
                )
            }
            Failure::Denied(Denial::GaveUp { .. }) => {
                write!(f, "gave up on {host}, which keeps refusing calls")
            }
            Failure::Denied(Denial::Failing) => {
                write!(
                    f,
                    "gave up on {host}, where every call fails or times out; reset the host to try it again"
                )
            }
            Failure::Denied(Denial::NeverFits { unit, cost, limit }) => {
                write!(
                    f,
                    "a call of {cost} {} can never fit the limit of {limit} on {host}; split it",
                    unit.as_str()
                )
            }
            Failure::Denied(Denial::TooManyKeys { limit }) => {
                write!(
                    f,
                    "{limit} keys already have spending under the written limits of {host}; use a coarser key"
                )
            }
            Failure::WaitTooLong { .. } => {
                write!(f, "a call to {host} would wait longer than max_wait")
            }
            Failure::QueueFull { limit } => {
                write!(
                    f,
                    "{limit} calls already wait for {host}; start fewer at once or raise max_queued"
                )
            }
            Failure::TableFull { limit } => {
                write!(
                    f,
                    "no room for {host}: about {limit} hosts are busy or held; call fewer hosts at once"
                )
            }
            Failure::NameTooLong => write!(
                f,
                "the host name that begins {host} is longer than DNS allows"
            ),
            Failure::StoreUnavailable => {
                write!(
                    f,
                    "the shared budget for {host} is out of reach; check Redis"
                )
            }
        }?;
        self.retry_in().map_or(Ok(()), |wait| {
            write!(f, "; try again in {:.1} s", wait.as_secs_f64())
        })
    }
}

impl std::error::Error for Error {}

/// A setting that cannot work, or a store that cannot be opened. The message says which and why.
#[derive(Debug)]
pub struct ConfigError {
    message: String,
}

impl ConfigError {
    pub(crate) fn new(message: impl Into<String>) -> ConfigError {
        ConfigError {
            message: message.into(),
        }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ConfigError {}

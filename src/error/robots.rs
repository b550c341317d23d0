//! Why robots.txt kept a call back.

use std::{error::Error, fmt, sync::Arc};

use http::StatusCode;

pub(crate) type Cause = Arc<dyn Error + Send + Sync>;

/// A call that was not sent because of robots.txt.
#[derive(Clone, Debug)]
pub struct RobotsError {
    host: String,
    reason: Reason,
}

#[derive(Clone, Debug)]
pub(crate) enum Reason {
    Disallowed,
    /// It would take too long to match against the rules, so it is taken to be disallowed.
    UrlTooLong,
    Unreachable(Cause),
}

impl RobotsError {
    pub(crate) fn new(host: &str, reason: Reason) -> RobotsError {
        RobotsError {
            host: host.to_owned(),
            reason,
        }
    }

    fn cause(&self) -> Option<&Cause> {
        match &self.reason {
            Reason::Unreachable(cause) => Some(cause),
            Reason::Disallowed | Reason::UrlTooLong => None,
        }
    }

    /// The host that the call was for.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// True if a rule forbids the path, or the URL is too long to tell. False if robots.txt could not be read, which
    /// forbids every path for now; the error's source says why.
    pub fn is_disallowed(&self) -> bool {
        self.cause().is_none()
    }

    /// Whether robots.txt could not be read because the host is rate limited.
    pub fn is_rate_limited(&self) -> bool {
        let bad_status = self.cause().and_then(|cause| cause.downcast_ref());
        matches!(
            bad_status,
            Some(BadStatus {
                is_refusal: true,
                ..
            })
        ) || super::Error::find(self).is_some_and(|error| !error.is_failing())
    }
}

/// The status of a robots.txt that is there but cannot be had.
#[derive(Debug)]
pub(crate) struct BadStatus {
    pub status: StatusCode,
    pub is_refusal: bool,
}

impl fmt::Display for BadStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the server answered {}", self.status)
    }
}

impl Error for BadStatus {}

impl fmt::Display for RobotsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason {
            Reason::Disallowed => write!(f, "the robots.txt of {} disallows this path", self.host),
            Reason::UrlTooLong => write!(
                f,
                "this URL is too long to match against the many wildcard rules in the robots.txt of {}",
                self.host
            ),
            Reason::Unreachable(_) => write!(
                f,
                "the robots.txt of {} cannot be read, so nothing is fetched from it for now",
                self.host
            ),
        }
    }
}

impl Error for RobotsError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.cause().map(|cause| &**cause as _)
    }
}

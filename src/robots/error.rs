//! Why robots.txt kept a call back.

use std::{error::Error, fmt, sync::Arc};

use http::StatusCode;

pub(super) type Cause = Arc<dyn Error + Send + Sync>;

/// A call that was not sent because of robots.txt.
#[derive(Clone, Debug)]
pub struct RobotsError {
    host: String,
    cause: Option<Cause>,
}

impl RobotsError {
    pub(super) fn new(host: &str, cause: Option<Cause>) -> RobotsError {
        RobotsError {
            host: host.to_owned(),
            cause,
        }
    }

    /// The host that the call was for.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// True if a rule forbids the path. False if robots.txt could not be read, which forbids every path for
    /// now; the error's source says why.
    pub fn is_disallowed(&self) -> bool {
        self.cause.is_none()
    }

    /// Whether robots.txt could not be read because the host is rate limited.
    pub fn is_rate_limited(&self) -> bool {
        let is_429 = |cause: &Cause| {
            matches!(
                cause.downcast_ref(),
                Some(BadStatus(StatusCode::TOO_MANY_REQUESTS))
            )
        };
        self.cause.as_ref().is_some_and(is_429) || crate::Error::find(self).is_some()
    }
}

/// The status of a robots.txt that is there but cannot be had.
#[derive(Debug)]
pub(super) struct BadStatus(pub StatusCode);

impl fmt::Display for BadStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the server answered {}", self.0)
    }
}

impl Error for BadStatus {}

impl fmt::Display for RobotsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause {
            None => write!(f, "the robots.txt of {} disallows this path", self.host),
            Some(_) => write!(
                f,
                "the robots.txt of {} cannot be read, so nothing is fetched from it for now",
                self.host
            ),
        }
    }
}

impl Error for RobotsError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}

//! Why an exchange with Redis failed.

use std::fmt;

use redis::RedisError;

#[derive(Clone, Debug)]
pub(in crate::store::redis) enum Fault {
    TimedOut,
    /// The connection was closed, or could not be made.
    Dropped(String),
    /// Redis answered with an error.
    Denied(String),
    /// A key is not ours to use. It has this format, if it has one of a later release.
    Foreign(Option<u32>),
}

/// Which hosts a fault concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::store::redis) enum Extent {
    All,
    /// Those whose keys are on one node of a cluster.
    Some,
}

impl From<RedisError> for Fault {
    fn from(error: RedisError) -> Fault {
        let cause = error.to_string();
        // The script raises this for a key of another format.
        let foreign = cause
            .split_once("FOREIGN")
            .map(|(_, rest)| rest.trim_start_matches([':', '"', ' ']));
        match foreign {
            Some(rest) => Fault::Foreign(
                rest.split(' ')
                    .next()
                    .and_then(|format| format.parse().ok()),
            ),
            None if cause.contains("WRONGTYPE") => Fault::Foreign(None),
            None if error.is_timeout() => Fault::TimedOut,
            None if error.is_io_error() || error.is_connection_dropped() => Fault::Dropped(cause),
            None => Fault::Denied(cause),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fault::TimedOut => f.write_str("it did not answer in time"),
            Fault::Dropped(cause) | Fault::Denied(cause) => f.write_str(cause),
            Fault::Foreign(Some(format)) => write!(
                f,
                "a key has format {format}, and this release reads up to format 3; upgrade tower-pace"
            ),
            Fault::Foreign(None) => {
                f.write_str("a key is damaged, or holds something else; choose another prefix")
            }
        }
    }
}

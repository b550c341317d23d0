//! The seam between a worker and Redis, which a simulation can stand in for.

use std::{fmt, pin::Pin, sync::Arc};

use tokio::sync::mpsc;

use super::{
    format2::FORMAT,
    link::Keys,
    protocol::message::{Push, Reply, Request},
};

/// A worker that falls this many pushes behind misses some, and reads the feed instead.
pub(super) const MAX_SIGNALS: usize = 1_024;

pub(super) type Outcome<'a, T> = Pin<Box<dyn Future<Output = Result<T, Fault>> + Send + 'a>>;
/// Dropping it ends the subscription, and it closes if the subscription fails.
pub(super) type Signals = mpsc::Receiver<Signal>;

pub(super) trait Transport: Send + Sync {
    /// Makes a connection unless there is one.
    fn connect(&self) -> Outcome<'_, ()>;

    /// A request has failed. After a failover the old connection may lead to a replica or nowhere, so a new one is needed.
    fn on_fault(self: Arc<Self>) -> Extent;

    /// Runs the script once.
    fn exchange<'a>(&'a self, keys: &'a Keys, request: &'a Request) -> Outcome<'a, Reply>;

    /// Subscribes to a feed's entries in the background.
    fn subscribe(self: Arc<Self>, keys: &Keys) -> Signals;
}

/// Which hosts a fault concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extent {
    All,
    /// Those on one node of a cluster. Each has to find out for itself.
    Some,
}

#[derive(Debug)]
pub(super) enum Signal {
    Listening,
    Push(Push),
    Deaf,
}

#[derive(Clone, Debug)]
pub(super) enum Fault {
    TimedOut,
    /// The connection was closed, or could not be made.
    Dropped(String),
    /// Redis answered with an error.
    Denied(String),
    /// The key has this format, or none that is ours.
    Foreign {
        format: Option<i64>,
    },
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fault::TimedOut => f.write_str("it did not answer in time"),
            Fault::Dropped(cause) | Fault::Denied(cause) => f.write_str(cause),
            Fault::Foreign {
                format: Some(format),
            } => write!(
                f,
                "a key has format {format} and this release reads up to {FORMAT}; upgrade this worker or change the prefix"
            ),
            Fault::Foreign { format: None } => {
                f.write_str("a key belongs to something else; change the prefix")
            }
        }
    }
}

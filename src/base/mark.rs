//! A point in a host's traffic.

use super::time::Time;

/// A sequence number, and its time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mark {
    pub seq: u64,
    pub at: Time,
}

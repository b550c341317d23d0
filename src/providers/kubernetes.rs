//! Kubernetes.

use crate::{HoldCovers, Policy};

impl Policy {
    /// For a Kubernetes API server.
    ///
    /// A 429 to an [eviction](https://kubernetes.io/docs/concepts/scheduling-eviction/api-eviction/) may mean that a
    /// disruption budget forbids it for now, which is no rate limit. So that call backs off alone, and any other 429
    /// holds the host.
    pub fn kubernetes() -> Policy {
        Policy::new().hold_covers_by(|request| {
            let is_eviction = request.method() == "POST"
                && request.path().trim_end_matches('/').ends_with("/eviction");
            is_eviction.then_some(HoldCovers::Call)
        })
    }
}

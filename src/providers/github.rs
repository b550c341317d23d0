//! GitHub.

use std::time::Duration;

use crate::{Policy, Verdict, body::ErrorBodyLayer};

impl Policy {
    /// GitHub's secondary limits: 100 calls at once, and a hold of a minute at least.
    pub fn github() -> Policy {
        Policy::new()
            .max_concurrency(100)
            .min_hold(Duration::from_secs(60))
    }
}

impl ErrorBodyLayer {
    /// GitHub's secondary limit, which may come as a plain 403, is a refusal for a minute.
    pub fn github() -> ErrorBodyLayer {
        ErrorBodyLayer::new(|status, body| {
            let is_limit = matches!(status.as_u16(), 403 | 429)
                && body.to_lowercase().contains("secondary rate limit");
            is_limit.then_some(Verdict::RefusedFor(Duration::from_secs(60)))
        })
    }
}

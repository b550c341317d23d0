//! Anthropic.

use bytes::Bytes;
use serde::Deserialize;

use crate::{Cost, HoldCovers, Policy, Report, RequestView, Verdict, body::ErrorBodyLayer};

const BYTES_PER_TOKEN: u64 = 4;
const OVERLOADED: u16 = 529;

#[derive(Deserialize)]
struct Body {
    model: String,
}

impl Policy {
    /// For Anthropic, by [its rules](https://platform.claude.com/docs/en/api/rate-limits). Put
    /// [`ErrorBodyLayer::anthropic`] beneath the layer as well. This needs the feature `providers`.
    ///
    /// Each model that a JSON body names has its own quotas, and a 429 holds only those. A call is charged an input
    /// token for each four bytes of its body. Its output is known only at the end, so it is charged what the counts
    /// show that earlier calls took. After a 529 the call alone backs off, and is sent again.
    pub fn anthropic() -> Policy {
        Policy::new()
            .route_by(|request| {
                Some(
                    serde_json::from_slice::<Body>(&charged_body(request)?)
                        .ok()?
                        .model,
                )
            })
            .cost_by(|request| {
                let body = charged_body(request)?;
                // Cached text, images and documents are not charged by their length.
                let is_plain = !body
                    .split(|byte| *byte == b'"')
                    .any(|piece| matches!(piece, b"cache_control" | b"base64"));
                is_plain.then(|| {
                    Cost::new(
                        "input-tokens",
                        (body.len() as u64).div_ceil(BYTES_PER_TOKEN),
                    )
                })
            })
            .report_by(|response| match response.status().as_u16() {
                429 => Some(Report::new().hold_covers(HoldCovers::Bucket)),
                OVERLOADED => Some(Report::from(Verdict::Refused).hold_covers(HoldCovers::Call)),
                _ => None,
            })
    }
}

/// A call that only counts tokens names a model too, but has a quota of its own and takes none of the model's.
fn charged_body(request: &RequestView<'_>) -> Option<Bytes> {
    request
        .body()
        .filter(|_| !request.path().contains("/count_tokens"))
}

impl ErrorBodyLayer {
    /// Anthropic's 429 for a spending cap is final, since it lasts until the next month. This needs the feature
    /// `providers`.
    pub fn anthropic() -> ErrorBodyLayer {
        ErrorBodyLayer::new(|_, body| {
            body.contains("enforced_spend_limit_reached")
                .then_some(Verdict::Final)
        })
    }
}

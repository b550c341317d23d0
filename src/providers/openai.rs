//! OpenAI.

#[cfg(feature = "providers")]
use serde::Deserialize;

#[cfg(feature = "providers")]
use crate::{Cost, HoldCovers, Policy, Report};
use crate::{Verdict, body::ErrorBodyLayer};

/// OpenAI itself estimates a prompt from its length, at about this rate.
#[cfg(feature = "providers")]
const BYTES_PER_TOKEN: u64 = 4;

/// The fields of a request that say what it is charged, and to which model.
#[cfg(feature = "providers")]
#[derive(Deserialize)]
struct Body {
    model: String,
    max_tokens: Option<u64>,
    max_completion_tokens: Option<u64>,
    max_output_tokens: Option<u64>,
    n: Option<u64>,
}

#[cfg(feature = "providers")]
impl Policy {
    /// For OpenAI and APIs that copy it, by [its rules](https://developers.openai.com/api/docs/guides/rate-limits).
    /// Put [`ErrorBodyLayer::openai`] beneath the layer as well. This needs the feature `providers`.
    ///
    /// Each model that a JSON body names has its own quotas, and a refusal holds only those. A call is charged a token
    /// for each four bytes of its body, and the most output that it asks for.
    pub fn openai() -> Policy {
        let parse = |body: &[u8]| serde_json::from_slice::<Body>(body).ok();
        Policy::new()
            .route_by(move |request| Some(parse(&request.body()?)?.model))
            .cost_by(move |request| {
                let body = request.body()?;
                let fields = parse(&body)?;
                let max_output = fields
                    .max_completion_tokens
                    .or(fields.max_output_tokens)
                    .or(fields.max_tokens);
                let answers = max_output
                    .unwrap_or(0)
                    .saturating_mul(fields.n.unwrap_or(1));
                let prompt = text_bytes(&body).div_ceil(BYTES_PER_TOKEN);
                Some(Cost::new("tokens", prompt.saturating_add(answers)))
            })
            .report_by(|response| {
                (response.status() == 429).then(|| Report::new().hold_covers(HoldCovers::Bucket))
            })
    }
}

/// The length of a JSON body without its inline images, audio and files, which are not charged by their length.
#[cfg(feature = "providers")]
fn text_bytes(body: &[u8]) -> u64 {
    let is_data_url = |string: &[u8]| {
        let media_type = string.split(|byte| *byte == b',').next();
        media_type.is_some_and(|start| start.starts_with(b"data:") && start.ends_with(b";base64"))
    };
    let (mut length, mut key) = (body.len(), &[][..]);
    for piece in body
        .split(|byte| *byte == b'"')
        .filter(|piece| piece.trim_ascii() != b":")
    {
        if is_data_url(piece) || matches!(key, b"data" | b"file_data") {
            length -= piece.len();
        } else {
            // The six bytes of an escape such as `\u4e2d` stand for three at most.
            length -= piece
                .windows(6)
                .filter(|six| six.starts_with(br"\u") && six[2..].iter().all(u8::is_ascii_hexdigit))
                .count()
                * 3;
        }
        key = piece;
    }
    length as u64
}

impl ErrorBodyLayer {
    /// OpenAI's 429s for exhausted billing and for a prompt over the whole limit are final, since waiting cures
    /// neither.
    pub fn openai() -> ErrorBodyLayer {
        ErrorBodyLayer::new(|_, body| {
            let is_final =
                body.contains("insufficient_quota") || body.contains("Request too large");
            is_final.then_some(Verdict::Final)
        })
    }
}

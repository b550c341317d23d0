//! OpenAI.

use crate::{Verdict, body::ErrorBodyLayer};

impl ErrorBodyLayer {
    /// OpenAI's 429 for exhausted billing is final, since waiting does not cure it.
    pub fn openai() -> ErrorBodyLayer {
        ErrorBodyLayer::new(|_, body| {
            body.contains("insufficient_quota")
                .then_some(Verdict::Final)
        })
    }
}

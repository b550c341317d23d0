//! Adapters for bodies that the layer cannot handle alone.
//!
//! - [`Recorded`] makes a streaming request body fit for a retry.
//! - [`ErrorBodyLayer`] finds refusals and quotas that only a response's body tells.

mod error_body;
mod peeked;
mod recorded;

pub use self::{
    error_body::{ErrorBody, ErrorBodyFuture, ErrorBodyLayer},
    peeked::Peeked,
    recorded::Recorded,
};

//! What each rule is shown of the host, and of an answer.

use super::{answer::Answer, call::Call, permit::Permit, rules::Rules, timing::Timing};
use crate::base::Time;

/// The host as one step finds it.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub rules: &'a Rules,
    pub timing: &'a Timing,
    /// The number of clients that each take an equal part of the budget, because the store that they share is out of reach.
    pub share: u32,
    /// A store counts the quotas, limits, gaps and places, and has the last word on each call. The rules then keep no call
    /// waiting for those.
    pub store_decides: bool,
    pub now: Time,
}

/// An answer, and the attempt that it is for.
pub(crate) struct Observation<'a> {
    pub call: &'a Call,
    pub permit: &'a Permit,
    pub answer: &'a Answer,
    pub context: Context<'a>,
    /// The host's next sequence number.
    pub next_seq: u64,
    /// The host's other calls in flight.
    pub in_flight: u32,
}

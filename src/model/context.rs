//! What each rule is shown of the host, and of an answer.

use super::{answer::Answer, call::Call, permit::Permit, rules::Rules, timing::Timing};
use crate::base::Time;

/// The host as one step finds it.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub rules: &'a Rules,
    pub timing: &'a Timing,
    /// The number of workers that each pace themselves.
    pub share: u32,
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
    pub fleet: Option<Peers>,
}

/// What a worker knows of the rest of its fleet.
#[derive(Clone, Copy)]
pub(crate) struct Peers {
    /// The other workers' calls in flight.
    pub others_in_flight: u32,
    /// The others are out of reach.
    pub is_alone: bool,
}

//! The guesses that workers hand to each other. A reader may drop them, and a later release may stop writing them.

use prost::Message;

use super::{Stores, facts::Mark, field_by_field};
use crate::model::snapshot;

#[derive(Clone, PartialEq, Message)]
pub(super) struct Guesses {
    #[prost(message, optional, tag = "1")]
    pace: Option<Pace>,
    #[prost(message, required, tag = "2")]
    cycle: Cycle,
    #[prost(message, optional, tag = "3")]
    cap: Option<Cap>,
    #[prost(uint32, tag = "4")]
    accepted: u32,
    #[prost(uint64, optional, tag = "5")]
    crawl_gap: Option<u64>,
    #[prost(int64, tag = "6")]
    next_slot: i64,
    #[prost(int64, tag = "7")]
    last_active: i64,
    #[prost(uint64, optional, tag = "8")]
    crawl_answer_time: Option<u64>,
}

field_by_field!(Guesses stores snapshot::Guesses: pace, cycle, cap, accepted, crawl_gap, next_slot, last_active, crawl_answer_time);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Pace {
    #[prost(uint64, tag = "1")]
    gap: u64,
    #[prost(message, required, tag = "2")]
    trial: Trial,
    #[prost(int64, tag = "3")]
    depth: i64,
    #[prost(uint64, tag = "4")]
    kept: u64,
    #[prost(bool, tag = "5")]
    has_met_chance: bool,
    #[prost(uint64, tag = "6")]
    last_gap: u64,
    #[prost(uint64, tag = "7")]
    first_gap: u64,
}

field_by_field!(Pace stores snapshot::Pace: gap, trial, depth, kept, has_met_chance, last_gap, first_gap);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Cycle {
    #[prost(int64, optional, tag = "1")]
    began: Option<i64>,
    #[prost(int64, tag = "2")]
    accepted: i64,
    #[prost(int64, tag = "3")]
    accepted_before: i64,
    #[prost(uint32, tag = "4")]
    recoveries: u32,
    #[prost(message, optional, tag = "5")]
    first_refused: Option<Mark>,
    #[prost(uint32, tag = "6")]
    refusals: u32,
    #[prost(int64, optional, tag = "7")]
    last_scout: Option<i64>,
    #[prost(bool, tag = "8")]
    was_crowded: bool,
}

field_by_field!(Cycle stores snapshot::Cycle: began, accepted, accepted_before, recoveries, first_refused, refusals, last_scout, was_crowded);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Cap {
    #[prost(uint32, tag = "1")]
    cap: u32,
    #[prost(uint32, tag = "2")]
    ceiling: u32,
    #[prost(uint32, tag = "3")]
    progress: u32,
    #[prost(message, required, tag = "4")]
    trial: Trial,
}

field_by_field!(Cap stores snapshot::Cap: cap, ceiling, progress, trial);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Trial {
    #[prost(uint32, tag = "1")]
    confirmations: u32,
    #[prost(int64, tag = "2")]
    since: i64,
}

field_by_field!(Trial stores snapshot::Trial: confirmations, since);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Cost {
    #[prost(fixed32, tag = "1")]
    route: u32,
    #[prost(int64, tag = "2")]
    amount: i64,
}

field_by_field!(Cost stores snapshot::Cost: route, amount);

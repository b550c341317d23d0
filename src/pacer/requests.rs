//! What a pacer has asked of its store, and what it has yet to tell it.

#![cfg_attr(
    not(feature = "redis"),
    allow(dead_code, reason = "only Redis shares a host")
)]

use std::collections::{BTreeMap, VecDeque};

use crate::{
    base::Time,
    model::{
        Permit, Scope,
        exchange::{Ask, Update},
    },
    queue::WaiterId,
};

/// The most calls that wait for the store's word at once. With Redis 5 ms away that is 25,000 a second for one worker.
pub(super) const MAX_BATCH: usize = 128;

#[derive(Debug)]
pub(super) struct Requests {
    /// The calls that the rules have admitted and the store has yet to rule on, by sequence number.
    pub asked: BTreeMap<u64, (WaiterId, Box<Permit>)>,
    /// How many there may be. A call that is deferred has had its turn, so where the store defers calls, few ask at once.
    pub batch: usize,
    /// What has not been handed to the store yet.
    pub asks: VecDeque<Ask>,
    pub updates: VecDeque<Update>,
    /// The calls that would fail by what was last heard, and wait to hear again first.
    pub doomed: Vec<WaiterId>,
    /// The scope of each call that has a place, by sequence number.
    pub in_flight: BTreeMap<u64, Scope>,
    pub heard_at: Time,
    /// A call has failed on old news, or has come while the store is out of reach.
    pub wants_news: bool,
}

impl Default for Requests {
    fn default() -> Requests {
        Requests {
            asked: BTreeMap::new(),
            batch: MAX_BATCH,
            asks: VecDeque::new(),
            updates: VecDeque::new(),
            doomed: Vec::new(),
            in_flight: BTreeMap::new(),
            heard_at: Time::PAST,
            wants_news: false,
        }
    }
}

//! What the workers of a fleet tell each other, as plain data.

use std::time::Duration;

use super::{snapshot, terms::Terms};
use crate::base::{Id, Mark, Reset, Time};

/// What has happened at one worker since it last told the others.
#[derive(Clone, Debug, Default)]
pub(crate) struct News {
    /// Answers that were no refusals, and answers that were.
    pub accepted: u32,
    pub refused: u32,
    /// Calls that were admitted, or won by a bid, and never left.
    pub unsent: u32,
    /// One past the highest sequence number accepted.
    pub accepted_through: u64,
    /// The hold, if a call was refused.
    pub hold: Option<snapshot::Hold>,
    /// The gap that the host asks for in its robots.txt, if that was just read.
    pub asked_gap: Option<Duration>,
    pub quotas: Vec<QuotaNews>,
    /// The routes and barriers that changed. A barrier that was lifted has only its id.
    pub routes: Vec<snapshot::Route>,
    pub routes_differ: bool,
    pub barriers: Vec<snapshot::Barrier>,
    /// Changes to accounts. A negative amount takes spending out.
    pub accounts: Vec<snapshot::Account>,
    /// The worker's guesses, if an answer changed them in a way that the others cannot work out.
    pub guesses: Option<snapshot::Guesses>,
}

#[derive(Clone, Debug)]
pub(crate) struct QuotaNews {
    pub id: Id,
    /// What was charged beyond the worker's bids. It is negative if more was given back.
    pub spent: i64,
    /// Changes to the quota's log.
    pub log: snapshot::Log,
    pub held_until: Time,
    /// The lowest count among the calls that ended, in which one that ended without a count stands for zero.
    pub lowest: Option<i64>,
    pub stated: Option<Stated>,
    /// The guesses at costs that changed.
    pub costs: Vec<snapshot::Cost>,
}

/// What a worker knows of a quota after an answer has stated it.
#[derive(Clone, Debug)]
pub(crate) struct Stated {
    pub terms: Terms,
    pub longest_reset: Duration,
    /// In the first news of a quota: what each call in flight was charged then, and the worker's next sequence number.
    pub born_cost: Option<i64>,
    pub born_seq: u64,
    /// The count in the answer to `newest`, the latest call that was answered with one.
    pub remaining: i64,
    pub newest: Option<Mark>,
    pub stated_at: Time,
    pub reset: Option<Reset>,
    /// The worker's credit, and the fleet's total for the quota as the worker knew it. Whatever has been added to
    /// that total since must come off the credit.
    pub credit: i64,
    pub total: i64,
}

/// How a worker takes in a whole state that another worker wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intake {
    /// It has all that the fleet has been told, so its spending replaces ours.
    Replace,
    /// It and ours may each have spending that the other lacks, so at each moment the greater counts.
    Merge,
}

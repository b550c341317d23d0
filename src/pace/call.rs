//! What the rules are told about a call, and the ticket that they give each attempt.

use std::time::Duration;

use http::StatusCode;
use smallvec::SmallVec;

use super::{Dated, HoldCovers, Route, Time, quota::Charge, written::Spent};
use crate::{headers::Id, headers::Signals};

/// Counts and costs are cut to this, so that sums of them cannot overflow.
pub(crate) const MAX_AMOUNT: u64 = 1 << 48;

pub(crate) fn amount(count: u64) -> i64 {
    count.min(MAX_AMOUNT) as i64
}

/// The costs that a call states, by unit.
pub(crate) type Costs = SmallVec<[(Id, u64); 2]>;

#[derive(Clone, Debug)]
pub(crate) struct Call {
    /// Calls on one route draw on the same quotas, cost the same, and are refused alike.
    pub route: Route,
    /// The host that it is for, if that is a member of a group.
    pub member: Option<Id>,
    pub form: Form,
    pub bulk: bool,
    pub costs: Costs,
    /// The account that it is entered in under each written limit, or `None` where the limit does not apply to it.
    pub accounts: SmallVec<[Option<Id>; 4]>,
    pub history: History,
}

/// HEAD and conditional calls are often free, so their cost is learned apart from that of their route's others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Form {
    Plain,
    Head,
    Conditional,
}

impl Call {
    /// An ordinary call that states no cost, under a policy with no written limits.
    pub fn on(route: Route) -> Call {
        Call {
            route,
            member: None,
            form: Form::Plain,
            bulk: false,
            costs: Costs::new(),
            accounts: SmallVec::new(),
            history: History::default(),
        }
    }

    /// Calls with the same key are taken to cost the same.
    pub(super) fn cost_key(&self) -> Id {
        self.route.id.and_number(self.form as u64)
    }

    pub(super) fn stated_cost(&self, unit: Id) -> Option<i64> {
        cost_in(&self.costs, unit)
    }
}

pub(super) fn cost_in(costs: &Costs, unit: Id) -> Option<i64> {
    costs
        .iter()
        .find(|(id, _)| *id == unit)
        .map(|(_, cost)| amount(*cost))
}

/// A call's arrival, and its refusals and faults since.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct History {
    /// `None` for a call that is only asked about.
    pub arrived: Option<Mark>,
    /// How many other endpoints it waits for as well.
    pub alternatives: usize,
    pub refusals: u32,
    /// How many of the latest it met as a scout, in a row.
    pub as_scout: u32,
    /// The host has been shown to refuse this call for its own sake.
    pub is_to_blame: bool,
    /// The host's next sequence number at the time of the last.
    pub last_seq: u64,
    /// It is being retried after a fault.
    pub has_failed: bool,
}

/// The recent average cost in one unit, for calls that state none.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct AverageCost {
    average: f64,
    /// It comes from costs that calls stated, which are better evidence than a falling count.
    is_stated: bool,
}

impl AverageCost {
    pub fn record_stated(&mut self, cost: i64) {
        if !self.is_stated {
            *self = AverageCost {
                average: 0.0,
                is_stated: true,
            };
        }
        self.record(cost as f64);
    }

    pub fn record_inferred(&mut self, cost: f64) {
        if !self.is_stated {
            self.record(cost.max(0.0));
        }
    }

    fn record(&mut self, cost: f64) {
        let weight = if self.average == 0.0 { 1.0 } else { 1.0 / 8.0 };
        self.average += (cost - self.average) * weight;
    }

    /// It never exceeds `limit`, so that no call is too large for a quota by a guess.
    pub fn get(self, limit: i64) -> i64 {
        (self.average.round() as i64).min(limit).max(1)
    }
}

/// Permission for one attempt, and what was known when it was given.
#[derive(Clone, Debug)]
pub(crate) struct Ticket {
    pub(super) generation: u32,
    /// Its place among all the host's attempts.
    pub(super) seq: u64,
    pub(super) route: Id,
    pub(super) member: Option<Id>,
    pub(super) cost_key: Id,
    /// When it was admitted, and when it left.
    pub(super) admitted: Time,
    pub(super) departed: Time,
    /// Calls in flight when it left, itself included.
    pub(super) level: u32,
    /// It was admitted although a guess capped the calls in flight below that.
    pub(super) is_over_cap: bool,
    /// The least time between the previous departure and this one.
    pub(super) gap: Duration,
    /// The same for the previous departure under one quota: the quota that spaces it furthest, and by how much.
    pub(super) quota_gap: Option<(Id, Duration)>,
    /// The last call to have left when this one was admitted.
    pub(super) follows: Option<u64>,
    /// The barrier that would hold its route.
    pub(super) route_barrier: Id,
    /// The barrier that it passed as a scout.
    pub(super) barrier: Option<Id>,
    /// It went although the quotas that it was guessed to draw on had nothing for it, to test that guess.
    pub(super) is_test: bool,
    /// An earlier attempt of its call ended in a fault.
    pub(super) has_failed_before: bool,
    pub(super) charges: SmallVec<[Charge; 2]>,
    /// What it was charged under each written limit.
    pub(super) written: SmallVec<[Spent; 2]>,
}

/// A point in a host's traffic: a sequence number, and its time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mark {
    pub seq: u64,
    pub at: Time,
}

impl Ticket {
    pub(super) fn mark(&self) -> Mark {
        Mark {
            seq: self.seq,
            at: self.admitted,
        }
    }

    pub fn departed(&self) -> Time {
        self.departed
    }

    /// Makes every state treat this ticket as none of its own, once its place has been given up.
    pub fn cancel(&mut self) {
        self.generation = !self.generation;
    }

    /// Whether it went ahead of others to find out about its route or quota.
    pub fn is_scout(&self) -> bool {
        self.barrier.is_some() || self.charges.iter().any(Charge::is_scouts)
    }

    /// Whether its departure must be confirmed even if it leaves at once.
    pub fn is_spaced(&self) -> bool {
        !self.gap.is_zero() || self.quota_gap.is_some()
    }

    pub(super) fn space_under(&mut self, meter: Id, gap: Duration) {
        if gap > self.quota_gap.map_or(Duration::ZERO, |(_, gap)| gap) {
            self.quota_gap = Some((meter, gap));
        }
    }
}

/// A response, as the rules see it.
#[derive(Clone, Debug)]
pub(crate) struct Answer {
    pub kind: AnswerKind,
    pub status: StatusCode,
    pub signals: Signals,
    /// `None` unless it has a `Date` and states a quota.
    pub dated: Option<Dated>,
    /// Which calls it holds, if it is a refusal.
    pub covers: HoldCovers,
    /// What the server says that such a call needs to be accepted.
    pub needs: Costs,
    /// The call has no attempt left after this one.
    pub is_last_attempt: bool,
    /// Its body has yet to end, and keeps the call's place under `max_concurrency` until then.
    pub is_stream: bool,
    /// The route of its last hop, if it was redirected within the host beneath the layer.
    pub redirected_to: Option<Box<Route>>,
    /// A random fraction below one.
    pub jitter: f64,
}

impl Answer {
    pub fn without_quotas(&self) -> Answer {
        let mut answer = self.clone();
        answer.signals.quotas.clear();
        answer
    }

    pub(super) fn as_cached(&self) -> Answer {
        let mut answer = self.without_quotas();
        answer.signals.cached = true;
        answer
    }

    /// An answer that says nothing, which is all that is known of a redirect followed beneath the layer.
    #[inline]
    pub fn bare() -> Answer {
        Answer {
            kind: AnswerKind::Other,
            status: StatusCode::FOUND,
            signals: Signals::default(),
            dated: None,
            covers: HoldCovers::Host,
            needs: Costs::new(),
            is_last_attempt: false,
            is_stream: false,
            redirected_to: None,
            jitter: 0.0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AnswerKind {
    Success,
    /// A redirect or a client error: not refused, yet no proof that the host has stopped stating its quotas.
    Other,
    ServerError,
    /// Over a rate limit.
    Refused,

    /// The host is down for a time, which says nothing about its budget.
    Unavailable,
}

impl AnswerKind {
    /// Whether the host says that we call too much, as opposed to being down.
    pub fn is_over_limit(self) -> bool {
        self == AnswerKind::Refused
    }

    pub fn is_refusal(self) -> bool {
        matches!(self, AnswerKind::Refused | AnswerKind::Unavailable)
    }
}

/// How an attempt ended that has no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// It never left.
    Unsent,
    /// It left, and then its caller dropped it, or it failed for a reason on our side.
    Dropped,
    /// The network or the server failed it.
    Failed,
}

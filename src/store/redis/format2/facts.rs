//! The facts that workers share, as a summary has them whole and an entry in part.

use prost::Message;

use super::{Skew, Stores, field_by_field, guesses::Cost};
use crate::{headers::Unit, model::snapshot};

#[derive(Clone, PartialEq, Message)]
pub(super) struct Facts {
    #[prost(uint64, tag = "1")]
    next_seq: u64,
    #[prost(int64, tag = "2")]
    last_admitted: i64,
    #[prost(uint64, tag = "3")]
    asked_gap: u64,
    #[prost(message, required, tag = "4")]
    hold: Hold,
    #[prost(message, required, tag = "5")]
    budget: Budget,
    #[prost(message, repeated, tag = "6")]
    accounts: Vec<Account>,
}

field_by_field!(Facts stores snapshot::Facts: next_seq, last_admitted, asked_gap, hold, budget, accounts; ..Default::default());

#[derive(Clone, PartialEq, Message)]
pub(super) struct Mark {
    #[prost(uint64, tag = "1")]
    seq: u64,
    #[prost(int64, tag = "2")]
    at: i64,
}

field_by_field!(Mark stores snapshot::Mark: seq, at);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Hold {
    #[prost(int64, tag = "1")]
    until: i64,
    #[prost(int64, tag = "2")]
    provoked_until: i64,
    #[prost(message, required, tag = "3")]
    began: Mark,
    #[prost(bool, tag = "4")]
    is_accepting: bool,
    #[prost(message, required, tag = "5")]
    scouts: Scouts,
    #[prost(uint32, tag = "6")]
    streak: u32,
    #[prost(uint32, tag = "7")]
    spent_calls: u32,
    #[prost(uint64, tag = "8")]
    accepted_through: u64,
    #[prost(bool, tag = "9")]
    is_abandoned: bool,
}

field_by_field!(Hold stores snapshot::Hold: until, provoked_until, began, is_accepting, scouts, streak, spent_calls, accepted_through, is_abandoned);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Scouts {
    #[prost(uint32, tag = "1")]
    wave: u32,
    #[prost(uint32, tag = "2")]
    places: u32,
    #[prost(uint64, tag = "3")]
    first_seq: u64,
    #[prost(int64, tag = "4")]
    next_wave: i64,
}

field_by_field!(Scouts stores snapshot::Scouts: wave, places, first_seq, next_wave);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Budget {
    #[prost(message, repeated, tag = "1")]
    quotas: Vec<Quota>,
    #[prost(message, repeated, tag = "2")]
    routes: Vec<Route>,
    #[prost(bool, tag = "3")]
    routes_differ: bool,
    #[prost(message, repeated, tag = "4")]
    barriers: Vec<Barrier>,
}

field_by_field!(Budget stores snapshot::Budget: quotas, routes, routes_differ, barriers);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Quota {
    #[prost(message, required, tag = "1")]
    terms: Terms,
    #[prost(uint64, tag = "2")]
    longest_reset: u64,
    #[prost(int64, tag = "3")]
    held_until: i64,
    #[prost(message, optional, tag = "4")]
    last_charged: Option<Mark>,
    #[prost(message, required, tag = "5")]
    ledger: Ledger,
    #[prost(message, required, tag = "6")]
    log: Log,
    #[prost(message, repeated, tag = "7")]
    costs: Vec<Cost>,
}

/// Calls in flight belong to their workers, so what they were charged at the quota's birth is not stored.
impl Stores<snapshot::Quota> for Quota {
    fn write(quota: snapshot::Quota, skew: Skew) -> Quota {
        Quota {
            terms: Stores::write(quota.terms, skew),
            longest_reset: Stores::write(quota.longest_reset, skew),
            held_until: Stores::write(quota.held_until, skew),
            last_charged: Stores::write(quota.last_charged, skew),
            ledger: Stores::write(quota.ledger, skew),
            log: Stores::write(quota.log, skew),
            costs: Stores::write(quota.costs, skew),
        }
    }

    fn read(self, skew: Skew) -> snapshot::Quota {
        snapshot::Quota {
            terms: self.terms.read(skew),
            longest_reset: self.longest_reset.read(skew),
            held_until: self.held_until.read(skew),
            born_seq: 0,
            born_cost: 1,
            last_charged: self.last_charged.read(skew),
            ledger: self.ledger.read(skew),
            log: self.log.read(skew),
            costs: self.costs.read(skew),
        }
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Ledger {
    #[prost(int64, tag = "1")]
    credit: i64,
    #[prost(int64, tag = "2")]
    remaining: i64,
    #[prost(message, optional, tag = "3")]
    newest: Option<Mark>,
    #[prost(int64, tag = "4")]
    stated_at: i64,
    #[prost(message, optional, tag = "5")]
    reset: Option<Reset>,
    #[prost(uint64, tag = "6")]
    raised_from: u64,
    #[prost(uint64, tag = "7")]
    lowered_by: u64,
    #[prost(message, required, tag = "8")]
    scouts: Scouts,
}

field_by_field!(Ledger stores snapshot::Ledger: credit, remaining, newest, stated_at, reset, raised_from, lowered_by, scouts; ..Default::default());

#[derive(Clone, PartialEq, Message)]
pub(super) struct Reset {
    #[prost(int64, tag = "1")]
    earliest: i64,
    #[prost(int64, tag = "2")]
    likely: i64,
    #[prost(int64, tag = "3")]
    latest: i64,
    #[prost(uint64, tag = "4")]
    grain: u64,
}

field_by_field!(Reset stores snapshot::Reset: earliest, likely, latest, grain);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Log {
    #[prost(message, repeated, tag = "1")]
    departed: Vec<Spending>,
    #[prost(message, repeated, tag = "2")]
    counted: Vec<Spending>,
}

field_by_field!(Log stores snapshot::Log: departed, counted);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Spending {
    #[prost(int64, tag = "1")]
    first: i64,
    #[prost(int64, tag = "2")]
    last: i64,
    #[prost(sint64, tag = "3")]
    amount: i64,
}

field_by_field!(Spending stores snapshot::Entry: first, last, amount);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Account {
    #[prost(fixed32, tag = "1")]
    id: u32,
    #[prost(uint64, tag = "2")]
    per: u64,
    #[prost(message, required, tag = "3")]
    log: Log,
}

field_by_field!(Account stores snapshot::Account: id, per, log);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Terms {
    #[prost(fixed32, tag = "1")]
    id: u32,
    #[prost(fixed32, tag = "2")]
    unit_id: u32,
    #[prost(string, tag = "3")]
    unit_name: String,
    /// 0 counted, 1 spread, 2 logged, 3 concurrent. Any other is read as logged, which needs only the limit.
    #[prost(uint32, tag = "4")]
    kind: u32,
    #[prost(int64, optional, tag = "5")]
    limit: Option<i64>,
    #[prost(int64, tag = "6")]
    size: i64,
    #[prost(uint64, optional, tag = "7")]
    window: Option<u64>,
}

impl Stores<snapshot::Terms> for Terms {
    fn write(terms: snapshot::Terms, skew: Skew) -> Terms {
        Terms {
            id: Stores::write(terms.id, skew),
            unit_id: Stores::write(terms.unit.id(), skew),
            unit_name: terms.unit.as_str().to_owned(),
            kind: match terms.kind {
                snapshot::Kind::Counted => 0,
                snapshot::Kind::Spread => 1,
                snapshot::Kind::Logged => 2,
                snapshot::Kind::Concurrent => 3,
            },
            limit: terms.limit,
            size: terms.size,
            window: Stores::write(terms.window, skew),
        }
    }

    fn read(self, skew: Skew) -> snapshot::Terms {
        snapshot::Terms {
            id: self.id.read(skew),
            unit: Unit::stored(self.unit_id.read(skew), &self.unit_name),
            kind: match self.kind {
                0 => snapshot::Kind::Counted,
                1 => snapshot::Kind::Spread,
                3 => snapshot::Kind::Concurrent,
                _ => snapshot::Kind::Logged,
            },
            limit: self.limit,
            size: self.size,
            window: self.window.read(skew),
        }
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Route {
    #[prost(fixed32, tag = "1")]
    id: u32,
    #[prost(message, repeated, tag = "2")]
    draws: Vec<Draw>,
    #[prost(uint32, optional, tag = "3")]
    confirmations: Option<u32>,
    #[prost(bool, tag = "4")]
    is_assumed: bool,
    #[prost(bool, tag = "5")]
    varies_by_owner: bool,
}

field_by_field!(Route stores snapshot::Route: id, draws, confirmations, is_assumed, varies_by_owner);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Draw {
    #[prost(fixed32, tag = "1")]
    quota: u32,
    /// 0 shared, 1 of the route, 2 of the owner. Any other is read as shared, which spends the least.
    #[prost(uint32, tag = "2")]
    counter: u32,
}

field_by_field!(Draw stores snapshot::Draw: quota, counter);

impl Stores<snapshot::Counter> for u32 {
    fn write(counter: snapshot::Counter, _: Skew) -> u32 {
        match counter {
            snapshot::Counter::Shared => 0,
            snapshot::Counter::OfRoute => 1,
            snapshot::Counter::OfOwner => 2,
        }
    }

    fn read(self, _: Skew) -> snapshot::Counter {
        match self {
            1 => snapshot::Counter::OfRoute,
            2 => snapshot::Counter::OfOwner,
            _ => snapshot::Counter::Shared,
        }
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Barrier {
    #[prost(fixed32, tag = "1")]
    id: u32,
    #[prost(int64, tag = "2")]
    held_until: i64,
    #[prost(message, required, tag = "3")]
    scouts: Scouts,
    #[prost(uint32, tag = "4")]
    answers_needed: u32,
}

field_by_field!(Barrier stores snapshot::Barrier: id, held_until, scouts, answers_needed);

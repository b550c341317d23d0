//! One entry of the feed.

use prost::Message;

use super::{
    Skew, Stores,
    facts::{Account, Barrier, Hold, Log, Mark, Reset, Route, Terms},
    field_by_field,
    guesses::{Cost, Guesses},
    summary::Summary,
};
use crate::{
    base::{Id, Time},
    model::{self, Part, Take},
    store::redis::protocol::message,
};

#[derive(Clone, PartialEq, Message)]
pub(super) struct Entry {
    #[prost(fixed64, tag = "1")]
    worker: u64,
    #[prost(uint64, tag = "2")]
    round: u64,
    #[prost(int64, tag = "3")]
    written_at: i64,
    #[prost(int64, tag = "4")]
    reset: i64,
    #[prost(uint64, tag = "5")]
    next_seq: u64,
    #[prost(message, optional, boxed, tag = "6")]
    news: Option<Box<News>>,
    #[prost(message, optional, boxed, tag = "7")]
    recalled: Option<Box<Summary>>,
    #[prost(message, optional, tag = "8")]
    presence: Option<Presence>,
    #[prost(message, optional, tag = "9")]
    bid: Option<Bid>,
}

impl Entry {
    /// The presence is on the feed's clock already, and the news on ours.
    pub fn write(entry: message::Entry, now: Time, skew: Skew) -> Entry {
        Entry {
            worker: entry.worker,
            round: entry.round,
            written_at: now.as_micros(),
            reset: entry.reset,
            next_seq: entry.next_seq,
            news: Stores::write(entry.news, skew),
            recalled: Stores::write(entry.recalled, skew),
            presence: Stores::write(entry.presence, 0),
            bid: Stores::write(entry.bid, 0),
        }
    }

    pub fn written_at(&self) -> Time {
        Time::from_micros(self.written_at)
    }

    /// Its times are `error` ahead of the feed's clock, which is `skew` ahead of ours.
    pub fn read(self, error: Skew, skew: Skew) -> message::Entry {
        let skew = skew.saturating_add(error);
        message::Entry {
            worker: self.worker,
            round: self.round,
            reset: self.reset,
            next_seq: self.next_seq,
            news: self.news.read(skew),
            recalled: self.recalled.read(skew),
            presence: self.presence.read(error),
            bid: self.bid.read(0),
        }
    }
}

#[derive(Clone, PartialEq, Message)]
struct News {
    #[prost(uint32, tag = "1")]
    accepted: u32,
    #[prost(uint32, tag = "2")]
    refused: u32,
    #[prost(uint32, tag = "3")]
    unsent: u32,
    #[prost(uint64, tag = "4")]
    accepted_through: u64,
    #[prost(message, optional, tag = "5")]
    hold: Option<Hold>,
    #[prost(uint64, optional, tag = "6")]
    asked_gap: Option<u64>,
    #[prost(message, repeated, tag = "7")]
    quotas: Vec<QuotaNews>,
    #[prost(message, repeated, tag = "8")]
    routes: Vec<Route>,
    #[prost(bool, tag = "9")]
    routes_differ: bool,
    #[prost(message, repeated, tag = "10")]
    barriers: Vec<Barrier>,
    #[prost(message, repeated, tag = "11")]
    accounts: Vec<Account>,
    #[prost(message, optional, tag = "12")]
    guesses: Option<Guesses>,
}

field_by_field!(News stores model::News: accepted, refused, unsent, accepted_through, hold, asked_gap, quotas, routes, routes_differ, barriers, accounts, guesses);

#[derive(Clone, PartialEq, Message)]
struct QuotaNews {
    #[prost(fixed32, tag = "1")]
    id: u32,
    #[prost(sint64, tag = "2")]
    spent: i64,
    #[prost(message, required, tag = "3")]
    log: Log,
    #[prost(int64, tag = "4")]
    held_until: i64,
    #[prost(int64, optional, tag = "5")]
    lowest: Option<i64>,
    #[prost(message, optional, tag = "6")]
    stated: Option<Stated>,
    #[prost(message, repeated, tag = "7")]
    costs: Vec<Cost>,
}

field_by_field!(QuotaNews stores model::QuotaNews: id, spent, log, held_until, lowest, stated, costs);

#[derive(Clone, PartialEq, Message)]
struct Stated {
    #[prost(message, required, tag = "1")]
    terms: Terms,
    #[prost(uint64, tag = "2")]
    longest_reset: u64,
    #[prost(int64, optional, tag = "3")]
    born_cost: Option<i64>,
    #[prost(int64, tag = "4")]
    remaining: i64,
    #[prost(message, optional, tag = "5")]
    newest: Option<Mark>,
    #[prost(int64, tag = "6")]
    stated_at: i64,
    #[prost(message, optional, tag = "7")]
    reset: Option<Reset>,
    #[prost(int64, tag = "8")]
    credit: i64,
    #[prost(int64, tag = "9")]
    total: i64,
    #[prost(uint64, tag = "10")]
    born_seq: u64,
}

field_by_field!(Stated stores model::Stated: terms, longest_reset, born_cost, remaining, newest, stated_at, reset, credit, total, born_seq);

#[derive(Clone, PartialEq, Message)]
pub(super) struct Presence {
    #[prost(uint32, tag = "1")]
    in_flight: u32,
    #[prost(message, repeated, tag = "2")]
    charges: Vec<Amount>,
    #[prost(message, repeated, tag = "3")]
    lacks: Vec<Amount>,
    #[prost(int64, tag = "4")]
    due: i64,
    #[prost(bool, tag = "5")]
    is_bulk: bool,
    #[prost(int64, tag = "6")]
    expected: i64,
    #[prost(bool, tag = "7")]
    keeps_share: bool,
    #[prost(bool, tag = "8")]
    is_rationed: bool,
}

field_by_field!(Presence stores message::Presence: in_flight, charges, lacks, due, is_bulk, expected, keeps_share, is_rationed);

#[derive(Clone, PartialEq, Message)]
struct Amount {
    #[prost(fixed32, tag = "1")]
    key: u32,
    #[prost(int64, tag = "2")]
    amount: i64,
}

impl Stores<(Id, i64)> for Amount {
    fn write((key, amount): (Id, i64), _: Skew) -> Amount {
        Amount {
            key: key.as_number(),
            amount,
        }
    }

    fn read(self, _: Skew) -> (Id, i64) {
        (
            Id::from_number(self.key),
            model::snapshot::count(self.amount),
        )
    }
}

#[derive(Clone, PartialEq, Message)]
struct Bid {
    #[prost(uint32, tag = "1")]
    max_others_in_flight: u32,
    #[prost(message, repeated, tag = "2")]
    lots: Vec<Lot>,
}

field_by_field!(Bid stores message::Bid: max_others_in_flight, lots);

#[derive(Clone, PartialEq, Message)]
struct Lot {
    #[prost(uint32, tag = "1")]
    kind: u32,
    #[prost(fixed32, tag = "2")]
    id: u32,
    #[prost(uint64, tag = "3")]
    per: u64,
    #[prost(uint32, tag = "4")]
    calls: u32,
    #[prost(int64, tag = "5")]
    amount: i64,
    #[prost(int64, tag = "6")]
    max_total: i64,
}

impl Stores<message::Lot> for Lot {
    fn write(lot: message::Lot, skew: Skew) -> Lot {
        let (kind, id, per) = match lot.take.part {
            Part::Host => (0, 0, 0),
            Part::Quota(id) => (1, id.as_number(), 0),
            Part::Account(id, per) => (2, id.as_number(), Stores::write(per, skew)),
            Part::Barrier(id) => (3, id.as_number(), 0),
        };
        Lot {
            kind,
            id,
            per,
            calls: lot.take.calls,
            amount: lot.take.amount,
            max_total: lot.max_total,
        }
    }

    /// A kind that a later release adds has its id for its key, as a quota does, so all releases agree on the bid.
    fn read(self, skew: Skew) -> message::Lot {
        let id = Id::from_number(self.id);
        let part = match self.kind {
            0 => Part::Host,
            2 => Part::Account(id, self.per.read(skew)),
            3 => Part::Barrier(id),
            _ => Part::Quota(id),
        };
        let take = Take {
            part,
            calls: self.calls,
            amount: model::snapshot::count(self.amount),
        };
        message::Lot {
            take,
            max_total: self.max_total,
        }
    }
}

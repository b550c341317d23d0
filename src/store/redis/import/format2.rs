//! Reads Redis format 2, which release 0.2 wrote: a summary, and a feed of entries after it, in Protocol Buffers.
//!
//! This file is frozen. It names only the fields that are imported, and the rest are skipped. Times and spans are microseconds.

use std::time::Duration;

use prost::Message;

use super::imported::{Entered, Imported};
use crate::{
    base::{Id, Time, count},
    headers::Unit,
    model::{self, CountedBy, Kind, snapshot},
};

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "5")]
    workers: Vec<Worker>,
    #[prost(message, repeated, tag = "6")]
    totals: Vec<Total>,
    #[prost(int64, tag = "7")]
    reset: i64,
    #[prost(fixed64, tag = "8")]
    writer: u64,
    #[prost(uint64, tag = "9")]
    writer_round: u64,
    #[prost(message, required, tag = "10")]
    facts: Facts,
    #[prost(message, optional, tag = "11")]
    guesses: Option<Guesses>,
}

#[derive(Message)]
struct Worker {
    #[prost(fixed64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    round: u64,
}

#[derive(Message)]
struct Facts {
    #[prost(uint64, tag = "3")]
    asked_gap: u64,
    #[prost(message, required, tag = "4")]
    hold: Hold,
    #[prost(message, required, tag = "5")]
    budget: Budget,
    #[prost(message, repeated, tag = "6")]
    accounts: Vec<Account>,
}

#[derive(Message)]
struct Hold {
    #[prost(int64, tag = "1")]
    until: i64,
}

#[derive(Message)]
struct Budget {
    #[prost(message, repeated, tag = "1")]
    quotas: Vec<Quota>,
    #[prost(message, repeated, tag = "2")]
    routes: Vec<Route>,
    #[prost(bool, tag = "3")]
    routes_differ: bool,
    #[prost(message, repeated, tag = "4")]
    barriers: Vec<Barrier>,
}

#[derive(Message)]
struct Quota {
    #[prost(message, required, tag = "1")]
    terms: Terms,
    #[prost(int64, tag = "3")]
    held_until: i64,
    #[prost(message, required, tag = "5")]
    ledger: Ledger,
}

#[derive(Message)]
struct Ledger {
    #[prost(int64, tag = "1")]
    credit: i64,
    #[prost(int64, tag = "2")]
    remaining: i64,
    #[prost(int64, tag = "4")]
    stated_at: i64,
    #[prost(message, optional, tag = "5")]
    reset: Option<Reset>,
}

#[derive(Message)]
struct Reset {
    #[prost(int64, tag = "3")]
    latest: i64,
}

#[derive(Message)]
struct Terms {
    #[prost(fixed32, tag = "1")]
    id: u32,
    #[prost(fixed32, tag = "2")]
    unit_id: u32,
    #[prost(string, tag = "3")]
    unit_name: String,
    #[prost(uint32, tag = "4")]
    kind: u32,
    #[prost(int64, optional, tag = "5")]
    limit: Option<i64>,
    #[prost(int64, tag = "6")]
    size: i64,
    #[prost(uint64, optional, tag = "7")]
    window: Option<u64>,
}

#[derive(Message)]
struct Route {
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

#[derive(Message)]
struct Draw {
    #[prost(fixed32, tag = "1")]
    quota: u32,
    #[prost(uint32, tag = "2")]
    counter: u32,
}

#[derive(Message)]
struct Barrier {
    #[prost(fixed32, tag = "1")]
    id: u32,
    #[prost(int64, tag = "2")]
    held_until: i64,
}

#[derive(Message)]
struct Account {
    #[prost(fixed32, tag = "1")]
    id: u32,
    #[prost(uint64, tag = "2")]
    per: u64,
    #[prost(message, required, tag = "3")]
    log: Log,
}

#[derive(Message)]
struct Log {
    #[prost(message, repeated, tag = "1")]
    departed: Vec<Spending>,
    #[prost(message, repeated, tag = "2")]
    counted: Vec<Spending>,
}

#[derive(Message)]
struct Spending {
    #[prost(int64, tag = "2")]
    last: i64,
    #[prost(sint64, tag = "3")]
    amount: i64,
}

#[derive(Message)]
struct Guesses {
    #[prost(message, optional, tag = "1")]
    pace: Option<Pace>,
    #[prost(uint64, optional, tag = "5")]
    crawl_gap: Option<u64>,
}

#[derive(Message)]
struct Pace {
    #[prost(uint64, tag = "1")]
    gap: u64,
}

#[derive(Message)]
struct Entry {
    #[prost(fixed64, tag = "1")]
    worker: u64,
    #[prost(uint64, tag = "2")]
    round: u64,
    #[prost(int64, tag = "4")]
    reset: i64,
    #[prost(message, optional, tag = "6")]
    news: Option<News>,
    #[prost(message, optional, tag = "9")]
    bid: Option<Bid>,
}

#[derive(Message)]
struct News {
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

#[derive(Message)]
struct QuotaNews {
    #[prost(int64, tag = "4")]
    held_until: i64,
    #[prost(message, optional, tag = "6")]
    stated: Option<Stated>,
}

#[derive(Message)]
struct Stated {
    #[prost(message, required, tag = "1")]
    terms: Terms,
    #[prost(int64, tag = "4")]
    remaining: i64,
    #[prost(int64, tag = "6")]
    stated_at: i64,
    #[prost(message, optional, tag = "7")]
    reset: Option<Reset>,
    #[prost(int64, tag = "8")]
    credit: i64,
}

#[derive(Message)]
struct Bid {
    #[prost(message, repeated, tag = "2")]
    lots: Vec<Lot>,
}

#[derive(Message)]
struct Lot {
    #[prost(uint32, tag = "1")]
    kind: u32,
    #[prost(fixed32, tag = "2")]
    id: u32,
    #[prost(uint64, tag = "3")]
    per: u64,
    #[prost(int64, tag = "5")]
    amount: i64,
    #[prost(int64, tag = "6")]
    max_total: i64,
}

#[derive(Message)]
struct Total {
    #[prost(fixed32, tag = "1")]
    key: u32,
    #[prost(int64, tag = "2")]
    amount: i64,
}

/// The kind of a lot that is for a written limit.
const ACCOUNT: u32 = 2;

/// `reset` is when the host was last reset. Of anything older, only the spending counts.
pub(super) fn read_summary(bytes: &[u8], reset: i64, imported: &mut Imported) -> Option<()> {
    let summary = Summary::decode(bytes).ok()?;
    imported.rounds.extend(
        summary
            .workers
            .iter()
            .map(|worker| (worker.id, worker.round)),
    );
    imported.totals.extend(
        summary
            .totals
            .iter()
            .map(|total| (Id::from_number(total.key.into()), total.amount)),
    );
    // It has the news of one entry that comes after it, and nothing else of that entry.
    imported.early_news = Some((summary.writer, summary.writer_round));
    read_accounts(&summary.facts.accounts, imported);
    if summary.reset < reset {
        return Some(());
    }
    let Facts {
        asked_gap,
        hold,
        budget,
        ..
    } = summary.facts;
    imported.hold_until(hold.until);
    imported.snapshot.asked_gap = Duration::from_micros(asked_gap);
    for Quota {
        terms,
        held_until,
        ledger,
    } in budget.quotas
    {
        imported.set_quota(quota(
            terms,
            ledger.credit,
            ledger.remaining,
            ledger.stated_at,
            ledger.reset,
            held_until,
        ));
    }
    read_routes(
        budget.routes,
        budget.routes_differ,
        &budget.barriers,
        imported,
    );
    summary
        .guesses
        .into_iter()
        .for_each(|guesses| read_guesses(guesses, imported));
    Some(())
}

/// An entry is the time at which it was appended, in 16 digits, and then a message.
pub(super) fn read_entry(bytes: &[u8], reset: i64, imported: &mut Imported) -> Option<()> {
    let (stamp, message) = bytes.split_at_checked(16)?;
    let (stamp, entry) = (
        str::from_utf8(stamp).ok()?.parse().ok()?,
        Entry::decode(message).ok()?,
    );
    if imported.rounds.get(&entry.worker) >= Some(&entry.round) {
        return Some(());
    }
    imported.rounds.insert(entry.worker, entry.round);
    if let Some(news) = entry
        .news
        .filter(|_| imported.early_news != Some((entry.worker, entry.round)))
    {
        read_accounts(&news.accounts, imported);
        if entry.reset >= reset {
            read_news(news, imported);
        }
    }
    // A bid won unless more had been taken of some part than it allowed for. Only the totals of written limits are followed
    // here, so a bid that lost for another reason is taken to have won. That can only count too much.
    let lots = Vec::from_iter(
        entry
            .bid
            .into_iter()
            .flat_map(|bid| bid.lots)
            .filter(|lot| lot.kind == ACCOUNT),
    );
    let total = |lot: &Lot| Id::from_number(lot.id.into()).and_number(lot.per);
    if lots.iter().all(|lot| {
        imported
            .totals
            .get(&total(lot))
            .is_none_or(|taken| *taken <= lot.max_total)
    }) {
        for lot in &lots {
            let taken = imported.totals.entry(total(lot)).or_default();
            *taken = taken.saturating_add(lot.amount);
            imported.spend(
                lot.id,
                Duration::from_micros(lot.per),
                Entered::Departed,
                stamp,
                lot.amount,
            );
        }
    }
    Some(())
}

fn read_news(news: News, imported: &mut Imported) {
    imported.hold_until(news.hold.map_or(0, |hold| hold.until));
    news.asked_gap
        .into_iter()
        .for_each(|gap| imported.snapshot.asked_gap = Duration::from_micros(gap));
    for QuotaNews { held_until, stated } in news.quotas {
        if let Some(Stated {
            terms,
            remaining,
            stated_at,
            reset,
            credit,
        }) = stated
        {
            let known = imported
                .quota(Id::from_number(terms.id.into()))
                .map(|known| known.stated_at);
            if known <= Some(Time::from_micros(stated_at)) {
                imported.set_quota(quota(
                    terms, credit, remaining, stated_at, reset, held_until,
                ));
            }
        }
    }
    read_routes(news.routes, news.routes_differ, &news.barriers, imported);
    news.guesses
        .into_iter()
        .for_each(|guesses| read_guesses(guesses, imported));
}

fn quota(
    terms: Terms,
    credit: i64,
    remaining: i64,
    stated_at: i64,
    reset: Option<Reset>,
    held_until: i64,
) -> snapshot::Quota {
    snapshot::Quota {
        terms: model::Terms {
            id: Id::from_number(terms.id.into()),
            unit: Unit::stored(Id::from_number(terms.unit_id.into()), &terms.unit_name),
            kind: match terms.kind {
                0 => Kind::Counted,
                1 => Kind::Spread,
                3 => Kind::Concurrent,
                _ => Kind::Logged,
            },
            limit: terms.limit,
            size: terms.size,
            window: terms.window.map(Duration::from_micros),
        },
        credit: count(credit),
        remaining: count(remaining),
        stated_at: Time::from_micros(stated_at),
        reset: reset.map(|reset| Time::from_micros(reset.latest)),
        held_until: Time::from_micros(held_until),
    }
}

fn read_routes(routes: Vec<Route>, differ: bool, barriers: &[Barrier], imported: &mut Imported) {
    let draw = |draw: &Draw| model::Draw {
        quota: Id::from_number(draw.quota.into()),
        counter: match draw.counter {
            1 => CountedBy::Route,
            2 => CountedBy::Owner,
            _ => CountedBy::All,
        },
    };
    for route in routes.into_iter().filter(|route| !route.is_assumed) {
        imported.set_route(snapshot::Route {
            id: Id::from_number(route.id.into()),
            draws: route.draws.iter().map(draw).collect(),
            confirmations: route
                .confirmations
                .map(|count| count.try_into().unwrap_or(u8::MAX)),
            varies_by_owner: route.varies_by_owner,
        });
    }
    let holds = barriers.iter().map(|barrier| {
        (
            Id::from_number(barrier.id.into()),
            Time::from_micros(barrier.held_until),
        )
    });
    imported.snapshot.held_routes.extend(holds);
    imported.snapshot.routes_differ |= differ;
}

fn read_guesses(guesses: Guesses, imported: &mut Imported) {
    imported.snapshot.pace = guesses
        .pace
        .map(|pace| (Duration::from_micros(pace.gap), None));
    imported.snapshot.crawl_gap = guesses.crawl_gap.map(Duration::from_micros);
}

fn read_accounts(accounts: &[Account], imported: &mut Imported) {
    for Account { id, per, log } in accounts {
        for (entered, list) in [
            (Entered::Departed, &log.departed),
            (Entered::Answered, &log.counted),
        ] {
            for spending in list {
                imported.spend(
                    *id,
                    Duration::from_micros(*per),
                    entered,
                    spending.last,
                    spending.amount,
                );
            }
        }
    }
}

//! Reads Redis format 1, which release 0.1 wrote: that release's own structs, field by field, in postcard.
//!
//! This file is frozen. The types mirror those bytes and nothing in today's crate, so no field may be added,
//! removed or moved. Postcard stores no names, so fields that today's rules have no use for are grouped in tuples.

use std::time::Duration;

use serde::Deserialize;

use super::imported::{Entered, Imported};
use crate::{
    base::{Id, Time},
    headers::Unit,
    model::{self, Draw, Terms, snapshot},
};

/// Microseconds of Unix time.
type Micros = i64;

#[derive(Deserialize)]
struct Stored {
    _generation: u32,
    _next_seq: u64,
    _first_seq: u64,
    _in_flight: u32,
    _share: u32,
    _last_sent: Micros,
    _sent_before: Micros,
    _last_left: Mark,
    asked_gap: Duration,
    _timing: (i64, i64, u8, Option<i64>),
    hold: Hold,
    _crowd: Crowd,
    rate: Rate,
    crawl_gap: Duration,
    _crawl_errors: u8,
    _next_slot: Micros,
    _last_active: Micros,
    meters: Vec<Meter>,
    routes: Vec<Route>,
    _commonest: u64,
    routes_differ: bool,
    accounts: Vec<Account>,
    _workers: Vec<(u64, Micros, u32, u64, Option<Micros>, u64)>,
}

/// A sequence number and its time.
type Mark = (u64, Micros);

#[derive(Deserialize)]
struct Hold {
    until: Micros,
    _began: Mark,
    _accepting: bool,
    _scout_seq: u64,
    _next_scout: Micros,
    _streak: u32,
    _spent_calls: u32,
    _blame: (u32, f32),
    _accepted: u64,
    _abandoned: bool,
}

/// The guess at a cap on calls in flight.
type Crowd = (u32, bool, u32, u32, u32, u32, (f32, bool));

#[derive(Deserialize)]
struct Rate {
    _began: Option<Micros>,
    _passed: i64,
    _passed_before: i64,
    _burst: Option<(Mark, u32, Option<Micros>, bool)>,
    _recoveries: u8,
    _depth: i64,
    _recent: [(f64, Duration); 4],
    estimate: f64,
    _run: (i64, Duration),
    _creep_calls: i64,
    _doubt: (u8, bool, bool),
}

#[derive(Deserialize)]
struct Meter {
    id: u32,
    unit_id: u32,
    unit_name: String,
    kind: Kind,
    limit: Option<i64>,
    size: i64,
    window: Option<Duration>,
    remaining: i64,
    _newest: Mark,
    stated_at: Micros,
    credit: i64,
    _sent: i64,
    _done: i64,
    _quiet: (i64, bool),
    reset: Option<Reset>,
    _quiet_reset: Option<Reset>,
    _window_cap: i64,
    held_until: Micros,
    _born_seq: u64,
    _born_cost: i64,
    _raised_from: u64,
    _lowered_by: u64,
    _scout_seq: u64,
    _scout_expected: i64,
    _next_scout: Micros,
    _last_sent: Mark,
    _sent_before: Micros,
    _passed_over: u8,
    _log: Log,
    _refill: (f64, f64, Option<(Micros, i64)>),
    _average_cost: (f64, bool),
    _longest_reset: Duration,
    _omits_reset: bool,
    _reset_habits: (Micros, u8, bool, Belief, Belief, bool, u8),
    _margin_habits: (Micros, bool, bool, Micros, u8, Micros),
}

#[derive(Deserialize)]
enum Kind {
    Counted,
    Spread,
    Logged,
    Concurrent,
}

#[derive(Deserialize)]
enum Belief {
    Untested,
    Confirmed,
    Refuted,
}

/// Earliest, likely, latest, and the grain.
type Reset = (Micros, Micros, Micros, Duration);

/// First, last, and the amount.
type Entry = (Micros, Micros, i64);

/// By departure and by answer: the entries and their total.
#[derive(Deserialize)]
struct Log([(Vec<Entry>, i64); 2]);

#[derive(Deserialize)]
struct Route {
    id: u32,
    /// One bit for each meter, by position.
    meters: Option<u64>,
    _next_scout: Micros,
    _is_special: bool,
}

#[derive(Deserialize)]
struct Account {
    unit: u32,
    per: Duration,
    log: Log,
    _average_cost: f64,
}

/// `None` unless the bytes are a whole state in format 1.
pub(super) fn read(bytes: &[u8], imported: &mut Imported) -> Option<()> {
    let (stored, []) = postcard::take_from_bytes::<Stored>(bytes).ok()? else {
        return None;
    };
    imported.hold_until(stored.hold.until);
    stored
        .meters
        .iter()
        .for_each(|meter| imported.set_quota(meter.read()));
    for (id, bits) in stored
        .routes
        .iter()
        .filter_map(|route| Some((route.id, route.meters?)))
    {
        let drawn = (0..u64::BITS)
            .zip(&stored.meters)
            .filter(|(position, _)| bits >> position & 1 == 1);
        imported.set_route(snapshot::Route {
            id: Id::from_number(id.into()),
            draws: drawn
                .map(|(_, meter)| Draw::shared(Id::from_number(meter.id.into())))
                .collect(),
            confirmations: None,
            varies_by_owner: false,
        });
    }
    for Account { unit, per, log, .. } in &stored.accounts {
        for (entered, (entries, _)) in [Entered::Departed, Entered::Answered]
            .into_iter()
            .zip(&log.0)
        {
            entries
                .iter()
                .for_each(|&(_, last, amount)| imported.spend(*unit, *per, entered, last, amount));
        }
    }
    let snapshot = &mut imported.snapshot;
    snapshot.routes_differ |= stored.routes_differ;
    snapshot.asked_gap = stored.asked_gap;
    snapshot.pace = Duration::try_from_secs_f64(1.0 / stored.rate.estimate)
        .ok()
        .map(|gap| (gap, None));
    snapshot.crawl_gap = Some(stored.crawl_gap);
    Some(())
}

impl Meter {
    fn read(&self) -> snapshot::Quota {
        snapshot::Quota {
            terms: Terms {
                id: Id::from_number(self.id.into()),
                unit: Unit::stored(Id::from_number(self.unit_id.into()), &self.unit_name),
                kind: match self.kind {
                    Kind::Counted => model::Kind::Counted,
                    Kind::Spread => model::Kind::Spread,
                    Kind::Logged => model::Kind::Logged,
                    Kind::Concurrent => model::Kind::Concurrent,
                },
                limit: self.limit,
                size: self.size,
                window: self.window,
            },
            credit: self.credit,
            remaining: self.remaining,
            stated_at: Time::from_micros(self.stated_at),
            reset: self
                .reset
                .map(|(_, _, latest, _)| Time::from_micros(latest)),
            held_until: Time::from_micros(self.held_until),
        }
    }
}

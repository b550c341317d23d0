//! Reads Redis format 1, which release 0.1 wrote: that release's own structs, field by field, in postcard.
//!
//! This file is frozen. The types mirror those bytes and nothing in today's crate, so no field may be added,
//! removed or moved. Postcard stores no names, so fields that today's rules have no use for are grouped in tuples.

use std::time::Duration;

use serde::Deserialize;

use crate::{
    base::{Id, Time},
    headers::Unit,
    model::snapshot::{self, Snapshot},
};

/// Microseconds of Unix time.
type Micros = i64;

#[derive(Deserialize)]
struct Stored {
    generation: u32,
    next_seq: u64,
    first_seq: u64,
    in_flight: u32,
    _share: u32,
    last_sent: Micros,
    sent_before: Micros,
    last_left: Mark,
    asked_gap: Duration,
    _timing: (i64, i64, u8, Option<i64>),
    hold: Hold,
    crowd: Crowd,
    rate: Rate,
    crawl_gap: Duration,
    _crawl_errors: u8,
    next_slot: Micros,
    last_active: Micros,
    meters: Vec<Meter>,
    routes: Vec<Route>,
    _commonest: u64,
    routes_differ: bool,
    accounts: Vec<Account>,
    _workers: Vec<(u64, Micros, u32, u64, Option<Micros>, u64)>,
}

/// A sequence number, which is `u64::MAX` for none, and its time.
#[derive(Clone, Copy, Deserialize)]
struct Mark(u64, Micros);

#[derive(Deserialize)]
struct Hold {
    until: Micros,
    began: Mark,
    accepting: bool,
    scout_seq: u64,
    next_scout: Micros,
    streak: u32,
    spent_calls: u32,
    _blame: (u32, f32),
    accepted: u64,
    abandoned: bool,
}

#[derive(Deserialize)]
struct Crowd {
    cap: u32,
    halved: bool,
    ceiling: u32,
    _patience: u32,
    progress: u32,
    accepted: u32,
    _levels: (f32, bool),
}

#[derive(Deserialize)]
struct Rate {
    began: Option<Micros>,
    passed: i64,
    passed_before: i64,
    burst: Option<(Mark, u32, Option<Micros>, bool)>,
    recoveries: u8,
    depth: i64,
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
    newest: Mark,
    stated_at: Micros,
    credit: i64,
    sent: i64,
    done: i64,
    _quiet: (i64, bool),
    reset: Option<Reset>,
    _quiet_reset: Option<Reset>,
    _window_cap: i64,
    held_until: Micros,
    born_seq: u64,
    born_cost: i64,
    raised_from: u64,
    lowered_by: u64,
    scout_seq: u64,
    _scout_expected: i64,
    next_scout: Micros,
    last_sent: Mark,
    _sent_before: Micros,
    _passed_over: u8,
    log: Log,
    _refill: (f64, f64, Option<(Micros, i64)>),
    _average_cost: (f64, bool),
    longest_reset: Duration,
    omits_reset: bool,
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
#[derive(Deserialize)]
struct Reset(Micros, Micros, Micros, Duration);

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
pub(super) fn decode(bytes: &[u8]) -> Option<Snapshot> {
    let (stored, []) = postcard::take_from_bytes::<Stored>(bytes).ok()? else {
        return None;
    };
    Some(Snapshot {
        facts: stored.facts(),
        guesses: Some(stored.guesses()),
    })
}

fn time(micros: Micros) -> Time {
    Time::from_micros(micros)
}

/// Format 1 had one scout out at a time.
fn scouts(seq: u64, next: Micros) -> snapshot::Scouts {
    snapshot::Scouts {
        wave: u32::from(next != 0),
        places: 0,
        first_seq: seq,
        next_wave: time(next),
    }
}

impl Stored {
    fn facts(&self) -> snapshot::Facts {
        let hold = &self.hold;
        let route = |route: &Route| {
            let ids = |bits: u64| {
                let drawn = (0..u64::BITS)
                    .zip(&self.meters)
                    .filter(move |(position, _)| bits >> position & 1 == 1);
                drawn
                    .map(|(_, meter)| Id::from_number(meter.id))
                    .collect::<Vec<_>>()
            };
            Some(snapshot::Route::of_format_1(
                Id::from_number(route.id),
                ids(route.meters?),
            ))
        };
        let account = |account: &Account| snapshot::Account {
            id: Id::from_number(account.unit),
            per: account.per,
            log: account.log.read(),
        };
        snapshot::Facts {
            generation: self.generation,
            next_seq: self.next_seq,
            first_seq: self.first_seq,
            in_flight: self.in_flight,
            last_admitted: time(self.last_sent),
            admitted_before: time(self.sent_before),
            last_departed: self.last_left.read(),
            asked_gap: self.asked_gap,
            hold: snapshot::Hold {
                until: time(hold.until),
                provoked_until: Time::PAST,
                began: hold.began.read().unwrap_or_default(),
                is_accepting: hold.accepting,
                scouts: scouts(
                    hold.scout_seq,
                    if hold.accepting { 0 } else { hold.next_scout },
                ),
                streak: hold.streak,
                spent_calls: hold.spent_calls,
                accepted_through: hold.accepted,
                is_abandoned: hold.abandoned,
            },
            budget: snapshot::Budget {
                quotas: self.meters.iter().map(Meter::read).collect(),
                routes: self.routes.iter().filter_map(route).collect(),
                barriers: Vec::new(),
                routes_differ: self.routes_differ,
            },
            accounts: self.accounts.iter().map(account).collect(),
        }
    }

    /// Format 1 never tested its guesses, so each is taken as untested, and as begun with the last call.
    fn guesses(&self) -> snapshot::Guesses {
        let Stored { crowd, rate, .. } = self;
        let trial = snapshot::Trial {
            confirmations: 0,
            since: time(self.last_active),
        };
        let pace = Duration::try_from_secs_f64(1.0 / rate.estimate)
            .ok()
            .map(|gap| snapshot::Pace {
                gap,
                trial,

                depth: rate.depth,
                ..Default::default()
            });
        snapshot::Guesses {
            pace,
            cycle: snapshot::Cycle {
                began: rate.began.map(time),
                accepted: rate.passed,
                accepted_before: rate.passed_before,
                recoveries: rate.recoveries,
                first_refused: rate.burst.and_then(|(first, ..)| first.read()),
                refusals: rate.burst.map_or(0, |(_, refusals, ..)| refusals),
                last_scout: rate
                    .burst
                    .and_then(|(_, _, last_scout, _)| last_scout.map(time)),
                was_crowded: rate.burst.is_some_and(|(.., was_crowded)| was_crowded),
            },
            cap: crowd.halved.then_some(snapshot::Cap {
                cap: crowd.cap,
                ceiling: crowd.ceiling,
                progress: crowd.progress,
                trial,
            }),
            accepted: crowd.accepted,
            crawl_gap: Some(self.crawl_gap),
            crawl_answer_time: None,
            next_slot: time(self.next_slot),
            last_active: time(self.last_active),
        }
    }
}

impl Mark {
    fn read(self) -> Option<snapshot::Mark> {
        let Mark(seq, at) = self;
        (seq != u64::MAX && at != 0).then(|| snapshot::Mark { seq, at: time(at) })
    }
}

impl Log {
    fn read(&self) -> snapshot::Log {
        let entry = |&(first, last, amount): &Entry| snapshot::Entry {
            first: time(first),
            last: time(last),
            amount,
        };
        let [departed, counted] = self
            .0
            .each_ref()
            .map(|(entries, _)| entries.iter().map(entry).collect());
        snapshot::Log { departed, counted }
    }
}

impl Meter {
    fn read(&self) -> snapshot::Quota {
        let reset = self
            .reset
            .as_ref()
            .map(|&Reset(earliest, likely, latest, grain)| snapshot::Reset {
                earliest: time(earliest),
                likely: time(likely),
                latest: time(latest),
                grain,
            });
        snapshot::Quota {
            terms: snapshot::Terms {
                id: Id::from_number(self.id),
                unit: Unit::stored(Id::from_number(self.unit_id), &self.unit_name),
                kind: match self.kind {
                    Kind::Counted => snapshot::Kind::Counted,
                    Kind::Spread => snapshot::Kind::Spread,
                    Kind::Logged => snapshot::Kind::Logged,
                    Kind::Concurrent => snapshot::Kind::Concurrent,
                },
                limit: self.limit,
                size: self.size,
                window: self.window,
            },
            longest_reset: if self.omits_reset {
                Duration::ZERO
            } else {
                self.longest_reset
            },
            held_until: time(self.held_until),
            born_seq: self.born_seq,
            born_cost: self.born_cost,
            last_charged: self.last_sent.read(),
            ledger: snapshot::Ledger {
                credit: self.credit,
                sent: self.sent,
                done: self.done,
                remaining: self.remaining,
                newest: self.newest.read(),
                stated_at: time(self.stated_at),
                reset,
                raised_from: self.raised_from,
                lowered_by: self.lowered_by,
                scouts: scouts(self.scout_seq, self.next_scout),
            },
            log: self.log.read(),
            costs: Vec::new(),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::{
        model::{Rules, WrittenLimit},
        pacer::State,
    };

    /// Written by two workers of release 0.1. They found a pace and a cap, learned four quotas on three routes,
    /// spent under two written limits, and were held for an hour with one call still in flight.
    pub const BUSY: &[u8] = include_bytes!("../../../tests/formats/redis-1-busy.bin");
    pub const WRITTEN_AT: Time = Time::from_micros(1_798_213_716_958_000);

    /// The figures are those of that release's own status, taken as the sample was.
    pub fn assert_is_the_busy_sample(snapshot: &Snapshot) {
        let written =
            |unit, count, per| WrittenLimit::new(Unit::new(unit), count, Duration::from_secs(per));
        let rules = Rules {
            limits: vec![
                written("requests", 1_000, 3_600),
                written("tokens", 50_000, 600),
            ],
            ..Rules::default()
        };
        let mut state = State::new(0);
        state.restore(snapshot, &rules);

        let views: Vec<_> = state.quotas(&rules, WRITTEN_AT).collect();
        let quotas: Vec<_> = views
            .iter()
            .map(|quota| {
                (
                    quota.unit.as_str(),
                    quota.limit.unwrap(),
                    quota.credit,
                    quota.reset_in.map(|wait| wait.as_secs()),
                    quota.held_for.as_secs(),
                )
            })
            .collect();
        assert_eq!(
            quotas,
            [
                ("requests", 5_000, 4_321, Some(1_739), 0),
                ("tokens", 90_000, 60_000, Some(0), 0),
                ("requests", 20, 17, None, 0),
                ("requests", 30, 0, Some(869), 870),
                ("requests", 1_000, 898, None, 0),
                ("tokens", 50_000, 48_500, None, 0),
            ]
        );
        assert_eq!((state.held_until() - WRITTEN_AT).as_secs(), 3_600);
        // That release showed 116 ms. Both keep a little under its estimate of a call each 114 ms.
        assert_eq!(state.gap(&rules, WRITTEN_AT).as_millis(), 120);
        assert_eq!(state.concurrency_cap(&rules, WRITTEN_AT), Some(1));

        let budget = &snapshot.facts.budget;
        let drawn_on = |name| {
            let route = budget.routes.iter().find(|known| known.id == Id::of(name));
            route.map(|route| {
                route
                    .draws
                    .iter()
                    .map(|draw| draw.quota)
                    .collect::<Vec<_>>()
            })
        };
        let ids: Vec<_> = budget.quotas.iter().map(|quota| quota.terms.id).collect();
        assert_eq!(drawn_on("core").unwrap(), ids[..2]);
        assert_eq!(drawn_on("search").unwrap(), ids[3..]);
    }

    #[test]
    fn the_busy_sample_opens_whole() {
        assert_is_the_busy_sample(&decode(BUSY).unwrap());
    }

    #[test]
    fn bytes_that_are_cut_short_or_run_on_are_refused() {
        assert!((0..BUSY.len()).all(|length| decode(&BUSY[..length]).is_none()));
        assert!(decode(&[BUSY, &[0]].concat()).is_none());
    }
}

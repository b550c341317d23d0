//! The state file's format 1. Fields may be added if a reader can do without them; any other change is a new
//! format. Times are microseconds of Unix time by the wall clock, with 0 for the past. Spans are microseconds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    base::{Id, Time},
    headers::Unit,
    model::{
        Rules,
        snapshot::{self, Counter, Kind, Snapshot},
    },
};

/// What one host, or one scope of it, carries to the next run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    saved: i64,
    held_until: i64,
    /// The time between calls: a discovered pace, or a crawler's gap.
    gap: Option<u64>,
    /// Which of the two it is. Release 0.1 did not say, so its gaps are untested starting points for either.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gap_origin: Option<GapOrigin>,
    budget: Budget,
    written: Vec<Spending>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum GapOrigin {
    Crawler,
    /// How often refusals have confirmed the pace, and when the last did.
    Refusals {
        confirmations: u8,
        confirmed: i64,
    },
}

/// Only counted quotas are kept. The others are known again from the first answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Budget {
    quotas: Vec<Quota>,
    routes: Vec<Route>,
    routes_differ: bool,
    /// Until when each route that a refusal holds is held.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    held_routes: Vec<(u32, i64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Quota {
    id: u32,
    unit: String,
    limit: Option<u64>,
    window: Option<u64>,
    credit: u64,
    reset: i64,
    held_until: i64,
    /// When the server last stated it. `max_hold` counts from then. Releases before 0.3 did not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stated: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Route {
    id: u32,
    /// The quotas whose one count it shares with other routes.
    quotas: Vec<u32>,
    /// Release 0.1 needs this field. It is no longer read.
    special: bool,
    /// Release 0.1 has none of this, and its routes are first path segments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    learned: Option<Learned>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Learned {
    confirmations: u8,
    /// The quotas of which the route has its own count, and those of which each owner has.
    of_route: Vec<u32>,
    of_owner: Vec<u32>,
    varies_by_owner: bool,
}

/// What was spent under one written limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Spending {
    /// The account. For a limit on all calls it is the hash of the unit.
    unit: u32,
    per: u64,
    /// When each amount stops counting.
    until: Vec<(i64, u64)>,
}

/// One moment by the layer's clock and by the wall clock.
#[derive(Clone, Copy)]
pub(super) struct Clocks {
    pub now: Time,
    pub wall: Time,
}

impl Clocks {
    fn to_wall(self, time: Time) -> i64 {
        if time > self.now {
            (self.wall + (time - self.now)).as_micros()
        } else {
            0
        }
    }
}

fn micros(span: Duration) -> u64 {
    u64::try_from(span.as_micros()).unwrap_or(u64::MAX)
}

fn count(stored: u64) -> i64 {
    i64::try_from(stored).unwrap_or(i64::MAX)
}

impl Entry {
    /// `None` if there is nothing to remember.
    pub fn of(snapshot: Snapshot, clocks: Clocks) -> Option<Entry> {
        let (facts, guesses) = (snapshot.facts, snapshot.guesses.unwrap_or_default());
        let pace = guesses.pace.map(|pace| {
            let confirmed = (clocks.wall - (clocks.now - pace.trial.since)).as_micros();
            (
                pace.gap,
                GapOrigin::Refusals {
                    confirmations: pace.trial.confirmations,
                    confirmed,
                },
            )
        });
        let (gap, gap_origin) = guesses
            .crawl_gap
            .map(|gap| (gap, GapOrigin::Crawler))
            .or(pace)
            .unzip();
        let written = facts.accounts.iter().map(|account| {
            let expiries = account.expiries(clocks.now).into_iter();
            Spending {
                unit: account.id.as_number(),
                per: micros(account.per),
                until: expiries
                    .map(|(time, amount)| (clocks.to_wall(time), amount.unsigned_abs()))
                    .collect(),
            }
        });
        let entry = Entry {
            saved: clocks.wall.as_micros(),
            held_until: clocks.to_wall(facts.hold.until),
            gap: gap.map(micros),
            gap_origin,
            budget: Budget::of(facts.budget, clocks),
            written: written
                .filter(|spending| !spending.until.is_empty())
                .collect(),
        };
        let is_empty = entry.held_until == 0 && entry.gap.is_none() && entry.written.is_empty();
        (!is_empty || !entry.budget.quotas.is_empty() || !entry.budget.held_routes.is_empty())
            .then_some(entry)
    }

    /// Until when it is surely of use. The file drops the entries for which this is earliest.
    pub fn worth(&self) -> Time {
        Time::from_micros(self.saved.max(self.held_until))
    }

    /// Keeps only what a reset keeps, which is the spending under written limits. Returns whether there is any.
    pub fn forget(&mut self) -> bool {
        self.held_until = 0;
        self.gap = None;
        self.gap_origin = None;
        self.budget = Budget::default();
        !self.written.is_empty()
    }

    /// A stored time on the layer's clock. It is never further ahead than it was when it was saved, so a wall
    /// clock that has been set back lengthens nothing.
    fn local(&self, stored: i64, clocks: Clocks) -> Time {
        let (stored, saved) = (Time::from_micros(stored), Time::from_micros(self.saved));
        let from = if saved < stored {
            saved.max(clocks.wall)
        } else {
            clocks.wall
        };
        if stored > from {
            clocks.now + (stored - from)
        } else {
            Time::PAST
        }
    }

    /// Fills in the snapshot of a host that has not been called yet. Returns until when the host is held.
    pub fn recall(&self, snapshot: &mut Snapshot, rules: &Rules, clocks: Clocks) -> Time {
        let local = |stored, longest| self.local(stored, clocks).min(clocks.now + longest);
        snapshot.facts.budget = self.budget.recall(rules, clocks, local);
        for spending in &self.written {
            let (id, per) = (
                Id::from_number(spending.unit),
                Duration::from_micros(spending.per),
            );
            if rules.limits.iter().any(|limit| limit.per == per) {
                let expiries = spending
                    .until
                    .iter()
                    .map(|(until, amount)| (self.local(*until, clocks), count(*amount)));
                snapshot
                    .facts
                    .accounts
                    .push(snapshot::Account::from_expiries(
                        id, per, expiries, clocks.now,
                    ));
            }
        }
        snapshot.guesses = self
            .gap
            .map(|gap| self.recall_gap(Duration::from_micros(gap), clocks));
        local(self.held_until, rules.max_hold)
    }

    fn recall_gap(&self, gap: Duration, clocks: Clocks) -> snapshot::Guesses {
        let trial = match self.gap_origin {
            Some(GapOrigin::Refusals {
                confirmations,
                confirmed,
            }) => {
                let age = clocks.wall - Time::from_micros(confirmed);
                Some(snapshot::Trial {
                    confirmations,
                    since: clocks.now - age,
                })
            }
            Some(GapOrigin::Crawler) | None => None,
        };
        let is_crawlers = matches!(self.gap_origin, Some(GapOrigin::Crawler));
        snapshot::Guesses {
            pace: (!is_crawlers).then(|| snapshot::Pace::starting_point(gap, trial, clocks.now)),
            crawl_gap: Some(gap),
            ..Default::default()
        }
    }
}

impl Budget {
    fn of(budget: snapshot::Budget, clocks: Clocks) -> Budget {
        let counted = budget
            .quotas
            .iter()
            .filter(|quota| quota.terms.kind == Kind::Counted);
        let quotas = counted.map(|quota| Quota {
            id: quota.terms.id.as_number(),
            unit: quota.terms.unit.as_str().to_owned(),
            limit: quota.terms.limit.map(i64::unsigned_abs),
            window: quota.terms.window.map(micros),
            credit: quota.ledger.credit.unsigned_abs(),
            reset: quota
                .ledger
                .reset
                .map_or(0, |reset| clocks.to_wall(reset.latest)),
            held_until: clocks.to_wall(quota.held_until),
            stated: Some((clocks.wall - (clocks.now - quota.ledger.stated_at)).as_micros()),
        });
        let answered = budget.routes.iter().filter(|route| !route.is_assumed);
        let held = budget
            .barriers
            .iter()
            .filter(|barrier| barrier.held_until > clocks.now);
        Budget {
            quotas: quotas.collect(),
            routes: answered.map(Route::of).collect(),
            routes_differ: budget.routes_differ,
            held_routes: held
                .map(|barrier| (barrier.id.as_number(), clocks.to_wall(barrier.held_until)))
                .collect(),
        }
    }

    /// `local` puts a stored time on the layer's clock, and cuts it to a span from now.
    fn recall(
        &self,
        rules: &Rules,
        clocks: Clocks,
        local: impl Fn(i64, Duration) -> Time,
    ) -> snapshot::Budget {
        // A quota whose reset has passed says nothing about today.
        let current = self
            .quotas
            .iter()
            .filter(|quota| local(quota.reset.max(quota.held_until), rules.max_hold) > clocks.now);
        let quotas: Vec<_> = current
            .map(|quota| quota.recall(rules, clocks, &local))
            .collect();
        let held = self
            .held_routes
            .iter()
            .map(|(id, until)| snapshot::Barrier {
                id: Id::from_number(*id),
                held_until: local(*until, rules.max_hold),
                scouts: Default::default(),
                answers_needed: 1,
            });
        let routes = self.routes.iter().filter(|_| !quotas.is_empty());
        snapshot::Budget {
            routes: routes.map(Route::recall).collect(),
            barriers: held.collect(),
            routes_differ: self.routes_differ,
            quotas,
        }
    }
}

impl Route {
    fn of(route: &snapshot::Route) -> Route {
        let ids = |counter| {
            let draws = route.draws.iter().filter(|draw| draw.counter == counter);
            draws.map(|draw| draw.quota.as_number()).collect()
        };
        Route {
            id: route.id.as_number(),
            quotas: ids(Counter::Shared),
            special: false,
            learned: Some(Learned {
                confirmations: route.confirmations.unwrap_or(u8::MAX),
                of_route: ids(Counter::OfRoute),
                of_owner: ids(Counter::OfOwner),
                varies_by_owner: route.varies_by_owner,
            }),
        }
    }

    fn recall(&self) -> snapshot::Route {
        let shared = self.quotas.iter().copied().map(Id::from_number);
        let mut route = snapshot::Route::of_format_1(Id::from_number(self.id), shared);
        if let Some(learned) = &self.learned {
            route.confirmations = Some(learned.confirmations);
            route.varies_by_owner = learned.varies_by_owner;
            for (ids, counter) in [
                (&learned.of_route, Counter::OfRoute),
                (&learned.of_owner, Counter::OfOwner),
            ] {
                route.draws.extend(ids.iter().map(|id| snapshot::Draw {
                    quota: Id::from_number(*id),
                    counter,
                }));
            }
        }
        route
    }
}

impl Quota {
    fn recall(
        &self,
        rules: &Rules,
        clocks: Clocks,
        local: impl Fn(i64, Duration) -> Time,
    ) -> snapshot::Quota {
        let age = self.stated.map_or(Duration::ZERO, |stated| {
            clocks.wall - Time::from_micros(stated)
        });
        let (limit, credit) = (self.limit.map(count), count(self.credit));
        snapshot::Quota {
            terms: snapshot::Terms {
                id: Id::from_number(self.id),
                unit: Unit::new(&self.unit),
                kind: Kind::Counted,
                limit,
                size: limit.unwrap_or(credit.saturating_add(1)),
                window: self.window.map(Duration::from_micros),
            },
            longest_reset: Duration::ZERO,
            held_until: local(self.held_until, rules.max_hold),
            born_seq: 0,
            born_cost: 1,
            last_charged: None,
            ledger: snapshot::Ledger {
                credit,
                remaining: credit,
                stated_at: clocks.now - age,
                reset: Some(snapshot::Reset::exactly(local(
                    self.reset,
                    rules.furthest_reset(),
                ))),
                ..Default::default()
            },
            log: Default::default(),
            costs: Vec::new(),
        }
    }
}

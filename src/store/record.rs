//! What has been learned of one scope, as both stores keep it.
//!
//! Fields may be added if a reader can do without them; any other change is a new format. Times are microseconds of Unix time
//! by the store's clock, with 0 for the past. Spans are microseconds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    base::{Id, Time, Trial},
    headers::Unit,
    model::{
        CountedBy, Draw, Kind, Rules, Terms,
        snapshot::{self, Snapshot},
    },
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub saved: i64,
    pub held_until: i64,
    /// The time between calls: a discovered pace, or a crawler's gap.
    gap: Option<u64>,
    /// Which of the two it is. Release 0.1 did not say, so its gaps are untested starting points for either.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gap_origin: Option<GapOrigin>,
    /// The `Crawl-delay` of robots.txt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    asked_gap: Option<u64>,
    budget: Budget,
    /// None of its ids comes from a release before 0.3, which hashed users' keys to 32 bits.
    #[serde(default)]
    has_wide_ids: bool,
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Budget {
    quotas: Vec<Quota>,
    routes: Vec<Route>,
    routes_differ: bool,
    /// Until when each route that a refusal holds is held.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    held_routes: Vec<(u64, i64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Quota {
    id: u64,
    unit: String,
    /// The name may have been cut short, so its hash comes beside it.
    #[serde(default)]
    unit_id: Option<u64>,
    #[serde(default)]
    kept_by: KeptBy,
    limit: Option<u64>,
    window: Option<u64>,
    credit: u64,
    reset: i64,
    held_until: i64,
    /// When the server last stated it. `max_hold` counts from then. Releases before 0.3 did not say.
    #[serde(default)]
    stated: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum KeptBy {
    #[default]
    Count,
    Spreading,
    Log,
    Concurrency,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Route {
    id: u64,
    /// The quotas whose one count it shares with other routes.
    quotas: Vec<u64>,
    /// Release 0.1 has none of this, and its routes are first path segments.
    #[serde(default)]
    learned: Option<Learned>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Learned {
    confirmations: u8,
    /// The quotas of which the route has its own count, and those of which each owner has.
    of_route: Vec<u64>,
    of_owner: Vec<u64>,
    varies_by_owner: bool,
}

/// One moment by the layer's clock and by the store's.
#[derive(Clone, Copy)]
pub(super) struct Clocks {
    pub now: Time,
    pub store: Time,
}

impl Clocks {
    /// A time that is not past, as it is stored.
    pub fn stored(self, time: Time) -> i64 {
        if time > self.now {
            self.on_store(time)
        } else {
            0
        }
    }

    fn on_store(self, time: Time) -> i64 {
        time.shifted(self.store.as_micros() - self.now.as_micros())
            .as_micros()
    }

    /// A time that was stored at `saved`, on the layer's clock. It is never further ahead than it was then, so a clock that
    /// has been set back lengthens nothing.
    pub fn local(self, stored: i64, saved: i64) -> Time {
        let (stored, saved) = (Time::from_micros(stored), Time::from_micros(saved));
        let from = if saved < stored {
            saved.max(self.store)
        } else {
            self.store
        };
        if stored > from {
            self.now + (stored - from)
        } else {
            Time::PAST
        }
    }

    /// The same for a time that lay behind when it was stored.
    fn local_past(self, stored: i64) -> Time {
        self.now - (self.store - Time::from_micros(stored))
    }
}

pub(super) fn micros(span: Duration) -> u64 {
    u64::try_from(span.as_micros()).unwrap_or(u64::MAX)
}

pub(super) fn count(stored: u64) -> i64 {
    i64::try_from(stored).unwrap_or(i64::MAX)
}

impl Record {
    pub fn of(snapshot: &Snapshot, clocks: Clocks) -> Record {
        let pace = snapshot.pace.map(|(gap, trial)| {
            let origin = trial.map(|trial| GapOrigin::Refusals {
                confirmations: trial.confirmations(),
                confirmed: clocks.on_store(trial.since()),
            });
            (gap, origin)
        });
        let gap = (snapshot
            .crawl_gap
            .map(|gap| (gap, Some(GapOrigin::Crawler))))
        .or(pace);
        let held = snapshot
            .held_routes
            .iter()
            .filter(|(_, until)| *until > clocks.now);
        Record {
            saved: clocks.store.as_micros(),
            held_until: clocks.stored(snapshot.held_until),
            gap: gap.map(|(gap, _)| micros(gap)),
            gap_origin: gap.and_then(|(_, origin)| origin),
            asked_gap: Some(micros(snapshot.asked_gap)).filter(|gap| *gap > 0),
            budget: Budget {
                quotas: snapshot
                    .quotas
                    .iter()
                    .map(|quota| Quota::of(quota, clocks))
                    .collect(),
                routes: snapshot.routes.iter().map(Route::of).collect(),
                routes_differ: snapshot.routes_differ,
                held_routes: held
                    .map(|(id, until)| (id.as_number(), clocks.stored(*until)))
                    .collect(),
            },
            has_wide_ids: !snapshot.is_narrow,
        }
    }

    #[cfg(feature = "file")]
    pub fn is_empty(&self) -> bool {
        let Budget {
            quotas,
            held_routes,
            ..
        } = &self.budget;
        self.held_until == 0 && self.gap.is_none() && quotas.is_empty() && held_routes.is_empty()
    }

    /// Holds and resets are cut to what the `rules` allow.
    pub fn snapshot(&self, rules: &Rules, clocks: Clocks) -> Snapshot {
        let local = |stored, longest| clocks.local(stored, self.saved).min(clocks.now + longest);
        let quota = |quota: &Quota| snapshot::Quota {
            terms: quota.terms(),
            credit: count(quota.credit),
            remaining: count(quota.credit),
            stated_at: quota
                .stated
                .map_or(clocks.now, |stated| clocks.local_past(stated)),
            reset: Some(local(quota.reset, rules.furthest_reset())),
            held_until: local(quota.held_until, rules.max_hold),
        };
        let gap = self.gap.map(Duration::from_micros);
        let trial = match self.gap_origin {
            Some(GapOrigin::Refusals {
                confirmations,
                confirmed,
            }) => Some(Trial::resumed(confirmations, clocks.local_past(confirmed))),
            Some(GapOrigin::Crawler) | None => None,
        };
        let held = self.budget.held_routes.iter();
        Snapshot {
            held_until: local(self.held_until, rules.max_hold),
            asked_gap: Duration::from_micros(self.asked_gap.unwrap_or(0)),
            pace: (gap.filter(|_| !matches!(self.gap_origin, Some(GapOrigin::Crawler))))
                .map(|gap| (gap, trial)),
            rise: None,
            crawl_gap: gap,
            quotas: self.budget.quotas.iter().map(quota).collect(),
            routes: self.budget.routes.iter().map(Route::snapshot).collect(),
            routes_differ: self.budget.routes_differ,
            held_routes: held
                .map(|(id, until)| (Id::from_number(*id), local(*until, rules.max_hold)))
                .collect(),
            is_narrow: !self.has_wide_ids,
        }
    }
}

impl Quota {
    fn of(quota: &snapshot::Quota, clocks: Clocks) -> Quota {
        let Terms {
            id,
            unit,
            kind,
            limit,
            window,
            ..
        } = quota.terms;
        Quota {
            id: id.as_number(),
            unit: unit.as_str().to_owned(),
            unit_id: Some(unit.id().as_number()),
            kept_by: match kind {
                Kind::Counted => KeptBy::Count,
                Kind::Spread => KeptBy::Spreading,
                Kind::Logged => KeptBy::Log,
                Kind::Concurrent => KeptBy::Concurrency,
            },
            limit: limit.map(i64::unsigned_abs),
            window: window.map(micros),
            credit: quota.credit.unsigned_abs(),
            reset: quota.reset.map_or(0, |reset| clocks.stored(reset)),
            held_until: clocks.stored(quota.held_until),
            stated: Some(clocks.on_store(quota.stated_at)),
        }
    }

    fn terms(&self) -> Terms {
        let limit = self.limit.map(count);
        Terms {
            id: Id::from_number(self.id),
            unit: self.unit_id.map_or(Unit::new(&self.unit), |id| {
                Unit::stored(Id::from_number(id), &self.unit)
            }),
            kind: match self.kept_by {
                KeptBy::Count => Kind::Counted,
                KeptBy::Spreading => Kind::Spread,
                KeptBy::Log => Kind::Logged,
                KeptBy::Concurrency => Kind::Concurrent,
            },
            limit,
            size: limit.unwrap_or(count(self.credit).saturating_add(1)),
            window: self.window.map(Duration::from_micros),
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
            quotas: ids(CountedBy::All),
            learned: Some(Learned {
                confirmations: route.confirmations.unwrap_or(u8::MAX),
                of_route: ids(CountedBy::Route),
                of_owner: ids(CountedBy::Owner),
                varies_by_owner: route.varies_by_owner,
            }),
        }
    }

    fn snapshot(&self) -> snapshot::Route {
        let learned = self.learned.clone().unwrap_or_default();
        let lists = [
            (&self.quotas, CountedBy::All),
            (&learned.of_route, CountedBy::Route),
            (&learned.of_owner, CountedBy::Owner),
        ];
        let draws = lists.into_iter().flat_map(|(ids, counter)| {
            ids.iter().map(move |id| Draw {
                quota: Id::from_number(*id),
                counter,
            })
        });
        snapshot::Route {
            id: Id::from_number(self.id),
            draws: draws.collect(),
            confirmations: self.learned.as_ref().map(|learned| learned.confirmations),
            varies_by_owner: learned.varies_by_owner,
        }
    }
}

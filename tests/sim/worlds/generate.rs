//! Composes a provider and its jobs at random from a seed. Times are seconds.

use fastrand::Rng;
use http::Method;

use crate::sim::{Algorithm, Dialect, Rounding};

#[derive(Clone, Debug)]
pub struct World {
    pub seed: u64,
    /// What every path begins with.
    pub prefix: &'static str,
    pub sharing: Sharing,
    /// Answers give the name of the quota that they state.
    pub names_quotas: bool,
    pub quotas: Vec<Quota>,
    pub routes: Vec<Route>,
    pub outages: Vec<Outage>,
    /// The share of calls that get a 429 for no reason.
    pub stray_share: f64,
    /// The `Retry-After` of such a 429, if it has one.
    pub stray_wait: Option<u32>,
    /// The most calls that are worked on at once. No header states it.
    pub silent_cap: Option<usize>,
    pub jobs: Vec<Job>,
}

/// Which calls draw on which quota.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    NoQuota,
    OneQuota,
    /// Each route has its own quota, or none.
    ByRoute,
    /// Reads have one quota and writes another.
    ByMethod,
    /// Each id in a path has its own count, with the same terms.
    ById,
}

#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub algorithm: Algorithm,
    pub dialect: Dialect,
    pub limit: u64,
    pub window: f64,
}

#[derive(Clone, Debug)]
pub struct Route {
    pub name: &'static str,
    pub method: Method,
    /// Its position in the world's quotas.
    pub quota: Option<usize>,
    /// The usual time to an answer. Each takes from half to one and a half times this.
    pub answer: f64,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Plain,
    /// This share of its answers come from a cache, and do not count.
    Cached(f64),
    /// Conditional calls. This share of them get a 304, which does not count.
    Free(f64),
    /// Each call counts as this many.
    Dear(u64),
    LongPoll,
}

#[derive(Clone, Copy, Debug)]
pub struct Outage {
    pub start: f64,
    pub length: f64,
    /// What its 503s ask for. `None` is the time that is really left.
    pub retry_after: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub route: usize,
    pub start: f64,
    pub calls: u64,
    pub callers: u64,
    /// Each caller's rest between its calls.
    pub rest: f64,
    /// How many different ids its paths have.
    pub ids: u64,
}

fn one_of<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn chance(rng: &mut Rng, share: f64) -> bool {
    rng.f64() < share
}

impl World {
    pub fn new(seed: u64) -> World {
        use Sharing::*;

        let rng = &mut Rng::with_seed(seed);
        let sharing = one_of(
            rng,
            &[
                NoQuota, NoQuota, OneQuota, OneQuota, OneQuota, ByRoute, ByRoute, ByMethod, ById,
            ],
        );
        let names = &["items", "search", "users", "events", "files"][..rng.usize(2..=5)];
        let quota_count = match sharing {
            NoQuota => 0,
            OneQuota | ById => 1,
            ByMethod => 2,
            ByRoute => names.len(),
        };
        let mut quotas: Vec<_> = (0..quota_count).map(|_| Quota::new(rng)).collect();
        // A longer silent window asks for holds over the default `max_pause`, where calls are meant to fail.
        if sharing == OneQuota && chance(rng, 0.2) && quotas[0].window <= 60.0 {
            quotas[0].dialect = Dialect::RetryAfterOnly;
        }
        let routes: Vec<_> = (0..)
            .zip(names)
            .map(|(at, name)| Route::new(name, at, sharing, &quotas, rng))
            .collect();
        let jobs = (0..rng.usize(1..=4))
            .map(|_| Job::new(&routes, &quotas, rng))
            .collect();
        let outage_count = one_of(rng, &[0, 0, 0, 1, 2, 3]);
        World {
            seed,
            prefix: one_of(rng, &["", "", "/v1", "/api/v3", "/xrpc"]),
            sharing,
            names_quotas: rng.bool(),
            outages: (0..outage_count).map(|at| Outage::new(at, rng)).collect(),
            stray_share: one_of(rng, &[0.0, 0.0, 0.0, 0.001, 0.005]),
            stray_wait: one_of(rng, &[None, Some(1), Some(1), Some(5)]),
            silent_cap: chance(rng, 0.2).then(|| rng.usize(4..=16)),
            quotas,
            routes,
            jobs,
        }
    }

    /// Whether all routes share one quota or have none.
    pub fn is_simple(&self) -> bool {
        matches!(self.sharing, Sharing::NoQuota | Sharing::OneQuota)
    }
}

impl Quota {
    fn new(rng: &mut Rng) -> Quota {
        use {Algorithm::*, Dialect::*, Rounding::*};

        let terms = [
            (5, 5),
            (20, 2),
            (30, 60),
            (100, 10),
            (100, 60),
            (600, 60),
            (900, 900),
            (5_000, 3_600),
        ];
        let (limit, window) = one_of(rng, &terms);
        Quota {
            algorithm: one_of(
                rng,
                &[FixedOnClock, FixedFromFirstHit, SlidingLog, TokenBucket],
            ),
            dialect: one_of(
                rng,
                &[
                    Delta(Up),
                    Delta(Down),
                    Delta(Milliseconds),
                    Epoch(Up),
                    Epoch(Down),
                ],
            ),
            limit,
            window: f64::from(window),
        }
    }
}

impl Route {
    fn new(
        name: &'static str,
        position: usize,
        sharing: Sharing,
        quotas: &[Quota],
        rng: &mut Rng,
    ) -> Route {
        let is_write = chance(rng, 0.25);
        let quota = match sharing {
            Sharing::NoQuota => None,
            Sharing::OneQuota | Sharing::ById => Some(0),
            Sharing::ByMethod => Some(usize::from(is_write)),
            Sharing::ByRoute => chance(rng, 0.75).then_some(position),
        };
        let dear = quota.map_or(1, |at| (quotas[at].limit / rng.u64(10..=100)).max(2));
        let kind = match rng.u8(..10) {
            0 => Kind::Dear(dear),
            1 if !is_write => Kind::Cached(one_of(rng, &[0.3, 0.9, 1.0])),
            2 if !is_write => Kind::Free(one_of(rng, &[0.5, 0.95])),
            3 if !is_write => Kind::LongPoll,
            _ => Kind::Plain,
        };
        let answers: &[f64] = if kind == Kind::LongPoll {
            &[20.0, 50.0]
        } else {
            &[0.01, 0.05, 0.05, 0.2, 0.5, 2.0]
        };
        Route {
            name,
            method: if is_write { Method::POST } else { Method::GET },
            quota,
            answer: one_of(rng, answers),
            kind,
        }
    }
}

impl Outage {
    /// Outages with a fixed `Retry-After` are short enough for eight attempts that honour it.
    fn new(position: u32, rng: &mut Rng) -> Outage {
        let retry_after = one_of(rng, &[None, None, Some(5), Some(10), Some(30)]);
        let longest = retry_after.map_or(240, |wait| wait * 6);
        Outage {
            start: f64::from(position) * 300.0 + rng.f64() * 50.0,
            length: f64::from(rng.u32(5..=longest)),
            retry_after,
        }
    }
}

impl Job {
    fn new(routes: &[Route], quotas: &[Quota], rng: &mut Rng) -> Job {
        let position = rng.usize(..routes.len());
        let route = &routes[position];
        let (callers, rest, most_calls) = match rng.u8(..4) {
            _ if route.kind == Kind::LongPoll => (rng.u64(1..=2), 0.0, 20),
            0 => (1, one_of(rng, &[0.5, 1.0, 5.0]), 300),
            _ => (one_of(rng, &[1, 4, 16, 64]), 0.0, 2_000),
        };
        // A job takes about five windows' worth of its quota at most.
        let cost = if let Kind::Dear(cost) = route.kind {
            cost
        } else {
            1
        };
        let most_calls = route
            .quota
            .map_or(most_calls, |at| most_calls.min(quotas[at].limit * 5 / cost));
        Job {
            route: position,
            start: one_of(rng, &[0.0, 0.0, 10.0, 60.0, 300.0, 900.0, 86_400.0]) + rng.f64() * 5.0,
            calls: rng.u64(most_calls.div_ceil(10)..=most_calls),
            callers,
            rest,
            ids: one_of(rng, &[1, 5, 50]),
        }
    }
}

//! Jobs against simulated servers on virtual time, for the pacing tests and the pacing benchmark.

pub mod grids;
mod limiter;
mod server;

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use http::{Request, Response, StatusCode};
use tokio::time::{Instant, sleep};
use tower::{Layer, service_fn};
use tower_pace::{Cost, RateLimitLayer};

pub use self::{
    limiter::Algorithm,
    server::{Dialect, Rounding},
};
use self::{
    limiter::Limiter,
    server::{Item, Server},
};

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub algorithm: Algorithm,
    pub dialect: Dialect,
    pub limit: u64,
    pub window: Duration,
    pub callers: u64,
    pub calls: u64,
    /// Answer times are spread between these, evenly on a log scale.
    pub answers: (Duration, Duration),
    /// The server counts a call at some moment of its work, not on arrival.
    pub counts_midway: bool,
    /// The share of the limit that someone else spends.
    pub stranger: f64,
    /// How far the stated count trails the true one.
    pub lag: Duration,
    pub random_refusals: f64,
    /// Calls cost from half to one and a half times this, and state it unless it is 1.
    pub cost: u64,
    /// The job stops for this long halfway, which does not count toward its time.
    pub pause: Duration,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    Paced,
    /// Sleeps for `Retry-After`, or else backs off, and tries 8 times.
    RetryAfterOnly,
    /// A plain client, against the same server made to queue instead of refusing.
    Shortest,
}

#[derive(Clone, Debug)]
pub struct Run {
    pub lost: u64,
    pub time: Duration,
    /// Seconds into the job, and whether it was accepted, for each request.
    pub seen: Vec<(f64, bool)>,
}

impl Scenario {
    pub fn run(self, client: Client) -> Run {
        fastrand::seed(self.seed);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        runtime.block_on(async {
            let (server, layer, start) = (
                Server::new(self, client == Client::Shortest),
                RateLimitLayer::new(),
                Instant::now(),
            );
            let halfway = if self.pause.is_zero() {
                self.calls
            } else {
                self.calls / 2
            };
            let mut lost = self.work(client, &server, &layer, 0..halfway).await;
            sleep(self.pause).await;
            lost += self
                .work(client, &server, &layer, halfway..self.calls)
                .await;
            Run {
                lost,
                time: start.elapsed() - self.pause,
                seen: server.seen(),
            }
        })
    }

    /// Returns the number of calls lost.
    async fn work(
        self,
        client: Client,
        server: &Arc<Server>,
        layer: &RateLimitLayer,
        calls: std::ops::Range<u64>,
    ) -> u64 {
        let (next, mut callers) = (
            Arc::new(AtomicU64::new(calls.start)),
            tokio::task::JoinSet::new(),
        );
        for _ in 0..self.callers {
            let (next, server, layer) = (next.clone(), server.clone(), layer.clone());
            callers.spawn(async move {
                let mut lost = 0;
                while let Some(index) =
                    Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < calls.end)
                {
                    let cost = fastrand::Rng::with_seed(index)
                        .u64(self.cost.div_ceil(2)..=self.cost * 3 / 2);
                    lost += u64::from(!call(client, &server, &layer, Item(index, cost)).await);
                }
                lost
            });
        }
        callers.join_all().await.into_iter().sum()
    }
}

/// Returns whether the call succeeded.
async fn call(client: Client, server: &Arc<Server>, layer: &RateLimitLayer, item: Item) -> bool {
    if client == Client::Paced {
        let mut request = Request::get("http://api.test/items").body(()).unwrap();
        if item.1 > 1 {
            request.extensions_mut().insert(Cost::new("tokens", item.1));
        }
        let response = layer
            .layer(service_fn(|_| server.clone().answer(item)))
            .send(request)
            .await;
        return response.is_ok_and(|response| response.status() == StatusCode::OK);
    }
    for attempt in 0..8 {
        let Ok::<Response<()>, _>(response) = server.clone().answer(item).await;
        let signals =
            tower_pace::headers::parse(response.status(), response.headers(), SystemTime::now());
        if !signals.is_refusal() {
            return true;
        }
        sleep(
            signals
                .retry_after()
                .unwrap_or(Duration::from_secs(1 << attempt.min(6))),
        )
        .await;
    }
    false
}

/// How a client did over a grid.
#[derive(Debug, Default)]
pub struct Summary {
    pub calls: u64,
    pub refused: u64,
    pub lost: u64,
    /// Each job's time over the shortest possible and its refusals, quickest first.
    pub jobs: Vec<(f64, u64, Scenario)>,
}

impl Summary {
    /// One summary for each client.
    pub fn of<const N: usize>(grid: &[Scenario], clients: [Client; N]) -> [Summary; N] {
        let (next, summaries) = (
            AtomicU64::new(0),
            Mutex::new(clients.map(|_| Summary::default())),
        );
        let work = || {
            while let Some(scenario) = grid.get(next.fetch_add(1, Ordering::Relaxed) as usize) {
                let (shortest, runs) = (
                    scenario.run(Client::Shortest),
                    clients.map(|client| scenario.run(client)),
                );
                // Each random refusal rightly holds the host for a second.
                let shortest = shortest.time
                    + Duration::from_secs_f64(scenario.random_refusals * scenario.calls as f64);
                for (summary, run) in summaries.lock().unwrap().iter_mut().zip(runs) {
                    let refused = run.seen.iter().filter(|(_, accepted)| !accepted).count() as u64;
                    summary.calls += scenario.calls;
                    summary.refused += refused;
                    summary.lost += run.lost;
                    summary
                        .jobs
                        .push((run.time.div_duration_f64(shortest), refused, *scenario));
                }
            }
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
        let mut summaries = summaries.into_inner().unwrap();
        summaries
            .iter_mut()
            .for_each(|summary| summary.jobs.sort_by(|a, b| a.0.total_cmp(&b.0)));
        summaries
    }

    pub fn refused_percent(&self) -> f64 {
        100.0 * self.refused as f64 / self.calls as f64
    }

    pub fn median(&self) -> f64 {
        self.jobs[self.jobs.len() / 2].0
    }

    pub fn worst(&self) -> f64 {
        self.jobs[self.jobs.len() - 1].0
    }
}

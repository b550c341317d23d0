//! Jobs against simulated servers on virtual time, for the pacing tests and the pacing benchmark.

mod dialect;
pub mod grids;
mod limiter;
#[cfg(feature = "providers")]
pub mod providers;
mod server;
pub mod worlds;

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime},
};

use http::{Request, Response, StatusCode};
use tokio::time::{Instant, sleep};
use tower::{Layer, service_fn};
use tower_pace::{Cost, RateLimitLayer};

pub use self::{
    dialect::{Dialect, Rounding},
    limiter::Algorithm,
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
    /// The share of the limit that was spent just before the job began.
    pub spent_before: f64,
    pub random_refusals: f64,
    /// After a refusal, the server refuses every call for this long.
    pub block: Duration,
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
        self.run_on(client, || vec![RateLimitLayer::new()])
    }

    /// The callers are spread over these layers, which are made on the paused clock.
    pub fn run_on(self, client: Client, layers: impl FnOnce() -> Vec<RateLimitLayer>) -> Run {
        on_virtual_time(self.seed, async {
            let (server, layers, start) = (
                Server::new(self, client == Client::Shortest),
                layers(),
                Instant::now(),
            );
            let halfway = if self.pause.is_zero() {
                self.calls
            } else {
                self.calls / 2
            };
            let mut lost = self.work(client, &server, &layers, 0..halfway).await;
            sleep(self.pause).await;
            lost += self
                .work(client, &server, &layers, halfway..self.calls)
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
        layers: &[RateLimitLayer],
        calls: std::ops::Range<u64>,
    ) -> u64 {
        let (next, mut callers) = (
            Arc::new(AtomicU64::new(calls.start)),
            tokio::task::JoinSet::new(),
        );
        for layer in layers.iter().cycle().take(self.callers as usize) {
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
    honouring_retry_after(8, || server.clone().answer(item)).await
}

/// Sleeps for `Retry-After`, or else backs off, between attempts. Returns whether one got through.
async fn honouring_retry_after<F>(attempts: u32, send: impl Fn() -> F) -> bool
where
    F: Future<Output = Result<Response<()>, Infallible>>,
{
    for attempt in 0..attempts {
        let Ok(response) = send().await;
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

/// Runs a simulation on a paused clock. The seed fixes the layer's jitter.
fn on_virtual_time<T>(seed: u64, simulation: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    runtime.unwrap().block_on(simulation)
}

/// Applies `run` to each item, on every core. The results come in no particular order.
fn on_all_cores<T: Sync, R: Send>(items: &[T], run: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let work = || {
        while let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed)) {
            let result = run(item);
            results.lock().unwrap().push(result);
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    results.into_inner().unwrap()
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
        let results = on_all_cores(grid, |scenario| {
            // Each random refusal rightly holds the host for a second.
            let holds = Duration::from_secs_f64(scenario.random_refusals * scenario.calls as f64);
            let shortest = scenario.run(Client::Shortest).time + holds;
            clients.map(|client| {
                let run = scenario.run(client);
                let refused = run.seen.iter().filter(|(_, accepted)| !accepted).count() as u64;
                (
                    run.time.div_duration_f64(shortest),
                    refused,
                    run.lost,
                    *scenario,
                )
            })
        });
        let mut summaries = clients.map(|_| Summary::default());
        for runs in results {
            for (summary, (time, refused, lost, scenario)) in summaries.iter_mut().zip(runs) {
                summary.calls += scenario.calls;
                summary.refused += refused;
                summary.lost += lost;
                summary.jobs.push((time, refused, scenario));
            }
        }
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

//! Workers that call one host for a time, and what that host saw.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use http::{Request, Response};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, sleep_until},
};
use tower::{Layer, service_fn};
use tower_pace::{Cost, Policy, RateLimitLayer, RedisStore};

use crate::{
    millis,
    network::{Redis, Wire},
    quota::{Count, Quota},
};

/// What a fleet and its host are like.
#[derive(Clone, Debug)]
pub struct Setup {
    pub workers: usize,
    pub callers: usize,
    /// Each caller rests for up to this long between its calls.
    pub rest: Duration,
    /// Until this time from the start, each worker has only one caller, and it rests for as long as given here.
    pub calm: (Duration, Duration),
    pub policy: Policy,
    pub round_trip: Duration,
    /// An answer takes from one to two halves of this.
    pub answer: Duration,
    pub quota: Quota,
    /// What each call takes from the quota, and what had been spent of its first window before.
    pub cost: u64,
    pub spent_before: u64,
    /// Each route has a quota of its own, twice as large as that of the one before. A caller keeps to one route.
    pub routes: usize,
    /// The tokens that the first worker's calls state. Other calls state 1.
    pub first_workers_tokens: u64,
}

impl Default for Setup {
    fn default() -> Setup {
        Setup {
            workers: 10,
            callers: 1,
            rest: Duration::ZERO,
            calm: Default::default(),
            policy: Policy::new(),
            round_trip: millis(4),
            answer: millis(100),
            quota: Quota::None,
            cost: 1,
            spent_before: 0,
            routes: 1,
            first_workers_tokens: 1,
        }
    }
}

#[derive(Debug, Default)]
pub struct Seen {
    /// When each call arrived, from the start, and from which worker.
    pub calls: Vec<(Duration, usize)>,
    pub refused: usize,
    /// Calls that ended in an error or a refusal.
    pub lost: usize,
    pub most_in_flight: usize,
    in_flight: usize,
    counts: [Count; 3],
}

impl Seen {
    pub fn most_in_any(&self, span: Duration) -> usize {
        let from = |first: usize| {
            let end = self.calls[first].0 + span;
            self.calls[first..].partition_point(|(at, _)| *at < end)
        };
        (0..self.calls.len()).map(from).max().unwrap_or(0)
    }

    pub fn between(&self, from: Duration, to: Duration) -> usize {
        self.calls
            .iter()
            .filter(|(at, _)| (from..to).contains(at))
            .count()
    }

    /// The calls of the worker that made fewest, over the mean.
    pub fn least_share(&self, workers: usize) -> f64 {
        let of = |worker| self.calls.iter().filter(|(_, by)| *by == worker).count();
        ((0..workers).map(of).min().unwrap_or(0) * workers) as f64 / self.calls.len() as f64
    }

    fn on_call(
        &mut self,
        worker: usize,
        route: usize,
        quota: Quota,
        cost: u64,
        now: Duration,
    ) -> Response<()> {
        self.calls.push((now, worker));
        self.in_flight += 1;
        self.most_in_flight = self.most_in_flight.max(self.in_flight);
        let response = self.counts[route].answer(quota, 1 << route, cost, now);
        self.refused += usize::from(!response.status().is_success());
        response
    }
}

pub struct Worker {
    pub wire: Wire,
    callers: Vec<JoinHandle<()>>,
}

pub struct Fleet {
    pub setup: Setup,
    redis: Arc<Mutex<Redis>>,
    pub workers: Vec<Worker>,
    seen: Arc<Mutex<Seen>>,
    start: Instant,
}

impl Fleet {
    /// Runs the fleet for as long as `story` takes.
    pub fn run(seed: u64, setup: Setup, story: impl AsyncFnOnce(&mut Fleet)) -> Seen {
        fastrand::seed(seed);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
            .block_on(async {
                let mut fleet = Fleet {
                    setup,
                    redis: Arc::new(Mutex::new(Redis::start())),
                    workers: Vec::new(),
                    seen: Arc::default(),
                    start: Instant::now(),
                };
                fleet.seen.lock().unwrap().counts[0] = Count::with_spent(fleet.setup.spent_before);
                (0..fleet.setup.workers).for_each(|_| fleet.add_worker());
                story(&mut fleet).await;
                std::mem::take(&mut *fleet.seen.lock().unwrap())
            })
    }

    pub fn redis(&self) -> MutexGuard<'_, Redis> {
        self.redis.lock().unwrap()
    }

    /// How many calls the host has had.
    pub fn calls(&self) -> usize {
        self.seen.lock().unwrap().calls.len()
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn add_worker(&mut self) {
        let wire = Wire::new(self.redis.clone(), self.setup.round_trip);
        let layer = RateLimitLayer::builder()
            .policy(self.setup.policy.clone())
            .store(RedisStore::from_connection(wire.clone()))
            .build();
        let callers =
            (0..self.setup.callers).map(|caller| tokio::spawn(self.caller(layer.clone(), caller)));
        let callers = callers.collect();
        self.workers.push(Worker { wire, callers });
    }

    /// It says no goodbye.
    pub fn kill_worker(&mut self, worker: usize) {
        self.workers[worker]
            .wire
            .cut_for(Duration::from_secs(86_400));
        self.workers[worker]
            .callers
            .iter()
            .for_each(JoinHandle::abort);
    }

    fn caller(&self, layer: RateLimitLayer, caller: usize) -> impl Future<Output = ()> + use<> {
        let Setup {
            answer,
            quota,
            cost,
            rest,
            calm,
            ..
        } = self.setup;
        let route = caller % self.setup.routes;
        let tokens = if self.workers.is_empty() {
            self.setup.first_workers_tokens
        } else {
            1
        };
        let request = move || {
            let request = Request::get(format!("http://a.test/{}", ["a", "b", "c"][route]));
            request
                .extension(Cost::new("tokens", tokens))
                .body(())
                .unwrap()
        };
        let (worker, start, seen) = (self.workers.len(), self.start, self.seen.clone());
        let host = service_fn(move |_: Request<()>| {
            let seen = seen.clone();
            // The host goes on with a call whose worker has died.
            tokio::spawn(async move {
                let (there, back) = (answer.mul_f64(fastrand::f64() / 2.0), answer / 2);
                sleep(there).await;
                let response =
                    seen.lock()
                        .unwrap()
                        .on_call(worker, route, quota, cost, start.elapsed());
                sleep(back).await;
                let mut seen = seen.lock().unwrap();
                seen.in_flight = seen.in_flight.saturating_sub(1);
                response
            })
        });
        let (client, seen) = (layer.layer(host), self.seen.clone());
        // Workers do not all become busy at the same moment.
        let busy_from = start + calm.0.mul_f64(1.0 + (worker % 4) as f64 / 50.0);
        async move {
            if caller > 0 {
                sleep_until(busy_from).await;
            }
            loop {
                let response = client.send(request()).await;
                if !response.is_ok_and(|response| response.status().is_success()) {
                    seen.lock().unwrap().lost += 1;
                    sleep(answer).await;
                }
                let rest = if Instant::now() < busy_from {
                    calm.1
                } else {
                    rest
                };
                if !rest.is_zero() {
                    sleep(rest.mul_f64(fastrand::f64())).await;
                }
            }
        }
    }
}

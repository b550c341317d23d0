//! A generated provider's server, on Tokio's paused clock. Times are seconds.

use std::{
    collections::HashMap,
    convert::Infallible,
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use fastrand::Rng;
use http::{Response, StatusCode};
use tokio::time::{Instant, sleep};

use super::generate::{Kind, Route, Sharing, World};
use crate::sim::{
    Limiter, Rounding,
    dialect::{Count, Headers, response, server_clock, stamp_date},
};

/// The time that a call or an answer spends on the network.
const ONE_WAY: Duration = Duration::from_millis(3);

/// One call of a job.
#[derive(Clone, Copy)]
pub struct Call {
    pub route: usize,
    pub id: u64,
    /// Fixes the call's answer time and whether it is free, so that both clients meet the same work.
    pub seed: u64,
}

pub struct Provider {
    pub world: World,
    start: Instant,
    /// The server's clock at `start`.
    clock: f64,
    books: Mutex<Books>,
}

struct Books {
    /// By quota and id.
    limiters: HashMap<(usize, u64), Limiter>,
    at_work: usize,
    rng: Rng,
    record: Record,
}

/// What the server saw. Times count from the start of the run.
#[derive(Clone, Debug, Default)]
pub struct Record {
    /// 429s for an empty quota.
    pub over_quota: u64,
    /// 429s for the silent cap.
    pub over_cap: u64,
    /// The wait that each 429 asked for, in order. One that names no wait asks for a second.
    pub holds: Vec<Range<f64>>,
    /// The time, route and status of each request.
    pub requests: Vec<(f64, usize, StatusCode)>,
}

impl Provider {
    pub fn new(world: World) -> Arc<Provider> {
        let mut rng = Rng::with_seed(!world.seed);
        let clock = server_clock(&mut rng);
        let books = Books {
            limiters: HashMap::new(),
            at_work: 0,
            rng,
            record: Record::default(),
        };
        Arc::new(Provider {
            world,
            start: Instant::now(),
            clock,
            books: Mutex::new(books),
        })
    }

    pub fn elapsed(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    pub fn record(&self) -> Record {
        self.books.lock().unwrap().record.clone()
    }

    pub async fn answer(self: Arc<Self>, call: Call) -> Result<Response<()>, Infallible> {
        let mut rng = Rng::with_seed(call.seed);
        sleep(ONE_WAY).await;
        let (status, headers) = self.decide(call, rng.f64());
        self.books
            .lock()
            .unwrap()
            .record
            .requests
            .push((self.elapsed(), call.route, status));
        if status.as_u16() < 400 {
            let work = self.world.routes[call.route].answer * (0.5 + rng.f64());
            self.books.lock().unwrap().at_work += 1;
            sleep(Duration::from_secs_f64(work)).await;
            self.books.lock().unwrap().at_work -= 1;
        }
        let mut response = response(status, headers);
        stamp_date(&mut response, self.clock + self.elapsed());
        sleep(ONE_WAY).await;
        Ok(response)
    }

    /// `luck` is a fraction that says whether this call is one of its route's cached or free ones.
    fn decide(&self, call: Call, luck: f64) -> (StatusCode, Headers) {
        let (world, now) = (&self.world, self.elapsed());
        let route = &world.routes[call.route];
        let books = &mut *self.books.lock().unwrap();
        for outage in &world.outages {
            let end = outage.start + outage.length;
            if (outage.start..end).contains(&now) {
                let wait = outage.retry_after.map_or(end - now, f64::from);
                return (StatusCode::SERVICE_UNAVAILABLE, vec![retry_after(wait)]);
            }
        }
        if books.rng.f64() < world.stray_share {
            return books.refuse(now, world.stray_wait.map(f64::from), Headers::new());
        }
        if world.silent_cap.is_some_and(|cap| books.at_work >= cap) {
            books.record.over_cap += 1;
            return books.refuse(now, Some(1.0), Headers::new());
        }
        let (status, cost) = match route.kind {
            Kind::Cached(share) if luck < share => {
                return (StatusCode::OK, vec![("age", "30".into())]);
            }
            Kind::Free(share) if luck < share => (StatusCode::NOT_MODIFIED, 0),
            Kind::Dear(cost) => (StatusCode::OK, cost),
            _ => (StatusCode::OK, 1),
        };
        match self.count(route, call.id, cost as f64, books) {
            (headers, None) => (status, headers),
            (headers, wait) => {
                books.record.over_quota += 1;
                books.refuse(now, wait, headers)
            }
        }
    }

    /// Returns the headers that state the route's quota, and the time until there is room if there is none.
    fn count(
        &self,
        route: &Route,
        id: u64,
        cost: f64,
        books: &mut Books,
    ) -> (Headers, Option<f64>) {
        let Some(position) = route.quota else {
            return (Headers::new(), None);
        };
        let (quota, now) = (self.world.quotas[position], self.clock + self.elapsed());
        let key = (
            position,
            if self.world.sharing == Sharing::ById {
                id
            } else {
                0
            },
        );
        let limiter = books
            .limiters
            .entry(key)
            .or_insert_with(|| Limiter::new(quota.algorithm, quota.limit, quota.window));
        let fits = limiter.hit(now, cost);
        let count = Count {
            limit: quota.limit,
            remaining: limiter.remaining(now) as u64,
            reset_in: limiter.reset_in(now),
            window: quota.window,
        };
        let mut headers = quota.dialect.headers(count, now);
        if self.world.names_quotas && !headers.is_empty() {
            headers.push(("x-ratelimit-resource", format!("quota-{position}")));
        }
        (headers, (!fits).then(|| limiter.retry_in(now, cost)))
    }
}

impl Books {
    fn refuse(
        &mut self,
        now: f64,
        wait: Option<f64>,
        mut headers: Headers,
    ) -> (StatusCode, Headers) {
        self.record
            .holds
            .push(now..now + wait.map_or(1.0, f64::ceil));
        headers.extend(wait.map(retry_after));
        (StatusCode::TOO_MANY_REQUESTS, headers)
    }
}

fn retry_after(wait: f64) -> (&'static str, String) {
    ("retry-after", Rounding::Up.apply(wait))
}

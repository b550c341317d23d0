//! A rate-limited server on Tokio's paused clock.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{Response, StatusCode};
use tokio::time::{Instant, sleep};

use super::{
    Limiter, Scenario,
    dialect::{Count, Dialect, Rounding, response, server_clock, stamp_date},
};

/// A request's place in the job, and its cost.
#[derive(Clone, Copy)]
pub struct Item(pub u64, pub u64);

pub struct Server {
    scenario: Scenario,
    /// Waits for room instead of refusing, which gives the shortest possible time.
    queues: bool,
    line: tokio::sync::Mutex<()>,
    start: Instant,
    /// The server's clock at `start`: minutes off, at some point of a window.
    clock: f64,
    books: Mutex<Books>,
}

struct Books {
    limiter: Limiter,
    /// Seconds into the job, and whether it was accepted, for each request.
    seen: Vec<(f64, bool)>,
    stranger_next: f64,
    blocked_until: f64,
    rng: fastrand::Rng,
}

impl Server {
    pub fn new(scenario: Scenario, queues: bool) -> Arc<Server> {
        let mut rng = fastrand::Rng::with_seed(scenario.seed);
        let clock = server_clock(&mut rng);
        let mut limiter = Limiter::new(
            scenario.algorithm,
            scenario.limit,
            scenario.window.as_secs_f64(),
        );
        let spent_at = clock - scenario.window.as_secs_f64() / 10.0;
        for _ in 0..(scenario.limit as f64 * scenario.spent_before) as u64 {
            limiter.hit(spent_at, 1.0);
        }
        let books = Mutex::new(Books {
            limiter,
            seen: Vec::new(),
            stranger_next: clock,
            blocked_until: 0.0,
            rng,
        });
        Arc::new(Server {
            scenario,
            queues,
            line: Default::default(),
            start: Instant::now(),
            clock,
            books,
        })
    }

    pub fn seen(&self) -> Vec<(f64, bool)> {
        self.books.lock().unwrap().seen.clone()
    }

    fn now(&self) -> f64 {
        self.clock + self.start.elapsed().as_secs_f64()
    }

    /// Each way takes 5 to 15 ms. The rest of an answer's time is work, which a refusal skips.
    pub async fn answer(
        self: Arc<Self>,
        Item(index, cost): Item,
    ) -> Result<Response<()>, Infallible> {
        let mut rng = fastrand::Rng::with_seed(self.scenario.seed << 20 ^ index);
        let (fastest, slowest) = self.scenario.answers;
        let total = fastest.mul_f64(slowest.div_duration_f64(fastest).powf(rng.f64()));
        let [there, back] = [(); 2].map(|()| Duration::from_millis(rng.u64(5..=15)).min(total / 2));
        let work = total - there - back;
        let before_count = if self.scenario.counts_midway {
            work.mul_f64(rng.f64())
        } else {
            Duration::ZERO
        };
        sleep(there + before_count).await;

        let turn = if self.queues {
            Some(self.line.lock().await)
        } else {
            None
        };
        let mut response = loop {
            match self.count(cost as f64) {
                (_, Some(wait)) if self.queues => {
                    sleep(Duration::from_secs_f64(wait.max(0.001))).await
                }
                (response, _) => break response,
            }
        };
        drop(turn);
        if response.status().is_success() {
            sleep(work - before_count).await;
        }
        stamp_date(&mut response, self.now());
        sleep(back).await;
        Ok(response)
    }

    /// Returns the response, and the time until there is room if there is none.
    fn count(&self, cost: f64) -> (Response<()>, Option<f64>) {
        let (scenario, now, books) = (&self.scenario, self.now(), &mut *self.books.lock().unwrap());
        while scenario.stranger > 0.0 && books.stranger_next < now {
            books.limiter.hit(books.stranger_next, 1.0);
            let gap = scenario.window.as_secs_f64() / (scenario.limit as f64 * scenario.stranger);
            books.stranger_next += gap * (0.5 + books.rng.f64());
        }
        let is_unlucky = !self.queues && books.rng.f64() < scenario.random_refusals;
        let is_blocked = now < books.blocked_until;
        let fits = !is_unlucky && !is_blocked && books.limiter.hit(now, cost);
        if !fits && !is_blocked && !self.queues {
            books.blocked_until = now + scenario.block.as_secs_f64();
        }
        books.seen.push((now - self.clock, fits));
        let retry_in = (!fits).then(|| {
            if is_unlucky {
                1.0
            } else if now < books.blocked_until {
                books.blocked_until - now
            } else {
                books.limiter.retry_in(now, cost)
            }
        });

        let unseen = if scenario.lag.is_zero() {
            0.0
        } else {
            books.limiter.spent_since(now - scenario.lag.as_secs_f64())
        };
        let remaining = ((books.limiter.remaining(now) + unseen) as u64).min(scenario.limit);
        let count = Count {
            limit: scenario.limit,
            remaining,
            reset_in: books.limiter.reset_in(now),
            window: scenario.window.as_secs_f64(),
        };
        let mut headers = scenario.dialect.headers(count, now);
        let adds_wait = !matches!(scenario.dialect, Dialect::Nothing | Dialect::LateReset);
        if let Some(wait) = retry_in.filter(|_| adds_wait) {
            headers.push(("retry-after", Rounding::Up.apply(wait)));
        }
        let status = if fits {
            StatusCode::OK
        } else {
            StatusCode::TOO_MANY_REQUESTS
        };
        (response(status, headers), retry_in)
    }
}

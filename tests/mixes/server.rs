//! The hosts of a mix, which note every request that reaches them.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use bytes::Bytes;
use fastrand::Rng;
use http::{Request, Response, response::Builder};
use http_body_util::Full;
use tokio::time::{Instant, sleep};

use crate::mix::{Behaviour, Mix, Quota};

/// The request extension that says which of the mix's calls a request is.
#[derive(Clone, Copy)]
pub struct CallNumber(pub usize);

#[derive(Clone, Debug)]
pub struct Attempt {
    pub call: usize,
    pub host: String,
    /// The header that a failover between keys adds.
    pub endpoint: Option<String>,
    /// How often the policy had been replaced when it was sent.
    pub policy: usize,
    pub sent: Duration,
    pub answered: Duration,
    /// When it ceased to count under a cap: with its answer, when it was dropped, or at the end of its stream.
    pub closed: Duration,
    pub was_carried_out: bool,
}

pub struct Server {
    start: Instant,
    behaviour: Behaviour,
    resources: Vec<&'static str>,
    books: Mutex<Books>,
}

pub struct Books {
    pub attempts: Vec<Attempt>,
    pub policy: usize,
    /// The end of each quota's window and what is used of it, by host and resource.
    windows: HashMap<(String, &'static str), (Duration, u64)>,
    rng: Rng,
}

/// Closes an attempt whose future is dropped before its answer.
struct Open(Arc<Server>, usize);

impl Drop for Open {
    fn drop(&mut self) {
        let closed = &mut self.0.books().attempts[self.1].closed;
        *closed = self.0.now().min(*closed);
    }
}

impl Server {
    pub fn new(mix: &Mix) -> Arc<Server> {
        Arc::new(Server {
            start: Instant::now(),
            behaviour: mix.server,
            resources: mix.calls.iter().map(|call| call.resource).collect(),
            books: Mutex::new(Books {
                attempts: Vec::new(),
                policy: 0,
                windows: HashMap::new(),
                rng: Rng::with_seed(!mix.seed),
            }),
        })
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap()
    }

    /// The request is counted at once, whether or not the future is polled.
    pub fn answer(
        self: Arc<Self>,
        request: Request<()>,
    ) -> impl Future<Output = io::Result<Response<Full<Bytes>>>> {
        let CallNumber(call) = *request.extensions().get().unwrap();
        let (host, now, mut books) = (request.uri().host().unwrap(), self.now(), self.books());
        let head = self.decide(&mut books, host, self.resources[call]);
        let response = head.map(|head| head.body(Full::from("text")).unwrap());
        let takes = Duration::from_millis(
            books
                .rng
                .u64(..=self.behaviour.slowest_answer.as_millis() as u64),
        );
        let endpoint = request.headers().get("x-endpoint");
        let attempt = Attempt {
            call,
            host: host.to_owned(),
            endpoint: endpoint.map(|name| name.to_str().unwrap().to_owned()),
            policy: books.policy,
            sent: now,
            answered: now + takes,
            closed: now + takes,
            was_carried_out: !(response.as_ref())
                .is_ok_and(|response| response.status().is_client_error()),
        };
        books.attempts.push(attempt);
        let (open, answer) = (Open(self.clone(), books.attempts.len() - 1), sleep(takes));
        async move {
            answer.await;
            drop(open);
            response
        }
    }

    fn decide(&self, books: &mut Books, host: &str, resource: &'static str) -> io::Result<Builder> {
        let (head, rng) = (Response::builder(), &mut books.rng);
        if rng.f64() < self.behaviour.stray_refusals {
            return Ok(match rng.u8(..8) {
                0 => head.status(429).header("retry-after", 400),
                1 | 2 => head
                    .status(503)
                    .header("retry-after", rng.u8(1..=5).to_string()),
                3 | 4 => head.status(429),
                _ => head.status(429).header("retry-after", 1),
            });
        }
        if rng.f64() < self.behaviour.faults {
            return match rng.bool() {
                true => Ok(head.status(500)),
                false => Err(io::ErrorKind::ConnectionReset.into()),
            };
        }
        Ok(match self.behaviour.quota {
            Some(quota) => self.count(books, quota, host, resource),
            None => head,
        })
    }

    fn count(
        &self,
        books: &mut Books,
        quota: Quota,
        host: &str,
        resource: &'static str,
    ) -> Builder {
        let (now, bucket) = (
            self.now(),
            if quota.is_per_resource { resource } else { "" },
        );
        let (end, used) = books.windows.entry((host.to_owned(), bucket)).or_default();
        if now >= *end {
            (*end, *used) = (now + quota.window, 0);
        }
        let status = match *used < quota.limit {
            true => 200,
            false if quota.is_per_resource && quota.is_stated => 403,
            false => 429,
        };
        *used = quota.limit.min(*used + 1);
        let mut head = Response::builder().status(status);
        if quota.is_stated {
            head = head
                .header("x-ratelimit-limit", quota.limit)
                .header("x-ratelimit-remaining", quota.limit - *used)
                .header(
                    "x-ratelimit-reset",
                    (*end - now).as_secs_f64().ceil() as u64,
                );
        }
        if quota.is_stated && quota.is_per_resource {
            head = head.header("x-ratelimit-resource", bucket);
        }
        head
    }
}

//! Discord: <https://discord.com/developers/docs/topics/rate-limits>.

use std::collections::HashMap;

use http::Request;
use tower_pace::Policy;

use super::{Decision, Job, Provider, START, Task, accept, json_head, refuse, request};
use crate::sim::limiter::{Algorithm, Limiter};

/// Each channel takes 5 messages in 5 s.
struct Discord {
    global: Limiter,
    channels: HashMap<String, Limiter>,
}

impl Provider for Discord {
    fn on_arrival(&mut self, request: &Request<String>, now: f64) -> Decision {
        let refusal = |scope, wait: f64| {
            json_head(429, now)
                .header("retry-after", wait.ceil() as u64)
                .header("x-ratelimit-scope", scope)
        };
        if !self.global.hit(now, 1.0) {
            let wait = self.global.retry_in(now, 1.0);
            return refuse(
                refusal("global", wait).header("x-ratelimit-global", "true"),
                "{}",
                wait,
            );
        }
        let new = || Limiter::new(Algorithm::FixedFromFirstHit, 5, 5.0);
        let bucket = self
            .channels
            .entry(request.uri().path().into())
            .or_insert_with(new);
        let (fits, wait) = (bucket.hit(now, 1.0), bucket.reset_in(now));
        let head = if fits {
            json_head(200, now)
        } else {
            refusal("user", wait)
        }
        .header("x-ratelimit-limit", 5)
        .header("x-ratelimit-remaining", bucket.remaining(now) as u64)
        .header("x-ratelimit-reset", format!("{:.3}", START + now + wait))
        .header("x-ratelimit-reset-after", format!("{wait:.3}"))
        .header("x-ratelimit-bucket", "abcd1234");
        if fits {
            accept(head, "{}", 0.05)
        } else {
            refuse(head, "{}", wait)
        }
    }
}

fn message(channel: usize) -> Request<String> {
    request(
        "POST",
        &format!("/api/v10/channels/{}/messages", 9_000_000 + channel),
        "{}",
    )
}

fn job(name: &'static str, callers: usize, request: fn(usize) -> Request<String>) -> Job {
    let global = Limiter::new(Algorithm::SlidingLog, 50, 1.0);
    Job {
        name,
        provider: Box::new(Discord {
            global,
            channels: HashMap::new(),
        }),
        policy: Policy::discord(),
        bodies: None,
        tasks: vec![Task::new(
            "10 messages to each of 100 channels",
            1_000,
            callers,
            request,
        )],
    }
}

pub fn channels_in_turn() -> Job {
    job("Discord, 100 callers", 100, |index| message(index % 100))
}

pub fn channels_at_once() -> Job {
    job("Discord, all at once", 1_000, |index| message(index / 10))
}

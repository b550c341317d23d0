//! Anthropic: <https://platform.claude.com/docs/en/api/rate-limits>.

use std::time::Duration;

use http::Request;
use serde_json::json;
use tower_pace::{Policy, body::ErrorBodyLayer};

use super::{Decision, Job, Provider, START, Task, json_head, refuse, request};
use crate::sim::limiter::{Algorithm, Limiter};

const UNITS: [&str; 3] = ["requests", "input-tokens", "output-tokens"];
const MAX_TOKENS: u32 = 1_024;

struct Anthropic {
    limits: [u64; 3],
    buckets: [Limiter; 3],
    /// The share of requests that are answered 529.
    overloaded: f64,
    /// When each open stream ends, and how much of its allowance it gives back then.
    streams: Vec<(f64, f64)>,
}

impl Provider for Anthropic {
    fn on_arrival(&mut self, request: &Request<String>, now: f64) -> Decision {
        if fastrand::f64() < self.overloaded {
            return refuse(
                json_head(529, now),
                r#"{"type":"error","error":{"type":"overloaded_error"}}"#,
                0.0,
            );
        }
        for (_, unused) in self.streams.extract_if(.., |(end, _)| *end <= now) {
            self.buckets[2].give_back(now, unused);
        }
        let costs = [1.0, request.body().len() as f64 / 4.0, MAX_TOKENS.into()];
        let waits = self
            .buckets
            .iter_mut()
            .zip(costs)
            .filter_map(|(bucket, cost)| bucket.check(now, cost).err());
        let wait = waits.reduce(f64::max);
        let mut head = json_head(if wait.is_none() { 200 } else { 429 }, now);
        for (index, (unit, bucket)) in UNITS.iter().zip(&mut self.buckets).enumerate() {
            if wait.is_none() {
                bucket.hit(now, costs[index]);
            }
            let remaining = match *unit {
                "requests" => bucket.remaining(now).floor(),
                _ => (bucket.remaining(now) / 1_000.0).round() * 1_000.0,
            };
            let reset =
                jiff::Timestamp::from_second((START + now + bucket.reset_in(now)).ceil() as i64);
            head = head
                .header(
                    format!("anthropic-ratelimit-{unit}-limit"),
                    self.limits[index],
                )
                .header(
                    format!("anthropic-ratelimit-{unit}-remaining"),
                    remaining as u64,
                )
                .header(
                    format!("anthropic-ratelimit-{unit}-reset"),
                    reset.unwrap().to_string(),
                );
        }
        if let Some(wait) = wait {
            let head = head.header("retry-after", wait.ceil() as u64);
            return refuse(
                head,
                r#"{"type":"error","error":{"type":"rate_limit_error"}}"#,
                wait,
            );
        }
        let output = f64::from(fastrand::u32(200..800));
        let (takes, streams_for) = (
            Duration::from_millis(500),
            Duration::from_secs_f64(output / 100.0),
        );
        self.streams
            .push((now + (takes + streams_for).as_secs_f64(), costs[2] - output));
        let mut response = head.body(String::new()).unwrap();
        response
            .headers_mut()
            .insert("content-type", "text/event-stream".parse().unwrap());
        Decision::Accepted {
            response,
            takes,
            streams_for,
        }
    }
}

fn job(
    name: &'static str,
    limits: [u64; 3],
    overloaded: f64,
    task: &'static str,
    calls: usize,
) -> Job {
    let message = |_| {
        let messages = json!([{ "role": "user", "content": "word ".repeat(800) }]);
        request(
            "POST",
            "/v1/messages",
            json!({ "model": "claude", "max_tokens": MAX_TOKENS, "stream": true, "messages": messages }),
        )
    };
    let buckets = limits.map(|limit| Limiter::new(Algorithm::TokenBucket, limit, 60.0));
    Job {
        name,
        provider: Box::new(Anthropic {
            limits,
            buckets,
            overloaded,
            streams: Vec::new(),
        }),
        policy: Policy::anthropic(),
        bodies: Some(ErrorBodyLayer::anthropic()),
        tasks: vec![Task::new(task, calls, 64, message)],
    }
}

pub fn overloaded() -> Job {
    job(
        "Anthropic, 5% answered 529",
        [4_000, 2_000_000, 400_000],
        0.05,
        "2,000 streams",
        2_000,
    )
}

pub fn short_of_output() -> Job {
    job(
        "Anthropic, 90,000 output tokens a minute",
        [1_000, 450_000, 90_000],
        0.0,
        "1,000 streams",
        1_000,
    )
}

//! OpenAI: <https://developers.openai.com/api/docs/guides/rate-limits>.

use std::collections::HashMap;

use http::Request;
use serde_json::{Value, json};
use tower_pace::{Policy, body::ErrorBodyLayer};

use super::{Decision, Job, Provider, Task, accept, json_head, refuse, request};
use crate::sim::limiter::{Algorithm, Limiter};

const REQUESTS_PER_MINUTE: u64 = 500;

/// The buckets of requests and of tokens, for each model.
#[derive(Default)]
struct OpenAi(HashMap<String, [Limiter; 2]>);

impl Provider for OpenAi {
    fn on_arrival(&mut self, request: &Request<String>, now: f64) -> Decision {
        let body: Value = serde_json::from_str(request.body()).unwrap();
        let model = body["model"].as_str().unwrap();
        let limits = [
            REQUESTS_PER_MINUTE,
            if model.ends_with("mini") {
                200_000
            } else {
                30_000
            },
        ];
        let prompt = body["messages"][0]["content"].as_str().unwrap().len() / 4;
        let cost = prompt as f64 + body["max_tokens"].as_f64().unwrap();
        let new = || limits.map(|limit| Limiter::new(Algorithm::TokenBucket, limit, 60.0));
        let [requests, tokens] = self.0.entry(model.into()).or_insert_with(new);
        let fits = tokens.check(now, cost).and(requests.check(now, 1.0));
        if fits.is_ok() {
            requests.hit(now, 1.0);
            tokens.hit(now, cost);
        }
        let mut head = json_head(if fits.is_ok() { 200 } else { 429 }, now);
        for (unit, limit, bucket) in [
            ("requests", limits[0], requests),
            ("tokens", limits[1], tokens),
        ] {
            head = head
                .header(format!("x-ratelimit-limit-{unit}"), limit)
                .header(
                    format!("x-ratelimit-remaining-{unit}"),
                    bucket.remaining(now) as u64,
                )
                .header(
                    format!("x-ratelimit-reset-{unit}"),
                    format!("{:.3}s", bucket.reset_in(now)),
                );
        }
        match fits {
            Ok(()) => accept(head, "{}", 1.0 + 2.0 * fastrand::f64()),
            Err(wait) => refuse(head, r#"{"error":{"code":"rate_limit_exceeded"}}"#, wait),
        }
    }
}

/// A call of 2,000 tokens.
fn chat(model: &str) -> Request<String> {
    let messages = json!([{ "role": "user", "content": "word ".repeat(1_200) }]);
    request(
        "POST",
        "/v1/chat/completions",
        json!({ "model": model, "messages": messages, "max_tokens": 500 }),
    )
}

pub fn two_models() -> Job {
    Job {
        name: "OpenAI, two models",
        provider: Box::<OpenAi>::default(),
        policy: Policy::openai(),
        bodies: Some(ErrorBodyLayer::openai()),
        tasks: vec![
            Task::new("1,000 calls at 200,000 tokens a minute", 1_000, 32, |_| {
                chat("gpt-mini")
            }),
            Task::new("150 calls at 30,000", 150, 32, |_| chat("gpt")),
        ],
    }
}

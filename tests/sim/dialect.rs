//! What simulated servers say. Times are seconds on the server's clock.

use std::time::{Duration, UNIX_EPOCH};

use http::{Response, StatusCode};

pub type Headers = Vec<(&'static str, String)>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    Up,
    Down,
    Milliseconds,
}

/// What responses say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Delta(Rounding),
    Epoch(Rounding),
    /// Used and limit, as Shopify states them.
    NoReset,
    /// A limit and a count, and nothing else.
    CountOnly,
    /// The same with the window's length.
    CountInWindow,
    /// A Unix time that is a second too late, and a `Retry-After` that is right, as slowapi states them.
    LateReset,
    /// Token headers as LLM providers send them.
    Tokens,
    RetryAfterOnly,
    Nothing,
}

/// A quota at one moment.
#[derive(Clone, Copy)]
pub struct Count {
    pub limit: u64,
    pub remaining: u64,
    pub reset_in: f64,
    pub window: f64,
}

impl Dialect {
    pub fn headers(self, count: Count, now: f64) -> Headers {
        let Count {
            limit,
            remaining,
            reset_in,
            window,
        } = count;
        let count_with = |others: &[(&'static str, String)]| {
            let count = [
                ("x-ratelimit-limit", limit.to_string()),
                ("x-ratelimit-remaining", remaining.to_string()),
            ];
            [&count, others].concat()
        };
        let trio = |reset| count_with(&[("x-ratelimit-reset", reset)]);
        match self {
            Dialect::Delta(rounding) => trio(rounding.apply(reset_in)),
            Dialect::Epoch(rounding) => trio(rounding.apply(now + reset_in)),
            Dialect::CountOnly => count_with(&[]),
            Dialect::CountInWindow => count_with(&[("x-ratelimit-period", window.to_string())]),
            Dialect::LateReset => count_with(&[
                ("x-ratelimit-reset", format!("{:.3}", now + reset_in + 1.0)),
                ("retry-after", Rounding::Up.apply(reset_in)),
            ]),
            Dialect::NoReset => vec![(
                "x-shop-api-call-limit",
                format!("{}/{limit}", limit - remaining),
            )],
            Dialect::Tokens => vec![
                ("x-ratelimit-limit-tokens", limit.to_string()),
                ("x-ratelimit-remaining-tokens", remaining.to_string()),
                ("x-ratelimit-reset-tokens", format!("{reset_in:.3}s")),
            ],
            Dialect::RetryAfterOnly | Dialect::Nothing => Vec::new(),
        }
    }
}

impl Rounding {
    pub fn apply(self, seconds: f64) -> String {
        match self {
            Rounding::Up => seconds.ceil().to_string(),
            Rounding::Down => seconds.floor().to_string(),
            Rounding::Milliseconds => format!("{seconds:.3}"),
        }
    }
}

/// A server's clock at the start of a run: up to an hour off, at any point of a window.
pub fn server_clock(rng: &mut fastrand::Rng) -> f64 {
    let whole = UNIX_EPOCH.elapsed().unwrap().as_secs() / 3_600 * 3_600 + rng.u64(..3_600);
    whole as f64 + rng.f64()
}

pub fn response(status: StatusCode, headers: Headers) -> Response<()> {
    let mut response = Response::builder().status(status);
    for (name, value) in headers {
        response = response.header(name, value);
    }
    response.body(()).unwrap()
}

pub fn stamp_date(response: &mut Response<()>, now: f64) {
    let date = httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs_f64(now));
    response.headers_mut().insert("date", date.parse().unwrap());
}

//! Reads what a response says about rate limits.
//!
//! ```
//! use std::time::{Duration, SystemTime};
//! use http::{HeaderMap, StatusCode};
//!
//! let mut headers = HeaderMap::new();
//! headers.insert("ratelimit", r#""api";r=41;t=30"#.parse()?);
//! headers.insert("ratelimit-policy", r#""api";q=100;w=60"#.parse()?);
//!
//! let signals = tower_pace::headers::parse(StatusCode::OK, &headers, SystemTime::now());
//! let quota = &signals.quotas()[0];
//! assert_eq!((quota.limit(), quota.remaining()), (Some(100), Some(41)));
//! assert_eq!(quota.reset_in(), Some(Duration::from_secs(30)));
//! # Ok::<(), http::header::InvalidHeaderValue>(())
//! ```
//!
//! Parsing never fails: a malformed value is left out. Values over 1,024 bytes and quotas past the
//! sixteenth are left out too.

mod date;
mod dialects;
mod draft;
mod field;
mod media_type;
mod name;
mod signals;
mod unit;
mod value;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::{HeaderMap, HeaderValue, StatusCode};

pub use self::signals::{Quota, Signals};
use self::{draft::Drafts, value::Moment};
pub(crate) use self::{
    draft::MAX_QUOTAS,
    media_type::{is_json, media_type},
    unit::{Bucket, Unit},
};

const MAX_VALUE_LEN: usize = 1024;

/// Reads the refusal, `Retry-After` and quotas that a response states.
///
/// Absolute times are read against the response's `Date`; `now` is used only when it has none.
pub fn parse(status: StatusCode, headers: &HeaderMap, now: SystemTime) -> Signals {
    let mut signals = Signals::default();
    parse_into(&mut signals, status, headers, || now);
    signals
}

/// As [`parse`], but in place, and it reads the clock only if the response makes that necessary.
pub(crate) fn parse_into(
    signals: &mut Signals,
    status: StatusCode,
    headers: &HeaderMap,
    now: impl Fn() -> SystemTime,
) {
    let mut drafts = Drafts::default();
    let (mut date, mut retry_after, mut retry_after_ms) = (None, false, None);
    for (name, value) in headers {
        match name.as_str() {
            "date" => date = date.or(Some(value)),
            "age" => {
                signals.cached |= text(value)
                    .and_then(value::number)
                    .is_some_and(|age| age > 0.0)
            }
            "retry-after" => retry_after = true,
            name if name::may_state_a_quota(name) => {
                name::with_meaning(name, |name| field::read(name, value, &mut drafts));
            }
            name if dialects::SHOULD_RETRY.contains(&name) => {
                signals.forbids_retry |=
                    text(value).is_some_and(|text| text.eq_ignore_ascii_case("false"));
            }
            name if dialects::RETRY_AFTER_MS.contains(&name) => {
                retry_after_ms = text(value)
                    .and_then(value::milliseconds)
                    .filter(|wait| !wait.is_zero());
            }
            _ => {}
        }
    }

    let mut clock = None;
    let mut from_now = |moment| match moment {
        Moment::In(wait) => wait,
        Moment::At(time) => time.saturating_sub(*clock.get_or_insert_with(|| {
            signals.date = date.and_then(date::parse_header);
            signals
                .date
                .unwrap_or_else(|| now().duration_since(UNIX_EPOCH).unwrap_or(Duration::ZERO))
        })),
    };
    if retry_after {
        let lines = headers
            .get_all(http::header::RETRY_AFTER)
            .iter()
            .filter_map(text);
        signals.retry_after = lines
            .flat_map(value::moments)
            .flatten()
            .map(&mut from_now)
            .max();
    }
    signals.retry_after = retry_after_ms.or(signals.retry_after);
    if !signals.cached {
        drafts.finish(&mut signals.quotas, from_now);
    }
    signals.refusal = match status {
        StatusCode::TOO_MANY_REQUESTS => true,
        StatusCode::FORBIDDEN => {
            signals.retry_after.is_some() || signals.quotas.iter().any(Quota::is_empty)
        }
        _ => signals.retry_after.is_some() && dialects::UNAVAILABLE.contains(&status.as_u16()),
    };
}

/// The response's `Date`, as the time since the Unix epoch.
pub(crate) fn date(headers: &HeaderMap) -> Option<Duration> {
    date::parse_header(headers.get(http::header::DATE)?)
}

fn text(value: &HeaderValue) -> Option<&str> {
    (value.len() <= MAX_VALUE_LEN)
        .then(|| value.to_str().ok())
        .flatten()
        .map(str::trim_ascii)
}

//! Reads a request into the call that the rules are asked about, and a response into the answer that they are told.

use std::{
    borrow::Cow,
    hash::{BuildHasher, Hasher},
    time::SystemTime,
};

use foldhash::fast::FixedState;
use http::{Method, StatusCode, header};

use crate::{
    Cost, Policy, Priority, RateLimitLayer, RequestView, ResponseView, Verdict,
    headers::{self, Id, Signals},
    pace::{Answer, AnswerKind, Call, Form, History},
    policy::{Target, host_name},
};

/// The host in the request's URI, or else in its `Host` header, or else `default`.
pub(super) fn host<'a>(request: &RequestView<'a>, default: &'a str) -> Cow<'a, str> {
    let Target {
        scheme, authority, ..
    } = request.target;
    let from_header = || request.headers().get(header::HOST)?.to_str().ok();
    let name = match authority {
        "" => host_name::from_typed(from_header().unwrap_or("")),
        authority => host_name::normalize(scheme, authority),
    };
    if name.is_empty() {
        Cow::Borrowed(default)
    } else {
        name
    }
}

pub(super) fn call(request: &RequestView<'_>, layer: &RateLimitLayer, policy: &Policy) -> Call {
    let route = policy.route.as_ref().and_then(|route| route(request));
    let cost = request
        .extension::<Cost>()
        .or(layer.cost.as_deref())
        .cloned();
    let cost = cost.or_else(|| policy.cost.as_ref()?(request));
    Call {
        route: route.unwrap_or_else(|| first_segment(request.path())),
        endpoint: route.unwrap_or_else(|| endpoint(request)),
        form: form(request),
        bulk: *request.extension().unwrap_or(&layer.priority) == Priority::Bulk,
        costs: cost.map(|cost| cost.0).unwrap_or_default(),
        history: History::default(),
    }
}

/// The method, and the path with its ids taken out: `GET /v2/users/17/posts` and `GET /v2/users/18/posts` are one
/// endpoint.
fn endpoint(request: &RequestView<'_>) -> Id {
    // No store keeps this id, so it can come from a quicker hash than those that must never change.
    let mut hasher = FixedState::default().build_hasher();
    hasher.write(request.method().as_str().as_bytes());
    for segment in segments(request.path()) {
        hasher.write(if is_id(segment) { b"*" } else { segment });
    }
    Id::from_number(hasher.finish() as u32)
}

/// Numbers, UUIDs, hashes and most tokens have a digit. So do versions, which are no ids.
fn is_id(segment: &[u8]) -> bool {
    let is_version = matches!(
        segment,
        [b'v' | b'V', b'0'..=b'9'] | [b'v' | b'V', b'0'..=b'9', _]
    );
    !is_version && segment.iter().any(u8::is_ascii_digit)
}

fn form(request: &RequestView<'_>) -> Form {
    let is_condition = |name| name == header::IF_NONE_MATCH || name == header::IF_MODIFIED_SINCE;
    match *request.method() {
        Method::HEAD => Form::Head,
        Method::GET if request.headers().keys().any(is_condition) => Form::Conditional,
        _ => Form::Plain,
    }
}

fn segments(path: &str) -> impl Iterator<Item = &[u8]> {
    path.as_bytes()
        .split(|byte| *byte == b'/')
        .filter(|segment| !segment.is_empty())
}

fn first_segment(path: &str) -> Id {
    Id::of_bytes(segments(path).next().unwrap_or(b""))
}

/// Fills `answer` in place, because an answer is large and this runs for every response.
pub(super) fn answer(response: &ResponseView<'_>, policy: &Policy, answer: &mut Answer) {
    let status = response.status;
    answer.status = status;
    let signals = &mut answer.signals;
    headers::parse_into(signals, status, response.headers, SystemTime::now);
    let verdict = policy
        .classify
        .as_ref()
        .and_then(|classify| classify(response));
    answer.kind = match verdict.or_else(|| response.extension().copied()) {
        Some(Verdict::Refused) => AnswerKind::Refused,
        Some(Verdict::RefusedFor(wait)) => {
            signals.retry_after = signals
                .retry_after
                .filter(|stated| !stated.is_zero())
                .or(Some(wait));
            AnswerKind::Refused
        }
        Some(Verdict::Unavailable) => AnswerKind::Unavailable,
        None if signals.is_refusal() => kind_of_refusal(status, signals),
        _ if status.is_server_error() => AnswerKind::ServerError,
        _ if status.is_success() => AnswerKind::Success,
        _ => AnswerKind::Other,
    };
    if answer.kind.is_refusal() {
        answer.jitter = fastrand::f64();
    }
}

fn kind_of_refusal(status: StatusCode, signals: &Signals) -> AnswerKind {
    let names_empty_bucket = signals
        .quotas()
        .iter()
        .any(|quota| quota.is_empty() && quota.bucket.is_some());
    match status {
        StatusCode::SERVICE_UNAVAILABLE => AnswerKind::Unavailable,
        StatusCode::FORBIDDEN if names_empty_bucket && signals.retry_after.is_none() => {
            AnswerKind::BucketEmpty
        }
        _ => AnswerKind::Refused,
    }
}

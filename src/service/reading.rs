//! Reads a request into the call that the rules are asked about, and a response into the answer that they are told.

use std::{
    borrow::Cow,
    time::{SystemTime, UNIX_EPOCH},
};

use http::{Extensions, Method, StatusCode, header};

use super::{message::Request, shared::RateLimitLayer};
use crate::{
    Cost, Error, HoldCovers, MaxWait, Policy, Priority, Report, RequestView, ResponseView, Tenant,
    Verdict,
    base::Id,
    headers::{self, MAX_QUOTAS, Signals},
    model::{Answer, AnswerKind, Call, Dated, Form, History, LimitKeys, Owner, Route, Scope},
    policy::{self, Target, host_name},
    runtime::ReadRequest,
};

const DEFAULT_MAX_ATTEMPTS: u32 = 8;

/// What the policy says of one request's attempts.
#[derive(Clone, Copy)]
pub(super) struct AttemptRules {
    pub max_attempts: u32,
    pub retries_errors: bool,
    /// Whom a refusal of this request holds, if the policy says, and whom refusals hold otherwise.
    pub covers: Option<HoldCovers>,
    pub usual_covers: HoldCovers,
}

/// `extensions` stand for the request's own, where a client keeps them apart from it.
pub(super) fn view<'a, R: Request>(
    request: &'a R,
    extensions: Option<&'a Extensions>,
) -> RequestView<'a> {
    let view = request.view();
    RequestView {
        extensions: extensions.or(view.extensions),
        ..view
    }
}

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

/// Finds the request's host, and reads the request under that host's policy. `endpoint_scope` is the scope of the request's
/// endpoint, if that shares its host with others.
#[inline]
pub(super) fn request(
    layer: &RateLimitLayer,
    request: &RequestView<'_>,
    endpoint_scope: Option<Scope>,
) -> Result<(ReadRequest, AttemptRules), Error> {
    let name = host(request, &layer.shared.default_host);
    let group = layer.shared.hosts.group_of(&name);
    let host = layer.shared.hosts.get(group.unwrap_or(&name))?;
    let (revision, policy) = (host.revision(), host.policy());
    let own_max_wait = request.extension().map(|MaxWait(max_wait)| *max_wait);
    let mut read = ReadRequest {
        call: call(request, layer, &policy, endpoint_scope),
        max_wait: own_max_wait.or(layer.max_wait).or(policy.max_wait),
        is_capped: policy.rules.max_concurrency.is_some(),
        host,
        revision,
    };
    read.call.member = group.map(|_| Id::of(&name));
    let rules = AttemptRules {
        max_attempts: policy.max_attempts.unwrap_or(DEFAULT_MAX_ATTEMPTS),
        retries_errors: policy.retry_errors,
        covers: policy.covers.as_ref().and_then(|covers| covers(request)),
        usual_covers: match policy.rules.hold_covers {
            // Otherwise one endpoint's refusal would hold those that are to take over from it.
            HoldCovers::Host if endpoint_scope.is_some() => HoldCovers::Scope,
            covers => covers,
        },
    };
    Ok((read, rules))
}

fn route(request: &RequestView<'_>, policy: &Policy) -> Route {
    let mut route = match policy.route.as_ref().and_then(|route| route(request)) {
        Some(name) => Route::named(name),
        None => Route::of_path(request.method().as_str(), request.path()),
    };
    if let Some(owner) = policy.owner.as_ref().and_then(|owner| owner(request)) {
        route.owner = Some(Owner::Declared(owner));
    }
    route
}

#[inline]
pub(super) fn call(
    request: &RequestView<'_>,
    layer: &RateLimitLayer,
    policy: &Policy,
    endpoint_scope: Option<Scope>,
) -> Call {
    let own = request.extension::<Cost>().or(layer.cost.as_deref());
    let mut costs = own.map(|cost| cost.0.clone()).unwrap_or_default();
    if let Some(Cost(mut by_policy)) = policy.cost.as_ref().and_then(|cost| cost(request)) {
        by_policy.retain(|(unit, _)| costs.iter().all(|(stated, _)| stated != unit));
        costs.extend(by_policy);
    }
    let by_policy = || Some(Tenant::with_id(policy.tenant.as_ref()?(request)?));
    let tenant = request
        .extension()
        .copied()
        .or(layer.tenant)
        .or_else(by_policy);
    Call {
        scope: policy::within(endpoint_scope, policy.scope_of(request)),
        tenant: tenant.map(|Tenant(flow)| flow),
        member: None,
        form: form(request),
        bulk: *request.extension().unwrap_or(&layer.priority) == Priority::Bulk,
        costs,
        limit_keys: limit_keys(request, policy),
        route: route(request, policy),
        history: History::default(),
    }
}

#[inline]
fn limit_keys(request: &RequestView<'_>, policy: &Policy) -> LimitKeys {
    if policy.limits.is_empty() {
        return LimitKeys::new();
    }
    policy
        .limits
        .iter()
        .map(|limit| limit.key_of(request))
        .collect()
}

fn form(request: &RequestView<'_>) -> Form {
    let is_condition = |name| name == header::IF_NONE_MATCH || name == header::IF_MODIFIED_SINCE;
    match *request.method() {
        Method::HEAD => Form::Head,
        Method::GET if request.headers().keys().any(is_condition) => Form::Conditional,
        _ => Form::Plain,
    }
}

/// Fills `answer` in place, because an answer is large and this runs for every response. Returns
/// the call's real cost, if a report gives it.
pub(super) fn answer(
    response: &ResponseView<'_>,
    policy: &Policy,
    rules: AttemptRules,
    answer: &mut Answer,
) -> Option<Cost> {
    let status = response.status;
    answer.status = status;
    let signals = &mut answer.signals;
    headers::parse_into(signals, status, response.headers, SystemTime::now);
    let report = report(response, policy);
    let classified = policy
        .classify
        .as_ref()
        .and_then(|classify| classify(response));
    let verdict = classified
        .or(report.verdict)
        .or_else(|| response.extension().copied());
    signals.forbids_retry |= verdict == Some(Verdict::Final);
    let is_empty_bucket = verdict.is_none() && is_empty_bucket(status, signals);
    answer.kind = match verdict {
        Some(Verdict::Refused) => AnswerKind::Refused,
        Some(Verdict::RefusedFor(wait)) => {
            signals.retry_after = signals
                .retry_after
                .filter(|stated| !stated.is_zero())
                .or(Some(wait));
            AnswerKind::Refused
        }
        Some(Verdict::Unavailable) => AnswerKind::Unavailable,
        None if signals.is_refusal() => match status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::FORBIDDEN => AnswerKind::Refused,
            _ => AnswerKind::Unavailable,
        },
        _ if status.is_server_error() => AnswerKind::ServerError,
        _ if status.is_success() => AnswerKind::Success,
        _ => AnswerKind::Other,
    };
    if answer.kind.is_refusal() {
        let usual = match rules.usual_covers {
            HoldCovers::Host | HoldCovers::Scope if is_empty_bucket => HoldCovers::Bucket,
            covers => covers,
        };
        answer.covers = report.covers.or(rules.covers).unwrap_or(usual);
        answer.jitter = fastrand::f64();
        signals.retry_after = report.wait.or(signals.retry_after);
    }
    if !report.quotas.is_empty() && !signals.cached {
        signals.quotas.insert_many(0, report.quotas);
        signals.quotas.truncate(MAX_QUOTAS);
    }
    if !signals.quotas.is_empty() {
        let date = signals.date.or_else(|| headers::date(response.headers));
        answer.dated = date.map(|date| Dated {
            date: date.as_secs(),
            received: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        });
    }
    answer.needs = report.needs.map(|needs| needs.0).unwrap_or_default();
    report.cost
}

/// The policy's report, filled up from the one that a layer beneath has left.
fn report(response: &ResponseView<'_>, policy: &Policy) -> Report {
    let own = policy
        .report
        .as_ref()
        .and_then(|report| report(response))
        .unwrap_or_default();
    match response.extension() {
        Some(other) => own.or(other),
        None => own,
    }
}

/// Whether a 403 names a bucket that has nothing left, and asks for no wait of the whole host.
fn is_empty_bucket(status: StatusCode, signals: &Signals) -> bool {
    let mut quotas = signals.quotas().iter();
    status == StatusCode::FORBIDDEN
        && signals.retry_after.is_none()
        && quotas.any(|quota| quota.is_empty() && quota.bucket.is_some())
}

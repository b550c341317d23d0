//! One way that a call can go: to its host, or to one endpoint of a failover.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use super::reading;
use crate::{
    Error, HoldCovers, Policy, RateLimitLayer, RequestView,
    base::{Id, Time},
    pacer::RetryBudget,
    policy::Scope,
    runtime::{Host, Passage, Reading},
};

const DEFAULT_MAX_ATTEMPTS: u32 = 8;

pub(super) struct Way {
    pub passage: Passage,
    pub terms: Terms,
    open_call: Option<OpenCall>,
    /// How many of the attempts that went this way ended in a fault.
    pub faults: u32,
    /// The reset that the last attempt's 403 stated for an empty quota.
    pub forbidden_until: Option<Time>,
}

/// Counts a call in its host's retry budget, from its first attempt there until it ends.
struct OpenCall(Arc<Host>);

impl OpenCall {
    fn new(host: Arc<Host>) -> OpenCall {
        host.with_retry_budget(RetryBudget::on_call);
        OpenCall(host)
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.0.with_retry_budget(RetryBudget::on_call_ended);
    }
}

/// What the policy says of one request's attempts.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub max_attempts: u32,
    pub retries_errors: bool,
    /// Whom a refusal of this request holds, if the policy says, and whom refusals hold otherwise.
    pub covers: Option<HoldCovers>,
    pub usual_covers: HoldCovers,
}

impl Terms {
    fn new(policy: &Policy, request: &RequestView<'_>, shares_host: bool) -> Terms {
        Terms {
            max_attempts: policy.max_attempts.unwrap_or(DEFAULT_MAX_ATTEMPTS),
            retries_errors: policy.retry_errors,
            covers: policy.covers.as_ref().and_then(|covers| covers(request)),
            usual_covers: match policy.hold_covers {
                // Otherwise one endpoint's refusal would hold those that are to take over from it.
                HoldCovers::Host if shares_host => HoldCovers::Scope,
                covers => covers,
            },
        }
    }
}

/// A request as it was read for its own host or scope, and for the host's common entry if there is one.
pub(super) type Readings = (Reading, Option<Box<Reading>>, Terms);

pub(super) fn read(
    layer: &RateLimitLayer,
    request: &RequestView<'_>,
    endpoint_scope: Option<Scope>,
) -> Result<Readings, Error> {
    let gate = &layer.shared.gate;
    let name = reading::host(request, &layer.shared.default_host);
    let (host, revision) = gate.host_for(&name, request, endpoint_scope)?;
    let policy = host.policy();
    let mut own = reading::for_host(request, layer, host, revision, &policy);
    own.call.member = gate.is_in_group(&name).then(|| Id::of(&name));
    let common = policy.common.as_ref().map(|_| gate.common(&own.host));
    let common = common
        .transpose()?
        .map(|common| Box::new(reading::for_common(request, &own, common)));
    Ok((
        own,
        common,
        Terms::new(&policy, request, endpoint_scope.is_some()),
    ))
}

impl Way {
    /// `endpoint_scope` is the scope of the request's endpoint, if that shares its host with others.
    pub fn new(
        layer: &RateLimitLayer,
        request: &RequestView<'_>,
        endpoint_scope: Option<Scope>,
    ) -> Result<Way, Error> {
        read(layer, request, endpoint_scope).map(Way::of)
    }

    #[inline(always)]
    pub fn of((own, common, terms): Readings) -> Way {
        Way {
            passage: Passage::new(own, common),
            terms,
            open_call: None,
            faults: 0,
            forbidden_until: None,
        }
    }

    /// Reads the request again, under the policy that has replaced the one that it was read under.
    pub fn renew(
        &mut self,
        layer: &RateLimitLayer,
        request: &RequestView<'_>,
        endpoint_scope: Option<Scope>,
    ) -> Result<(), Error> {
        let (own, common, terms) = read(layer, request, endpoint_scope)?;
        self.passage.renew(own, common);
        self.terms = terms;
        Ok(())
    }

    pub fn host(&self) -> &Arc<Host> {
        self.passage.own().host()
    }

    /// Ready once the next attempt has been admitted.
    pub fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let watched = self.passage.own().on_poll(cx.waker());
        let cx = &mut Context::from_waker(watched.as_ref().unwrap_or(cx.waker()));
        self.passage.poll_turn(cx)
    }

    /// Returns false if the call must wait for another turn.
    pub fn depart(&mut self) -> bool {
        let may_leave = self.passage.depart();
        if may_leave && self.open_call.is_none() && self.terms.retries_errors {
            self.open_call = Some(OpenCall::new(self.host().clone()));
        }
        may_leave
    }

    /// Whether another attempt could go this way after this backoff, without failing the call.
    pub fn is_open_after(&self, backoff: Duration) -> bool {
        self.passage.own().retry_in(backoff).is_some()
    }
}

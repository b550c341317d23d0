//! One place that a call can go to: its host, or one endpoint of a failover.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use super::{
    reading::{self, AttemptRules},
    shared::RateLimitLayer,
};
use crate::{
    Error, RequestView,
    base::Time,
    model::Scope,
    pacer::RetryBudget,
    runtime::{Admission, Host, ReadRequest},
};

pub(super) struct Upstream {
    pub admission: Admission,
    pub rules: AttemptRules,
    open_call: Option<OpenCall>,
    /// How many of the attempts that went here ended in a fault.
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

impl Upstream {
    /// `endpoint_scope` is the scope of the request's endpoint, if that shares its host with others.
    pub fn new(
        layer: &RateLimitLayer,
        request: &RequestView<'_>,
        endpoint_scope: Option<Scope>,
    ) -> Result<Upstream, Error> {
        reading::request(layer, request, endpoint_scope).map(Upstream::of)
    }

    #[inline(always)]
    pub fn of((read, rules): (ReadRequest, AttemptRules)) -> Upstream {
        Upstream {
            admission: Admission::new(read),
            rules,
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
        let (read, rules) = reading::request(layer, request, endpoint_scope)?;
        self.rules = rules;
        self.admission.renew(read)
    }

    pub fn host(&self) -> &Arc<Host> {
        self.admission.host()
    }

    /// Ready once the next attempt has been admitted.
    pub fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let watched = self.admission.on_poll(cx.waker());
        let cx = &mut Context::from_waker(watched.as_ref().unwrap_or(cx.waker()));
        self.admission.poll_turn(cx)
    }

    /// Returns false if the call must wait for another turn.
    pub fn depart(&mut self) -> bool {
        let may_leave = self.admission.depart();
        if may_leave && self.open_call.is_none() && self.rules.retries_errors {
            self.open_call = Some(OpenCall::new(self.host().clone()));
        }
        may_leave
    }

    /// Whether another attempt could go here after this backoff, without failing the call.
    pub fn is_open_after(&self, backoff: Duration) -> bool {
        self.admission.retry_in(backoff).is_some()
    }
}

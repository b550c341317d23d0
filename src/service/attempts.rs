//! One call from its first attempt to its last: which host its responses speak for, and whether it goes again.

use std::sync::{Arc, atomic::Ordering};

use http::StatusCode;

use super::reading;
use crate::{
    Error, HoldCovers, MaxWait, Outcome, RateLimitLayer, Request, RequestView, Response,
    gate::{Host, Passage, Place, Setback},
    pace::{Answer, AnswerKind, Call, Excuse, Time},
    policy::{Target, host_name},
};

const DEFAULT_MAX_ATTEMPTS: u32 = 8;

pub(super) struct Attempts {
    passage: Passage,
    sent: u32,
    /// Attempts left, the one in flight included.
    attempts_left: u32,
    /// The request's URI names its host, so a last hop elsewhere is a redirect and not a base URI added beneath.
    is_absolute: bool,
    /// Whom the policy has a refusal of this request hold, if it says.
    covers: Option<HoldCovers>,
    /// The reset that the last attempt's 403 stated for an empty quota.
    forbidden_until: Option<Time>,
}

impl Attempts {
    pub fn new(layer: &RateLimitLayer, request: &RequestView<'_>) -> Result<Attempts, Error> {
        let host = layer
            .shared
            .gate
            .host_for(&reading::host(request, &layer.shared.default_host), request)?;
        let policy = &*host.policy;
        let call = reading::call(request, layer, policy);
        let max_wait = request
            .extension()
            .map(|MaxWait(max_wait)| *max_wait)
            .or(policy.max_wait);
        let attempts_left = policy.max_attempts.unwrap_or(DEFAULT_MAX_ATTEMPTS);
        let is_absolute = !request.target.authority.is_empty();
        let common = layer.shared.gate.common(&host)?.map(|common| {
            let accounts = reading::accounts(request, &common.policy);
            Place::new(
                common,
                Call {
                    accounts,
                    ..call.clone()
                },
                max_wait,
            )
        });
        Ok(Attempts {
            covers: policy.covers.as_ref().and_then(|covers| covers(request)),
            passage: Passage::new(Place::new(host, call, max_wait), common),
            sent: 0,
            attempts_left,
            is_absolute,
            forbidden_until: None,
        })
    }

    pub fn passage(&mut self) -> &mut Passage {
        &mut self.passage
    }

    fn host(&self) -> &Arc<Host> {
        self.passage.own().host()
    }

    /// A copy of the request that is about to leave, if another attempt may follow.
    pub fn spare<R: Request>(&self, layer: &RateLimitLayer, request: &R) -> Option<R> {
        (self.attempts_left > 1)
            .then(|| request.copy(&layer.shared.replay))
            .flatten()
    }

    /// Learns from a response. Returns whether to send `spare`; if not, the response is ready for the caller.
    pub fn on_response<R: Request, T: Response>(
        &mut self,
        layer: &RateLimitLayer,
        response: &mut T,
        spare: Option<&R>,
    ) -> bool {
        self.sent += 1;
        let other = response
            .last_hop()
            .and_then(|hop| self.other_host(layer, hop, spare));
        let host = other.as_ref().unwrap_or(self.host());
        let mut answer = Answer {
            is_last_attempt: self.attempts_left == 1,
            ..Answer::bare()
        };
        let cost = reading::answer(&response.view(), &host.policy, self.covers, &mut answer);
        self.tell_permission_from_limit(&mut answer);
        let setback = self.passage.on_answer(&answer, other.as_ref());
        let receipt = self.passage.receipt();
        if let Some((receipt, cost)) = receipt.as_ref().zip(cost) {
            receipt.correct(cost);
        }
        if let Some(setback) = setback {
            self.report(layer, other.as_ref(), response.view().status, setback);
            let is_safe =
                |spare: &R| self.is_safe_to_resend(&spare.view(), response.last_hop(), answer.kind);
            let may_retry = self.attempts_left > 1 && !answer.signals.forbids_retry;
            if let Some(wait) = setback
                .retry_in
                .filter(|_| may_retry && spare.is_none_or(is_safe))
            {
                let host = &*self.host().name;
                if spare.is_some_and(R::take_over) {
                    tracing::debug!(host, reason = "refusal", duration = ?wait, attempt = self.sent + 1, "retry");
                    self.prepare_retry(setback);
                    return true;
                }
                warn_of_lost_body(layer, host);
            }
            self.passage.own_mut().record_refusal();
        }
        if let Some(receipt) = receipt {
            response.extensions_mut().insert(receipt);
        }
        if setback.is_some() || self.sent > 1 || !self.passage.waited().is_zero() {
            let outcome = Outcome {
                attempts: self.sent,
                waited: self.passage.waited(),
                rate_limited: setback.is_some(),
            };
            response.extensions_mut().insert(outcome);
        }
        false
    }

    /// A server may state an empty quota in a 403 that is really for want of permission. That shows when the same
    /// answer comes again after the reset, and the answer is then no refusal.
    fn tell_permission_from_limit(&mut self, answer: &mut Answer) {
        let earlier = self.forbidden_until.take();
        if answer.status != StatusCode::FORBIDDEN || answer.signals.retry_after.is_some() {
            return;
        }
        let now = self.host().clock.now();
        self.forbidden_until = answer
            .signals
            .reset_of_empty_quotas()
            .map(|wait| now + wait);
        if self.forbidden_until.is_some() && earlier.is_some_and(|reset| reset <= now) {
            answer.kind = AnswerKind::Other;
        }
    }

    /// The host that answered, if a redirect beneath the layer led away from ours.
    fn other_host<R: Request>(
        &self,
        layer: &RateLimitLayer,
        hop: Target<'_>,
        spare: Option<&R>,
    ) -> Option<Arc<Host>> {
        let name = host_name::normalize(hop.scheme, hop.authority);
        if !self.is_absolute || name.is_empty() || *name == *self.host().name {
            return None;
        }
        let gate = &layer.shared.gate;
        spare
            .map_or_else(
                || gate.host(&name),
                |request| gate.host_for(&name, &request.view()),
            )
            .ok()
            .filter(|other| other.name != self.host().name)
    }

    /// After a redirect, the refusal is of a later hop: the first may well have been carried out.
    fn is_safe_to_resend(
        &self,
        request: &RequestView<'_>,
        last_hop: Option<Target<'_>>,
        kind: AnswerKind,
    ) -> bool {
        let asked = request.target;
        let was_redirected = last_hop.is_some_and(|hop| match self.is_absolute {
            true => {
                (hop.scheme, hop.path, hop.query) != (asked.scheme, asked.path, asked.query)
                    || host_name::normalize(hop.scheme, hop.authority)
                        != host_name::normalize(asked.scheme, asked.authority)
            }
            false => !hop.path.ends_with(asked.path) || hop.query != asked.query,
        });
        let was_not_carried_out =
            kind != AnswerKind::Unavailable || self.host().policy.retry_writes_on_503;
        request.is_idempotent() || was_not_carried_out && !was_redirected
    }

    /// Whether a refusal uses up one of the call's attempts. Where the user has set their number, every one does.
    fn uses_attempt(&self, setback: Setback) -> bool {
        let is_excused = match setback.refusal.excuse {
            Some(Excuse::EmptyQuota) => true,
            Some(Excuse::Outage) => self.passage.own().is_patient(),
            None => false,
        };
        !is_excused || self.host().policy.max_attempts.is_some()
    }

    fn prepare_retry(&mut self, setback: Setback) {
        self.attempts_left -= u32::from(self.uses_attempt(setback));
        self.passage.own_mut().back_off(setback.refusal.own_backoff);
    }

    fn report(
        &self,
        layer: &RateLimitLayer,
        other: Option<&Arc<Host>>,
        status: StatusCode,
        setback: Setback,
    ) {
        let (host, reason) = (&*other.unwrap_or(self.host()).name, status.as_str());
        let duration = setback
            .retry_in
            .or(setback.refusal.hold)
            .unwrap_or_default();
        tracing::debug!(host, reason, ?duration, attempt = self.sent, "refusal");
        if let Some(duration) = setback.refusal.hold {
            tracing::info!(host, reason, ?duration, "hold");
            layer
                .shared
                .gate
                .keeper()
                .into_iter()
                .for_each(|keeper| keeper.on_hold());
        }
    }
}

fn warn_of_lost_body(layer: &RateLimitLayer, host: &str) {
    if !layer.shared.warned_of_body.swap(true, Ordering::Relaxed) {
        tracing::warn!(
            host,
            reason = "body",
            "a refused call was not retried because its body cannot be sent again; wrap a stream in \
             `tower_pace::body::Recorded` with a large enough cap, or give the builder `replay_with`"
        );
    }
}

//! One call from its first attempt to its last: what each answer teaches, and which host it speaks for.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{Extensions, StatusCode};

use super::{
    course::Course,
    failover::Failover,
    reading,
    redirects::{Beneath, LastHop, Redirect, Sent},
    retry::{self, Again},
    way::{self, Way},
};
use crate::{
    BoxError, Error, Fault, Outcome, RateLimitLayer, Request, Response,
    body::StreamLink,
    model::{Answer, AnswerKind},
    runtime::{Host, Passage, Setback},
};

pub(super) struct Attempts {
    pub(super) course: Course,
    /// These stand for the request's own, where a client keeps them apart from it.
    pub(super) extensions: Option<Extensions>,
    /// The attempts that have ended, and how many of those count toward `max_attempts`.
    pub(super) ended: u32,
    pub(super) used: u32,
    /// The URL of the last attempt, if no copy of its request was kept.
    url: String,
    /// The call has been sent again because its connection was lost.
    pub(super) has_reconnected: bool,
    /// The user's hook has been told of the present wait.
    has_told_of_wait: bool,
}

impl Attempts {
    /// Reads the request. The result is large, so it is made in `slot`, and the constructors of its parts are inlined.
    pub fn begin<'a, R: Request>(
        slot: &'a mut Option<Attempts>,
        layer: &RateLimitLayer,
        request: &mut R,
        extensions: Option<Extensions>,
    ) -> Result<&'a mut Attempts, Error> {
        let view = reading::view(request, extensions.as_ref());
        let shared = &*layer.shared;
        let hop = shared.next_hops.take(&view, shared);
        let attempts = match Failover::of(layer, request, extensions.as_ref(), hop)? {
            Some(failover) => {
                let course = Course::Failover(failover);
                slot.insert(Attempts::on(course, extensions))
            }
            None => {
                let view = reading::view(request, extensions.as_ref());
                let readings = way::read(layer, &view, None)?;
                slot.get_or_insert_with(|| {
                    Attempts::on(Course::Direct(Way::of(readings)), extensions)
                })
            }
        };
        if let Some(hop) = hop {
            attempts.course.delay(hop.not_before - shared.gate.now())?;
        }
        Ok(attempts)
    }

    #[inline(always)]
    fn on(course: Course, extensions: Option<Extensions>) -> Attempts {
        Attempts {
            course,
            extensions,
            ended: 0,
            used: 0,
            url: String::new(),
            has_reconnected: false,
            has_told_of_wait: false,
        }
    }

    pub fn passage(&mut self) -> &mut Passage {
        &mut self.course.way_mut().passage
    }

    pub(super) fn host(&self) -> &Arc<Host> {
        self.course.way().host()
    }

    /// Whether another attempt may follow the present one.
    pub(super) fn has_attempts_left(&self) -> bool {
        self.used + 1 < self.course.way().terms.max_attempts
    }

    /// Ready once the next attempt has been admitted under the present policy.
    pub fn poll_turn<R: Request>(
        &mut self,
        layer: &RateLimitLayer,
        request: &mut R,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        loop {
            if self.course.is_outdated() {
                self.course
                    .renew(layer, request, self.extensions.as_ref())?;
            }
            match self.course.poll_turn(cx) {
                _ if self.course.is_outdated() => {}
                Poll::Pending => {
                    self.tell_of_long_wait(layer);
                    return Poll::Pending;
                }
                turn => return turn,
            }
        }
    }

    fn tell_of_long_wait(&mut self, layer: &RateLimitLayer) {
        if let Some(hook) = layer
            .shared
            .long_wait
            .as_ref()
            .filter(|_| !self.has_told_of_wait)
            && let Ok(Some(wait)) = self.course.expected_wait()
            && wait.duration() >= hook.at_least
        {
            self.has_told_of_wait = true;
            (hook.tell)(&wait);
        }
    }

    /// Returns false if the call must wait for another turn.
    pub fn depart<R: Request>(&mut self, request: &mut R) -> bool {
        let may_leave = self.course.depart(request);
        self.has_told_of_wait &= !may_leave;
        may_leave
    }

    /// A copy of the request that is about to leave, if another attempt may follow.
    pub fn spare<R: Request>(&mut self, layer: &RateLimitLayer, request: &R) -> Option<R> {
        let spare = (self.has_attempts_left())
            .then(|| request.copy(&layer.shared.replay))
            .flatten();
        if spare.is_none() {
            self.url = request.view().target.to_url();
        }
        spare
    }

    fn sent<'a, R: Request>(&'a self, spare: Option<&'a R>) -> Sent<'a> {
        match spare {
            Some(spare) => Sent::Request(reading::view(spare, self.extensions.as_ref())),
            None => Sent::Url(&self.url),
        }
    }

    /// The inner service failed the attempt. Returns whether to send `spare`.
    pub fn on_error<R: Request>(&mut self, error: &BoxError, spare: Option<&R>) -> bool {
        self.ended += 1;
        let is_fault = retry::is_transport(&**error);
        if is_fault {
            self.passage().own_mut().on_failure();
        }
        self.passage().leave();
        if !is_fault {
            return false;
        }
        self.course.on_attempt_over(true);
        // An error does not say which hop it came from.
        let again = Again {
            spare,
            is_later_hop: false,
        };
        self.retry_fault(again, Fault::Transport(&**error), None)
            || retry::is_lost_connection(&**error) && self.reconnect(spare)
    }

    /// Learns from a response. Returns whether to send `spare`; if not, the response is ready for the caller.
    pub fn on_response<R: Request, T: Response>(
        &mut self,
        layer: &RateLimitLayer,
        response: &mut T,
        spare: Option<&R>,
    ) -> bool {
        self.ended += 1;
        let body = response.extensions_mut().remove::<StreamLink>();
        let view = response.view();
        let last_hop = (response.last_hop()).filter(|_| layer.beneath != Beneath::NoRedirects);
        let (mut answer, mut elsewhere) = (Answer::bare(), None);
        match last_hop.and_then(|url| LastHop::read(url, self.sent(spare), self.host(), layer)) {
            Some(LastHop::OtherRoute(route)) => answer.redirected_to = Some(Box::new(route)),
            Some(LastHop::OtherHost(hop)) => elsewhere = Some(hop),
            None => {}
        }
        let other = elsewhere.as_ref().map(|elsewhere| &elsewhere.host);
        let policy = other.unwrap_or(self.host()).policy();
        let mut terms = self.course.way().terms;
        if other.is_some() {
            terms.usual_covers = policy.hold_covers;
        }
        answer.is_last_attempt = !self.has_attempts_left();
        let cost = reading::answer(&view, &policy, terms, &mut answer);
        self.tell_permission_from_limit(&mut answer);
        answer.is_stream = body.is_some() && !answer.kind.is_refusal();

        let setback = self.passage().on_answer(&answer, elsewhere.as_deref());
        if let Some((body, place)) = body.zip(self.passage().own_mut().take_stream()) {
            body.hand_over(place);
        }
        let receipt = self.passage().receipt();
        if let Some((receipt, cost)) = receipt.as_ref().zip(cost) {
            receipt.correct(cost);
        }
        let is_fault = setback.is_none() && retry::is_transient(view.status);
        self.course.on_attempt_over(is_fault);

        let may_retry = !answer.signals.forbids_retry;
        let is_later_hop = (setback.is_some() || is_fault)
            && spare.zip(last_hop).is_some_and(|(spare, hop)| {
                let default_host = &layer.shared.default_host;
                (layer.beneath).may_have_redirected(&spare.view(), &view, hop, default_host)
            });
        let again = Again {
            spare,
            is_later_hop,
        };
        if let Some(setback) = setback {
            self.report(layer, other, view.status, setback);
            if may_retry && self.retry_refusal(layer, again, answer.kind, setback) {
                return true;
            }
            self.passage().own_mut().record_refusal();
        } else if is_fault
            && may_retry
            && self.retry_fault(again, Fault::Response(view), answer.signals.retry_after)
        {
            return true;
        }

        if view.status.is_redirection() {
            let wait = answer.signals.retry_after.unwrap_or_default();
            let redirect = Redirect {
                sent: self.sent(spare),
                from_endpoint: self.course.endpoint(),
                wait: wait.min(policy.rules.max_hold),
            };
            redirect.bind_next_hop(response.headers_mut(), &layer.shared);
        }
        if let Some(receipt) = receipt {
            response.extensions_mut().insert(receipt);
        }
        let waited = self.passage().waited();
        if setback.is_some() || self.ended > 1 || !waited.is_zero() {
            let outcome = Outcome {
                attempts: self.ended,
                waited,
                rate_limited: setback.is_some(),
            };
            response.extensions_mut().insert(outcome);
        }
        false
    }

    /// A server may state an empty quota in a 403 that is really for want of permission. That shows when the same
    /// answer comes again after the reset, and the answer is then no refusal.
    fn tell_permission_from_limit(&mut self, answer: &mut Answer) {
        let way = self.course.way_mut();
        let earlier = way.forbidden_until.take();
        if answer.status != StatusCode::FORBIDDEN || answer.signals.retry_after.is_some() {
            return;
        }
        let now = way.host().clock.now();
        way.forbidden_until = answer
            .signals
            .reset_of_empty_quotas()
            .map(|wait| now + wait);
        if way.forbidden_until.is_some() && earlier.is_some_and(|reset| reset <= now) {
            answer.kind = AnswerKind::Other;
        }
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
        tracing::debug!(host, reason, ?duration, attempt = self.ended, "refusal");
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

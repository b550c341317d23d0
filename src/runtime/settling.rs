//! What becomes of a call at its host once its attempt has been answered.

use std::{sync::Arc, time::Duration};

use super::{
    admission::{Admission, Stage},
    host::{Flush, Host, Locked},
    receipt::Receipt,
    stream::OpenStream,
};
use crate::{
    limits::Reservation,
    model::{Answer, Call},
    pacer::Refusal,
};

/// What a refusal means for the call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setback {
    pub refusal: Refusal,
    /// The least wait before a retry, or `None` if that would fail the call.
    pub retry_in: Option<Duration>,
}

/// The last hop of a call that was redirected to another host beneath the layer.
pub(crate) struct Elsewhere {
    pub host: Arc<Host>,
    pub call: Call,
}

/// What an answer leaves the call with. Most leave nothing.
#[derive(Default)]
pub(crate) struct Settled {
    /// Set if the answer is a refusal.
    pub setback: Option<Setback>,
    /// The means to correct what the attempt was charged, if that was an estimate.
    pub receipt: Option<Receipt>,
    /// The place that its body keeps.
    pub stream: Option<OpenStream>,
    /// The caller should have the response only once this has resolved. A worker with nothing else to do may exit then, and
    /// others who share its store would wait for a call that they take to be still in flight.
    pub recording: Option<Flush>,
}

impl Admission {
    #[inline]
    pub fn on_answer(&mut self, answer: &Answer) -> Settled {
        let (mut settled, call) = (Settled::default(), &self.call);
        let Some(permit) = &self.permit else {
            return settled;
        };
        let mut host = self.host.lock();
        let now = host.now;
        self.stage = Stage::Outside;
        let was_scout = host.host.store.is_some()
            && (permit.is_scout() || host.inner.pacer.is_scouting(call.scope));
        let refusal = if host.inner.holders.release(call.history.order) {
            let inner = &mut *host.inner;
            inner.totals.in_flight -= 1;
            inner.totals.sent += 1;
            inner.last_used = now;
            inner.pacer.on_answer(call, permit, answer, now)
        } else {
            host.enter(call.scope);
            host.inner.pacer.on_late_answer(call, answer, now)
        };
        if let Some(reservation) = Reservation::of(call, permit, now) {
            settled.receipt = Some(Receipt::new(&mut host, call.scope, reservation));
        }
        if answer.is_stream {
            settled.stream = Some(OpenStream::new(&mut host, permit));
        }
        host.on_answered(call, refusal.is_some());
        if host.host.store.is_some()
            && host.calls() == 0
            && (was_scout || host.inner.totals.sent == 1 || self.is_capped())
        {
            settled.recording = host.flush(false);
        }

        if let Some(refusal) = refusal {
            self.call.history = refusal.history;
            (self.call.costs)
                .retain(|(unit, _)| answer.needs.iter().all(|(needed, _)| needed != unit));
            self.call.costs.extend_from_slice(&answer.needs);
            let retry_in = self.wait_after_refusal(&self.call, &host, &refusal);
            settled.setback = Some(Setback { refusal, retry_in });
        }
        settled
    }

    /// The call was redirected beneath the layer, and another host gave the answer.
    pub fn on_answer_from(&mut self, hop: &Elsewhere, answer: &Answer) -> Settled {
        let departed = self.permit.as_ref().map(|permit| permit.departed);
        let took = departed.map_or(Duration::ZERO, |departed| {
            self.host.clock().now() - departed
        });
        let mut settled = self.on_answer(&Answer {
            is_stream: answer.is_stream,
            ..Answer::bare()
        });
        let mut other = hop.host.lock();
        let now = other.now;
        other.enter(hop.call.scope);
        other.inner.totals.sent += 1;
        let refusal = other
            .inner
            .pacer
            .on_uninvited_answer(&hop.call, took, answer, now);
        other.on_answered(&hop.call, refusal.is_some());
        // The retry will not queue at the other host, so it sits out that hold alone.
        settled.setback = refusal.map(|mut refusal| {
            let retry_in = self.wait_after_refusal(&hop.call, &other, &refusal);
            refusal.own_backoff = retry_in.unwrap_or_default();
            Setback { refusal, retry_in }
        });
        settled
    }

    /// The least wait before another attempt that follows this backoff, or `None` if that would fail the call.
    pub fn retry_in(&self, backoff: Duration) -> Option<Duration> {
        let mut host = self.host.lock();
        host.enter(self.call.scope);
        self.wait_before_retry(&self.call, &host, backoff)
    }

    fn wait_after_refusal(
        &self,
        call: &Call,
        host: &Locked<'_>,
        refusal: &Refusal,
    ) -> Option<Duration> {
        self.wait_before_retry(call, host, refusal.own_backoff)
            .filter(|_| !refusal.is_final)
    }

    fn wait_before_retry(
        &self,
        call: &Call,
        host: &Locked<'_>,
        backoff: Duration,
    ) -> Option<Duration> {
        let wait = host.inner.pacer.decide(call, host.now).ok()?;
        Some(backoff.max(wait.at_least - host.now)).filter(|wait| *wait <= self.wait_left())
    }
}

impl Locked<'_> {
    #[inline]
    fn on_answered(&mut self, call: &Call, is_refusal: bool) {
        if is_refusal {
            self.inner.totals.refused += 1;
            self.host.metrics.on_refused();
        }
        self.dispatch();
        self.host.metrics.on_credit(&self.inner.pacer, call.scope);
    }
}

//! What becomes of a place once its attempt has been answered.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use super::{Place, Stage, release};
use crate::{
    model::{Answer, Call},
    pacer::Refusal,
    runtime::{Host, Locked, OpenStream, receipt::OpenReservation},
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

impl Place {
    /// `None` unless the answer is a refusal.
    pub fn on_answer(&mut self, answer: &Answer) -> Option<Setback> {
        let holder = self.holder();
        // Dropping a reservation locks the host.
        self.reservation = None;
        let permit = self.permit.as_mut()?;
        let mut host = self.host.lock();
        let was_scouting = host.state().is_scouting();
        let refusal = match release(&mut host, holder) {
            true => host.on_answer(&self.call, permit, answer),
            false => host.on_late_answer(&self.call, permit, answer),
        };
        self.stage = Stage::Outside;
        let reservation = permit.reservation(&self.call, host.now);
        self.reservation =
            reservation.map(|reservation| Box::new(OpenReservation::new(&mut host, reservation)));
        if answer.is_stream {
            self.stream = Some(Box::new(OpenStream::new(&mut host)));
        }
        if host.must_be_heard(|| was_scouting || permit.is_scout()) {
            self.recording = host.flush();
        }
        host.dispatch();
        let refusal = refusal?;
        self.call.history = refusal.history;
        self.call
            .costs
            .retain(|(unit, _)| answer.needs.iter().all(|(needed, _)| needed != unit));
        self.call.costs.extend_from_slice(&answer.needs);
        Some(Setback {
            refusal,
            retry_in: self.wait_after_refusal(&self.call, &host, &refusal),
        })
    }

    /// The call was redirected beneath the layer, and another host gave the answer.
    pub fn on_answer_from(&mut self, hop: &Elsewhere, answer: &Answer) -> Option<Setback> {
        let permit = self.permit.as_ref()?;
        let took = self.host.lock().now - permit.departed();
        self.on_answer(&Answer {
            is_stream: answer.is_stream,
            ..Answer::bare()
        });
        let mut other = hop.host.lock();
        let refusal = other.on_redirected_answer(&hop.call, took, answer);
        other.dispatch();
        // The retry will not queue at the other host, so it sits out that hold alone.
        let mut refusal = refusal?;
        let retry_in = self.wait_after_refusal(&hop.call, &other, &refusal);
        refusal.own_backoff = retry_in.unwrap_or_default();
        Some(Setback { refusal, retry_in })
    }

    /// The call's last attempt ended in a fault.
    pub fn note_fault(&mut self) {
        self.call.history.has_failed = true;
    }

    /// The least wait before another attempt that follows this backoff, or `None` if that would fail the call.
    pub fn retry_in(&self, backoff: Duration) -> Option<Duration> {
        self.wait_before_retry(&self.call, &self.host.lock(), backoff)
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
        let now = host.now;
        let wait = host
            .inner
            .state
            .check(call, &host.inner.policy.rules, now)
            .ok()?;
        Some(backoff.max(wait.at_least - now)).filter(|wait| *wait <= self.wait_left())
    }

    /// Makes the response wait until a shared store has heard of the refusal, since a
    /// worker may exit as soon as it has its response.
    pub fn record_refusal(&mut self) {
        self.recording = self.host.lock().flush();
    }

    /// Ready once a shared store has heard of the last answer, if other workers would be kept waiting without it.
    pub(in crate::runtime) fn poll_recorded(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(recording) = &mut self.recording {
            let _stored_or_not = ready!(recording.as_mut().poll(cx));
            self.recording = None;
        }
        Poll::Ready(())
    }
}

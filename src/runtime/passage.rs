//! The places that a call has at one host: one at the host or at its scope, and under a policy with scopes a second
//! at the host's *common* entry.
//!
//! The common entry has what all scopes share: the scouts, streak and backoff of a hold, and the written limits that
//! go across scopes. While it has nothing to say, calls go round it, so that scopes do not contend for one queue.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use super::{Elsewhere, ExpectedWait, Host, Place, Reading, Receipt, Setback};
use crate::{Error, HoldCovers, base::Time, model::Answer};

pub(crate) struct Passage {
    own: Place,
    common: Option<Box<Place>>,
}

impl Passage {
    #[inline(always)]
    pub fn new(own: Reading, common: Option<Box<Reading>>) -> Passage {
        let common = common.map(|common| Box::new(Place::new(*common)));
        Passage {
            own: Place::new(own),
            common,
        }
    }

    /// Whether the policy has been replaced since the request was read.
    pub fn is_outdated(&self) -> bool {
        self.own.is_outdated()
            || self
                .common
                .as_ref()
                .is_some_and(|common| common.is_outdated())
    }

    /// Goes on with new readings of the request.
    pub fn renew(&mut self, own: Reading, common: Option<Box<Reading>>) {
        self.own.renew(own);
        match (&mut self.common, common.map(|common| *common)) {
            (Some(place), Some(reading)) => place.renew(reading),
            (place, reading) => *place = reading.map(Place::new).map(Box::new),
        }
    }

    /// How long the call is expected to wait from now, or why it would fail. `None` if it need not wait.
    pub fn expected_wait(&self) -> Result<Option<ExpectedWait>, Error> {
        let common = self
            .common
            .as_ref()
            .filter(|common| has_a_say(common.host()));
        let common = common.map(|common| common.expected_wait()).transpose()?;
        let waits = self
            .own
            .expected_wait()?
            .into_iter()
            .chain(common.flatten());
        Ok(waits.max_by_key(ExpectedWait::duration))
    }

    /// Frees both places. An attempt in flight is taken to have ended without an answer.
    pub fn leave(&mut self) {
        self.own.leave();
        self.common.iter_mut().for_each(|common| common.leave());
    }

    /// The call has waited this long in all, here or at other endpoints, and now begins to wait for its next attempt.
    pub fn resume(&mut self, waited: Duration) {
        self.own.resume(waited);
        self.common
            .iter_mut()
            .for_each(|common| common.resume(Duration::ZERO));
    }

    /// The place at the call's own host or scope.
    pub fn own(&self) -> &Place {
        &self.own
    }

    pub fn own_mut(&mut self) -> &mut Place {
        &mut self.own
    }

    pub fn waited(&self) -> Duration {
        self.own.waited()
            + self
                .common
                .as_ref()
                .map_or(Duration::ZERO, |common| common.waited())
    }

    /// Ready once the next attempt has been admitted at both places.
    pub fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let (own, Some(common)) = (&mut self.own, &mut self.common) else {
            return self.own.poll_turn(cx);
        };
        if common.is_queued() {
            ready!(poll_common(own, common, cx))?;
        }
        own.set_waited_elsewhere(common.waited());
        if own.poll_turn(cx)?.is_pending() {
            // Other scopes must not wait for a turn that this call cannot use.
            if own.is_blocked() {
                common.give_back();
            }
            common.on_delay();
            return Poll::Pending;
        }
        if common.is_outside() && has_a_say(common.host()) {
            return poll_common(own, common, cx);
        }
        Poll::Ready(Ok(()))
    }

    /// The inner service was not ready at once, so the departure needs confirming.
    pub fn on_delay(&mut self) {
        self.own.on_delay();
        self.common.iter_mut().for_each(|common| common.on_delay());
    }

    /// Returns false if the call must wait for another turn.
    pub fn depart(&mut self) -> bool {
        let Some(common) = self.common.as_mut().filter(|common| !common.is_outside()) else {
            return self.own.depart();
        };
        let may_leave = common.depart() && self.own.depart();
        if !may_leave {
            common.give_back();
        }
        may_leave
    }

    /// `other` is the hop that gave the answer, if the call was redirected to another host. `None` is returned
    /// unless the answer is a refusal.
    pub fn on_answer(&mut self, answer: &Answer, other: Option<&Elsewhere>) -> Option<Setback> {
        let holds_host =
            other.is_none() && answer.kind.is_refusal() && answer.covers == HoldCovers::Host;
        // The common entry is told first. Otherwise it would take this refusal for part of a hold that has already
        // begun, and its backoff would not grow.
        let common = self.common.as_mut().filter(|common| !common.is_outside());
        let common_hold = common.and_then(|common| {
            let shared = if holds_host {
                answer.without_quotas()
            } else {
                Answer::bare()
            };
            common.on_answer(&shared)?.refusal.hold
        });
        let mut setback = match other {
            Some(other) => self.own.on_answer_from(other, answer),
            None => self.own.on_answer(answer),
        };
        if let Some(setback) = &mut setback {
            setback.refusal.hold = setback.refusal.hold.max(common_hold);
        }
        // A call that went round the common entry tells it of the hold, so that one scout ends it for all scopes.
        if let Some(common) = self.common.as_ref().filter(|_| holds_host) {
            let until = self.own.host().lock().held_until();
            common.host().lock().hold_until(until);
        }
        setback
    }

    /// Ready once a shared store has heard what it must before the caller has the response.
    pub fn poll_recorded(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        ready!(self.own.poll_recorded(cx));
        self.common
            .as_mut()
            .map_or(Poll::Ready(()), |common| common.poll_recorded(cx))
    }

    /// The means to correct what the last attempt was charged, if that was an estimate.
    pub fn receipt(&mut self) -> Option<Receipt> {
        let common = self
            .common
            .as_mut()
            .and_then(|common| common.take_reservation());
        match [self.own.take_reservation(), common] {
            [None, None] => None,
            reservations => Some(Receipt::of(
                reservations
                    .into_iter()
                    .flatten()
                    .map(|reservation| *reservation)
                    .collect(),
            )),
        }
    }
}

fn has_a_say(common: &Arc<Host>) -> bool {
    let locked = common.lock();
    // Where refusals hold only their scope, one scope's first call is no scout for another's.
    let needs_scout = locked.state().is_scouting()
        && (common.shares_holds() || locked.state().held_until() > Time::PAST);
    needs_scout || !locked.inner.policy.rules.limits.is_empty()
}

fn poll_common(
    own: &mut Place,
    common: &mut Place,
    cx: &mut Context<'_>,
) -> Poll<Result<(), Error>> {
    common.set_waited_elsewhere(own.waited());
    let turn = common.poll_turn(cx);
    if turn.is_pending() {
        own.on_delay();
        // A scout that waits here would look to its scope like one that the host is slow to answer, and more and
        // more would follow it.
        if common.is_blocked() && !own.is_outside() && own.host().lock().state().is_scouting() {
            own.give_back();
        }
    }
    turn
}

//! The seam to a store that several workers share.
//!
//! While such a store is in reach it admits the calls, and the host's state here is a copy: the last stored state
//! that this worker saw, with its later steps applied.

use std::{any::Any, fmt, sync::Arc, time::Duration};

use super::{Flush, Host, Locked, Plan};
use crate::{
    error::Failure,
    pace::{Answer, Bill, Call, Costs, Rules, State, Ticket, Time},
};

/// One host's link to a shared store. Every method is called with the host locked.
pub(crate) trait Sharing: Any + fmt::Debug + Send {
    fn reach(&self) -> Reach;

    /// Something happened here that the store must hear of.
    fn record(&mut self, step: Step);

    /// The host's state or queue changed.
    fn on_change(&mut self, host: &Arc<Host>, has_waiters: bool);

    /// The user reset the host.
    fn on_reset(&mut self);

    /// Resolves once the store has every step so far. `None` if it has them already.
    fn flush(&mut self) -> Option<Flush>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// No task talks to the store for this host, so nobody knows. The next change starts one.
    Unknown,
    Within,
    /// The worker goes on with its share of the budget, unless its policy requires the store.
    Lost,
}

/// Something that happened here and is not stored yet.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "most steps are answers")]
pub(crate) enum Step {
    Departure {
        ticket: Ticket,
        at: Time,
    },
    NoAnswer {
        ticket: Ticket,
        has_left: bool,
    },
    Answer {
        call: Call,
        ticket: Ticket,
        answer: Answer,
        at: Time,
    },
    Correction {
        bill: Bill,
        costs: Costs,
    },
    Uninvited {
        call: Call,
        took: Duration,
        answer: Answer,
        at: Time,
    },
}

impl Step {
    /// Takes the step again, on a newer copy of the state.
    pub fn replay(&self, state: &mut State, rules: &Rules, now: Time) {
        match self {
            Step::Departure { ticket, at } => {
                state.on_departure(&mut ticket.clone(), rules, now.min(*at));
            }
            Step::NoAnswer { ticket, has_left } => {
                state.on_no_answer(ticket, *has_left, rules, now)
            }
            Step::Answer {
                call,
                ticket,
                answer,
                at,
            } => {
                state.on_answer(call, ticket, answer, rules, now.min(*at));
            }
            Step::Correction { bill, costs } => state.correct(bill, costs, rules, now),
            Step::Uninvited {
                call,
                took,
                answer,
                at,
            } => {
                state.on_uninvited_answer(call, *took, answer, rules, now.min(*at));
            }
        }
    }
}

/// The steps that a shared store takes, and those that tell it of changes.
impl Locked<'_> {
    pub fn share_through(&mut self, sharing: Box<dyn Sharing>) {
        self.inner.sharing = Some(sharing);
    }

    /// What [`share_through`](Self::share_through) was given, if it is an `S`.
    pub fn sharing<S: Sharing>(&mut self) -> Option<&mut S> {
        (self.inner.sharing.as_deref_mut()? as &mut dyn Any).downcast_mut()
    }

    pub(super) fn record(&mut self, step: impl FnOnce() -> Step) {
        if let Some(sharing) = &mut self.inner.sharing {
            sharing.record(step());
        }
    }

    pub(super) fn tell_store(&mut self) {
        let inner = &mut *self.inner;
        let Some(sharing) = &mut inner.sharing else {
            return;
        };
        match sharing.reach() {
            Reach::Lost if self.host.policy.require_store => {
                inner
                    .queue
                    .fail_all(Failure::StoreUnavailable, &mut self.wakes.0);
            }
            Reach::Lost => inner.state.set_in_flight(inner.totals.in_flight),
            Reach::Unknown | Reach::Within => sharing.on_change(self.host, inner.queue.len() > 0),
        }
    }

    /// Resolves once a shared store has everything so far. `None` if it has already, or there is none.
    pub fn flush(&mut self) -> Option<Flush> {
        let flush = self.inner.sharing.as_mut()?.flush()?;
        self.tell_store();
        Some(flush)
    }

    /// The task that talks to the store has ended. This wakes a waiter, if there is one, which starts another.
    pub fn on_store_task_gone(&mut self) {
        self.inner.timekeeper = None;
        self.keep_time();
    }

    /// This worker's calls in flight, and its calls that wait.
    pub fn load(&self) -> (u32, usize) {
        (self.inner.totals.in_flight, self.inner.queue.len())
    }

    pub fn set_skew(&mut self, skew: i64) {
        self.inner.skew = skew;
        self.now.skew = skew;
    }

    /// Plans the queue on a copy of the state, admitting at most `max_admitted` calls.
    pub fn plan(&self, state: &mut State, max_admitted: u32) -> Plan {
        self.inner.queue.plan(
            state,
            &self.host.policy.rules,
            self.now,
            max_admitted,
            self.inner.open_bills > 0,
        )
    }

    /// Acts on a plan that the store has accepted.
    pub fn carry_out(&mut self, plan: Plan) {
        self.inner.next_plan = Time::NEVER;
        for ticket in self.apply(plan) {
            self.on_no_answer(&ticket, false);
        }
        self.host
            .metrics
            .on_change(self.inner.queue.len(), &self.inner.state);
    }
}

//! A host whose state is shared: the local state is a copy, and a task admits calls by swapping the stored one.
//!
//! The copy is always the last stored state that this worker saw, with its journal of later steps applied.

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::sync::{Notify, oneshot};

use super::{Host, host::Locked, queue::Plan};
use crate::{
    Policy,
    error::Failure,
    pace::{Answer, Call, Rules, State, Ticket, Time},
};

/// Starts the task that keeps a host in step with the store.
pub(crate) trait Spawn: std::fmt::Debug + Send + Sync {
    /// The task keeps `alive` for as long as it exists. This is called with the host locked, and does nothing
    /// outside a runtime.
    fn spawn(self: Arc<Self>, host: Arc<Host>, alive: Arc<()>);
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
    Uninvited {
        call: Call,
        took: Duration,
        answer: Answer,
        at: Time,
    },
}

impl Step {
    pub fn replay(&self, state: &mut State, rules: &Rules, now: Time) {
        match self {
            Step::Departure { ticket, at } => {
                state.on_departure(&mut ticket.clone(), rules, now.min(*at));
            }
            Step::NoAnswer { ticket, has_left } => state.on_no_answer(ticket, *has_left, rules),
            Step::Answer {
                call,
                ticket,
                answer,
                at,
            } => {
                state.on_answer(call, ticket, answer, rules, now.min(*at));
            }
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

pub(crate) type Flushed = oneshot::Sender<io::Result<()>>;

#[derive(Debug)]
pub(crate) struct Replica {
    store: Arc<dyn Spawn>,
    driver: Weak<()>,
    pub wake: Arc<Notify>,
    /// Bounded by the calls in flight.
    pub journal: Vec<Step>,
    /// When the store went out of reach, by the local clock.
    pub alone_since: Option<Time>,
    pub wants_reset: bool,
    pub flushes: Vec<Flushed>,
    /// What the last task knew, for the next.
    pub notes: Option<Box<dyn std::any::Any + Send>>,
}

impl Replica {
    pub(super) fn is_driven(&self) -> bool {
        self.driver.strong_count() > 0
    }

    pub(super) fn is_following(&self, policy: &Policy) -> bool {
        // With no task running, nobody knows whether the store is still out of reach.
        self.alone_since.is_none() || !self.is_driven() || policy.require_store
    }
}

impl Locked<'_> {
    pub fn share_through(&mut self, store: Arc<dyn Spawn>) {
        self.inner.replica = Some(Box::new(Replica {
            store,
            driver: Weak::new(),
            wake: Arc::default(),
            journal: Vec::new(),
            alone_since: None,
            wants_reset: false,
            flushes: Vec::new(),
            notes: None,
        }));
    }

    pub(super) fn record(&mut self, step: impl FnOnce() -> Step) {
        if let Some(replica) = self
            .inner
            .replica
            .as_mut()
            .filter(|replica| replica.alone_since.is_none())
        {
            replica.journal.push(step());
        }
    }

    pub(super) fn reset_replica(&mut self) {
        if let Some(replica) = &mut self.inner.replica {
            replica.journal.clear();
            replica.wants_reset = true;
        }
    }

    /// Resolves once the store has everything so far. `None` if it has already.
    pub fn flush(&mut self) -> Option<oneshot::Receiver<io::Result<()>>> {
        let replica = self.inner.replica.as_mut()?;
        let (sender, receiver) = oneshot::channel();
        if replica.alone_since.is_some() {
            sender
                .send(Err(io::Error::other("Redis is out of reach")))
                .ok()?;
        } else if replica.journal.is_empty() && !replica.wants_reset {
            return None;
        } else {
            replica.flushes.push(sender);
            self.wake_replica();
        }
        Some(receiver)
    }

    pub(super) fn wake_replica(&mut self) {
        let inner = &mut *self.inner;
        let Some(replica) = &mut inner.replica else {
            return;
        };
        if !replica.is_driven() {
            if inner.queue.len() > 0 || !replica.journal.is_empty() || replica.wants_reset {
                let alive = Arc::new(());
                replica.driver = Arc::downgrade(&alive);
                replica.store.clone().spawn(self.host.clone(), alive);
            }
        } else if replica.alone_since.is_none() {
            replica.wake.notify_one();
        } else if self.host.policy.require_store {
            inner
                .queue
                .fail_all(Failure::StoreUnavailable, &mut self.wakes.0);
        } else {
            inner.state.set_in_flight(inner.totals.in_flight);
        }
    }

    /// The task has ended. If calls still wait, one of them starts another.
    pub fn on_driver_gone(&mut self) {
        if let Some(replica) = &mut self.inner.replica {
            replica.driver = Weak::new();
            replica.flushes.clear();
        }
        self.inner.timekeeper = None;
        self.keep_time();
    }

    /// This worker's calls in flight, and its calls that wait.
    pub fn load(&self) -> (u32, usize) {
        (self.inner.totals.in_flight, self.inner.queue.len())
    }

    pub fn set_skew(&mut self, skew: i64) {
        (self.inner.skew, self.now.skew) = (skew, skew);
    }

    pub fn plan(&self, state: &mut State, allowance: u32) -> Plan {
        self.inner
            .queue
            .plan(state, &self.host.policy.rules, self.now, allowance)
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

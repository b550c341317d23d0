//! One host's rules: plain data, with no I/O, clock or lock.
//!
//! [`State::check`] says when a call may go, [`State::on_send`] gives it a ticket, and the ticket comes back
//! through [`State::on_answer`] or [`State::on_no_answer`]. Every step depends only on its arguments, so it can
//! be repeated on a newer copy of the state.

mod budget;
mod call;
mod discovery;
#[cfg(feature = "redis")]
mod fleet;
mod hold;
mod log;
#[cfg(feature = "file")]
mod memory;
#[cfg(test)]
mod properties;
mod refusal;
mod rules;
mod time;
mod timing;
mod view;
mod wait;
mod written;

use std::time::Duration;

#[cfg(feature = "file")]
pub(crate) use self::memory::Memory;
pub use self::rules::Pacing;
use self::{
    budget::{Budget, Context, Observation},
    call::Mark,
    discovery::{Discovery, Traffic},
    hold::{Blame, Hold},
    timing::Timing,
    wait::WHOLE_HOST,
    written::Written,
};
pub(crate) use self::{
    call::{Answer, AnswerKind, Call, Costs, History, MAX_AMOUNT, Ticket},
    refusal::Refusal,
    rules::{Rules, WrittenLimit},
    time::Time,
    view::QuotaView,
    wait::{Claims, Denial, Reason, Wait},
};

#[derive(Clone, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct State {
    /// Tickets of another generation are not counted in this state.
    generation: u32,
    next_seq: u64,
    /// Tickets before this are from before a reset: they are in flight, but teach nothing.
    first_seq: u64,
    in_flight: u32,
    /// The number of workers that each pace themselves because they cannot share this state.
    share: u32,
    /// When the last call was admitted, and the one before it.
    last_sent: Time,
    sent_before: Time,
    /// The last call whose departure was confirmed.
    last_left: Mark,
    /// The gap that the host asks for in its robots.txt.
    asked_gap: Duration,
    timing: Timing,
    hold: Hold,
    discovery: Discovery,
    budget: Budget,
    written: Written,
}

impl State {
    pub fn new(generation: u32) -> State {
        State {
            generation,
            next_seq: 0,
            first_seq: 0,
            in_flight: 0,
            share: 1,
            last_sent: Time::PAST,
            sent_before: Time::PAST,
            last_left: Mark {
                seq: u64::MAX,
                at: Time::PAST,
            },
            asked_gap: Duration::ZERO,
            timing: Timing::default(),
            hold: Hold::default(),
            discovery: Discovery::default(),
            budget: Budget::default(),
            written: Written::default(),
        }
    }

    fn least_gap(&self, rules: &Rules) -> Duration {
        rules.min_gap.max(self.asked_gap).saturating_mul(self.share)
    }

    fn traffic(&self, has_budget: bool) -> Traffic {
        let scout_interval = self.timing.scout_interval();
        Traffic {
            in_flight: self.in_flight,
            has_budget,
            scout_interval,
            share: self.share,
        }
    }

    /// When the call may go, or why it never will.
    pub fn check(&self, call: &Call, rules: &Rules, now: Time) -> Result<Wait, Denial> {
        let mut wait = Wait::none(now);
        self.hold.check(call, rules, now, &mut wait)?;
        self.written
            .check(call, rules, self.share, now, &mut wait)?;
        let context = Context {
            rules,
            timing: &self.timing,
            share: self.share,
            now,
        };
        let has_budget = self.budget.check(call, context, &mut wait)?;
        self.discovery
            .check(self.traffic(has_budget), rules, &mut wait);
        wait.firm(
            self.last_sent + self.least_gap(rules),
            Reason::Pace,
            WHOLE_HOST,
        );
        if rules
            .max_concurrency
            .is_some_and(|cap| self.in_flight >= (cap / self.share).max(1))
        {
            wait.soft(Time::NEVER, Reason::Concurrency, WHOLE_HOST);
        }
        Ok(wait)
    }

    /// Charges a call that [`check`](State::check) let go.
    pub fn on_send(&mut self, call: &Call, rules: &Rules, now: Time) -> Ticket {
        let mut ticket = Ticket {
            generation: self.generation,
            seq: self.next_seq,
            route: call.route,
            at: now,
            left: now,
            level: self.in_flight + 1,
            gap: self.least_gap(rules),
            follows: self.last_left.seq,
            charges: Default::default(),
            written: Default::default(),
        };
        let context = Context {
            rules,
            timing: &self.timing,
            share: self.share,
            now,
        };
        let has_budget = self.budget.on_send(call, &mut ticket, context);
        self.written.on_send(call, &mut ticket, rules);
        let traffic = self.traffic(has_budget);
        self.discovery
            .on_send(&mut ticket, traffic, self.hold.until, rules);
        self.hold.on_send(&ticket, || self.timing.scout_interval());
        self.next_seq += 1;
        self.in_flight += 1;
        (self.last_sent, self.sent_before) = (now, self.last_sent);
        ticket
    }

    /// Confirms that an admitted call may leave at this moment. If not, its ticket must be given back.
    pub fn on_departure(&mut self, ticket: &mut Ticket, rules: &Rules, now: Time) -> bool {
        if !self.counts(ticket) {
            return self.hold.until <= now;
        }
        // Departures before its admission were allowed for then.
        let is_crowded =
            self.last_left.seq != ticket.follows && now < self.last_left.at + ticket.gap;
        if is_crowded || !self.hold.allows(ticket, now) || !self.budget.allows(ticket, now) {
            return false;
        }
        let fits = now <= ticket.left || self.written.on_late_departure(ticket, rules, now);
        ticket.left = ticket.left.max(now);
        if !fits {
            return false;
        }
        (self.last_left, self.last_sent) = (
            Mark {
                seq: ticket.seq,
                at: now,
            },
            self.last_sent.max(now),
        );
        true
    }

    fn counts(&self, ticket: &Ticket) -> bool {
        ticket.generation == self.generation && ticket.seq >= self.first_seq
    }

    /// Takes a ticket out of flight. Returns whether the rest of the state knows it.
    fn land(&mut self, ticket: &Ticket) -> bool {
        if ticket.generation == self.generation {
            self.in_flight = self.in_flight.saturating_sub(1);
        }
        self.counts(ticket)
    }

    /// The attempt failed or was dropped. What it was charged is given back only if it never left.
    pub fn on_no_answer(&mut self, ticket: &Ticket, has_left: bool, rules: &Rules) {
        if !self.land(ticket) {
            return;
        }
        self.hold.on_no_news(ticket);
        self.budget.on_no_answer(ticket, has_left);
        if !has_left {
            let was_latest = ticket.seq + 1 == self.next_seq;
            self.written.on_refund(ticket, rules);
            self.discovery.on_refund(ticket, was_latest);
            if was_latest {
                self.last_sent = self.sent_before.max(self.last_left.at);
            }
        }
    }

    pub fn on_answer(
        &mut self,
        call: &Call,
        ticket: &Ticket,
        answer: &Answer,
        rules: &Rules,
        now: Time,
    ) -> Option<Refusal> {
        let is_refusal = answer.kind.is_refusal();
        if !self.land(ticket) {
            return is_refusal.then(|| self.on_stray_refusal(call, answer, rules, now));
        }
        let blame = is_refusal.then(|| self.hold.on_refusal(ticket, call.history));
        if let Some(date) = answer.signals.date.filter(|_| !answer.signals.cached) {
            self.timing.on_date(date, ticket.left, now);
        }
        if !is_refusal && !answer.signals.cached {
            self.timing.on_accepted(ticket.left, now);
        }
        self.written.on_answer(ticket, rules, now);
        let shortage = self.budget.on_answer(&Observation {
            call,
            ticket,
            answer,
            rules,
            timing: &self.timing,
            now,
            next_seq: self.next_seq,
            in_flight: self.in_flight,
            is_own_fault: blame == Some(Blame::Own),
        });
        match blame {
            Some(blame) => {
                Some(self.on_refusal(call, ticket, answer, (blame, shortage), rules, now))
            }
            None => {
                self.on_accepted(ticket, answer, rules, now);
                None
            }
        }
    }

    /// An answer to a call that reached the host without asking, by a redirect.
    pub fn on_uninvited_answer(
        &mut self,
        call: &Call,
        took: Duration,
        answer: &Answer,
        rules: &Rules,
        now: Time,
    ) -> Option<Refusal> {
        let mut ticket = self.on_send(call, rules, now);
        ticket.at = now - took;
        self.on_answer(call, &ticket, answer, rules, now)
    }

    fn on_accepted(&mut self, ticket: &Ticket, answer: &Answer, rules: &Rules, now: Time) {
        let before = self.hold.is_scouting().then(|| self.hold.clone());
        if self.hold.on_accepted(ticket, answer.signals.cached) {
            self.discovery.on_recovery(ticket, self.hold.until, |seq| {
                before.as_ref().is_some_and(|hold| hold.accepted_after(seq))
            });
        }
        self.discovery.on_accepted(
            ticket,
            answer.kind == AnswerKind::ServerError,
            self.in_flight + 1,
            rules,
            now,
        );
    }

    /// Holds the host, or lengthens its hold, on word from another scope, worker or run.
    pub fn hold_until(&mut self, until: Time, now: Time) {
        self.hold.extend(until, self.next_seq, now);
    }

    pub fn held_until(&self) -> Time {
        self.hold.until
    }

    /// Whether the next call is a scout, which a call refused twice should not be.
    pub fn is_scouting(&self) -> bool {
        self.hold.is_scouting()
    }

    #[cfg(feature = "robots")]
    pub fn ask_for_gap(&mut self, gap: Duration) {
        self.asked_gap = gap;
    }

    /// Forgets all that was learned. Calls in flight still count as such.
    pub fn reset(&mut self) {
        let (next_seq, in_flight, share, asked_gap) =
            (self.next_seq, self.in_flight, self.share, self.asked_gap);
        *self = State {
            next_seq,
            first_seq: next_seq,
            in_flight,
            share,
            asked_gap,
            ..State::new(self.generation)
        };
    }

    /// Until when forgetting this state could send a call that it would have kept back.
    pub fn matters_until(&self, rules: &Rules, now: Time) -> Time {
        if rules.crawler && self.hold.gave_up(false) {
            return Time::NEVER;
        }
        let spaced = self.last_sent + self.least_gap(rules);
        self.hold
            .until
            .max(self.budget.matters_until())
            .max(self.written.matters_until(now))
            .max(spaced)
    }
}

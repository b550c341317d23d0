//! One host's rules: plain data, with no I/O, clock or lock.
//!
//! [`State::check`] says when a call may go, [`State::on_send`] gives it a permit, and the permit comes back
//! through [`State::on_answer`] or [`State::on_no_answer`]. Every step depends only on its arguments, so it can
//! be tried on a copy of the state.
//!
//! It puts together the four kinds of rule: `hold`, `limits`, `quota` and `control`. docs/design.md defines the terms.

mod estimate;
mod fleet;
#[cfg(test)]
mod properties;
mod refusal;
mod retry_budget;
mod staleness;
mod storing;
mod streams;
mod view;

use std::time::Duration;

use self::{fleet::Membership, refusal::Refused, staleness::Staleness, streams::Streams};
pub(crate) use self::{
    fleet::{Needs, calls_in},
    refusal::{Excuse, Refusal},
    retry_budget::RetryBudget,
};
use crate::{
    base::{Mark, Time},
    control::{Discovery, Traffic},
    hold::{Hold, ScoutRank},
    limits::{Reservation, Written},
    model::{
        Answer, AnswerKind, Call, Context, Costs, Denial, Ending, Observation, Permit, Reason,
        Rules, Timing, WHOLE_HOST, Wait,
    },
    quota::{Budget, Standing},
};

#[derive(Clone, Debug)]
pub(crate) struct State {
    /// Permits of another generation are not counted in this state.
    generation: u32,
    next_seq: u64,
    /// Permits before this are from before the user reset the host: they are in flight, but teach nothing.
    first_seq: u64,
    in_flight: u32,
    streams: Streams,
    /// The number of workers that each pace themselves because they cannot share this state.
    share: u32,
    /// When the last call was admitted, and the one before it.
    last_admitted: Time,
    admitted_before: Time,
    /// The last call whose departure was confirmed.
    last_departed: Option<Mark>,
    /// The gap that the host asks for in its robots.txt.
    asked_gap: Duration,
    timing: Timing,
    staleness: Staleness,
    hold: Hold,
    discovery: Discovery,
    budget: Budget,
    written: Written,
    /// `None` unless other workers share the host.
    fleet: Option<Box<Membership>>,
}

impl State {
    pub fn new(generation: u32) -> State {
        State {
            generation,
            next_seq: 0,
            first_seq: 0,
            in_flight: 0,
            streams: Streams::default(),
            share: 1,
            last_admitted: Time::PAST,
            admitted_before: Time::PAST,
            last_departed: None,
            asked_gap: Duration::ZERO,
            timing: Timing::default(),
            staleness: Staleness::default(),
            hold: Hold::default(),
            discovery: Discovery::default(),
            budget: Budget::default(),
            written: Written::default(),
            fleet: None,
        }
    }

    fn context<'a>(&'a self, rules: &'a Rules, now: Time) -> Context<'a> {
        Context {
            rules,
            timing: &self.timing,
            share: self.share,
            now,
        }
    }

    fn least_gap(&self, rules: &Rules) -> Duration {
        rules.min_gap.max(self.asked_gap).saturating_mul(self.share)
    }

    fn traffic(&self, has_budget: bool) -> Traffic {
        Traffic {
            in_flight: self.in_flight,
            has_budget,
            is_scouting: self.hold.is_scouting(),
        }
    }

    fn next_mark(&self, now: Time) -> Mark {
        Mark {
            seq: self.next_seq,
            at: now,
        }
    }

    /// When the call may go, or why it never will.
    pub fn check(&self, call: &Call, rules: &Rules, now: Time) -> Result<Wait, Denial> {
        let (mut wait, context) = (Wait::none(now), self.context(rules, now));
        if let Err(denial) = self.hold.check(call, rules, now, &mut wait) {
            // A hold is cut to `max_hold`, so a spent quota knows better when to come back.
            return match self.budget.check(call, context, &mut wait) {
                Err(spent @ Denial::Spent { .. }) => Err(spent),
                _ => Err(denial),
            };
        }
        if !rules.limits.is_empty() {
            self.written.check(call, rules, now, &mut wait)?;
        }
        if !rules.learns {
            return Ok(wait);
        }
        if rules.crawler {
            self.discovery
                .check_crawler(call, self.in_flight, now, &mut wait)?;
        }
        let has_budget = self.budget.check(call, context, &mut wait)?;
        self.discovery
            .check(self.traffic(has_budget), context, &mut wait);
        wait.firm(
            self.last_admitted + self.least_gap(rules),
            Reason::Pace,
            WHOLE_HOST,
        );
        if self
            .own_cap(rules)
            .is_some_and(|cap| self.places_taken() >= cap)
        {
            wait.soft(Time::NEVER, Reason::Concurrency, WHOLE_HOST);
        }
        Ok(wait)
    }

    /// This worker's part of `max_concurrency`.
    fn own_cap(&self, rules: &Rules) -> Option<u32> {
        rules.max_concurrency.map(|cap| (cap / self.share).max(1))
    }

    /// The calls that count under `max_concurrency`: those in flight, and open streams.
    fn places_taken(&self) -> u32 {
        self.in_flight.saturating_add(self.streams.open())
    }

    /// Charges a call that [`check`](State::check) let go, or that only untested guesses kept back.
    pub fn on_send(&mut self, call: &Call, rules: &Rules, now: Time) -> Permit {
        let mut permit = self.next_permit(call, now);
        self.charge(call, &mut permit, rules);
        permit
    }

    /// The first half of [`on_send`](State::on_send), for a caller that has a place for the permit.
    #[inline]
    pub fn next_permit(&self, call: &Call, now: Time) -> Permit {
        Permit {
            generation: self.generation,
            seq: self.next_seq,
            route: call.route.id,
            cost_key: call.cost_key(),
            admitted: now,
            departed: now,
            level: self.in_flight + 1,
            is_over_cap: false,
            gap: Duration::ZERO,
            quota_gap: None,
            follows: self.last_departed.map(|last| last.seq),
            route_barrier: call.route.barrier(),
            barrier: None,
            is_test: false,
            member: call.member,
            has_failed_before: call.history.has_failed,
            charges: Default::default(),
            written: Default::default(),
        }
    }

    /// Charges a permit from [`next_permit`](State::next_permit), and counts it as in flight.
    pub fn charge(&mut self, call: &Call, permit: &mut Permit, rules: &Rules) {
        let now = permit.admitted;
        permit.gap = self.least_gap(rules);
        let context = Context {
            rules,
            timing: &self.timing,
            share: self.share,
            now,
        };
        let has_budget = self.budget.on_send(call, permit, context);
        self.written.on_send(call, permit, rules);
        let traffic = self.traffic(has_budget);
        if rules.crawler {
            self.discovery.on_crawler_send(permit, self.in_flight);
        }
        if rules.learns {
            let leave = self.discovery.on_send(traffic, self.hold.until(), context);
            permit.is_over_cap = leave.is_over_cap;
            permit.gap = permit.gap.max(leave.gap);
        }
        self.hold.on_send(permit.seq, context);
        self.next_seq += 1;
        self.in_flight += 1;
        self.admitted_before = self.last_admitted;
        self.last_admitted = now;
    }

    /// Confirms that an admitted call may leave at this moment. If not, its permit must be given back.
    pub fn on_departure(&mut self, permit: &mut Permit, rules: &Rules, now: Time) -> bool {
        if permit.generation != self.generation {
            return self.hold.until() <= now;
        }
        // A departure from before the call's admission was allowed for then. Only a later one can be too close.
        let later = self
            .last_departed
            .filter(|last| Some(last.seq) != permit.follows);
        let is_too_close = later.is_some_and(|last| now < last.at + permit.gap);
        if is_too_close || !self.hold.allows(permit, now) || !self.budget.allows(permit, now) {
            return false;
        }
        let fits = now <= permit.departed || self.written.on_late_departure(permit, rules, now);
        permit.departed = permit.departed.max(now);
        if fits {
            self.last_departed = Some(Mark {
                seq: permit.seq,
                at: now,
            });
            self.last_admitted = self.last_admitted.max(now);
            self.budget.on_departure(permit, now);
        }
        fits
    }

    /// Takes a permit out of flight. Returns false if this state never counted it.
    fn land(&mut self, permit: &Permit, now: Time) -> bool {
        let is_ours = permit.generation == self.generation;
        self.in_flight = self.in_flight.saturating_sub(is_ours.into());
        self.discovery.on_landed(permit, now);
        is_ours
    }

    /// The attempt will have no answer. What it was charged is given back only if it never left.
    pub fn on_no_answer(&mut self, permit: &Permit, ending: Ending, rules: &Rules, now: Time) {
        let has_left = ending != Ending::Unsent;
        if !self.land(permit, now) {
            return;
        }
        self.note(|untold| untold.unsent = untold.unsent.saturating_add((!has_left).into()));
        let was_latest = permit.seq + 1 == self.next_seq;
        if !has_left {
            self.written.on_refund(permit);
            if was_latest {
                let last_departed = self.last_departed.map_or(Time::PAST, |last| last.at);
                self.last_admitted = self.admitted_before.max(last_departed);
            }
        }
        if permit.seq >= self.first_seq {
            self.hold.on_no_news(permit.seq);
            self.budget.on_no_answer(permit, has_left, now);
            let (discovery, next_seq) = (&mut self.discovery, self.next_seq);
            match ending {
                Ending::Unsent => discovery.on_refund(permit, was_latest),
                Ending::Dropped if rules.crawler => {
                    discovery.on_crawler_dropped(permit, next_seq, self.timing.usual(), now)
                }
                Ending::Failed if rules.crawler => {
                    discovery.on_crawler_failed(permit, next_seq, now)
                }
                Ending::Dropped | Ending::Failed => {}
            }
        }
    }

    /// Returns what the answer led to, if it is a refusal.
    pub fn on_answer(
        &mut self,
        call: &Call,
        permit: &Permit,
        answer: &Answer,
        rules: &Rules,
        now: Time,
    ) -> Option<Refusal> {
        let is_stale = !answer.signals.quotas.is_empty()
            && self.staleness.on_answer(answer.dated, permit.departed, now);
        let answer = if is_stale {
            &answer.as_cached()
        } else {
            answer
        };
        let refused = answer.kind.is_refusal().then_some(Refused {
            call,
            answer,
            rules,
            now,
        });
        self.note(|untold| match refused {
            Some(_) => untold.refused = untold.refused.saturating_add(1),
            None => untold.accepted = untold.accepted.saturating_add(1),
        });
        let is_ours = self.land(permit, now);
        if is_ours {
            self.written.on_answer(permit, now);
        }
        if !is_ours || permit.seq < self.first_seq {
            return refused.map(|refused| self.on_stray_refusal(refused));
        }
        if !answer.signals.cached {
            if let Some(date) = answer.signals.date {
                self.timing.on_date(date, permit.departed, now);
            }
            if refused.is_none() {
                self.timing.on_accepted(now - permit.departed);
            }
        }
        let context = Context {
            rules,
            timing: &self.timing,
            share: self.share,
            now,
        };
        let (next_seq, in_flight) = (self.next_seq, self.in_flight);
        let shortage = self.budget.on_answer(&Observation {
            call,
            permit,
            answer,
            context,
            next_seq,
            in_flight,
            fleet: self.fleet.as_deref().map(Membership::peers),
        });
        if refused.is_none() {
            self.on_accepted(permit, answer, rules, now);
        }
        refused.map(|refused| self.on_refusal(refused, permit, &shortage))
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
        let mut permit = self.on_send(call, rules, now);
        permit.admitted = now - took;
        self.on_answer(call, &permit, answer, rules, now)
    }

    fn on_accepted(&mut self, permit: &Permit, answer: &Answer, rules: &Rules, now: Time) {
        let is_recovery = self.hold.on_accepted(permit);
        self.note(|untold| {
            untold.has_new_guesses |= is_recovery || permit.is_over_cap || rules.crawler
        });
        if is_recovery {
            self.discovery
                .on_recovery(permit, self.hold.until(), self.hold.first_seq(), now);
        }
        self.discovery
            .on_accepted(permit, self.in_flight + 1, rules, now);
        match answer.kind {
            _ if !rules.crawler => {}
            AnswerKind::ServerError => self.discovery.on_crawler_failed(permit, self.next_seq, now),
            _ => self.discovery.on_crawler_answered(permit, now),
        }
    }

    /// Holds the host, or lengthens its hold, on word from another scope, worker or run.
    pub fn hold_until(&mut self, until: Time, now: Time) {
        self.hold.extend(until, self.next_mark(now));
    }

    pub fn held_until(&self) -> Time {
        self.hold.until()
    }

    /// Whether the next call is a scout.
    pub fn is_scouting(&self) -> bool {
        self.hold.is_scouting()
    }

    /// Whether the next call is a scout that follows a hold.
    pub fn is_recovering(&self) -> bool {
        self.hold.is_recovering()
    }

    /// How good a scout the call would be after a hold. `order` is its place in the order of arrival.
    pub fn scout_rank(&self, call: &Call, order: u64) -> ScoutRank {
        self.hold.scout_rank(call, order)
    }

    /// A new call comes to the host.
    pub fn on_arrival(&self, call: &mut Call, now: Time) {
        call.history.arrived = Some(self.next_mark(now));
    }

    /// This many calls like `call` wait, which tells its quotas whether they are too small for the demand.
    pub fn on_waiting(&mut self, call: &Call, calls: usize, rules: &Rules, now: Time) {
        let context = Context {
            rules,
            timing: &self.timing,
            share: self.share,
            now,
        };
        // Bulk calls never reach the end of a quota, and calls that several endpoints can take need only a share of each.
        if !call.bulk {
            let share = calls.div_ceil(1 + call.history.alternatives);
            self.budget.on_waiting(call, share, context);
        }
    }

    /// How a call stands among the others that wait.
    pub fn standing(&self, call: &Call, rules: &Rules, now: Time) -> Standing {
        let standing = self.budget.standing(call, !self.hold.is_scouting(), now);
        Standing {
            needs: standing.needs.and_id(self.written.needs(call, rules)),
            ..standing
        }
    }

    /// An answered call turns out to have cost this.
    pub fn correct(&mut self, reservation: &Reservation, costs: &Costs, rules: &Rules, now: Time) {
        if reservation.generation() == self.generation {
            self.written.correct(reservation, costs, rules, now);
            self.note(|_| ());
        }
    }

    /// The user has replaced the policy.
    pub fn on_new_rules(&mut self, old: &Rules, new: &Rules) {
        self.written.on_new_rules(old, new);
        self.hold.on_new_rules(new);
    }

    /// Returns whether that is a change.
    pub fn ask_for_gap(&mut self, gap: Duration) -> bool {
        let is_change = gap != self.asked_gap;
        if is_change {
            self.asked_gap = gap;
            self.note(|untold| untold.has_asked_gap = true);
        }
        is_change
    }

    /// Forgets all that was learned. Calls in flight still count as such, and what was spent under written limits
    /// stays spent.
    pub fn forget(&mut self) {
        self.first_seq = self.next_seq;
        self.timing = Timing::default();
        self.staleness = Staleness::default();
        self.hold = Hold::default();
        self.discovery = Discovery::default();
        self.budget = Budget::default();
        if self.fleet.is_some() {
            self.budget.join_fleet();
        }
    }

    /// Until when dropping this state could send a call that it would have kept back.
    pub fn matters_until(&self, rules: &Rules, now: Time) -> Time {
        self.learned_matters_until(rules)
            .max(self.written.matters_until(now))
    }

    /// The same without the spending under written limits.
    fn learned_matters_until(&self, rules: &Rules) -> Time {
        if rules.crawler && self.hold.gave_up(false) || self.discovery.has_given_up_failing(rules) {
            return Time::NEVER;
        }
        let spaced = self.last_admitted + self.least_gap(rules);
        self.hold
            .until()
            .max(self.budget.matters_until())
            .max(spaced)
    }
}

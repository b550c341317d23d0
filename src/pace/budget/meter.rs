//! One stated quota, and when it lets a call go. What answers teach it is in `learn`.

use std::time::Duration;

use super::{Charge, Context, credit::Credit, refill::Refill, reset::Reset};
use crate::{
    headers::Quota,
    id::{Id, Unit},
    pace::{
        Call, Denial, Pacing, QuotaView, Reason, Ticket, Time, Wait,
        call::AverageCost,
        hold::check_pause,
        log::{Log, Span},
        time::scale,
        wait::Claims,
    },
};

/// Assumed where a server gives no hint of its window.
const DEFAULT_WINDOW: Duration = Duration::from_secs(60);
const MAX_ADAPTIVE_GAP: Duration = Duration::from_secs(3);
/// The longest that a call is first taken to need until the server counts it.
pub(super) const FIRST_TRANSIT: Duration = Duration::from_secs(4);
const SLOW_ANSWER: Duration = Duration::from_millis(250);
/// Lowered this often, a quota is taken to have another user.
const STRANGER_SIGNS: u8 = 3;

/// How a quota is kept to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) enum Kind {
    /// By the remaining count that answers state.
    Counted,
    /// It has only a limit, which is spread over the window.
    Spread,
    /// By our own log: the server counts another quota of this unit, and would count this one if it were lower.
    Logged,
    /// It limits calls in flight.
    Concurrent,
}

/// A hypothesis about the server that answers confirm or refute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) enum Belief {
    #[default]
    Untested,
    Confirmed,
    Refuted,
}

/// What answers have shown about how the server keeps this quota.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Habits {
    /// The furthest reset seen, which stands in for a window that is not stated.
    pub longest_reset: Duration,
    /// The latest reset stated so far.
    pub last_reset: Time,
    /// How often the assumed transit time proved too short and was doubled.
    pub transit_doublings: u8,
    /// A call aimed at the reset arrived before it.
    pub rounds_down: bool,
    /// Spending is given back a window later.
    pub refills: Belief,
    /// It is given back bit by bit, whatever the reset says.
    pub trickles: Belief,
    /// A reset brought half the quota or more.
    pub resets_whole: bool,
    /// A reset did not bring even one call.
    pub resets_late: bool,
    /// It refused with credit left; spend evenly until then.
    pub doubted_until: Time,
    /// It has stated the whole limit as remaining.
    pub misses_own_call: bool,
    /// It does not count some calls at all, as with conditional requests.
    pub ignores_calls: bool,
    /// Its count trails our calls, until then.
    pub lags_until: Time,
    /// How often its count fell by more than we spent, and until when that is remembered.
    pub stranger: (u8, Time),
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Meter {
    pub id: Id,
    pub unit: Unit,
    pub kind: Kind,
    pub limit: Option<i64>,
    /// The limit, or else the most that has been seen to remain.
    pub size: i64,
    pub window: Option<Duration>,
    /// The remaining count of the latest call answered, and that call's sequence number and departure.
    pub remaining: i64,
    pub newest: (u64, Time),
    pub stated_at: Time,
    pub credit: Credit,
    pub reset: Option<Reset>,
    /// The furthest reset stated since the last call left.
    pub quiet_reset: Option<Reset>,
    /// The most that can have been sent in all before the reset.
    pub window_cap: i64,
    pub held_until: Time,
    /// The host's next sequence number when this was first stated.
    pub born: u64,
    /// Calls from this sequence number on left under today's credit, so their resets promise more than it.
    pub raised_from: u64,
    /// The call that last lowered the credit.
    pub lowered_by: u64,
    /// The latest call that went without credit, what our log said was left then, and when the next may go.
    pub scout: (u64, i64, Time),
    /// The latest call's sequence number and departure, and the departure before that.
    pub last_sent: (u64, Time, Time),
    /// Answers in a row that stated other quotas and not this one.
    pub passed_over: u8,
    pub log: Log,
    pub refill: Refill,
    pub average: AverageCost,
    /// Calls have stated their cost in this unit, so it need not be inferred.
    pub has_stated_costs: bool,
    pub habits: Habits,
}

impl Meter {
    pub fn id_of(quota: &Quota) -> Id {
        let window = quota.window.map_or(0, |window| window.as_secs());
        let id = quota.source.and_id(quota.bucket.unwrap_or(Id::EMPTY));
        id.and_number(quota.limit.unwrap_or(0)).and_number(window)
    }

    /// A quota of which nothing is known but its terms.
    pub fn unspent(id: Id, unit: Unit, limit: Option<i64>, window: Option<Duration>, now: Time) -> Meter {
        Meter {
            id,
            unit,
            kind: Kind::Counted,
            limit,
            size: limit.unwrap_or(1),
            window,
            remaining: 0,
            newest: (0, Time::PAST),
            stated_at: now,
            credit: Credit::default(),
            reset: None,
            quiet_reset: None,
            window_cap: 0,
            held_until: Time::PAST,
            born: 0,
            raised_from: 0,
            lowered_by: 0,
            scout: (u64::MAX, 0, Time::PAST),
            last_sent: (u64::MAX, Time::PAST, Time::PAST),
            passed_over: 0,
            log: Log::default(),
            refill: Refill::default(),
            average: AverageCost::default(),
            has_stated_costs: false,
            habits: Habits::default(),
        }
    }

    pub fn cost(&self, call: &Call) -> i64 {
        if self.kind == Kind::Concurrent { 1 } else { self.average.of(call, self.unit.id(), self.size) }
    }

    /// What a ticket was charged here. Calls in flight when the quota was first stated were each charged then.
    pub fn charge(&self, ticket: &Ticket) -> Option<Charge> {
        if ticket.seq < self.born {
            return Some(Charge { meter: self.id, is_scout: false, cost: 1, sent: 1, done: 0 });
        }
        ticket.charges.iter().find(|charge| charge.meter == self.id).copied()
    }

    pub fn span(&self) -> Span {
        let longest = self.habits.longest_reset;
        let window = self.window.unwrap_or(if longest.is_zero() { DEFAULT_WINDOW } else { longest });
        Span { window, transit: FIRST_TRANSIT * (1 << self.habits.transit_doublings) }
    }

    /// The time that `cost` stands for at the quota's steady rate.
    fn steady(&self, cost: i64) -> Duration {
        scale(self.span().window, cost as f64 / self.size as f64)
    }

    pub fn has_stranger(&self, now: Time) -> bool {
        self.habits.stranger.0 >= STRANGER_SIGNS && now < self.habits.stranger.1
    }

    /// What a call must leave unspent.
    fn reserve(&self, call: &Call, cost: i64, context: Context<'_>) -> i64 {
        let mut reserve = context.rules.reserve(self.size, call.bulk);
        if self.has_stranger(context.now) {
            // What someone who takes half the quota spends while our count is out of date.
            let blind = context.timing.usual() * 2 + Duration::from_millis(500);
            let share = (blind.as_secs_f64() / self.span().window.as_secs_f64() / 2.0).min(0.25);
            reserve = reserve.max(cost + (self.size as f64 * share).round() as i64);
        }
        reserve.min(self.size - cost).max(0)
    }

    pub fn check(
        &self,
        call: &Call,
        context: Context<'_>,
        claim: Claims,
        wait: &mut Wait,
    ) -> Result<(), Denial> {
        let (now, cost) = (context.now, self.cost(call));
        if let Some(limit) = self.limit.filter(|limit| cost > *limit) {
            return Err(Denial::NeverFits { unit: self.unit, cost: cost as u64, limit: limit as u64 });
        }
        check_pause(self.held_until, call, context.rules, now)?;
        wait.firm(self.held_until, Reason::Hold, claim);

        let reserve = self.reserve(call, cost, context);
        let spare = self.credit.left - reserve;
        let (until, reason) = match self.kind {
            Kind::Counted if spare >= cost => {
                (self.last_sent.1 + self.gap(cost, spare, context), Reason::Pace)
            }
            Kind::Counted => (self.next_without_credit(cost, reserve, context), Reason::Budget),
            Kind::Concurrent if self.credit.in_flight() < self.size / i64::from(context.share) => {
                return Ok(());
            }
            Kind::Concurrent => (self.last_sent.1 + context.timing.scout_interval(), Reason::Concurrency),
            Kind::Spread | Kind::Logged => {
                let allowed = (self.size - reserve) / i64::from(context.share) - cost;
                let has_room = self.log.falls_to(allowed.max(0), now, self.span());
                (has_room.max(self.last_sent.1 + self.gap(cost, spare, context)), Reason::Pace)
            }
        };
        let until = until.min(self.stated_at.max(self.last_sent.1) + context.rules.max_hold);
        // An answer may bring credit or a nearer reset.
        let is_firm = self.credit.in_flight() == 0 || self.kind == Kind::Spread && !self.log.awaits_answers();
        if is_firm {
            wait.firm(until, reason, claim)
        } else {
            wait.soft(until, reason, claim)
        }
        Ok(())
    }

    /// The time since the last call that one with credit leaves.
    fn gap(&self, cost: i64, spare: i64, context: Context<'_>) -> Duration {
        match self.kind {
            Kind::Counted => {}
            Kind::Spread => return self.steady(cost).saturating_mul(context.share),
            Kind::Logged | Kind::Concurrent => return Duration::ZERO,
        }
        let is_doubted = context.now < self.habits.doubted_until;
        let is_even = is_doubted || context.share > 1 || context.rules.pacing == Pacing::Even;
        let tail = (self.size + 5) / 10;
        if !is_even && (spare - cost >= tail || context.rules.pacing == Pacing::Burst) {
            return Duration::ZERO;
        }
        let gap = match self.reset {
            Some(reset) => {
                let aim = if self.habits.rounds_down {
                    reset.latest.min(reset.likely + reset.grain)
                } else {
                    reset.likely
                };
                let spread = scale(aim - self.last_sent.1, 1.0 / (spare / cost.max(1)).max(1) as f64);
                let is_blind = is_doubted || context.share > 1 || is_even && spread.is_zero();
                if is_blind { spread.max(self.steady(cost)) } else { spread }
            }
            // Answers are on their way with the next reset.
            None if !self.habits.longest_reset.is_zero() && !is_even => Duration::ZERO,
            None => {
                // Faster than the refill at the top of the tail and slower at its end, so it settles between.
                let emptiness = 1.0 - ((spare - cost) as f64 / tail.max(1) as f64).min(1.0);
                let factor = if is_even { 1.0 } else { 0.5 } + emptiness;
                scale(self.refill.time_for(cost, self.steady(cost)), factor)
            }
        };
        if is_even { gap.saturating_mul(context.share) } else { gap.min(MAX_ADAPTIVE_GAP) }
    }

    /// When a call that has no credit goes: as a scout, or because our log says that credit is back.
    fn next_without_credit(&self, cost: i64, reserve: i64, context: Context<'_>) -> Time {
        let (now, span) = (context.now, self.span());
        let lacking = reserve + cost - self.credit.left;
        let log_has_room = || self.log.falls_to((self.size - reserve - cost).max(0), now, span);
        if self.reset.is_none() && self.habits.longest_reset.is_zero() {
            let refilled = scale(self.refill.time_for(lacking, self.steady(lacking)), 1.25).min(span.window);
            let by_log = if self.window.is_some() { log_has_room() } else { Time::PAST };
            let patience = self.stated_at + DEFAULT_WINDOW + FIRST_TRANSIT;
            return self.scout.2.max(self.stated_at + refilled).max(by_log.min(patience));
        }

        let mut reset = self.reset.map_or(Time::PAST, |reset| reset.latest);
        if let Some(stated) = self.reset.filter(|_| self.trusts_log(context)) {
            // Our log knows more closely than a rounded reset when our own spending is given back.
            reset = reset.min(log_has_room().max(stated.earliest).max(stated.likely - stated.grain));
        }
        if self.habits.resets_late {
            reset = reset + self.steady(cost);
        }
        if self.habits.trickles == Belief::Confirmed {
            let trickled = self.stated_at + scale(self.steady(lacking), 1.25 * f64::from(context.share));
            reset = reset.min(trickled.max(log_has_room()));
        }
        // A reset promises one call. Scouts must not take each unit as it comes back while a reserve is short.
        let restored = self.stated_at + self.steady(lacking - cost).min(span.window);
        let mut next = self.scout.2.max(if reserve > 0 { restored } else { Time::PAST });
        if self.scout.2 > Time::PAST && self.limit.is_some() {
            // A second scout is in no hurry while our log says that it would be refused.
            next = log_has_room().clamp(next, next + span.transit);
        }
        if self.expects_refill(context) {
            next = next.min(log_has_room());
        }
        next.max(reset)
    }

    /// Whether spending that is a window old can be taken as given back.
    fn trusts_log(&self, context: Context<'_>) -> bool {
        let is_believed = match self.habits.refills {
            Belief::Confirmed => true,
            // With answers this slow, a test would cost much of a window.
            Belief::Untested => {
                let (usual, window) = (context.timing.usual(), self.span().window);
                usual > FIRST_TRANSIT.max(window / 4) && (self.window.is_some() || window > usual)
            }
            Belief::Refuted => false,
        };
        is_believed && self.limit.is_some() && context.share == 1 && !self.has_stranger(context.now)
    }

    /// Whether calls go by the log alone, because a scout's answer would take too much of the window.
    fn expects_refill(&self, context: Context<'_>) -> bool {
        context.timing.usual() > SLOW_ANSWER.max(self.span().window / 50) && self.trusts_log(context)
    }

    pub fn on_send(&mut self, call: &Call, ticket: &mut Ticket, context: Context<'_>) {
        let (now, cost) = (context.now, self.cost(call));
        if !call.costs.is_empty() && call.stated_cost(self.unit.id()).is_some() {
            self.average.record(cost as f64);
            self.has_stated_costs = true;
        }
        let spare = self.credit.left - self.reserve(call, cost, context);
        let is_scout = self.kind == Kind::Counted && spare < cost;
        // The last unit, sent at the reset, finds out as much as a scout.
        if is_scout || spare < 2 * cost && self.reset.is_some_and(|reset| now >= reset.likely) {
            let expected = self.size - self.log.used(now, self.span());
            self.scout = (ticket.seq, expected, now + context.timing.scout_interval());
        }
        if is_scout {
            (self.reset, self.raised_from) = (None, ticket.seq);
        } else {
            ticket.gap = ticket.gap.max(self.gap(cost, spare, context).min(context.rules.max_hold) / 2);
        }
        let (sent, done) = self.credit.spend(cost);
        self.quiet_reset = None;
        self.last_sent = (ticket.seq, now, self.last_sent.1);
        self.log.on_send(cost, now, self.span());
        ticket.charges.push(Charge { meter: self.id, is_scout, cost, sent, done });
    }

    /// Whether a call that was admitted earlier may still leave.
    pub fn allows(&self, charge: &Charge, ticket: &Ticket, now: Time) -> bool {
        let was_emptied =
            self.kind == Kind::Counted && self.stated_at > ticket.at && self.remaining < charge.cost;
        self.held_until <= now && (charge.is_scout || !was_emptied)
    }

    /// A call that was charged here ended without stating this quota.
    pub fn on_unstated(&mut self, charge: &Charge, ticket: &Ticket, has_counted: bool) {
        if has_counted {
            self.credit.finish(charge.cost, None);
        } else {
            self.credit.refund(charge, self.remaining);
            self.log.on_refund(charge.cost, ticket.at);
            if self.last_sent.0 == ticket.seq {
                self.last_sent.1 = self.last_sent.2;
            }
        }
        if self.scout.0 == ticket.seq {
            self.scout.2 = Time::PAST;
        }
    }

    /// Returns whether the route seems to have moved to other quotas.
    pub fn on_passed_over(&mut self) -> bool {
        self.passed_over = self.passed_over.saturating_add(1);
        self.passed_over >= 4
    }

    /// Whether what was last stated had run out by `time`.
    pub fn is_stale(&self, time: Time) -> bool {
        let is_timed = !self.habits.longest_reset.is_zero();
        let unstated_end =
            if is_timed { Time::PAST } else { self.stated_at + self.span().window.min(DEFAULT_WINDOW) };
        time >= self.reset.map_or(unstated_end, |reset| reset.latest)
    }

    pub fn blocks_until(&self) -> Time {
        let is_low =
            self.kind == Kind::Counted && self.credit.left < self.average.guess(self.unit.id(), self.size);
        self.held_until.max(self.reset.filter(|_| is_low).map_or(Time::PAST, |reset| reset.latest))
    }

    pub fn view(&self, now: Time) -> QuotaView {
        let is_counted = self.kind == Kind::Counted;
        let credit = match self.kind {
            Kind::Counted => self.credit.left,
            Kind::Concurrent => self.size - self.credit.in_flight(),
            Kind::Spread | Kind::Logged => self.size - self.log.used(now, self.span()),
        };
        QuotaView {
            unit: self.unit,
            limit: self.limit.map(i64::unsigned_abs),
            remaining: is_counted.then_some(self.remaining.unsigned_abs()),
            credit: credit.max(0).unsigned_abs(),
            reset_in: self.reset.map(|reset| reset.likely - now),
            window: self.window,
            held_for: self.held_until - now,
            written: None,
        }
    }
}

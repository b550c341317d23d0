//! One stated quota and its books. `schedule` says when it lets a call go, and `learn` what answers teach it.

use std::time::Duration;

use super::{Charge, Context, credit::Credit, habits::Habits, refill::Refill, reset::Reset};
use crate::{
    headers::Quota,
    headers::{Id, Unit},
    pace::{
        Call, QuotaView, Ticket, Time,
        call::{AverageCost, Mark},
        log::{Log, Span},
    },
};

/// Assumed where a server gives no hint of its window.
pub(super) const DEFAULT_WINDOW: Duration = Duration::from_secs(60);
/// The longest that a call is first taken to need until the server counts it.
pub(super) const FIRST_TRANSIT: Duration = Duration::from_secs(4);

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
    /// The remaining count of the latest call answered, and that call.
    pub remaining: i64,
    pub newest: Mark,
    pub stated_at: Time,
    pub credit: Credit,
    pub reset: Option<Reset>,
    /// The furthest reset stated since the last call left.
    pub quiet_reset: Option<Reset>,
    /// The most that can have been sent in all before the reset.
    pub window_cap: i64,
    pub held_until: Time,
    pub born: Birth,
    /// Calls from this sequence number on left under today's credit, so their resets promise more than it.
    pub raised_from: u64,
    /// The call that last lowered the credit.
    pub lowered_by: u64,
    pub scout: Scout,
    pub last_sent: LastSent,
    /// Answers in a row that stated other quotas and not this one.
    pub passed_over: u8,
    pub log: Log,
    pub refill: Refill,
    pub average: AverageCost,
    /// Calls have stated their cost in this unit, so it need not be inferred.
    pub has_stated_costs: bool,
    pub habits: Habits,
}

/// The quota's first statement.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Birth {
    /// The host's next sequence number then.
    pub seq: u64,
    /// What each call in flight was charged.
    pub cost: i64,
}

/// The latest call that went without credit.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Scout {
    pub seq: u64,
    /// What our log said was left then.
    pub expected: i64,
    /// When the next may go. It is in the past while a reset promises a call.
    pub next: Time,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct LastSent {
    pub seq: u64,
    pub at: Time,
    /// When the call before it was admitted, in case this one never leaves.
    pub before: Time,
}

impl Meter {
    pub fn id_of(quota: &Quota) -> Id {
        let window = quota.window.map_or(0, |window| window.as_secs());
        let id = quota.source.and_id(quota.bucket.unwrap_or(Id::EMPTY));
        id.and_number(quota.limit.unwrap_or(0)).and_number(window)
    }

    /// A quota of which nothing is known but its terms.
    pub fn unspent(
        id: Id,
        unit: Unit,
        limit: Option<i64>,
        window: Option<Duration>,
        now: Time,
    ) -> Meter {
        Meter {
            id,
            unit,
            kind: Kind::Counted,
            limit,
            size: limit.unwrap_or(1),
            window,
            remaining: 0,
            newest: Mark::default(),
            stated_at: now,
            credit: Credit::default(),
            reset: None,
            quiet_reset: None,
            window_cap: 0,
            held_until: Time::PAST,
            born: Birth { seq: 0, cost: 1 },
            raised_from: 0,
            lowered_by: 0,
            scout: Scout {
                seq: u64::MAX,
                expected: 0,
                next: Time::PAST,
            },
            last_sent: LastSent {
                seq: u64::MAX,
                at: Time::PAST,
                before: Time::PAST,
            },
            passed_over: 0,
            log: Log::default(),
            refill: Refill::default(),
            average: AverageCost::default(),
            has_stated_costs: false,
            habits: Habits::default(),
        }
    }

    pub fn cost(&self, call: &Call) -> i64 {
        if self.kind == Kind::Concurrent {
            1
        } else {
            self.average.of(call, self.unit.id(), self.size)
        }
    }

    /// What a ticket was charged here. Calls in flight when the quota was first stated were each charged then.
    pub fn charge(&self, ticket: &Ticket) -> Option<Charge> {
        if ticket.seq < self.born.seq {
            let cost = self.born.cost;
            return Some(Charge {
                meter: self.id,
                is_scout: false,
                cost,
                sent: cost,
                done: 0,
            });
        }
        ticket
            .charges
            .iter()
            .find(|charge| charge.meter == self.id)
            .copied()
    }

    pub fn span(&self) -> Span {
        let longest = self.habits.longest_reset;
        let window = self.window.unwrap_or(if longest.is_zero() {
            DEFAULT_WINDOW
        } else {
            longest
        });
        Span {
            window,
            transit: FIRST_TRANSIT * (1 << self.habits.transit_doublings),
        }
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
            self.scout = Scout {
                seq: ticket.seq,
                expected,
                next: now + context.timing.scout_interval(),
            };
        }
        if is_scout {
            (self.reset, self.raised_from) = (None, ticket.seq);
        } else {
            ticket.gap = ticket
                .gap
                .max(self.gap(cost, spare, context).min(context.rules.max_hold) / 2);
        }
        let (sent, done) = self.credit.spend(cost);
        self.quiet_reset = None;
        self.last_sent = LastSent {
            seq: ticket.seq,
            at: now,
            before: self.last_sent.at,
        };
        self.log.on_send(cost, now, self.span());
        ticket.charges.push(Charge {
            meter: self.id,
            is_scout,
            cost,
            sent,
            done,
        });
    }

    /// Whether a call that was admitted earlier may still leave.
    pub fn allows(&self, charge: &Charge, ticket: &Ticket, now: Time) -> bool {
        let was_emptied = self.kind == Kind::Counted
            && self.stated_at > ticket.at
            && self.remaining < charge.cost;
        self.held_until <= now && (charge.is_scout || !was_emptied)
    }

    /// A call that was charged here ended without stating this quota.
    pub fn on_unstated(&mut self, charge: &Charge, ticket: &Ticket, has_counted: bool) {
        if has_counted {
            self.credit.finish(charge.cost, None);
        } else {
            self.credit.refund(charge, self.remaining);
            self.log.on_refund(charge.cost, ticket.at);
            if self.last_sent.seq == ticket.seq {
                self.last_sent.at = self.last_sent.before;
            }
        }
        if self.scout.seq == ticket.seq {
            self.scout.next = Time::PAST;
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
        let unstated_end = if is_timed {
            Time::PAST
        } else {
            self.stated_at + self.span().window.min(DEFAULT_WINDOW)
        };
        time >= self.reset.map_or(unstated_end, |reset| reset.latest)
    }

    pub fn blocks_until(&self) -> Time {
        let is_low = self.kind == Kind::Counted
            && self.credit.left < self.average.guess(self.unit.id(), self.size);
        self.held_until.max(
            self.reset
                .filter(|_| is_low)
                .map_or(Time::PAST, |reset| reset.latest),
        )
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

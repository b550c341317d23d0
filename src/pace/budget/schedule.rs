//! When a quota lets a call go.

use std::time::Duration;

use super::{
    Context,
    habits::Belief,
    meter::{DEFAULT_WINDOW, FIRST_TRANSIT, Kind, Meter},
};
use crate::pace::{
    Call, Denial, Pacing, Reason, Time, Wait, hold::check_pause, time::scale, wait::Claims,
};

const MAX_ADAPTIVE_GAP: Duration = Duration::from_secs(3);

impl Meter {
    /// The time that `cost` stands for at the quota's steady rate.
    fn steady(&self, cost: i64) -> Duration {
        scale(self.span().window, cost as f64 / self.size as f64)
    }

    /// What a call must leave unspent.
    pub fn reserve(&self, call: &Call, cost: i64, context: Context<'_>) -> i64 {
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
            return Err(Denial::NeverFits {
                unit: self.unit,
                cost: cost as u64,
                limit: limit as u64,
            });
        }
        check_pause(self.held_until, call, context.rules, now)?;
        wait.firm(self.held_until, Reason::Hold, claim);

        let reserve = self.reserve(call, cost, context);
        let spare = self.credit.left - reserve;
        let (until, reason) = match self.kind {
            Kind::Counted if spare >= cost => (
                self.last_sent.at + self.gap(cost, spare, context),
                Reason::Pace,
            ),
            Kind::Counted => (
                self.next_without_credit(cost, reserve, context),
                Reason::Budget,
            ),
            Kind::Concurrent if self.credit.in_flight() < self.size / i64::from(context.share) => {
                return Ok(());
            }
            Kind::Concurrent => (
                self.last_sent.at + context.timing.scout_interval(),
                Reason::Concurrency,
            ),
            Kind::Spread | Kind::Logged => {
                let allowed = (self.size - reserve) / i64::from(context.share) - cost;
                let has_room = self.log.falls_to(allowed.max(0), now, self.span());
                (
                    has_room.max(self.last_sent.at + self.gap(cost, spare, context)),
                    Reason::Pace,
                )
            }
        };
        let until = until.min(self.stated_at.max(self.last_sent.at) + context.rules.max_hold);
        // An answer may bring credit or a nearer reset.
        let is_firm =
            self.credit.in_flight() == 0 || self.kind == Kind::Spread && !self.log.awaits_answers();
        if is_firm {
            wait.firm(until, reason, claim)
        } else {
            wait.soft(until, reason, claim)
        }
        Ok(())
    }

    /// The time since the last call that one with credit leaves.
    pub fn gap(&self, cost: i64, spare: i64, context: Context<'_>) -> Duration {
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
                let spread = scale(
                    aim - self.last_sent.at,
                    1.0 / (spare / cost.max(1)).max(1) as f64,
                );
                let is_blind = is_doubted || context.share > 1 || is_even && spread.is_zero();
                if is_blind {
                    spread.max(self.steady(cost))
                } else {
                    spread
                }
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
        if is_even {
            gap.saturating_mul(context.share)
        } else {
            gap.min(MAX_ADAPTIVE_GAP)
        }
    }

    /// When a call that has no credit goes: as a scout, or because our log says that credit is back.
    fn next_without_credit(&self, cost: i64, reserve: i64, context: Context<'_>) -> Time {
        let (now, span) = (context.now, self.span());
        let lacking = reserve + cost - self.credit.left;
        let log_has_room = || {
            self.log
                .falls_to((self.size - reserve - cost).max(0), now, span)
        };
        if self.reset.is_none() && self.habits.longest_reset.is_zero() {
            let refilled =
                scale(self.refill.time_for(lacking, self.steady(lacking)), 1.25).min(span.window);
            let by_log = if self.window.is_some() {
                log_has_room()
            } else {
                Time::PAST
            };
            let patience = self.stated_at + DEFAULT_WINDOW + FIRST_TRANSIT;
            return self
                .scout
                .next
                .max(self.stated_at + refilled)
                .max(by_log.min(patience));
        }

        // Where only refusals state the reset, no answer will bring one.
        let is_unstated = self.habits.omits_reset && self.limit.is_some();
        let mut reset = self.reset.map_or_else(
            || {
                if is_unstated {
                    log_has_room()
                } else {
                    Time::PAST
                }
            },
            |reset| reset.latest,
        );
        if let Some(stated) = self.reset.filter(|_| self.trusts_log(context)) {
            // Our log knows more closely than a rounded reset when our own spending is given back.
            reset = reset.min(
                log_has_room()
                    .max(stated.earliest)
                    .max(stated.likely - stated.grain),
            );
        }
        if self.habits.early_scouts > 0 {
            reset = reset + self.steady(cost);
        }
        if self.habits.trickles == Belief::Confirmed {
            let margin = 1.25 + 0.25 * f64::from(self.habits.early_scouts);
            let trickled =
                self.stated_at + scale(self.steady(lacking), margin * f64::from(context.share));
            reset = reset.min(trickled.max(log_has_room()));
        }
        // A reset promises one call. Scouts must not take each unit as it comes back while a reserve is short.
        let restored = self.stated_at + self.steady(lacking - cost).min(span.window);
        let mut next = self
            .scout
            .next
            .max(if reserve > 0 { restored } else { Time::PAST });
        if self.scout.next > Time::PAST && self.limit.is_some() {
            // A second scout is in no hurry while our log says that it would be refused.
            next = log_has_room().clamp(next, next + span.transit);
        }
        if self.expects_refill(context) {
            next = next.min(log_has_room());
        }
        next.max(reset)
    }
}

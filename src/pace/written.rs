//! Limits that the user wrote down.

use std::time::Duration;

use super::{
    Call, Denial, Reason, Rules, Ticket, Time, Wait, WrittenLimit,
    call::{AverageCost, amount},
    log::{Log, Span},
    wait::WHOLE_HOST,
};
use crate::headers::Id;

/// The longest that a call is assumed to take to reach the server.
const MAX_TRANSIT: Duration = Duration::from_secs(5);

/// What has been spent under each of the policy's limits.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Written(Vec<Account>);

/// Accounts go by unit and span, not position, so workers whose policies differ can share them.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
struct Account {
    unit: Id,
    per: Duration,
    log: Log,
    average: AverageCost,
}

/// An account as the state file keeps it.
#[cfg(feature = "file")]
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct Spending {
    unit: Id,
    /// In microseconds.
    per: u64,
    /// When each amount stops counting.
    until: Vec<(Time, u64)>,
}

impl Account {
    fn is_for(&self, limit: &WrittenLimit) -> bool {
        self.unit == limit.unit.id() && self.per == limit.per
    }

    fn span(&self) -> Span {
        Span {
            window: self.per,
            transit: self.per.min(MAX_TRANSIT),
        }
    }
}

impl Written {
    fn account(&self, limit: &WrittenLimit) -> Option<&Account> {
        self.0.iter().find(|account| account.is_for(limit))
    }

    fn open(&mut self, limit: &WrittenLimit) -> &mut Account {
        let at = self
            .0
            .iter()
            .position(|account| account.is_for(limit))
            .unwrap_or_else(|| {
                let (log, average) = Default::default();
                self.0.push(Account {
                    unit: limit.unit.id(),
                    per: limit.per,
                    log,
                    average,
                });
                self.0.len() - 1
            });
        &mut self.0[at]
    }

    /// `share` is the number of workers that each keep this account on their own.
    pub fn check(
        &self,
        call: &Call,
        rules: &Rules,
        share: u32,
        now: Time,
        wait: &mut Wait,
    ) -> Result<(), Denial> {
        for limit in &rules.limits {
            let (account, count) = (self.account(limit), amount(limit.count));
            let cost = account
                .map(|account| account.average)
                .unwrap_or_default()
                .of(call, limit.unit.id(), count);
            if cost > count {
                return Err(Denial::NeverFits {
                    unit: limit.unit,
                    cost: cost as u64,
                    limit: limit.count,
                });
            }
            let Some(account) = account else { continue };
            let allowed = (count - rules.reserve(count, call.bulk)) / i64::from(share) - cost;
            let until = account.log.falls_to(allowed.max(0), now, account.span());
            wait.soft(until, Reason::WrittenLimit, WHOLE_HOST);
            let sooner = if account.log.awaits_answers() {
                account.span().transit
            } else {
                Duration::ZERO
            };
            wait.firm(until - sooner, Reason::WrittenLimit, WHOLE_HOST);
        }
        Ok(())
    }

    pub fn on_send(&mut self, call: &Call, ticket: &mut Ticket, rules: &Rules) {
        for limit in &rules.limits {
            let account = self.open(limit);
            let cost = account.average.of(call, account.unit, amount(limit.count));
            if call.stated_cost(account.unit).is_some() {
                account.average.record(cost as f64);
            }
            account.log.on_send(cost, ticket.left, account.span());
            ticket.written.push(cost);
        }
    }

    /// Moves a ticket's spending to `now`. Returns whether every limit still holds.
    pub fn on_late_departure(&mut self, ticket: &Ticket, rules: &Rules, now: Time) -> bool {
        let mut fits = true;
        for (limit, &cost) in rules.limits.iter().zip(&ticket.written) {
            let account = self.open(limit);
            account.log.on_refund(cost, ticket.left);
            fits &= account
                .log
                .falls_to(amount(limit.count) - cost, now, account.span())
                <= now;
            account.log.on_send(cost, now, account.span());
        }
        fits
    }

    pub fn on_refund(&mut self, ticket: &Ticket, rules: &Rules) {
        for (limit, &cost) in rules.limits.iter().zip(&ticket.written) {
            self.open(limit).log.on_refund(cost, ticket.left);
        }
    }

    pub fn on_answer(&mut self, ticket: &Ticket, rules: &Rules, now: Time) {
        for (limit, &cost) in rules.limits.iter().zip(&ticket.written) {
            let account = self.open(limit);
            account
                .log
                .on_answer(cost, ticket.left, now, account.span());
        }
    }

    pub fn used(&self, limit: &WrittenLimit, now: Time) -> i64 {
        self.account(limit)
            .map_or(0, |account| account.log.used(now, account.span()))
    }

    /// When the last spending stops counting.
    pub fn matters_until(&self, now: Time) -> Time {
        self.0
            .iter()
            .map(|account| account.log.falls_to(0, now, account.span()))
            .max()
            .unwrap_or(now)
    }

    #[cfg(feature = "file")]
    pub fn remember(&self, now: Time, to_wall: impl Fn(Time) -> Time) -> Vec<Spending> {
        let accounts = self.0.iter().map(|account| {
            let expiries = account.log.expiries(now, account.span()).into_iter();
            let until = expiries
                .map(|(time, amount)| (to_wall(time), amount.unsigned_abs()))
                .collect();
            Spending {
                unit: account.unit,
                per: account.per.as_micros() as u64,
                until,
            }
        });
        accounts
            .filter(|spending| !spending.until.is_empty())
            .collect()
    }

    #[cfg(feature = "file")]
    pub fn recall(&mut self, memory: &[Spending], rules: &Rules, now: Time, wall: Time) {
        for limit in &rules.limits {
            let is_its = |spending: &&Spending| {
                spending.unit == limit.unit.id()
                    && u128::from(spending.per) == limit.per.as_micros()
            };
            let parts = memory
                .iter()
                .find(is_its)
                .into_iter()
                .flat_map(|spending| spending.until.iter().take(1_024));
            for &(until, spent) in parts.filter(|(until, _)| *until > wall) {
                let account = self.open(limit);
                let left = (until - wall).min(limit.per + account.span().transit);
                account
                    .log
                    .enter(amount(spent), now + left - limit.per, account.span());
            }
        }
    }

    #[cfg(feature = "redis")]
    pub fn divide(&mut self, parts: u32) {
        self.0
            .iter_mut()
            .for_each(|account| account.log.divide(parts));
    }

    /// Enters what a worker spent on its own since `since`.
    #[cfg(feature = "redis")]
    pub fn absorb(&mut self, alone: &Written, since: Time, rules: &Rules, now: Time) {
        for limit in &rules.limits {
            let spent = alone
                .account(limit)
                .map_or(0, |own| own.log.answered_since(since.max(now - own.per)));
            let account = self.open(limit);
            account.log.enter(spent, now, account.span());
        }
    }
}

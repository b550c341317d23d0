//! Limits that the user wrote down.

use std::time::Duration;

use super::{
    Call, Denial, Reason, Rules, Ticket, Time, Wait, WrittenLimit,
    call::{AverageCost, amount},
    log::{Log, Span},
    snapshot,
    wait::WHOLE_HOST,
};
use crate::headers::{Id, Unit};

/// The longest that a call is assumed to take to reach the server.
const MAX_TRANSIT: Duration = Duration::from_secs(5);

/// What has been spent under each of the policy's limits.
#[derive(Clone, Debug, Default)]
pub(super) struct Written(Vec<Account>);

/// Accounts go by unit and span, not position, so workers whose policies differ can share them.
#[derive(Clone, Debug)]
struct Account {
    unit: Id,
    per: Duration,
    log: Log,
    average: AverageCost,
}

impl Account {
    fn is_for(&self, limit: &WrittenLimit) -> bool {
        self.unit == limit.unit.id() && self.per == limit.per
    }

    fn span(&self) -> Span {
        span(self.per)
    }
}

fn span(per: Duration) -> Span {
    Span {
        window: per,
        transit: per.min(MAX_TRANSIT),
    }
}

/// A request counts as one unless it says otherwise. In another unit it costs the average of those that do say.
fn cost_of(call: &Call, limit: &WrittenLimit, average: AverageCost) -> i64 {
    let guess = if limit.unit == Unit::REQUESTS {
        1
    } else {
        average.get(amount(limit.count))
    };
    call.stated_cost(limit.unit.id()).unwrap_or(guess)
}

impl snapshot::Account {
    /// When each part of what still counts stops counting, in order.
    pub fn expiries(&self, now: Time) -> Vec<(Time, i64)> {
        Log::restored(&self.log).expiries(now, span(self.per))
    }

    /// The reverse of [`expiries`](Self::expiries). No part counts for longer than one spent `now` would.
    pub fn from_expiries(
        unit: Id,
        per: Duration,
        expiries: impl Iterator<Item = (Time, i64)>,
        now: Time,
    ) -> Self {
        let entry = |(expiry, amount): (Time, i64)| {
            let counted = (expiry - per).min(now + span(per).transit);
            snapshot::Entry {
                first: counted,
                last: counted,
                amount,
            }
        };
        snapshot::Account {
            unit,
            per,
            log: snapshot::Log {
                departed: Vec::new(),
                counted: expiries.map(entry).collect(),
            },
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
            let average = account.map(|account| account.average).unwrap_or_default();
            let cost = cost_of(call, limit, average);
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
            let cost = cost_of(call, limit, account.average);
            if call.stated_cost(account.unit).is_some() {
                account.average.record_stated(cost);
            }
            account.log.on_send(cost, ticket.departed, account.span());
            ticket.written.push(cost);
        }
    }

    /// Moves a ticket's spending to `now`. Returns whether every limit still holds.
    pub fn on_late_departure(&mut self, ticket: &Ticket, rules: &Rules, now: Time) -> bool {
        let mut fits = true;
        for (limit, &cost) in rules.limits.iter().zip(&ticket.written) {
            let account = self.open(limit);
            account.log.on_refund(cost, ticket.departed);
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
            self.open(limit).log.on_refund(cost, ticket.departed);
        }
    }

    pub fn on_answer(&mut self, ticket: &Ticket, rules: &Rules, now: Time) {
        for (limit, &cost) in rules.limits.iter().zip(&ticket.written) {
            let account = self.open(limit);
            account
                .log
                .on_answer(cost, cost, ticket.departed, now, account.span());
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

    pub fn snapshot(&self) -> Vec<snapshot::Account> {
        let save = |account: &Account| snapshot::Account {
            unit: account.unit,
            per: account.per,
            log: account.log.snapshot(),
        };
        self.0.iter().map(save).collect()
    }

    /// This worker's own guesses at costs are kept.
    pub fn restore(&mut self, saved: &[snapshot::Account]) {
        let restore = |saved: &snapshot::Account| {
            let own = self
                .0
                .iter()
                .find(|own| (own.unit, own.per) == (saved.unit, saved.per));
            let average = own.map(|own| own.average).unwrap_or_default();
            Account {
                unit: saved.unit,
                per: saved.per,
                log: Log::restored(&saved.log),
                average,
            }
        };
        self.0 = saved.iter().map(restore).collect();
    }

    pub fn divide(&mut self, parts: u32) {
        self.0
            .iter_mut()
            .for_each(|account| account.log.divide(parts));
    }

    /// Enters what a worker spent on its own since `since`.
    pub fn absorb(&mut self, alone: &Written, since: Time, rules: &Rules, now: Time) {
        for limit in &rules.limits {
            let spent = alone
                .account(limit)
                .map_or(0, |own| own.log.counted_since(since.max(now - own.per)));
            let account = self.open(limit);
            account.log.enter(spent, now, account.span());
        }
    }
}

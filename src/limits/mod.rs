//! Limits that the user wrote down.

mod fleet;
mod ration;

use std::{collections::BTreeMap, time::Duration};

use smallvec::SmallVec;

pub(crate) use self::{
    fleet::Absent,
    ration::{Seat, View},
};
use crate::{
    base::{Id, Log, Span, Time, amount},
    headers::Unit,
    model::{
        AverageCost, Backlog, Call, Context, Costs, Denial, Estimate, Permit, Reason, Rules, Spent,
        Wait, WrittenLimit, cost_in, further_rounds, snapshot,
    },
};

/// The longest that a call is assumed to take to reach the server.
const MAX_TRANSIT: Duration = Duration::from_secs(5);
/// Past this many accounts with spending that still counts, a call that needs a new one fails.
const MAX_ACCOUNTS: usize = 1 << 18;
/// Empty accounts are looked for once there are this many, and then each time that their number has doubled.
const FIRST_SWEEP: usize = 64;

/// An account's id and span.
type Key = (Id, Duration);

/// What has been spent under the policy's limits. A limit has one *account*, or one for each value of its key.
///
/// Accounts go by id and span, so workers whose policies differ can share them. The id of a limit with `only` or
/// `per_key` includes its place among such limits, so those must be in the same order in all workers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Written {
    accounts: BTreeMap<Key, Log>,
    /// The guess at the cost of calls that state none, for each limit.
    averages: Vec<AverageCost>,
    sweep_at: usize,
    /// No sweep comes before this.
    next_sweep: Time,
    fleet: Option<Box<fleet::FleetBooks>>,
}

impl Spent {
    fn key(&self) -> Key {
        (self.account, self.per)
    }

    /// How much of the limit a call of this priority may use.
    fn count(&self, call: &Call, rules: &Rules) -> i64 {
        let count = amount(rules.limits[self.limit].count);
        count - rules.reserve(count, call.bulk)
    }
}

/// What an answered attempt is entered with, so that its cost can be corrected later.
#[derive(Clone, Debug)]
pub(crate) struct Reservation {
    generation: u32,
    departed: Time,
    answered: Time,
    spent: SmallVec<[Spent; 2]>,
}

impl Call {
    /// Whether its cost in this unit may be corrected later, which that of one plain request may not.
    fn is_estimated_in(&self, unit: Id) -> bool {
        unit != Unit::REQUESTS.id() || self.stated_cost(unit).is_some()
    }
}

impl Permit {
    /// `None` if it was charged as one plain request, or not at all, which leaves nothing to correct.
    pub fn reservation(&self, call: &Call, answered: Time) -> Option<Reservation> {
        let is_estimate = |spent: &Spent| call.is_estimated_in(spent.unit);
        self.written.iter().any(is_estimate).then(|| Reservation {
            generation: self.generation,
            departed: self.departed,
            answered,
            spent: self.written.clone(),
        })
    }
}

impl Reservation {
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// Records a correction that has been made.
    pub fn correct(&mut self, costs: &Costs) {
        for spent in &mut self.spent {
            spent.cost = cost_in(costs, spent.unit).unwrap_or(spent.cost);
        }
    }
}

fn span(per: Duration) -> Span {
    Span {
        window: per,
        transit: per.min(MAX_TRANSIT),
    }
}

impl snapshot::Account {
    /// When each part of what still counts stops counting, in order.
    pub fn expiries(&self, now: Time) -> Vec<(Time, i64)> {
        Log::restored(&self.log).expiries(now, span(self.per))
    }

    /// The reverse of [`expiries`](Self::expiries). No part counts for longer than one spent `now` would.
    pub fn from_expiries(
        id: Id,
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
            id,
            per,
            log: snapshot::Log {
                departed: Vec::new(),
                counted: expiries.map(entry).collect(),
            },
        }
    }
}

impl Written {
    /// What a call would be charged. A request counts as one unless it says otherwise. In another unit it costs the
    /// average of those that do say.
    fn charges<'a>(&'a self, call: &'a Call, rules: &'a Rules) -> impl Iterator<Item = Spent> + 'a {
        let limits = rules.limits.iter().zip(&call.accounts).enumerate();
        limits.filter_map(|(position, (limit, account))| {
            let guess = match self.averages.get(position) {
                Some(average) if limit.unit != Unit::REQUESTS => average.get(amount(limit.count)),
                _ => 1,
            };
            Some(Spent {
                limit: position,
                unit: limit.unit.id(),
                per: limit.per,
                account: (*account)?,
                cost: call.stated_cost(limit.unit.id()).unwrap_or(guess),
            })
        })
    }

    fn open(&mut self, key: Key) -> &mut Log {
        let log = self.accounts.entry(key).or_default();
        if let Some(fleet) = &mut self.fleet {
            fleet.touched.insert(key);
            log.keep_changes(span(key.1));
        }
        log
    }

    /// Makes a change to the account of a call that was admitted at `admitted`, and to the worker's ration.
    fn change(&mut self, key: Key, admitted: Time, change: impl Fn(&mut Log, Span)) {
        change(self.open(key), span(key.1));
        if let Some(own) = self.ration().and_then(|ration| ration.own(key, admitted)) {
            change(own, span(key.1));
        }
    }

    /// Stands for the accounts that a call needs. Calls that need different ones do not wait for each other.
    pub fn needs(&self, call: &Call, rules: &Rules) -> Id {
        let needed = self.charges(call, rules).filter(|spent| spent.cost > 0);
        needed.fold(Id::EMPTY, |needs, spent| needs.and_id(spent.account))
    }

    pub fn check(
        &self,
        call: &Call,
        rules: &Rules,
        now: Time,
        wait: &mut Wait,
    ) -> Result<(), Denial> {
        let empty = Log::default();
        for spent in self.charges(call, rules).filter(|spent| spent.cost > 0) {
            let (limit, key) = (&rules.limits[spent.limit], spent.key());
            let ((part, cost), span) = (spent.part_and_cost(), span(limit.per));
            if cost > amount(limit.count) {
                return Err(Denial::NeverFits {
                    unit: limit.unit,
                    cost: cost as u64,
                    limit: limit.count,
                });
            }
            let (claim, log) = (wait.draw_on(part.key()), self.accounts.get(&key));
            if log.is_none() && self.accounts.len() >= MAX_ACCOUNTS && now < self.next_sweep {
                return Err(Denial::TooManyKeys {
                    limit: MAX_ACCOUNTS,
                });
            }
            let (log, count) = (log.unwrap_or(&empty), spent.count(call, rules));
            let until = log.falls_to((count - cost).max(0), now, span);
            let fits = self.fits_from(key, log, count, cost, now);
            wait.soft(until.max(fits), Reason::WrittenLimit, claim);
            let is_estimated = call.is_estimated_in(spent.unit) && until > now;
            wait.rests_on_estimates |= is_estimated;
            match log.awaits_answers() {
                true if is_estimated => {}
                true => wait.firm(until - span.transit, Reason::WrittenLimit, claim),
                false => wait.firm(until, Reason::WrittenLimit, claim),
            }
        }
        Ok(())
    }

    /// Raises `estimate` to when each of the call's accounts has room for it behind the `backlog`. No call goes
    /// before `start`.
    pub fn estimate(
        &self,
        call: &Call,
        backlog: &Backlog,
        start: Time,
        context: Context<'_>,
        estimate: &mut Estimate,
    ) {
        let (rules, empty) = (context.rules, Log::default());
        for spent in self.charges(call, rules).filter(|spent| spent.cost > 0) {
            let ((part, cost), count) = (spent.part_and_cost(), spent.count(call, rules));
            // A span takes only whole calls.
            let room = (count - count % cost).max(cost);
            let amount = backlog.of(part) + cost;
            let in_last_span = (amount - 1) % room + 1;
            let log = self.accounts.get(&spent.key()).unwrap_or(&empty);
            let first = log.falls_to((count - in_last_span).max(0), context.now, span(spent.per));
            let period = spent.per.saturating_add(context.timing.usual());
            let rounds = further_rounds(amount, room, period);
            if first > start || !rounds.is_zero() {
                estimate.raise(first.max(start) + rounds, Reason::WrittenLimit);
            }
        }
    }

    pub fn on_send(&mut self, call: &Call, permit: &mut Permit, rules: &Rules) {
        if rules.limits.is_empty() {
            return;
        }
        self.sweep_if_due(permit.admitted);
        permit.written.extend(self.charges(call, rules));
        self.averages
            .resize(rules.limits.len(), AverageCost::default());
        for spent in &permit.written {
            if call.stated_cost(spent.unit).is_some() {
                self.averages[spent.limit].record_stated(spent.cost);
            }
            self.change(spent.key(), permit.admitted, |log, span| {
                log.on_send(spent.cost, permit.departed, span);
            });
        }
    }

    /// Drops the accounts whose spending no longer counts.
    fn sweep_if_due(&mut self, now: Time) {
        if self.accounts.len() < self.sweep_at.max(FIRST_SWEEP) || now < self.next_sweep {
            return;
        }
        self.accounts
            .retain(|(_, per), log| log.used(now, span(*per)) > 0);
        if let Some(fleet) = &mut self.fleet {
            fleet.on_sweep(&self.accounts, now);
        }
        self.sweep_at = (self.accounts.len() * 2).min(MAX_ACCOUNTS);
        // A table that is nearly full would otherwise be swept for each new key.
        let is_crowded = self.sweep_at == MAX_ACCOUNTS;
        self.next_sweep = now + Duration::from_secs(is_crowded.into());
    }

    /// Moves a permit's spending to `now`. Returns whether every limit still holds.
    pub fn on_late_departure(&mut self, permit: &Permit, rules: &Rules, now: Time) -> bool {
        let mut fits = true;
        for spent in permit.written.iter().filter(|spent| spent.cost > 0) {
            let key = spent.key();
            self.change(key, permit.admitted, |log, span| {
                log.on_refund(spent.cost, permit.departed);
                log.on_send(spent.cost, now, span);
            });
            let limit = rules.limits.get(spent.limit);
            let count = limit.map_or(0, |limit| amount(limit.count));
            fits &= self.open(key).falls_to(count, now, span(key.1)) <= now;
        }
        fits
    }

    pub fn on_refund(&mut self, permit: &Permit) {
        for spent in &permit.written {
            self.change(spent.key(), permit.admitted, |log, _| {
                log.on_refund(spent.cost, permit.departed);
            });
        }
    }

    pub fn on_answer(&mut self, permit: &Permit, now: Time) {
        for spent in &permit.written {
            self.change(spent.key(), permit.admitted, |log, span| {
                log.on_answer(spent.cost, spent.cost, permit.departed, now, span);
            });
        }
    }

    /// An answered call turns out to have cost this. What it cost beyond its charge counts from now.
    pub fn correct(&mut self, reservation: &Reservation, costs: &Costs, rules: &Rules, now: Time) {
        for spent in &reservation.spent {
            let Some(real) = cost_in(costs, spent.unit) else {
                continue;
            };
            // New rules may have a limit of another unit in that position.
            let limit = rules.limits.get(spent.limit);
            if limit.is_some_and(|limit| limit.unit.id() == spent.unit)
                && let Some(average) = self.averages.get_mut(spent.limit)
            {
                average.record_inferred(real as f64);
            }
            self.change(spent.key(), reservation.departed, |log, span| {
                if real > spent.cost {
                    log.enter(real - spent.cost, now, span);
                } else {
                    log.give_back(
                        spent.cost - real,
                        reservation.departed,
                        reservation.answered,
                        span,
                    );
                }
            });
        }
    }

    /// A limit that the `old` rules had too keeps its accounts. One whose span is new starts from what was spent under
    /// the old limits on the same calls.
    pub fn on_new_rules(&mut self, old: &Rules, new: &Rules) {
        let mut averages = Vec::new();
        for limit in &new.limits {
            let is_kin = |other: &&WrittenLimit| other.id == limit.id;
            let position = old.limits.iter().position(|other| is_kin(&other));
            let average = position.and_then(|position| self.averages.get(position));
            averages.push(average.copied().unwrap_or_default());

            let spans = old.limits.iter().filter(is_kin).map(|other| other.per);
            if spans.clone().all(|per| per != limit.per)
                && let Some(longest) = spans.max()
            {
                self.carry_over(longest, limit.per);
            }
        }
        self.averages = averages;
    }

    /// An account does not say which limit it belongs to, so all with that span are copied.
    fn carry_over(&mut self, from: Duration, to: Duration) {
        let accounts = self.accounts.iter().filter(|((_, per), _)| *per == from);
        let copies = accounts.map(|((id, _), log)| (*id, Log::restored(&log.snapshot())));
        for (id, log) in copies.collect::<Vec<_>>() {
            self.accounts
                .entry((id, to))
                .or_default()
                .raise_to(log, span(to));
        }
    }

    /// What still counts in the account of a limit that has no key.
    pub fn used(&self, limit: &WrittenLimit, now: Time) -> i64 {
        let log = self.accounts.get(&(limit.id, limit.per));
        log.map_or(0, |log| log.used(now, span(limit.per)))
    }

    /// When the last spending stops counting.
    pub fn matters_until(&self, now: Time) -> Time {
        let ends = self
            .accounts
            .iter()
            .map(|((_, per), log)| log.falls_to(0, now, span(*per)));
        ends.max().unwrap_or(now)
    }

    pub fn snapshot(&self) -> Vec<snapshot::Account> {
        let accounts = self.accounts.iter();
        accounts
            .map(|(&(id, per), log)| snapshot::Account {
                id,
                per,
                log: log.snapshot(),
            })
            .collect()
    }

    /// This worker's own guesses at costs are kept.
    pub fn restore(&mut self, saved: &[snapshot::Account]) {
        let saved = saved.iter().take(MAX_ACCOUNTS);
        self.accounts = saved
            .map(|saved| ((saved.id, saved.per), Log::restored(&saved.log)))
            .collect();
    }
}

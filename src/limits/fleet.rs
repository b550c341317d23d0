//! Accounts that hold a whole fleet's spending.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use smallvec::SmallVec;

use super::{Key, MAX_ACCOUNTS, Seat, Written, ration::Ration, span};
use crate::{
    base::{Id, Log, Time},
    model::{Call, Intake, Need, Part, Rules, Spent, Take, snapshot},
};

#[derive(Clone, Debug, Default)]
pub(super) struct FleetBooks {
    /// The accounts whose logs have changes that the others have not been told.
    pub touched: BTreeSet<Key>,
    ration: Option<Ration>,
    absent: Absent,
}

/// So many `workers` `of` a fleet may be spending their shares of each limit without our hearing of it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Absent {
    pub workers: u32,
    pub of: u32,
}

impl FleetBooks {
    /// Only these accounts are left.
    pub fn on_sweep(&mut self, accounts: &BTreeMap<Key, Log>, now: Time) {
        self.touched.retain(|key| accounts.contains_key(key));
        self.ration.iter_mut().for_each(|ration| ration.sweep(now));
    }
}

impl Spent {
    pub(crate) fn part_and_cost(&self) -> (Part, i64) {
        let (id, per) = self.key();
        (Part::Account(id, per), self.cost)
    }
}

fn of_accounts(takes: &[Take]) -> impl Iterator<Item = (Key, i64)> {
    takes.iter().filter_map(|take| match take.part {
        Part::Account(id, per) => Some(((id, per), take.amount)),
        _ => None,
    })
}

impl Written {
    pub fn join_fleet(&mut self) {
        self.fleet = Some(Box::default());
    }

    pub(super) fn ration(&mut self) -> Option<&mut Ration> {
        self.fleet.as_mut()?.ration.as_mut()
    }

    pub fn begin_ration(&mut self, seat: Seat, usual: Duration, now: Time) {
        if let Some(fleet) = &mut self.fleet {
            let begin = || Ration::begin(seat, &self.accounts, usual, now);
            fleet.ration.get_or_insert_with(begin);
        }
    }

    pub fn end_ration(&mut self) {
        self.fleet.iter_mut().for_each(|fleet| fleet.ration = None);
    }

    pub fn leave_to_absent(&mut self, absent: Absent) {
        self.fleet
            .iter_mut()
            .for_each(|fleet| fleet.absent = absent);
    }

    /// When a call of `cost` fits beside what other workers may be spending unheard, under a limit of `count`.
    pub(super) fn fits_from(&self, key: Key, log: &Log, count: i64, cost: i64, now: Time) -> Time {
        match self.fleet.as_deref() {
            Some(FleetBooks {
                ration: Some(ration),
                ..
            }) => ration.allows_from(key, log, count.max(cost), cost, now),
            Some(FleetBooks { absent, .. }) if absent.workers > 0 => {
                let share = count.unsigned_abs().div_ceil(absent.of.into()) as i64;
                let allowed = count - share * i64::from(absent.workers) - cost;
                log.falls_to(allowed.max(0), now, span(key.1))
            }
            _ => Time::PAST,
        }
    }

    pub fn take_news(&mut self) -> Vec<snapshot::Account> {
        let touched = self.fleet.as_mut().map(|fleet| &mut fleet.touched);
        let touched = touched.map(std::mem::take).unwrap_or_default();
        let changes = touched.into_iter().filter_map(|(id, per)| {
            let log = self.accounts.get_mut(&(id, per))?.take_changes();
            (!log.is_empty()).then_some(snapshot::Account { id, per, log })
        });
        changes.collect()
    }

    /// A copy without accounts.
    pub fn draft(&self) -> Written {
        let draft = |fleet: &FleetBooks| FleetBooks {
            touched: BTreeSet::new(),
            ration: fleet.ration.as_ref().map(Ration::draft),
            absent: fleet.absent,
        };
        Written {
            averages: self.averages.clone(),
            fleet: self.fleet.as_deref().map(draft).map(Box::new),
            // A sweep would drop a lent account that is empty, and it would then be lent again.
            next_sweep: Time::NEVER,
            ..Written::default()
        }
    }

    /// Copies the accounts of a call to a draft that lacks them.
    pub fn lend(&self, draft: &mut Written, call: &Call, rules: &Rules) {
        let ration = self.fleet.as_ref().and_then(|fleet| fleet.ration.as_ref());
        for key in self.charges(call, rules).map(|spent| spent.key()) {
            if draft.accounts.contains_key(&key) {
                continue;
            }
            let log = self.accounts.get(&key).cloned().unwrap_or_default();
            draft.accounts.insert(key, log);
            if let Some((ration, draft)) = ration.zip(draft.ration()) {
                ration.lend(draft, key);
            }
        }
    }

    pub fn add_needs(
        &self,
        call: &Call,
        rules: &Rules,
        now: Time,
        needs: &mut SmallVec<[Need; 4]>,
    ) {
        for spent in self.charges(call, rules).filter(|spent| spent.cost > 0) {
            let (key, count) = (spent.key(), spent.count(call, rules));
            let log = self.accounts.get(&key);
            let used = log.map_or(0, |log| log.used(now, span(key.1)));
            let (part, cost) = spent.part_and_cost();
            needs.push(Need::new(part, cost, count - used));
        }
    }

    pub fn on_own_bid(&mut self, takes: &[Take], at: Time) {
        for (key, amount) in of_accounts(takes) {
            self.open(key).on_told_sent(amount, at);
        }
    }

    /// An account for other workers' spending. `None` if the table is full.
    fn open_for_others(&mut self, key: Key, now: Time) -> Option<&mut Log> {
        self.sweep_if_due(now);
        let has_room = self.accounts.len() < MAX_ACCOUNTS || self.accounts.contains_key(&key);
        has_room.then(|| self.accounts.entry(key).or_default())
    }

    pub fn hear_bid(&mut self, takes: &[Take], at: Time) {
        for (key, amount) in of_accounts(takes) {
            if let Some(log) = self.open_for_others(key, at) {
                log.hear_sent(amount, at, span(key.1));
            }
        }
    }

    pub fn hear(&mut self, changes: &[snapshot::Account], now: Time) {
        for account in changes {
            if let Some(log) = self.open_for_others((account.id, account.per), now) {
                log.hear(&account.log, span(account.per));
            }
        }
    }

    pub fn take_in(
        &mut self,
        accounts: &[snapshot::Account],
        travelling: &[snapshot::Account],
        intake: Intake,
        unseen: impl Fn(Id) -> i64,
        now: Time,
    ) {
        for account in accounts {
            let (span, mut theirs) = (span(account.per), Log::restored(&account.log));
            let unseen = unseen(Part::Account(account.id, account.per).key());
            theirs.enter(snapshot::count(unseen), now, span);
            let key = |account: &snapshot::Account| (account.id, account.per);
            if let Ok(index) = travelling.binary_search_by_key(&key(account), key) {
                theirs.hear(&travelling[index].log, span);
            }
            if let Some(log) = self.open_for_others((account.id, account.per), now) {
                match intake {
                    Intake::Replace => log.replace(theirs, span),
                    Intake::Merge => log.raise_to(theirs, span),
                }
            }
        }
    }
}

//! What has been read of one scope from the keys of earlier releases. Times are on Redis's clock until it is handed over.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    base::{Id, Time, count},
    model::{
        Rules, Scope,
        snapshot::{Holder, NarrowAccount, Quota, Route, Snapshot, Spending},
    },
    store::record::Clocks,
};

/// Whether spending is entered by when its calls left, or by when they had been answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Entered {
    Departed,
    Answered,
}

#[derive(Debug, Default)]
pub(in crate::store::redis) struct Imported {
    pub(super) snapshot: Snapshot,
    accounts: BTreeMap<(Id, Duration, Entered), Spending>,
    /// The last round of each worker of format 2, by which an entry that was sent twice counts once.
    pub(super) rounds: BTreeMap<u64, u64>,
    /// The worker and round of the entry whose news a summary of format 2 has already.
    pub(super) early_news: Option<(u64, u64)>,
    /// What the bids of format 2 have taken of each account in all.
    pub(super) totals: BTreeMap<Id, i64>,
}

impl Imported {
    pub(super) fn hold_until(&mut self, until: i64) {
        self.snapshot.held_until = self.snapshot.held_until.max(Time::from_micros(until));
    }

    pub(super) fn quota(&mut self, id: Id) -> Option<&mut Quota> {
        self.snapshot
            .quotas
            .iter_mut()
            .find(|quota| quota.terms.id == id)
    }

    pub(super) fn set_quota(&mut self, quota: Quota) {
        match self.quota(quota.terms.id) {
            Some(known) => {
                *known = Quota {
                    held_until: known.held_until.max(quota.held_until),
                    ..quota
                }
            }
            None => self.snapshot.quotas.push(quota),
        }
    }

    pub(super) fn set_route(&mut self, route: Route) {
        self.snapshot.routes.retain(|known| known.id != route.id);
        self.snapshot.routes.push(route);
    }

    /// A negative amount comes off the spending that is nearest in time.
    pub(super) fn spend(
        &mut self,
        account: u32,
        per: Duration,
        entered: Entered,
        at: i64,
        mut amount: i64,
    ) {
        let spending = self
            .accounts
            .entry((Id::from_number(account.into()), per, entered))
            .or_default();
        let at = Time::from_micros(at);
        while amount < 0 {
            let Some(nearest) = (0..spending.len())
                .min_by_key(|index| spending[*index].0.as_micros().abs_diff(at.as_micros()))
            else {
                return;
            };
            let (time, there) = spending.swap_remove(nearest);
            amount += there;
            if amount > 0 {
                return spending.push((time, amount));
            }
        }
        spending.extend((amount > 0).then_some((at, count(amount))));
    }

    /// Puts it all on the layer's clock.
    pub fn read(
        mut self,
        scope: Scope,
        rules: &Rules,
        clocks: Clocks,
    ) -> (Snapshot, Vec<NarrowAccount>) {
        let skew = clocks
            .now
            .as_micros()
            .saturating_sub(clocks.store.as_micros());
        let local =
            |time: Time, longest| time.shifted(skew).clamp(Time::PAST, clocks.now + longest);
        let snapshot = &mut self.snapshot;
        snapshot.is_narrow = true;
        snapshot.held_until = local(snapshot.held_until, rules.max_hold);
        snapshot
            .held_routes
            .iter_mut()
            .for_each(|(_, until)| *until = local(*until, rules.max_hold));
        for quota in &mut snapshot.quotas {
            quota.stated_at = local(quota.stated_at, Duration::ZERO);
            quota.reset = quota
                .reset
                .map(|reset| local(reset, rules.furthest_reset()));
            quota.held_until = local(quota.held_until, rules.max_hold);
        }
        let mut accounts = BTreeMap::<_, Spending>::new();
        for ((id, per, entered), spending) in self.accounts {
            let transit = if entered == Entered::Departed {
                per.min(Holder::MAX_TRANSIT)
            } else {
                Duration::ZERO
            };
            let counted = spending
                .into_iter()
                .map(|(at, amount)| (local(at, Duration::ZERO) + transit, amount));
            accounts.entry((id, per)).or_default().extend(counted);
        }
        let accounts = accounts
            .into_iter()
            .map(|((id, per), spending)| NarrowAccount {
                scope,
                id,
                per,
                spending,
            });
        (self.snapshot, accounts.collect())
    }
}

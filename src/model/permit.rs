//! The permission that the rules give each attempt.

use smallvec::SmallVec;
use std::time::Duration;

use super::{
    charge::{Charge, Spent},
    part::{Part, Scope},
};
use crate::base::{Id, Mark, Time};

/// Permission for one attempt, and what was known when it was given.
#[derive(Clone, Debug)]
pub(crate) struct Permit {
    pub scope: Scope,
    /// Its place among all the host's attempts, and among those of its scope.
    pub seq: u64,
    pub seq_in_scope: u64,
    pub is_bulk: bool,
    pub route: Id,
    pub member: Option<Id>,
    pub cost_key: Id,
    /// When it was admitted, and when it left.
    pub admitted: Time,
    pub departed: Time,
    /// Calls in flight when it left, itself included.
    pub level: u32,
    /// It was admitted although a guess capped the calls in flight below that.
    pub is_over_cap: bool,
    /// Set if a store has granted it. It may leave from then on, which may lie ahead.
    pub granted_for: Option<Time>,
    /// The least time between the previous departure and this one.
    pub gap: Duration,
    /// The same for the previous departure under one quota: the quota that spaces it furthest, and by how much.
    pub quota_gap: Option<(Id, Duration)>,
    /// The probe gate that would hold its route.
    pub route_gate: Id,
    /// The probe gate that it passed as a scout.
    pub gate: Option<Id>,
    /// It went although the quotas that it was guessed to draw on had nothing for it, to test that guess.
    pub is_test: bool,
    /// An earlier attempt of its call ended in a fault.
    pub has_failed_before: bool,
    pub charges: SmallVec<[Charge; 2]>,
    /// What it was charged under each written limit.
    pub written: SmallVec<[Spent; 1]>,
}

impl Permit {
    pub fn mark(&self) -> Mark {
        Mark {
            seq: self.seq,
            at: self.admitted,
        }
    }

    /// The quotas, accounts and gate that it took something of.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        let quotas = self.charges.iter().map(|charge| Part::Quota(charge.meter));
        let accounts = self
            .written
            .iter()
            .map(|spent| Part::Account(spent.account));
        quotas.chain(accounts).chain(self.gate.map(Part::ProbeGate))
    }

    /// Whether it went ahead of others to find out about its route or quota.
    pub fn is_scout(&self) -> bool {
        self.gate.is_some() || self.charges.iter().any(Charge::is_for_scout)
    }

    /// Whether its departure must be confirmed even if it leaves at once.
    pub fn is_spaced(&self) -> bool {
        !self.gap.is_zero() || self.quota_gap.is_some()
    }

    pub fn space_under(&mut self, meter: Id, gap: Duration) {
        if gap > self.quota_gap.map_or(Duration::ZERO, |(_, gap)| gap) {
            self.quota_gap = Some((meter, gap));
        }
    }
}

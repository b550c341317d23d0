//! What a store has said that calls must wait for.

#![cfg_attr(
    not(feature = "redis"),
    allow(dead_code, reason = "only Redis shares a host")
)]

use foldhash::HashMap;

use crate::{
    base::Time,
    model::{Call, Resource, Wait, exchange::Deferral},
};

/// Deferrals that have ended are looked for once there are this many, and then each time that their number has doubled.
const FIRST_SWEEP: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Deferrals {
    /// For normal calls and for bulk ones.
    by_resource: HashMap<Resource, [Option<Deferral>; 2]>,
    sweep_at: usize,
}

impl Deferrals {
    pub fn check(&self, call: &Call, now: Time, wait: &mut Wait) {
        // The store may have deferred this call on a part that the rules here do not know it to draw on.
        let unforeseen =
            (call.history.deferred_on).filter(|part| wait.draws().all(|(drawn, _)| drawn != *part));
        let parts = wait.draws().chain(unforeseen.map(|part| (part, i64::MAX)));
        let deferred = parts.filter_map(|(part, cost)| {
            let deferral = self.by_resource.get(&part.of(call.scope))?[usize::from(call.bulk)]?;
            (now < deferral.until && cost >= deferral.cost).then_some(deferral)
        });
        for deferral in Vec::from_iter(deferred) {
            wait.soft(deferral.until, deferral.reason, deferral.part);
            wait.at_least = wait.at_least.max(deferral.at_least);
        }
    }

    #[cfg(feature = "redis")]
    pub fn insert(&mut self, call: &Call, deferral: Deferral, now: Time) {
        if self.by_resource.len() >= self.sweep_at.max(FIRST_SWEEP) {
            (self.by_resource)
                .retain(|_, both| both.iter().flatten().any(|deferral| deferral.until > now));
            self.sweep_at = self.by_resource.len() * 2;
        }
        let both = self
            .by_resource
            .entry(deferral.part.of(call.scope))
            .or_default();
        both[usize::from(call.bulk)] = Some(deferral);
    }

    /// One of our own calls has changed the thing, so the store is worth asking again.
    pub fn remove(&mut self, resource: Resource) {
        self.by_resource.remove(&resource);
    }
}

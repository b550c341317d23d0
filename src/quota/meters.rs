//! A host's meters, by id.

use std::collections::{BTreeMap, BTreeSet};

use super::meter::Meter;
use crate::base::{Id, Time};

/// Past this, the quota that has mattered least of late is forgotten.
const MAX_METERS: usize = 1_024;

#[derive(Clone, Debug, Default)]
pub(super) struct Meters {
    /// Each with its place in the order in which they were first stated.
    by_id: BTreeMap<Id, (u64, Box<Meter>)>,
    added: u64,
    /// In a fleet, those that this worker has changed since its last news.
    changed: Option<BTreeSet<Id>>,
}

impl Meters {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn get(&self, id: Id) -> Option<&Meter> {
        self.by_id.get(&id).map(|(_, meter)| &**meter)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut Meter> {
        let (_, meter) = self.by_id.get_mut(&id)?;
        if let Some(changed) = &mut self.changed {
            changed.insert(id);
            meter.keep_changes();
        }
        Some(meter)
    }

    pub fn keep_changes(&mut self) {
        self.changed = Some(BTreeSet::new());
    }

    pub fn changed(&self) -> impl Iterator<Item = Id> {
        self.changed.iter().flatten().copied()
    }

    pub fn take_changed(&mut self) -> BTreeSet<Id> {
        self.changed
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }

    /// For a change that the other workers know of.
    pub fn get_for_others(&mut self, id: Id) -> Option<&mut Meter> {
        self.by_id.get_mut(&id).map(|(_, meter)| &mut **meter)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Meter> {
        self.by_id.values().map(|(_, meter)| &**meter)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Meter> {
        self.by_id.values_mut().map(|(_, meter)| &mut **meter)
    }

    /// In the order in which they were first stated.
    pub fn in_order(&self) -> impl Iterator<Item = &Meter> {
        let mut all: Vec<_> = self.by_id.values().collect();
        all.sort_unstable_by_key(|(place, _)| *place);
        all.into_iter().map(|(_, meter)| &**meter)
    }

    pub fn insert(&mut self, mut meter: Meter) {
        if let Some(changed) = &mut self.changed {
            changed.insert(meter.id());
            meter.keep_all_as_changes();
        }
        self.insert_for_others(meter);
    }

    /// For a meter that the other workers know of.
    pub fn insert_for_others(&mut self, meter: Meter) {
        if self.by_id.len() >= MAX_METERS {
            let least = self
                .by_id
                .iter()
                .min_by_key(|(_, (place, meter))| (meter.last_relevant(), *place));
            least.map(|(id, _)| *id).map(|id| self.remove(id));
        }
        self.added += 1;
        self.by_id.insert(meter.id(), (self.added, Box::new(meter)));
    }

    pub fn remove(&mut self, id: Id) -> Option<Meter> {
        self.changed.as_mut().map(|changed| changed.remove(&id));
        self.by_id.remove(&id).map(|(_, meter)| *meter)
    }

    /// When the last empty or held quota has more.
    pub fn matters_until(&self) -> Time {
        self.iter()
            .map(Meter::blocks_until)
            .fold(Time::PAST, Time::max)
    }
}

//! A host's meters, by id.

use std::collections::BTreeMap;

use super::meter::Meter;
use crate::base::{Id, Time};

/// Past this, the quota that has mattered least of late is forgotten.
const MAX_METERS: usize = 1_024;

#[derive(Clone, Debug, Default)]
pub(super) struct Meters {
    /// Each with its place in the order in which they were first stated.
    by_id: BTreeMap<Id, (u64, Box<Meter>)>,
    added: u64,
}

impl Meters {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn get(&self, id: Id) -> Option<&Meter> {
        self.by_id.get(&id).map(|(_, meter)| &**meter)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut Meter> {
        self.by_id.get_mut(&id).map(|(_, meter)| &mut **meter)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Meter> {
        self.by_id.values().map(|(_, meter)| &**meter)
    }

    /// In the order in which they were first stated.
    pub fn in_order(&self) -> impl Iterator<Item = &Meter> {
        let mut all: Vec<_> = self.by_id.values().collect();
        all.sort_unstable_by_key(|(place, _)| *place);
        all.into_iter().map(|(_, meter)| &**meter)
    }

    pub fn insert(&mut self, meter: Meter) {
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
        self.by_id.remove(&id).map(|(_, meter)| *meter)
    }

    /// Moves the meter that has the narrow form of this id to the id itself.
    pub fn widen_id(&mut self, id: Id) {
        if self.get(id).is_none()
            && let Some(meter) = self.remove(id.narrow())
        {
            self.insert(meter.copy_as(id));
        }
    }

    /// When the last empty or held quota has more.
    pub fn matters_until(&self) -> Time {
        self.iter()
            .map(Meter::blocks_until)
            .fold(Time::PAST, Time::max)
    }
}

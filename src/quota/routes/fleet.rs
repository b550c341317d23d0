//! Tells other workers of the routes that changed here, and takes in theirs.

use std::collections::BTreeMap;

use super::{MAX_ENTRIES, Routes, are_same};
use crate::{base::Id, model::snapshot};

/// Entries as they were at the last news. `None` stands for one that was not there.
#[derive(Clone, Debug, Default)]
pub(super) struct Before(BTreeMap<Id, Option<snapshot::Route>>);

impl Routes {
    pub fn keep_changes(&mut self) {
        self.before = Some(Box::default());
    }

    /// The entry with this id is about to be changed, perhaps.
    pub(super) fn note_change(&mut self, id: Id) {
        if let Some(before) = self
            .before
            .as_mut()
            .filter(|before| before.0.len() < MAX_ENTRIES)
        {
            let saved = || self.entries.get(&id).map(|entry| entry.saved(id));
            before.0.entry(id).or_insert_with(saved);
        }
    }

    pub(super) fn note_change_to_all(&mut self) {
        if self.before.is_some() {
            let ids: Vec<_> = self.entries.keys().copied().collect();
            ids.into_iter().for_each(|id| self.note_change(id));
        }
    }

    /// The entries that have changed, and whether routes are known to differ.
    pub fn take_news(&mut self) -> (Vec<snapshot::Route>, bool) {
        let before = self.before.as_deref_mut().map(std::mem::take);
        let changed = before
            .unwrap_or_default()
            .0
            .into_iter()
            .filter_map(|(id, before)| {
                let now = self.entries.get(&id).map(|entry| entry.saved(id));
                now.filter(|now| before.as_ref() != Some(now))
            });
        (changed.collect(), self.differ)
    }

    /// An entry with a change that the others have yet to hear of is kept, since that change comes later.
    pub fn hear(&mut self, routes: &[snapshot::Route], differ: bool) {
        self.differ |= differ;
        for saved in routes.iter().take(MAX_ENTRIES) {
            let ours = self.entries.get(&saved.id);
            let before = self.before.as_mut().map(|before| &mut before.0);
            if let Some(before) = before.and_then(|before| before.get_mut(&saved.id)) {
                if *before != ours.map(|entry| entry.saved(saved.id)) {
                    continue;
                }
                *before = Some(saved.clone());
            }
            if saved.is_assumed && ours.is_some() {
                continue;
            }
            let entry = self.entry_for_others(saved.id);
            let confirmed = are_same(&entry.draws, &saved.draws).then_some(entry.likeness);
            entry.restore(saved);
            // Workers confirm a family side by side, so one that has done so less often takes nothing away.
            entry.likeness = confirmed.map_or(entry.likeness, |ours| ours.max(entry.likeness));
        }
    }
}

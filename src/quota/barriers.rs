//! Barriers let one call at a time through, where a route must be tried before others follow.
//!
//! One stands before a new route, before an id whose count has not been seen, before the test of a guess, and after a
//! refusal that holds only its route. It leaves the table with its scout's answer, or after a hold once
//! [`ANSWERS_AFTER_HOLD`] calls have been accepted.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    base::{Id, Scouts, Time},
    model::{Call, Context, Denial, NO_CLAIM, Reason, Wait, check_pause, snapshot},
};

/// Past this, the barrier that matters least is dropped.
const MAX_BARRIERS: usize = 4_096;
/// After a route's hold this many calls go one at a time. A limit that lets only a few through then refuses one
/// call, and not all that were waiting.
const ANSWERS_AFTER_HOLD: u8 = 8;

#[derive(Clone, Debug, Default)]
pub(super) struct Barriers {
    by_id: BTreeMap<Id, Barrier>,
    /// In a fleet, those that this worker has changed since its last news.
    changed: Option<BTreeSet<Id>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Barrier {
    held_until: Time,
    scouts: Scouts,
    /// How many more calls must be accepted before the barrier of a held route goes.
    answers_needed: u8,
}

impl Barriers {
    pub fn has(&self, id: Id) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn check(
        &self,
        id: Id,
        call: &Call,
        context: Context<'_>,
        wait: &mut Wait,
    ) -> Result<(), Denial> {
        if let Some(barrier) = self.by_id.get(&id) {
            check_pause(barrier.held_until, call, context.rules, context.now)?;
            wait.firm(barrier.held_until, Reason::Hold, NO_CLAIM);
            wait.untested(barrier.scouts.next(), Reason::Scout, NO_CLAIM);
        }
        Ok(())
    }

    fn entry(&mut self, id: Id) -> &mut Barrier {
        if self.by_id.len() >= MAX_BARRIERS && !self.has(id) {
            let ends = self
                .by_id
                .iter()
                .map(|(id, barrier)| (barrier.held_until.max(barrier.scouts.next()), *id));
            ends.min().map(|(_, least)| self.by_id.remove(&least));
        }
        self.by_id.entry(id).or_default()
    }

    pub fn on_send(&mut self, id: Id, seq: u64, context: Context<'_>) {
        self.entry(id)
            .scouts
            .on_send(seq, context.timing.scout_interval(), context.now);
    }

    /// A scout came back, or never will. `was_accepted` if it has an answer that is no refusal.
    pub fn on_return(&mut self, id: Id, seq: u64, was_accepted: bool) {
        self.note_change(id);
        let Some(barrier) = self.by_id.get_mut(&id) else {
            return;
        };
        barrier.scouts.on_no_news(seq);
        barrier.answers_needed = barrier.answers_needed.saturating_sub(was_accepted.into());
        if barrier.answers_needed == 0 && (was_accepted || !barrier.scouts.are_out()) {
            self.by_id.remove(&id);
        }
    }

    pub fn hold(&mut self, id: Id, until: Time) {
        self.note_change(id);
        let barrier = self.entry(id);
        barrier.held_until = barrier.held_until.max(until);
        barrier.answers_needed = ANSWERS_AFTER_HOLD;
        barrier.scouts.end();
    }

    /// When the hold of this barrier ends.
    pub fn held_until(&self, id: Id) -> Time {
        self.by_id
            .get(&id)
            .map_or(Time::PAST, |barrier| barrier.held_until)
    }

    /// When the last hold ends.
    pub fn matters_until(&self) -> Time {
        self.by_id
            .values()
            .map(|barrier| barrier.held_until)
            .fold(Time::PAST, Time::max)
    }

    pub fn snapshot(&self) -> Vec<snapshot::Barrier> {
        self.by_id.keys().map(|id| self.saved(*id)).collect()
    }

    /// One that is not in the table is saved with nothing but its id.
    fn saved(&self, id: Id) -> snapshot::Barrier {
        let barrier = self.by_id.get(&id).copied().unwrap_or_default();
        snapshot::Barrier {
            id,
            held_until: barrier.held_until,
            scouts: barrier.scouts.snapshot(),
            answers_needed: barrier.answers_needed,
        }
    }

    pub fn restored(saved: &[snapshot::Barrier]) -> Barriers {
        let mut barriers = Barriers::default();
        barriers.take_in(saved);
        barriers
    }

    pub fn keep_changes(&mut self) {
        self.changed = Some(BTreeSet::new());
    }

    pub fn note_change(&mut self, id: Id) {
        if let Some(changed) = self
            .changed
            .as_mut()
            .filter(|changed| changed.len() < MAX_BARRIERS)
        {
            changed.insert(id);
        }
    }

    pub fn take_news(&mut self) -> Vec<snapshot::Barrier> {
        let changed = self.changed.as_mut().map(std::mem::take);
        let changed = changed.into_iter().flatten();
        changed.map(|id| self.saved(id)).collect()
    }

    /// Takes over barriers as another worker has them. No hold is shortened.
    pub fn take_in(&mut self, saved: &[snapshot::Barrier]) {
        for saved in saved.iter().take(MAX_BARRIERS) {
            let barrier = self.entry(saved.id);
            *barrier = Barrier {
                held_until: barrier.held_until.max(saved.held_until),
                scouts: Scouts::restored(saved.scouts),
                answers_needed: saved.answers_needed,
            };
        }
    }

    /// The same for news, in which barriers may have been lifted.
    pub fn hear(&mut self, news: &[snapshot::Barrier], now: Time) {
        for saved in news {
            let is_lifted = saved.answers_needed == 0 && saved.scouts.wave == 0;
            if !is_lifted {
                self.take_in(std::slice::from_ref(saved));
            } else if self.held_until(saved.id) <= now {
                self.by_id.remove(&saved.id);
            }
        }
    }
}

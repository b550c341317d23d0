//! Turns the calls that could go into a bid, leaving their share of each part to the workers that wait for it.

use std::collections::BTreeMap;

use super::{
    board::{Board, Rivals},
    message::{Bid, Lot},
};
use crate::{
    base::{Id, Time},
    model::{Call, Denial, Need, Part, Permit, Rules, Take, Wait},
    pacer::{Needs, State},
    runtime::Desk,
};

/// Further calls go with the next bid.
const MAX_CALLS: u32 = 4_096;

/// Where a worker stands in the line.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub board: &'a Board,
    pub worker: u64,
    /// See [`Board::rivals`].
    pub passed: u64,
    pub due: Time,
}

/// A desk that tries calls on a copy of the state.
pub struct Bidder<'a> {
    line: Line<'a>,
    real: &'a State,
    /// Made for the first call that is admitted.
    draft: Option<Box<State>>,
    /// What the call that was last found to have its turn needs.
    needs: Option<Needs>,
    /// The rivals for each part among normal or bulk calls, from some turn on. `None` if no other worker waits.
    rivals: Option<BTreeMap<(Id, bool, u64), Rivals>>,
    /// In the order of their keys.
    lots: Vec<(Id, Lot)>,
    spare_places: u32,
    calls: u32,
    leftover: Leftover,
}

/// What is known of the calls that were not admitted.
#[derive(Default)]
pub struct Leftover {
    /// What the first of them needs of each part.
    pub costs: BTreeMap<Id, i64>,
    /// The parts for which one made way, and whether there is room for the worker that it made way for.
    pub barred: Vec<Part>,
    pub could_rival_go: bool,
}

impl<'a> Bidder<'a> {
    pub fn new(real: &'a State, line: Line<'a>) -> Bidder<'a> {
        Bidder {
            line,
            real,
            draft: None,
            needs: None,
            rivals: line
                .board
                .are_others_waiting(line.worker)
                .then(BTreeMap::new),
            lots: Vec::new(),
            spare_places: u32::MAX,
            calls: 0,
            leftover: Leftover::default(),
        }
    }

    /// The bid, if any call was admitted, and what is known of the rest.
    pub fn finish(self, others_in_flight: u32) -> (Option<Bid>, Leftover) {
        let bid = (self.calls > 0).then(|| Bid {
            max_others_in_flight: others_in_flight.saturating_add(self.spare_places),
            lots: self.lots.into_iter().map(|(_, lot)| lot).collect(),
        });
        (bid, self.leftover)
    }

    fn find(&self, key: Id) -> Result<usize, usize> {
        self.lots.binary_search_by_key(&key, |(key, _)| *key)
    }

    /// Whether a part has too little room for a call beside its rivals. Those ahead of us are left what their first
    /// calls need, and every rival as much as we have taken.
    fn must_make_way(&mut self, need: Need, is_bulk: bool) -> bool {
        let (line, key) = (self.line, need.part.key());
        let taken = self
            .find(key)
            .map_or(0, |index| self.lots[index].1.take.amount);
        let Some(known) = &mut self.rivals else {
            return false;
        };
        // A dear call is due only once there is room for it, which there never would be if cheap ones went on taking it.
        // And a quota may refill before a worker expects it to. So for these a worker is in line from the start.
        let due = if matches!(need.part, Part::Account(..) | Part::Quota(_)) {
            Time::NEVER
        } else {
            line.due
        };
        // Passing those in line lets one call go, so that no worker takes a whole refill that way.
        let passed = if taken == 0 { line.passed } else { 0 };
        let count = || line.board.rivals(line.worker, key, is_bulk, passed, due);
        let rivals = *known.entry((key, is_bulk, passed)).or_insert_with(count);
        let left = taken
            .saturating_mul(rivals.ahead + rivals.behind)
            .saturating_add(rivals.needed);
        let must = need.room - need.cost < left;
        if must {
            self.leftover.barred.push(need.part);
            self.leftover.could_rival_go |= need.room >= rivals.needed_first;
        }
        must
    }

    fn note_costs(&mut self, needs: &Needs) {
        for need in &needs.parts {
            self.leftover
                .costs
                .entry(need.part.key())
                .or_insert(need.cost);
        }
    }

    /// Adds one call's take. With it admitted, the others may have taken `spare` more of the part than we know of.
    fn add(&mut self, take: Take, spare: i64) {
        let key = take.part.key();
        let max_total = self.line.board.total(key).saturating_add(spare);
        match self.find(key) {
            Ok(index) => {
                let lot = &mut self.lots[index].1;
                lot.take.calls += take.calls;
                lot.take.amount = lot.take.amount.saturating_add(take.amount);
                lot.max_total = lot.max_total.min(max_total);
            }
            Err(index) => self.lots.insert(index, (key, Lot { take, max_total })),
        }
    }
}

impl Desk for Bidder<'_> {
    fn state(&self) -> &State {
        self.draft.as_deref().unwrap_or(self.real)
    }

    fn check(&mut self, call: &Call, rules: &Rules, now: Time) -> Result<Wait, Denial> {
        if let Some(draft) = &mut self.draft {
            self.real.lend(draft, call, rules);
        }
        let wait = self.state().check(call, rules, now)?;
        if !wait.is_over() {
            self.note_costs(&self.state().needs(call, rules, now));
        }
        Ok(wait)
    }

    fn is_turn(&mut self, call: &Call, rules: &Rules, now: Time) -> bool {
        let needs = self.state().needs(call, rules, now);
        for need in &needs.parts {
            let room = match need.part {
                Part::Host => need.room.min(needs.places.into()),
                _ => need.room,
            };
            if self.must_make_way(Need { room, ..*need }, call.bulk) {
                self.note_costs(&needs);
                return false;
            }
        }
        self.needs = Some(needs).filter(|_| self.calls < MAX_CALLS);
        self.needs.is_some()
    }

    fn admit(&mut self, call: &Call, rules: &Rules, now: Time) -> Permit {
        let draft = self
            .draft
            .get_or_insert_with(|| Box::new(self.real.draft()));
        self.real.lend(draft, call, rules);
        let needs = self.needs.take();
        let needs = needs.unwrap_or_else(|| draft.needs(call, rules, now));
        let permit = draft.on_send(call, rules, now);
        for take in permit.takes() {
            let spare = match needs.parts.iter().find(|need| need.part == take.part) {
                Some(need) => need.room - need.cost,
                None if take.amount == 0 => i64::MAX,
                // A call that takes something without needing it is a scout or a test, and only one of those goes.
                None => 0,
            };
            self.add(take, spare);
        }
        self.spare_places = self.spare_places.min(needs.places - 1);
        self.calls += 1;
        permit
    }
}

//! Turns the calls that could go into a bid, leaving their share of each part to the workers that wait for it.

use std::collections::BTreeMap;

use super::{
    board::{Board, Rivals},
    message::{Bid, Lot},
};
use crate::{
    gate::Desk,
    headers::Id,
    pace::{Call, Denial, Needs, Part, Rules, State, Take, Ticket, Time, Wait},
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
    /// The rivals for each part among normal and among bulk calls. `None` if no other worker waits.
    rivals: Option<BTreeMap<(Id, bool), Rivals>>,
    /// In the order of their keys.
    lots: Vec<(Id, Lot)>,
    spare_places: u32,
    calls: u32,
    /// The parts for which a call made way.
    barred: Vec<Part>,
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
            barred: Vec::new(),
        }
    }

    /// The bid, if any call was admitted, and the parts for which calls made way.
    pub fn finish(self, others_in_flight: u32) -> (Option<Bid>, Vec<Part>) {
        let bid = (self.calls > 0).then(|| Bid {
            max_others_in_flight: others_in_flight.saturating_add(self.spare_places),
            lots: self.lots.into_iter().map(|(_, lot)| lot).collect(),
        });
        (bid, self.barred)
    }

    fn find(&self, key: Id) -> Result<usize, usize> {
        self.lots.binary_search_by_key(&key, |(key, _)| *key)
    }

    /// How many calls' worth of a part there must be for one more of ours to go. Each worker ahead of us is left one
    /// call more than we have taken, and each behind us as many.
    fn calls_needed(&mut self, part: Part, is_bulk: bool) -> i64 {
        let (line, key) = (self.line, part.key());
        let taken = self
            .find(key)
            .map_or(0, |index| i64::from(self.lots[index].1.take.calls));
        let Some(known) = &mut self.rivals else {
            return 1;
        };
        let count = || {
            line.board
                .rivals(line.worker, key, is_bulk, line.passed, line.due)
        };
        let rivals = known.entry((key, is_bulk)).or_insert_with(count);
        rivals.ahead * (taken + 1) + rivals.behind * taken + 1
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
        self.state().check(call, rules, now)
    }

    fn is_turn(&mut self, call: &Call, rules: &Rules, now: Time) -> bool {
        let needs = self.state().needs(call, rules, now);
        for need in &needs.parts {
            let room = match need.part {
                Part::Host => need.room.min(needs.places.into()),
                _ => need.room,
            };
            if room / need.cost < self.calls_needed(need.part, call.bulk) {
                self.barred.push(need.part);
                return false;
            }
        }
        self.needs = Some(needs).filter(|_| self.calls < MAX_CALLS);
        self.needs.is_some()
    }

    fn admit(&mut self, call: &Call, rules: &Rules, now: Time) -> Ticket {
        let draft = self
            .draft
            .get_or_insert_with(|| Box::new(self.real.draft()));
        self.real.lend(draft, call, rules);
        let needs = self.needs.take();
        let needs = needs.unwrap_or_else(|| draft.needs(call, rules, now));
        let ticket = draft.on_send(call, rules, now);
        for take in ticket.takes(rules) {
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
        ticket
    }
}

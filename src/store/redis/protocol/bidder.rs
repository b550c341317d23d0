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
    draft: Option<State>,
    /// What the call that was last found to have its turn needs.
    needs: Option<Needs>,
    rivals: BTreeMap<(Id, bool), Rivals>,
    takes: BTreeMap<Id, Take>,
    /// How much of each part the others may have taken, unknown to us, with every call still free to go.
    slack: BTreeMap<Id, i64>,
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
            rivals: BTreeMap::new(),
            takes: BTreeMap::new(),
            slack: BTreeMap::new(),
            spare_places: u32::MAX,
            calls: 0,
            barred: Vec::new(),
        }
    }

    /// The bid, if any call was admitted, and the parts for which calls made way.
    pub fn finish(self, others_in_flight: u32) -> (Option<Bid>, Vec<Part>) {
        let lot = |(key, take): (&Id, &Take)| {
            // A call that takes something without needing it is a scout or a test, and only one of those goes.
            let unneeded = if take.amount > 0 { 0 } else { i64::MAX };
            let slack = self.slack.get(key).copied().unwrap_or(unneeded);
            Lot {
                take: *take,
                max_total: self.line.board.total(*key).saturating_add(slack),
            }
        };
        let bid = (self.calls > 0).then(|| Bid {
            max_others_in_flight: others_in_flight.saturating_add(self.spare_places),
            lots: self.takes.iter().map(lot).collect(),
        });
        (bid, self.barred)
    }

    /// How many calls' worth of a part there must be for one more of ours to go. Each worker ahead of us is left one
    /// call more than we have taken, and each behind us as many.
    fn calls_needed(&mut self, part: Part, is_bulk: bool) -> i64 {
        let (line, key) = (self.line, part.key());
        let find = || {
            line.board
                .rivals(line.worker, key, is_bulk, line.passed, line.due)
        };
        let rivals = *self.rivals.entry((key, is_bulk)).or_insert_with(find);
        let taken = self.takes.get(&key).map_or(0, |take| i64::from(take.calls));
        rivals.ahead * (taken + 1) + rivals.behind * taken + 1
    }
}

impl Desk for Bidder<'_> {
    fn state(&self) -> &State {
        self.draft.as_ref().unwrap_or(self.real)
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
        let draft = self.draft.get_or_insert_with(|| self.real.draft());
        self.real.lend(draft, call, rules);
        let needs = self.needs.take();
        let needs = needs.unwrap_or_else(|| draft.needs(call, rules, now));
        for need in needs.parts {
            let slack = self.slack.entry(need.part.key()).or_insert(i64::MAX);
            *slack = (need.room - need.cost).min(*slack);
        }
        self.spare_places = self.spare_places.min(needs.places - 1);
        self.calls += 1;

        let ticket = draft.on_send(call, rules, now);
        for take in ticket.takes(rules) {
            let add = |sum: &mut Take| {
                sum.calls += take.calls;
                sum.amount = sum.amount.saturating_add(take.amount);
            };
            self.takes
                .entry(take.part.key())
                .and_modify(add)
                .or_insert(take);
        }
        ticket
    }
}

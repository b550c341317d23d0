//! What every worker works out alike from the feed: who is there, who waits for what, and which bids won.
//!
//! These rules are part of the stored format. Workers of different releases must agree on every bid.

use std::{collections::BTreeMap, time::Duration};

use super::message::{Bid, Cursor, Entry, Lot, Presence};
use crate::{
    base::{Id, Time},
    model::{Part, Take},
};

/// A worker's calls are taken to be in flight for this long after it was last heard from. It counts as a member of
/// the fleet for as long after it was expected.
pub const LEASE: Duration = Duration::from_secs(10);
/// A worker that asked for it and is overdue keeps its share for this long. After that it is taken for dead.
pub const ABSENCE: Duration = Duration::from_secs(60);
/// Past this, the worker that was heard from longest ago is dropped.
pub const MAX_WORKERS: usize = 1_024;
/// At every entry whose number is a multiple of this, the totals that have stood still since the last such are dropped.
const TOTALS_KEPT: u64 = 4_096;

#[derive(Clone, Debug, Default)]
pub struct Board {
    pub cursor: Cursor,
    /// The stamp of the feed's first entry, which tells it from an earlier feed under the same key.
    pub origin: Time,
    pub next_seq: u64,
    pub workers: BTreeMap<u64, Worker>,
    pub totals: BTreeMap<Id, Total>,
}

#[derive(Clone, Debug, Default)]
pub struct Worker {
    pub round: u64,
    pub heard: Time,
    pub presence: Presence,
    /// The number of the entry with which it joined the line or last won. Lower numbers go first.
    pub turn: u64,
}

/// All that has been taken of one part. It never falls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Total {
    pub amount: i64,
    /// The number of the last entry that added to it.
    pub changed: u64,
}

/// The workers that wait for a part, beside the one that asks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rivals {
    pub ahead: i64,
    pub behind: i64,
    /// What the first calls of those ahead need together, and what that of the foremost needs.
    pub needed: i64,
    pub needed_first: i64,
}

impl Worker {
    fn is_waiting(&self) -> bool {
        !self.presence.lacks.is_empty()
    }

    fn in_flight(&self, now: Time) -> u32 {
        if now < self.heard + LEASE {
            self.presence.in_flight
        } else {
            0
        }
    }

    pub fn is_member(&self, now: Time) -> bool {
        now < self.presence.expected.max(self.heard) + LEASE
    }

    pub fn is_absent(&self, now: Time) -> bool {
        let presence = &self.presence;
        let is_overdue = presence.keeps_share && now >= presence.expected;
        (is_overdue || presence.is_rationed) && now < presence.expected + ABSENCE
    }

    fn on_win(&mut self, takes: impl Iterator<Item = Take>) {
        let presence = &mut self.presence;
        for take in takes {
            match take.part {
                Part::Host => presence.in_flight = presence.in_flight.saturating_add(take.calls),
                Part::Quota(id) => presence.charges.push((id, take.amount)),
                Part::Account(..) | Part::Barrier(_) => {}
            }
        }
    }
}

/// Following the feed.
impl Board {
    pub fn total(&self, key: Id) -> i64 {
        self.totals.get(&key).map_or(0, |total| total.amount)
    }

    pub fn has_seen(&self, worker: u64, round: u64) -> bool {
        self.workers
            .get(&worker)
            .is_some_and(|worker| worker.round >= round)
    }

    /// Moves on to the next entry, whatever it says.
    pub fn advance(&mut self, stamp: Time) {
        let number = self.cursor.number.saturating_add(1);
        self.cursor = Cursor { number, stamp };
        if number == 1 {
            self.origin = stamp;
        }
        if number.is_multiple_of(TOTALS_KEPT) {
            self.totals
                .retain(|_, total| total.changed >= number - TOTALS_KEPT);
        }
    }

    /// Takes in the entry at the cursor, which must be no repeat. Returns whether it has a bid that won.
    pub fn apply(&mut self, entry: &Entry) -> bool {
        let Cursor { number, stamp } = self.cursor;
        let lacking = entry
            .bid
            .as_ref()
            .map(|bid| self.lacking(entry.worker, bid));
        let won = entry
            .bid
            .iter()
            .filter(|_| lacking.as_ref().is_some_and(Vec::is_empty));
        let takes = won.flat_map(|bid| &bid.lots).map(|lot| lot.take);

        self.next_seq = self.next_seq.max(entry.next_seq);
        for take in takes.clone() {
            self.add(take.part.key(), take.amount);
            if take.part == Part::Host {
                self.next_seq = self.next_seq.saturating_add(take.calls.into());
            }
        }
        if let Some(news) = &entry.news {
            for quota in &news.quotas {
                self.add(quota.id, quota.spent);
            }
            for account in &news.accounts {
                self.add(
                    Part::Account(account.id, account.per).key(),
                    account.log.sum(),
                );
            }
        }

        let worker = self.enter(entry.worker, stamp);
        worker.round = entry.round;
        let Some(presence) = &entry.presence else {
            return false;
        };
        let has_won = lacking.as_ref().is_some_and(Vec::is_empty);
        if has_won || !worker.is_waiting() {
            worker.turn = number;
        }
        worker.heard = stamp;
        worker.presence = presence.clone();
        worker.on_win(takes);
        if let Some(lacking) = lacking.filter(|_| !has_won) {
            worker.presence.lacks = lacking;
            worker.presence.due = stamp;
        }
        has_won
    }

    /// The parts of which others have taken too much for the bid to win, each with what one of its calls needs.
    fn lacking(&self, worker: u64, bid: &Bid) -> Vec<(Id, i64)> {
        let is_crowded =
            self.others_in_flight(worker, self.cursor.stamp) > bid.max_others_in_flight;
        let lacking = bid.lots.iter().filter_map(|Lot { take, max_total }| {
            let key = take.part.key();
            let is_lacking = self.total(key) > *max_total || is_crowded && take.part == Part::Host;
            is_lacking.then(|| (key, take.amount / i64::from(take.calls.max(1))))
        });
        lacking.collect()
    }

    fn add(&mut self, key: Id, amount: i64) {
        if amount > 0 {
            let total = self.totals.entry(key).or_default();
            total.amount = total.amount.saturating_add(amount);
            total.changed = self.cursor.number;
        }
    }

    /// Finds or adds a worker. A new one makes those that are long gone leave.
    fn enter(&mut self, id: u64, now: Time) -> &mut Worker {
        if !self.workers.contains_key(&id) {
            self.workers
                .retain(|_, worker| now < worker.presence.expected.max(worker.heard) + ABSENCE);
            if self.workers.len() >= MAX_WORKERS {
                let by_age = self.workers.iter().map(|(id, worker)| (worker.heard, *id));
                by_age.min().map(|(_, oldest)| self.workers.remove(&oldest));
            }
        }
        self.workers.entry(id).or_insert_with(|| Worker {
            heard: now,
            ..Worker::default()
        })
    }
}

/// Questions that the worker `id` asks.
impl Board {
    pub fn others(&self, id: u64) -> impl Iterator<Item = (u64, &Worker)> {
        let workers = self.workers.iter().map(|(id, worker)| (*id, worker));
        workers.filter(move |(other, _)| *other != id)
    }

    pub fn others_in_flight(&self, id: u64, now: Time) -> u32 {
        let counts = self.others(id).map(|(_, worker)| worker.in_flight(now));
        counts.fold(0, u32::saturating_add)
    }

    fn others_with_calls(&self, id: u64, now: Time) -> impl Iterator<Item = &Worker> {
        let others = self.others(id).map(|(_, worker)| worker);
        others.filter(move |worker| worker.in_flight(now) > 0)
    }

    /// What the others' calls in flight were charged on each quota, in the order of the quotas' ids.
    pub fn others_charges(&self, id: u64, now: Time) -> Vec<(Id, i64)> {
        let mut sums = BTreeMap::<Id, i64>::new();
        let workers = self.others_with_calls(id, now);
        for (quota, amount) in workers.flat_map(|worker| &worker.presence.charges) {
            let sum = sums.entry(*quota).or_default();
            *sum = sum.saturating_add(*amount);
        }
        sums.into_iter().collect()
    }

    /// When the first of the others' leases ends.
    pub fn next_lapse(&self, id: u64, now: Time) -> Time {
        let ends = self
            .others_with_calls(id, now)
            .map(|worker| worker.heard + LEASE);
        ends.min().unwrap_or(Time::NEVER)
    }

    /// How many of the others must be left their share of the written limits, and how many more are members.
    pub fn absent_and_present(&self, id: u64, now: Time) -> (usize, usize) {
        let others = || self.others(id).map(|(_, worker)| worker);
        let present = others().filter(|worker| worker.is_member(now) && !worker.is_absent(now));
        (
            others().filter(|worker| worker.is_absent(now)).count(),
            present.count(),
        )
    }

    pub fn are_others_waiting(&self, id: u64) -> bool {
        self.others(id).any(|(_, worker)| worker.is_waiting())
    }

    /// Those that lack a part and could go by `due`. Normal calls go before bulk ones, and otherwise the worker that
    /// has waited longest goes first. Those whose turn is before `passed` have been passed over.
    pub fn rivals(&self, id: u64, key: Id, is_bulk: bool, passed: u64, due: Time) -> Rivals {
        let own = self.workers.get(&id).filter(|own| own.is_waiting());
        let own_turn = (is_bulk, own.map_or(u64::MAX, |own| own.turn));
        let (mut rivals, mut foremost) = (Rivals::default(), own_turn);
        for (_, worker) in self.others(id) {
            let (presence, turn) = (&worker.presence, (worker.presence.is_bulk, worker.turn));
            let is_in_line = presence.due <= due
                && presence.expected > self.cursor.stamp
                && worker.turn >= passed;
            let lack = presence.lacks.iter().find(|(lacked, _)| *lacked == key);
            match lack.filter(|_| is_in_line) {
                Some((_, cost)) if turn < own_turn => {
                    rivals.ahead += 1;
                    rivals.needed += cost;
                    if turn < foremost {
                        foremost = turn;
                        rivals.needed_first = *cost;
                    }
                }
                Some(_) if presence.is_bulk == is_bulk => rivals.behind += 1,
                _ => {}
            }
        }
        rivals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Time = Time::from_micros(1_800_000_000_000_000);

    fn bid_of(worker: u64, max_total: i64, max_others_in_flight: u32) -> Entry {
        let take = Take {
            part: Part::Host,
            calls: 1,
            amount: 1,
        };
        Entry {
            worker,
            presence: Some(Presence {
                expected: NOW + LEASE,
                ..Presence::default()
            }),
            bid: Some(Bid {
                max_others_in_flight,
                lots: vec![Lot { take, max_total }],
            }),
            ..Entry::default()
        }
    }

    fn wins(board: &mut Board, entry: Entry) -> bool {
        board.advance(NOW);
        board.apply(&entry)
    }

    #[test]
    fn bids_from_one_view_win_until_its_room_is_gone_and_the_rest_line_up() {
        let mut board = Board::default();
        let won = [1, 2, 3, 4, 5].map(|worker| wins(&mut board, bid_of(worker, 2, u32::MAX)));
        assert_eq!(won, [true, true, true, false, false]);
        let rivals = |worker| board.rivals(worker, Part::Host.key(), false, 0, NOW);
        let counts = [4, 5, 1].map(|worker| (rivals(worker).ahead, rivals(worker).behind));
        assert_eq!(counts, [(0, 1), (1, 0), (2, 0)]);
    }

    #[test]
    fn a_cap_counts_the_calls_of_workers_whose_leases_run() {
        let mut board = Board::default();
        let won = [1, 2, 3].map(|worker| wins(&mut board, bid_of(worker, i64::MAX, 1)));
        assert_eq!(won, [true, true, false]);
        board.advance(NOW + LEASE);
        assert!(board.apply(&bid_of(3, i64::MAX, 1)));
    }
}

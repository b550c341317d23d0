//! What one worker may spend under written limits while it cannot hear what the others spend.
//!
//! The worker counts each of its own units once for every worker, as if all spent alike. What it does about the room
//! that it last saw depends on its [`View`].
//!
//! Among others, it takes all but a margin of the limit to be spent. Whatever is free by that reckoning is either the
//! margin or spending that has expired since they kept to their shares, which none of them can have taken before. Each
//! worker takes at most its share of that, so together they exceed the limit by the margin at most.
//!
//! For example, five workers share 100 a minute, and one last saw 60 spent. The others may have taken the other 40 a
//! moment later, so it may send only its fifth of a margin of 10, which is 2. It then gets a fifth of the 60 as they
//! expire, and after a minute 20 a minute.

use std::{collections::BTreeMap, time::Duration};

use super::{Key, span};
use crate::base::{Log, Time, scale};

/// A worker with a fresh view may spend its share of one part in this many of a limit at once. The fleet then exceeds
/// the limit by that much at most.
const FRESH_MARGIN: i64 = 10;
/// The same for a stale view. Nobody knows how many such workers there are.
const STALE_MARGIN: i64 = 100;
/// Turns are this much further apart than the limit needs, and each is open for half of the difference.
const TURN_SPACING: f64 = 1.1;
/// A turn stays open for longer than a timer is late.
const MIN_TURN: Duration = Duration::from_millis(5);

/// One worker's place in its fleet, as it last knew it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub workers: u32,
    /// Its position among them, from 0. Whole units that do not divide evenly go by this.
    pub rank: u32,
    pub view: View,
    /// How far a clock that all workers know is ahead of this one's, in microseconds.
    pub skew: i64,
}

/// How well a worker knows its fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum View {
    /// It is at work with others, who keep to their own shares from `shares_from`. It assumes that by then they have
    /// taken all the room that it saw.
    Together { shares_from: Time },
    /// It is at work and knows of no other. It spends evenly, in case one has just begun.
    Solitary,
    /// It has not been at work of late, or has never seen the fleet. It spends its share evenly.
    Stale,
}

#[derive(Clone, Debug)]
pub(super) struct Ration {
    seat: Seat,
    began: Time,
    /// How long a call takes to be answered, by when the server has counted it.
    usual: Duration,
    /// What was known to count in each account at the moment from which the others keep to their shares.
    known: BTreeMap<Key, i64>,
    /// What this worker has spent since it began.
    own: BTreeMap<Key, Log>,
}

impl Ration {
    pub fn begin(seat: Seat, accounts: &BTreeMap<Key, Log>, usual: Duration, now: Time) -> Ration {
        let known = match seat.view {
            View::Together { shares_from } => accounts
                .iter()
                .map(|(key, log)| (*key, log.used(shares_from, span(key.1))))
                .collect(),
            View::Solitary | View::Stale => BTreeMap::new(),
        };
        Ration {
            seat,
            began: now,
            usual,
            known,
            own: BTreeMap::new(),
        }
    }

    /// The log of this worker's own spending, if a call that was admitted at `admitted` belongs in it.
    pub fn own(&mut self, key: Key, admitted: Time) -> Option<&mut Log> {
        (admitted >= self.began).then(|| self.own.entry(key).or_default())
    }

    pub fn sweep(&mut self, now: Time) {
        self.own.retain(|key, log| log.used(now, span(key.1)) > 0);
    }

    /// A copy without accounts.
    pub fn draft(&self) -> Ration {
        Ration {
            known: BTreeMap::new(),
            own: BTreeMap::new(),
            ..*self
        }
    }

    pub fn lend(&self, draft: &mut Ration, key: Key) {
        draft.known.extend(self.known.get_key_value(&key));
        draft
            .own
            .extend(self.own.get(&key).map(|log| (key, log.clone())));
    }

    /// When a call of `cost` may go under a limit of `count`. `log` is the account's, and includes our own spending.
    pub fn allows_from(&self, key: Key, log: &Log, count: i64, cost: i64, now: Time) -> Time {
        let (none, span) = (Log::default(), span(key.1));
        let own = self.own.get(&key).unwrap_or(&none);
        let workers = i64::from(self.seat.workers);
        if cost.saturating_mul(workers) > count {
            let has_room = log.falls_to(count - cost, now, span);
            let from = has_room
                .max(own.falls_to(0, now, span))
                .max(self.unheard_expires(key));
            return self.next_turn(key.1, count / cost.max(1), from.max(now));
        }

        // `log` has our own spending once, and each of the other workers is taken to have spent as much.
        let mut expiries = log.expiries(now, span);
        let alike = own.expiries(now, span).into_iter();
        expiries.extend(alike.map(|(at, amount)| (at, amount.saturating_mul(workers - 1))));
        let evenly = |margin: i64| {
            let spent = own.used(now, span).saturating_mul(workers);
            match spent.saturating_add(cost * workers) <= count / margin {
                true => Time::PAST,
                false => self.began + scale(key.1, (spent as f64 / count as f64).min(1.0)),
            }
        };
        let not_before = match self.seat.view {
            View::Together { .. } => {
                let known = self.known.get(&key).copied().unwrap_or(0);
                let unheard = (count - count / FRESH_MARGIN - known).max(0);
                expiries.push((self.unheard_expires(key), unheard));
                Time::PAST
            }
            View::Solitary => evenly(FRESH_MARGIN),
            View::Stale => evenly(STALE_MARGIN),
        };
        // With the rank added, the workers' whole shares add up to exactly what there is.
        let allowed = count + i64::from(self.seat.rank) - cost * workers;
        falls_to(expiries, allowed).max(not_before)
    }

    /// When what the others may have spent before they kept to their shares stops counting.
    fn unheard_expires(&self, (_, per): Key) -> Time {
        match self.seat.view {
            View::Together { shares_from } => shares_from + per + self.usual,
            View::Solitary | View::Stale => Time::PAST,
        }
    }

    /// Where a span has room for only `calls`, which is fewer than there are workers, they take turns by the clock.
    /// Returns the first moment of this worker's turn that is not before `from`.
    fn next_turn(&self, per: Duration, calls: i64, from: Time) -> Time {
        let Seat {
            workers,
            rank,
            skew,
            ..
        } = self.seat;
        let least = scale(per, 1.0 / calls.max(1) as f64);
        let (gap, open) = (
            scale(least, TURN_SPACING),
            scale(least, (TURN_SPACING - 1.0) / 2.0),
        );
        let first = Time::PAST + gap.saturating_mul(rank);
        let period = gap.saturating_mul(workers).as_micros().max(1);
        let since_turn = (from.shifted(skew) - first).as_micros() % period;
        match since_turn <= open.max(MIN_TURN).as_micros() {
            true => from,
            false => from.shifted((period - since_turn).try_into().unwrap_or(i64::MAX)),
        }
    }
}

/// The moment from which no more than `allowed` of these amounts is left.
fn falls_to(mut expiries: Vec<(Time, i64)>, allowed: i64) -> Time {
    expiries.sort_unstable();
    let mut left = 0i64;
    let too_much = expiries.into_iter().rev().find(|(_, amount)| {
        left = left.saturating_add(*amount);
        left > allowed
    });
    too_much.map_or(Time::PAST, |(expiry, _)| expiry)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{Id, testing::*};

    const KEY: Key = (Id::EMPTY, Duration::from_secs(60));

    /// The seconds at which a worker sends its first calls, if `known` were spent 30 s before its ration began.
    fn sends(seat: Seat, count: i64, known: i64, calls: usize) -> Vec<u64> {
        let (mut log, span, mut now) = (Log::default(), span(KEY.1), at(0.0));
        log.enter(known, now - secs(30.0), span);
        let mut ration = Ration::begin(seat, &[(KEY, log.clone())].into(), Duration::ZERO, now);
        let send = |_| {
            now = now.max(ration.allows_from(KEY, &log, count, 1, now));
            log.enter(1, now, span);
            ration.own(KEY, now).unwrap().enter(1, now, span);
            (now - at(0.0)).as_secs()
        };
        (0..calls).map(send).collect()
    }

    fn seat(workers: u32, rank: u32, view: View) -> Seat {
        Seat {
            workers,
            rank,
            view,
            skew: 0,
        }
    }

    fn together() -> View {
        View::Together {
            shares_from: at(0.0),
        }
    }

    #[test]
    fn a_worker_among_others_gets_its_share_of_the_margin_and_then_of_what_expires() {
        let expected = [vec![0; 2], vec![30; 12], vec![60; 8], vec![90]].concat();
        assert_eq!(sends(seat(5, 0, together()), 100, 60, 23), expected);
    }

    #[test]
    fn whole_shares_add_up_to_the_margin() {
        let at_once = |rank| sends(seat(4, rank, together()), 30, 0, 1) == [0];
        assert_eq!([0, 1, 2, 3].map(at_once), [false, true, true, true]);
    }

    #[test]
    fn a_stale_worker_spends_evenly_and_a_solitary_one_may_begin_with_a_tenth() {
        assert_eq!(sends(seat(2, 0, View::Stale), 20, 0, 4), [0, 6, 12, 18]);
        assert_eq!(sends(seat(1, 0, View::Solitary), 20, 0, 4), [0, 0, 6, 9]);
    }

    #[test]
    fn more_workers_than_calls_take_turns() {
        let of_rank = |rank| sends(seat(5, rank, together()), 2, 0, 3);
        let mut all: Vec<_> = (0..5).flat_map(of_rank).collect();
        all.sort_unstable();
        assert!(all[0] >= 60, "{all:?}");
        let is_spaced = |pair: &[u64]| (31..=35).contains(&(pair[1] - pair[0]));
        assert!(all.windows(2).all(is_spaced), "{all:?}");
    }
}

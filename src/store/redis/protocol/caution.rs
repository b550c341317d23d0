//! When a worker must keep to a ration of the written limits, and when it may trust the feed again.

use std::time::Duration;

use super::{
    board::{ABSENCE, Board},
    clock::FeedClock,
};
use crate::{
    base::Time,
    limits::{Seat, View},
};

/// Once Redis is back, every worker that went on alone has tried it again and told its spending within this time.
const SETTLE: Duration = Duration::from_millis(1_500);

/// A time in which the feed may lack some of the fleet's spending.
#[derive(Clone, Debug)]
pub struct Caution {
    until: Time,
    /// After a loss, the workers that may know what we do not, each with its last round that we had seen.
    awaited: Option<Vec<(u64, u64)>>,
}

/// The worker's place in the fleet by its last view. `promised` is when the others expect its next entry, if they would
/// leave it a share from then on.
pub fn seat(board: &Board, id: u64, clock: FeedClock, promised: Option<Time>, now: Time) -> Seat {
    let others = board.others(id);
    let members: Vec<_> = others
        .filter(|(_, worker)| worker.is_member(board.cursor.stamp))
        .map(|(other, _)| other)
        .collect();
    let own = board.workers.get(&id);
    let view = match own.is_some_and(|own| own.is_member(clock.to_feed(now))) {
        false => View::Stale,
        true if members.is_empty() => View::Solitary,
        true => View::Together {
            shares_from: promised.map_or(now, |promised| clock.to_local(promised).max(now)),
        },
    };
    Seat {
        workers: members.len() as u32 + 1,
        rank: members.partition_point(|other| *other < id) as u32,
        view,
        skew: clock.skew(),
    }
}

impl Caution {
    /// Redis is in reach again, and by `noticed` every worker will have found that it was not.
    pub fn after_outage(earlier: Option<Caution>, noticed: Time) -> Caution {
        let awaiting = earlier.filter(|earlier| earlier.until > noticed + SETTLE);
        awaiting.unwrap_or(Caution {
            until: noticed + SETTLE,
            awaited: None,
        })
    }

    /// Redis has lost entries that `old` had. What they spent stops counting after `span`.
    pub fn after_loss(old: &Board, id: u64, span: Duration, now: Time) -> Caution {
        let members = old
            .others(id)
            .filter(|(_, worker)| worker.is_member(old.cursor.stamp));
        Caution {
            until: now + span.clamp(SETTLE, ABSENCE),
            awaited: Some(
                members
                    .map(|(other, worker)| (other, worker.round))
                    .collect(),
            ),
        }
    }

    pub fn until(&self) -> Time {
        self.until
    }

    /// Once every worker that we knew has written again, the last of them needs only a moment to tell what it knows.
    /// A worker that knew of no other waits for some other, since one may have come and spent since it last looked.
    pub fn on_view(&mut self, board: &Board, id: u64, now: Time) {
        let have_written = |awaited: &mut Vec<(u64, u64)>| {
            let has_written =
                |(other, round): &(u64, u64)| board.has_seen(*other, round.saturating_add(1));
            awaited.iter().all(has_written) && board.others(id).next().is_some()
        };
        if self.awaited.take_if(have_written).is_some() {
            self.until = self.until.min(now + SETTLE);
        }
    }
}

/// A worker that was promised its share in a feed that was lost. It may be cut off, and spending that share.
#[derive(Clone, Copy, Debug)]
pub struct Missing {
    id: u64,
    round: u64,
    until: Time,
}

impl Missing {
    pub fn all_in(old: &Board, id: u64, now: Time) -> impl Iterator<Item = Missing> {
        let promised = old
            .others(id)
            .filter(|(_, worker)| worker.is_absent(worker.presence.expected));
        promised.map(move |(id, worker)| Missing {
            id,
            round: worker.round,
            until: now + (worker.presence.expected + ABSENCE - old.cursor.stamp),
        })
    }

    /// Once the feed has that promise again, or a later entry of its, it is judged by that.
    pub fn is_still_missing(&self, board: &Board, now: Time) -> bool {
        now < self.until && !board.has_seen(self.id, self.round)
    }
}

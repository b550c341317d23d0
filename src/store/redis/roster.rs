//! The workers that use a host: what each has in flight, and whose turn it is.

use std::time::Duration;

use crate::pace::Time;

/// What a worker holds is freed this long after it was last heard from.
pub(super) const LEASE: Duration = Duration::from_secs(10);
/// Past this, the worker that was heard from longest ago is dropped.
const MAX_WORKERS: usize = 1_024;
/// Others make way for a waiting worker from just before it is due until this long after.
pub(super) const TURN: Duration = Duration::from_secs(1);
const EARLY: Duration = Duration::from_millis(50);
/// How many calls a worker that has had fewer can catch up by.
const MAX_ARREARS: u64 = 8;

#[derive(Clone, Debug, Default)]
pub(super) struct Roster(Vec<Worker>);

#[derive(Clone, Debug)]
pub(super) struct Worker {
    pub id: u64,
    pub lease: Time,
    pub in_flight: u32,
    /// Calls admitted, for comparing with the others.
    pub served: u64,
    /// When it expects its next call to be admitted, if any wait.
    pub due: Option<Time>,
    /// Its latest swap, by which it can tell that one which seemed to fail was stored after all.
    pub version: u64,
}

impl FromIterator<Worker> for Roster {
    fn from_iter<I: IntoIterator<Item = Worker>>(workers: I) -> Roster {
        Roster(workers.into_iter().take(MAX_WORKERS).collect())
    }
}

impl IntoIterator for Roster {
    type Item = Worker;
    type IntoIter = std::vec::IntoIter<Worker>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl Worker {
    /// Whether `time` is from just before it is due until `after` that.
    pub fn is_due(&self, time: Time, after: Duration) -> bool {
        self.due
            .is_some_and(|due| due - EARLY <= time && time < due + after)
    }
}

impl Roster {
    pub fn get(&self, id: u64) -> Option<&Worker> {
        self.0.iter().find(|worker| worker.id == id)
    }

    /// Drops the dead, and finds or adds this worker.
    pub fn enter(&mut self, id: u64, now: Time) -> &mut Worker {
        self.0
            .retain(|worker| worker.lease > now || worker.id == id);
        let served = || self.0.iter().map(|worker| worker.served);
        let (least, most) = (served().min().unwrap_or(0), served().max().unwrap_or(0));
        let at = self
            .0
            .iter()
            .position(|worker| worker.id == id)
            .unwrap_or_else(|| {
                if self.0.len() >= MAX_WORKERS {
                    self.0.sort_by_key(|worker| std::cmp::Reverse(worker.lease));
                    self.0.pop();
                }
                self.0.push(Worker {
                    id,
                    lease: now + LEASE,
                    in_flight: 0,
                    served: least,
                    due: None,
                    version: 0,
                });
                self.0.len() - 1
            });
        let worker = &mut self.0[at];
        worker.served = worker.served.max(most.saturating_sub(MAX_ARREARS));
        worker
    }

    pub fn len(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn in_flight(&self) -> u32 {
        self.0
            .iter()
            .map(|worker| worker.in_flight)
            .fold(0, u32::saturating_add)
    }

    /// How many calls a worker may admit before it is another's turn, given how many the budget has room for.
    pub fn allowance(&self, id: u64, room: Option<i64>, now: Time) -> u32 {
        let is_rival = |worker: &&Worker| worker.id != id && worker.is_due(now, TURN);
        let rivals = || self.0.iter().filter(is_rival);
        let Some((own, least)) = self.get(id).zip(rivals().map(|rival| rival.served).min()) else {
            return u32::MAX;
        };
        let lead = own.served.saturating_sub(least);
        match room.map(|room| (room.max(0).unsigned_abs() / (rivals().count() as u64 + 1)).max(1)) {
            Some(part) => part.saturating_sub(lead).try_into().unwrap_or(u32::MAX),
            None if lead > 0 => 0,
            None => u32::MAX,
        }
    }
}

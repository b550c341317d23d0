//! What a host keeps for Redis under its own lock: the steps not yet stored, and the task that stores them.

use std::{
    io,
    sync::{Arc, Weak},
};

use tokio::sync::{Notify, oneshot};

use super::{driver, follower::Follower, link::Link};
use crate::{
    gate::{Flush, Host, Locked, Reach, Sharing, Step},
    pace::Time,
};

type Flushed = oneshot::Sender<io::Result<()>>;

#[derive(Debug)]
pub(super) struct Replica {
    link: Arc<Link>,
    /// The task keeps this alive for as long as it exists.
    driver: Weak<()>,
    wake: Arc<Notify>,
    /// Bounded by the calls in flight.
    journal: Vec<Step>,
    /// When Redis went out of reach, by the local clock.
    alone_since: Option<Time>,
    wants_reset: bool,
    flushes: Vec<Flushed>,
    /// What the last task knew, for the next.
    follower: Option<Box<Follower>>,
}

/// How many of the steps and flushes one round trip covers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Covered {
    steps: usize,
    flushes: usize,
}

pub(super) fn replica<'a>(host: &'a mut Locked<'_>) -> &'a mut Replica {
    host.sharing()
        .expect("every host of a layer with a Redis store has a replica")
}

fn out_of_reach() -> io::Error {
    io::Error::other("Redis is out of reach")
}

impl Replica {
    pub fn new(link: Arc<Link>) -> Replica {
        Replica {
            link,
            driver: Weak::new(),
            wake: Arc::default(),
            journal: Vec::new(),
            alone_since: None,
            wants_reset: false,
            flushes: Vec::new(),
            follower: None,
        }
    }

    pub fn wake(&self) -> Arc<Notify> {
        self.wake.clone()
    }

    pub fn journal(&self) -> &[Step] {
        &self.journal
    }

    pub fn is_flushing(&self) -> bool {
        !self.flushes.is_empty()
    }

    pub fn wants_reset(&self) -> bool {
        self.wants_reset
    }

    pub fn take_reset(&mut self) -> bool {
        std::mem::take(&mut self.wants_reset)
    }

    pub fn unstored(&self) -> Covered {
        Covered {
            steps: self.journal.len(),
            flushes: self.flushes.len(),
        }
    }

    pub fn on_stored(&mut self, covered: Covered) {
        self.journal.drain(..covered.steps.min(self.journal.len()));
        for flush in self
            .flushes
            .drain(..covered.flushes.min(self.flushes.len()))
        {
            let _caller_left = flush.send(Ok(()));
        }
    }

    /// A round trip failed. `was_reset` if it carried a reset, which is then still wanted. Returns whether Redis
    /// was in reach until now.
    pub fn on_failure(&mut self, was_reset: bool, now: Time) -> bool {
        self.wants_reset |= was_reset;
        self.journal.clear();
        for flush in self.flushes.drain(..) {
            let _caller_left = flush.send(Err(out_of_reach()));
        }
        let was_in_reach = self.alone_since.is_none();
        self.alone_since = self.alone_since.or(Some(now));
        was_in_reach
    }

    /// Redis answered. Returns since when it had been out of reach, if it was.
    pub fn on_contact(&mut self) -> Option<Time> {
        self.alone_since.take()
    }

    pub fn take_follower(&mut self) -> Box<Follower> {
        self.follower.take().unwrap_or_default()
    }

    pub fn on_driver_gone(&mut self, follower: Option<Box<Follower>>) {
        self.follower = follower;
        self.driver = Weak::new();
        self.flushes.clear();
    }
}

impl Sharing for Replica {
    fn reach(&self) -> Reach {
        match self.alone_since {
            _ if self.driver.strong_count() == 0 => Reach::Unknown,
            None => Reach::Within,
            Some(_) => Reach::Lost,
        }
    }

    fn record(&mut self, step: Step) {
        if self.alone_since.is_none() {
            self.journal.push(step);
        }
    }

    fn on_change(&mut self, host: &Arc<Host>, has_waiters: bool) {
        match self.reach() {
            Reach::Unknown if has_waiters || !self.journal.is_empty() || self.wants_reset => {
                let alive = Arc::new(());
                self.driver = Arc::downgrade(&alive);
                driver::spawn(self.link.clone(), host.clone(), alive);
            }
            Reach::Within => self.wake.notify_one(),
            Reach::Unknown | Reach::Lost => {}
        }
    }

    fn on_reset(&mut self) {
        self.journal.clear();
        self.wants_reset = true;
    }

    fn flush(&mut self) -> Option<Flush> {
        if self.alone_since.is_some() {
            return Some(Box::pin(async { Err(out_of_reach()) }));
        }
        if self.journal.is_empty() && !self.wants_reset {
            return None;
        }
        let (sender, stored) = oneshot::channel();
        self.flushes.push(sender);
        Some(Box::pin(async { stored.await.map_err(io::Error::other)? }))
    }
}

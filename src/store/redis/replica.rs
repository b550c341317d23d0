//! What a host keeps for Redis under its own lock: what callers want of the task that talks to Redis, and that task.

use std::{
    io,
    sync::{Arc, Weak},
};

use tokio::sync::{Notify, oneshot};

use super::{driver, link::Link, protocol::Follower};
use crate::{
    gate::{Flush, Host, Locked, Reach, Sharing},
    pace::Time,
};

type Flushed = oneshot::Sender<io::Result<()>>;

#[derive(Debug)]
pub(super) struct Replica {
    link: Arc<Link>,
    /// The task keeps this alive for as long as it exists.
    driver: Weak<()>,
    wake: Arc<Notify>,
    /// Why Redis is out of reach, if it is.
    fault: Option<Box<str>>,
    wants_reset: bool,
    /// An entry is on its way.
    is_sending: bool,
    has_claim: bool,
    /// The hold that covers every scope of the host.
    host_hold: Time,
    flushes: Vec<Flushed>,
    /// What the last task knew, for the next.
    follower: Option<Box<Follower>>,
}

pub(super) fn replica<'a>(host: &'a mut Locked<'_>) -> &'a mut Replica {
    host.sharing()
        .expect("every host of a layer with a Redis store has a replica")
}

fn out_of_reach(cause: &str) -> io::Error {
    io::Error::other(format!("Redis is out of reach: {cause}"))
}

impl Replica {
    pub fn new(link: Arc<Link>) -> Replica {
        Replica {
            link,
            driver: Weak::new(),
            wake: Arc::default(),
            fault: None,
            wants_reset: false,
            is_sending: false,
            has_claim: false,
            host_hold: Time::PAST,
            flushes: Vec::new(),
            follower: None,
        }
    }

    pub fn wake(&self) -> Arc<Notify> {
        self.wake.clone()
    }

    /// How many callers wait for the news to be stored.
    pub fn flushes(&self) -> usize {
        self.flushes.len()
    }

    pub fn is_flushing(&self) -> bool {
        !self.flushes.is_empty()
    }

    pub fn wants_reset(&self) -> bool {
        self.wants_reset
    }

    pub fn want_reset(&mut self) {
        self.wants_reset = true;
    }

    pub fn take_reset(&mut self) -> bool {
        std::mem::take(&mut self.wants_reset)
    }

    pub fn set_sending(&mut self, is_sending: bool) {
        self.is_sending = is_sending;
    }

    pub fn set_claim(&mut self, has_claim: bool) {
        self.has_claim = has_claim;
    }

    pub fn host_hold(&self) -> Time {
        self.host_hold
    }

    pub fn forget_host_hold(&mut self) {
        self.host_hold = Time::PAST;
    }

    /// Redis has carried out a request, which had all that the first `flushes` wait for.
    pub fn on_stored(&mut self, flushes: usize) {
        self.fault = None;
        self.is_sending = false;
        for flush in self.flushes.drain(..flushes.min(self.flushes.len())) {
            let _caller_left = flush.send(Ok(()));
        }
    }

    /// A request failed. `had_reset` if it carried a reset, which is then still wanted.
    pub fn on_failure(&mut self, had_reset: bool, cause: &str) {
        self.wants_reset |= had_reset;
        self.fault = Some(cause.into());
        for flush in self.flushes.drain(..) {
            let _caller_left = flush.send(Err(out_of_reach(cause)));
        }
    }

    pub fn take_follower(&mut self) -> Box<Follower> {
        let new = || Box::new(Follower::new(fastrand::u64(..) ^ self.link.salt));
        self.follower.take().unwrap_or_else(new)
    }

    pub fn on_driver_gone(&mut self, follower: Box<Follower>) {
        self.follower = Some(follower);
        self.driver = Weak::new();
        self.flushes.clear();
    }
}

impl Sharing for Replica {
    fn reach(&self) -> Reach {
        match self.fault {
            _ if self.driver.strong_count() == 0 => Reach::Unknown,
            None => Reach::Within,
            Some(_) => Reach::Lost,
        }
    }

    fn on_change(&mut self, host: &Arc<Host>, has_work: bool) {
        match self.reach() {
            Reach::Unknown if has_work || self.wants_reset || self.is_flushing() => {
                let alive = Arc::new(());
                self.driver = Arc::downgrade(&alive);
                driver::spawn(self.link.clone(), host.clone(), alive);
            }
            Reach::Within => self.wake.notify_one(),
            Reach::Unknown | Reach::Lost => {}
        }
    }

    fn on_host_hold(&mut self, until: Time) {
        self.host_hold = self.host_hold.max(until);
    }

    fn on_reset(&mut self) {
        self.forget_host_hold();
        self.want_reset();
    }

    fn has_claim(&self) -> bool {
        self.has_claim
    }

    fn flush(&mut self, has_news: bool) -> Option<Flush> {
        if let Some(cause) = self
            .fault
            .as_deref()
            .filter(|_| self.reach() == Reach::Lost)
        {
            let error = out_of_reach(cause);
            return Some(Box::pin(async { Err(error) }));
        }
        if !(has_news || self.is_sending || self.wants_reset) {
            return None;
        }
        let (sender, stored) = oneshot::channel();
        self.flushes.push(sender);
        Some(Box::pin(async { stored.await.map_err(io::Error::other)? }))
    }
}

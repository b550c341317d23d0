//! What a host keeps for Redis under its own lock: what callers want of the task that talks to Redis, and that task.

use std::{
    io,
    sync::{Arc, Weak},
};

use tokio::sync::{Notify, oneshot};

use super::{driver, link::Link, protocol::Session};
use crate::{
    base::Time,
    runtime::{Flush, Host, Locked, Reach, Sharing},
};

type Flushed = oneshot::Sender<io::Result<()>>;

#[derive(Debug)]
pub(super) struct Mailbox {
    link: Arc<Link>,
    /// The task keeps this alive for as long as it exists.
    driver: Weak<()>,
    wake: Arc<Notify>,
    /// Why Redis is out of reach, if it is.
    fault: Option<Box<str>>,
    /// Stands for the reset that the user has asked for, until Redis has it.
    reset_token: Option<u64>,
    /// An entry is on its way.
    is_sending: bool,
    keeps_share: bool,
    /// The hold that covers every scope of the host.
    host_hold: Time,
    flushes: Vec<Flushed>,
    /// What the last task knew, for the next.
    session: Option<Box<Session>>,
}

pub(super) fn mailbox<'a>(host: &'a mut Locked<'_>) -> &'a mut Mailbox {
    host.sharing()
        .expect("every host of a layer with a Redis store has a mailbox")
}

fn out_of_reach(cause: &str) -> io::Error {
    io::Error::other(format!("Redis is out of reach: {cause}"))
}

impl Mailbox {
    pub fn new(link: Arc<Link>) -> Mailbox {
        Mailbox {
            link,
            driver: Weak::new(),
            wake: Arc::default(),
            fault: None,
            reset_token: None,
            is_sending: false,
            keeps_share: false,
            host_hold: Time::PAST,
            flushes: Vec::new(),
            session: None,
        }
    }

    pub fn link(&self) -> &Link {
        &self.link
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
        self.reset_token.is_some()
    }

    pub fn reset_token(&self) -> Option<u64> {
        self.reset_token
    }

    /// The user may have asked for another meanwhile.
    pub fn on_reset_stored(&mut self, token: Option<u64>) {
        self.reset_token.take_if(|wanted| Some(*wanted) == token);
    }

    pub fn set_sending(&mut self, is_sending: bool) {
        self.is_sending = is_sending;
    }

    pub fn set_keeps_share(&mut self, keeps_share: bool) {
        self.keeps_share = keeps_share;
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

    pub fn on_failure(&mut self, cause: &str) {
        self.fault = Some(cause.into());
        for flush in self.flushes.drain(..) {
            let _caller_left = flush.send(Err(out_of_reach(cause)));
        }
    }

    pub fn take_session(&mut self) -> Box<Session> {
        let new = || Box::new(Session::new(self.link.random()));
        self.session.take().unwrap_or_else(new)
    }

    pub fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    /// Nobody tries Redis from now on, so the next call must wait for a try.
    pub fn on_driver_gone(&mut self, session: Box<Session>) {
        self.session = Some(session);
        self.driver = Weak::new();
        self.fault = None;
        self.flushes.clear();
    }
}

impl Sharing for Mailbox {
    fn reach(&self) -> Reach {
        match self.fault {
            _ if self.driver.strong_count() == 0 => Reach::Unknown,
            None => Reach::Within,
            Some(_) => Reach::Lost,
        }
    }

    fn on_change(&mut self, host: &Arc<Host>, has_work: bool) {
        match self.reach() {
            Reach::Unknown if has_work || self.wants_reset() || self.is_flushing() => {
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
        self.reset_token = Some(self.link.random());
    }

    fn keeps_share(&self) -> bool {
        self.keeps_share
    }

    fn flush(&mut self, has_news: bool) -> Option<Flush> {
        if let Some(cause) = &self.fault {
            let error = out_of_reach(cause);
            return Some(Box::pin(async { Err(error) }));
        }
        if !(has_news || self.is_sending || self.wants_reset()) {
            return None;
        }
        let (sender, stored) = oneshot::channel();
        self.flushes.push(sender);
        Some(Box::pin(async { stored.await.map_err(io::Error::other)? }))
    }
}

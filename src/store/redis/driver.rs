//! The task that does a [`Follower`]'s I/O and keeps its time, for as long as its host is in use.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use tokio::{
    sync::{Notify, mpsc::error::TryRecvError},
    time::{Instant, sleep, timeout_at},
};

use super::{
    link::{Keys, Link, RETRY},
    protocol::{Follower, Next, message::Request},
    replica::replica,
    transport::{Fault, Signal, Signals},
};
use crate::gate::{Host, Locked};

/// The task ends when its host has been idle for this long.
const IDLE: Duration = Duration::from_millis(250);
/// The same while Redis is out of reach, when the worker still has its spending to tell.
const IDLE_ALONE: Duration = Duration::from_secs(30);
/// How often a key of another format is looked at again.
const FOREIGN_RETRY: Duration = Duration::from_secs(10);

/// Starts the task, which keeps `alive` for as long as it exists. This is called with the host locked, and does
/// nothing outside a runtime.
pub(super) fn spawn(link: Arc<Link>, host: Arc<Host>, alive: Arc<()>) {
    let Ok(runtime) = tokio::runtime::Handle::try_current() else {
        return;
    };
    // A runtime that is shutting down drops the task here, under the host's lock. So the driver, whose drop takes
    // that lock, is made inside the task.
    runtime.spawn(async move {
        let _alive = alive;
        Driver::start(link, host).run().await;
    });
}

struct Driver {
    link: Arc<Link>,
    host: Arc<Host>,
    keys: Keys,
    wake: Arc<Notify>,
    /// `None` once it has been handed back to the host.
    follower: Option<Box<Follower>>,
    signals: Option<Signals>,
    /// When the host last had something to do.
    busy: Instant,
}

impl Driver {
    fn start(link: Arc<Link>, host: Arc<Host>) -> Driver {
        let mut locked = host.lock();
        let (follower, wake) = (
            replica(&mut locked).take_follower(),
            replica(&mut locked).wake(),
        );
        drop(locked);
        Driver {
            keys: link.keys(&host),
            link,
            host,
            wake,
            follower: Some(follower),
            signals: None,
            busy: Instant::now(),
        }
    }

    async fn run(mut self) {
        let mut signal = None;
        while let Some(next) = self.next(signal.take()) {
            match next {
                Next::Send(request) => self.send(&request).await,
                Next::Sleep(until) => signal = self.sleep(self.host.clock.instant(until)).await,
                Next::Idle => signal = self.sleep(self.busy + IDLE).await,
            }
        }
    }

    /// `None` once the host has been idle for long enough.
    fn next(&mut self, signal: Option<Signal>) -> Option<Next> {
        let (mut host, follower) = (self.host.lock(), self.follower.as_mut()?);
        let later = std::iter::from_fn(|| match self.signals.as_mut()?.try_recv() {
            Ok(signal) => Some(signal),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => self.signals.take().map(|_| Signal::Deaf),
        });
        for signal in signal.into_iter().chain(later) {
            match signal {
                Signal::Listening => follower.on_listening(),
                Signal::Push(push) => follower.on_push(&mut host, &push),
                Signal::Deaf => follower.on_deaf(host.now),
            }
        }
        let next = follower.next(&mut host);
        if !follower.wants_pushes(host.now) {
            self.signals.take().inspect(|_| follower.on_deaf(host.now));
        } else if self.signals.is_none() {
            self.signals = Some(self.link.subscribe(&self.keys));
        }

        let (is_idle, patience) = match &next {
            Next::Send(request) if follower.is_alone() => {
                let has_work = request.wants_reset || host.has_changed_since(host.now - RETRY);
                (!has_work, IDLE_ALONE)
            }
            next => (matches!(next, Next::Idle), IDLE),
        };
        if !is_idle {
            self.busy = Instant::now();
        } else if self.busy.elapsed() >= patience {
            hand_back(&mut host, self.follower.take());
            return None;
        }
        Some(next)
    }

    async fn send(&mut self, request: &Request) {
        let Some(follower) = &mut self.follower else {
            return;
        };
        let result = match follower.is_alone() {
            true => self.link.probe(&self.keys, request).await,
            false => self.link.exchange(&self.keys, request).await,
        };
        let fault = match result {
            Ok(reply) => {
                follower.on_reply(&mut self.host.lock(), &reply);
                reply.refusal.map(Fault::Refused)
            }
            Err(fault) => Some(fault),
        };
        if let Some(fault) = fault {
            follower.on_failure(&mut self.host.lock(), &fault.to_string());
            sleep(if matches!(fault, Fault::Foreign { .. }) {
                FOREIGN_RETRY
            } else {
                RETRY
            })
            .await;
        }
    }

    /// Ends at `until`, when the host changes, or with a signal.
    async fn sleep(&mut self, until: Instant) -> Option<Signal> {
        let mut changed = pin!(self.wake.notified());
        let event =
            poll_fn(
                |cx| match self.signals.as_mut().map(|signals| signals.poll_recv(cx)) {
                    Some(Poll::Ready(signal)) => Poll::Ready(signal),
                    _ => changed.as_mut().poll(cx).map(|()| None),
                },
            );
        timeout_at(until, event).await.ok().flatten()
    }
}

fn hand_back(host: &mut Locked<'_>, follower: Option<Box<Follower>>) {
    if let Some(mut follower) = follower {
        follower.on_abandoned(host);
        replica(host).on_driver_gone(follower);
        host.on_store_task_gone();
    }
}

/// The runtime may end before the host's calls do, which may be on another.
impl Drop for Driver {
    fn drop(&mut self) {
        if self.follower.is_some() {
            hand_back(&mut self.host.lock(), self.follower.take());
        }
    }
}

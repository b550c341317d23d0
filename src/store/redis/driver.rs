//! The task that does a [`Session`]'s I/O and keeps its time, for as long as its host is in use.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, atomic::Ordering},
    task::Poll,
    time::Duration,
};

use tokio::{
    sync::{Notify, mpsc::error::TryRecvError},
    time::{Instant, sleep, timeout_at},
};

use super::{
    link::{Keys, Link, RETRY},
    mailbox::mailbox,
    protocol::{Next, Session, message::Request},
    transport::{Fault, Signal, Signals},
};
use crate::runtime::{Host, Locked};

/// The task ends when its host has been idle for this long.
const IDLE: Duration = Duration::from_millis(250);
/// While Redis is out of reach, it ends after the span of the longest written limit, within these bounds. Until then the
/// worker has spending to tell. Once the layer is dropped, the shorter bound applies.
const IDLE_ALONE: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(3_600));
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
    session: Option<Box<Session>>,
    signals: Option<Signals>,
    /// When the host last had something to do.
    busy: Instant,
}

impl Driver {
    fn start(link: Arc<Link>, host: Arc<Host>) -> Driver {
        let mut locked = host.lock();
        let (session, wake) = (
            mailbox(&mut locked).take_session(),
            mailbox(&mut locked).wake(),
        );
        drop(locked);
        Driver {
            keys: link.keys(&host),
            link,
            host,
            wake,
            session: Some(session),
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
        let (mut host, session) = (self.host.lock(), self.session.as_mut()?);
        let later = std::iter::from_fn(|| match self.signals.as_mut()?.try_recv() {
            Ok(signal) => Some(signal),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => self.signals.take().map(|_| Signal::Deaf),
        });
        for signal in signal.into_iter().chain(later) {
            match signal {
                Signal::Listening => session.on_listening(),
                Signal::Push(push) => session.on_push(&mut host, &push),
                Signal::Deaf => session.on_deaf(host.now),
            }
        }
        let next = session.next(&mut host);
        if !session.wants_pushes(host.now) {
            self.signals.take().inspect(|_| session.on_deaf(host.now));
        } else if self.signals.is_none() {
            self.signals = Some(self.link.subscribe(&self.keys));
        }

        let (is_idle, patience) = match &next {
            Next::Send(request) if session.is_alone() => {
                let has_work =
                    request.reset_token.is_some() || host.has_changed_since(host.now - RETRY);
                let span = self.host.policy().rules.longest_span();
                let span = span
                    .filter(|_| !self.link.is_stopped.load(Ordering::Relaxed))
                    .unwrap_or_default();
                (!has_work, span.clamp(IDLE_ALONE.0, IDLE_ALONE.1))
            }
            next => (matches!(next, Next::Idle), IDLE),
        };
        if !is_idle {
            self.busy = Instant::now();
        } else if self.busy.elapsed() >= patience {
            hand_back(&mut host, self.session.take());
            return None;
        }
        Some(next)
    }

    async fn send(&mut self, request: &Request) {
        let Some(session) = &mut self.session else {
            return;
        };
        let has_fault = session.is_alone() && mailbox(&mut self.host.lock()).has_fault();
        let result = match has_fault {
            true => self.link.probe(&self.keys, request).await,
            false => self.link.exchange(&self.keys, request).await,
        };
        let fault = match result {
            Ok(reply) => {
                session.on_reply(&mut self.host.lock(), &reply);
                reply.denial.map(Fault::Denied)
            }
            Err(fault) => Some(fault),
        };
        if let Some(fault) = fault {
            session.on_failure(&mut self.host.lock(), &fault.to_string());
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

fn hand_back(host: &mut Locked<'_>, session: Option<Box<Session>>) {
    if let Some(mut session) = session {
        session.on_task_gone();
        mailbox(host).on_driver_gone(session);
        host.on_store_task_gone();
    }
}

/// The runtime may end before the host's calls do, which may be on another.
impl Drop for Driver {
    fn drop(&mut self) {
        if self.session.is_some() {
            hand_back(&mut self.host.lock(), self.session.take());
        }
    }
}

//! The task that carries one host's requests to Redis and back. It runs only while there is something to do.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::{Notify, oneshot},
    time::timeout_at,
};

use super::{
    client::Fault,
    import::{self, Imported},
    keys::Keys,
    link::{Link, RETRY_EVERY, runtime},
    session::{Sent, Session},
    wire::Reply,
};
use crate::{
    base::Time,
    lock,
    runtime::{Flush, Host, HostStore, Locked},
};

/// An answer waits this long for a next call to travel with, so that calls made one after another cost one round trip each.
const LINGER: Duration = Duration::from_millis(2);
/// A worker that has had no call for this long, and has no spending to tell of, stops trying a Redis that is out of reach.
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);

type Flusher = oneshot::Sender<Result<(), Fault>>;

/// Redis's side of one host. Its locks are taken only while the host is locked.
#[derive(Clone, Debug)]
pub(super) struct Driver(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    link: Arc<Link>,
    state: Mutex<State>,
    is_running: AtomicBool,
    changed: Notify,
}

#[derive(Debug)]
struct State {
    session: Session,
    /// Those who wait for Redis to have everything, and those of them whom the request on its way will satisfy.
    flushers: Vec<Flusher>,
    flushing: Vec<Flusher>,
    is_in_exchange: bool,
    /// Nothing is sent before this, unless a call or a flush waits. While Redis is out of reach, only a flush counts.
    not_before: Option<Time>,
}

enum Step {
    Send(Box<Sent>),
    SleepUntil(Time),
    End,
}

/// Lets the next change start another task, if this one is dropped with its runtime.
struct Running(Arc<Shared>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.is_running.store(false, Ordering::Release);
    }
}

impl Driver {
    pub fn new(link: Arc<Link>, host: &str, worker: u64) -> Driver {
        let state = State {
            session: Session::new(Keys::new(&link.prefix, host), worker),
            flushers: Vec::new(),
            flushing: Vec::new(),
            is_in_exchange: false,
            not_before: None,
        };
        Driver(Arc::new(Shared {
            link,
            state: Mutex::new(state),
            is_running: AtomicBool::new(false),
            changed: Notify::new(),
        }))
    }

    fn wake(&self, host: &Arc<Host>) {
        if self.0.is_running.swap(true, Ordering::AcqRel) {
            return self.0.changed.notify_one();
        }
        let running = Running(self.0.clone());
        // The runtime was made when the layer was built.
        if let Ok(runtime) = runtime() {
            runtime.spawn(self.clone().run(host.clone(), running));
        }
    }

    async fn run(self, host: Arc<Host>, running: Running) {
        let mut running = Some(running);
        loop {
            let step = {
                let mut locked = host.lock();
                let step = self.next_step(&mut locked);
                // This must happen under the lock, or a change could be missed.
                running.take_if(|_| matches!(step, Step::End));
                step
            };
            match step {
                Step::End => return,
                Step::SleepUntil(time) => {
                    _ = timeout_at(host.clock().instant(time), self.0.changed.notified()).await
                }
                Step::Send(sent) => {
                    let result = self
                        .0
                        .link
                        .attempt(&host.name, self.exchange(&host.name, &sent))
                        .await;
                    self.on_result(&mut host.lock(), *sent, result);
                }
            }
        }
    }

    fn next_step(&self, host: &mut Locked<'_>) -> Step {
        let (now, has_calls, state) = (host.now, host.calls() > 0, &mut *lock(&self.0.state));
        let due = if !state.flushers.is_empty() || host.pacer().awaits_store() {
            now
        } else if state.session.is_alone() {
            let is_idle = !has_calls
                && now - host.last_used() > GIVE_UP_AFTER
                && host.pacer().matters_until(now) <= now;
            if is_idle || !has_calls && self.0.link.is_stopped.load(Ordering::Relaxed) {
                state.session.stop_trying(host.pacer_mut(), now);
                return Step::End;
            }
            state.not_before.unwrap_or(now)
        } else if host.pacer().has_requests() {
            *state.not_before.get_or_insert(now + LINGER)
        } else {
            state.session.next_upkeep(has_calls, now)
        };
        match due {
            Time::NEVER => Step::End,
            due if due > now => Step::SleepUntil(due),
            _ => {
                let policy = host.host.policy();
                let sent = state.session.compose(host.pacer_mut(), &policy.rules, now);
                if !host.pacer().has_updates() && !state.session.is_alone() {
                    state.flushing = std::mem::take(&mut state.flushers);
                }
                (state.is_in_exchange, state.not_before) = (true, None);
                Step::Send(Box::new(sent))
            }
        }
    }

    /// Runs the script, and reads whatever it has found of earlier releases.
    async fn exchange(
        &self,
        host: &str,
        sent: &Sent,
    ) -> Result<(Reply, Vec<Option<Imported>>), Fault> {
        let link = &self.0.link;
        let reply = link.client.run_script(&sent.request).await?;
        let mut imports = Vec::new();
        for (scope, state) in sent.request.scopes.iter().zip(&reply.scopes) {
            let keys = scope
                .old_keys
                .iter()
                .map(|key| &*sent.request.keys[key - 1]);
            imports.push(match state.has_old {
                true => Some(
                    import::fetch(&link.client, keys, |fault| link.warn_of_key(host, fault))
                        .await?,
                ),
                false => None,
            });
        }
        Ok((reply, imports))
    }

    fn on_result(
        &self,
        host: &mut Locked<'_>,
        sent: Sent,
        result: Result<(Reply, Vec<Option<Imported>>), Fault>,
    ) {
        let (now, policy, mut state) = (host.now, host.host.policy(), lock(&self.0.state));
        let State {
            session,
            flushers,
            flushing,
            is_in_exchange,
            not_before,
        } = &mut *state;
        *is_in_exchange = false;
        let outcome = match result {
            Ok((reply, imports)) => {
                // Redis then has yet to be told everything.
                if reply.is_lost {
                    flushers.append(flushing);
                }
                session.note_breaks(self.0.link.client.breaks(), host.pacer_mut(), now);
                let workers =
                    session.on_reply(sent, reply, imports, host.pacer_mut(), &policy.rules, now);
                self.0.link.on_fleet_seen(workers);
                Ok(())
            }
            Err(fault) => {
                session.on_failure(self.0.link.assumed_fleet(), host.pacer_mut(), now);
                flushing.append(flushers);
                *not_before = Some(now + RETRY_EVERY);
                Err(fault)
            }
        };
        flushing
            .drain(..)
            .for_each(|flusher| _ = flusher.send(outcome.clone()));
        drop(state);
        host.dispatch();
    }
}

impl HostStore for Driver {
    fn on_new(&self, host: &mut Locked<'_>) {
        host.pacer_mut().share();
    }

    fn on_change(&self, host: &Locked<'_>) {
        // A worker whose last waiting call has gone leaves its lines.
        if host.pacer().has_requests()
            || host.calls() == 0 && self.0.is_running.load(Ordering::Acquire)
        {
            self.wake(host.host);
        }
    }

    fn flush(&self, host: &Locked<'_>, must_reach: bool) -> Option<Flush> {
        let mut state = lock(&self.0.state);
        let is_pending = match state.session.is_alone() {
            true => must_reach,
            false => {
                state.is_in_exchange
                    || host.pacer().has_updates()
                    || must_reach && state.session.is_in_a_line()
            }
        };
        let (flusher, flushed) = is_pending.then(oneshot::channel)?;
        state.flushers.push(flusher);
        drop(state);
        self.wake(host.host);
        Some(Box::pin(async {
            let outcome = flushed.await.map_err(io::Error::other)?;
            outcome.map_err(|fault| io::Error::other(format!("cannot write to Redis: {fault}")))
        }))
    }
}

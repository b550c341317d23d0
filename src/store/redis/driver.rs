//! The task that keeps one host in step with Redis for as long as the host is in use.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::{
    follower::{Follower, Next},
    link::{Link, RETRY, Swapped},
    replica::replica,
};
use crate::gate::{Host, Locked};

/// The task ends when its host has been idle for this long, or for the second if Redis is out of reach.
const IDLE: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(30));
/// How often a key of another format is looked at again.
const FOREIGN_RETRY: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_millis(16);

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
    /// `None` once it has been handed back to the host.
    follower: Option<Box<Follower>>,
}

impl Driver {
    fn start(link: Arc<Link>, host: Arc<Host>) -> Driver {
        let follower = Some(replica(&mut host.lock()).take_follower());
        Driver {
            link,
            host,
            follower,
        }
    }

    async fn run(mut self) {
        let (link, host) = (self.link.clone(), self.host.clone());
        let wake = replica(&mut host.lock()).wake();
        let (mut busy, mut conflicts, mut is_probing) = (Instant::now(), 0u32, false);
        while let Some(next) = self.next(&mut busy, is_probing) {
            let round = match next {
                Next::Swap(round) => round,
                Next::Sleep(until) => {
                    let _woken = timeout_at(host.clock.instant(until), wake.notified()).await;
                    continue;
                }
                Next::Idle => {
                    let _woken = timeout_at(busy + IDLE.0, wake.notified()).await;
                    continue;
                }
            };
            let sent = Instant::now();
            let reply = if is_probing {
                link.probe(&host, &round.swap).await
            } else {
                link.swap(&host, &round.swap).await
            };
            let Some(follower) = &mut self.follower else {
                return;
            };
            let pause = match reply {
                Some(reply) if !matches!(reply.outcome, Swapped::Foreign { .. }) => {
                    let is_lost = follower.on_reply(&mut host.lock(), *round, reply, link.worker);
                    is_probing = false;
                    conflicts = if is_lost { conflicts + 1 } else { 0 };
                    backoff(conflicts, sent.elapsed())
                }
                failed => {
                    follower.on_failure(&mut host.lock(), &round, link.worker);
                    is_probing = true;
                    match failed.map(|reply| reply.outcome) {
                        Some(Swapped::Foreign { format }) => {
                            link.warn_of_format(&host, format);
                            FOREIGN_RETRY
                        }
                        _ => RETRY,
                    }
                }
            };
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
    }

    /// `None` once the host has been idle for long enough.
    fn next(&mut self, busy: &mut Instant, is_probing: bool) -> Option<Next> {
        let mut host = self.host.lock();
        let follower = self.follower.as_mut()?;
        let next = if is_probing {
            Next::Swap(follower.read(&mut host))
        } else {
            follower.next(&mut host, self.link.worker)
        };
        let is_idle = match &next {
            Next::Swap(round) => {
                is_probing
                    && !round.swap.wants_reset
                    && !host.has_changed_since(host.now.local - RETRY)
            }
            Next::Sleep(_) => false,
            Next::Idle => true,
        };
        if !is_idle {
            *busy = Instant::now();
        } else if busy.elapsed() >= if is_probing { IDLE.1 } else { IDLE.0 } {
            hand_back(&mut host, self.follower.take());
            return None;
        }
        Some(next)
    }
}

/// A conflict brings a fresh state, which is worth one try at once. If that loses too, workers spread out.
fn backoff(conflicts: u32, round_trip: Duration) -> Duration {
    if conflicts == 0 || conflicts % 2 == 1 {
        return Duration::ZERO;
    }
    (round_trip * (1 << conflicts.min(6)))
        .min(MAX_BACKOFF.max(round_trip * 8))
        .mul_f64(fastrand::f64())
}

fn hand_back(host: &mut Locked<'_>, follower: Option<Box<Follower>>) {
    replica(host).on_driver_gone(follower);
    host.on_store_task_gone();
}

/// The runtime may end before the host's calls do, which may be on another.
impl Drop for Driver {
    fn drop(&mut self) {
        if self.follower.is_some() {
            hand_back(&mut self.host.lock(), self.follower.take());
        }
    }
}

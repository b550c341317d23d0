//! One layer's line to Redis: the swap command, and whether Redis is in reach.

use std::{
    fmt,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use redis::{Cmd, ErrorKind, RedisResult, Script, ServerErrorKind};
use tokio::time::{Instant, timeout};

use super::{RedisStore, connection::timed_out};
use crate::{gate::Host, lock, pace::Time};

/// The newest format that this release reads, and the one that it writes.
const FORMAT: i64 = 2;
const SOURCE: &str = include_str!("swap.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
/// How often Redis is tried while it is out of reach.
pub(super) const RETRY: Duration = Duration::from_millis(500);

pub(super) struct Link {
    pub store: RedisStore,
    /// This worker's name in each roster.
    pub worker: u64,
    /// When Redis last failed, if it has not answered since.
    failed: Mutex<Option<Instant>>,
    probing: tokio::sync::Mutex<()>,
    pub warned_of_format: AtomicBool,
}

/// What to store, and what must still be true for that.
#[derive(Debug)]
pub(super) struct Swap {
    /// The version that was read. `None` matches nothing, so the reply has the state.
    pub read: Option<Vec<u8>>,
    pub version: u64,
    /// Empty to store nothing.
    pub state: Vec<u8>,
    pub ttl: Duration,
    pub hold: Time,
    pub known_reset: i64,
    pub wants_reset: bool,
}

#[derive(Debug)]
pub(super) struct Reply {
    pub outcome: Swapped,
    pub now: Time,
    pub hold: Time,
    pub reset: i64,
}

#[derive(Debug)]
pub(super) enum Swapped {
    Done,
    Conflict {
        version: Vec<u8>,
        /// Empty if there is none.
        state: Vec<u8>,
        format: i64,
    },
    /// The key has another format, or is not ours at all.
    Foreign {
        format: i64,
    },
}

impl Link {
    pub fn new(store: RedisStore) -> Link {
        let worker =
            std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
        Link {
            store,
            worker,
            failed: Mutex::default(),
            probing: Default::default(),
            warned_of_format: false.into(),
        }
    }

    fn failed_lately(&self) -> bool {
        lock(&self.failed).is_some_and(|failed| failed.elapsed() < RETRY)
    }

    /// `None` if Redis is out of reach.
    pub async fn swap(&self, host: &Host, swap: &Swap) -> Option<Reply> {
        if self.failed_lately() {
            return None;
        }
        let result = timeout(self.store.timeout, self.run(host, swap))
            .await
            .unwrap_or_else(|_| Err(timed_out()));
        let before =
            std::mem::replace(&mut *lock(&self.failed), result.is_err().then(Instant::now));
        match (&result, before) {
            (Ok(_), Some(_)) => tracing::info!("Redis is back; the budget is shared again"),
            (Err(error), None) => {
                tracing::warn!(%error, "Redis is out of reach; each worker keeps to its share until it is back")
            }
            _ => {}
        }
        result.inspect_err(|_| self.store.source.disconnect()).ok()
    }

    /// As [`swap`](Link::swap), for a host whose calls are not waiting for it. Such hosts try one at a time,
    /// and give a new connection all the time that it needs.
    pub async fn probe(&self, host: &Host, swap: &Swap) -> Option<Reply> {
        let turn = self.probing.lock().await;
        if lock(&self.failed).is_none() {
            drop(turn);
        } else if !self.failed_lately() && self.store.source.connect().await.is_err() {
            *lock(&self.failed) = Some(Instant::now());
        }
        self.swap(host, swap).await
    }

    async fn run(&self, host: &Host, swap: &Swap) -> RedisResult<Reply> {
        let connection = self.store.source.connect().await?;
        let value = match connection(self.command("EVALSHA", SCRIPT.get_hash(), host, swap)).await {
            // `EVAL` loads the script on just the node that has the key.
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                connection(self.command("EVAL", SOURCE, host, swap)).await
            }
            result => result,
        };
        let (outcome, now, version, state, hold, reset, format): (i64, _, _, _, _, _, _) =
            redis::from_redis_value(value?)?;
        let outcome = match outcome {
            1 => Swapped::Done,
            0 => Swapped::Conflict {
                version,
                state,
                format,
            },
            _ => Swapped::Foreign { format },
        };
        Ok(Reply {
            outcome,
            now: Time::from_micros(now),
            hold: Time::from_micros(hold),
            reset,
        })
    }

    fn command(&self, name: &str, script: &str, host: &Host, swap: &Swap) -> Cmd {
        // The braces keep a host's keys on one node of a cluster.
        let whole = format!("{}:{{{}}}", self.store.prefix, host.name);
        let own = host.scope.map(|scope| format!("{whole}:{scope}"));
        let mut command = redis::cmd(name);
        command
            .arg(script)
            .arg(2)
            .arg(own.as_ref().unwrap_or(&whole))
            .arg(&whole)
            .arg(FORMAT);
        command
            .arg(swap.read.as_deref().unwrap_or(b"unread"))
            .arg(swap.version)
            .arg(&swap.state[..]);
        command
            .arg(swap.ttl.as_millis() as u64)
            .arg(swap.hold.as_micros())
            .arg(swap.known_reset);
        command
            .arg(if host.shares_holds() { 2 } else { 1 })
            .arg(u8::from(swap.wants_reset));
        command
    }

    pub fn warn_of_format(&self, host: &Host, format: i64) {
        if !self.warned_of_format.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                host = &*host.name,
                format,
                reads = FORMAT,
                "a key in Redis has a newer format or belongs to something else, so it is left alone and the \
                 budget is not shared; upgrade this worker or change the prefix"
            );
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

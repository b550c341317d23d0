//! One layer's line to Redis: its keys, its timeout, and whether Redis is in reach.

use std::{
    fmt,
    pin::pin,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::{
    RedisStore,
    protocol::message::{Reply, Request},
    transport::{Extent, Fault, Signals},
};
use crate::{lock, runtime::Host};

/// How often Redis is tried while it is out of reach.
pub(super) const RETRY: Duration = Duration::from_millis(500);
/// Further requests wait here, where the timeout does not run. Thousands of hosts that are called at once would
/// otherwise time out in Redis's queue.
const MAX_OUTSTANDING: usize = 256;
/// A smaller fleet replaces a larger one that has not been seen for this long.
const FLEET_SIZE_KEPT: Duration = Duration::from_secs(60);
const NODE_WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// The timeout is counted in this many steps, and a step that ends late still counts as one. That way a worker which is too
/// busy to read its replies does not take Redis for slow.
const TIMEOUT_STEPS: u32 = 20;

pub(super) struct Link {
    pub store: RedisStore,
    /// Makes workers' names differ even where programs seed their random numbers alike.
    salt: u64,
    /// When and why Redis last failed, if it has not been written since.
    failed: Mutex<Option<(Instant, Fault)>>,
    outstanding: Semaphore,
    probes: Semaphore,
    probing: tokio::sync::Mutex<()>,
    /// When a fault of one node of a cluster was last warned of.
    warned_of_node: Mutex<Option<Instant>>,
    warned_of_format: AtomicBool,
    /// The most workers that have lately shared any one host with this one, and when that was seen.
    fleet_size: Mutex<Option<(u32, Instant)>>,
    /// The layer has been dropped.
    pub is_stopped: AtomicBool,
}

/// Where one host's or scope's feed is.
#[derive(Clone, Debug)]
pub(super) struct Keys {
    pub own: String,
    /// The key of the whole host, which is the same unless the feed is a scope's.
    pub whole: String,
    /// Its holds go in the whole host's key.
    pub shares_holds: bool,
}

impl Link {
    pub fn new(store: RedisStore, salt: u64) -> Link {
        Link {
            store,
            salt,
            failed: Mutex::default(),
            outstanding: Semaphore::new(MAX_OUTSTANDING),
            probes: Semaphore::new(MAX_OUTSTANDING / 4),
            probing: Default::default(),
            warned_of_node: Mutex::default(),
            warned_of_format: false.into(),
            fleet_size: Mutex::default(),
            is_stopped: false.into(),
        }
    }

    /// A number that no other worker has.
    pub fn random(&self) -> u64 {
        fastrand::u64(..) ^ self.salt
    }

    /// This many workers share one of the layer's hosts.
    pub fn on_fleet_seen(&self, workers: u32) {
        let mut size = lock(&self.fleet_size);
        if size.is_none_or(|(most, seen)| workers >= most || seen.elapsed() > FLEET_SIZE_KEPT) {
            *size = Some((workers, Instant::now()));
        }
    }

    /// How many workers to reckon with at a host where none has been seen.
    pub fn fleet_size(&self) -> u32 {
        lock(&self.fleet_size).map_or(1, |(workers, _)| workers)
    }

    pub fn keys(&self, host: &Host) -> Keys {
        // The braces keep a host's keys on one node of a cluster.
        let whole = format!("{}:{{{}}}", self.store.prefix, host.name);
        Keys {
            own: host
                .scope
                .map_or_else(|| whole.clone(), |scope| format!("{whole}:{scope}")),
            whole,
            shares_holds: host.shares_holds(),
        }
    }

    pub fn subscribe(&self, keys: &Keys) -> Signals {
        self.store.transport.clone().subscribe(keys)
    }

    fn recent_fault(&self) -> Option<Fault> {
        let failed = lock(&self.failed);
        let recent = failed.as_ref().filter(|(at, _)| at.elapsed() < RETRY);
        recent.map(|(_, fault)| fault.clone())
    }

    pub async fn exchange(&self, keys: &Keys, request: &Request) -> Result<Reply, Fault> {
        let _place = self.outstanding.acquire().await;
        if let Some(fault) = self.recent_fault() {
            return Err(fault);
        }
        let result = self.within_timeout(self.run(keys, request)).await;
        match &result {
            Ok(Reply {
                denial: Some(cause),
                ..
            }) => self.on_fault(Fault::Denied(cause.clone())),
            Ok(_) if request.entry.is_empty() => {}
            Ok(_) => self.on_written(),
            Err(fault @ Fault::Foreign { .. }) => self.warn_of_format(keys, fault),
            Err(fault) => self.on_fault(fault.clone()),
        }
        result
    }

    /// As [`exchange`](Link::exchange), for a host whose calls are not waiting for it. Such hosts try one at a time,
    /// and give a new connection all the time that it needs.
    pub async fn probe(&self, keys: &Keys, request: &Request) -> Result<Reply, Fault> {
        let turn = self.probing.lock().await;
        if lock(&self.failed).is_none() {
            drop(turn);
        } else if self.recent_fault().is_none()
            && let Err(fault) = self.store.transport.connect().await
        {
            self.on_fault(fault);
        }
        // The hosts of a node that is down must leave room for those of the others.
        let _place = self.probes.acquire().await;
        self.exchange(keys, request).await
    }

    /// Redis closes idle connections, which shows only when one is next used. So a request whose connection was closed
    /// is sent once more, which is safe because the feed skips a repeated entry or reset.
    async fn run(&self, keys: &Keys, request: &Request) -> Result<Reply, Fault> {
        match self.store.transport.exchange(keys, request).await {
            Err(Fault::Dropped(_)) => self.store.transport.exchange(keys, request).await,
            result => result,
        }
    }

    async fn within_timeout(
        &self,
        run: impl Future<Output = Result<Reply, Fault>>,
    ) -> Result<Reply, Fault> {
        let mut run = pin!(run);
        for _ in 0..TIMEOUT_STEPS {
            if let Ok(result) = timeout(self.store.timeout / TIMEOUT_STEPS, &mut run).await {
                return result;
            }
        }
        Err(Fault::TimedOut)
    }

    fn on_written(&self) {
        if lock(&self.failed).take().is_some() {
            tracing::info!("Redis is back; the budget is shared again");
        }
    }

    fn on_fault(&self, fault: Fault) {
        let (error, now) = (fault.to_string(), Instant::now());
        let is_news = match self.store.transport.clone().on_fault() {
            Extent::All => lock(&self.failed).replace((now, fault)).is_none(),
            Extent::Some => {
                let mut warned = lock(&self.warned_of_node);
                warned.take_if(|warned| now - *warned >= NODE_WARNING_INTERVAL);
                warned.is_none() && warned.replace(now).is_none()
            }
        };
        if is_news {
            tracing::warn!(
                error,
                "Redis is out of reach; each worker keeps to its share until it is back"
            );
        }
    }

    fn warn_of_format(&self, keys: &Keys, fault: &Fault) {
        if !self.warned_of_format.swap(true, Ordering::Relaxed) {
            tracing::warn!(key = keys.whole, error = %fault, "a key in Redis is left alone, so its host's budget is not shared");
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

//! A layer's link to Redis, which all its hosts share.

use std::{
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    time::Duration,
};

use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::{
    client::{Client, Extent, Fault},
    session::Assumed,
};
use crate::{lock, runtime::is_real_time};

/// While Redis is out of reach it is tried this often.
pub(super) const RETRY_EVERY: Duration = Duration::from_millis(500);
/// Further hosts wait their turn, so that a burst on thousands of hosts does not time out in Redis's queue.
const MAX_REQUESTS: usize = 256;

/// The runtime that talks to Redis. It has a thread of its own, so that no call depends on a runtime which an earlier call
/// used and which now lies idle. A paused clock is that of a test, and time must then pass on the test's own runtime.
pub(super) fn runtime() -> std::io::Result<Handle> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
        let mut builder = Builder::new_multi_thread();
        builder
            .worker_threads(1)
            .thread_name("tower-pace-redis")
            .enable_all()
            .build()
    });
    match Handle::try_current() {
        Ok(current) if !is_real_time() => Ok(current),
        _ => (RUNTIME.as_ref().map(|runtime| runtime.handle().clone()))
            .map_err(|error| error.kind().into()),
    }
}

pub(super) struct Link {
    pub client: Arc<Client>,
    pub prefix: String,
    timeout: Duration,
    expected_workers: u32,
    /// The most workers that have been seen at any host, or 0.
    most_workers: AtomicU32,
    requests: Semaphore,
    /// While Redis is out of reach for all hosts: why, and when to try again.
    outage: Mutex<Option<(Fault, Instant)>>,
    has_warned: AtomicBool,
    has_warned_of_key: AtomicBool,
    pub is_stopped: AtomicBool,
}

impl std::fmt::Debug for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Link")
            .field("prefix", &self.prefix)
            .finish_non_exhaustive()
    }
}

impl Link {
    pub fn new(
        client: Arc<Client>,
        prefix: String,
        timeout: Duration,
        expected_workers: u32,
    ) -> Link {
        Link {
            client,
            prefix,
            timeout,
            expected_workers,
            most_workers: AtomicU32::new(0),
            requests: Semaphore::new(MAX_REQUESTS),
            outage: Mutex::new(None),
            has_warned: AtomicBool::new(false),
            has_warned_of_key: AtomicBool::new(false),
            is_stopped: AtomicBool::new(false),
        }
    }

    /// Why the settings cannot work, if they cannot.
    pub fn invalid_setting(&self) -> Option<&'static str> {
        match self {
            link if link.timeout.is_zero() => Some("the Redis timeout must be above zero"),
            link if link.expected_workers == 0 => Some("expected_workers must be 1 or more"),
            link if link.prefix.contains(['{', '}']) => {
                Some("the Redis prefix must have no braces, which pick a cluster slot")
            }
            _ => None,
        }
    }

    pub fn assumed_fleet(&self) -> Assumed {
        match self.most_workers.load(Ordering::Relaxed) {
            0 => Assumed::Expected(self.expected_workers),
            workers => Assumed::Seen(workers),
        }
    }

    pub fn on_fleet_seen(&self, workers: u32) {
        self.most_workers.fetch_max(workers, Ordering::Relaxed);
    }

    /// Runs one exchange about `host` within the timeout. During an outage only one is tried at a time, and the rest fail at once.
    pub async fn attempt<T>(
        &self,
        host: &str,
        exchange: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let _turn = self.requests.acquire().await;
        if let Some((fault, retry_at)) = &mut *lock(&self.outage) {
            if Instant::now() < *retry_at {
                return Err(fault.clone());
            }
            *retry_at = Instant::now() + self.timeout.min(RETRY_EVERY);
        }
        let result = timeout(self.timeout, exchange)
            .await
            .unwrap_or(Err(Fault::TimedOut));
        match &result {
            Ok(_) => {
                let was_out = lock(&self.outage).take().is_some();
                if was_out && self.has_warned.swap(false, Ordering::Relaxed) {
                    tracing::info!(host, "Redis is in reach again");
                }
            }
            Err(fault @ Fault::Foreign(_)) => self.warn_of_key(host, fault),
            Err(fault) => {
                if self.client.clone().on_fault() == Extent::All {
                    *lock(&self.outage) = Some((fault.clone(), Instant::now() + RETRY_EVERY / 2));
                }
                if !self.has_warned.swap(true, Ordering::Relaxed) {
                    tracing::warn!(host, error = %fault, "Redis is out of reach; going on with a share of the budget");
                }
            }
        }
        result
    }

    /// Warns once that a key cannot be read. Such a key is left as it is.
    pub fn warn_of_key(&self, host: &str, fault: &Fault) {
        if !self.has_warned_of_key.swap(true, Ordering::Relaxed) {
            tracing::warn!(host, error = %fault, "a key in Redis cannot be read, and is left alone");
        }
    }
}

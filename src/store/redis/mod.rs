//! One budget for many workers, through Redis.
//!
//! The rules run in the workers, and Redis only keeps a feed of what they tell each other. `protocol` is a worker's side
//! of that, with no I/O. `driver` runs it for one host, through the layer's `link` and the `client`.

mod client;
mod driver;
mod format1;
mod format2;
mod link;
mod mailbox;
mod protocol;
#[cfg(test)]
mod simulation;
mod transport;

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use redis::aio::ConnectionLike;

use self::{
    client::{Client, Topology},
    link::Link,
    mailbox::Mailbox,
    transport::Transport,
};
use super::sealed;
use crate::{
    ConfigError,
    runtime::{Flush, Gate, Host, Keeper},
};

/// Shares each host's budget, calls in flight, hold and pace among all workers that use the same Redis or
/// Valkey and the same prefix.
///
/// While Redis is out of reach each worker goes on with its share of the budget, and it rejoins unaided.
///
/// ```no_run
/// use tower_pace::{RateLimitLayer, RedisStore};
///
/// # async fn example() -> Result<(), tower_pace::ConfigError> {
/// let store = RedisStore::connect("redis://127.0.0.1:6379").await?.prefix("billing");
/// let layer = RateLimitLayer::builder().store(store).build();
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct RedisStore {
    transport: Arc<dyn Transport>,
    prefix: String,
    timeout: Duration,
}

impl RedisStore {
    /// Connects to a server, to the cluster that it is a node of, or to the one primary that it watches as a Sentinel.
    ///
    /// The URL is `redis://[user:password@]host[:port][/db]`, or `rediss://` with the feature `redis-tls`.
    ///
    /// # Errors
    ///
    /// If the URL is malformed, the server does not accept the connection within 5 s, or it is a replica.
    pub async fn connect(url: impl AsRef<str>) -> Result<RedisStore, ConfigError> {
        let store = RedisStore::lazy(url)?;
        store
            .transport
            .connect()
            .await
            .map_err(|error| ConfigError::new(format!("cannot connect to Redis: {error}")))?;
        Ok(store)
    }

    /// As [`connect`](RedisStore::connect), but it connects with the first call, so that a service can start
    /// while Redis is down.
    ///
    /// # Errors
    ///
    /// If the URL is malformed.
    pub fn lazy(url: impl AsRef<str>) -> Result<RedisStore, ConfigError> {
        RedisStore::lazy_cluster([url])
    }

    /// As [`lazy`](RedisStore::lazy), with several nodes of one cluster so that any of them may be down.
    ///
    /// # Errors
    ///
    /// If there is no URL, or one is malformed.
    pub fn lazy_cluster(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<RedisStore, ConfigError> {
        Ok(RedisStore::new(Client::new(Topology::from_urls(urls)?)))
    }

    /// As [`lazy`](RedisStore::lazy), with the primary that these Sentinels name. They are asked in turn, and again
    /// after each fault, so a failover is followed.
    ///
    /// `primary` is the name under which they watch it. If it needs a password, a database or TLS, write a URL with that
    /// name for its host.
    ///
    /// ```
    /// use tower_pace::RedisStore;
    ///
    /// let sentinels = ["redis://10.0.0.1:26379", "redis://10.0.0.2:26379"];
    /// let plain = RedisStore::lazy_sentinel(sentinels, "mymaster")?;
    /// let guarded = RedisStore::lazy_sentinel(sentinels, "redis://pacer:password@mymaster/2")?;
    /// # Ok::<(), tower_pace::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is no Sentinel, or a URL is malformed.
    pub fn lazy_sentinel(
        sentinels: impl IntoIterator<Item = impl AsRef<str>>,
        primary: impl AsRef<str>,
    ) -> Result<RedisStore, ConfigError> {
        let topology = Topology::from_sentinels(sentinels, primary.as_ref())?;
        Ok(RedisStore::new(Client::new(topology)))
    }

    /// Uses your own connection. It should reconnect by itself, as `ConnectionManager` and `ClusterConnection` do.
    ///
    /// Nothing can be pushed through it, so a worker that waits for another asks Redis every so often instead.
    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
    ) -> RedisStore {
        RedisStore::new(Client::from_connection(connection))
    }

    fn new(transport: impl Transport + 'static) -> RedisStore {
        RedisStore {
            transport: Arc::new(transport),
            prefix: "tower-pace".into(),
            timeout: Duration::from_millis(500),
        }
    }

    /// What each key begins with. The default is `tower-pace`.
    pub fn prefix(self, prefix: impl Into<String>) -> RedisStore {
        RedisStore {
            prefix: prefix.into(),
            ..self
        }
    }

    /// How long Redis may take to answer before the worker goes on without it. The default is 500 ms.
    pub fn timeout(self, timeout: Duration) -> RedisStore {
        RedisStore { timeout, ..self }
    }
}

/// Shows no URL, which may hold a password.
impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("prefix", &self.prefix)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

impl super::Store for RedisStore {}

impl sealed::Store for RedisStore {
    fn into_keeper(self) -> sealed::Keeper {
        let salt = RandomState::new().hash_one(std::process::id());
        sealed::Keeper(Arc::new(Arc::new(Link::new(self, salt))))
    }
}

impl Keeper for Arc<Link> {
    fn on_start(self: Arc<Self>, _: &Arc<Gate>) -> std::io::Result<()> {
        let fault = match &self.store {
            store if store.timeout.is_zero() => "the Redis timeout must be above zero",
            store if store.prefix.contains(['{', '}']) => {
                "the Redis prefix must have no braces, which pick a cluster slot"
            }
            _ => return Ok(()),
        };
        Err(std::io::Error::other(fault))
    }

    fn on_stop(&self, _: &Gate) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    fn on_new(&self, host: &Arc<Host>) {
        host.lock()
            .share_through(Box::new(Mailbox::new(self.clone())));
    }

    fn flush(&self, gate: &Gate) -> Flush {
        let flushes: Vec<_> = gate
            .hosts()
            .iter()
            .filter_map(|host| host.lock().flush())
            .collect();
        Box::pin(async {
            for flush in flushes {
                flush.await?;
            }
            Ok(())
        })
    }
}

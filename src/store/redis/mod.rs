//! One budget for many workers, through Redis.
//!
//! The rules run here, not in Redis: `follower` plans on a copy of the stored state, and `swap.lua` stores the
//! result unless another worker was first.

mod connection;
mod driver;
mod follower;
mod format1;
mod format2;
mod link;
mod replica;
mod roster;

use std::{fmt, sync::Arc, time::Duration};

use redis::aio::ConnectionLike;

use self::{connection::Source, link::Link, replica::Replica};
use super::sealed;
use crate::{
    ConfigError,
    gate::{Flush, Gate, Host, Keeper},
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
    source: Arc<Source>,
    prefix: String,
    timeout: Duration,
}

impl RedisStore {
    /// Connects to a server, or to the cluster that it is a node of.
    ///
    /// The URL is `redis://[user:password@]host[:port][/db]`, or `rediss://` with the feature `redis-tls`.
    ///
    /// # Errors
    ///
    /// If the URL is malformed, or the server does not accept the connection within 5 s.
    pub async fn connect(url: impl AsRef<str>) -> Result<RedisStore, ConfigError> {
        let store = RedisStore::lazy(url)?;
        store
            .source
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
        Source::from_urls(urls).map(RedisStore::new)
    }

    /// Uses your own connection. It should reconnect by itself, as `ConnectionManager` and `ClusterConnection` do.
    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
    ) -> RedisStore {
        RedisStore::new(Source::from_connection(connection))
    }

    fn new(source: Source) -> RedisStore {
        RedisStore {
            source: Arc::new(source),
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
        sealed::Keeper(Arc::new(Arc::new(Link::new(self))))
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

    fn on_new(&self, host: &Arc<Host>) {
        host.lock()
            .share_through(Box::new(Replica::new(self.clone())));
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

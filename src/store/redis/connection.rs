//! Getting a connection to a single server or a cluster.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionInfo, IntoConnectionInfo, RedisError,
    RedisFuture, RedisResult, Value, aio::ConnectionLike, cluster::ClusterClient,
};

use crate::{ConfigError, lock};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Any of the `redis` crate's connections.
pub(super) type Connection = Arc<dyn Fn(Cmd) -> RedisFuture<'static, Value> + Send + Sync>;

pub(super) struct Source {
    /// Empty for a connection that the user gave.
    nodes: Vec<ConnectionInfo>,
    current: Mutex<Option<Connection>>,
    connecting: tokio::sync::Mutex<()>,
}

fn erase(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Connection {
    Arc::new(move |command| {
        let mut connection = connection.clone();
        Box::pin(async move { command.query_async(&mut connection).await })
    })
}

pub(super) fn timed_out() -> RedisError {
    std::io::Error::from(std::io::ErrorKind::TimedOut).into()
}

impl Source {
    pub fn from_urls(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Source, ConfigError> {
        let nodes: RedisResult<Vec<_>> = urls
            .into_iter()
            .map(|url| url.as_ref().trim().into_connection_info())
            .collect();
        let advice = "write redis://[user:password@]host[:port][/db], or rediss:// with the feature redis-tls";
        match nodes {
            Ok(nodes) if !nodes.is_empty() => Ok(Source {
                nodes,
                current: Mutex::default(),
                connecting: Default::default(),
            }),
            // The parser's own message could quote the password.
            _ => Err(ConfigError::new(format!(
                "the Redis URL is not valid; {advice}"
            ))),
        }
    }

    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
    ) -> Source {
        Source {
            nodes: Vec::new(),
            current: Mutex::new(Some(erase(connection))),
            connecting: Default::default(),
        }
    }

    /// The connection in use, or else a new one.
    pub async fn connect(&self) -> RedisResult<Connection> {
        let current = || lock(&self.current).clone();
        if let Some(connection) = current() {
            return Ok(connection);
        }
        let _turn = self.connecting.lock().await;
        if let Some(connection) = current() {
            return Ok(connection);
        }
        let connection = tokio::time::timeout(CONNECT_TIMEOUT, self.open())
            .await
            .map_err(|_| timed_out())??;
        Ok(lock(&self.current).insert(connection).clone())
    }

    /// After a failover the old connection may lead to a replica, or nowhere.
    pub fn disconnect(&self) {
        if !self.nodes.is_empty() {
            *lock(&self.current) = None;
        }
    }

    async fn open(&self) -> RedisResult<Connection> {
        // rustls panics if the program has two providers and has chosen neither.
        #[cfg(feature = "redis-tls")]
        if self
            .nodes
            .iter()
            .any(|node| matches!(node.addr(), redis::ConnectionAddr::TcpTls { .. }))
        {
            #[allow(
                deprecated,
                reason = "the other provider is slow to build; a program can install it first"
            )]
            let _already_chosen = rustls::crypto::ring::default_provider().install_default();
        }
        if let [node] = &self.nodes[..] {
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            let mut single = Client::open(node.clone())?
                .get_multiplexed_async_connection_with_config(&config)
                .await?;
            redis::cmd("PING").exec_async(&mut single).await?;
            // A user may not be allowed `INFO`; `lazy_cluster` then says what it would have.
            let info = redis::cmd("INFO")
                .arg("cluster")
                .query_async::<String>(&mut single)
                .await;
            if !info.is_ok_and(|info| info.contains("cluster_enabled:1")) {
                return Ok(erase(single));
            }
        }
        Ok(erase(
            ClusterClient::new(self.nodes.clone())?
                .get_async_connection()
                .await?,
        ))
    }
}

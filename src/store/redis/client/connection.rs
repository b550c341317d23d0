//! The connections in use, which are made when they are first needed and again after a fault.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use redis::{Cmd, ConnectionInfo, RedisFuture, Value, aio::ConnectionLike};
use tokio::time::timeout;

use super::{Topology, pushes::Subscriber};
use crate::{lock, store::redis::transport::Fault};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Any of the `redis` crate's connections.
#[derive(Clone)]
pub(super) struct Connection {
    send: Arc<dyn Fn(Cmd) -> RedisFuture<'static, Value> + Send + Sync>,
    /// Where pushes can be had, in the order in which to try.
    pub nodes: Arc<[ConnectionInfo]>,
    /// How many connections were made before it.
    pub number: u64,
}

impl Connection {
    pub fn new(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
        nodes: &[ConnectionInfo],
    ) -> Connection {
        let send = move |command: Cmd| -> RedisFuture<'static, Value> {
            let mut connection = connection.clone();
            Box::pin(async move { command.query_async(&mut connection).await })
        };
        Connection {
            send: Arc::new(send),
            nodes: nodes.into(),
            number: 0,
        }
    }

    pub fn send(&self, command: Cmd) -> RedisFuture<'static, Value> {
        (self.send)(command)
    }
}

pub(in crate::store::redis) struct Client {
    /// `None` for a connection that the user gave.
    topology: Option<Topology>,
    current: Mutex<Option<Connection>>,
    /// Held while connecting. It counts the connections made.
    connecting: tokio::sync::Mutex<u64>,
    subscriber: Mutex<Option<Arc<Subscriber>>>,
    subscribing: tokio::sync::Mutex<()>,
}

impl Client {
    pub fn new(topology: Topology) -> Client {
        Client::with(Some(topology), None)
    }

    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
    ) -> Client {
        Client::with(None, Some(Connection::new(connection, &[])))
    }

    fn with(topology: Option<Topology>, connection: Option<Connection>) -> Client {
        Client {
            topology,
            current: Mutex::new(connection),
            connecting: Default::default(),
            subscriber: Mutex::default(),
            subscribing: Default::default(),
        }
    }

    pub(super) fn database(&self) -> i64 {
        self.topology.as_ref().map_or(0, Topology::database)
    }

    /// The connection in use, or else a new one.
    pub(super) async fn connection(&self) -> Result<Connection, Fault> {
        let current = || lock(&self.current).clone();
        if let Some(connection) = current() {
            return Ok(connection);
        }
        let mut made = self.connecting.lock().await;
        let topology = match (current(), &self.topology) {
            (None, Some(topology)) => topology,
            (current, _) => return current.ok_or(Fault::TimedOut),
        };
        let opened = timeout(CONNECT_TIMEOUT, topology.open()).await;
        let mut connection = opened.unwrap_or(Err(Fault::TimedOut))?;
        connection.number = *made;
        *made += 1;
        Ok(lock(&self.current).insert(connection).clone())
    }

    /// The connection for pushes, or else a new one. `None` if none can be made.
    pub(super) async fn subscriber(&self) -> Option<Arc<Subscriber>> {
        let _turn = self.subscribing.lock().await;
        if let Some(subscriber) = lock(&self.subscriber)
            .as_ref()
            .filter(|subscriber| subscriber.is_open())
        {
            return Some(subscriber.clone());
        }
        let subscriber = Subscriber::connect(&self.connection().await.ok()?.nodes).await?;
        Some(lock(&self.subscriber).insert(Arc::new(subscriber)).clone())
    }

    /// Drops a connection that has failed, unless it has been replaced already.
    pub(super) fn forget_connection(&self, failed: &Connection) {
        if self.topology.is_some() {
            lock(&self.current).take_if(|current| current.number == failed.number);
        }
    }

    pub(super) fn forget_connections(&self) {
        if self.topology.is_some() {
            *lock(&self.current) = None;
        }
        lock(&self.subscriber)
            .take()
            .inspect(|subscriber| subscriber.close());
    }
}

//! The connections in use, which are made when they are first needed and again after a fault.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use redis::{Cmd, ConnectionInfo, RedisFuture, Value, aio::ConnectionLike};
use tokio::time::{Instant, timeout};

use super::{Topology, pushes::Subscriber, sentinel::Sentinel};
use crate::{
    lock,
    store::redis::transport::{Extent, Fault},
};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// While a node of a cluster fails, the connection to the cluster is made anew this often.
const CLUSTER_RENEWAL: Duration = Duration::from_secs(2);

/// Any of the `redis` crate's connections.
#[derive(Clone)]
pub(super) struct Connection {
    send: Arc<dyn Fn(Cmd) -> RedisFuture<'static, Value> + Send + Sync>,
    /// Where pushes can be had, in the order in which to try.
    pub nodes: Arc<[ConnectionInfo]>,
    pub is_cluster: bool,
    /// The Sentinel that named its server, if one did.
    pub sentinel: Option<Arc<Sentinel>>,
    /// The server's `run_id`, which changes with a restart or a failover. It is empty if the user may not ask.
    pub server: Arc<str>,
    /// When it was made, if it leads to another server than the one before.
    pub reconnected: Option<Instant>,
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
            is_cluster: false,
            server: "".into(),
            sentinel: None,
            reconnected: None,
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
    database: i64,
    /// Held while connecting. It has when the last connection was made, and to which server.
    connecting: tokio::sync::Mutex<Option<(Instant, Arc<str>)>>,
    subscriber: Mutex<Option<Arc<Subscriber>>>,
    subscribing: tokio::sync::Mutex<()>,
}

impl Client {
    pub fn new(topology: Topology) -> Client {
        Client::with(topology.database(), Some(topology), None)
    }

    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
    ) -> Client {
        Client::with(
            connection.get_db(),
            None,
            Some(Connection::new(connection, &[])),
        )
    }

    fn with(database: i64, topology: Option<Topology>, connection: Option<Connection>) -> Client {
        Client {
            topology,
            database,
            current: Mutex::new(connection),
            connecting: Default::default(),
            subscriber: Mutex::default(),
            subscribing: Default::default(),
        }
    }

    pub(super) fn database(&self) -> i64 {
        self.database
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
        let last = made.replace((Instant::now(), connection.server.clone()));
        let has_moved = last.is_some_and(|(_, server)| server != connection.server);
        connection.reconnected = has_moved.then(Instant::now);
        if has_moved {
            self.close_subscriber();
        }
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

    /// Drops a connection that was closed, unless it has been replaced already. That to a cluster reconnects by itself.
    pub(super) fn forget_connection(&self, closed: &Connection) {
        if self.topology.is_some() && !closed.is_cluster {
            lock(&self.current).take_if(|current| Arc::ptr_eq(&current.send, &closed.send));
        }
    }

    fn close_subscriber(&self) {
        if let Some(subscriber) = lock(&self.subscriber).take() {
            subscriber.close();
        }
    }

    pub(super) fn replace_connections(self: Arc<Self>) -> Extent {
        let mut current = lock(&self.current);
        if current.as_ref().is_some_and(|current| current.is_cluster) {
            tokio::spawn(self.clone().renew_cluster());
            return Extent::Some;
        }
        if self.topology.is_some() {
            *current = None;
        }
        self.close_subscriber();
        Extent::All
    }

    /// The `redis` crate waits for ever on a node that has fallen silent, and only a new connection finds its successor. The
    /// old one serves the other nodes meanwhile.
    async fn renew_cluster(self: Arc<Self>) {
        let (Ok(mut made), Some(topology)) = (self.connecting.try_lock(), &self.topology) else {
            return;
        };
        if made
            .as_ref()
            .is_none_or(|(made, _)| made.elapsed() >= CLUSTER_RENEWAL)
        {
            if let Ok(Ok(connection)) = timeout(CONNECT_TIMEOUT, topology.open()).await {
                *lock(&self.current) = Some(connection);
            }
            *made = Some((Instant::now(), "".into()));
        }
    }
}

//! The connection in use, which is made when it is first needed and again after a fault.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use redis::{Cmd, Value, aio::ConnectionLike};
use tokio::time::{Instant, timeout};

use super::{
    connection::Connection,
    fault::{Extent, Fault},
    topology::Topology,
};
use crate::lock;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// While a node of a cluster fails, the connection to the cluster is made anew this often.
const CLUSTER_RENEWAL: Duration = Duration::from_secs(2);

pub(in crate::store::redis) struct Client {
    /// `None` for a connection that the user gave.
    topology: Option<Topology>,
    current: Mutex<Option<Connection>>,
    /// Held while connecting. It has when that was last done.
    connecting: tokio::sync::Mutex<Option<Instant>>,
    breaks: AtomicU32,
}

impl Client {
    pub fn new(topology: Topology) -> Client {
        Client::with(Some(topology), None)
    }

    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
    ) -> Client {
        Client::with(None, Some(Connection::new(connection)))
    }

    fn with(topology: Option<Topology>, connection: Option<Connection>) -> Client {
        Client {
            topology,
            current: Mutex::new(connection),
            connecting: Default::default(),
            breaks: AtomicU32::new(0),
        }
    }

    /// How often the connection has broken. It may lead to another server after each break. The count wraps.
    pub fn breaks(&self) -> u32 {
        self.breaks.load(Ordering::Relaxed)
    }

    pub async fn connect(&self) -> Result<(), Fault> {
        self.connection().await.map(drop)
    }

    /// The connection in use, or else a new one.
    async fn connection(&self) -> Result<Connection, Fault> {
        let current = || lock(&self.current).clone();
        if let Some(connection) = current() {
            return Ok(connection);
        }
        let mut made = self.connecting.lock().await;
        let topology = match (current(), &self.topology) {
            (None, Some(topology)) => topology,
            (current, _) => return current.ok_or(Fault::TimedOut),
        };
        let connection = timeout(CONNECT_TIMEOUT, topology.open())
            .await
            .unwrap_or(Err(Fault::TimedOut))?;
        *made = Some(Instant::now());
        Ok(lock(&self.current).insert(connection).clone())
    }

    /// Redis may have closed the connection as idle, so a command that finds it closed goes once more on a new one.
    pub async fn send(&self, command: impl Fn() -> Cmd) -> Result<Value, Fault> {
        let connection = self.connection().await?;
        match connection.send(command()).await {
            Err(Fault::Dropped(_)) => _ = self.breaks.fetch_add(1, Ordering::Relaxed),
            result => return result,
        }
        // The user's connection and that to a cluster reconnect by themselves.
        if self.topology.is_some() && !connection.is_cluster {
            lock(&self.current).take_if(|current| current.is_same_as(&connection));
        }
        self.connection().await?.send(command()).await
    }

    /// Has the next command find the primary anew.
    pub fn on_fault(self: Arc<Self>) -> Extent {
        self.breaks.fetch_add(1, Ordering::Relaxed);
        let mut current = lock(&self.current);
        if current.as_ref().is_some_and(|current| current.is_cluster) {
            tokio::spawn(self.clone().renew_cluster());
            return Extent::Some;
        }
        if self.topology.is_some() {
            *current = None;
            // Connecting may take longer than an exchange is given.
            let client = self.clone();
            if self.connecting.try_lock().is_ok() {
                tokio::spawn(async move { client.connect().await });
            }
        }
        Extent::All
    }

    /// The `redis` crate waits for ever on a node that has fallen silent, and only a new connection finds its successor. The
    /// old one serves the other nodes meanwhile.
    async fn renew_cluster(self: Arc<Self>) {
        let (Ok(mut made), Some(topology)) = (self.connecting.try_lock(), &self.topology) else {
            return;
        };
        if made.is_none_or(|made| made.elapsed() >= CLUSTER_RENEWAL) {
            if let Ok(Ok(connection)) = timeout(CONNECT_TIMEOUT, topology.open()).await {
                *lock(&self.current) = Some(connection);
            }
            *made = Some(Instant::now());
        }
    }
}

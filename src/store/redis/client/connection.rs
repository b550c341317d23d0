//! One open connection, of whichever kind.

use std::sync::Arc;

use futures_util::future::join;
use redis::{Cmd, RedisFuture, Value, aio::ConnectionLike};

use super::{fault::Fault, sentinel::Sentinel};

#[derive(Clone)]
pub(super) struct Connection {
    send: Arc<dyn Fn(Cmd) -> RedisFuture<'static, Value> + Send + Sync>,
    pub is_cluster: bool,
    /// The Sentinel that named its server, if one did.
    pub sentinel: Option<Arc<Sentinel>>,
}

impl Connection {
    pub fn new(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Connection {
        let send = move |command: Cmd| -> RedisFuture<'static, Value> {
            let mut connection = connection.clone();
            Box::pin(async move { command.query_async(&mut connection).await })
        };
        Connection {
            send: Arc::new(send),
            is_cluster: false,
            sentinel: None,
        }
    }

    pub fn is_same_as(&self, other: &Connection) -> bool {
        Arc::ptr_eq(&self.send, &other.send)
    }

    pub async fn send(&self, command: Cmd) -> Result<Value, Fault> {
        let has_moved = async {
            match &self.sentinel {
                Some(sentinel) => sentinel.has_primary_moved().await,
                None => false,
            }
        };
        match join((self.send)(command), has_moved).await {
            (_, true) => Err(Fault::Dropped("Sentinel has named a new primary".into())),
            (result, false) => Ok(result?),
        }
    }
}

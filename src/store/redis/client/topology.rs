//! Finds the Redis to write to: one server, a cluster, or the primary that Sentinel names.

use std::{collections::HashMap, time::Duration};

use futures_util::future::join_all;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisResult, Value,
    aio::MultiplexedConnection,
    cluster::{ClusterClient, NodeAddress},
    from_redis_value_ref,
};
use tokio::{net::lookup_host, time::timeout};

use super::{connection::Connection, fault::Fault, sentinel::Sentinel};
use crate::ConfigError;

/// A Sentinel or node that takes longer is passed over, so that several fit in the time for connecting.
const NODE_TIMEOUT: Duration = Duration::from_secs(1);

pub(in crate::store::redis) enum Topology {
    /// A server, a Sentinel or a node of a cluster, as it turns out.
    One(ConnectionInfo),
    Cluster(Vec<ConnectionInfo>),
    /// The host of `primary` is the name under which the Sentinels know it.
    Sentinels {
        sentinels: Vec<ConnectionInfo>,
        primary: ConnectionInfo,
    },
}

fn parse(
    urls: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<ConnectionInfo>, ConfigError> {
    let nodes: RedisResult<Vec<_>> = urls
        .into_iter()
        .map(|url| url.as_ref().trim().into_connection_info())
        .collect();
    // The parser's own message could quote the password.
    nodes.ok().filter(|nodes| !nodes.is_empty()).ok_or_else(|| {
        ConfigError::new(
            "the Redis URL is not valid; write redis://[user:password@]host[:port][/db], or rediss:// with the feature \
             redis-tls",
        )
    })
}

fn host_of(node: &ConnectionInfo) -> Option<&str> {
    match node.addr() {
        ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => Some(host),
        _ => None,
    }
}

/// `node` with its credentials, database and TLS, at another address.
fn moved(node: &ConnectionInfo, new_host: String, new_port: u16) -> ConnectionInfo {
    let mut address = node.addr().clone();
    match &mut address {
        ConnectionAddr::TcpTls { host, port, .. } => {
            *host = new_host;
            *port = new_port;
        }
        address => *address = ConnectionAddr::Tcp(new_host, new_port),
    }
    node.clone().set_addr(address)
}

/// rustls panics if the program has two providers and has chosen neither.
#[cfg_attr(not(feature = "redis-tls"), allow(unused_variables))]
fn prepare_tls(node: &ConnectionInfo) {
    #[cfg(feature = "redis-tls")]
    if matches!(node.addr(), ConnectionAddr::TcpTls { .. }) {
        #[allow(
            deprecated,
            reason = "the other provider is slow to build; a program can install it first"
        )]
        let _already_chosen = rustls::crypto::ring::default_provider().install_default();
    }
}

async fn open(node: &ConnectionInfo) -> RedisResult<MultiplexedConnection> {
    prepare_tls(node);
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(None);
    let mut connection = redis::Client::open(node.clone())?
        .get_multiplexed_async_connection_with_config(&config)
        .await?;
    redis::cmd("PING").exec_async(&mut connection).await?;
    Ok(connection)
}

/// What a node says of itself. It is empty if the user may not ask, and the node is then taken for a primary.
async fn info(connection: &mut MultiplexedConnection) -> String {
    let info = redis::cmd("INFO").query_async(connection).await;
    info.unwrap_or_default()
}

fn as_primary(connection: MultiplexedConnection, info: &str) -> Result<Connection, Fault> {
    if info.contains("role:slave") {
        let advice = "give the address of its primary or of a Sentinel";
        return Err(Fault::Denied(format!(
            "the server is a replica, which cannot be written; {advice}"
        )));
    }
    Ok(Connection::new(connection))
}

/// Some clusters, such as Azure's, announce IP addresses while their certificates have only the host's name. So a node at an
/// address of the host in the URL is reached by that name.
async fn names_of_nodes(node: &ConnectionInfo) -> Option<HashMap<NodeAddress, NodeAddress>> {
    let ConnectionAddr::TcpTls { host, port, .. } = node.addr() else {
        return None;
    };
    let addresses = Vec::from_iter(
        lookup_host((&**host, *port))
            .await
            .ok()?
            .map(|address| address.ip().to_string()),
    );
    let mut connection = open(node).await.ok()?;
    let slots: Vec<Vec<Value>> = redis::cmd("CLUSTER")
        .arg("SLOTS")
        .query_async(&mut connection)
        .await
        .ok()?;
    let named = slots.iter().flatten().filter_map(|announced| {
        let [address, port, ..] = announced.as_sequence()? else {
            return None;
        };
        let (address, port): (String, u16) = from_redis_value_ref(address)
            .ok()
            .zip(from_redis_value_ref(port).ok())?;
        (addresses.contains(&address)).then(|| {
            (
                NodeAddress::new(address, port),
                NodeAddress::new(host, port),
            )
        })
    });
    Some(named.collect())
}

async fn open_cluster(nodes: &[ConnectionInfo]) -> Result<Connection, Fault> {
    nodes.iter().for_each(prepare_tls);
    let names = join_all(
        nodes
            .iter()
            .map(|node| timeout(NODE_TIMEOUT, names_of_nodes(node))),
    )
    .await;
    let cluster = ClusterClient::builder(nodes.to_vec())
        .node_address_map(names.into_iter().flatten().flatten().flatten().collect())
        .build()?
        .get_async_connection()
        .await?;
    let mut connection = Connection::new(cluster);
    connection.is_cluster = true;
    Ok(connection)
}

/// Asks a Sentinel for the primary with this name, or else for its only one, and connects to that as `login`.
async fn follow(
    sentinel: MultiplexedConnection,
    name: Option<&str>,
    login: &ConnectionInfo,
) -> Result<Connection, Fault> {
    let sentinel = Sentinel::ask(sentinel, name).await?;
    let (host, port) = sentinel.primary();
    let node = moved(login, host, port);
    let mut connection = open(&node).await?;
    let info = info(&mut connection).await;
    let mut connection = as_primary(connection, &info)?;
    connection.sentinel = Some(sentinel.into());
    Ok(connection)
}

impl Topology {
    pub fn from_urls(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Topology, ConfigError> {
        let one = <[ConnectionInfo; 1]>::try_from(parse(urls)?);
        Ok(one.map_or_else(Topology::Cluster, |[node]| Topology::One(node)))
    }

    pub fn from_sentinels(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
        primary: &str,
    ) -> Result<Topology, ConfigError> {
        let primary = match primary.contains("://") {
            true => primary.to_owned(),
            false if primary.trim().is_empty() => {
                return Err(ConfigError::new("the name of Sentinel's primary is empty"));
            }
            false => format!("redis://{}", primary.trim()),
        };
        Ok(Topology::Sentinels {
            sentinels: parse(urls)?,
            primary: parse([primary])?.remove(0),
        })
    }

    pub(super) async fn open(&self) -> Result<Connection, Fault> {
        match self {
            Topology::One(node) => {
                let mut connection = open(node).await?;
                match info(&mut connection).await {
                    info if info.contains("cluster_enabled:1") => {
                        open_cluster(std::slice::from_ref(node)).await
                    }
                    info if info.contains("sentinel_masters:") => {
                        follow(connection, None, node).await
                    }
                    info => as_primary(connection, &info),
                }
            }
            Topology::Cluster(nodes) => open_cluster(nodes).await,
            Topology::Sentinels { sentinels, primary } => {
                let mut result = Err(Fault::TimedOut);
                for sentinel in sentinels {
                    let ask =
                        async { follow(open(sentinel).await?, host_of(primary), primary).await };
                    result = timeout(NODE_TIMEOUT, ask)
                        .await
                        .unwrap_or(Err(Fault::TimedOut));
                    if result.is_ok() {
                        break;
                    }
                }
                result
            }
        }
    }
}

//! Asks a Sentinel where the primary is, and whether it has moved.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use redis::{RedisResult, aio::MultiplexedConnection};
use tokio::time::{Instant, timeout};

use super::fault::Fault;
use crate::lock;

/// After a planned failover the old primary takes writes for about ten seconds more, while workers that start then use the
/// new one. So a worker with requests to send asks this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A Sentinel that does not answer within the first of these is left alone for the second.
const CHECK_TIMEOUT: Duration = Duration::from_millis(100);
const CHECK_RETRY: Duration = Duration::from_secs(5);

type Address = (String, u16);

pub(super) struct Sentinel {
    connection: MultiplexedConnection,
    name: String,
    primary: Address,
    next_check: Mutex<Instant>,
}

/// During a failover only this command has the new address.
async fn address(mut connection: MultiplexedConnection, name: &str) -> RedisResult<Address> {
    let mut command = redis::cmd("SENTINEL");
    command.arg(("GET-MASTER-ADDR-BY-NAME", name));
    command.query_async(&mut connection).await
}

impl Sentinel {
    /// Finds the primary with this name, or else the only one.
    pub async fn ask(
        mut connection: MultiplexedConnection,
        name: Option<&str>,
    ) -> Result<Sentinel, Fault> {
        let mut command = redis::cmd("SENTINEL");
        let primaries: Vec<HashMap<String, String>> =
            command.arg("MASTERS").query_async(&mut connection).await?;
        let names: Vec<_> = primaries
            .iter()
            .filter_map(|primary| primary.get("name"))
            .collect();
        let found = match (name, &names[..]) {
            (Some(name), _) => names.iter().find(|known| **known == name),
            (None, [only]) => Some(only),
            (None, _) => None,
        };
        let Some(name) = found else {
            let advice = "name one of them in `RedisStore::lazy_sentinel`";
            return Err(Fault::Denied(format!(
                "Sentinel watches the primaries {names:?}; {advice}"
            )));
        };
        Ok(Sentinel {
            primary: address(connection.clone(), name).await?,
            connection,
            name: name.to_string(),
            next_check: Mutex::new(Instant::now() + CHECK_INTERVAL),
        })
    }

    pub fn primary(&self) -> Address {
        self.primary.clone()
    }

    /// It asks only if a check is due.
    pub async fn has_primary_moved(&self) -> bool {
        let now = Instant::now();
        {
            let mut next_check = lock(&self.next_check);
            if now < *next_check {
                return false;
            }
            *next_check = now + CHECK_INTERVAL;
        }
        let answer = timeout(CHECK_TIMEOUT, address(self.connection.clone(), &self.name)).await;
        let Ok(Ok(primary)) = answer else {
            *lock(&self.next_check) = now + CHECK_RETRY;
            return false;
        };
        primary != self.primary
    }
}

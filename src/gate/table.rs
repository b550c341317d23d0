//! The hosts that the layer knows, and which of them it forgets.

use std::sync::{Arc, PoisonError, RwLock};

use foldhash::HashMap;

use super::Host;
use crate::{error::Failure, lock, pace::Time, policy::Scope};

const SHARDS: usize = 16;
/// The most hosts that can be busy, held or out of credit at once.
const MAX_HOSTS: usize = 1 << 22;

#[derive(Debug)]
pub(super) struct Table {
    shards: [RwLock<Shard>; SHARDS],
    /// How many idle hosts a shard keeps.
    max_idle: usize,
}

#[derive(Debug, Default)]
struct Shard {
    hosts: HashMap<Arc<str>, Arc<Host>>,
    scopes: HashMap<(Arc<str>, Scope), Arc<Host>>,
    /// The size at which idle hosts are next looked for.
    sweep_at: usize,
    /// A full shard is swept once a second at most.
    full_until: Time,
}

impl Shard {
    fn len(&self) -> usize {
        self.hosts.len() + self.scopes.len()
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Host>> {
        self.hosts.values().chain(self.scopes.values())
    }

    /// Forgets the idle hosts that were used longest ago, leaving `keep` of them.
    fn sweep(&mut self, keep: usize, now: Time, forget: &dyn Fn(&Arc<Host>)) {
        let mut idle: Vec<_> = self
            .all()
            .filter_map(|host| Some((idle_since(host, now)?, Arc::clone(host))))
            .collect();
        let excess = idle.len().saturating_sub(keep);
        if excess < idle.len() {
            idle.select_nth_unstable_by_key(excess, |(since, _)| *since);
        }
        for (_, host) in &idle[..excess] {
            forget(host);
            match host.scope {
                Some(scope) => self.scopes.remove(&(host.name.clone(), scope)),
                None => self.hosts.remove(&host.name),
            };
        }
    }
}

/// `None` if a call has the host, or forgetting it would lose a hold or a spent budget.
fn idle_since(host: &Arc<Host>, now: Time) -> Option<Time> {
    if Arc::strong_count(host) > 1 {
        return None;
    }
    let inner = lock(&host.inner);
    let now = now.shifted(inner.skew);
    (inner.state.matters_until(&host.policy.rules, now) <= now).then_some(inner.last_used)
}

impl Table {
    pub fn new(max_idle: usize) -> Table {
        Table {
            shards: Default::default(),
            max_idle: max_idle.div_ceil(SHARDS),
        }
    }

    fn shard(&self, name: &str) -> &RwLock<Shard> {
        &self.shards[name.bytes().map(usize::from).sum::<usize>() % SHARDS]
    }

    pub fn get(&self, name: &str) -> Option<Arc<Host>> {
        self.shard(name)
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .hosts
            .get(name)
            .cloned()
    }

    pub fn get_scoped(&self, name: &Arc<str>, scope: Scope) -> Option<Arc<Host>> {
        let shard = self
            .shard(name)
            .read()
            .unwrap_or_else(PoisonError::into_inner);
        shard.scopes.get(&(name.clone(), scope)).cloned()
    }

    /// Returns the host that is in the table afterwards, which another thread may have put there first.
    pub fn insert(
        &self,
        host: Arc<Host>,
        forget: &dyn Fn(&Arc<Host>),
    ) -> Result<Arc<Host>, Failure> {
        let mut shard = self
            .shard(&host.name)
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let now = host.clock.now();
        if shard.len() >= shard.sweep_at.max(self.max_idle) && now >= shard.full_until {
            shard.sweep(self.max_idle / 2, now, forget);
            // Sweeps grow further apart as busy hosts pile up, so each insertion pays a bounded share.
            shard.sweep_at = (shard.len() + shard.len() / 2).min(MAX_HOSTS / SHARDS);
            if shard.len() >= MAX_HOSTS / SHARDS {
                shard.full_until = now + std::time::Duration::from_secs(1);
            }
        }
        if shard.len() >= MAX_HOSTS / SHARDS {
            return Err(Failure::TableFull { limit: MAX_HOSTS });
        }
        Ok(Arc::clone(match host.scope {
            Some(scope) => shard
                .scopes
                .entry((host.name.clone(), scope))
                .or_insert(host),
            None => shard.hosts.entry(host.name.clone()).or_insert(host),
        }))
    }

    /// A host and its scopes, the host first.
    pub fn family(&self, name: &str) -> Vec<Arc<Host>> {
        let shard = self
            .shard(name)
            .read()
            .unwrap_or_else(PoisonError::into_inner);
        let scopes = shard.scopes.values().filter(|host| *host.name == *name);
        shard
            .hosts
            .get(name)
            .into_iter()
            .chain(scopes)
            .cloned()
            .collect()
    }

    pub fn all(&self) -> Vec<Arc<Host>> {
        let shards = self
            .shards
            .iter()
            .map(|shard| shard.read().unwrap_or_else(PoisonError::into_inner));
        shards
            .flat_map(|shard| shard.all().cloned().collect::<Vec<_>>())
            .collect()
    }
}

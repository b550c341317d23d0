//! The hosts that the layer knows, and which of them it forgets.

use std::{
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
    time::Duration,
};

use foldhash::HashMap;

use super::{common::Common, host::Host};
use crate::{base::Time, lock, model::Failure};

const SHARDS: usize = 16;
/// The most hosts that can be busy, held or out of credit at once.
const MAX_HOSTS: usize = 1 << 22;

#[derive(Debug)]
pub(super) struct Table {
    shards: [RwLock<Shard>; SHARDS],
    common: Arc<Common>,
}

#[derive(Debug, Default)]
struct Shard {
    hosts: HashMap<Arc<str>, Arc<Host>>,
    /// The size at which idle hosts are next looked for.
    sweep_at: usize,
    /// A full shard is swept once a second at most.
    full_until: Time,
}

impl Shard {
    /// Forgets the idle hosts that were used longest ago, leaving `keep` of them.
    fn sweep(&mut self, keep: usize, now: Time) {
        let idle = self
            .hosts
            .values()
            .filter_map(|host| Some((idle_since(host, now)?, Arc::clone(host))));
        let mut idle = Vec::from_iter(idle);
        let excess = idle.len().saturating_sub(keep);
        if excess < idle.len() {
            idle.select_nth_unstable_by_key(excess, |(since, _)| *since);
        }
        for (_, host) in &idle[..excess] {
            if host.store.is_some() {
                host.lock().save();
            }
            self.hosts.remove(&host.name);
        }
        // Sweeps grow further apart as busy hosts pile up, so each insertion pays a bounded share.
        self.sweep_at = (self.hosts.len() * 3 / 2).min(MAX_HOSTS / SHARDS);
        self.hosts.shrink_to(self.hosts.len() * 2);
    }
}

fn read(shard: &RwLock<Shard>) -> RwLockReadGuard<'_, Shard> {
    shard.read().unwrap_or_else(PoisonError::into_inner)
}

fn write(shard: &RwLock<Shard>) -> RwLockWriteGuard<'_, Shard> {
    shard.write().unwrap_or_else(PoisonError::into_inner)
}

/// `None` if a call has the host, or forgetting it would lose a hold or a spent budget.
fn idle_since(host: &Arc<Host>, now: Time) -> Option<Time> {
    if Arc::strong_count(host) > 1 {
        return None;
    }
    let inner = lock(&host.inner);
    (inner.pacer.matters_until(now) <= now).then_some(inner.last_used)
}

impl Table {
    pub fn new(common: Arc<Common>) -> Table {
        Table {
            shards: Default::default(),
            common,
        }
    }

    /// How many idle hosts a shard keeps.
    fn max_idle(&self) -> usize {
        self.common.max_idle.div_ceil(SHARDS)
    }

    fn shard(&self, name: &str) -> &RwLock<Shard> {
        &self.shards[usize::from(name.bytes().fold(0, u8::wrapping_add)) % SHARDS]
    }

    pub fn get(&self, name: &str) -> Option<Arc<Host>> {
        read(self.shard(name)).hosts.get(name).cloned()
    }

    /// Returns the host that is in the table afterwards, which another thread may have put there first.
    pub fn insert(&self, host: Arc<Host>) -> Result<Arc<Host>, Failure> {
        let (mut shard, now) = (write(self.shard(&host.name)), self.common.clock.now());
        if shard.hosts.len() >= shard.sweep_at.max(self.max_idle()) && now >= shard.full_until {
            shard.sweep(self.max_idle() / 2, now);
            if shard.hosts.len() >= MAX_HOSTS / SHARDS {
                shard.full_until = now + Duration::from_secs(1);
            }
        }
        if shard.hosts.len() >= MAX_HOSTS / SHARDS {
            return Err(Failure::TableFull { limit: MAX_HOSTS });
        }
        if shard.hosts.len() > self.max_idle() {
            self.common.shrink_later(now);
        }
        Ok(shard.hosts.entry(host.name.clone()).or_insert(host).clone())
    }

    #[inline]
    pub fn shrink_if_due(&self) {
        if self.common.take_due_shrink() {
            self.shrink();
        }
    }

    fn shrink(&self) {
        let now = self.common.clock.now();
        for mut shard in self
            .shards
            .iter()
            .map(write)
            .filter(|shard| shard.hosts.len() > self.max_idle())
        {
            shard.sweep(self.max_idle() / 2, now);
            if shard.hosts.len() > self.max_idle() {
                self.common.shrink_later(now);
            }
        }
        if self.common.has_too_many_scopes() {
            self.all()
                .iter()
                .for_each(|host| host.lock().forget_idle_scopes(None));
        }
    }

    pub fn all(&self) -> Vec<Arc<Host>> {
        let shards = self.shards.iter().map(read);
        shards
            .flat_map(|shard| Vec::from_iter(shard.hosts.values().cloned()))
            .collect()
    }
}

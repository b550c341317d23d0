//! The hosts that the layer knows, and which of them it forgets.

use std::{
    sync::{
        Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

use foldhash::HashMap;

use super::{Clock, Host};
use crate::{base::Time, error::Failure, lock, policy::Scope};

const SHARDS: usize = 16;
/// The most hosts and scopes that can be busy, held or out of credit at once.
const MAX_HOSTS: usize = 1 << 22;
/// While the table has more entries than it keeps of idle ones, it is looked over this often. That gives memory back
/// after a burst, when no new host comes to start a sweep.
const SHRINK_INTERVAL: Duration = Duration::from_secs(60);

/// Tells a store of a host that is about to leave the table.
type Forget<'a> = &'a dyn Fn(&Arc<Host>);

#[derive(Debug)]
pub(super) struct Table {
    shards: [RwLock<Shard>; SHARDS],
    /// How many idle hosts a shard keeps.
    max_idle: usize,
    /// When to look the table over, in microseconds. It is `i64::MAX` while no shard is over `max_idle`.
    next_shrink: AtomicI64,
}

#[derive(Debug, Default)]
struct Shard {
    hosts: HashMap<Arc<str>, Arc<Host>>,
    scopes: HashMap<Arc<str>, HashMap<Scope, Arc<Host>>>,
    len: usize,
    /// The size at which idle hosts are next looked for.
    sweep_at: usize,
    /// A full shard is swept once a second at most.
    full_until: Time,
}

impl Shard {
    fn all(&self) -> impl Iterator<Item = &Arc<Host>> {
        self.hosts
            .values()
            .chain(self.scopes.values().flat_map(HashMap::values))
    }

    fn remove(&mut self, host: &Host) {
        match host.scope.zip(self.scopes.get_mut(&host.name)) {
            Some((scope, scopes)) => scopes.remove(&scope),
            None => self.hosts.remove(&host.name),
        };
        self.len -= 1;
        if let Some(parent) = host.parent.as_ref().filter(|_| !host.is_common()) {
            let totals = lock(&host.inner).totals;
            lock(&parent.inner).totals.absorb(totals);
        }
    }

    /// Forgets the idle hosts that were used longest ago, leaving `keep` of them.
    fn sweep(&mut self, keep: usize, now: Time, forget: Forget<'_>) {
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
            self.remove(host);
        }
        // Sweeps grow further apart as busy hosts pile up, so each insertion pays a bounded share.
        self.sweep_at = (self.len + self.len / 2).min(MAX_HOSTS / SHARDS);
        self.hosts.shrink_to(self.hosts.len() * 2);
        self.scopes.retain(|_, scopes| {
            scopes.shrink_to(scopes.len() * 2);
            !scopes.is_empty()
        });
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
    (inner.state.matters_until(&inner.policy.rules, now) <= now).then_some(inner.last_used)
}

impl Table {
    pub fn new(max_idle: usize) -> Table {
        Table {
            shards: Default::default(),
            max_idle: max_idle.div_ceil(SHARDS),
            next_shrink: AtomicI64::new(i64::MAX),
        }
    }

    /// The scopes of one host are spread over the shards, as hosts are.
    fn shard(&self, name: &str, scope: Option<Scope>) -> &RwLock<Shard> {
        let of_scope = scope.map_or(0, |scope| usize::from(scope.0 as u8));
        &self.shards[name
            .bytes()
            .map(usize::from)
            .fold(of_scope, usize::wrapping_add)
            % SHARDS]
    }

    pub fn get(&self, name: &str, scope: Option<Scope>) -> Option<Arc<Host>> {
        let shard = read(self.shard(name, scope));
        match scope {
            Some(scope) => shard.scopes.get(name)?.get(&scope).cloned(),
            None => shard.hosts.get(name).cloned(),
        }
    }

    /// Returns the host that is in the table afterwards, which another thread may have put there first.
    pub fn insert(&self, host: Arc<Host>, forget: Forget<'_>) -> Result<Arc<Host>, Failure> {
        let (mut shard, now) = (write(self.shard(&host.name, host.scope)), host.clock.now());
        if shard.len >= shard.sweep_at.max(self.max_idle) && now >= shard.full_until {
            shard.sweep(self.max_idle / 2, now, forget);
            if shard.len >= MAX_HOSTS / SHARDS {
                shard.full_until = now + Duration::from_secs(1);
            }
        }
        if shard.len >= MAX_HOSTS / SHARDS {
            return Err(Failure::TableFull { limit: MAX_HOSTS });
        }
        self.note_size(&shard, now);
        let entered = Arc::clone(match host.scope {
            Some(scope) => shard
                .scopes
                .entry(host.name.clone())
                .or_default()
                .entry(scope)
                .or_insert(host.clone()),
            None => shard.hosts.entry(host.name.clone()).or_insert(host.clone()),
        });
        shard.len += usize::from(Arc::ptr_eq(&entered, &host));
        Ok(entered)
    }

    fn note_size(&self, shard: &Shard, now: Time) {
        if shard.len > self.max_idle {
            self.next_shrink
                .fetch_min((now + SHRINK_INTERVAL).as_micros(), Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn shrink_if_due(&self, clock: Clock, forget: Forget<'_>) {
        let due = self.next_shrink.load(Ordering::Relaxed);
        if due == i64::MAX || clock.now().as_micros() < due {
            return;
        }
        if self
            .next_shrink
            .compare_exchange(due, i64::MAX, Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
        {
            for mut shard in self
                .shards
                .iter()
                .map(write)
                .filter(|shard| shard.len > self.max_idle)
            {
                shard.sweep(self.max_idle / 2, clock.now(), forget);
                self.note_size(&shard, clock.now());
            }
        }
    }

    /// A host and its scopes, the host first.
    pub fn family(&self, name: &str) -> Vec<Arc<Host>> {
        let mut family = Vec::from_iter(self.get(name, None));
        for shard in self.shards.iter().map(read) {
            family.extend(
                shard
                    .scopes
                    .get(name)
                    .into_iter()
                    .flat_map(HashMap::values)
                    .cloned(),
            );
        }
        family
    }

    pub fn all(&self) -> Vec<Arc<Host>> {
        let shards = self.shards.iter().map(read);
        shards
            .flat_map(|shard| shard.all().cloned().collect::<Vec<_>>())
            .collect()
    }
}

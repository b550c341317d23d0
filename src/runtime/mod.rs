//! The table of hosts and their queues: locks, wakers, timers and eviction around the rules in `pacer`.
//!
//! No task runs in the background. Whoever changes a host plans its queue, and one of the waiters keeps a
//! timer for the next plan. The others look in now and then, in case that one is no longer polled.

mod clock;
mod expected_wait;
mod host;
mod lapse;
mod metrics;
mod passage;
mod place;
mod queue;
mod receipt;
mod sharing;
mod status;
mod stream;
mod suspend;
mod table;

use std::{
    collections::BTreeMap,
    fmt, io,
    pin::Pin,
    sync::{Arc, PoisonError, RwLock},
};

#[cfg(test)]
pub(crate) use self::clock::SIMULATED_WALL;
use self::table::Table;
pub(crate) use self::{
    clock::Clock,
    host::{Host, Locked},
    passage::Passage,
    place::{Elsewhere, Place, Reading, Setback},
    queue::{Desk, Plan},
    sharing::{Reach, Sharing},
    stream::OpenStream,
};
pub use self::{
    expected_wait::ExpectedWait,
    receipt::Receipt,
    status::{HostStatus, QuotaStatus},
};
use crate::{
    ConfigError, Error, Policy, RequestView,
    error::Failure,
    policy::{Groups, Policies, Scope, host_name},
    runtime::metrics::{Metrics, Registry},
};

/// What keeps hosts' state outside the process.
pub(crate) trait Keeper: fmt::Debug + Send + Sync {
    /// The layer was built.
    fn on_start(self: Arc<Self>, gate: &Arc<Gate>) -> io::Result<()>;

    /// The layer's last clone was dropped.
    fn on_stop(&self, _gate: &Gate) {}

    /// A host is about to enter the table.
    fn on_new(&self, host: &Arc<Host>);

    /// A host is about to leave it.
    fn on_evict(&self, _host: &Arc<Host>) {}

    /// A host was reset. Its scopes that are not in the table must be forgotten as well.
    fn on_reset(&self, _name: &str) {}

    /// A host was held, which should be stored soon.
    fn on_hold(&self) {}

    /// Stores what has not been stored yet.
    fn flush(&self, gate: &Gate) -> Flush;
}

pub(crate) type Flush = Pin<Box<dyn Future<Output = io::Result<()>> + Send + Sync>>;

#[derive(Debug)]
pub(crate) struct Gate {
    table: Table,
    /// It is locked from when a new host takes its policy until that host is in the table, so that no change misses it.
    policies: RwLock<Policies>,
    groups: Groups,
    clock: Clock,
    metrics: Registry,
    keeper: Option<Arc<dyn Keeper>>,
}

impl Gate {
    pub fn new(
        policies: Policies,
        groups: Groups,
        max_idle_hosts: usize,
        keeper: Option<Arc<dyn Keeper>>,
    ) -> Gate {
        Gate {
            table: Table::new(max_idle_hosts),
            policies: RwLock::new(policies),
            groups,
            clock: Clock::start(),
            metrics: Registry::default(),
            keeper,
        }
    }

    pub fn keeper(&self) -> Option<&Arc<dyn Keeper>> {
        self.keeper.as_ref()
    }

    /// The host with this name, or the scope of it that the request is in. `endpoint_scope` is the scope of the request's
    /// endpoint, if that shares its host with others.
    ///
    /// Also returns the entry's [revision](Host::revision).
    pub fn host_for(
        &self,
        name: &str,
        request: &RequestView<'_>,
        endpoint_scope: Option<Scope>,
    ) -> Result<(Arc<Host>, u32), Error> {
        let host = self.host(name)?;
        loop {
            let revision = host.revision();
            let by_policy = host
                .policy()
                .scope
                .as_ref()
                .and_then(|scope| scope(request));
            let Some(scope) = endpoint_scope
                .into_iter()
                .chain(by_policy)
                .reduce(Scope::and)
            else {
                return Ok((host, revision));
            };
            let scope = self.scope(&host, scope)?;
            let scope_revision = scope.revision();
            // Otherwise the scope may be that of a policy which has just been replaced.
            if host.revision() == revision {
                return Ok((scope, scope_revision));
            }
        }
    }

    /// The entry that all scopes of a host share.
    pub fn common(&self, host: &Arc<Host>) -> Result<Arc<Host>, Error> {
        self.scope(host.parent.as_ref().unwrap_or(host), Scope::COMMON)
    }

    fn scope(&self, whole: &Arc<Host>, scope: Scope) -> Result<Arc<Host>, Error> {
        let known = self.table.get(&whole.name, Some(scope));
        known.map_or_else(
            || self.add(whole.name.clone(), Some((scope, whole.clone()))),
            Ok,
        )
    }

    /// The host with this name, or the group that it is in.
    pub fn host(&self, name: &str) -> Result<Arc<Host>, Error> {
        if name.len() > host_name::MAX_LEN {
            return Err(Error::new(
                name.chars().take(32).collect::<String>().into(),
                Failure::NameTooLong,
            ));
        }
        let name = self.groups.of(name);
        self.table
            .shrink_if_due(self.clock, &|host| self.on_evict(host));
        let known = self.table.get(name, None);
        known.map_or_else(|| self.add(name.into(), None), Ok)
    }

    pub fn is_in_group(&self, name: &str) -> bool {
        self.groups.find(name).is_some()
    }

    fn on_evict(&self, host: &Arc<Host>) {
        self.keeper.iter().for_each(|keeper| keeper.on_evict(host));
    }

    fn add(
        &self,
        name: Arc<str>,
        scope_of: Option<(Scope, Arc<Host>)>,
    ) -> Result<Arc<Host>, Error> {
        let (scope, parent) = scope_of.unzip();
        // Each call is counted at its own host or scope, so the common entry counts none.
        let metrics = if scope == Some(Scope::COMMON) {
            Metrics::none()
        } else {
            self.metrics.for_host(&name)
        };
        let policies = self.policies.read().unwrap_or_else(PoisonError::into_inner);
        let host = Arc::new(Host::new(
            name.clone(),
            scope,
            parent,
            policies.of(&name).for_entry(scope).clone(),
            self.clock,
            metrics,
        ));
        self.keeper.iter().for_each(|keeper| keeper.on_new(&host));
        if let Some(whole) = host.parent.as_ref().filter(|_| !host.shares_holds()) {
            host.lock().inherit_hold(whole);
        }
        self.table
            .insert(host, &|host| self.on_evict(host))
            .map_err(|failure| Error::new(name, failure))
    }

    /// Replaces the policy of a host, wildcard or group, or with `None` the default.
    pub fn set_policy(&self, pattern: Option<&str>, policy: Policy) -> Result<(), ConfigError> {
        if let Some(member) = pattern.filter(|pattern| self.groups.of(pattern) != *pattern) {
            let group = self.groups.of(member);
            return Err(ConfigError::new(format!(
                "{member} is in a group, so it cannot have a policy of its own; set that of {group}"
            )));
        }
        let mut policies = self
            .policies
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        policies.set(pattern, policy)?;
        let mut hosts = match pattern {
            Some(name) if !name.starts_with('*') => self.table.family(name),
            _ => self.table.all(),
        };
        // A whole host changes before its scopes, which `host_for` relies on.
        hosts.sort_by_key(|host| host.scope.is_some());
        for host in hosts {
            let policy = policies.of(&host.name).for_entry(host.scope);
            if !Arc::ptr_eq(policy, &host.policy()) {
                host.lock().set_policy(policy.clone());
            }
        }
        Ok(())
    }

    pub fn now(&self) -> crate::base::Time {
        self.clock.now()
    }

    pub fn hosts(&self) -> Vec<Arc<Host>> {
        self.table.all()
    }

    pub fn reset(&self, name: &str) {
        let name = self.groups.of(name);
        self.keeper.iter().for_each(|keeper| keeper.on_reset(name));
        // A store may know a host that this process has not called.
        let _entry = self.keeper.as_ref().map(|_| self.host(name));
        self.table
            .family(name)
            .iter()
            .for_each(|host| host.lock().reset());
    }

    pub fn status(&self, name: &str) -> Option<HostStatus> {
        HostStatus::of(&self.table.family(self.groups.of(name)))
    }

    /// The longest wait of a new call at any host, and the calls that wait or are in flight.
    #[cfg(feature = "load")]
    pub fn load(&self) -> (std::time::Duration, usize) {
        let (mut longest, mut calls) = (std::time::Duration::ZERO, 0);
        for host in self.table.all() {
            let host = host.lock();
            let (in_flight, queued) = host.load();
            longest = host
                .longest_expected_wait()
                .map_or(longest, |wait| longest.max(wait.duration()));
            calls += in_flight as usize + queued;
        }
        (longest, calls)
    }

    pub fn statuses(&self) -> Vec<HostStatus> {
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for host in self.table.all() {
            families.entry(host.name.clone()).or_default().push(host);
        }
        families
            .values()
            .filter_map(|family| HostStatus::of(family))
            .collect()
    }
}

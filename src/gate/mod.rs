//! The table of hosts and their queues: locks, wakers, timers and eviction around the rules in `pace`.
//!
//! No task runs in the background. Whoever changes a host plans its queue, and one of the waiters keeps a
//! timer for the next plan. The others look in now and then, in case that one is no longer polled.

mod clock;
mod host;
mod lapse;
mod metrics;
mod passage;
mod place;
mod queue;
mod receipt;
mod sharing;
mod status;
mod table;

use std::{collections::BTreeMap, fmt, io, pin::Pin, sync::Arc};

#[cfg(test)]
pub(crate) use self::clock::SIMULATED_WALL;
use self::table::Table;
pub(crate) use self::{
    clock::Clock,
    host::{Host, Locked},
    passage::Passage,
    place::{Place, Setback},
    queue::{Desk, Plan},
    sharing::{Reach, Sharing},
};
pub use self::{
    receipt::Receipt,
    status::{HostStatus, QuotaStatus},
};
use crate::{
    Error, Policy, RequestView,
    error::Failure,
    gate::metrics::{Metrics, Registry},
    policy::host_name,
    policy::{Policies, Scope},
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
    policies: Policies,
    clock: Clock,
    metrics: Registry,
    keeper: Option<Arc<dyn Keeper>>,
}

impl Gate {
    pub fn new(policies: Policies, max_idle_hosts: usize, keeper: Option<Arc<dyn Keeper>>) -> Gate {
        Gate {
            table: Table::new(max_idle_hosts),
            policies,
            clock: Clock::start(),
            metrics: Registry::default(),
            keeper,
        }
    }

    pub fn keeper(&self) -> Option<&Arc<dyn Keeper>> {
        self.keeper.as_ref()
    }

    /// The host with this name, or the scope of it that the request is in.
    pub fn host_for(&self, name: &str, request: &RequestView<'_>) -> Result<Arc<Host>, Error> {
        let host = self.host(name)?;
        match host.policy.scope.as_ref().and_then(|scope| scope(request)) {
            Some(scope) => self.scope(&host, scope, &host.policy),
            None => Ok(host),
        }
    }

    /// The entry that all scopes of a host share, if its policy has scopes.
    pub fn common(&self, host: &Arc<Host>) -> Result<Option<Arc<Host>>, Error> {
        let whole = host.parent.as_ref().unwrap_or(host);
        let policy = whole.policy.common.as_ref();
        policy
            .map(|policy| self.scope(whole, Scope::COMMON, policy))
            .transpose()
    }

    fn scope(
        &self,
        whole: &Arc<Host>,
        scope: Scope,
        policy: &Arc<Policy>,
    ) -> Result<Arc<Host>, Error> {
        let known = self.table.get(&whole.name, Some(scope));
        known.map_or_else(
            || {
                self.add(
                    whole.name.clone(),
                    Some((scope, whole.clone())),
                    policy.clone(),
                )
            },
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
        let name = self.policies.group_of(name);
        self.table
            .shrink_if_due(self.clock, &|host| self.on_evict(host));
        let known = self.table.get(name, None);
        known.map_or_else(
            || self.add(name.into(), None, self.policies.of(name).clone()),
            Ok,
        )
    }

    fn on_evict(&self, host: &Arc<Host>) {
        self.keeper.iter().for_each(|keeper| keeper.on_evict(host));
    }

    fn add(
        &self,
        name: Arc<str>,
        scope_of: Option<(Scope, Arc<Host>)>,
        policy: Arc<Policy>,
    ) -> Result<Arc<Host>, Error> {
        let (scope, parent) = scope_of.unzip();
        // Each call is counted at its own host or scope, so the common entry counts none.
        let metrics = if scope == Some(Scope::COMMON) {
            Metrics::none()
        } else {
            self.metrics.for_host(&name)
        };
        let host = Arc::new(Host::new(
            name.clone(),
            scope,
            parent,
            policy,
            self.clock,
            metrics,
        ));
        self.keeper.iter().for_each(|keeper| keeper.on_new(&host));
        self.table
            .insert(host, &|host| self.on_evict(host))
            .map_err(|failure| Error::new(name, failure))
    }

    pub fn now(&self) -> crate::pace::Time {
        self.clock.now()
    }

    pub fn hosts(&self) -> Vec<Arc<Host>> {
        self.table.all()
    }

    pub fn reset(&self, name: &str) {
        let name = self.policies.group_of(name);
        self.keeper.iter().for_each(|keeper| keeper.on_reset(name));
        // A store may know a host that this process has not called.
        let _entry = self.keeper.as_ref().map(|_| self.host(name));
        self.table
            .family(name)
            .iter()
            .for_each(|host| host.lock().reset());
    }

    pub fn status(&self, name: &str) -> Option<HostStatus> {
        HostStatus::of(&self.table.family(self.policies.group_of(name)))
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

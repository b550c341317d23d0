//! What a layer holds: the state that its clones share, and the settings that it gives each call.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use super::{
    redirects::{Beneath, NextHops},
    replay::Replay,
};
use crate::{Cost, ExpectedWait, Priority, Tenant, policy::EndpointSets, runtime::Hosts};

/// Paces a client's calls to each host's rate limit, and retries those that are refused.
///
/// Its clones, and all services made from them, share one state.
///
/// ```
/// # let client = tower::service_fn(|_: http::Request<()>| async { Ok::<_, http::Error>(http::Response::new(())) });
/// let client = tower::ServiceBuilder::new().layer(tower_pace::RateLimitLayer::new()).service(client);
/// ```
#[derive(Clone)]
pub struct RateLimitLayer {
    pub(crate) shared: Arc<Shared>,
    pub(crate) priority: Priority,
    pub(crate) tenant: Option<Tenant>,
    pub(crate) cost: Option<Arc<Cost>>,
    pub(crate) max_wait: Option<Duration>,
    pub(crate) beneath: Beneath,
}

pub(crate) struct Shared {
    pub hosts: Arc<Hosts>,
    pub replay: Replay,
    pub default_host: String,
    pub endpoints: EndpointSets,
    pub next_hops: NextHops,
    pub long_wait: Option<LongWaitHook>,
    pub warned_of_body: AtomicBool,
}

/// See [`Builder::on_long_wait`](crate::Builder::on_long_wait).
pub(crate) struct LongWaitHook {
    pub at_least: Duration,
    pub tell: Box<dyn Fn(&ExpectedWait) + Send + Sync>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.hosts
            .keeper()
            .into_iter()
            .for_each(|keeper| keeper.on_stop(&self.hosts));
    }
}

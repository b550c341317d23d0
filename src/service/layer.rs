//! The layer.

use std::{
    fmt, io,
    sync::{Arc, atomic::AtomicBool},
};

use tower_layer::Layer;

use crate::{
    Builder, Cost, HostStatus, Priority, RateLimit, gate::Gate, policy::host_name,
    service::replay::Replay,
};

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
    pub(crate) cost: Option<Arc<Cost>>,
}

pub(crate) struct Shared {
    pub gate: Arc<Gate>,
    pub replay: Replay,
    pub default_host: String,
    pub warned_of_body: AtomicBool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.gate
            .keeper()
            .into_iter()
            .for_each(|keeper| keeper.on_stop(&self.gate));
    }
}

impl RateLimitLayer {
    /// A layer that learns everything from responses.
    pub fn new() -> RateLimitLayer {
        RateLimitLayer::builder().build()
    }

    /// Starts a layer with policies or a store.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// A layer with the same state whose calls have this priority, unless they carry one.
    #[must_use]
    pub fn with_priority(&self, priority: Priority) -> RateLimitLayer {
        RateLimitLayer {
            priority,
            ..self.clone()
        }
    }

    /// A layer with the same state whose calls have this cost, unless they carry one.
    #[must_use]
    pub fn with_cost(&self, cost: Cost) -> RateLimitLayer {
        RateLimitLayer {
            cost: Some(Arc::new(cost)),
            ..self.clone()
        }
    }

    /// Forgets a host's hold, budget and pace in every scope and in the store, and lets its queue go. What
    /// was spent under written limits stays spent.
    ///
    /// `host` is a name, with a port if that is not the default, or a URL.
    pub fn reset(&self, host: &str) {
        self.shared.gate.reset(&host_name::from_typed(host));
    }

    /// A host's quotas, hold, pace, queue and totals. `None` if it has not been called.
    ///
    /// ```
    /// # let layer = tower_pace::RateLimitLayer::new();
    /// if let Some(status) = layer.status("api.example.com") {
    ///     println!("{} queued, held for {:?}", status.queued(), status.held_for());
    /// }
    /// ```
    pub fn status(&self, host: &str) -> Option<HostStatus> {
        self.shared.gate.status(&host_name::from_typed(host))
    }

    /// The status of every known host, in order of name.
    pub fn statuses(&self) -> Vec<HostStatus> {
        self.shared.gate.statuses()
    }

    /// Waits until the store has all that this layer has learned. Call it before the process exits.
    ///
    /// # Errors
    ///
    /// If the store cannot be written. With no store it does nothing.
    pub async fn flush(&self) -> io::Result<()> {
        let gate = &self.shared.gate;
        match gate.keeper() {
            Some(keeper) => keeper.flush(gate).await,
            None => Ok(()),
        }
    }
}

impl Default for RateLimitLayer {
    fn default() -> RateLimitLayer {
        RateLimitLayer::new()
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer")
            .field("priority", &self.priority)
            .finish_non_exhaustive()
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit {
            inner,
            layer: self.clone(),
        }
    }
}

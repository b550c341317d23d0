//! Setting a layer up.

use std::{fmt, sync::Arc};

use crate::{
    ConfigError, Policy, Priority, RateLimitLayer,
    gate::{Gate, Keeper},
    policy::host_name,
    policy::{self, Named, Policies},
    service::layer::Shared,
    service::replay::Replay,
};

/// Sets up a [`RateLimitLayer`].
///
/// ```
/// use std::time::Duration;
/// use tower_pace::{Pacing, Policy, RateLimitLayer};
///
/// let layer = RateLimitLayer::builder()
///     .policy(Policy::new().max_wait(Duration::from_secs(60)))
///     .host("api.example.com", Policy::new().limit(900, Duration::from_secs(60)))
///     .host("*.example.org", Policy::crawler().pacing(Pacing::Even))
///     .build();
/// ```
#[must_use]
pub struct Builder {
    policy: Policy,
    hosts: Vec<Named>,
    default_host: Option<String>,
    max_idle_hosts: usize,
    replay: Replay,
    keeper: Option<Arc<dyn Keeper>>,
}

impl Builder {
    /// The policy of hosts that are not named.
    pub fn policy(mut self, policy: Policy) -> Builder {
        self.policy = policy;
        self
    }

    /// The policy of one host, such as `api.example.com` or `localhost:8080`, or of every host beneath a
    /// domain, such as `*.example.org`.
    ///
    /// An exact name beats a wildcard, and a longer wildcard a shorter. A wildcard without a port matches every
    /// port. Each host that it matches has a budget of its own.
    pub fn host(mut self, host: impl AsRef<str>, policy: Policy) -> Builder {
        self.hosts.push(Named {
            name: host.as_ref().to_owned(),
            members: None,
            policy,
        });
        self
    }

    /// Puts several hosts under one policy, one budget and one hold. `hosts` are names or wildcards, as for
    /// [`host`](Builder::host).
    ///
    /// The group counts as one host called `name` in errors, events, metrics and stores. `status` and `reset` take
    /// that name or any member's.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_pace::{Policy, RateLimitLayer};
    ///
    /// let policy = Policy::new().limit(10, Duration::from_secs(1));
    /// let layer = RateLimitLayer::builder().group("example", ["example.com", "*.example.com"], policy).build();
    /// ```
    pub fn group(
        mut self,
        name: impl AsRef<str>,
        hosts: impl IntoIterator<Item = impl AsRef<str>>,
        policy: Policy,
    ) -> Builder {
        let members = hosts
            .into_iter()
            .map(|host| host.as_ref().to_owned())
            .collect();
        self.hosts.push(Named {
            name: name.as_ref().to_owned(),
            members: Some(members),
            policy,
        });
        self
    }

    /// The host of requests with a relative URI and no `Host` header, as SDKs make them.
    pub fn default_host(mut self, host: impl AsRef<str>) -> Builder {
        self.default_host = Some(host.as_ref().to_owned());
        self
    }

    /// About how many idle hosts and scopes are remembered; those used longest ago go first. The default is 32,768.
    ///
    /// A host with calls, a hold or a spent budget is not idle, and is never forgotten.
    pub fn max_idle_hosts(mut self, hosts: usize) -> Builder {
        self.max_idle_hosts = hosts;
        self
    }

    /// Teaches the layer to copy bodies of type `B` for a retry. `None` means that this one cannot be copied.
    ///
    /// `Full<Bytes>`, `Empty<Bytes>`, `String`, `()`, `Bytes`, `Vec<u8>`, `&'static str`,
    /// [`Recorded`](crate::body::Recorded) and reqwest's bodies are known already. Others are sent once.
    ///
    /// ```
    /// #[derive(Clone)]
    /// struct Json(String);
    ///
    /// let layer = tower_pace::RateLimitLayer::builder().replay_with(|body: &Json| Some(body.clone())).build();
    /// ```
    pub fn replay_with<B: 'static>(
        mut self,
        copy: impl Fn(&B) -> Option<B> + Send + Sync + 'static,
    ) -> Builder {
        self.replay.add(Box::new(copy));
        self
    }

    /// Keeps the state in a file or in Redis as well.
    #[cfg(any(feature = "file", feature = "redis"))]
    pub fn store(mut self, store: impl crate::Store) -> Builder {
        self.keeper = Some(store.into_keeper().0);
        self
    }

    /// Makes the layer.
    ///
    /// # Panics
    ///
    /// On a bad setting. Use [`try_build`](Builder::try_build) for settings that come from outside the program.
    #[track_caller]
    pub fn build(self) -> RateLimitLayer {
        match self.try_build() {
            Ok(layer) => layer,
            Err(error) => panic!("{error}"),
        }
    }

    /// Makes the layer.
    ///
    /// # Errors
    ///
    /// If a host is not a host name or a setting cannot work. The message names it.
    pub fn try_build(self) -> Result<RateLimitLayer, ConfigError> {
        let default_host = self
            .default_host
            .map_or(Ok(host_name::UNNAMED.into()), |host| policy::pattern(&host))?;
        if default_host.contains('*') {
            return Err(ConfigError::new(
                "the default host must be one host, not a wildcard",
            ));
        }
        let gate = Arc::new(Gate::new(
            Policies::new(self.policy, self.hosts)?,
            self.max_idle_hosts,
            self.keeper,
        ));
        if let Some(keeper) = gate.keeper().cloned() {
            keeper
                .on_start(&gate)
                .map_err(|error| ConfigError::new(format!("cannot use the store: {error}")))?;
        }
        let shared = Shared {
            gate,
            replay: self.replay,
            default_host,
            warned_of_body: false.into(),
        };
        Ok(RateLimitLayer {
            shared: Arc::new(shared),
            priority: Priority::Normal,
            cost: None,
        })
    }
}

impl Default for Builder {
    fn default() -> Builder {
        Builder {
            policy: Policy::new(),
            hosts: Vec::new(),
            default_host: None,
            max_idle_hosts: 32_768,
            replay: Replay::default(),
            keeper: None,
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}

//! A Tower layer that paces HTTP calls to each host's rate limit.

mod attempts;
pub mod body;
mod builder;
mod error;
mod extensions;
mod future;
mod gate;
pub mod headers;
mod id;
mod layer;
mod message;
mod metrics;
#[cfg(feature = "reqwest-middleware")]
mod middleware;
mod name;
mod pace;
mod policy;
mod replay;
#[cfg(feature = "robots")]
pub mod robots;
mod service;
#[cfg(any(feature = "file", feature = "redis"))]
mod store;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(feature = "file")]
pub use self::store::FileStore;
#[cfg(feature = "redis")]
pub use self::store::RedisStore;
#[cfg(any(feature = "file", feature = "redis"))]
pub use self::store::Store;
pub use self::{
    builder::Builder,
    error::{BoxError, ConfigError, Error},
    extensions::{Cost, MaxWait, Outcome, Priority, Verdict},
    future::ResponseFuture,
    gate::{HostStatus, QuotaStatus},
    layer::RateLimitLayer,
    message::{Request, RequestView, Response, ResponseView},
    pace::Pacing,
    policy::{HoldCovers, Limit, Policy},
    service::RateLimit,
};

/// A panic in one call must not fail every later call to its host.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

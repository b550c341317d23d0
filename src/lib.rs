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
mod name;
mod pace;
mod policy;
mod replay;
mod service;

use std::sync::{Mutex, MutexGuard, PoisonError};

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

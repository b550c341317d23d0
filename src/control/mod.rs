//! Finds the pace and the number of calls at once that a host bears, where it states no budget.
//!
//! `discovery` is the whole. The other files are its guesses, and the crawler's rules.

mod cap;
mod crawl;
mod cycle;
mod discovery;
mod pace;
mod slow_start;

#[cfg(feature = "redis")]
pub(crate) use self::discovery::shared::ScopeTally;
pub(crate) use self::discovery::{Discovery, Traffic};

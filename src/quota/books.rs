//! The facts about a quota, as one step finds them.

use std::time::Duration;

use super::ledger::Ledger;
use crate::{
    base::Log,
    model::{Context, Terms},
};

/// Assumed where a server gives no hint of its window.
pub(super) const DEFAULT_WINDOW: Duration = Duration::from_secs(60);
/// The longest that a call is taken to need until the server counts it, which servers do before their work.
pub(super) const TRANSIT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub(super) struct Books<'a> {
    pub terms: &'a Terms,
    pub ledger: &'a Ledger,
    pub log: &'a Log,
    pub context: Context<'a>,
}

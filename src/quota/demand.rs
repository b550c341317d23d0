//! What a call asks of a quota.

use crate::base::Time;

#[derive(Clone, Copy)]
pub(super) struct Demand {
    pub cost: i64,
    /// What the call must leave unspent.
    pub reserve: i64,
    /// When the last call was charged to the quota.
    pub last_charged: Time,
}

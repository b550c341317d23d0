//! Counts and costs, cut to what sums can be made of.

/// Counts and costs are cut to this, so that sums of them cannot overflow.
pub(crate) const MAX_AMOUNT: u64 = 1 << 48;

pub(crate) fn amount(count: u64) -> i64 {
    count.min(MAX_AMOUNT) as i64
}

/// Cuts a stored count to what the rules can compute with, since a store may hold anything.
pub(crate) fn count(stored: i64) -> i64 {
    stored.clamp(0, MAX_AMOUNT as i64)
}

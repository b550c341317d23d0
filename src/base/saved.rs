//! The types of this folder as plain data, for stores to keep.

use super::time::Time;

/// The scouts that are out.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scouts {
    pub wave: u32,
    pub places: u32,
    pub first_seq: u64,
    pub next_wave: Time,
}

/// Recent spending, oldest first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Log {
    /// By the time of departure, for calls whose answer has not narrowed that down.
    pub departed: Vec<Entry>,
    /// By the latest time at which the server can have counted it.
    pub counted: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Trial {
    pub confirmations: u8,
    pub since: Time,
}

/// What was spent from `first` to `last`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub first: Time,
    pub last: Time,
    pub amount: i64,
}

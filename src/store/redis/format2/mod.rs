//! Redis format 2: a schema of its own, in the Protocol Buffers encoding. docs/redis-format.md says what each field means.
//!
//! Each field has a number that is never reused. Readers skip numbers that they do not know and take a missing field as
//! zero, so a release can add fields without a new format.

mod entry;
mod facts;
mod guesses;
mod summary;
#[cfg(test)]
mod tests;

use std::time::Duration;

use prost::Message;

use super::protocol::message::{Entry, Summary};
use crate::{
    base::{Id, Time},
    model::snapshot::Snapshot,
};

/// The newest format that this release reads, and the one that it writes.
pub(super) const FORMAT: i64 = 2;
/// An entry whose stamp is further than this from the time of its writing was written by another clock.
const MAX_CLOCK_ERROR: Duration = Duration::from_secs(1);

/// How far the stored times are ahead of those in memory, in microseconds.
type Skew = i64;

/// `now` is on the feed's clock, which is `skew` ahead of ours.
pub(super) fn encode_entry(entry: &Entry, now: Time, skew: Skew) -> Vec<u8> {
    entry::Entry::write(entry.clone(), now, skew).encode_to_vec()
}

/// Whether the times in an entry are read as they were written.
pub(super) fn is_same_clock(written: Time, stamp: Time) -> bool {
    (stamp - written).max(written - stamp) <= MAX_CLOCK_ERROR
}

/// `None` if the bytes are damaged.
pub(super) fn decode_entry(bytes: &[u8], stamp: Time, skew: Skew) -> Option<Entry> {
    let entry = entry::Entry::decode(bytes).ok()?;
    let written = entry.written_at();
    let error = written.as_micros().saturating_sub(stamp.as_micros());
    Some(entry.read(
        if is_same_clock(written, stamp) {
            0
        } else {
            error
        },
        skew,
    ))
}

pub(super) fn encode_summary(summary: Summary, skew: Skew) -> Vec<u8> {
    summary::Summary::write(summary, skew).encode_to_vec()
}

/// `None` if the bytes are damaged.
pub(super) fn decode_summary(bytes: &[u8], skew: Skew) -> Option<Summary> {
    Some(summary::Summary::decode(bytes).ok()?.read(skew))
}

/// Moves the times in a state of format 1 from Redis's clock to ours.
pub(super) fn on_our_clock(snapshot: Snapshot, skew: Skew) -> Snapshot {
    Snapshot {
        facts: facts::Facts::write(snapshot.facts, 0).read(skew),
        guesses: Option::<guesses::Guesses>::write(snapshot.guesses, 0).read(skew),
    }
}

/// This type is how the schema stores a `T`.
trait Stores<T> {
    fn write(value: T, skew: Skew) -> Self;
    fn read(self, skew: Skew) -> T;
}

/// Makes a message store a struct that has fields of the same names. After `..` comes what its other fields are read as.
macro_rules! field_by_field {
    ($message:ident stores $value:path: $($field:ident),* $(; ..$rest:expr)?) => {
        impl Stores<$value> for $message {
            fn write(value: $value, skew: super::Skew) -> $message {
                $message { $($field: Stores::write(value.$field, skew)),* }
            }

            fn read(self, skew: super::Skew) -> $value {
                $value { $($field: self.$field.read(skew),)* $(..$rest)? }
            }
        }
    };
}
use field_by_field;

macro_rules! stored_as {
    ($($value:ty => $stored:ty: $write:expr, $read:expr;)*) => {$(
        impl Stores<$value> for $stored {
            fn write(value: $value, _: Skew) -> $stored {
                $write(value)
            }

            fn read(self, _: Skew) -> $value {
                $read(self)
            }
        }
    )*};
}

stored_as! {
    bool => bool: bool::from, bool::from;
    u8 => u32: u32::from, |stored| u8::try_from(stored).unwrap_or(u8::MAX);
    u32 => u32: u32::from, u32::from;
    u64 => u64: u64::from, u64::from;
    i64 => i64: i64::from, i64::from;
    Id => u32: Id::as_number, Id::from_number;
    Duration => u64: |span: Duration| u64::try_from(span.as_micros()).unwrap_or(u64::MAX), Duration::from_micros;
}

impl Stores<Time> for i64 {
    fn write(time: Time, skew: Skew) -> i64 {
        time.on_clock_ahead_by(skew).as_micros()
    }

    fn read(self, skew: Skew) -> Time {
        Time::from_micros(self).on_clock_ahead_by(skew.saturating_neg())
    }
}

impl<T, S: Stores<T>> Stores<Option<T>> for Option<S> {
    fn write(value: Option<T>, skew: Skew) -> Option<S> {
        value.map(|value| S::write(value, skew))
    }

    fn read(self, skew: Skew) -> Option<T> {
        self.map(|stored| stored.read(skew))
    }
}

impl<T, S: Stores<T>> Stores<Box<T>> for Box<S> {
    fn write(value: Box<T>, skew: Skew) -> Box<S> {
        Box::new(S::write(*value, skew))
    }

    fn read(self, skew: Skew) -> Box<T> {
        Box::new((*self).read(skew))
    }
}

impl<T, S: Stores<T>> Stores<Vec<T>> for Vec<S> {
    fn write(value: Vec<T>, skew: Skew) -> Vec<S> {
        value
            .into_iter()
            .map(|value| S::write(value, skew))
            .collect()
    }

    fn read(self, skew: Skew) -> Vec<T> {
        self.into_iter().map(|stored| stored.read(skew)).collect()
    }
}

//! Redis format 2: a schema of its own, in the Protocol Buffers encoding.
//!
//! Each field has a number that is never reused. Readers skip numbers that they do not know and take a missing
//! field as zero, so a release can add fields without a new format. Times and spans are microseconds, and times
//! are Unix times on Redis's clock.

mod facts;
mod guesses;

use std::time::Duration;

use prost::Message;

use self::{facts::Facts, guesses::Guesses};
use super::roster::{self, Roster};
use crate::{
    headers::Id,
    pace::{Time, snapshot::Snapshot},
};

/// One host's shared state.
#[derive(Clone, Debug)]
pub(super) struct Shared {
    pub snapshot: Snapshot,
    pub roster: Roster,
    /// The last time that the user had reset the host when this was written. After a later reset, a reader keeps
    /// only what a reset keeps.
    pub last_reset: i64,
}

pub(super) fn encode(shared: Shared) -> Vec<u8> {
    let host = Host {
        facts: Stores::write(shared.snapshot.facts),
        guesses: Stores::write(shared.snapshot.guesses),
        workers: shared.roster.into_iter().map(Stores::write).collect(),
        last_reset: shared.last_reset,
    };
    host.encode_to_vec()
}

/// `None` if the bytes are damaged.
pub(super) fn decode(bytes: &[u8]) -> Option<Shared> {
    let host = Host::decode(bytes).ok()?;
    Some(Shared {
        snapshot: Snapshot {
            facts: host.facts.read(),
            guesses: host.guesses.read(),
        },
        roster: host.workers.into_iter().map(Stores::read).collect(),
        last_reset: host.last_reset,
    })
}

/// This type is how the schema stores a `T`.
trait Stores<T> {
    fn write(value: T) -> Self;
    fn read(self) -> T;
}

/// Makes a message store a struct that has fields of the same names.
macro_rules! field_by_field {
    ($message:ident stores $value:path: $($field:ident),*) => {
        impl Stores<$value> for $message {
            fn write(value: $value) -> $message {
                $message { $($field: Stores::write(value.$field)),* }
            }

            fn read(self) -> $value {
                $value { $($field: self.$field.read()),* }
            }
        }
    };
}
use field_by_field;

#[derive(Clone, PartialEq, Message)]
struct Host {
    #[prost(message, required, tag = "1")]
    facts: Facts,
    #[prost(message, optional, tag = "2")]
    guesses: Option<Guesses>,
    #[prost(message, repeated, tag = "3")]
    workers: Vec<Worker>,
    #[prost(int64, tag = "4")]
    last_reset: i64,
}

#[derive(Clone, PartialEq, Message)]
struct Worker {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    lease: i64,
    #[prost(uint32, tag = "3")]
    in_flight: u32,
    #[prost(uint64, tag = "4")]
    served: u64,
    #[prost(int64, optional, tag = "5")]
    due: Option<i64>,
    #[prost(uint64, tag = "6")]
    version: u64,
}

field_by_field!(Worker stores roster::Worker: id, lease, in_flight, served, due, version);

macro_rules! stored_as {
    ($($value:ty => $stored:ty: $write:expr, $read:expr;)*) => {$(
        impl Stores<$value> for $stored {
            fn write(value: $value) -> $stored {
                $write(value)
            }

            fn read(self) -> $value {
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
    Time => i64: Time::as_micros, Time::from_micros;
    Duration => u64: |span: Duration| u64::try_from(span.as_micros()).unwrap_or(u64::MAX), Duration::from_micros;
}

impl<T, S: Stores<T>> Stores<Option<T>> for Option<S> {
    fn write(value: Option<T>) -> Option<S> {
        value.map(S::write)
    }

    fn read(self) -> Option<T> {
        self.map(S::read)
    }
}

impl<T, S: Stores<T>> Stores<Vec<T>> for Vec<S> {
    fn write(value: Vec<T>) -> Vec<S> {
        value.into_iter().map(S::write).collect()
    }

    fn read(self) -> Vec<T> {
        self.into_iter().map(S::read).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::format1::{self, tests::*},
        *,
    };

    fn busy() -> Vec<u8> {
        let (snapshot, roster) = format1::decode(BUSY).unwrap();
        encode(Shared {
            snapshot,
            roster,
            last_reset: 0,
        })
    }

    #[test]
    fn a_state_from_format_1_is_stored_whole_and_unknown_fields_are_skipped() {
        // Field 99, holding the number 1.
        for extra in [&[][..], &[0x98, 0x06, 0x01]] {
            let shared = decode(&[&busy()[..], extra].concat()).unwrap();
            assert_is_the_busy_sample(&shared.snapshot, &shared.roster);
        }
    }

    /// Every later release must read these bytes whole.
    #[test]
    fn the_sample_opens_whole() {
        let shared = decode(include_bytes!("../../../../tests/formats/redis-2.bin")).unwrap();
        assert_is_the_busy_sample(&shared.snapshot, &shared.roster);
    }
}

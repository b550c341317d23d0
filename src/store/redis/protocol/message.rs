//! What passes between a worker and the feed. Times are on the feed's clock unless they are in a [`News`] or a
//! [`Snapshot`].

use std::time::Duration;

use super::board::Board;
use crate::{
    base::{Id, Time},
    model::{News, Take, snapshot::Snapshot},
};

/// How many decimal digits a number has where the script writes it before an entry.
const DIGITS: usize = 16;

/// One entry of a host's feed.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub worker: u64,
    /// Counts the worker's entries from 1. An entry whose round has been seen is a repeat, and is skipped.
    pub round: u64,
    /// When the user had last reset the host, as far as the worker knew.
    pub reset: i64,
    pub next_seq: u64,
    pub news: Option<Box<News>>,
    /// All that the worker knows, after Redis has lost some of the feed.
    pub recalled: Option<Box<Summary>>,
    /// `None` if the entry is being sent again, and so says nothing of the present.
    pub presence: Option<Presence>,
    pub bid: Option<Bid>,
}

/// What a worker is doing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Presence {
    pub in_flight: u32,
    /// What those calls were charged on each quota.
    pub charges: Vec<(Id, i64)>,
    /// The keys of the parts that its waiting calls lack, each with what the first such call needs of it.
    pub lacks: Vec<(Id, i64)>,
    /// The soonest that one of them could go.
    pub due: Time,
    pub is_bulk: bool,
    /// It will write again before this, unless it is idle by then or cut off.
    pub expected: Time,
    /// If it does not, the others are to leave it a share of the written limits.
    pub keeps_share: bool,
    /// They are to do so from now on. It keeps to a ration, which it will go on with if it is cut off again.
    pub is_rationed: bool,
}

/// Calls that a worker wants to send. They are won if others have taken little enough since the worker last looked.
#[derive(Clone, Debug, Default)]
pub struct Bid {
    /// The most calls that the other workers may have in flight.
    pub max_others_in_flight: u32,
    pub lots: Vec<Lot>,
}

#[derive(Clone, Copy, Debug)]
pub struct Lot {
    pub take: Take,
    /// The most that the fleet's total for the part may be.
    pub max_total: i64,
}

/// Stands for all entries up to a cursor, and for the news in one later entry of its writer.
#[derive(Clone, Debug)]
pub struct Summary {
    pub board: Board,
    pub snapshot: Snapshot,
    pub reset: i64,
    /// The worker and round of that later entry.
    pub includes: (u64, u64),
}

/// A position in the feed: an entry's number, and the time at which it was appended. The time tells it from an entry with
/// the same number in a feed that was lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub number: u64,
    pub stamp: Time,
}

/// The arguments of one run of the script.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub cursor: Cursor,
    /// Empty to read only.
    pub entry: Vec<u8>,
    /// Empty, or a summary up to the cursor.
    pub summary: Vec<u8>,
    pub ttl: Duration,
    pub hold: Time,
    pub known_reset: i64,
    /// Set to reset the host. Redis skips a reset whose token is that of the last, so it can be sent again.
    pub reset_token: Option<u64>,
    /// Entries are to be published for this long.
    pub listens_for: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub now: Time,
    pub hold: Time,
    pub reset: i64,
    /// Why Redis would not write, if it would not.
    pub denial: Option<String>,
    pub is_published: bool,
    /// The number of the last entry that the stored summary stands for.
    pub base: u64,
    pub start: Start,
    /// The number of the entry before the first of `entries`.
    pub from: u64,
    /// Each begins with its stamp.
    pub entries: Vec<Vec<u8>>,
    /// How long ago the connection was made, if it leads to a new primary.
    pub reconnected: Option<Duration>,
}

/// What a reply's entries follow on from.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Start {
    #[default]
    Cursor,
    Summary(Vec<u8>),
    /// They are the whole feed. These are the bytes of release 0.1's state, if there is one.
    Beginning(Vec<u8>),
}

/// An entry as the script publishes it.
#[derive(Clone, Debug)]
pub struct Push {
    /// The entry before it.
    pub follows: Cursor,
    pub entry: Vec<u8>,
}

/// Splits off the number that the script wrote at the start.
fn split_number(bytes: &[u8]) -> Option<(i64, &[u8])> {
    let (digits, rest) = bytes.split_at_checked(DIGITS)?;
    Some((str::from_utf8(digits).ok()?.parse().ok()?, rest))
}

pub fn split_stamp(entry: &[u8]) -> Option<(Time, &[u8])> {
    split_number(entry).map(|(micros, rest)| (Time::from_micros(micros), rest))
}

pub fn digits(time: Time) -> String {
    format!("{:0DIGITS$}", time.as_micros())
}

impl Push {
    pub fn parse(payload: &[u8]) -> Option<Push> {
        let (number, rest) = split_number(payload)?;
        let (stamp, entry) = split_stamp(rest)?;
        let number = u64::try_from(number).ok()?.checked_sub(1)?;
        Some(Push {
            follows: Cursor { number, stamp },
            entry: entry.to_vec(),
        })
    }
}

//! The summary that stands for the older part of the feed.

use prost::Message;

use super::{Skew, Stores, entry::Presence, facts::Facts, guesses::Guesses};
use crate::{
    base::{Id, Time},
    model::snapshot::Snapshot,
    store::redis::protocol::{
        board::{self, Board, MAX_WORKERS},
        message::{self, Cursor},
    },
};

#[derive(Clone, PartialEq, Message)]
pub(super) struct Summary {
    #[prost(uint64, tag = "1")]
    number: u64,
    #[prost(int64, tag = "2")]
    stamp: i64,
    #[prost(int64, tag = "3")]
    origin: i64,
    #[prost(uint64, tag = "4")]
    next_seq: u64,
    #[prost(message, repeated, tag = "5")]
    workers: Vec<Worker>,
    #[prost(message, repeated, tag = "6")]
    totals: Vec<Total>,
    #[prost(int64, tag = "7")]
    reset: i64,
    #[prost(fixed64, tag = "8")]
    writer: u64,
    #[prost(uint64, tag = "9")]
    writer_round: u64,
    #[prost(message, required, tag = "10")]
    facts: Facts,
    #[prost(message, optional, tag = "11")]
    guesses: Option<Guesses>,
}

/// The board is on the feed's clock already, and the snapshot on ours.
impl Stores<message::Summary> for Summary {
    fn write(summary: message::Summary, skew: Skew) -> Summary {
        let (board, (writer, writer_round)) = (summary.board, summary.includes);
        Summary {
            number: board.cursor.number,
            stamp: board.cursor.stamp.as_micros(),
            origin: board.origin.as_micros(),
            next_seq: board.next_seq,
            workers: board.workers.into_iter().map(Worker::write).collect(),
            totals: board.totals.into_iter().map(Total::write).collect(),
            reset: summary.reset,
            writer,
            writer_round,
            facts: Stores::write(summary.snapshot.facts, skew),
            guesses: Stores::write(summary.snapshot.guesses, skew),
        }
    }

    fn read(self, skew: Skew) -> message::Summary {
        let board = Board {
            cursor: Cursor {
                number: self.number,
                stamp: Time::from_micros(self.stamp),
            },
            origin: Time::from_micros(self.origin),
            next_seq: self.next_seq,
            workers: self
                .workers
                .into_iter()
                .take(MAX_WORKERS)
                .map(Worker::read)
                .collect(),
            totals: self.totals.into_iter().map(Total::read).collect(),
        };
        message::Summary {
            board,
            snapshot: Snapshot {
                facts: self.facts.read(skew),
                guesses: self.guesses.read(skew),
            },
            reset: self.reset,
            includes: (self.writer, self.writer_round),
        }
    }
}

#[derive(Clone, PartialEq, Message)]
struct Worker {
    #[prost(fixed64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    round: u64,
    #[prost(int64, tag = "3")]
    heard: i64,
    #[prost(message, required, tag = "4")]
    presence: Presence,
    #[prost(uint64, tag = "5")]
    turn: u64,
}

impl Worker {
    fn write((id, worker): (u64, board::Worker)) -> Worker {
        Worker {
            id,
            round: worker.round,
            heard: worker.heard.as_micros(),
            presence: Stores::write(worker.presence, 0),
            turn: worker.turn,
        }
    }

    fn read(self) -> (u64, board::Worker) {
        let worker = board::Worker {
            round: self.round,
            heard: Time::from_micros(self.heard),
            presence: self.presence.read(0),
            turn: self.turn,
        };
        (self.id, worker)
    }
}

#[derive(Clone, PartialEq, Message)]
struct Total {
    #[prost(fixed32, tag = "1")]
    key: u32,
    #[prost(int64, tag = "2")]
    amount: i64,
    #[prost(uint64, tag = "3")]
    changed: u64,
}

impl Total {
    fn write((key, board::Total { amount, changed }): (Id, board::Total)) -> Total {
        Total {
            key: key.as_number(),
            amount,
            changed,
        }
    }

    fn read(self) -> (Id, board::Total) {
        let Total {
            key,
            amount,
            changed,
        } = self;
        (Id::from_number(key), board::Total { amount, changed })
    }
}

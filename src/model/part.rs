//! The things that calls use up.

use std::time::Duration;

use crate::base::Id;

/// Something that calls use up, and that workers may therefore have to take turns at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// The host itself: its pace, its places for calls in flight, and the right to scout.
    Host,
    Quota(Id),
    Account(Id, Duration),
    Barrier(Id),
}

impl Part {
    /// Its name among the fleet's totals, and in the line of waiting workers.
    pub fn key(self) -> Id {
        match self {
            Part::Host => Id::EMPTY,
            Part::Quota(id) => id,
            Part::Account(id, per) => id.and_number(per.as_micros() as u64),
            Part::Barrier(id) => id.and("barrier"),
        }
    }
}

/// What some calls take of one part.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Take {
    pub part: Part,
    pub calls: u32,
    pub amount: i64,
}

/// What a call that may go needs of one part.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub part: Part,
    pub cost: i64,
    /// How much of the part could go at this moment, the call included.
    pub room: i64,
}

impl Need {
    pub(crate) fn new(part: Part, cost: i64, room: i64) -> Need {
        Need {
            part,
            cost,
            room: room.max(cost),
        }
    }
}

//! The calls that wait for one host, and the order in which they go.
//!
//! A waiting call is parked in the *line* of the one thing that it lacks, and only the first call of a line is looked at, when
//! that thing changes or its time comes. So a decision costs the same however many calls and keys wait. Within a line, `turns`
//! puts normal calls before bulk ones and lets flows take turns. `kinds` counts the same calls by route, for the few questions
//! that are not about one thing. The queue knows no rule: the pacer asks those, and tells it what they said.

mod kinds;
mod line;
mod turns;
mod waiters;

pub(crate) use self::{
    line::Blocked,
    waiters::{Decision, Queue, WaiterId},
};

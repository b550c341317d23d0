//! Redirects. The layer follows none itself, but other layers do, above it or beneath it.

mod above;
mod beneath;

pub(crate) use self::{
    above::{NextHop, NextHops},
    beneath::Beneath,
};

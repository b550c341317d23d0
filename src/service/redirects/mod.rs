//! Redirects. The layer follows none itself, but other layers do, above it or beneath it.

mod above;
mod beneath;
mod last_hop;
mod sent;

pub(crate) use self::{above::NextHops, beneath::Beneath};
pub(super) use self::{
    above::{NextHop, Redirect},
    last_hop::LastHop,
    sent::Sent,
};

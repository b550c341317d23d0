//! The connection to Redis: one server, a cluster, or the primary that Sentinel names.

mod connection;
mod fault;
mod script;
mod sentinel;
mod supervisor;
mod topology;

pub(super) use self::{
    fault::{Extent, Fault},
    supervisor::Client,
    topology::Topology,
};

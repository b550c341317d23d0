//! A Tower layer that paces HTTP calls to each host's rate limit.

pub mod headers;
mod id;

//! What the layer believes about a quota without having been told, apart from when it [refills](super::refill).
//!
//! Each guess is one type, in a file that opens with the evidence that starts it, what it costs when wrong, and
//! what ends it. [`Trial`](crate::base::Trial) is the rule for testing and fading that they share. No guess changes a fact.

mod cost;
mod cross_traffic;
mod evidence;
mod falls;
mod lag;
mod likeness;
mod lone_limit;
mod own_count;
mod shared_count;
#[cfg(test)]
pub(super) mod testing;

pub(super) use self::{
    cost::{Price, RouteCosts},
    cross_traffic::CrossTraffic,
    evidence::Evidence,
    lag::Lag,
    likeness::Likeness,
    lone_limit::{LoneLimit, Spacing},
    own_count::OwnCount,
    shared_count::{SharedCount, Split},
};

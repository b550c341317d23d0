//! What the layer believes about a quota without having been told.
//!
//! Each guess is one type, in a file that opens with the evidence that starts it, what it costs when wrong, and
//! what ends it. [`Trial`](crate::base::Trial) is the rule for testing and fading that they share. No guess changes a fact.

mod comeback;
mod cost;
mod cross_traffic;
mod evidence;
mod falls;
mod lag;
mod likeness;
mod lone_limit;
mod own_count;
mod refill;
mod shared_count;
#[cfg(test)]
mod testing;
mod token_bucket;
mod trickle;
mod unstated_reset;
mod window;

pub(super) use self::{
    comeback::{Comeback, Forecast},
    cost::{Price, RouteCosts},
    cross_traffic::CrossTraffic,
    evidence::Evidence,
    lag::Lag,
    likeness::Likeness,
    lone_limit::{LoneLimit, Spacing},
    own_count::OwnCount,
    refill::Refill,
    shared_count::{SharedCount, Split},
    token_bucket::TokenBucket,
    trickle::Trickle,
    unstated_reset::UnstatedReset,
    window::Window,
};

//! Finds how fast a host may be called where it does not say: its *pace*, and how many calls it bears at once.
//!
//! Each scope has one [`Controller`]. It is `adaptive`, or under `Policy::crawler` it is a `crawler`. Both find the `pace` in the
//! same way, and only the first has a `concurrency` window.

mod adaptive;
mod concurrency;
mod controller;
mod crawler;
mod pace;

pub(crate) use self::controller::{Cause, Controller, Outcome, Recovery, Traffic};
#[cfg(feature = "redis")]
pub(crate) use self::pace::ScopeTally;
use self::{adaptive::Adaptive, crawler::Crawler};
use crate::model::Rules;

pub(crate) fn controller_for(rules: &Rules) -> Box<dyn Controller> {
    match rules.crawler {
        true => Box::<Crawler>::default(),
        false => Box::<Adaptive>::default(),
    }
}

//! Small parts that every kind of rule is built from. They know nothing of HTTP.

mod amount;
mod id;
mod log;
mod mark;
mod reset;
mod scouts;
mod spacer;
#[cfg(test)]
pub(crate) mod testing;
mod time;
mod trial;

pub(crate) use self::{
    amount::{MAX_AMOUNT, amount, count},
    id::Id,
    log::{Log, Span, greater_spending},
    mark::Mark,
    reset::Reset,
    scouts::Scouts,
    spacer::Spacer,
    time::{Time, scale, seconds},
    trial::{FIRST_ALLOWANCE, Trial},
};

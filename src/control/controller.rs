//! What a scope asks of its controller, and what it tells it.

use std::{fmt::Debug, time::Duration};

pub(crate) use super::pace::Recovery;
#[cfg(feature = "redis")]
use super::pace::ScopeTally;
use crate::{
    base::Time,
    model::{Call, Context, Denial, Permit, Wait, snapshot::Snapshot},
};

pub(crate) trait Controller: Debug + Send {
    /// Adds to `wait` what the controller asks of a call.
    fn check(
        &self,
        call: &Call,
        traffic: Traffic,
        context: Context<'_>,
        wait: &mut Wait,
    ) -> Result<(), Denial>;

    fn on_send(&mut self, permit: &mut Permit, traffic: Traffic, context: Context<'_>);

    /// An attempt is no longer in flight. `in_flight` is how many were, with it, and `next_seq` is the host's next sequence number.
    fn on_end(
        &mut self,
        permit: &Permit,
        outcome: Outcome,
        in_flight: u32,
        next_seq: u64,
        context: Context<'_>,
    );

    /// The scout after a hold was accepted. Returns whether there is then a pace to tell other workers of.
    fn on_recovery(&mut self, recovery: Recovery, now: Time) -> bool;

    /// The time that is kept between calls. `has_budget` if a stated quota says how fast they may go.
    fn gap(&self, has_budget: bool, now: Time) -> Duration;

    /// The time between calls that results, for estimates and for the user.
    fn expected_gap(&self, has_budget: bool, now: Time) -> Duration {
        self.gap(has_budget, now)
    }

    /// The most calls in flight that refusals have suggested.
    fn cap(&self, now: Time) -> Option<u32>;

    /// The most calls that all the workers which share a store may have in flight.
    fn shared_cap(&self) -> Option<u32> {
        None
    }

    /// Whether the host has been given up for failing.
    fn has_given_up(&self) -> bool {
        false
    }

    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    fn save(&self, snapshot: &mut Snapshot);

    /// Takes over what an earlier run or another worker has found.
    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    fn adopt(&mut self, snapshot: &Snapshot, now: Time);

    /// Takes in what a store says of the calls that others send.
    #[cfg(feature = "redis")]
    fn hear(&mut self, heard: ScopeTally<'_>, now: Time);
}

/// The scope's calls as a new one finds them.
#[derive(Clone, Copy)]
pub(crate) struct Traffic {
    pub in_flight: u32,
    pub last_sent: Time,
    /// The end of the last hold.
    pub held_until: Time,
    /// The new call draws on a stated quota.
    pub has_budget: bool,
    /// It would be a scout.
    pub is_scouting: bool,
    /// The last hold was for as long as a refusal asked.
    pub was_wait_stated: bool,
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Unsent,
    /// It left, and its caller dropped it.
    Dropped,
    /// The network failed it.
    Failed,
    ServerError,
    /// Any other answer that is no refusal.
    Accepted,
    Refused(Cause),
}

/// What a refusal says about the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// It begins a hold that nothing explains, so calls may have come too fast or too many at once.
    Unknown,
    /// The same for a scout, which had waited out such a hold.
    ScoutTooSoon,
    /// The call was in flight when such a hold began.
    SameBurst,
    /// It begins a hold that a quota, an outage or one route explains.
    Explained,
    /// It is about that call alone, or follows from a hold that is explained.
    Incidental,
}

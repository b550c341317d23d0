//! What answers show about how a server keeps a quota. Nothing here is assumed until it has been seen.

use std::time::Duration;

use super::{
    Charge, Context, Observation,
    meter::{FIRST_TRANSIT, Meter},
    reset::Reset,
};
use crate::{
    headers::Quota,
    pace::{AnswerKind, Time},
};

/// How far a lagging count is taken to trail our calls.
const LAG: Duration = Duration::from_millis(1_250);
/// Answers quicker than this have crossed no network, so no distant counter trails them.
const MIN_LAGGING_ANSWER: Duration = Duration::from_millis(1);
/// A budget that proved wrong is spent evenly for two windows, within these bounds.
const DOUBT: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(120));
/// A lag or a stranger is remembered for this many windows.
const MEMORY_WINDOWS: u32 = 10;
const MAX_TRANSIT_DOUBLINGS: u8 = 5;
/// With more scouts refused than this, a quota does not come back bit by bit after all.
const MAX_EARLY_SCOUTS: u8 = 3;
/// Lowered this often, a quota is taken to have another user.
const STRANGER_SIGNS: u8 = 3;
/// With answers slower than this, and than a fiftieth of the window, a scout costs too much.
const SLOW_ANSWER: Duration = Duration::from_millis(250);

/// A hypothesis about the server that answers confirm or refute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) enum Belief {
    #[default]
    Untested,
    Confirmed,
    Refuted,
}

/// What answers have shown about how the server keeps this quota.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Habits {
    /// The furthest reset seen, which stands in for a window that is not stated.
    pub longest_reset: Duration,
    /// The last answer stated no reset.
    pub omits_reset: bool,
    /// The latest reset stated so far.
    pub last_reset: Time,
    /// How often the assumed transit time proved too short and was doubled.
    pub transit_doublings: u8,
    /// A call aimed at the reset arrived before it.
    pub rounds_down: bool,
    /// Spending is given back a window later.
    pub refills: Belief,
    /// It is given back bit by bit, whatever the reset says.
    pub trickles: Belief,
    /// A reset brought half the quota or more.
    pub resets_whole: bool,
    /// How often a scout was refused.
    pub early_scouts: u8,
    /// It refused with credit left; spend evenly until then.
    pub doubted_until: Time,
    /// It has stated the whole limit as remaining.
    pub misses_own_call: bool,
    /// It does not count some calls at all, as with conditional requests.
    pub ignores_calls: bool,
    /// Its count trails our calls, until then.
    pub lags_until: Time,
    /// How often its count fell by more than we spent, and until when that is remembered.
    pub stranger_signs: u8,
    pub stranger_until: Time,
}

impl Meter {
    pub fn has_stranger(&self, now: Time) -> bool {
        self.habits.stranger_signs >= STRANGER_SIGNS && now < self.habits.stranger_until
    }

    pub fn on_stranger_sign(&mut self, now: Time) {
        let (window, habits) = (self.span().window, &mut self.habits);
        habits.stranger_signs = if now < habits.stranger_until {
            habits.stranger_signs.saturating_add(1)
        } else {
            1
        };
        habits.stranger_until = now + window.saturating_mul(MEMORY_WINDOWS);
    }

    /// Whether spending that is a window old can be taken as given back.
    pub fn trusts_log(&self, context: Context<'_>) -> bool {
        let is_believed = match self.habits.refills {
            Belief::Confirmed => true,
            // With answers this slow, a test would cost much of a window.
            Belief::Untested => {
                let (usual, window) = (context.timing.usual(), self.span().window);
                usual > FIRST_TRANSIT.max(window / 4) && (self.window.is_some() || window > usual)
            }
            Belief::Refuted => false,
        };
        is_believed && self.limit.is_some() && context.share == 1 && !self.has_stranger(context.now)
    }

    /// Whether calls go by the log alone, because a scout's answer would take too much of the window.
    pub fn expects_refill(&self, context: Context<'_>) -> bool {
        context.timing.usual() > SLOW_ANSWER.max(self.span().window / 50)
            && self.trusts_log(context)
    }

    pub fn learn_window(
        &mut self,
        quota: &Quota,
        reset: Reset,
        charge: &Charge,
        seen: &Observation<'_>,
    ) {
        let wait = if quota.reset_is_absolute {
            reset.likely - seen.ticket.left
        } else {
            quota.reset_in.unwrap_or_default()
        };
        let longest = window_bound(wait.min(seen.rules.max_hold), reset.grain);
        // A scout that went by our log was this much early, so the window is this much longer.
        let known = self.habits.longest_reset;
        let was_early = charge.is_scout && self.habits.omits_reset && seen.answer.kind.is_refusal();
        self.habits.longest_reset = if was_early {
            known.saturating_add(longest).min(seen.rules.max_hold)
        } else {
            known.max(longest)
        };
    }

    /// The floor on credit if the count trails our calls. `floor` is what it would be otherwise.
    pub fn lagged_floor(
        &mut self,
        floor: i64,
        remaining: i64,
        reset: Option<Reset>,
        charge: &Charge,
        seen: &Observation<'_>,
    ) -> Option<i64> {
        let room = self.room_in_window(reset, charge, seen.now);
        let (window, habits) = (self.span().window, &mut self.habits);
        // A count that left out its own call, and then allows more than one window holds, is not keeping up.
        habits.misses_own_call |= remaining >= self.size;
        if floor > room
            && habits.misses_own_call
            && !habits.ignores_calls
            && seen.timing.usual() >= MIN_LAGGING_ANSWER
        {
            habits.lags_until = seen.now + window.saturating_mul(MEMORY_WINDOWS);
        }
        if seen.now >= habits.lags_until {
            return None;
        }
        let recent = self
            .log
            .answered_since(seen.ticket.at - LAG.min(window / 4) - seen.timing.sure_delay());
        let lagged = remaining - self.credit.in_flight() - recent;
        if floor.min(lagged) > room.saturating_add(self.size / 2) {
            (habits.ignores_calls, habits.lags_until) = (true, Time::PAST);
        }
        Some(lagged)
    }

    /// The most that can be left if nothing has been given back since the present reset was first stated.
    fn room_in_window(&mut self, stated: Option<Reset>, charge: &Charge, now: Time) -> i64 {
        let Some(stated) = stated.filter(|_| self.limit.is_some()) else {
            return i64::MAX;
        };
        if !self
            .reset
            .is_some_and(|known| now < known.earliest && known.intersect(stated).is_some())
        {
            self.window_cap = self.credit.sent.wrapping_add(self.size - charge.cost);
        }
        self.window_cap.wrapping_sub(self.credit.sent)
    }

    /// Compares what the server says around a reset with what our log expected.
    pub fn test_beliefs(
        &mut self,
        remaining: i64,
        stated: Option<Reset>,
        charge: &Charge,
        seen: &Observation<'_>,
    ) {
        let (ticket, habits) = (seen.ticket, &mut self.habits);
        if let Some((known, stated)) = self.reset.zip(stated) {
            let was_aimed =
                !charge.is_scout && ticket.at >= known.likely && ticket.at < known.latest;
            habits.rounds_down |=
                was_aimed && remaining < charge.cost && known.intersect(stated).is_some();
        }
        // A whole window passed and left next to nothing: the old one fades out instead.
        if let Some(stated) = stated {
            let (last, window) = (habits.last_reset, habits.longest_reset);
            habits.last_reset = last.max(stated.likely);
            let has_just_reset =
                stated.earliest - last > window / 2 && ticket.left - last < window / 4;
            habits.resets_whole |= has_just_reset && remaining >= self.size / 2;
            // A reset that only ever means the next unit looks the same, until one brings many.
            let is_window =
                habits.resets_whole || self.window.is_some_and(|stated| window > stated / 2);
            let is_fading = has_just_reset && is_window && remaining < self.size / 4;
            // Or the server says so: it asks for much less than the wait until its reset.
            let asked = seen
                .answer
                .signals
                .retry_after
                .filter(|_| seen.answer.kind.is_refusal() && remaining < charge.cost);
            let is_back_sooner =
                asked.is_some_and(|asked| asked < (stated.earliest - seen.now) / 2);
            if (is_fading || is_back_sooner) && habits.trickles == Belief::Untested {
                habits.trickles = Belief::Confirmed;
            }
        }
        let expected = self.scout.expected;
        if self.scout.seq != ticket.seq || self.limit.is_none() || stated.is_none() {
            return;
        }
        let found = remaining + charge.cost;
        if found < expected / 2 && expected >= self.size / 2 {
            habits.refills = Belief::Refuted;
        } else if habits.refills == Belief::Untested
            && found >= expected
            && found > (self.size / 2).max(charge.cost)
        {
            habits.refills = Belief::Confirmed;
        }
    }

    /// Whether a refusal is news about how well this quota is understood.
    fn is_surprised_by(&self, seen: &Observation<'_>) -> bool {
        !seen.is_own_fault
            && seen.answer.kind != AnswerKind::Unavailable
            && seen.ticket.seq >= self.born.seq
    }

    /// A call that was charged here was refused, whether or not the refusal states this quota.
    pub fn doubt(&mut self, charge: &Charge, seen: &Observation<'_>) {
        if seen.is_own_fault && seen.call.history.refusals >= 2 {
            self.habits.doubted_until = Time::PAST; // It was this call all along.
        } else if !charge.is_scout && self.is_surprised_by(seen) {
            self.habits.doubted_until =
                seen.now + self.span().window.saturating_mul(2).clamp(DOUBT.0, DOUBT.1);
        }
    }

    /// A call was refused because this quota was short, though we had thought otherwise.
    pub fn on_shortage(&mut self, charge: &Charge, seen: &Observation<'_>) {
        let (now, span) = (seen.now, self.span());
        if !self.is_surprised_by(seen) {
            return;
        }
        let habits = &mut self.habits;
        if !charge.is_scout {
            habits.lags_until = now + span.window.saturating_mul(MEMORY_WINDOWS);
        } else if seen.timing.usual() > span.transit {
            habits.transit_doublings = MAX_TRANSIT_DOUBLINGS.min(habits.transit_doublings + 1);
        } else {
            (habits.early_scouts, habits.refills) =
                (habits.early_scouts.saturating_add(1), Belief::Refuted);
            if habits.early_scouts > MAX_EARLY_SCOUTS {
                habits.trickles = Belief::Refuted;
            }
        }
    }
}

/// The longest that a window can be if `wait` is all of it. Servers that round to seconds have windows of seconds.
fn window_bound(wait: Duration, grain: Duration) -> Duration {
    let bound = wait.saturating_add(grain);
    if grain.as_secs() > 0 {
        Duration::from_secs(bound.as_secs())
    } else {
        bound
    }
}

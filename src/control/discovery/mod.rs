//! The limits of a host that does not state them: which refusals are evidence for which guess, and the waits that
//! follow from the guesses.

mod crawler;
#[cfg(feature = "redis")]
pub(super) mod shared;

use std::time::Duration;

use super::{
    cap::Cap,
    crawl::Crawl,
    cycle::{Cycles, Recovery},
    pace::Pace,
    slow_start::SlowStart,
};
use crate::{
    base::{Mark, Time, Trial},
    model::{Context, Part, Permit, Reason, Rules, Wait, snapshot::Snapshot},
};

/// Timers fire late. This much lateness is made up for, so that it does not add up from call to call.
const CATCH_UP: Duration = Duration::from_millis(2);
/// However often a cap was confirmed, calls that stay open for longer than this are tested again.
const MAX_SILENCE: Duration = Duration::from_secs(60);

/// One refusal seldom takes this many times as long as another.
const REFUSAL_TIMES: u32 = 3;

#[derive(Clone, Debug, Default)]
pub(crate) struct Discovery {
    slow_start: SlowStart,
    cap: Cap,
    cycles: Cycles,
    pace: Option<Pace>,
    crawl: Crawl,
    /// When the pace or the crawler's gap allows the next call.
    next_slot: Time,
    last_sent: Time,
    /// When a call last left or was answered.
    last_active: Time,
    /// Since when calls have been in flight with no answer, and no call has gone to test that silence.
    silent_since: Time,
    /// How long we have been idle, which counts only if a store then says that the others were too.
    unconfirmed_idle: Duration,
    /// How long the last refusal took to come.
    refusal_took: Duration,
}

/// The host's calls as a new one finds them.
#[derive(Clone, Copy)]
pub(crate) struct Traffic {
    pub in_flight: u32,
    /// The new call draws on a stated quota.
    pub has_budget: bool,
    /// It would be a scout.
    pub is_scouting: bool,
    /// It is thought to be refused for a reason of its own.
    pub is_to_blame: bool,
}

/// What the guesses say of a call that goes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Leave {
    /// It goes although a guess caps the calls in flight below that.
    pub is_over_cap: bool,
    /// The least time between the previous departure and its own.
    pub gap: Duration,
}

impl Discovery {
    fn live_pace(&self, now: Time) -> Option<&Pace> {
        self.pace.as_ref().filter(|pace| !pace.has_ended(now))
    }

    /// A crawler's cap is its policy, and does not fade.
    pub fn cap(&self, rules: &Rules, now: Time) -> Option<u32> {
        self.cap
            .get()
            .filter(|_| rules.crawler || !self.cap.has_faded(now))
    }

    /// The present time between calls: the crawler's gap, the guessed pace's, or zero.
    pub fn gap(&self, has_budget: bool, rules: &Rules, now: Time) -> Duration {
        match self.live_pace(now) {
            _ if self.keeps_crawl_gap(has_budget, rules) => self.crawl.gap(),
            Some(pace) => pace.gap(),
            None => Duration::ZERO,
        }
    }

    /// The most calls that this worker may have in flight.
    pub fn width(&self, has_budget: bool, context: Context<'_>) -> u32 {
        let width = match self.cap(context.rules, context.now) {
            // After a hold the cap is approached from below, since the limit may have barely begun to refill.
            Some(cap) => cap.min(self.slow_start.width_from(2)),
            None if has_budget || context.rules.starts_at_full_speed => u32::MAX,
            None => self.slow_start.width(),
        };
        width.div_ceil(context.share)
    }

    pub fn check(&self, traffic: Traffic, context: Context<'_>, wait: &mut Wait) {
        let Context { rules, now, .. } = context;
        // Calls that outlast a hold may be long polls, so the scout after it tests a new cap at once.
        let is_test = traffic.is_scouting && !self.cap.is_confirmed() && !rules.crawler;
        if traffic.in_flight >= self.width(traffic.has_budget, context) && !is_test {
            // After a silence one more call goes, to test whether the calls in flight compete with it at all.
            let trial = self.cap.trial().filter(|_| self.cap(rules, now).is_some());
            let trial = trial.unwrap_or(Trial::begin(now));
            let silence =
                (context.timing.scout_interval() * (1 << trial.confirmations())).min(MAX_SILENCE);
            wait.by_guess(
                self.silent_since + silence,
                self.silent_since,
                trial,
                Reason::Concurrency,
                Part::Scope,
            );
        }
        if self.pace.is_none() && traffic.in_flight > 0 && self.cycles.is_near_last_refusal() {
            // Each call waits until a refusal of the one before it would have come. It does not wait for that call's
            // answer, which may be a long poll's.
            let patience = self.refusal_took.saturating_mul(REFUSAL_TIMES);
            let heard = self.last_sent + patience.min(context.timing.scout_interval());
            wait.untested(heard, Reason::Concurrency, Part::Scope);
        }
        if context.store_decides {
            return;
        }
        if self.keeps_crawl_gap(traffic.has_budget, rules) {
            wait.firm(self.next_slot, Reason::Pace, Part::Scope);
        } else if let Some(pace) = self.live_pace(now) {
            // A pace that is a little too fast can refuse one call again and again, so such a call tries after a longer gap.
            let longer = if traffic.is_to_blame {
                pace.gap()
            } else {
                Duration::ZERO
            };
            wait.by_guess(
                self.next_slot + longer,
                self.last_sent,
                pace.trial(),
                Reason::Pace,
                Part::Scope,
            );
        }
    }

    /// `held_until` tells time spent under a hold from time spent idle.
    pub fn on_send(&mut self, traffic: Traffic, held_until: Time, context: Context<'_>) -> Leave {
        let Context {
            rules, share, now, ..
        } = context;
        let mut leave = Leave::default();
        self.forget_what_has_ended(rules, now);
        if traffic.in_flight == 0 {
            let idle = now - self.last_active.max(held_until).max(self.next_slot);
            match context.store_decides {
                true => self.unconfirmed_idle += idle,
                false => self.cycles.on_idle(idle),
            }
        } else if traffic.in_flight >= self.width(traffic.has_budget, context) {
            self.slow_start.on_silence(traffic.in_flight);
            leave.is_over_cap = true;
        }
        if traffic.in_flight == 0 || leave.is_over_cap {
            self.silent_since = now;
        }
        self.cycles.on_send(1);
        if self.keeps_crawl_gap(traffic.has_budget, rules) {
            let gap = self.crawl.gap();
            self.next_slot = now + gap * share;
            leave.gap = gap - gap / 10;
        } else if let Some(pace) = &mut self.pace {
            let was_kept = now - self.next_slot <= CATCH_UP.max(pace.gap() / 2);
            if was_kept && !context.store_decides {
                pace.on_kept(now - self.last_sent.max(held_until));
            }
            let gap = pace.gap().saturating_mul(share);
            let is_on_time = self.next_slot <= now && now - self.next_slot <= CATCH_UP;
            // A call that goes before its slot is a test, and must not be sent back as it departs.
            if self.next_slot <= now {
                leave.gap = (gap / 2).saturating_sub(CATCH_UP);
            }
            self.next_slot = if is_on_time { self.next_slot } else { now } + gap;
        }
        self.last_sent = now;
        self.last_active = now;
        leave
    }

    fn forget_what_has_ended(&mut self, rules: &Rules, now: Time) {
        if self.pace.is_some() && self.live_pace(now).is_none() {
            self.pace = None;
            self.next_slot = Time::PAST;
        }
        if !rules.crawler && self.cap.has_faded(now) {
            self.cap.end();
            self.slow_start.restart();
        }
    }

    /// An admitted call never left. `was_latest` if no other has been admitted since.
    pub fn on_refund(&mut self, permit: &Permit, was_latest: bool) {
        self.cycles.on_not_accepted();
        if was_latest {
            self.next_slot = self.next_slot.min(permit.admitted);
        }
    }

    /// Any answer but a refusal. `in_flight` includes the call.
    pub fn on_accepted(&mut self, permit: &Permit, in_flight: u32, rules: &Rules, now: Time) {
        self.last_active = now;
        self.silent_since = now;
        self.slow_start.on_accepted(now - permit.departed);
        if !rules.crawler {
            self.cap.on_accepted(permit.level, in_flight);
            if permit.is_over_cap {
                self.cap.on_refuted(permit.level);
                self.slow_start.widen_to(permit.level);
            }
        }
    }

    /// Any refusal, whatever it shows.
    pub fn on_refusal(&mut self, permit: &Permit, now: Time) {
        self.refusal_took = now - permit.departed;
        self.last_active = now;
        self.silent_since = now;
        self.cycles.on_not_accepted();
    }

    /// A hold began that a quota, an outage or one route explains.
    pub fn on_explained_hold(&mut self) {
        self.cycles.discard();
    }

    /// The first of a burst of refusals that nothing explains. `in_flight` includes the call.
    pub fn on_new_burst(&mut self, permit: &Permit, in_flight: u32, is_scout: bool, now: Time) {
        let was_crowded = self.cap.was_crowded(permit.level) || permit.is_over_cap;
        let refused = Mark {
            seq: permit.seq_in_scope,
            at: permit.admitted,
        };
        self.cycles.on_burst(refused, was_crowded);
        self.cap.on_refused(permit.level);
        if !is_scout && was_crowded || permit.is_over_cap {
            self.halve(permit.level, in_flight, now);
        }
    }

    /// Another refusal of the same burst, of a call that left with `level` in flight. Both counts include the call.
    pub fn on_same_burst(&mut self, level: u32, in_flight: u32, now: Time) {
        let is_second = self.cycles.on_same_burst() == 2;
        if is_second && self.cap.get().is_none_or(|cap| cap >= level) {
            self.halve(level, in_flight, now);
        }
        self.cap.on_same_burst(level);
    }

    fn halve(&mut self, level: u32, in_flight: u32, now: Time) {
        // Where a pace is kept, it is the likelier cause, unless a cap has been confirmed. The cap then grows back
        // unchecked.
        let may_be_cap = self.pace.is_none() || self.cap.is_confirmed();
        if !(may_be_cap && self.cap.on_ceiling_refused(level, now)) {
            self.cap
                .on_burst(may_be_cap.then_some(level), level.max(in_flight), now);
            self.slow_start.restart();
        }
    }

    /// The scout after a hold was accepted. `held_from` is the number, within the scope, of the first attempt that
    /// the hold kept back. Returns whether the pace has changed.
    pub fn on_recovery(
        &mut self,
        scout: &Permit,
        held_until: Time,
        held_from: u64,
        now: Time,
    ) -> bool {
        match self.cap.get() {
            Some(_) if self.cycles.is_isolated(held_from) => {
                self.cap.on_isolated();
                self.slow_start.skip();
            }
            // One refusal does not suggest a limit that must refill, so the start need not begin yet again.
            Some(_) if self.cycles.is_single() && self.pace.is_none() => {}
            Some(_) if !self.cap.is_confirmed() || self.pace.is_some() => self.slow_start.restart(),
            _ => {}
        }
        let recovery = Recovery {
            held_until,
            scouted: scout.admitted,
            held_from,
            is_paced: self.pace.is_some(),
        };
        let cycle = self.cycles.on_recovery(recovery);
        match (cycle, &mut self.pace) {
            (Some(cycle), Some(pace)) => pace.on_cycle(cycle, now),
            // Under a confirmed cap, single refusals are the cap's.
            (Some(cycle), None) if !(cycle.is_weak && self.cap.is_confirmed()) => {
                self.pace = Pace::new(cycle, now)
            }
            _ => {}
        }
        if let Some(pace) = self.live_pace(now) {
            self.next_slot = self.next_slot.max(scout.admitted + pace.gap());
        }
        cycle.is_some() && self.pace.is_some()
    }

    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub fn save(&self, snapshot: &mut Snapshot, rules: &Rules) {
        snapshot.pace = (self.pace.as_ref()).map(|pace| (pace.measured_gap(), Some(pace.trial())));
        snapshot.rise = self.pace.as_ref().map(|pace| pace.rise);
        snapshot.crawl_gap = rules.crawler.then(|| self.crawl.gap());
    }

    /// A crawler takes over only a crawler's gap, and any other policy only a discovered pace. That replaces ours if it
    /// comes from a worker with which we keep one pace.
    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub fn adopt(&mut self, snapshot: &Snapshot, rules: &Rules, now: Time) {
        if let Some((gap, trial)) = snapshot.pace.filter(|_| !rules.crawler) {
            let mut pace = Pace::adopted(gap, trial, now);
            match snapshot.rise {
                Some(rise) => {
                    pace.rise = rise;
                    self.pace = Some(pace)
                }
                None => _ = self.pace.get_or_insert(pace),
            }
        }
        if let Some(gap) = snapshot.crawl_gap {
            self.crawl.adopt(gap);
        }
    }
}

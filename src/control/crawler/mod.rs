//! The controller of `Policy::crawler`, which slows down before a site has to refuse.
//!
//! It sets a gap and a number of calls in flight by how the site answers. Choosing this policy asks for caution, so these are not
//! treated as guesses: they are never tested and do not fade. If a site refuses all the same, the crawler finds its pace as any client does.

mod failures;

use std::time::Duration;

use self::failures::Failures;
#[cfg(feature = "redis")]
use super::pace::ScopeTally;
use super::{
    controller::{Cause, Controller, Outcome, Recovery, Traffic},
    pace::PaceFinder,
};
use crate::{
    base::Time,
    model::{Call, Context, Denial, Part, Permit, Reason, Wait, snapshot::Snapshot},
};

const FIRST_GAP: Duration = Duration::from_secs(2);
const MIN_GAP: Duration = Duration::from_millis(200);
const MAX_GAP: Duration = Duration::from_secs(8);
/// The calls in flight are kept to as many as the site could answer in this time, if it answered one after another. So a site
/// that takes over a second has one call at a time, which is what Scrapy's AutoThrottle aims for.
const MAX_BACKLOG: Duration = Duration::from_secs(2);
/// When a site has answered nothing for this long, its calls in flight count as failed, and no longer keep others back.
const OVERDUE: Duration = Duration::from_secs(60);
/// An attempt that is dropped after this many times the usual answer has timed out. A shorter one may have spent most of its
/// caller's patience in our own queue.
const TIMEOUT_IN_ANSWERS: u32 = 3;

#[derive(Debug)]
pub(super) struct Crawler {
    gap: Duration,
    /// When the gap allows the next call.
    next_slot: Time,
    /// Half the calls that were in flight at the last refusal.
    cap: Option<u32>,
    /// How long answers take. It rises at once and falls slowly, so that a few quick pages do not hide the slow ones.
    answer_time: Duration,
    /// When a call last left or was answered, and since when calls have been in flight with no answer.
    last_active: Time,
    silent_since: Time,
    /// The calls in flight that are [`OVERDUE`].
    overdue: u32,
    failures: Failures,
    pace: PaceFinder,
}

impl Default for Crawler {
    fn default() -> Crawler {
        Crawler {
            gap: FIRST_GAP,
            next_slot: Time::PAST,
            cap: None,
            answer_time: MAX_BACKLOG,
            last_active: Time::PAST,
            silent_since: Time::PAST,
            overdue: 0,
            failures: Failures::default(),
            pace: PaceFinder::default(),
        }
    }
}

impl Crawler {
    /// A stated budget overrules the gap, except from the second failure in a row.
    fn keeps_gap(&self, has_budget: bool) -> bool {
        !has_budget || self.failures.are_more_than_one_page()
    }

    /// The most calls that may be in flight. `silence` is how long those that are have gone without any answer, which shows that
    /// the site has slowed before a slow answer does.
    fn width(&self, silence: Duration) -> u32 {
        let width = MAX_BACKLOG.div_duration_f64(self.answer_time.max(silence)) as u32;
        width
            .min(self.cap.unwrap_or(width))
            .max(1)
            .saturating_add(self.overdue)
    }

    fn gap_by_answer_time(&self) -> Duration {
        self.answer_time / self.width(Duration::ZERO)
    }

    fn slow_down(&mut self, permit: &Permit) {
        self.gap = (self.gap * 2).min(MAX_GAP);
        self.next_slot = self.next_slot.max(permit.departed + self.gap);
    }

    fn on_failure(&mut self, permit: &Permit, next_seq: u64, took: Duration) {
        // Error pages are quick, so a failure never makes the site seem faster.
        self.answer_time = self.answer_time.max(took);
        if self.failures.on_failure(permit, next_seq) {
            self.slow_down(permit);
        }
    }
}

impl Controller for Crawler {
    fn check(
        &self,
        call: &Call,
        traffic: Traffic,
        context: Context<'_>,
        wait: &mut Wait,
    ) -> Result<(), Denial> {
        if self.failures.has_given_up(call.member) {
            return Err(Denial::Failing);
        }
        if traffic.in_flight >= self.width(context.now - self.silent_since) {
            wait.soft(self.last_active + OVERDUE, Reason::Concurrency, Part::Scope);
        }
        if self.keeps_gap(traffic.has_budget) && !context.store_decides {
            wait.firm(self.next_slot, Reason::Pace, Part::Scope);
        }
        self.pace.check(call, traffic, context, wait);
        Ok(())
    }

    fn on_send(&mut self, permit: &mut Permit, traffic: Traffic, context: Context<'_>) {
        let now = context.now;
        self.overdue = self.overdue.min(traffic.in_flight);
        if traffic.in_flight > self.overdue && now - self.last_active >= OVERDUE {
            self.overdue = traffic.in_flight;
            self.failures.on_silence(permit);
        }
        if traffic.in_flight == 0 {
            self.silent_since = now;
        }
        self.last_active = now;
        // A wait for the gap is no idle time.
        let held_until = traffic.held_until.max(self.next_slot);
        permit.gap = permit.gap.max(self.pace.on_send(
            Traffic {
                held_until,
                ..traffic
            },
            context,
        ));
        if self.keeps_gap(traffic.has_budget) {
            self.next_slot = now + self.gap * context.share;
            permit.gap = permit.gap.max(self.gap - self.gap / 10);
        }
    }

    fn on_end(
        &mut self,
        permit: &Permit,
        outcome: Outcome,
        in_flight: u32,
        next_seq: u64,
        context: Context<'_>,
    ) {
        let (now, took) = (context.now, context.now - permit.departed);
        self.overdue = self.overdue.saturating_sub((took >= OVERDUE).into());
        self.pace.on_end(permit, outcome, false, now);
        if matches!(
            outcome,
            Outcome::Accepted | Outcome::ServerError | Outcome::Refused(_)
        ) {
            (self.last_active, self.silent_since) = (now, now);
        }
        match outcome {
            Outcome::Unsent if permit.seq + 1 == next_seq => {
                self.next_slot = self.next_slot.min(permit.admitted)
            }
            Outcome::Accepted => {
                self.failures.on_sound_answer(permit.member);
                self.gap = (self.gap - self.gap / 10).max(MIN_GAP);
                self.answer_time =
                    took.max(self.answer_time - self.answer_time.saturating_sub(took) / 4);
            }
            Outcome::ServerError | Outcome::Failed => self.on_failure(permit, next_seq, took),
            Outcome::Dropped => {
                // A timeout above the layer shows only as a dropped attempt.
                if took
                    >= MAX_BACKLOG.max(context.timing.usual().saturating_mul(TIMEOUT_IN_ANSWERS))
                {
                    self.on_failure(permit, next_seq, took);
                }
                // The site goes on working on the call.
                self.next_slot = self
                    .next_slot
                    .max(permit.departed + self.gap_by_answer_time());
            }
            // While scouts are refused, the hold's own backoff grows.
            Outcome::Refused(Cause::Unknown | Cause::Explained) => {
                self.slow_down(permit);
                self.cap = Some((permit.level.max(in_flight) / 2).max(1));
            }
            Outcome::Unsent | Outcome::Refused(_) => {}
        }
    }

    fn on_recovery(&mut self, recovery: Recovery, now: Time) -> bool {
        self.pace.on_recovery(recovery, false, now)
    }

    fn gap(&self, has_budget: bool, now: Time) -> Duration {
        self.pace
            .gap(now)
            .max(self.gap * u32::from(self.keeps_gap(has_budget)))
    }

    fn expected_gap(&self, has_budget: bool, now: Time) -> Duration {
        self.gap(has_budget, now)
            .max(self.gap_by_answer_time() * u32::from(!has_budget))
    }

    fn cap(&self, _: Time) -> Option<u32> {
        self.cap
    }

    fn shared_cap(&self) -> Option<u32> {
        Some(self.width(Duration::ZERO))
    }

    fn has_given_up(&self) -> bool {
        self.failures.has_given_up(None)
    }

    fn save(&self, snapshot: &mut Snapshot) {
        snapshot.crawl_gap = Some(self.gap);
        self.pace.save(snapshot);
    }

    fn adopt(&mut self, snapshot: &Snapshot, now: Time) {
        self.pace.adopt(snapshot, now);
        self.gap = snapshot
            .crawl_gap
            .map_or(self.gap, |gap| gap.clamp(MIN_GAP, MAX_GAP));
    }

    #[cfg(feature = "redis")]
    fn hear(&mut self, heard: ScopeTally<'_>, now: Time) {
        self.pace.hear(heard, now);
    }
}

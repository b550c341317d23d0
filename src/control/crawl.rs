//! A crawler's manners: the gap between calls, how many may be in flight, and when a site is given up for failing.
//! They are the user's policy. Unlike guesses they never fade, and no call is sent to try them.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    base::{Id, Time},
    model::Permit,
};

const FIRST_GAP: Duration = Duration::from_secs(2);
const MIN_GAP: Duration = Duration::from_millis(200);
const MAX_GAP: Duration = Duration::from_secs(8);
/// The calls in flight are kept to as many as the site could answer in this time, if it answered one after another. So
/// a site that takes over a second has one call at a time, which is what Scrapy's AutoThrottle aims for.
const MAX_BACKLOG: Duration = Duration::from_secs(2);
/// When a site has answered nothing for this long, its calls in flight count as failed, and no longer keep others back.
pub(super) const OVERDUE: Duration = Duration::from_secs(60);
/// At the longest gap this many failures take over two minutes, which outlasts a site's restart.
const GIVE_UP_FAILURES: u32 = 20;
/// Past this many failing members of a group, one of them starts afresh.
const MAX_FAILING_MEMBERS: usize = 10_000;
/// An attempt that is dropped after this many times the usual answer has timed out.
const TIMEOUT_IN_ANSWERS: u32 = 3;

#[derive(Clone, Debug)]
pub(super) struct Crawl {
    gap: Duration,
    /// Which of the last eight attempts failed, one bit each.
    recent_failures: u8,
    /// How long answers take. It rises at once and falls slowly, so that a few quick pages do not hide the slow ones.
    answer_time: Duration,
    /// The calls in flight that are [`OVERDUE`].
    overdue: u32,
    /// Failures since the last sound answer. Calls that were in flight together count once, and so do the retries of one.
    failures_in_a_row: u32,
    /// The same for each member of a group, since one can be down alone. A host that is no group is its own member, `None`.
    failures_by_member: BTreeMap<Option<Id>, u32>,
    /// The host's next sequence number when the last failure was counted. Calls with a lower one were in flight
    /// together with that call.
    counted_through: u64,
}

impl Default for Crawl {
    fn default() -> Crawl {
        Crawl {
            gap: FIRST_GAP,
            recent_failures: 0,
            answer_time: MAX_BACKLOG,
            overdue: 0,
            failures_in_a_row: 0,
            failures_by_member: BTreeMap::new(),
            counted_through: 0,
        }
    }
}

impl Crawl {
    pub fn gap(&self) -> Duration {
        self.gap
    }

    /// A stated budget overrules the gap, except from the second failure in a row.
    pub fn keeps_gap(&self, has_budget: bool) -> bool {
        let is_more_than_one_page = self.failures_in_a_row > 1;
        !has_budget || is_more_than_one_page
    }

    pub fn answer_time(&self) -> Duration {
        self.answer_time
    }

    /// The most calls that may be in flight. `silence` is how long those that are have gone without any answer, which
    /// shows that the site has slowed before a slow answer does.
    pub fn width(&self, silence: Duration) -> u32 {
        let width = MAX_BACKLOG.div_duration_f64(self.answer_time.max(silence)) as u32;
        width.max(1).saturating_add(self.overdue)
    }

    pub fn has_given_up(&self, member: Option<Id>) -> bool {
        self.failures_by_member.get(&member) >= Some(&GIVE_UP_FAILURES)
    }

    fn count_against(&mut self, member: Option<Id>) {
        if self.failures_by_member.len() >= MAX_FAILING_MEMBERS
            && !self.failures_by_member.contains_key(&member)
        {
            self.failures_by_member.pop_first();
        }
        let failures = self.failures_by_member.entry(member).or_default();
        *failures = failures.saturating_add(1);
    }

    /// A call goes beside those `in_flight`. The site has neither been called nor answered for the time of `silence`.
    pub fn on_send(&mut self, permit: &Permit, in_flight: u32, silence: Duration) {
        self.overdue = self.overdue.min(in_flight);
        if in_flight > self.overdue && silence >= OVERDUE {
            self.overdue = in_flight;
            self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
            self.count_against(permit.member);
            self.counted_through = permit.seq;
        }
    }

    /// An attempt is no longer in flight, for whatever reason.
    pub fn on_landed(&mut self, permit: &Permit, now: Time) {
        let was_overdue = now - permit.departed >= OVERDUE;
        self.overdue = self.overdue.saturating_sub(was_overdue.into());
    }

    /// Whether an attempt that its caller dropped after this long is taken to have timed out. A shorter one may
    /// have spent most of its caller's patience in our own queue.
    pub fn has_timed_out(took: Duration, usual: Duration) -> bool {
        took >= MAX_BACKLOG.max(usual.saturating_mul(TIMEOUT_IN_ANSWERS))
    }

    /// Any answer but a refusal or a 5xx.
    pub fn on_sound_answer(&mut self, member: Option<Id>, took: Duration) {
        self.failures_by_member.remove(&member);
        self.gap = (self.gap - self.gap / 10).max(MIN_GAP);
        self.recent_failures <<= 1;
        self.failures_in_a_row = 0;
        self.answer_time = took.max(self.answer_time - self.answer_time.saturating_sub(took) / 4);
    }

    /// A 5xx, a lost connection or a timeout. Returns whether the site is in trouble: one failure is only a broken page,
    /// but a second soon after is more.
    pub fn on_failure(&mut self, permit: &Permit, next_seq: u64, now: Time) -> bool {
        // Error pages are quick, so a failure never makes the site seem faster.
        self.answer_time = self.answer_time.max(now - permit.departed);
        if permit.seq < self.counted_through {
            return false;
        }
        self.counted_through = next_seq;
        let is_same_page = permit.has_failed_before && self.failures_in_a_row <= 1;
        let is_same_member =
            self.failures_by_member.contains_key(&permit.member) && self.failures_in_a_row == 0;
        if !permit.has_failed_before {
            self.count_against(permit.member);
        }
        // What is known to be broken, while the rest answers, says nothing more about the whole.
        if is_same_page || is_same_member {
            return false;
        }
        let is_in_trouble = self.recent_failures != 0;
        self.recent_failures = self.recent_failures << 1 | 1;
        self.failures_in_a_row = self
            .failures_in_a_row
            .saturating_add((!permit.has_failed_before).into());
        is_in_trouble
    }

    pub fn slow_down(&mut self) {
        self.gap = (self.gap * 2).min(MAX_GAP);
    }

    /// Takes over the gap of an earlier run or another worker.
    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub fn adopt(&mut self, gap: Duration) {
        self.gap = gap.clamp(MIN_GAP, MAX_GAP);
    }
}

//! How a crawler's manners, which `crawl` keeps, bear on the host's calls.

use std::time::Duration;

use crate::{
    base::Time,
    control::{
        Discovery,
        crawl::{Crawl, OVERDUE},
    },
    model::{Call, Denial, Part, Permit, Reason, Rules, Wait},
};

impl Discovery {
    pub(super) fn keeps_crawl_gap(&self, has_budget: bool, rules: &Rules) -> bool {
        rules.crawler && self.crawl.keeps_gap(has_budget)
    }

    /// The most calls that a crawler may have in flight, while it has `in_flight`.
    pub fn crawl_width(&self, in_flight: u32, now: Time) -> u32 {
        self.crawl.width(match in_flight {
            0 => Duration::ZERO,
            _ => now - self.silent_since,
        })
    }

    /// The time between a crawler's calls that follows from how long answers take.
    pub fn gap_by_answer_time(&self) -> Duration {
        self.crawl.answer_time() / self.crawl.width(Duration::ZERO)
    }

    pub fn has_given_up_failing(&self, rules: &Rules) -> bool {
        rules.crawler && self.crawl.has_given_up(None)
    }

    pub fn check_crawler(
        &self,
        call: &Call,
        in_flight: u32,
        now: Time,
        wait: &mut Wait,
    ) -> Result<(), Denial> {
        if self.crawl.has_given_up(call.member) {
            return Err(Denial::Failing);
        }
        if in_flight >= self.crawl_width(in_flight, now) {
            wait.soft(self.last_active + OVERDUE, Reason::Concurrency, Part::Scope);
        }
        Ok(())
    }

    pub fn on_crawler_send(&mut self, permit: &Permit, in_flight: u32) {
        self.crawl
            .on_send(permit, in_flight, permit.admitted - self.last_active);
    }

    pub fn on_landed(&mut self, permit: &Permit, now: Time) {
        self.crawl.on_landed(permit, now);
    }

    pub fn on_crawler_answered(&mut self, permit: &Permit, now: Time) {
        self.crawl
            .on_sound_answer(permit.member, now - permit.departed);
    }

    /// `next_seq` is the host's next sequence number.
    pub fn on_crawler_failed(&mut self, permit: &Permit, next_seq: u64, now: Time) {
        if self.crawl.on_failure(permit, next_seq, now) {
            self.slow_down_crawler(permit);
        }
    }

    /// A timeout above the layer shows only as a dropped attempt. `usual` is how long accepted answers take.
    pub fn on_crawler_dropped(
        &mut self,
        permit: &Permit,
        next_seq: u64,
        usual: Duration,
        now: Time,
    ) {
        if Crawl::has_timed_out(now - permit.departed, usual) {
            self.on_crawler_failed(permit, next_seq, now);
        }
        // The site goes on working on the call.
        self.next_slot = self
            .next_slot
            .max(permit.departed + self.gap_by_answer_time());
    }

    /// A crawler was refused, for whatever reason. `in_flight` includes the call.
    pub fn on_crawler_refused(
        &mut self,
        permit: &Permit,
        in_flight: u32,
        is_scout: bool,
        now: Time,
    ) {
        self.slow_down_crawler(permit);
        if !is_scout {
            self.halve(permit.level, in_flight, now);
        }
    }

    fn slow_down_crawler(&mut self, permit: &Permit) {
        self.crawl.slow_down();
        self.next_slot = self.next_slot.max(permit.departed + self.crawl.gap());
    }
}

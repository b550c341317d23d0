//! A host's state as figures to show.

use std::time::Duration;

use super::State;
use crate::{
    base::{Time, amount},
    model::{QuotaView, Rules},
};

impl State {
    pub fn quotas(&self, rules: &Rules, now: Time) -> impl Iterator<Item = QuotaView> {
        let written = rules
            .limits
            .iter()
            .enumerate()
            .map(move |(at, limit)| QuotaView {
                unit: limit.unit,
                bucket: None,
                limit: Some(limit.count),
                remaining: None,
                credit: (amount(limit.count) - self.written.used(limit, now))
                    .max(0)
                    .unsigned_abs(),
                reset_in: None,
                window: Some(limit.per),
                held_for: Duration::ZERO,
                written: Some(at),
            });
        self.budget.view(now).chain(written)
    }

    /// The time between calls that is kept whatever the quotas allow.
    pub fn gap(&self, rules: &Rules, now: Time) -> Duration {
        let has_budget = self.budget.is_stated();
        let gap = self
            .least_gap(rules)
            .max(self.discovery.gap(has_budget, rules, now));
        match rules.crawler && !has_budget {
            true => gap.max(self.discovery.gap_by_answer_time()),
            false => gap,
        }
    }

    pub fn concurrency_cap(&self, rules: &Rules, now: Time) -> Option<u32> {
        self.discovery
            .cap(rules, now)
            .into_iter()
            .chain(rules.max_concurrency)
            .min()
    }

    /// How many ordinary calls the lowest stated quota has credit for.
    pub fn calls_in_credit(&self) -> Option<i64> {
        self.budget.calls_in_credit()
    }

    pub fn gave_up(&self, rules: &Rules) -> bool {
        self.hold.gave_up(rules.patient) || self.discovery.has_given_up_failing(rules)
    }
}

//! Guesses at a pace and a cap that go by a whole fleet's calls.

use std::time::Duration;

use crate::{
    base::Time,
    control::{Discovery, Traffic},
    model::{Context, News, Rules, snapshot},
};

/// More calls than this in one piece of news change a guess no further.
const MAX_CALLS: u32 = 1 << 16;

impl Discovery {
    /// Whether each call depends on when the one before it left.
    pub fn goes_singly(&self, has_budget: bool, context: Context<'_>) -> bool {
        !self.gap(has_budget, context.rules, context.now).is_zero()
            || self.cycles.is_near_last_refusal()
    }

    /// Another worker sent these calls.
    pub fn hear_sends(
        &mut self,
        calls: u32,
        mut traffic: Traffic,
        held_until: Time,
        context: Context<'_>,
    ) {
        for _ in 0..calls.min(MAX_CALLS) {
            self.on_send(traffic, held_until, context);
            traffic.in_flight += 1;
        }
    }

    /// Another worker's guesses, which have its latest answers in them.
    pub fn hear_guesses(&mut self, guesses: &snapshot::Guesses, rules: &Rules) {
        let next_slot = self.next_slot.max(guesses.next_slot);
        self.restore(guesses, self.last_sent, rules);
        self.next_slot = next_slot;
    }

    /// Another worker's answers. Its refusals are of the present burst if the host `is_held`.
    pub fn hear_answers(
        &mut self,
        news: &News,
        is_held: bool,
        in_flight: u32,
        rules: &Rules,
        now: Time,
    ) {
        let level = in_flight.max(1);
        if news.accepted > 0 || news.refused > 0 {
            self.last_active = self.last_active.max(now);
            self.silent_since = self.silent_since.max(now);
        }
        for _ in 0..news.accepted.min(MAX_CALLS) {
            self.slow_start.on_accepted(Duration::ZERO);
            if !rules.crawler {
                self.cap.on_accepted(level, level);
            }
        }
        for _ in 0..news.refused.saturating_add(news.unsent).min(MAX_CALLS) {
            self.cycles.on_not_accepted();
        }
        if is_held {
            (0..news.refused.min(MAX_CALLS)).for_each(|_| self.on_same_burst(level, level, now));
        }
    }
}

//! Finding the limits of a host that does not state them.

mod crowd;
mod probe;
mod rate;

use std::time::Duration;

use self::{crowd::Crowd, probe::Probe, rate::Rate};
use super::{Reason, Rules, Ticket, Time, Wait, wait::WHOLE_HOST};

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Discovery {
    crowd: Crowd,
    rate: Rate,
    probe: Probe,
    /// When the discovered pace allows the next call.
    next: Time,
    /// When a call last left or was answered.
    active: Time,
}

/// The host as a call finds it.
#[derive(Clone, Copy)]
pub(super) struct Traffic {
    pub in_flight: u32,
    /// The call draws on a stated quota.
    pub has_budget: bool,
    pub scout_interval: Duration,
    /// The number of workers that each pace themselves.
    pub share: u32,
}

/// Timers fire late; this much lateness is made up for so that it does not add up.
const CATCH_UP: Duration = Duration::from_millis(2);

impl Discovery {
    /// The time between calls that was found to be safe.
    pub fn gap(&self, has_budget: bool, rules: &Rules) -> Duration {
        if rules.crawler && !has_budget {
            self.probe.gap
        } else {
            self.rate.gap()
        }
    }

    fn cap(&self, traffic: Traffic) -> u32 {
        let cap = self.crowd.cap(traffic.has_budget);
        if self.rate.is_near_last_refusal() {
            1
        } else {
            cap.div_ceil(traffic.share)
        }
    }

    pub fn check(&self, traffic: Traffic, rules: &Rules, wait: &mut Wait) {
        if traffic.in_flight >= self.cap(traffic) {
            wait.soft(
                self.active + traffic.scout_interval,
                Reason::Concurrency,
                WHOLE_HOST,
            );
        }
        if !(rules.crawler && traffic.has_budget) {
            wait.firm(self.next, Reason::Pace, WHOLE_HOST);
        }
    }

    /// `held_until` tells time spent under a hold from time spent idle.
    pub fn on_send(
        &mut self,
        ticket: &mut Ticket,
        traffic: Traffic,
        held_until: Time,
        rules: &Rules,
    ) {
        let now = ticket.at;
        if traffic.in_flight == 0 {
            self.rate
                .on_idle(now - self.active.max(held_until).max(self.next));
        } else if traffic.in_flight >= self.crowd.cap(traffic.has_budget) {
            self.crowd.on_silence();
        }
        self.rate.on_send();
        self.active = now;
        if rules.crawler && !traffic.has_budget {
            self.next = now + self.probe.gap * traffic.share;
            ticket.gap = ticket.gap.max(self.probe.gap - self.probe.gap / 10);
        } else if self.rate.is_paced() {
            let gap = self.rate.gap().saturating_mul(traffic.share);
            self.next = if now - self.next > CATCH_UP {
                now
            } else {
                self.next
            } + gap;
            ticket.gap = ticket.gap.max((gap / 2).saturating_sub(CATCH_UP));
        }
    }

    pub fn on_refund(&mut self, ticket: &Ticket, was_latest: bool) {
        self.rate.on_not_accepted();
        if was_latest {
            self.next = self.next.min(ticket.at);
        }
    }

    pub fn on_accepted(
        &mut self,
        ticket: &Ticket,
        is_server_error: bool,
        in_flight: u32,
        rules: &Rules,
        now: Time,
    ) {
        self.active = now;
        self.crowd
            .on_accepted(ticket.level, in_flight, now - ticket.left, rules.crawler);
        if rules.crawler && self.probe.on_answer(is_server_error) {
            self.slow_down(ticket);
        }
    }

    fn slow_down(&mut self, ticket: &Ticket) {
        self.probe.slow_down();
        self.next = self.next.max(ticket.left + self.probe.gap);
    }

    /// Any refusal, whatever it shows.
    pub fn on_refusal(&mut self, now: Time) {
        self.active = now;
        self.rate.on_not_accepted();
    }

    /// The first of a burst of refusals that no stated quota explains.
    pub fn on_new_burst(
        &mut self,
        ticket: &Ticket,
        in_flight: u32,
        is_repeat: bool,
        rules: &Rules,
    ) {
        if rules.crawler {
            self.slow_down(ticket);
        } else {
            self.rate
                .on_burst(ticket, self.crowd.was_crowded(ticket.level));
        }
        if !is_repeat {
            self.crowd
                .on_burst(ticket.level, in_flight, self.rate.is_paced());
        }
    }

    pub fn on_same_burst(&mut self, ticket: &Ticket) {
        self.crowd.on_same_burst(ticket.level);
        self.rate.on_same_burst();
    }

    /// The scout after a hold was accepted.
    pub fn on_recovery(
        &mut self,
        ticket: &Ticket,
        held_until: Time,
        accepted_after: impl Fn(u64) -> bool,
    ) {
        self.crowd.on_recovery();
        self.rate.on_recovery(held_until, ticket.at, accepted_after);
        self.next = self.next.max(ticket.at + self.rate.gap());
    }

    pub fn concurrency_cap(&self) -> Option<u32> {
        self.crowd.halved_cap()
    }

    /// The gap that a later run can start from, if one was found.
    #[cfg(feature = "file")]
    pub fn found_gap(&self, rules: &Rules) -> Option<Duration> {
        let gap = if rules.crawler {
            self.probe.gap
        } else {
            self.rate.safe_gap()
        };
        Some(gap).filter(|gap| !gap.is_zero())
    }

    #[cfg(feature = "file")]
    pub fn start_from(&mut self, gap: Duration, rules: &Rules) {
        if rules.crawler {
            self.probe.start_from(gap)
        } else {
            self.rate.start_from(gap)
        }
    }
}

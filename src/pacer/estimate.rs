//! How long a call is likely to wait, given the calls that are ahead of it.
//!
//! [`State::check`] tells only when the first call in line may go. Here the calls ahead are added up for each quota and
//! account, and each of those says when it will have had room for them all. The latest of those times is the estimate.
//! No call is admitted or failed by it.

use std::time::Duration;

use super::State;
use crate::{
    base::{Id, Time, scale},
    model::{
        Ahead, Backlog, Call, Denial, Estimate, Part, Reason, Route, Rules, Wait, further_rounds,
    },
};

/// About a round trip over the internet.
const FIRST_ANSWER_TIME: Duration = Duration::from_millis(100);

impl State {
    /// `None` if the call can go now.
    pub fn estimate(
        &self,
        call: &Call,
        ahead: &[Ahead],
        rules: &Rules,
        now: Time,
    ) -> Result<Option<Estimate>, Denial> {
        let backlog = self.backlog(ahead, rules, now);
        let estimate = self.estimate_behind(call, &backlog, rules, now)?;
        Ok(Some(estimate).filter(|estimate| estimate.until > now))
    }

    /// The longest that any new call is likely to wait. For a call that would fail, it is the time until one can go.
    pub fn longest_estimate(&self, ahead: &[Ahead], rules: &Rules, now: Time) -> Option<Estimate> {
        let backlog = self.backlog(ahead, rules, now);
        let any_call = Call {
            accounts: rules.every_account(),
            ..Call::on(Route::named(Id::EMPTY))
        };
        let calls = ahead.iter().map(|ahead| &ahead.call).chain([&any_call]);
        let of_calls = calls.map(|call| self.estimate_behind(call, &backlog, rules, now));
        let of_quotas = self.budget.check_each(&any_call, self.context(rules, now));
        let of_quotas = of_quotas.map(|wait| Ok(self.first_in_line(&wait?, now)));
        of_calls
            .chain(of_quotas)
            .filter_map(|estimate| estimate.map_or_else(|denial| denial.ends(now), Some))
            .filter(|estimate| estimate.until > now)
            .max_by_key(|estimate| estimate.until)
    }

    fn backlog(&self, ahead: &[Ahead], rules: &Rules, now: Time) -> Backlog {
        let mut backlog = Backlog::default();
        for Ahead {
            call,
            calls,
            reason,
        } in ahead
        {
            // Calls that wait for a quota or account are in the way only of those that need it too.
            let stands_aside = matches!(reason, Some(Reason::Budget | Reason::WrittenLimit));
            let needs = self.needs(call, rules, now).parts.into_iter();
            for need in needs.filter(|need| need.part != Part::Host || !stands_aside) {
                let total = backlog.0.entry(need.part.key()).or_default();
                let amount = need.cost.saturating_mul(*calls as i64);
                // The bound leaves room to add the call's own cost.
                *total = total.saturating_add(amount).min(i64::MAX / 2);
            }
        }
        backlog
    }

    /// How long an answer is expected to take. Before the first, that is as long as it has been awaited so far.
    fn answer_time(&self, now: Time) -> Duration {
        match self.timing.usual() {
            Duration::ZERO if self.in_flight > 0 => {
                (now - self.last_admitted).max(FIRST_ANSWER_TIME)
            }
            Duration::ZERO => FIRST_ANSWER_TIME,
            usual => usual,
        }
    }

    fn first_in_line(&self, wait: &Wait, now: Time) -> Estimate {
        let until = match wait.reason {
            // These end with an answer, and `until` is only when to stop waiting for one.
            Reason::Scout | Reason::Concurrency => wait
                .until
                .min(now + self.answer_time(now))
                .max(wait.at_least),
            _ => wait.until,
        };
        let reason = if until == self.hold.until() {
            Reason::Hold
        } else {
            wait.reason
        };
        Estimate { until, reason }
    }

    fn estimate_behind(
        &self,
        call: &Call,
        backlog: &Backlog,
        rules: &Rules,
        now: Time,
    ) -> Result<Estimate, Denial> {
        let mut estimate = self.first_in_line(&self.check(call, rules, now)?, now);
        let (start, context) = (estimate.until, self.context(rules, now));
        self.written
            .estimate(call, backlog, start, context, &mut estimate);
        if !rules.learns {
            return Ok(estimate);
        }
        self.budget
            .estimate(call, backlog, start, context, &mut estimate);

        let calls = backlog.of(Part::Host);
        estimate.raise(
            start + scale(self.gap(rules, now), calls as f64),
            Reason::Pace,
        );
        let caps = self
            .own_cap(rules)
            .into_iter()
            .chain(self.discovery.cap(rules, now));
        if let Some(cap) = caps.min() {
            let taken = i64::from(self.places_taken());
            let stay = self.answer_time(now).saturating_add(self.streams.usual());
            let free =
                self.hold.until().max(now) + further_rounds(taken + calls + 1, cap.into(), stay);
            estimate.raise(free, Reason::Concurrency);
        }
        Ok(estimate)
    }
}

impl Denial {
    /// When a call that is denied for the host's sake could go. `None` if the fault is the call's own.
    fn ends(self, now: Time) -> Option<Estimate> {
        let until = match self {
            Denial::Held { left } | Denial::Spent { left } => now + left,
            Denial::GaveUp { next_scout } => next_scout.map_or(Time::NEVER, |left| now + left),
            Denial::Failing => Time::NEVER,
            Denial::TooManyKeys { .. } | Denial::NeverFits { .. } => return None,
        };
        let reason = match self {
            Denial::Spent { .. } => Reason::Budget,
            _ => Reason::Hold,
        };
        Some(Estimate { until, reason })
    }
}

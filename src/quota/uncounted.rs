//! Quotas whose answers state a limit and no remaining count. They are kept to by our own log.

use std::time::Duration;

use super::{
    books::{Books, DEFAULT_WINDOW, TRANSIT},
    demand::Demand,
    guess::{LoneLimit, Spacing},
};
use crate::{
    base::{Span, Time, Trial, scale},
    model::{Kind, Observation, Part, Reason, Wait},
};

#[derive(Clone, Debug, Default)]
pub(super) struct Uncounted {
    /// Used only where no window is stated.
    lone: LoneLimit,
}

impl Uncounted {
    /// How long the log keeps spending: long enough to measure a window that proves longer than the guessed one.
    pub fn kept_span(&self, stated: Option<Duration>) -> Span {
        self.span(stated.or(Some(self.lone.window().max(DEFAULT_WINDOW))))
    }

    pub fn span(&self, stated: Option<Duration>) -> Span {
        Span {
            window: stated.unwrap_or(self.lone.window()),
            transit: TRANSIT,
        }
    }

    /// Whether the quota keeps calls back at all, so that the host counts as one that states its budget.
    pub fn binds(&self, stated: Option<Duration>, now: Time) -> bool {
        stated.is_some() || matches!(self.lone.spacing(now), Spacing::Spread(_))
    }

    pub fn gap(&self, cost: i64, books: Books<'_>) -> Duration {
        let share = if books.terms.kind == Kind::Spread {
            cost as f64 / books.terms.size as f64
        } else {
            0.0
        };
        scale(self.span(books.terms.window).window, share)
            .saturating_mul(books.context.share)
            .min(books.context.rules.max_hold)
    }

    pub fn check(&self, demand: Demand, books: Books<'_>, part: Part, wait: &mut Wait) {
        let Books {
            terms,
            ledger,
            log,
            context,
        } = books;
        let Demand {
            cost,
            reserve,
            last_charged,
        } = demand;
        let allowed = (terms.size - reserve) / i64::from(context.share) - cost;
        let has_room = log.falls_to(allowed.max(0), context.now, self.span(terms.window));
        let bounded = |until: Time| until.min(last_charged + context.rules.max_hold);
        let until = bounded(has_room.max(last_charged + self.gap(cost, books)));
        match self.lone.spacing(context.now) {
            _ if terms.window.is_some() => {
                // The gap only smooths, except among workers that cannot see each other.
                let needed = if context.share > 1 {
                    until
                } else {
                    bounded(has_room)
                };
                match log.awaits_answers() {
                    true => wait.soft(needed, Reason::Pace, part),
                    false => wait.firm(needed, Reason::Pace, part),
                }
                wait.untested(until, Reason::Pace, part);
            }
            // The log is too coarse for a short guessed window, and the gap alone keeps to it.
            Spacing::Spread(trial) if terms.kind == Kind::Spread => wait.by_guess(
                last_charged + self.gap(cost, books),
                last_charged,
                trial,
                Reason::Pace,
                part,
            ),
            Spacing::Spread(trial) => wait.by_guess(until, last_charged, trial, Reason::Pace, part),
            Spacing::Testing if ledger.in_flight() > 0 => {
                let answered = has_room.min(last_charged + context.timing.scout_interval());
                wait.by_guess(
                    answered,
                    last_charged,
                    Trial::begin(context.now),
                    Reason::Scout,
                    part,
                );
            }
            Spacing::Testing | Spacing::Free => {}
        }
    }

    /// Returns the least time that must lie between the last call's departure and this one's.
    pub fn on_send(&mut self, demand: Demand, books: Books<'_>) -> Duration {
        let (gap, since_last) = (
            self.gap(demand.cost, books),
            books.context.now - demand.last_charged,
        );
        if books.terms.window.is_some() {
            return gap / 2;
        }
        // A call that came later than this was not waiting for us.
        if since_last <= gap.saturating_add(gap / 2) {
            self.lone.on_kept(since_last.min(gap));
        }
        Duration::ZERO
    }

    /// Tests a guessed window against an answer, before the call is moved in the log. Returns whether the call
    /// was refused with the limit spent.
    pub fn on_answer(&mut self, cost: i64, books: Books<'_>, seen: &Observation<'_>) -> bool {
        let Books {
            terms,
            ledger,
            log,
            context,
        } = books;
        let (now, kind) = (context.now, seen.answer.kind);
        if terms.window.is_some() || log.used(now, self.kept_span(None)) <= terms.size {
            return false;
        }
        if self.lone.has_changed_since(seen.permit.departed) {
            return kind.is_over_limit();
        }
        if kind.is_over_limit() {
            let first_spent = log
                .start_of_latest(terms.size)
                .unwrap_or(seen.permit.departed);
            let wait = seen
                .answer
                .signals
                .retry_after
                .map(|wait| wait.min(context.rules.max_hold));
            self.lone
                .on_refused(wait.map(|wait| now + wait - first_spent), now);
            return true;
        }
        let surely_spent = log.used(now, self.span(None)) - ledger.in_flight() + cost;
        let was_test = self.lone.spacing(now) == Spacing::Testing;
        if was_test && !kind.is_refusal() && surely_spent > terms.size {
            self.lone.on_accepted_beyond();
        }
        false
    }
}

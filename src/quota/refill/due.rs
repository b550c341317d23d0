//! When a call without credit may go, and where the last unit of credit is best spent.

use std::time::Duration;

use super::{
    Refill,
    forecast::{MAX_TEST_ANSWER, SHARP, TEST_DELAY},
    window::SHORTEST,
};
use crate::{
    base::{Reset, Time, Trial, scale},
    quota::books::{Books, DEFAULT_WINDOW, TRANSIT},
};

/// A wait of under this share of a window is not worth a guess, nor a unit that is spent to test one.
const NEGLIGIBLE_SHARE: u32 = 50;
/// A stated window of up to this length is waited out. A longer one most likely ends on the clock, which may be soon.
const LONG_WINDOW: Duration = Duration::from_secs(60 * 60);

/// When a call that has no credit may go.
#[derive(Clone, Copy, Default)]
pub(in crate::quota) struct Due {
    pub by_facts: Time,
    /// A later time that a guess asks for.
    pub by_guess: Option<(Time, Trial)>,
}

impl Due {
    fn at(by_facts: Time) -> Due {
        Due {
            by_facts,
            by_guess: None,
        }
    }
}

/// Where the last unit of credit is best spent. It is accepted at any moment, so it goes where it does most good.
#[derive(Clone, Copy)]
pub(in crate::quota) enum Aim {
    /// Before more comes back at this time, since a window's unspent units are lost.
    Before(Time),
    /// At the likely reset, where it finds out as much as a scout, sooner than a scout could safely go.
    At(Time),
    /// At the moment that tests the window's length.
    Test(Time),
}

impl Refill {
    /// Whether spending that is a window old can be taken as given back.
    fn trusts_log(&self, books: Books<'_>) -> bool {
        let Books { terms, context, .. } = books;
        let (window, usual) = (self.window(terms), context.timing.usual());
        // With answers this slow a test would cost much of a window, so the guess acts until it is refuted.
        let is_too_slow_to_test =
            usual > TRANSIT.max(window / 4) && (terms.window.is_some() || window > usual);
        let is_believed = self.forecasts.are_believed(window, context.now)
            || is_too_slow_to_test && !self.forecasts.was_wrong();
        let knows_window = terms.window.is_some() || self.window.is_bound_sure();
        is_believed && knows_window && terms.limit.is_some() && context.share == 1
    }

    fn can_test(&self, books: Books<'_>) -> bool {
        books.context.timing.usual() < MAX_TEST_ANSWER
            && books.terms.limit.is_some()
            && !self.forecasts.was_wrong()
            && self.token_time(1).is_none()
    }

    /// When a call of `cost` that must leave `reserve` unspent may go without credit.
    pub fn due(&self, cost: i64, reserve: i64, books: Books<'_>) -> Due {
        let Books {
            terms,
            ledger,
            log,
            context,
        } = books;
        // A store may have less credit than it last told us.
        let credit = if context.store_decides {
            0
        } else {
            ledger.credit()
        };
        let (window, lacking) = (self.window(terms), reserve + cost - credit);
        let allowed = (terms.size - reserve - cost).max(0);
        let has_room = log.falls_to(allowed, context.now, self.span(terms));
        let mut due = match (ledger.reset(), self.window.bound()) {
            (Some(reset), Some(_)) => self.due_with_reset(reset, cost, lacking, has_room, books),
            (Some(reset), None) => Due::at(reset.latest),
            (None, Some(_)) => Due::default(),
            (None, None) => self.due_without_reset(allowed, lacking, books),
        };
        let is_scout_dear = context.timing.usual() > window / NEGLIGIBLE_SHARE;
        if self.trusts_log(books) && is_scout_dear {
            if ledger.reset().is_none() || ledger.next_scout().is_some() {
                due.by_facts = due.by_facts.max(has_room);
            }
            return due;
        }
        if reserve > 0 {
            // A reset promises one unit. Scouts must not take each as it comes back while a reserve is short.
            let restored = ledger.stated_at() + self.steady(lacking - cost, terms).min(window);
            due.by_facts = due.by_facts.max(restored);
        }
        if let Some(next_scout) = ledger.next_scout() {
            // A further scout has no promise of its own, so it goes only while our log has room for it. The
            // one that is out tests any other guess, so only the gate is left to wait for.
            due.by_facts = due.by_facts.max(has_room);
            due.by_guess = Some((next_scout, Trial::begin(context.now)));
        }
        due
    }

    /// `lacking` is the part of the call's cost and reserve for which there is no credit, and `has_room` when our log has it.
    fn due_with_reset(
        &self,
        reset: Reset,
        cost: i64,
        lacking: i64,
        has_room: Time,
        books: Books<'_>,
    ) -> Due {
        let Books {
            terms,
            ledger,
            context,
            ..
        } = books;
        let after = |wait: Duration| ledger.stated_at() + wait.saturating_mul(context.share);
        let mut back = reset.latest;
        if self.trusts_log(books) {
            // Our log knows more closely than a rounded reset when our own spending is given back.
            back = back.min(has_room.max(reset.earliest));
        }
        if self.may_be_one_a_second(terms) {
            // A quota of one call has no unit to spare for a test. Where rounding would halve its speed, a scout takes the risk.
            back = back.min(after(SHORTEST).max(reset.earliest));
        }
        if let Some(wait) = self.token_time(lacking) {
            return Due::at(back.min(after(wait)));
        }
        let Some(trial) = self.rate.trickle(self.window(terms), context.now) else {
            return Due::at(back);
        };
        // At its reset such a quota has only begun to come back.
        let mut trickled = back + self.steady(cost, terms);
        if let Some(wait) = self.rate.by_trickle(self.steady(lacking, terms)) {
            trickled = trickled.min(has_room.max(after(wait)));
        }
        Due {
            by_facts: back.min(trickled),
            by_guess: Some((trickled, trial)),
        }
    }

    /// The call fits once no more than `allowed` of our spending counts.
    fn due_without_reset(&self, allowed: i64, lacking: i64, books: Books<'_>) -> Due {
        let Books {
            terms,
            ledger,
            log,
            context,
        } = books;
        let (window, stated_at) = (self.window(terms), ledger.stated_at());
        let has_room = log.falls_to(allowed, stated_at, self.span(terms));
        let trial = self.unknown.trial(window, context.now);
        // A quota of one call has no unit to spare for a test, and a store keeps none back.
        let tests_by_scout = (terms.size == 1 || context.store_decides) && !trial.is_confirmed();
        let guessed = if let Some(tight) = self.tight_window(terms).filter(|_| tests_by_scout) {
            // Until one is refused, each scout goes in half the time that the quota last needed.
            stated_at + tight.max(window / 2)
        } else if terms.window.or(self.window.length()).is_some() && has_room > stated_at {
            // Our own spending explains the empty quota, so it is the window that tells when there is more.
            has_room
        } else {
            // The rate is measured from whole numbers, so a scout allows a quarter more.
            let by_rate = scale(self.time_by_counts(lacking, terms), 1.25).min(window);
            stated_at + by_rate.max(self.unknown.empty_for(stated_at) / 4)
        };
        let by_facts = match terms.window {
            Some(stated) if stated <= LONG_WINDOW => has_room,
            Some(_) => has_room.min(stated_at + DEFAULT_WINDOW + TRANSIT),
            None => Time::PAST,
        };
        Due {
            by_facts,
            by_guess: Some((guessed, trial)),
        }
    }

    /// Where to spend the last unit, if there is a reset or a length to aim at. `last_charged` is when the last call was admitted.
    pub fn aim(&self, cost: i64, last_charged: Time, books: Books<'_>) -> Option<Aim> {
        let Books {
            terms, ledger, log, ..
        } = books;
        let allowed = (terms.size - ledger.credit() - cost).max(0);
        let ahead = |back: Time| (back > last_charged).then_some(back);
        let tight = self.tight_window(terms);
        let by_tight = |tight| ahead(self.forecasts.soonest_room(allowed, last_charged, tight));
        let Some(reset) = ledger.reset() else {
            let tight = tight.filter(|_| self.window.bound().is_none());
            return tight
                .and_then(by_tight)
                .map(|back| Aim::Test(back + TEST_DELAY));
        };
        let by_log = ahead(log.falls_to(allowed, last_charged, self.span(terms)));
        let is_trusted = self.trusts_log(books);
        let safe = (by_log.filter(|_| is_trusted)).map_or(reset.latest, |back| {
            back.max(reset.earliest).min(reset.latest)
        });
        let test = match tight {
            _ if !self.can_test(books) => None,
            Some(tight) => by_tight(tight),
            // A reset that is a timer of its own may lie beyond the moment at which our spending is back.
            None => by_log.filter(|back| !is_trusted || *back < reset.earliest),
        };
        Some(match test.map(|back| back + TEST_DELAY) {
            Some(test) if safe - test > SHARP.max(self.window(terms) / NEGLIGIBLE_SHARE) => {
                Aim::Test(test)
            }
            _ if safe - reset.likely > self.steady(cost, terms) => Aim::At(reset.likely),
            _ => Aim::Before(safe.min(reset.likely)),
        })
    }
}

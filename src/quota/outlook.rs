//! When does spending come back? A counted quota's reset gives one answer, and guesses that have earned it may give
//! a better one.

use std::{ops::RangeInclusive, time::Duration};

use super::{
    guess::{Comeback, Evidence, Forecast, Refill, TokenBucket, Trickle, UnstatedReset, Window},
    ledger::Ledger,
};
use crate::{
    base::{Log, Reset, Span, Time, Trial, scale},
    headers::Quota,
    model::{Basis, Charge, Context, Observation, Terms},
};

/// Assumed where a server gives no hint of its window.
pub(super) const DEFAULT_WINDOW: Duration = Duration::from_secs(60);
/// The longest that a call is taken to need until the server counts it, which servers do before their work.
pub(super) const TRANSIT: Duration = Duration::from_secs(4);
/// A wait of under this share of a window is not worth a guess, nor a unit that is spent to test one.
const NEGLIGIBLE_SHARE: u32 = 50;
/// A test of the window's tight length leaves this long after the moment that it tests, for network jitter.
const TEST_DELAY: Duration = Duration::from_millis(50);
/// A forecast tests the tight length only if that gave spending back within this time before the call left.
const SHARP: Duration = Duration::from_millis(150);
/// A slower answer may have been counted a whole second after the moment that it was meant to test.
const MAX_TEST_ANSWER: Duration = Duration::from_millis(750);

/// Counts spending for `window` from the moment that it left.
fn from_departure(window: Duration) -> Span {
    Span {
        window,
        transit: Duration::ZERO,
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Outlook {
    window: Window,
    /// Our spending by its time of departure, which is the soonest that the server can have counted it.
    departures: Log,
    comeback: Comeback,
    /// The forecast for a call in flight, which its answer will test.
    forecast: Option<Forecast>,
    token_bucket: TokenBucket,
    trickle: Trickle,
    refill: Refill,
    unstated_reset: UnstatedReset,
    /// The end of the last window in which more calls waited than were left.
    excess_demand_until: Time,
}

/// The facts about a quota, as one step finds them.
#[derive(Clone, Copy)]
pub(super) struct Books<'a> {
    pub terms: &'a Terms,
    pub ledger: &'a Ledger,
    pub log: &'a Log,
    pub context: Context<'a>,
}

/// When a call that has no credit may go.
#[derive(Clone, Copy, Default)]
pub(super) struct Due {
    pub by_facts: Time,
    /// A later time that a guess asks for.
    pub by_guess: Option<(Time, Trial)>,
}

/// Where the last unit of credit is best spent. It is accepted at any moment, so it goes where it does most good.
#[derive(Clone, Copy)]
pub(super) enum Aim {
    /// Before more comes back at this time, since a window's unspent units are lost.
    Before(Time),
    /// At the likely reset, where it finds out as much as a scout, sooner than a scout could safely go.
    At(Time),
    /// At the moment that tests the window's tight length.
    Test(Time),
}

impl Outlook {
    /// The quota's window: stated, or else guessed.
    pub fn window(&self, terms: &Terms) -> Duration {
        let guessed = || {
            self.window
                .length()
                .or_else(|| self.unstated_reset.window())
        };
        terms.window.or_else(guessed).unwrap_or(DEFAULT_WINDOW)
    }

    /// An upper bound on the furthest reset that accepted answers have stated, if they state any.
    pub fn longest_reset(&self) -> Option<Duration> {
        self.window.bound()
    }

    pub fn span(&self, terms: &Terms) -> Span {
        Span {
            window: self.window(terms),
            transit: TRANSIT,
        }
    }

    /// The time that `amount` stands for at the quota's steady rate.
    pub fn steady(&self, amount: i64, terms: &Terms) -> Duration {
        scale(self.window(terms), amount as f64 / terms.size as f64)
    }

    /// The time that `amount` takes to come back, in a quota that states no reset.
    pub fn refill_time(&self, amount: i64, terms: &Terms) -> Duration {
        self.refill.time_for(amount, self.steady(amount, terms))
    }

    /// How long a quota that states no reset has refused every scout.
    pub fn empty_for(&self, now: Time) -> Duration {
        self.unstated_reset.empty_for(now)
    }

    /// Whether spending that is a window old can be taken as given back.
    fn trusts_log(&self, books: Books<'_>) -> bool {
        let Books { terms, context, .. } = books;
        let (window, usual) = (self.window(terms), context.timing.usual());
        // With answers this slow a test would cost much of a window, so the guess acts until it is refuted.
        let is_too_slow_to_test =
            usual > TRANSIT.max(window / 4) && (terms.window.is_some() || window > usual);
        let is_believed = self.comeback.is_believed(window, context.now)
            || is_too_slow_to_test && !self.comeback.was_wrong();
        let knows_window = terms.window.is_some() || self.window.is_bound_sure();
        is_believed && knows_window && terms.limit.is_some() && context.share == 1
    }

    /// When our log has room for a call of `cost` that must leave `reserve` unspent.
    fn log_has_room(&self, cost: i64, reserve: i64, books: Books<'_>) -> Time {
        let allowed = (books.terms.size - reserve - cost).max(0);
        books
            .log
            .falls_to(allowed, books.context.now, self.span(books.terms))
    }

    /// When a call of `cost` that must leave `reserve` unspent may go without credit.
    pub fn due(&self, cost: i64, reserve: i64, books: Books<'_>) -> Due {
        let Books {
            terms,
            ledger,
            context,
            ..
        } = books;
        // A store may have less credit than it last told us.
        let credit = if context.store_decides {
            0
        } else {
            ledger.credit()
        };
        let (window, lacking) = (self.window(terms), reserve + cost - credit);
        let has_room = self.log_has_room(cost, reserve, books);
        let mut due = match self.window.bound() {
            Some(_) => self.due_with_reset(cost, lacking, has_room, books),
            None => self.due_without_reset(cost + reserve, lacking, books),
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
            // A further scout has no promise of its own, so it goes only while our log has room for it.
            due.by_facts = due.by_facts.max(has_room);
            due.by_guess = Some((next_scout, Trial::begin(context.now)));
        }
        due
    }

    fn due_with_reset(&self, cost: i64, lacking: i64, has_room: Time, books: Books<'_>) -> Due {
        let Books {
            terms,
            ledger,
            context,
            ..
        } = books;
        let Some(reset) = ledger.reset() else {
            return Due::default();
        };
        let mut back = reset.latest;
        if self.trusts_log(books) {
            // Our log knows more closely than a rounded reset when our own spending is given back.
            back = back.min(has_room.max(reset.earliest));
        }
        if let Some(wait) = self.token_bucket.time_for(lacking) {
            let refilled = ledger.stated_at() + wait.saturating_mul(context.share);
            return Due {
                by_facts: back.min(refilled),
                by_guess: None,
            };
        }
        let Some(trial) = self.trickle.trial(self.window(terms), context.now) else {
            return Due {
                by_facts: back,
                by_guess: None,
            };
        };
        // At its reset such a quota has only begun to come back.
        let mut trickled = back + self.steady(cost, terms);
        if let Some(wait) = self.trickle.time_for(self.steady(lacking, terms)) {
            trickled =
                trickled.min(has_room.max(ledger.stated_at() + wait.saturating_mul(context.share)));
        }
        Due {
            by_facts: back.min(trickled),
            by_guess: Some((trickled, trial)),
        }
    }

    /// `needed` is the call's cost and its reserve, and `lacking` the part of that for which there is no credit.
    fn due_without_reset(&self, needed: i64, lacking: i64, books: Books<'_>) -> Due {
        let Books {
            terms,
            ledger,
            context,
            ..
        } = books;
        if let Some(reset) = ledger.reset() {
            return Due {
                by_facts: reset.latest,
                by_guess: None,
            };
        }
        let (window, stated_at) = (self.window(terms), ledger.stated_at());
        let has_room =
            books
                .log
                .falls_to((terms.size - needed).max(0), stated_at, self.span(terms));
        // The refill rate is measured from whole numbers, so a scout allows a quarter more.
        let refill_time = scale(self.refill_time(lacking, terms), 1.25).min(window);
        let mut guessed = stated_at + refill_time.max(self.unstated_reset.empty_for(stated_at) / 4);
        if terms.window.or(self.unstated_reset.window()).is_some() && has_room > stated_at {
            // Our own spending explains the empty quota, so it is the window that tells when there is more.
            guessed = has_room;
        }
        // A stated window of a minute or so is waited out. A longer one may well end sooner, on the clock.
        let by_facts = terms.window.map_or(Time::PAST, |_| {
            has_room.min(stated_at + DEFAULT_WINDOW + TRANSIT)
        });
        Due {
            by_facts,
            by_guess: Some((guessed, self.unstated_reset.trial(window, context.now))),
        }
    }

    /// `last_charged` is when the last call was admitted.
    pub fn aim(&self, cost: i64, reset: Reset, last_charged: Time, books: Books<'_>) -> Aim {
        let Books {
            terms,
            ledger,
            log,
            context,
        } = books;
        let allowed = (terms.size - ledger.credit() - cost).max(0);
        let next_back = |log: &Log, span| {
            let back = log.falls_to(allowed, last_charged, span);
            (back > last_charged).then(|| back.max(reset.earliest))
        };
        let (window, is_trusted) = (self.window(terms), self.trusts_log(books));
        let by_log = next_back(log, self.span(terms)).filter(|_| is_trusted);
        let safe = by_log.map_or(reset.latest, |back| back.min(reset.latest));

        let test = match self.tight_window(terms) {
            _ if !self.can_test(terms, context) => None,
            Some(tight) => next_back(&self.departures, from_departure(tight)),
            None => next_back(log, self.span(terms)).filter(|_| !is_trusted),
        };
        match test.map(|back| back + TEST_DELAY) {
            Some(test) if safe - test > SHARP.max(window / NEGLIGIBLE_SHARE) => Aim::Test(test),
            _ if safe - reset.likely > self.steady(cost, terms) => Aim::At(reset.likely),
            _ => Aim::Before(safe.min(reset.likely)),
        }
    }

    /// More calls wait than are left in the window that ends at `reset`.
    pub fn on_excess_demand(&mut self, reset: Time) {
        self.excess_demand_until = self.excess_demand_until.max(reset);
    }

    /// Whether more calls have waited than were left, in this window or the last.
    pub fn had_excess_demand(&self, terms: &Terms, now: Time) -> bool {
        now < self.excess_demand_until + self.window(terms)
    }

    /// How long `amount` takes to come back, if the quota is believed to be a token bucket.
    pub fn token_time(&self, amount: i64) -> Option<Duration> {
        self.token_bucket.time_for(amount)
    }

    /// How long one unit takes to come back, if the quota is believed to come back bit by bit.
    pub fn unit_time(&self, terms: &Terms, now: Time) -> Option<Duration> {
        self.token_bucket.time_for(1).or_else(|| {
            self.trickle.trial(self.window(terms), now)?;
            self.trickle.time_for(self.steady(1, terms))
        })
    }

    pub fn is_token_bucket(&self) -> bool {
        self.token_bucket.time_for(1).is_some()
    }

    fn tight_window(&self, terms: &Terms) -> Option<Duration> {
        self.window.untested().filter(|_| terms.window.is_none())
    }

    fn can_test(&self, terms: &Terms, context: Context<'_>) -> bool {
        let is_quick = context.timing.usual() < MAX_TEST_ANSWER;
        is_quick && terms.limit.is_some() && !self.comeback.was_wrong() && !self.is_token_bucket()
    }

    /// A call is about to be charged near the end of the credit, where its answer can test the log.
    pub fn on_send(&mut self, seq: u64, books: Books<'_>) {
        let Books {
            terms,
            ledger,
            log,
            context,
        } = books;
        if terms.limit.is_none() || self.window.bound().is_none() {
            return;
        }
        let (credit, now) = (ledger.credit(), context.now);
        let room = |window| {
            terms.size
                - log.used(
                    now,
                    Span {
                        window,
                        transit: TRANSIT,
                    },
                )
        };
        let (proved, tight_window) = (room(self.window(terms)), self.tight_window(terms));
        let is_sharp = tight_window.is_some_and(|tight| {
            let has_more =
                |at| terms.size - self.departures.used(at, from_departure(tight)) > credit;
            has_more(now - TEST_DELAY / 2) && !has_more(now - SHARP)
        });
        let forecast = Forecast {
            seq,
            credit,
            stated: ledger.remaining(),
            proved,
            tight: tight_window.map_or(proved, room),
            is_sharp,
        };
        // A forecast whose answer never comes must not keep out all later ones.
        let is_awaited = |pending: Forecast| seq.abs_diff(pending.seq) < terms.size.unsigned_abs();
        let pending = self
            .forecast
            .filter(|pending| is_awaited(*pending) && (pending.is_sharp || !is_sharp));
        if pending.is_none() && (is_sharp || forecast.tight > credit) {
            self.forecast = Some(forecast);
        }
    }

    pub fn on_spend(&mut self, cost: i64, departed: Time, terms: &Terms) {
        if self.window.bound().is_none() || self.tight_window(terms).is_some() {
            self.departures
                .on_send_rounding_down(cost, departed, self.span(terms));
        }
    }

    pub fn drop_forecast(&mut self, seq: u64) {
        self.forecast.take_if(|forecast| forecast.seq == seq);
    }

    /// Learns how long the window can be from an answer's reset.
    pub fn on_reset(&mut self, quota: &Quota, reset: Reset, cost: i64, seen: &Observation<'_>) {
        // Where only refusals state a reset, it comes late in the window and says little of its length.
        if seen.answer.kind.is_refusal() && self.window.bound().is_none() {
            return;
        }
        let furthest = seen.context.rules.furthest_reset();
        let stated = quota.reset_in.unwrap_or_default().min(furthest);
        let tested = self.window.untested();
        let (least, most) = match quota.reset_is_absolute {
            // The wait was read against a `Date` that is rounded down to the second.
            true => (
                stated.saturating_sub(Duration::from_secs(1)),
                reset.likely - seen.permit.departed,
            ),
            false => (stated, stated),
        };
        let most = most.min(furthest).saturating_add(reset.grain);
        if self.window.is_outdated(most, seen.context.now) {
            self.window = Window::default();
            self.comeback = Comeback::default();
        }
        self.window
            .on_reset(least.saturating_sub(reset.grain), most, seen.context.now);
        match quota.limit.zip(quota.remaining) {
            Some((limit, remaining)) if limit.saturating_sub(remaining) <= cost.unsigned_abs() => {
                self.window.on_fresh(most)
            }
            Some((limit, remaining)) if remaining <= (limit / 8).max(cost.unsigned_abs()) => {
                self.window.on_low()
            }
            _ => {}
        }
        if self.window.untested() != tested {
            // The forecast was made with a length that this reset rules out.
            self.forecast
                .take_if(|forecast| forecast.is_sharp || forecast.tight > forecast.proved);
        }
    }

    /// Tests the guesses against a count. `later` is the cost sent after the call, which the count may include.
    pub fn on_count(&mut self, count: &Evidence, seq: u64, later: i64, terms: &Terms) {
        let resets_span_window = terms
            .window
            .zip(self.window.bound())
            .is_some_and(|(stated, bound)| bound > stated / 2);
        self.trickle.on_count(count, resets_span_window);
        if terms.limit.is_some() {
            self.token_bucket.on_count(count);
        }
        self.test_forecast(count, seq, later);
    }

    /// A count that another worker has had. Only all of them together show what each reset brings.
    pub fn on_count_of_another(&mut self, count: &Evidence) {
        self.trickle.note_reset(count);
    }

    fn test_forecast(&mut self, count: &Evidence, seq: u64, later: i64) {
        let Some(forecast) = self.forecast.take_if(|forecast| forecast.seq == seq) else {
            return;
        };
        let found = count.remaining + if count.is_refusal { 0 } else { count.cost };
        let (returned, is_short_of) = (found - forecast.credit.max(forecast.stated), |expected| {
            expected > forecast.credit && found + later < expected
        });
        if is_short_of(forecast.proved) {
            self.on_wrong_forecast();
        } else if is_short_of(forecast.tight)
            || forecast.is_sharp && is_short_of(forecast.credit + 1)
        {
            self.window.on_miss();
        } else if returned > 0 && found >= forecast.tight {
            self.comeback.on_right(returned, count);
            self.window.on_right(count.now);
            if forecast.is_sharp || forecast.tight > forecast.proved {
                let is_hit = forecast.is_sharp && count.now - count.departed < MAX_TEST_ANSWER;
                self.window.on_tight_right(returned, is_hit, count);
            }
        }
    }

    fn on_wrong_forecast(&mut self) {
        self.comeback.on_wrong();
        if self.window.length() < self.window.bound() {
            self.window.on_miss();
        }
    }

    /// The count of the latest call answered, if that states no reset or is a refusal. `total` is the ledger's.
    pub fn on_count_without_reset(
        &mut self,
        count: &Evidence,
        total: RangeInclusive<i64>,
        has_risen: bool,
    ) {
        self.refill.on_count(total, count);
        if !count.is_refusal {
            self.unstated_reset.on_accepted(count, has_risen);
        }
    }

    /// A call was refused because the quota was too low. `reset` is when the refusal says that there is more.
    pub fn on_shortage(&mut self, charge: &Charge, reset: Option<Time>, terms: &Terms, now: Time) {
        if self.window.bound().is_none() {
            // The wait for one unit of a quota that refills bit by bit is no window's end.
            let window_end =
                reset.filter(|reset| *reset - now > self.steady(charge.cost, terms) * 3);
            self.unstated_reset
                .on_refused(window_end, self.window(terms), now);
        } else if matches!(charge.basis, Basis::Reset | Basis::Test) {
            self.comeback.on_refused();
            self.token_bucket.on_refused();
            self.trickle.on_refused();
        }
    }
}

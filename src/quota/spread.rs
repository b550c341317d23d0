//! How credit is spread over the time until the reset, as the policy's [`Pacing`] asks.

use std::time::Duration;

use super::{
    books::Books,
    demand::Demand,
    refill::{Aim, Refill},
};
use crate::{
    base::{FIRST_ALLOWANCE, Time, scale},
    model::Pacing,
};

const MAX_ADAPTIVE_GAP: Duration = Duration::from_secs(3);
/// Spreading a whole tail takes at most one part in this many of a window.
const MAX_SPREAD_SHARE: u32 = 5;

/// The last tenth of a quota, which adaptive pacing spreads. It has at least one unit, which can test the window.
pub(super) fn tail(size: i64) -> i64 {
    ((size + 5) / 10).max((size > 1).into())
}

/// How much of the tail is spread. A token bucket refills as its tail is spread, so that part stays unspent, and a job ends
/// later by the time that it takes to come back. That time is kept to 10 s.
fn spread_units(refill: &Refill, books: Books<'_>) -> i64 {
    let soon_back =
        (refill.token_time(1)).map(|unit| FIRST_ALLOWANCE.div_duration_f64(unit) as i64);
    tail(books.terms.size).min(soon_back.unwrap_or(i64::MAX))
}

/// Whether calls are spread evenly. That takes a reset or a stated window to spread them over, and without one only the tail is spread.
fn is_even(refill: &Refill, books: Books<'_>) -> bool {
    books.context.rules.pacing == Pacing::Even
        && (refill.longest_reset().is_some()
            || books.ledger.reset().is_some()
            || books.terms.window.is_some())
}

/// How much of this `spare` credit can go at once, before calls are spaced.
pub(super) fn unspaced(spare: i64, refill: &Refill, books: Books<'_>) -> i64 {
    match books.context.rules.pacing {
        _ if is_even(refill, books) => 0,
        Pacing::Adaptive | Pacing::Even
            if refill.had_excess_demand(books.terms, books.context.now) =>
        {
            spare - spread_units(refill, books)
        }
        _ => spare,
    }
}

/// The longest gap between calls of `cost` in the tail.
fn longest_gap(cost: i64, refill: &Refill, books: Books<'_>) -> Duration {
    let calls = (tail(books.terms.size) as f64 / cost as f64)
        .ceil()
        .max(1.0);
    scale(refill.window(books.terms) / MAX_SPREAD_SHARE, 1.0 / calls).min(MAX_ADAPTIVE_GAP)
}

/// About how long calls of `cost` take to spend `amount` of this `spare` credit.
pub(super) fn time_for(
    amount: i64,
    cost: i64,
    spare: i64,
    refill: &Refill,
    books: Books<'_>,
) -> Duration {
    let at_once = unspaced(spare, refill, books).max(0);
    let (spaced, all_spaced) = ((amount - cost - at_once).max(0), (spare - at_once).max(1));
    let span = match books.ledger.reset() {
        Some(reset) => reset.likely - books.context.now,
        None => refill.time_by_counts(all_spaced, books.terms),
    };
    let even = scale(span, spaced as f64 / all_spaced as f64);
    match books.context.rules.pacing {
        Pacing::Adaptive => even.min(scale(
            longest_gap(cost, refill, books),
            (spaced / cost) as f64,
        )),
        Pacing::Even | Pacing::Burst => even,
    }
}

/// How long after the last call one with credit goes.
pub(super) fn gap(demand: Demand, refill: &Refill, books: Books<'_>) -> Duration {
    let context = books.context;
    let spare = books.ledger.credit() - demand.reserve;
    if context.share > 1 || is_even(refill, books) {
        even(demand, spare, refill, books).saturating_mul(context.share)
    } else if demand.cost <= unspaced(spare, refill, books) {
        Duration::ZERO
    } else {
        adaptive(demand, spare, refill, books)
    }
}

fn even(demand: Demand, spare: i64, refill: &Refill, books: Books<'_>) -> Duration {
    let Some(reset) = books.ledger.reset() else {
        let unit = match books.terms.window.or(refill.longest_reset()).is_some() {
            true => refill.steady(demand.cost, books.terms),
            false => refill.time_by_counts(demand.cost, books.terms),
        };
        return scale(unit, 1.0 + emptiness(demand, spare, books));
    };
    let spread = scale(
        reset.likely - demand.last_charged,
        1.0 / calls_left(demand, spare),
    );
    // A worker that cannot see the others, like one whose reset has passed, keeps to the steady rate at least.
    let is_blind = books.context.share > 1 || spread.is_zero();
    if is_blind {
        spread.max(refill.steady(demand.cost, books.terms))
    } else {
        spread
    }
}

fn adaptive(demand: Demand, spare: i64, refill: &Refill, books: Books<'_>) -> Duration {
    let calls = calls_left(demand, spare);
    let toward = |aim: Time, gaps: f64| scale(aim - demand.last_charged, 1.0 / gaps);
    let gap = match refill.aim(demand.cost, demand.last_charged, books) {
        Some(Aim::Before(back)) => toward(back, calls + 1.0),
        // The last unit is not smoothed but aimed: it finds out when a short window really ends, which saves up to a
        // second in each later window.
        Some(Aim::At(moment)) if calls == 1.0 && toward(moment, 1.0) <= MAX_ADAPTIVE_GAP => {
            return toward(moment, 1.0);
        }
        Some(Aim::Test(moment)) if calls == 1.0 && toward(moment, 1.0) <= FIRST_ALLOWANCE => {
            return toward(moment, 1.0);
        }
        Some(Aim::At(moment) | Aim::Test(moment)) => toward(moment, calls),
        // Answers are on their way with the next reset.
        None if refill.longest_reset().is_some() => Duration::ZERO,
        // Faster than the refill at the top of the tail and slower at its end, so that the pace settles between.
        None => scale(
            refill.time_by_counts(demand.cost, books.terms),
            0.5 + emptiness(demand, spare, books),
        ),
    };
    gap.min(longest_gap(demand.cost, refill, books))
}

fn calls_left(demand: Demand, spare: i64) -> f64 {
    (spare / demand.cost.max(1)).max(1) as f64
}

/// From 0 at the top of the tail to 1 at its end.
fn emptiness(demand: Demand, spare: i64, books: Books<'_>) -> f64 {
    1.0 - ((spare - demand.cost) as f64 / tail(books.terms.size).max(1) as f64).min(1.0)
}

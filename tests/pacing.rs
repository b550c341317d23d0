//! A seeded sample of the pacing benchmark's grids, on virtual time.
//!
//! A sample leaves out the largest jobs, so its figures differ from the published ones. Each bound is just above
//! what its sample measures.

#[allow(dead_code, reason = "the benchmarks use the rest")]
mod sim;

use sim::{Client, Scenario, Summary, grids};

/// The most that a sample may be refused, in percent, and its median and worst times.
struct Bounds(f64, f64, f64);

/// Runs every `step`th job.
#[track_caller]
fn check(grid: Vec<Scenario>, step: usize, Bounds(refused, median, worst): Bounds) {
    let grid: Vec<_> = grid
        .into_iter()
        .filter(|job| job.calls <= 3_000)
        .step_by(step)
        .collect();
    let [summary] = Summary::of(&grid, [Client::Paced]);
    let figures = (summary.refused_percent(), summary.median(), summary.worst());
    assert_eq!(summary.lost, 0);
    assert!(
        figures.0 <= refused && figures.1 <= median && figures.2 <= worst,
        "{figures:?}"
    );
}

#[test]
fn a_stated_budget_is_spent_without_a_refusal() {
    check(grids::stated(), 17, Bounds(0.0, 1.02, 1.17));
    check(grids::all_answers_slow(), 23, Bounds(0.0, 1.04, 1.42));
    check(grids::counted_midway(), 41, Bounds(0.0, 1.04, 1.39));
    check(grids::very_quick_answers(), 13, Bounds(0.0, 1.03, 1.13));
    check(grids::hourly_windows(), 7, Bounds(0.0, 1.01, 1.03));
    check(grids::half_spent(), 19, Bounds(0.0, 1.03, 1.37));
    check(grids::no_reset(), 3, Bounds(0.0, 1.02, 1.05));
    check(grids::tokens(), 1, Bounds(0.0, 1.01, 1.05));
}

#[test]
fn short_windows_are_found_to_the_second() {
    check(grids::short_windows(), 13, Bounds(0.0, 1.04, 1.25));
    check(grids::fractional_windows(), 17, Bounds(0.0, 1.05, 1.42));
}

#[test]
fn resets_that_mean_something_else_meet_no_refusal() {
    check(grids::other_resets(), 17, Bounds(0.0, 1.03, 1.3));
}

#[test]
fn harder_servers_refuse_little() {
    check(grids::sliding_counter(), 11, Bounds(0.1, 1.12, 1.49));
    check(grids::very_slow_answers(), 7, Bounds(0.89, 1.04, 1.22));
    check(grids::stranger(), 13, Bounds(0.4, 1.14, 1.6));
    check(grids::lagging_counter(), 13, Bounds(0.72, 1.03, 1.15));
    check(grids::other_lags(), 23, Bounds(0.9, 1.03, 1.25));
}

#[test]
fn an_unstated_limit_is_discovered() {
    check(grids::unstated(), 23, Bounds(0.55, 1.04, 1.15));
    check(grids::first_burst(), 7, Bounds(2.3, 1.07, 1.3));
}

#[test]
fn random_refusals_and_idle_hours_do_not_collapse_the_pace() {
    check(grids::idle_hour(), 37, Bounds(1.15, 1.05, 1.31));
    check(grids::random_refusals(), 37, Bounds(8.0, 1.14, 1.4));
    check(grids::only_random_refusals(), 3, Bounds(2.2, 1.05, 1.3));
}

#[test]
fn small_quotas_and_odd_resets_are_spent_without_a_refusal() {
    check(grids::few_a_second(), 7, Bounds(0.0, 1.08, 1.4));
    check(grids::count_in_window(), 3, Bounds(0.0, 1.03, 1.6));
    check(grids::late_reset(), 1, Bounds(0.0, 1.05, 1.25));
    check(grids::separate_timer(), 3, Bounds(0.0, 1.18, 1.65));
    check(grids::count_only(), 3, Bounds(0.11, 1.05, 1.65));
}

#[test]
fn bare_refusals_show_a_rate_without_the_overshoot_of_the_backoff() {
    check(grids::short_bare_jobs(), 3, Bounds(3.7, 1.18, 1.55));
    check(grids::longer_bare_jobs(), 3, Bounds(1.1, 1.1, 1.4));
    check(grids::very_low_limits(), 7, Bounds(21.0, 1.1, 1.8));
    check(grids::blocks(), 3, Bounds(1.6, 1.46, 5.0));
}

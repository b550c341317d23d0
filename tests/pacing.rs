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
    check(grids::other_resets(), 17, Bounds(0.0, 1.03, 1.57));
}

#[test]
fn harder_servers_refuse_little() {
    check(grids::sliding_counter(), 11, Bounds(0.13, 1.12, 1.49));
    check(grids::very_slow_answers(), 7, Bounds(0.89, 1.04, 1.22));
    check(grids::stranger(), 13, Bounds(0.5, 1.15, 1.62));
    check(grids::lagging_counter(), 13, Bounds(0.72, 1.03, 1.15));
    check(grids::other_lags(), 23, Bounds(0.87, 1.05, 1.52));
}

#[test]
fn an_unstated_limit_is_discovered() {
    check(grids::unstated(), 23, Bounds(0.75, 1.07, 1.32));
    check(grids::first_burst(), 7, Bounds(2.64, 1.11, 1.71));
}

#[test]
fn random_refusals_and_idle_hours_do_not_collapse_the_pace() {
    check(grids::idle_hour(), 37, Bounds(1.24, 1.07, 1.31));
    check(grids::random_refusals(), 37, Bounds(8.8, 1.17, 1.78));
    check(grids::only_random_refusals(), 3, Bounds(2.43, 1.36, 1.77));
}

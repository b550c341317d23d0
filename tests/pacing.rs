//! A seeded sample of the pacing benchmark's grids, on virtual time.

#[allow(dead_code, reason = "the benchmark uses the rest")]
mod sim;

use sim::{Client, Scenario, Summary, grids};

/// Every `step`th job, leaving out the largest.
fn sample(grid: Vec<Scenario>, step: usize) -> Summary {
    let grid: Vec<_> = grid
        .into_iter()
        .filter(|job| job.calls <= 3_000)
        .step_by(step)
        .collect();
    let [summary] = Summary::of(&grid, [Client::Paced]);
    assert_eq!(summary.lost, 0);
    summary
}

#[track_caller]
fn assert_reaches(summary: &Summary, refused_percent: f64, median: f64) {
    let figures = (summary.refused_percent(), summary.median());
    assert!(
        figures.0 <= refused_percent && figures.1 <= median,
        "refused % and median time: {figures:?}"
    );
}

#[test]
fn a_stated_budget_is_spent_without_a_refusal() {
    assert_reaches(&sample(grids::stated(), 17), 0.0, 1.03);
    assert_reaches(&sample(grids::all_answers_slow(), 23), 0.0, 1.05);
}

#[test]
fn harder_servers_refuse_little() {
    assert_reaches(&sample(grids::sliding_counter(), 11), 1.0, 1.2);
    assert_reaches(&sample(grids::very_slow_answers(), 7), 1.0, 1.3);
    assert_reaches(&sample(grids::stranger(), 13), 1.0, 1.6);
    assert_reaches(&sample(grids::lagging_counter(), 13), 3.0, 1.1);
    assert_reaches(&sample(grids::no_reset(), 3), 2.0, 1.1);
}

#[test]
fn a_token_quota_is_spent_without_a_refusal() {
    let summary = sample(grids::tokens(), 1);
    assert!(
        summary.refused == 0 && summary.worst() <= 1.08,
        "{summary:?}"
    );
}

#[test]
fn an_unstated_limit_is_discovered() {
    let summary = sample(grids::unstated(), 23);
    assert_reaches(&summary, 1.0, 1.1);
    assert!(summary.worst() <= 1.35);
    assert!(
        sample(grids::first_burst(), 7)
            .jobs
            .iter()
            .all(|(_, refused, _)| *refused < 80)
    );
}

#[test]
fn random_refusals_and_idle_hours_do_not_collapse_the_pace() {
    assert_reaches(&sample(grids::idle_hour(), 67), 1.0, 1.15);
    assert_reaches(&sample(grids::random_refusals(), 67), 8.0, 1.5);
    assert_reaches(&sample(grids::only_random_refusals(), 5), 3.0, 1.5);
}

//! Ten workers do jobs from the pacing benchmark's grids.

use std::sync::{Arc, Mutex};

use tower_pace::{RateLimitLayer, RedisStore};

use crate::{
    millis,
    network::{Redis, Wire},
    seeds,
    sim::{Algorithm, Client, Run, Scenario, grids},
};

/// Each seed takes one in this many of a grid's jobs.
const SAMPLE: u64 = 37;

fn ten_workers() -> Vec<RateLimitLayer> {
    let redis = Arc::new(Mutex::new(Redis::start()));
    let worker = |_| {
        let store = RedisStore::from_connection(Wire::new(redis.clone(), millis(2)));
        RateLimitLayer::builder().store(store).build()
    };
    (0..10).map(worker).collect()
}

struct Summary {
    /// The median of the jobs' times over the least possible.
    median: f64,
    refused_percent: f64,
}

fn refused(run: &Run) -> usize {
    run.seen.iter().filter(|(_, accepted)| !accepted).count()
}

fn summary(name: &str, grid: Vec<Scenario>) -> Summary {
    let small = grid
        .into_iter()
        .filter(|job| job.limit <= 100 * job.cost && (8..=32).contains(&job.callers));
    let (mut times, mut calls, mut refusals) = (Vec::new(), 0, 0);
    for (_, job) in (0..)
        .zip(small)
        .filter(|(index, _)| seeds(0..1).contains(&(index % SAMPLE)))
    {
        let job = Scenario {
            callers: job.callers.next_multiple_of(10),
            calls: job.calls.min(1_100),
            ..job
        };
        let (run, least) = (
            job.run_on(Client::Paced, ten_workers),
            job.run(Client::Shortest).time,
        );
        assert_eq!(run.lost, 0, "{job:?}");
        times.push(run.time.div_duration_f64(least));
        (calls, refusals) = (calls + job.calls, refusals + refused(&run));
    }
    times.sort_by(f64::total_cmp);
    let summary = Summary {
        median: times[times.len() / 2],
        refused_percent: 100.0 * refusals as f64 / calls as f64,
    };
    println!(
        "| {name} | {} | {:.2}% | {:.3} | {:.3} |",
        times.len(),
        summary.refused_percent,
        summary.median,
        times[times.len() - 1]
    );
    summary
}

fn assert_stated(name: &str, algorithms: &[Algorithm], most: f64) {
    let mut grid = grids::stated();
    grid.retain(|job| algorithms.contains(&job.algorithm));
    let summary = summary(name, grid);
    assert!(summary.refused_percent == 0.0 && summary.median <= most);
}

#[test]
fn a_fixed_window_is_spent_without_a_refusal() {
    assert_stated(
        "Fixed windows",
        &[Algorithm::FixedOnClock, Algorithm::FixedFromFirstHit],
        1.15,
    );
}

#[test]
fn so_is_a_token_bucket() {
    assert_stated("Token buckets", &[Algorithm::TokenBucket], 1.15);
}

#[test]
fn so_is_a_sliding_log() {
    assert_stated("Sliding logs", &[Algorithm::SlidingLog], 1.3);
}

#[test]
fn few_calls_are_refused_by_a_sliding_counter() {
    let summary = summary("Sliding counters", grids::sliding_counter());
    assert!(summary.refused_percent <= 1.0 && summary.median <= 1.3);
}

#[test]
fn few_calls_are_refused_beside_cross_traffic() {
    let summary = summary("Someone else spends a third", grids::stranger());
    assert!(summary.refused_percent <= 5.0 && summary.median <= 1.4);
}

#[test]
fn few_calls_are_refused_where_the_count_lags() {
    let summary = summary("The count lags by a second", grids::lagging_counter());
    assert!(summary.refused_percent <= 5.0 && summary.median <= 1.4);
}

#[test]
fn a_limit_that_is_not_stated_is_found() {
    let summary = summary("No budget stated", grids::unstated());
    assert!(summary.refused_percent <= 6.0 && summary.median <= 1.4);
}

#[test]
fn a_quota_of_tokens_is_spent_without_a_refusal() {
    let summary = summary("Tokens", grids::tokens());
    assert!(summary.refused_percent == 0.0 && summary.median <= 1.15);
}

#[test]
fn few_calls_are_refused_where_no_reset_is_stated() {
    let summary = summary("No reset", grids::no_reset());
    assert!(summary.refused_percent <= 2.0 && summary.median <= 1.3);
}

//! The sets of jobs that are measured.

use std::time::Duration;

use super::{
    Algorithm::{self, *},
    Dialect::{self, *},
    Rounding::*,
    Scenario,
};

const ALGORITHMS: &[Algorithm] = &[FixedOnClock, FixedFromFirstHit, SlidingLog, TokenBucket];
const WINDOWS: &[Algorithm] = &[FixedOnClock, FixedFromFirstHit, SlidingLog];
const STATED: &[Dialect] = &[
    Delta(Up),
    Delta(Down),
    Delta(Milliseconds),
    Epoch(Up),
    Epoch(Down),
    Epoch(Milliseconds),
];
/// Calls and seconds.
const LIMITS: &[(u64, u64)] = &[
    (10, 10),
    (10, 60),
    (60, 30),
    (100, 10),
    (100, 60),
    (1_000, 10),
    (1_000, 60),
];
const UNSTATED_LIMITS: &[(u64, u64)] = &[(20, 1), (20, 2), (100, 10), (30, 30), (60, 60)];
const CALLERS: &[u64] = &[1, 8, 32, 256];
/// Milliseconds.
const QUICK: &[(u64, u64)] = &[(20, 60), (100, 600)];

/// Every combination, as jobs of nine and a half to ten and a half windows.
fn cross(
    algorithms: &[Algorithm],
    dialects: &[Dialect],
    limits: &[(u64, u64)],
    answers: &[(u64, u64)],
) -> Vec<Scenario> {
    let mut grid = Vec::new();
    for &algorithm in algorithms {
        for &dialect in dialects {
            for &(limit, window) in limits {
                for &(fastest, slowest) in answers {
                    for &callers in CALLERS {
                        let seed = grid.len() as u64;
                        grid.push(Scenario {
                            algorithm,
                            dialect,
                            limit,
                            window: Duration::from_secs(window),
                            callers,
                            calls: limit * 19 / 2 + fastrand::Rng::with_seed(seed).u64(..=limit),
                            answers: (
                                Duration::from_millis(fastest),
                                Duration::from_millis(slowest),
                            ),
                            counts_midway: false,
                            stranger: 0.0,
                            lag: Duration::ZERO,
                            spent_before: 0.0,
                            random_refusals: 0.0,
                            block: Duration::ZERO,
                            cost: 1,
                            pause: Duration::ZERO,
                            seed,
                        });
                    }
                }
            }
        }
    }
    grid
}

fn with(grid: Vec<Scenario>, change: impl Fn(Scenario) -> Scenario) -> Vec<Scenario> {
    grid.into_iter().map(change).collect()
}

pub fn stated() -> Vec<Scenario> {
    cross(
        ALGORITHMS,
        STATED,
        LIMITS,
        &[(20, 60), (100, 600), (20, 4_000)],
    )
}

pub fn all_answers_slow() -> Vec<Scenario> {
    cross(ALGORITHMS, STATED, LIMITS, &[(2_000, 4_000)])
}

pub fn counted_midway() -> Vec<Scenario> {
    with(
        cross(ALGORITHMS, STATED, LIMITS, &[(20, 4_000), (2_000, 4_000)]),
        |job| Scenario {
            counts_midway: true,
            ..job
        },
    )
}

pub fn sliding_counter() -> Vec<Scenario> {
    cross(&[SlidingCounter], STATED, LIMITS, QUICK)
}

pub fn very_slow_answers() -> Vec<Scenario> {
    cross(
        ALGORITHMS,
        STATED,
        &[(10, 60), (100, 60), (1_000, 60)],
        &[(30_000, 60_000)],
    )
}

pub fn stranger() -> Vec<Scenario> {
    with(
        cross(ALGORITHMS, &[Delta(Up), Epoch(Up)], LIMITS, QUICK),
        |job| Scenario {
            stranger: 1.0 / 3.0,
            ..job
        },
    )
}

pub fn lagging_counter() -> Vec<Scenario> {
    with(
        cross(ALGORITHMS, &[Delta(Up), Epoch(Up)], LIMITS, QUICK),
        |job| Scenario {
            lag: Duration::from_secs(1),
            ..job
        },
    )
}

/// Counts that trail by less than a round trip, and by several seconds.
pub fn other_lags() -> Vec<Scenario> {
    let with_lag = |millis| {
        with(lagging_counter(), move |job| Scenario {
            lag: Duration::from_millis(millis),
            ..job
        })
    };
    [200, 3_000].into_iter().flat_map(with_lag).collect()
}

pub fn short_windows() -> Vec<Scenario> {
    cross(
        ALGORITHMS,
        STATED,
        &[
            (20, 2),
            (100, 2),
            (10, 3),
            (30, 3),
            (50, 4),
            (5, 5),
            (25, 5),
        ],
        QUICK,
    )
}

pub fn very_quick_answers() -> Vec<Scenario> {
    cross(
        ALGORITHMS,
        STATED,
        &[(20, 2), (10, 10), (100, 10), (1_000, 60)],
        &[(2, 9)],
    )
}

pub fn hourly_windows() -> Vec<Scenario> {
    cross(
        ALGORITHMS,
        STATED,
        &[(60, 3_600), (1_000, 3_600)],
        &[(100, 600)],
    )
}

/// Windows of 1.5, 2.5 and 7.5 s.
pub fn fractional_windows() -> Vec<Scenario> {
    let grid = cross(ALGORITHMS, STATED, &[(30, 3), (20, 5), (100, 15)], QUICK);
    with(grid, |job| Scenario {
        window: job.window / 2,
        ..job
    })
}

pub fn half_spent() -> Vec<Scenario> {
    let grid = cross(
        ALGORITHMS,
        STATED,
        &[(20, 2), (10, 10), (100, 10), (100, 60)],
        QUICK,
    );
    with(grid, |job| Scenario {
        spent_before: 0.5,
        ..job
    })
}

pub fn other_resets() -> Vec<Scenario> {
    let algorithms = [
        BucketUntilNextToken,
        BucketInSteps,
        LogUntilEmpty,
        FixedWithConstantReset,
    ];
    cross(
        &algorithms,
        STATED,
        &[(20, 5), (10, 10), (10, 60), (100, 10), (100, 60)],
        QUICK,
    )
}

pub fn no_reset() -> Vec<Scenario> {
    cross(
        &[TokenBucket],
        &[NoReset],
        &[LIMITS, &[(40, 20), (400, 20)]].concat(),
        QUICK,
    )
}

/// The same jobs, each as long as this many of its windows.
fn lasting(windows: f64, grid: Vec<Scenario>) -> Vec<Scenario> {
    with(grid, |job| Scenario {
        calls: (job.limit as f64 * windows) as u64,
        ..job
    })
}

pub fn few_a_second() -> Vec<Scenario> {
    let limits = [(1, 1), (2, 1), (3, 1), (4, 1)];
    lasting(60.0, cross(ALGORITHMS, STATED, &limits, QUICK))
}

pub fn count_only() -> Vec<Scenario> {
    let limits = [(10, 1), (100, 1), (20, 2), (50, 10), (30, 60)];
    lasting(60.0, cross(ALGORITHMS, &[CountOnly], &limits, QUICK))
}

pub fn count_in_window() -> Vec<Scenario> {
    let limits = [(10, 1), (100, 1), (60, 60), (100, 300), (100, 900)];
    cross(ALGORITHMS, &[CountInWindow], &limits, QUICK)
}

pub fn late_reset() -> Vec<Scenario> {
    let limits = [(20, 2), (10, 5), (100, 10)];
    lasting(7.5, cross(WINDOWS, &[LateReset], &limits, QUICK))
}

pub fn separate_timer() -> Vec<Scenario> {
    let limits = [(20, 2), (10, 5), (100, 10)];
    lasting(7.5, cross(&[LogWithTimer], STATED, &limits, QUICK))
}

pub fn tokens() -> Vec<Scenario> {
    let grid = cross(
        &[TokenBucket],
        &[Tokens],
        &[(30_000, 60), (200_000, 60), (2_000_000, 60)],
        &[(300, 1_000), (1_000, 8_000)],
    );
    with(grid, |job| Scenario {
        cost: 1_500,
        calls: job.calls / 1_500,
        ..job
    })
}

pub fn unstated() -> Vec<Scenario> {
    with(
        cross(
            ALGORITHMS,
            &[RetryAfterOnly, Nothing],
            UNSTATED_LIMITS,
            QUICK,
        ),
        |job| Scenario {
            calls: 3_000,
            ..job
        },
    )
}

fn bare_refusals(windows: f64) -> Vec<Scenario> {
    let limits = [(10, 1), (20, 2), (50, 5), (100, 10)];
    lasting(windows, cross(ALGORITHMS, &[Nothing], &limits, QUICK))
}

pub fn short_bare_jobs() -> Vec<Scenario> {
    bare_refusals(7.5)
}

pub fn longer_bare_jobs() -> Vec<Scenario> {
    bare_refusals(30.0)
}

pub fn very_low_limits() -> Vec<Scenario> {
    let limits = [(1, 60), (2, 60), (5, 60), (1, 10), (1, 1)];
    let grid = cross(ALGORITHMS, &[RetryAfterOnly, Nothing], &limits, &QUICK[..1]);
    with(grid, |job| Scenario { calls: 100, ..job })
}

pub fn blocks() -> Vec<Scenario> {
    with(longer_bare_jobs(), |job| Scenario {
        block: Duration::from_secs(5),
        ..job
    })
}

pub fn first_burst() -> Vec<Scenario> {
    let grid = unstated().into_iter().filter(|job| job.callers == 1);
    grid.map(|job| Scenario {
        calls: 1_000,
        callers: 1_000,
        ..job
    })
    .collect()
}

pub fn idle_hour() -> Vec<Scenario> {
    with(unstated(), |job| Scenario {
        pause: Duration::from_secs(3_600),
        ..job
    })
}

pub fn random_refusals() -> Vec<Scenario> {
    with(unstated(), |job| Scenario {
        random_refusals: 0.02,
        ..job
    })
}

/// A host with no limit at all, only random refusals.
pub fn only_random_refusals() -> Vec<Scenario> {
    let grid = cross(
        &[TokenBucket],
        &[RetryAfterOnly, Nothing],
        &[(1_000_000, 1)],
        QUICK,
    );
    with(grid, |job| Scenario {
        random_refusals: 0.02,
        calls: 3_000,
        ..job
    })
}

/// Those 16 jobs are so much a matter of luck that their median moves by a twentieth with any change to the order of calls.
pub fn only_random_refusals_reseeded() -> Vec<Scenario> {
    let reseeded = |round: u64| {
        with(only_random_refusals(), move |job| Scenario {
            seed: job.seed + round * 10_000,
            ..job
        })
    };
    (1..=30).flat_map(reseeded).collect()
}

//! While Redis is well, a fleet keeps its limits exactly, spends nearly all of them, and shares them evenly.

use std::time::Duration;

use tokio::time::sleep;

use tower_pace::{Limit, Policy};

use crate::{
    fleet::{Fleet, Seen, Setup},
    millis,
    quota::Quota,
    secs, seeds,
};

/// Returns what the host saw, and the commands a second that Redis ran.
fn run(seed: u64, setup: &Setup, time: Duration) -> (Seen, f64) {
    let mut commands = 0;
    let seen = Fleet::run(seed, setup.clone(), async |fleet| {
        sleep(time).await;
        commands = fleet.redis().commands;
    });
    let commands = commands as f64 / time.as_secs_f64();
    println!(
        "seed {seed}, {} workers of {}: {} calls, {} refused, least share {:.2}, {commands:.0} commands a second",
        setup.workers,
        setup.callers,
        seen.calls.len(),
        seen.refused,
        seen.least_share(setup.workers)
    );
    assert_eq!(seen.lost, 0, "seed {seed}");
    (seen, commands)
}

fn is_fair(seen: &Seen, setup: &Setup) -> bool {
    seen.least_share(setup.workers) >= 0.75
}

/// The setup with few and many callers.
fn variants(setup: Setup) -> impl Iterator<Item = (u64, Setup)> {
    seeds(0..1).flat_map(move |seed| {
        [1, 8].map(|callers| {
            (
                seed,
                Setup {
                    callers,
                    ..setup.clone()
                },
            )
        })
    })
}

#[test]
fn with_plenty_a_call_takes_one_round_trip_however_many_workers_there_are() {
    let setup = Setup {
        workers: 30,
        round_trip: millis(10),
        quota: Quota::Stated(1_000_000, secs(60)),
        spent_before: 100_000,
        ..Setup::default()
    };
    let (seen, commands) = run(0, &setup, secs(5));
    // An answer takes 75 ms on average, so with the round trip 30 workers can make 353 calls a second.
    assert!(
        seen.between(secs(1), secs(5)) >= 4 * 335
            && commands * 5.0 <= seen.calls.len() as f64 * 1.1
    );
}

#[test]
fn a_written_limit_is_kept_and_spent() {
    let setup = Setup {
        policy: Policy::new().limit(20, secs(1)),
        round_trip: millis(20),
        ..Setup::default()
    };
    for (seed, setup) in variants(setup) {
        let (seen, _) = run(seed, &setup, secs(20));
        assert!(seen.most_in_any(secs(1)) <= 20 && seen.calls.len() >= 340);
        assert!(is_fair(&seen, &setup));
    }
}

#[test]
fn a_stated_budget_is_spent_without_a_refusal() {
    let setup = Setup {
        quota: Quota::Stated(20, secs(2)),
        ..Setup::default()
    };
    for (seed, setup) in variants(setup) {
        let (seen, _) = run(seed, &setup, secs(40));
        let (alone, _) = run(
            seed,
            &Setup {
                workers: 1,
                callers: 10,
                ..setup.clone()
            },
            secs(40),
        );
        assert!(seen.refused == 0 && seen.calls.len() * 100 >= alone.calls.len() * 90);
        assert!(is_fair(&seen, &setup));
    }
}

#[test]
fn a_cap_is_kept_and_waiting_behind_it_costs_little() {
    let setup = Setup {
        policy: Policy::new().max_concurrency(2),
        answer: secs(2),
        ..Setup::default()
    };
    for (seed, setup) in variants(setup) {
        let (seen, commands) = run(seed, &setup, secs(60));
        // Answers take 1.5 s on average, so 80 calls are possible.
        assert!(seen.most_in_flight == 2 && seen.calls.len() >= 70);
        assert!(commands <= 60.0 && is_fair(&seen, &setup));
    }
}

#[test]
fn a_least_gap_is_kept_between_workers() {
    let setup = Setup {
        policy: Policy::new().min_gap(millis(200)),
        answer: millis(2),
        round_trip: millis(20),
        ..Setup::default()
    };
    for (seed, setup) in variants(setup) {
        let (seen, _) = run(seed, &setup, secs(20));
        assert!(seen.most_in_any(millis(195)) == 1 && seen.calls.len() >= 90);
    }
}

#[test]
fn dear_calls_are_learned_though_other_workers_calls_come_between() {
    let setup = Setup {
        quota: Quota::Stated(5_000, secs(10)),
        cost: 50,
        ..Setup::default()
    };
    for (seed, setup) in variants(setup) {
        let (seen, _) = run(seed, &setup, secs(60));
        assert!(seen.refused <= 2 && seen.calls.len() >= 550);
    }
}

#[test]
fn a_held_worker_asks_redis_only_every_eight_seconds() {
    let setup = Setup {
        quota: Quota::Silent(5, secs(100)),
        ..Setup::default()
    };
    let mut commands = Vec::new();
    let seen = Fleet::run(0, setup, async |fleet| {
        for _ in 0..2 {
            sleep(secs(45)).await;
            commands.push(fleet.redis().commands);
        }
    });
    assert!(seen.refused > 0 && commands[1] - commands[0] <= 60);
}

#[test]
fn routes_keep_to_their_own_quotas() {
    let setup = |workers, callers| Setup {
        workers,
        callers,
        routes: 3,
        answer: millis(50),
        quota: Quota::Stated(20, secs(3)),
        ..Setup::default()
    };
    for seed in seeds(4..5) {
        let [(alone, _), (fleet, _)] =
            [setup(1, 24), setup(4, 6)].map(|setup| run(seed, &setup, secs(20)));
        assert!(fleet.refused == 0 && fleet.calls.len() * 100 >= alone.calls.len() * 95);
    }
}

#[test]
fn a_dear_call_gets_its_turn_among_other_workers_cheap_ones() {
    let setup = Setup {
        workers: 4,
        policy: Policy::new().written(Limit::new(100, secs(2)).unit("tokens")),
        first_workers_tokens: 40,
        ..Setup::default()
    };
    for (seed, setup) in variants(setup) {
        let (seen, _) = run(seed, &setup, secs(20));
        let dear = seen.calls.iter().filter(|(_, worker)| *worker == 0).count();
        assert!(dear >= 15);
    }
}

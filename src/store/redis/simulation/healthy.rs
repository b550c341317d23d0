//! While Redis is well, a fleet keeps its limits exactly, spends nearly all of them, and shares them evenly.

use std::time::Duration;

use tokio::time::sleep;

use super::{
    fleet::{Fleet, Seen, Setup},
    millis,
    quota::Quota,
    secs, seeds,
};
use crate::{Limit, Policy, lock};

/// Returns what the host saw, and the commands a second that Redis ran.
fn run(seed: u64, setup: &Setup, time: Duration) -> (Seen, f64) {
    let mut commands = 0;
    let seen = Fleet::run(seed, setup.clone(), async |fleet| {
        sleep(time).await;
        commands = lock(&fleet.redis).commands;
    });
    let commands = commands as f64 / time.as_secs_f64();
    println!(
        "seed {seed}, {} workers of {}, pushes {}: {} calls, {} refused, least share {:.2}, {commands:.0} commands a second",
        setup.workers,
        setup.callers,
        setup.has_pushes,
        seen.calls.len(),
        seen.refused,
        seen.least_share(setup.workers)
    );
    assert_eq!(seen.lost, 0, "seed {seed}");
    (seen, commands)
}

/// Without pushes a worker can sleep through its turn.
fn is_fair(seen: &Seen, setup: &Setup) -> bool {
    seen.least_share(setup.workers) >= if setup.has_pushes { 0.75 } else { 0.55 }
}

/// The setup with few and many callers, and with and without pushes.
fn variants(setup: Setup) -> impl Iterator<Item = (u64, Setup)> {
    let kinds = [(1, true), (1, false), (8, true), (8, false)];
    seeds(0..1).flat_map(move |seed| {
        kinds.map(|(callers, has_pushes)| {
            (
                seed,
                Setup {
                    callers,
                    has_pushes,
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
    assert!(seen.calls.len() >= 5 * 335 && commands * 5.0 <= seen.calls.len() as f64 * 1.1);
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
        let (least_calls, most_commands) = if setup.has_pushes {
            (74, 10.0)
        } else {
            (70, 30.0)
        };
        assert!(seen.most_in_flight == 2 && seen.calls.len() >= least_calls);
        assert!(commands <= most_commands && is_fair(&seen, &setup));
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
fn a_fleet_finds_a_silent_limit_about_as_well_as_one_worker() {
    let setup = |workers, callers| Setup {
        workers,
        callers,
        quota: Quota::Silent(50, secs(5)),
        ..Setup::default()
    };
    for seed in seeds(0..1) {
        let [(alone, _), (fleet, _)] =
            [setup(1, 10), setup(10, 1)].map(|setup| run(seed, &setup, secs(120)));
        let accepted = |seen: &Seen| seen.calls.len() - seen.refused;
        assert!(
            accepted(&fleet) * 10 >= accepted(&alone) * 9 && fleet.refused <= alone.refused * 2
        );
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
fn a_held_fleet_does_not_ask_redis_until_the_hold_ends() {
    let setup = Setup {
        quota: Quota::Silent(5, secs(100)),
        ..Setup::default()
    };
    let mut commands = Vec::new();
    let seen = Fleet::run(0, setup, async |fleet| {
        for _ in 0..2 {
            sleep(secs(45)).await;
            commands.push(lock(&fleet.redis).commands);
        }
    });
    assert!(seen.refused > 0 && commands[0] == commands[1]);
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

#[test]
fn quotas_that_come_back_bit_by_bit_are_spent_as_by_one_worker() {
    for (seed, quota) in seeds(0..1)
        .flat_map(|seed| [Quota::Sliding, Quota::Bucket].map(|kind| (seed, kind(50, secs(5)))))
    {
        let setup = |workers, callers| Setup {
            workers,
            callers,
            quota,
            ..Setup::default()
        };
        let [(alone, _), (fleet, _)] =
            [setup(1, 16), setup(8, 2)].map(|setup| run(seed, &setup, secs(40)));
        assert!(fleet.refused == 0 && fleet.calls.len() * 100 >= alone.calls.len() * 95);
    }
}

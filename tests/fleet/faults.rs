//! Whatever befalls Redis, no call is lost, written limits are exceeded by a tenth at most, and the fleet recovers.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use tower_pace::Policy;

use crate::{
    fleet::{Fleet, Setup},
    millis,
    network::Contents,
    secs, seeds,
};

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Down,
    Stalled,
    ReadOnly,
    Flushed,
    RestartedEmpty,
    /// The new primary lacks the last `lag` of the writes, and its clock is `error` microseconds ahead.
    Failover {
        lag: Duration,
        error: i64,
    },
    /// Requests and replies are lost, late and repeated.
    Noise,
    /// The first so many workers are cut off.
    Partition(usize),
    /// One worker is killed, and another started.
    WorkerRestarted,
}

impl Trouble {
    fn any(rng: &mut fastrand::Rng, workers: usize) -> Trouble {
        let failover = Trouble::Failover {
            lag: millis(rng.u64(..3_000)),
            error: rng.i64(-5..=5) * 10i64.pow(rng.u32(3..10)),
        };
        let all = [
            Trouble::Down,
            Trouble::Stalled,
            Trouble::ReadOnly,
            Trouble::Flushed,
            Trouble::RestartedEmpty,
            failover,
            Trouble::Noise,
            Trouble::Partition(rng.usize(1..workers)),
            Trouble::WorkerRestarted,
        ];
        all[rng.usize(..all.len())]
    }

    async fn befall(self, fleet: &mut Fleet, time: Duration) {
        let mut survivor = None;
        match self {
            Trouble::Down => fleet.redis().is_down = true,
            Trouble::Stalled => fleet.redis().stalled_until = Instant::now() + time,
            Trouble::ReadOnly => fleet.redis().is_read_only = true,
            Trouble::Flushed => fleet.redis().restore(Contents::new()),
            Trouble::RestartedEmpty => survivor = Some(Contents::new()),
            Trouble::Failover { lag, error } => {
                survivor = Some(fleet.redis().contents());
                sleep(lag).await;
                fleet.redis().clock += error;
            }
            Trouble::Noise => fleet.redis().noise = 0.02,
            Trouble::Partition(cut) => fleet.workers[..cut]
                .iter()
                .for_each(|worker| worker.wire.cut_for(time)),
            Trouble::WorkerRestarted => {
                fleet.kill_worker(fleet.workers.len() - 1);
                fleet.add_worker();
            }
        }
        if let Some(contents) = survivor {
            let mut redis = fleet.redis();
            redis.restore(contents);
            redis.is_down = true;
            redis.generation += 1;
        }
        sleep(time).await;
        let mut redis = fleet.redis();
        redis.is_down = false;
        redis.is_read_only = false;
        redis.noise = 0.0;
    }
}

/// A fleet that wants more than its written limit, and the troubles that it meets one after another.
#[derive(Debug)]
struct Story {
    limit: usize,
    span: Duration,
    setup: Setup,
    /// The quiet time before each, and how long it lasts.
    troubles: Vec<(Duration, Trouble, Duration)>,
}

impl Story {
    fn of(seed: u64) -> Story {
        let mut rng = fastrand::Rng::with_seed(seed);
        let limits = [
            (5, 10),
            (20, 60),
            (30, 60),
            (200, 60),
            (40, 2),
            (20, 1),
            (100, 10),
        ];
        let ((limit, span), workers) = (limits[rng.usize(..limits.len())], rng.usize(2..=12));
        let setup = Setup {
            workers,
            callers: [2, 4, 16][rng.usize(..3)],
            rest: [Duration::ZERO, millis(50)][rng.usize(..2)],
            policy: Policy::new().limit(limit as u64, secs(span)),
            round_trip: millis([2, 4, 20][rng.usize(..3)]),
            ..Setup::default()
        };
        let troubles = (0..rng.usize(1..=3)).map(|_| {
            let quiet = millis(rng.u64(1_000..span * 1_500 + 3_000));
            let longest = [1_000, 5_000, 50_000][rng.usize(..3)];
            (
                quiet,
                Trouble::any(&mut rng, workers),
                millis(rng.u64(100..longest)),
            )
        });
        let mut troubles: Vec<_> = troubles.collect();
        // A worker that starts before the others have found Redis emptied was not at work with them, and is not bound.
        for later in 1..troubles.len() {
            let was_lost = |(_, trouble, _): &(_, Trouble, _)| {
                matches!(
                    trouble,
                    Trouble::Flushed | Trouble::RestartedEmpty | Trouble::Failover { .. }
                )
            };
            if matches!(troubles[later].1, Trouble::WorkerRestarted)
                && troubles[..later].iter().any(was_lost)
            {
                troubles[later].0 = troubles[later].0.max(secs(21));
            }
        }
        Story {
            limit,
            span: secs(span),
            troubles,
            setup,
        }
    }
}

impl Story {
    /// A fleet that uses little of its limit, until it wants more than all of it at about the time of the first trouble.
    /// Only Redis's own faults befall it, since a worker that has not waited for the limit has no share left to it.
    fn of_a_rush(seed: u64) -> Story {
        let (mut story, mut rng) = (Story::of(seed), fastrand::Rng::with_seed(!seed));
        story
            .troubles
            .retain(|(_, trouble, _)| !matches!(trouble, Trouble::Partition(_) | Trouble::Noise));
        let first = story.troubles.first().map_or(secs(1), |(quiet, ..)| *quiet);
        story.setup.calm = (
            first.saturating_sub(secs(1)) + millis(rng.u64(..2_000)),
            secs(8),
        );
        story
    }
}

#[test]
fn any_run_of_faults_leaves_the_limit_kept_and_the_fleet_at_work() {
    check(Story::of);
}

#[test]
fn so_does_a_fault_just_as_a_quiet_fleet_becomes_busy() {
    check(Story::of_a_rush);
}

fn check(story_of: fn(u64) -> Story) {
    let (mut worst, mut slowest, mut failures) = (0.0f64, f64::MAX, Vec::new());
    for seed in seeds(0..6) {
        let story = story_of(seed);
        // Seeing the fleet back at full speed takes several times as long as the story, so only some stories go on to that.
        let goes_on = seed.is_multiple_of(20);
        let (mut recovered, measured) = (Duration::ZERO, (story.span * 4).max(secs(20)));
        let seen = Fleet::run(seed, story.setup.clone(), async |fleet| {
            for (quiet, trouble, time) in &story.troubles {
                sleep(*quiet).await;
                trouble.befall(fleet, *time).await;
            }
            // A dead worker keeps its share for a minute after it was expected.
            sleep(if goes_on {
                secs(85)
            } else {
                story.span + secs(10)
            })
            .await;
            recovered = fleet.elapsed();
            sleep(measured * u32::from(goes_on)).await;
        });
        // Under a tiny limit, the workers that are cut off can be due all of it, and the rest still get one call a span.
        let is_partition =
            |(_, trouble, _): &(_, Trouble, _)| matches!(trouble, Trouble::Partition(_));
        let one_more =
            story.limit < story.setup.workers * 2 && story.troubles.iter().any(is_partition);
        let most = seen.most_in_any(story.span);
        let is_over = most > (story.limit * 11 / 10).max(story.limit + usize::from(one_more));
        let most = most as f64 / story.limit as f64;
        let possible = story.limit as f64 * measured.div_duration_f64(story.span);
        let spent = seen.between(recovered, recovered + measured) as f64 / possible;
        let spent = if goes_on { spent } else { 1.0 };
        (worst, slowest) = (worst.max(most), slowest.min(spent));
        if seen.lost > 0 || is_over || spent < 0.75 {
            let Story {
                limit,
                span,
                setup,
                troubles,
            } = story;
            failures.push(format!(
                "seed {seed}: {} lost, {most:.2} of the limit, then {spent:.2} spent; {limit} per {span:?}, {} workers, {troubles:.1?}",
                seen.lost, setup.workers
            ));
        }
    }
    println!(
        "at most {worst:.3} of the limit in any span; at least {slowest:.3} of it spent afterwards"
    );
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn through_a_long_outage_the_fleet_goes_on_at_nearly_its_limit() {
    for (limit, workers) in [(40, 10), (5, 8)] {
        let setup = Setup {
            workers,
            callers: 4,
            policy: Policy::new().limit(limit, secs(2)),
            ..Setup::default()
        };
        let seen = Fleet::run(0, setup, async |fleet| {
            sleep(secs(5)).await;
            Trouble::Down.befall(fleet, secs(105)).await;
        });
        let spent = seen.between(secs(10), secs(110)) as f64 / (limit * 50) as f64;
        assert!(
            spent >= 0.88 && seen.most_in_any(secs(2)) * 10 <= limit as usize * 11,
            "{spent}"
        );
    }
}

/// The worker has long stopped trying Redis by the time that it is back.
#[test]
fn a_call_long_after_an_outage_tries_redis_first() {
    let setup = Setup {
        workers: 1,
        rest: secs(100_000),
        policy: Policy::new().require_store(true),
        ..Setup::default()
    };
    let seen = Fleet::run(0, setup, async |fleet| {
        Trouble::Down.befall(fleet, secs(100)).await;
        sleep(secs(100_000)).await;
    });
    assert!(seen.lost == 1 && !seen.calls.is_empty());
}

#[test]
fn workers_that_start_while_redis_is_down_keep_the_limit() {
    let setup = Setup {
        workers: 0,
        callers: 8,
        policy: Policy::new().limit(20, secs(2)),
        ..Setup::default()
    };
    let seen = Fleet::run(0, setup, async |fleet| {
        fleet.redis().is_down = true;
        (0..5).for_each(|_| fleet.add_worker());
        Trouble::Down.befall(fleet, secs(20)).await;
        sleep(secs(20)).await;
    });
    assert!(
        seen.most_in_any(secs(2)) <= 22 && seen.between(secs(0), secs(20)) >= 80 && seen.lost == 0
    );
}

#[test]
fn so_do_short_runs_one_after_another() {
    let setup = Setup {
        workers: 0,
        policy: Policy::new().limit(10, secs(60)),
        ..Setup::default()
    };
    let seen = Fleet::run(0, setup, async |fleet| {
        fleet.redis().is_down = true;
        for run in 0..14 {
            fleet.add_worker();
            while fleet.calls() <= run {
                sleep(millis(100)).await;
            }
            fleet.kill_worker(run);
        }
    });
    assert!(seen.calls.len() == 14 && seen.most_in_any(secs(60)) <= 11);
}

#[test]
fn calls_in_flight_keep_their_places_through_a_short_outage() {
    let setup = Setup {
        workers: 1,
        callers: 4,
        policy: Policy::new().max_concurrency(4).start_at_full_speed(true),
        answer: secs(120),
        ..Setup::default()
    };
    let seen = Fleet::run(0, setup, async |fleet| {
        sleep(secs(1)).await;
        Trouble::Down.befall(fleet, secs(4)).await;
        sleep(secs(2)).await;
        fleet.add_worker();
        sleep(secs(300)).await;
    });
    assert_eq!(seen.most_in_flight, 4);
}

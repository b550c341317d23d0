//! Many workers with one caller each, and Redis some way off. The workers are layers in this process, each with
//! connections of its own.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tower_pace::{Policy, RateLimitLayer, RedisStore};

use super::{call, proxy, server::Redis};

/// The first scout is over by then.
const WARM_UP: Duration = Duration::from_secs(3);
const RUN: Duration = Duration::from_secs(10);

struct Case {
    name: &'static str,
    workers: usize,
    round_trip: Duration,
    answer: Duration,
    policy: Policy,
    /// The calls a second that the workers would make if Redis cost nothing.
    possible: f64,
}

fn plenty(workers: usize, round_trip: u64) -> Case {
    Case {
        name: "None that binds",
        workers,
        round_trip: Duration::from_millis(round_trip),
        answer: Duration::from_millis(100),
        policy: Policy::new(),
        possible: workers as f64 * 10.0,
    }
}

/// A call counts until a second after its answer, so 50 a second is 50 in each 1.1 s.
fn limited(round_trip: u64) -> Case {
    Case {
        name: "50 a second",
        policy: Policy::new().limit(50, Duration::from_secs(1)),
        possible: 50.0 / 1.1,
        ..plenty(50, round_trip)
    }
}

fn spaced(round_trip: u64) -> Case {
    Case {
        name: "`min_gap` of 10 ms",
        policy: Policy::new().min_gap(Duration::from_millis(10)),
        possible: 100.0,
        ..plenty(50, round_trip)
    }
}

fn capped() -> Case {
    Case {
        name: "2 at once, answers of 1 s",
        answer: Duration::from_secs(1),
        policy: Policy::new().max_concurrency(2),
        possible: 2.0,
        ..plenty(12, 5)
    }
}

async fn worker(case: &Case, url: &str) -> RateLimitLayer {
    let store = RedisStore::connect(url).await.unwrap();
    // A worker that went on without Redis would flatter the figures, so its calls fail instead.
    let policy = case.policy.clone().require_store(true);
    RateLimitLayer::builder()
        .policy(policy)
        .store(store)
        .build()
}

async fn measure(case: Case) {
    let redis = Redis::start(&[]);
    let url = proxy::delaying(redis.port, case.round_trip);
    let mut layers = Vec::new();
    for _ in 0..case.workers {
        layers.push(worker(&case, &url).await);
    }
    let ends = RefCell::new(Vec::new());
    let callers = layers.iter().map(async |layer| {
        loop {
            call(layer, case.answer).await;
            ends.borrow_mut().push(Instant::now());
        }
    });
    let watch = async {
        tokio::time::sleep(WARM_UP).await;
        redis.ask::<()>("CONFIG RESETSTAT");
        let calls = ends.borrow().len();
        tokio::time::sleep(RUN).await;
        (redis.commands(), ends.borrow().len() - calls)
    };
    let (commands, calls) = tokio::select! {
        _ = join_all(callers) => unreachable!("callers never stop"),
        counts = watch => counts,
    };
    let busy = redis.script_time().div_f64(calls as f64);
    let [commands, rate] = [commands as f64, calls as f64].map(|count| count / RUN.as_secs_f64());
    println!(
        "| {} | {} | {:.0?} | {rate:.1} | {:.0}% | {commands:.0} | {busy:.0?} |",
        case.name,
        case.workers,
        case.round_trip,
        rate / case.possible * 100.0
    );
}

pub async fn run() {
    println!(
        "| Limit | Workers | Round trip | Calls a second | Of the possible | Commands a second | Redis's time a call |\n|-|-:|-:|-:|-:|-:|-:|"
    );
    let cases = [
        plenty(50, 5),
        plenty(200, 5),
        plenty(400, 5),
        limited(20),
        spaced(20),
        capped(),
    ];
    for case in cases {
        measure(case).await;
    }
}

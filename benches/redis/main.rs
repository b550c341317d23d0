//! What sharing through Redis costs: round trips, latency, and calls a second on one host.
//!
//! `cargo bench --bench redis --features redis`. It starts its own `redis-server`. Add `-- near` or `-- far` for one half.

mod far;
mod proxy;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/redis/server.rs"]
mod server;

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use http::{Request, Response};
use server::Redis;
use tower::{Layer, service_fn};
use tower_pace::{RateLimitLayer, RedisStore};

const CALLERS: usize = 64;
const RUN: Duration = Duration::from_secs(5);
const SAMPLES: usize = 5_000;

/// One call to a host that answers after `delay` and states a budget that never runs out.
async fn call(layer: &RateLimitLayer, delay: Duration) {
    let host = service_fn(async |_| {
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        Response::builder()
            .header(
                "ratelimit",
                "limit=1000000000, remaining=900000000, reset=60",
            )
            .body(())
    });
    layer
        .layer(host)
        .send(Request::get("http://api.example.com/").body(()).unwrap())
        .await
        .unwrap();
}

async fn connect(url: &str) -> RateLimitLayer {
    RateLimitLayer::builder()
        .store(RedisStore::connect(url).await.unwrap())
        .build()
}

async fn timed(step: impl Future<Output = ()>) -> Duration {
    let start = Instant::now();
    step.await;
    start.elapsed()
}

async fn alone(redis: &Redis) {
    let layer = connect(&redis.url()).await;
    let mut bare = redis::Client::open(redis.url())
        .unwrap()
        .get_multiplexed_async_connection()
        .await
        .unwrap();
    let (mut pings, mut calls) = (Vec::new(), Vec::new());
    for _ in 0..SAMPLES {
        pings.push(timed(async { redis::cmd("PING").exec_async(&mut bare).await.unwrap() }).await);
        calls.push(timed(call(&layer, Duration::ZERO)).await);
    }
    let [ping, added] = [pings, calls].map(|mut times| *times.select_nth_unstable(SAMPLES / 2).1);
    let (commands, ratio) = (redis.commands(), added.div_duration_f64(ping));
    println!(
        "alone, back to back: {:.2} round trips a call; median {added:.0?} added, PING {ping:.0?}, ratio {ratio:.2}",
        commands as f64 / SAMPLES as f64
    );

    for _ in 0..200 {
        call(&layer, Duration::from_millis(5)).await;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    println!(
        "alone, with pauses: {:.2} round trips a call",
        (redis.commands() - commands) as f64 / 200.0
    );
    let keys = redis.ask::<Vec<String>>("KEYS *");
    let size: u64 = keys
        .iter()
        .map(|key| redis.ask::<u64>(&format!("MEMORY USAGE {key} SAMPLES 0")))
        .sum();
    println!("the host's keys take {size} bytes");
}

/// Prints how many calls its callers made.
async fn work(url: &str) {
    let (layer, start) = (connect(url).await, Instant::now());
    let callers = (0..CALLERS).map(async |_| {
        let mut calls = 0u64;
        while start.elapsed() < RUN {
            call(&layer, Duration::from_millis(1)).await;
            calls += 1;
        }
        calls
    });
    println!("{}", join_all(callers).await.into_iter().sum::<u64>());
    layer.flush().await.expect("it never went on without Redis");
}

fn fleet(workers: usize) {
    let (redis, start) = (Redis::start(&[]), Instant::now());
    let mut worker = Command::new(std::env::current_exe().unwrap());
    worker
        .env("TOWER_PACE_WORKER", redis.url())
        .stdout(Stdio::piped());
    let running: Vec<_> = (0..workers).map(|_| worker.spawn().unwrap()).collect();
    let outputs = running
        .into_iter()
        .map(|worker| worker.wait_with_output().unwrap());
    let counts: Vec<f64> = outputs
        .map(|output| {
            String::from_utf8_lossy(&output.stdout)
                .trim()
                .parse()
                .unwrap()
        })
        .collect();
    let (calls, least) = (
        counts.iter().sum::<f64>(),
        counts.iter().copied().fold(f64::MAX, f64::min),
    );
    let (rate, trips) = (
        calls / start.elapsed().as_secs_f64(),
        redis.commands() as f64 / calls,
    );
    println!(
        "| {workers} | {rate:.0} | {trips:.3} | {:.2} |",
        least * workers as f64 / calls
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if let Ok(url) = std::env::var("TOWER_PACE_WORKER") {
        return work(&url).await;
    }
    let is_asked = |half: &str| std::env::args().any(|argument| argument == half);
    if !is_asked("far") {
        near().await;
    }
    if !is_asked("near") {
        far::run().await;
    }
}

async fn near() {
    alone(&Redis::start(&[])).await;
    println!(
        "| Workers | Calls a second | Round trips a call | Least worker's share of the mean |\n|-:|-:|-:|-:|"
    );
    [1, 4, 16].into_iter().for_each(fleet);
}

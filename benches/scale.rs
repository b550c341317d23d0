//! Long queues, many hosts, many cancellations, and the largest robots.txt.
//!
//! `cargo bench --bench scale --features robots`

use std::{
    alloc::System,
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use http::{Request, Response};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tokio::{runtime, task::JoinSet};
use tower::{Layer, service_fn};
use tower_pace::{Limit, Policy, RateLimitLayer};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MILLION: u64 = 1_000_000;

fn get(host: impl std::fmt::Display) -> Request<()> {
    Request::get(format!("http://{host}.example.com/"))
        .body(())
        .unwrap()
}

fn paused() -> runtime::Runtime {
    runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
}

fn mebibytes(region: &Region<'_, System>) -> f64 {
    let change = region.change();
    (change.bytes_allocated as f64 - change.bytes_deallocated as f64) / f64::from(1 << 20)
}

/// Real time for each of `waiters` tasks that queue at once under 1,000 calls a second of virtual time.
fn time_a_waiter(waiters: u32) -> Duration {
    let runs = (0..5).map(|_| {
        paused().block_on(async {
            let layer = RateLimitLayer::builder()
                .policy(Policy::new().limit(1_000, Duration::from_secs(1)))
                .build();
            let (client, start) = (
                layer.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(())))),
                Instant::now(),
            );
            let results = (0..waiters)
                .map(|_| client.send(get("a")))
                .collect::<JoinSet<_>>()
                .join_all()
                .await;
            assert!(results.iter().all(Result::is_ok));
            start.elapsed() / waiters
        })
    });
    runs.min().unwrap()
}

/// The most heap in use while a million hosts, each stating a quota, are called once.
fn many_hosts() -> f64 {
    paused().block_on(async {
        let (layer, region) = (RateLimitLayer::new(), Region::new(ALLOCATOR));
        let client = layer.layer(service_fn(async |request: Request<()>| {
            match request.uri().host() {
                Some("held.example.com") => Response::builder()
                    .status(429)
                    .header("retry-after", 3_600)
                    .body(()),
                Some("queued.example.com") => Response::builder()
                    .header("ratelimit", "limit=100, remaining=0, reset=60")
                    .body(()),
                _ => Response::builder()
                    .header("ratelimit", "limit=100, remaining=99, reset=60")
                    .body(()),
            }
        }));
        client.send(get("held")).await.unwrap();
        client.send(get("queued")).await.unwrap();
        let (waiter, mut peak) = (tokio::spawn(client.send(get("queued"))), 0.0_f64);
        tokio::task::yield_now().await;
        for host in 0..MILLION {
            client.send(get(host)).await.unwrap();
            peak = peak.max(mebibytes(&region));
        }
        assert!(client.send(get("held")).await.is_err(), "the hold survives");
        assert_eq!(
            layer.status("queued.example.com").unwrap().queued(),
            1,
            "the queue survives"
        );
        waiter.await.unwrap().unwrap();
        peak
    })
}

/// Real time for each call, where each of `keys` has two calls under a limit of one a minute. So half of them wait at once.
fn time_with_keys(keys: u32) -> Duration {
    let rounds = (0..300_000 / keys).map(|_| {
        paused().block_on(async {
            let each_path = Limit::new(1, Duration::from_secs(60))
                .per_key(|request| Some(request.path().to_owned()));
            let layer = RateLimitLayer::builder()
                .policy(Policy::new().written(each_path))
                .build();
            let (client, start) = (
                layer.layer(service_fn(async |_| Response::builder().body(()))),
                Instant::now(),
            );
            let call = |call| {
                client.send(
                    Request::get(format!("http://a.test/{}", call % keys))
                        .body(())
                        .unwrap(),
                )
            };
            let results = JoinSet::from_iter((0..2 * keys).map(call)).join_all().await;
            assert!(results.iter().all(Result::is_ok));
            start.elapsed() / (2 * keys)
        })
    });
    let mut rounds = Vec::from_iter(rounds);
    let middle = rounds.len() / 2;
    *rounds.select_nth_unstable(middle).1
}

/// Real time for each call in all, where each of two threads calls these scopes of one host in turn.
fn time_with_scopes(scopes: u64) -> Duration {
    let policy = Policy::new().scope_by(|request| Some(request.path().to_owned()));
    let layer = RateLimitLayer::builder()
        .policy(policy)
        .max_idle_hosts(200_000)
        .build();
    let client = layer.layer(service_fn(async |_| Response::builder().body(())));
    let work = |calls: std::ops::Range<u64>| {
        let mut builder = runtime::Builder::new_current_thread();
        builder.enable_time().build().unwrap().block_on(async {
            for call in calls {
                let request = Request::get(format!("http://a.test/{}", call % scopes));
                client.send(request.body(()).unwrap()).await.unwrap();
            }
        })
    };
    work(0..scopes);
    let start = Instant::now();
    std::thread::scope(|threads| {
        threads.spawn(|| work(0..MILLION / 2));
        work(scopes / 2..scopes / 2 + MILLION / 2);
    });
    start.elapsed() / MILLION as u32
}

/// The bytes that each of this many idle hosts takes, and the time to ask for the layer's `Load`.
fn idle_hosts(hosts: u32, headers: &[(&str, &str)]) -> (f64, Duration) {
    paused().block_on(async {
        let (layer, region) = (RateLimitLayer::new(), Region::new(ALLOCATOR));
        let client = layer.layer(service_fn(async |_| {
            let with_header = |response: http::response::Builder, (name, value): &(&str, &str)| {
                response.header(*name, *value)
            };
            headers
                .iter()
                .fold(Response::builder(), with_header)
                .body(())
        }));
        for host in 0..hosts {
            client.send(get(host)).await.unwrap();
        }
        let (bytes, start) = (mebibytes(&region) * f64::from(1 << 20), Instant::now());
        #[cfg(feature = "load")]
        for _ in 0..10_000 {
            std::hint::black_box(tower::load::Load::load(&client));
        }
        (bytes / f64::from(hosts), start.elapsed() / 10_000)
    })
}

/// A million calls on four threads, a third of them dropped at a random moment.
fn cancellations() {
    static SEEN: AtomicU64 = AtomicU64::new(0);
    let runtime = runtime::Builder::new_multi_thread()
        .worker_threads(4)
        .enable_time()
        .build()
        .unwrap();
    let layer = RateLimitLayer::builder()
        .policy(Policy::new().max_concurrency(16))
        .build();
    let client = layer.layer(service_fn(|_| {
        let is_refused = SEEN.fetch_add(1, Ordering::Relaxed) % 50_000 == 49_999;
        async move {
            tokio::task::yield_now().await;
            Response::builder()
                .status(if is_refused { 429 } else { 200 })
                .header("retry-after", "0.01")
                .body(())
        }
    }));
    let (region, start) = (Region::new(ALLOCATOR), Instant::now());
    let caller = |seed| {
        let (client, mut rng) = (client.clone(), fastrand::Rng::with_seed(seed));
        async move {
            let [mut answered, mut dropped] = [0u64; 2];
            for _ in 0..MILLION / 500 {
                let patience = if rng.u8(..3) == 0 {
                    rng.usize(..6)
                } else {
                    usize::MAX
                };
                let give_up = async {
                    for _ in 0..patience.min(6) {
                        tokio::task::yield_now().await;
                    }
                    if patience == usize::MAX {
                        std::future::pending().await
                    }
                };
                tokio::select! {
                    response = client.send(get(rng.u8(..4))) => answered += u64::from(response.unwrap().status() == 200),
                    () = give_up => dropped += 1,
                }
            }
            [answered, dropped]
        }
    };
    let all = async {
        tokio::time::timeout(
            Duration::from_secs(300),
            (0..500).map(caller).collect::<JoinSet<_>>().join_all(),
        )
        .await
    };
    let tallies = runtime.block_on(all).expect("no call hangs");
    let [answered, dropped] =
        [0, 1].map(|kind| tallies.iter().map(|tally| tally[kind]).sum::<u64>());
    let leaked: usize = layer
        .statuses()
        .iter()
        .map(|host| host.queued() + host.in_flight())
        .sum();
    println!(
        "a million calls: {answered} answered, {dropped} dropped, {} lost, {leaked} places and {:.2} MiB left, in {:.1?}",
        MILLION - answered - dropped,
        mebibytes(&region),
        start.elapsed(),
    );
    assert_eq!((answered + dropped, leaked), (MILLION, 0));
}

/// The first call reads 490 KB of rules with `*` and `$`, and each call is matched against them all.
#[cfg(feature = "robots")]
fn largest_robots_txt() {
    use tower::ServiceExt;
    use tower_pace::robots::RobotsLayer;

    let rules = (0..22_500).map(|rule| format!("Disallow: /*/{rule}.x$\n"));
    let file = bytes::Bytes::from(format!("User-agent: *\n{}", rules.collect::<String>()));
    let site = service_fn(move |_| {
        let response = Response::new(http_body_util::Full::new(file.clone()));
        std::future::ready(Ok::<_, Infallible>(response))
    });
    paused().block_on(async {
        let region = Region::new(ALLOCATOR);
        let client = RobotsLayer::new(&RateLimitLayer::new(), "bot").unwrap().layer(site);
        let call = async || {
            let request = Request::get("http://example.com/articles/2027/01/a-page-of-usual-length.html");
            let start = Instant::now();
            client.clone().oneshot(request.body(()).unwrap()).await.unwrap();
            start.elapsed()
        };
        let (first, later) = (call().await, call().await);
        println!(
            "robots.txt of 490 KB: {first:.1?} for the first call, {later:.1?} for a later one, {:.2} MiB kept",
            mebibytes(&region)
        );
    });
}

fn main() {
    let [few, many] = [10_000, 100_000].map(time_a_waiter);
    println!(
        "a waiter: {few:.2?} at 10,000 queued, {many:.2?} at 100,000, ratio {:.2}",
        many.div_duration_f64(few)
    );
    let [few, many] = [100, 100_000].map(time_with_keys);
    println!(
        "a call: {few:.2?} with 100 waiting keys, {many:.2?} with 100,000, ratio {:.2}",
        many.div_duration_f64(few)
    );
    let [few, many] = [2, 100_000].map(time_with_scopes);
    println!("a call on two threads: {few:.2?} with 2 scopes, {many:.2?} with 100,000");
    let quota = [("ratelimit", "limit=100, remaining=99, reset=60")];
    let [(_, few), (plain, many), (stating, _)] = [
        idle_hosts(30, &[]),
        idle_hosts(30_000, &[]),
        idle_hosts(30_000, &quota),
    ];
    println!("an idle host: {plain:.0} bytes, or {stating:.0} if it states a quota");
    println!("Load: {few:.0?} with 30 idle hosts, {many:.0?} with 30,000");
    println!("a million hosts: {:.1} MiB at most", many_hosts());
    cancellations();
    #[cfg(feature = "robots")]
    largest_robots_txt();
}

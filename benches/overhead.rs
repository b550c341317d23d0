//! The time added to a call that need not wait, beside a stack assembled from other crates.
//!
//! `cargo bench --bench overhead`

use std::{
    cell::RefCell,
    convert::Infallible,
    future::{Ready, ready},
    hint::black_box,
    num::NonZeroU32,
    pin::pin,
    sync::{Arc, Barrier},
    task::{Context, Poll, Waker},
    time::Instant,
};

use governor::DefaultKeyedRateLimiter;
use http::{Request, Response, uri::Authority};
use tower::{BoxError, Service, ServiceBuilder, service_fn};
use tower_pace::RateLimitLayer;

const CALLS: u32 = 20_000;
const ROUNDS: usize = 41;

/// The headers of a response from api.github.com.
const GITHUB: &[(&str, &str)] = &[
    ("date", "Fri, 15 Jan 2027 08:00:00 GMT"),
    ("content-type", "application/json; charset=utf-8"),
    ("cache-control", "private, max-age=60, s-maxage=60"),
    ("vary", "Accept, Authorization, Cookie, X-GitHub-OTP"),
    ("etag", "W/\"0f6d1c3a9b7e4c25a8d0e1f2a3b4c5d6\""),
    ("last-modified", "Thu, 14 Jan 2027 17:12:09 GMT"),
    ("x-oauth-scopes", "repo"),
    ("x-accepted-oauth-scopes", ""),
    ("x-github-media-type", "github.v3; format=json"),
    ("x-github-api-version-selected", "2022-11-28"),
    ("x-ratelimit-limit", "5000"),
    ("x-ratelimit-remaining", "4321"),
    ("x-ratelimit-reset", "1800001500"),
    ("x-ratelimit-used", "679"),
    ("x-ratelimit-resource", "core"),
    (
        "access-control-expose-headers",
        "ETag, Link, Location, Retry-After, X-RateLimit-Limit",
    ),
    ("access-control-allow-origin", "*"),
    (
        "strict-transport-security",
        "max-age=31536000; includeSubdomains; preload",
    ),
    ("x-frame-options", "deny"),
    ("x-content-type-options", "nosniff"),
    ("x-xss-protection", "0"),
    (
        "referrer-policy",
        "origin-when-cross-origin, strict-origin-when-cross-origin",
    ),
    ("content-security-policy", "default-src 'none'"),
    ("server", "github.com"),
    ("x-github-request-id", "C0DE:1A2B:3C4D5E:6F7A8B:65A4F000"),
];

thread_local! {
    /// One response goes round and round, so that making it is not measured.
    static RESPONSE: RefCell<Option<Response<()>>> = const { RefCell::new(None) };
}

fn answer(request: Request<()>) -> Ready<Result<Response<()>, Infallible>> {
    black_box(request);
    ready(Ok(RESPONSE.take().expect("it was put back")))
}

/// Copies each request, reads each response's limits, and would retry a 429.
#[derive(Clone)]
struct RetryRefusals;

impl<E> tower::retry::Policy<Request<()>, Response<()>, E> for RetryRefusals {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Request<()>,
        result: &mut Result<Response<()>, E>,
    ) -> Option<Ready<()>> {
        let response = result.as_ref().ok()?;
        drop(black_box(rate_limits::RateLimit::new(response.headers())));
        (response.status() == 429).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Request<()>) -> Option<Request<()>> {
        Some(request.clone())
    }
}

trait Client: Service<Request<()>, Response = Response<()>> + Clone + Send {}

impl<S: Service<Request<()>, Response = Response<()>> + Clone + Send> Client for S {}

/// Keyed governor, tower's `Retry` and the rate-limits parser.
fn assembled() -> impl Client {
    let limiter = Arc::new(DefaultKeyedRateLimiter::<Authority>::keyed(
        governor::Quota::per_second(NonZeroU32::new(1_000_000_000).unwrap()),
    ));
    ServiceBuilder::new()
        .retry(RetryRefusals)
        .service_fn(move |request: Request<()>| {
            let allowed = request
                .uri()
                .authority()
                .is_some_and(|host| limiter.check_key(host).is_ok());
            ready(if allowed {
                answer(request).into_inner().map_err(BoxError::from)
            } else {
                Err("over the limit".into())
            })
        })
}

/// Nanoseconds and allocations a call. It runs outside any runtime, where a timer would panic.
fn measure(
    client: &impl Client,
    headers: &[(&'static str, &'static str)],
    threads: usize,
) -> (f64, f64) {
    let start_line = Barrier::new(threads);
    let work = |client: &mut dyn FnMut(Request<()>) -> Response<()>| {
        let response = headers
            .iter()
            .fold(Response::builder(), |response, (name, value)| {
                response.header(*name, *value)
            });
        RESPONSE.set(response.body(()).ok());
        let request = Request::get("https://api.github.com/repos/tower-rs/tower")
            .header("accept", "application/json");
        let request = request
            .header("authorization", "Bearer token")
            .header("user-agent", "bench")
            .body(())
            .unwrap();
        start_line.wait();
        let start = Instant::now();
        let heap = allocation_counter::measure(|| {
            (0..CALLS).for_each(|_| RESPONSE.set(Some(client(request.clone()))))
        });
        [start.elapsed().as_nanos() as f64, heap.count_total as f64]
    };
    let totals: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads)
            .map(|_| client.clone())
            .map(|mut client| scope.spawn(move || work(&mut |request| call(&mut client, request))))
            .collect();
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .collect()
    });
    [0, 1]
        .map(|figure| {
            totals.iter().map(|total| total[figure]).sum::<f64>()
                / f64::from(CALLS)
                / threads as f64
        })
        .into()
}

fn call(client: &mut impl Client, request: Request<()>) -> Response<()> {
    let cx = &mut Context::from_waker(Waker::noop());
    assert!(client.poll_ready(cx).is_ready());
    match pin!(client.call(request)).poll(cx) {
        Poll::Ready(Ok(response)) => response,
        _ => panic!("the call had to wait"),
    }
}

fn main() {
    let silent: Vec<_> = GITHUB
        .iter()
        .copied()
        .filter(|(name, _)| !name.contains("ratelimit"))
        .collect();
    println!(
        "| Response | Threads | tower-pace | Assembled | Ratio | Allocations, tower-pace | Allocations, assembled |"
    );
    println!("|-|-:|-:|-:|-:|-:|-:|");
    for (name, headers, threads) in [
        ("GitHub's headers", GITHUB, 1),
        ("no limit stated", &silent, 1),
        ("GitHub's headers", GITHUB, 2),
    ] {
        let (bare, theirs) = (service_fn(answer), assembled());
        let ours = ServiceBuilder::new()
            .layer(RateLimitLayer::new())
            .service(bare);
        // The scout, and the first calls of a host that states nothing, would have a second thread wait.
        measure(&ours, headers, 1);
        let mut rounds: Vec<_> = (0..ROUNDS)
            .map(|_| {
                [
                    measure(&bare, headers, threads),
                    measure(&ours, headers, threads),
                    measure(&theirs, headers, threads),
                ]
            })
            .collect();
        // The median round, by how the two stacks compare: a busy moment slows both.
        let ratio =
            |[bare, ours, theirs]: &[(f64, f64); 3]| (ours.0 - bare.0) / (theirs.0 - bare.0);
        let [bare, ours, theirs] = *rounds
            .select_nth_unstable_by(ROUNDS / 2, |a, b| ratio(a).total_cmp(&ratio(b)))
            .1;
        let [(ours, our_allocations), (theirs, their_allocations)] =
            [ours, theirs].map(|(nanos, count)| (nanos - bare.0, count - bare.1));
        println!(
            "| {name} | {threads} | {ours:.0} ns | {theirs:.0} ns | {:.2} | {our_allocations:.1} | {their_allocations:.1} |",
            ours / theirs
        );
    }
}

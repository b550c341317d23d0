//! The layer among other Tower layers.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use futures_util::future::join_all;
use http::Request;
use tokio::time::sleep;
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_pace::{Policy, RateLimitLayer};

use crate::mock::*;

pub fn paced(
    policy: Policy,
) -> ServiceBuilder<tower::layer::util::Stack<RateLimitLayer, tower::layer::util::Identity>> {
    ServiceBuilder::new().layer(RateLimitLayer::builder().policy(policy).build())
}

#[tokio::test(start_paused = true)]
async fn an_idle_readied_clone_blocks_nobody_and_calls_compile_in_tasks() {
    let server = Mock::new(|hit| after(0.1, if hit.index == 3 { reply(429, "") } else { ok() }));
    let client = paced(Policy::new())
        .concurrency_limit(1)
        .buffer(2)
        .service(server.clone());
    fn is_shareable(_: &(impl Clone + Send + Sync)) {}
    is_shareable(&client);
    let mut idle = client.clone();
    ServiceExt::<Request<String>>::ready(&mut idle)
        .await
        .unwrap();

    let tasks = (0..50).map(|n| {
        let mut client = client.clone();
        tokio::spawn(async move {
            if n % 2 == 0 {
                client.send(get("/")).await
            } else {
                client.ready().await?.call(get("/")).await
            }
        })
    });
    assert!(
        join_all(tasks)
            .await
            .into_iter()
            .all(|result| result.unwrap().unwrap().status() == 200)
    );
}

#[tokio::test(start_paused = true)]
async fn a_hold_binds_calls_that_waited_for_readiness_and_frees_their_permits() {
    let server = Mock::new(|hit| {
        after(
            1.0,
            if hit.index == 1 {
                reply(429, "retry-after: 100")
            } else {
                ok()
            },
        )
    });
    let client = paced(Policy::new())
        .concurrency_limit(1)
        .service(server.clone());
    let held = join_all((0..6).map(|_| client.send(get("/"))));
    tokio::join!(held, async {
        sleep(secs(5.0)).await;
        client.send(get("http://b.test/")).await.unwrap();
    });
    assert_eq!(server.times()[..3], [0.0, 1.0, 5.0]);
    assert!(server.times()[3] >= 102.0);
}

#[tokio::test(start_paused = true)]
async fn pace_and_limits_bind_when_readiness_took_long() {
    for (policy, least) in [
        (Policy::new().min_gap(secs(1.0)), 1.0),
        (Policy::new().limit(1, secs(1.0)), 1.0),
    ] {
        let server = Mock::new(|hit| after(if hit.index == 1 { 20.0 } else { 0.0 }, ok()));
        let client = paced(policy).concurrency_limit(1).service(server.clone());
        assert!(
            join_all((0..10).map(|_| client.send(get("/"))))
                .await
                .iter()
                .all(Result::is_ok)
        );
        assert!(
            server.gaps().iter().all(|gap| *gap >= least - 1e-6),
            "{:?}",
            server.gaps()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_transport_error_passes_through_and_is_not_retried() {
    let calls = Arc::new(AtomicUsize::new(0));
    let client = RateLimitLayer::new().layer(service_fn(|_: Request<String>| {
        calls.fetch_add(1, Ordering::Relaxed);
        async { Err::<http::Response<()>, BoxError>(std::io::Error::other("dropped").into()) }
    }));
    let start = tokio::time::Instant::now();
    for result in join_all((0..3).map(|_| client.send(post("/")))).await {
        assert!(result.unwrap_err().is::<std::io::Error>());
    }
    assert_eq!(
        (calls.load(Ordering::Relaxed), start.elapsed()),
        (3, secs(0.0))
    );
}

#[tokio::test(start_paused = true)]
async fn a_signing_layer_beneath_signs_each_attempt_after_its_wait() {
    let server = Mock::first(429, "retry-after: 30");
    let clock = server.clone();
    let sign = move |mut request: Request<String>| {
        request
            .headers_mut()
            .append("x-signed-at", (clock.now() as u64 / 30).into());
        request
    };
    paced(Policy::new())
        .map_request(sign)
        .service(server.clone())
        .send(tagged(post("/"), 7u8))
        .await
        .unwrap();
    let retry = &server.hits()[1].head;
    assert_eq!(
        retry
            .headers
            .get_all("x-signed-at")
            .iter()
            .collect::<Vec<_>>(),
        ["1"]
    );
    assert_eq!(retry.extensions.get(), Some(&7u8));
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_limit_above_a_buffer_keeps_a_written_limit() {
    let server = Mock::new(|hit| {
        after(
            if (20..24).contains(&hit.index) {
                10.0
            } else {
                0.05
            },
            ok(),
        )
    });
    let client = paced(Policy::new().limit(10, secs(1.0)))
        .concurrency_limit(4)
        .buffer(1_024)
        .service(server.clone());
    let replies = join_all((0..200).map(|_| client.send(get("/")))).await;
    assert!(replies.iter().all(Result::is_ok));
    assert!(
        server
            .times()
            .windows(11)
            .all(|times| times[10] - times[0] >= 1.0)
    );
}

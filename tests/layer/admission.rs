//! Features that each work alone work together too: a call waits only for what it lacks, and holds nothing meanwhile.

use std::{
    future::poll_fn,
    pin::pin,
    sync::atomic::{AtomicUsize, Ordering},
};

use futures_util::future::join_all;
use http::Request;
use tokio::time::sleep;
use tower::{Layer, ServiceBuilder};
use tower_pace::{Limit, MaxWait, Policy, Priority, RateLimitLayer};

use crate::mock::*;

fn signed(request: Request<String>, key: usize) -> Request<String> {
    with_header(request, "x-api-key", &key.to_string())
}

#[tokio::test(start_paused = true)]
async fn a_call_beside_a_held_bucket_ends_by_its_max_wait() {
    let server = Mock::new(|hit| {
        let (status, left) = if hit.index == 0 { (200, 1) } else { (403, 0) };
        after(
            0.05,
            reply(
                status,
                &(trio(60, left, 8.0) + "x-ratelimit-resource: core"),
            ),
        )
    });
    let client = server.with(Policy::new().max_wait(secs(2.0)));
    assert_eq!(
        [
            status(&client, "/repos/a").await,
            status(&client, "/repos/a").await
        ],
        [200, 403]
    );
    let waited = timed(async { drop(client.send(get("/repos/b")).await) }).await;
    assert_within(waited, 0.0, 2.05);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_in_a_scope_costs_few_polls() {
    let server = Mock::new(|hit| {
        after(
            0.05,
            if hit.index == 3 {
                reply(429, "retry-after: 1")
            } else {
                ok()
            },
        )
    });
    let (client, polls) = (
        server.with(Policy::new().scope_by_credential()),
        AtomicUsize::new(0),
    );
    let calls = (0..20).map(async |_| {
        let mut call = pin!(client.send(signed(get("/"), 1)));
        let counted = poll_fn(|context| {
            polls.fetch_add(1, Ordering::Relaxed);
            call.as_mut().poll(context)
        });
        counted.await.unwrap().status()
    });
    let calls = futures_util::stream::FuturesUnordered::from_iter(calls);
    assert_eq!(
        futures_util::StreamExt::collect::<Vec<_>>(calls).await,
        [200; 20]
    );
    assert!(polls.into_inner() <= 120);
}

#[tokio::test(start_paused = true)]
async fn a_new_cap_over_an_inner_concurrency_limit_ends_every_call() {
    let (layer, server) = (RateLimitLayer::new(), Mock::new(|_| after(1.0, ok())));
    let client = layer.layer(
        ServiceBuilder::new()
            .concurrency_limit(1)
            .service(server.clone()),
    );
    let change = async {
        sleep(secs(1.5)).await;
        layer
            .set_default_policy(Policy::new().max_concurrency(1))
            .unwrap();
    };
    let (replies, ()) = tokio::join!(join_all((0..5).map(|_| client.send(get("/")))), change);
    assert!(replies.iter().all(Result::is_ok));
    assert_within(server.now(), 5.0, 5.1);
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_one_host_keep_no_inner_readiness_from_another() {
    let (layer, server) = (RateLimitLayer::new(), Mock::new(|_| after(1.0, ok())));
    let client = layer.layer(
        ServiceBuilder::new()
            .concurrency_limit(2)
            .service(server.clone()),
    );
    let other = async {
        sleep(secs(1.5)).await;
        layer
            .set_policy("a.test", Policy::new().limit(1, secs(60.0)))
            .unwrap();
        timed(async { drop(client.send(get("http://b.test/")).await.unwrap()) }).await
    };
    let (_, waited) = tokio::join!(join_all((0..8).map(|_| client.send(get("/")))), other);
    assert_within(waited, 1.0, 2.0);
}

/// Returns how long `late` takes, if it comes 5 s after the `earlier` calls.
async fn time_behind(
    limit: Limit,
    earlier: impl Iterator<Item = Request<String>>,
    late: Request<String>,
) -> f64 {
    let policy = Policy::new()
        .scope_by_credential()
        .max_concurrency(10)
        .written(limit.across_scopes());
    let client = Mock::new(|_| after(0.05, ok())).with(policy);
    earlier.for_each(|request| drop(tokio::spawn(client.send(signed(request, 1)))));
    sleep(secs(5.0)).await;
    timed(async { drop(client.send(signed(late, 1)).await.unwrap()) }).await
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_a_limit_across_scopes_take_no_place_under_the_cap() {
    let writes = Limit::new(5, secs(60.0)).only(|request| request.method() == "POST");
    assert_within(
        time_behind(writes, (0..50).map(|_| post("/")), get("/")).await,
        0.05,
        0.06,
    );

    let bulk = (0..200).map(|_| tagged(get("/"), Priority::Bulk));
    let hurried = tagged(get("/"), MaxWait::new(secs(2.0)));
    assert_within(
        time_behind(Limit::new(100, secs(60.0)), bulk, hurried).await,
        0.05,
        0.06,
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_limit_does_not_lengthen_a_max_wait() {
    let policy = Policy::new()
        .scope_by_credential()
        .written(Limit::new(1, secs(10.0)).across_scopes())
        .max_wait(secs(35.0));
    let client = Mock::new(|_| after(0.05, ok())).with(policy.clone());
    let calls = (0..8).map(|key| {
        let call = client.send(signed(get("/"), key % 2));
        timed(async { drop(call.await) })
    });
    let change = async {
        sleep(secs(15.0)).await;
        client
            .pacer()
            .set_default_policy(policy.limit(1_000, secs(1.0)))
            .unwrap();
    };
    let (times, ()) = tokio::join!(join_all(calls), change);
    assert_within(times.into_iter().fold(0.0, f64::max), 30.0, 35.05);
}

#[tokio::test(start_paused = true)]
async fn bulk_streams_leave_places_under_the_cap_to_normal_calls() {
    let server = tower::service_fn(|_: Request<String>| async {
        http::Response::builder().body(http_body_util::Full::new(&b"text"[..]))
    });
    let layer = RateLimitLayer::builder()
        .policy(Policy::new().max_concurrency(8))
        .build();
    let client = layer.streaming().layer(server);
    for _ in 0..40 {
        let call = client.send(tagged(get("/"), Priority::Bulk));
        tokio::spawn(async {
            let _open = call.await.unwrap();
            sleep(secs(15.0)).await;
        });
    }
    sleep(secs(1.0)).await;
    assert_eq!(
        timed(async { drop(client.send(get("/")).await.unwrap()) }).await,
        0.0
    );
}

#[tokio::test(start_paused = true)]
async fn different_keys_never_share_an_account() {
    let each_path = Limit::new(1, secs(3_600.0)).per_key(|request| Some(request.path().to_owned()));
    let layer = RateLimitLayer::builder()
        .policy(Policy::new().written(each_path).max_wait(secs(0.0)))
        .build();
    let client = layer.layer(tower::service_fn(|_: Request<String>| async {
        http::Response::builder().body(())
    }));
    for key in 0..200_000 {
        client.send(get(&format!("/{key}"))).await.unwrap();
    }
    assert!(client.send(get("/7")).await.is_err());
}

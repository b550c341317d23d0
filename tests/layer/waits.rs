//! Expected waits: in the status, before sending, in the hook, and as tower's `Load`.

use std::sync::{Arc, Mutex};

use http::Request;
use tokio::time::sleep;
use tower::Layer;
use tower_pace::{Cost, Endpoint, Limit, Pacing, Policy, Priority, RateLimitLayer, WaitReason};

use crate::mock::*;

/// Starts so many calls, and a second later checks what is said of one more against the wait that it then has.
async fn check(
    server: Mock,
    policy: Policy,
    request: fn() -> Request<String>,
    calls: usize,
    reason: WaitReason,
) {
    let client = server.with(policy);
    (0..calls).for_each(|_| drop(tokio::spawn(client.send(request()))));
    sleep(secs(1.0)).await;
    let before_sending = client.pacer().expected_wait(&request()).unwrap().unwrap();
    let status = client.pacer().status("a.test").unwrap();
    // The newest call scouts after a hold, so one more follows the call that is measured.
    let measured = client.send(tagged(request(), "measured"));
    let _replies = tokio::join!(measured, client.send(request()));
    let is_measured = |hit: &Hit| hit.head.extensions.get::<&str>().is_some();
    let real = server.hits().into_iter().find(is_measured).unwrap().at - 1.0;
    for wait in [&before_sending, status.expected_wait().unwrap()] {
        println!("{wait} against {real}");
        assert_eq!((wait.host(), wait.reason()), ("a.test", reason));
        assert_within(wait.duration().as_secs_f64(), real * 0.9, real * 1.1);
    }
}

#[tokio::test(start_paused = true)]
async fn the_expected_wait_counts_the_queue_and_is_within_a_tenth_of_the_real_one() {
    use WaitReason::*;
    let (plain, read) = (|| Mock::new(|_| after(0.05, ok())), || get("/"));
    let per_minute = |count| Policy::new().limit(count, secs(60.0));
    check(plain(), per_minute(2), read, 20, WrittenLimit).await;
    check(
        plain(),
        per_minute(100).limit(250, secs(600.0)),
        read,
        600,
        WrittenLimit,
    )
    .await;
    check(plain(), Policy::new().min_gap(secs(3.0)), read, 20, Pace).await;
    check(
        Mock::first(429, "retry-after: 90"),
        Policy::new(),
        read,
        20,
        Hold,
    )
    .await;
    check(
        Mock::first(429, "retry-after: 90"),
        per_minute(5),
        read,
        20,
        WrittenLimit,
    )
    .await;
    check(
        Window::new(100, 60.0).serve(),
        Policy::new(),
        read,
        520,
        Budget,
    )
    .await;
    check(
        Window::new(1_000, 3_600.0).serve(),
        Policy::new().pacing(Pacing::Even),
        read,
        950,
        Pace,
    )
    .await;
    check(
        Window::new(100, 600.0).serve(),
        Policy::new().pacing(Pacing::Even),
        read,
        50,
        Pace,
    )
    .await;
    check(
        Mock::new(|_| after(0.5, ok())),
        Policy::new().max_concurrency(4),
        read,
        200,
        Concurrency,
    )
    .await;

    let tokens = Policy::new().written(Limit::new(1_000, secs(60.0)).unit("tokens"));
    check(
        plain(),
        tokens,
        || tagged(get("/"), Cost::new("tokens", 300)),
        30,
        WrittenLimit,
    )
    .await;
    let across = Policy::new()
        .scope_by_credential()
        .written(Limit::new(2, secs(60.0)).across_scopes());
    let of_a_tenant = || with_header(get("/"), "api-key", &fastrand::u32(..).to_string());
    check(plain(), across, of_a_tenant, 20, WrittenLimit).await;
}

#[tokio::test(start_paused = true)]
async fn a_request_is_told_of_its_own_wait_and_the_status_of_the_longest() {
    let server = Mock::new(|hit| match hit.path() {
        "/search" => reply(200, &(trio(30, 0, 50.0) + "x-ratelimit-resource: search")),
        "/ban" => reply(429, "retry-after: 900"),
        _ => reply(
            200,
            &(trio(5_000, 4_000, 3_000.0) + "x-ratelimit-resource: core"),
        ),
    });
    let client = server.with(
        Policy::new().written(Limit::new(1, secs(20.0)).only(|request| request.method() == "POST")),
    );
    let layer = client.pacer();
    let seconds = |request| {
        layer
            .expected_wait(&request)
            .unwrap()
            .map(|wait| wait.duration().as_secs())
    };
    let longest = || {
        layer
            .status("a.test")
            .unwrap()
            .expected_wait()
            .map(ToString::to_string)
    };
    assert_eq!(seconds(get("/")), None);
    in_turn(&client, "/repos", 1).await;
    assert_eq!(longest(), None);

    in_turn(&client, "/search", 1).await;
    assert_eq!(
        [get("/repos"), get("/search")].map(seconds),
        [None, Some(51)]
    );
    assert_eq!(longest().unwrap(), "a.test: 51 s (budget)");

    let bulk_write = || tagged(post("/repos"), Priority::Bulk);
    (0..5).for_each(|_| drop(tokio::spawn(client.send(bulk_write()))));
    sleep(secs(1.0)).await;
    assert_eq!(
        [get("/repos"), post("/repos"), bulk_write()].map(seconds),
        [None, Some(19), Some(99)]
    );

    status(&client, "/ban").await;
    assert!(layer.expected_wait(&get("/")).unwrap_err().is_held());
    assert_eq!(longest().unwrap(), "a.test: 901 s (hold)");
}

#[tokio::test(start_paused = true)]
async fn the_hook_is_told_once_of_each_long_wait() {
    let told = async |server: Mock, builder: tower_pace::Builder, calls| {
        let (waits, clock) = (Arc::new(Mutex::new(Vec::new())), server.clone());
        let log = waits.clone();
        let builder = builder.on_long_wait(secs(5.0), move |wait| {
            let ends = clock.now() + wait.duration().as_secs_f64();
            log.lock().unwrap().push(format!(
                "at {:.0}: {} until {:.0}0",
                clock.now(),
                wait.reason(),
                ends / 10.0
            ));
        });
        burst(&builder.build().layer(server), "/", calls).await;
        waits.lock().unwrap().clone()
    };
    let under = |policy| RateLimitLayer::builder().policy(policy);
    let plain = || Mock::new(|_| after(0.05, ok()));
    assert!(
        told(plain(), under(Policy::new().min_gap(secs(1.0))), 5)
            .await
            .is_empty()
    );
    assert_eq!(
        told(plain(), under(Policy::new().limit(2, secs(60.0))), 5).await,
        [
            "at 0: written limit until 60",
            "at 0: written limit until 60",
            "at 0: written limit until 120"
        ]
    );
    let held = || Mock::first(429, "retry-after: 30");
    assert_eq!(
        told(held(), under(Policy::new()), 2).await,
        ["at 0: hold until 30"; 2]
    );
    let erring = Mock::first(502, "retry-after: 20");
    assert_eq!(
        told(erring, under(Policy::new().retry_errors(true)), 1).await,
        ["at 0: backoff until 20"]
    );
    let regions = ["http://a.test", "http://b.test"].map(Endpoint::new);
    assert!(
        told(held(), under(Policy::new()).failover(regions), 50)
            .await
            .is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn a_services_max_wait_overrules_the_policys_and_a_requests_overrules_both() {
    let policy = Policy::new().limit(1, secs(60.0)).max_wait(secs(1.0));
    let hasty = Mock::new(|_| ok()).with(policy);
    let patient = hasty.clone().with_max_wait(std::time::Duration::MAX);
    in_turn(&patient, "/", 2).await;
    let bounded = tagged(get("/"), tower_pace::MaxWait::new(secs(1.0)));
    assert!(error(patient.send(bounded).await).is_wait_too_long());
    assert!(error(hasty.send(get("/")).await).is_wait_too_long());
}

#[cfg(feature = "load")]
#[tokio::test(start_paused = true)]
async fn balance_avoids_a_held_host() {
    use tower::{Service, ServiceExt, balance::p2c::Balance, discover::ServiceList};

    let servers = [
        Mock::first(429, "retry-after: 120\nx-should-retry: false"),
        Mock::new(|_| ok()),
    ];
    let clients = servers.each_ref().map(Mock::client);
    status(&clients[0], "/").await;
    let mut balance = Balance::new(ServiceList::new::<Request<String>>(clients));
    for _ in 0..200 {
        let call = balance.ready().await.unwrap().call(get("/"));
        assert_eq!(timed(async { drop(call.await.unwrap()) }).await, 0.0);
        sleep(secs(1.0)).await;
    }
    let again = &servers[0].times()[1..];
    assert!(again.len() >= 10 && again[0] >= 120.0);
}

#[tokio::test(start_paused = true)]
async fn the_time_to_come_back_counts_the_queue() {
    let client = Mock::new(|_| ok()).with(Policy::new().limit(1, secs(10.0)));
    (0..100).for_each(|_| drop(tokio::spawn(client.send(get("/")))));
    sleep(secs(1.0)).await;
    let in_a_hurry = client.with_max_wait(secs(1.0));
    let retry_in = error(in_a_hurry.send(get("/")).await).retry_in().unwrap();
    assert_within(retry_in.as_secs_f64(), 990.0, 1_010.0);
}

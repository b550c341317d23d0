//! Order, bounded waiting and cancellation.

use std::pin::pin;

use futures_util::{future::join_all, poll};
use tokio::time::{sleep, timeout};
use tower_pace::{MaxWait, Policy};

use crate::mock::*;

#[tokio::test(start_paused = true)]
async fn first_come_first_served_and_a_retry_keeps_its_place() {
    let server = Mock::new(|hit| after(0.1, if hit.index == 2 { reply(429, "") } else { ok() }));
    let client = server.with(Policy::new().max_concurrency(1));
    let paths = ["/a", "/b", "/c", "/d", "/a", "/e"];
    join_all(paths.map(|path| status(&client, path))).await;
    let seen: Vec<_> = server
        .hits()
        .iter()
        .map(|hit| hit.path().to_owned())
        .collect();
    // The scout after the hold is the newest call, and the retry goes right after it.
    assert_eq!(seen, ["/a", "/b", "/c", "/e", "/c", "/d", "/a"]);
}

#[tokio::test(start_paused = true)]
async fn max_wait_fails_as_soon_as_the_wait_is_known_to_be_longer() {
    let server = Mock::new(|_| after(1.0, reply(429, "retry-after: 100")));
    let client = server.with(Policy::new().max_wait(secs(50.0)));
    let (refused, queued) = tokio::join!(status(&client, "/"), client.send(get("/")));
    let queued = error(queued);
    assert!(refused == 429 && queued.is_wait_too_long());
    assert_within(queued.retry_in().unwrap().as_secs_f64(), 100.0, 101.0);
    assert_eq!(server.now(), 1.0);

    let client = Mock::first(200, &trio(5, 0, 60.0)).client();
    assert_eq!(
        client
            .send(tagged(get("/"), MaxWait::new(secs(0.0))))
            .await
            .unwrap()
            .status(),
        200
    );
    assert!(
        error(
            client
                .send(tagged(get("/"), MaxWait::new(secs(30.0))))
                .await
        )
        .is_wait_too_long()
    );
    assert_eq!(server.now(), 1.0);
}

#[tokio::test(start_paused = true)]
async fn max_wait_covers_all_attempts_and_waits_of_unknown_length() {
    let server = Mock::new(|_| reply(429, "retry-after: 4"));
    assert_eq!(
        status(&server.with(Policy::new().max_wait(secs(10.0))), "/").await,
        429
    );
    assert_eq!(server.hits().len(), 3);

    let server = Mock::new(|_| after(100.0, ok()));
    let client = server.with(Policy::new().max_concurrency(1));
    tokio::join!(burst(&client, "/", 2), async {
        assert!(
            error(client.send(tagged(get("/"), MaxWait::new(secs(7.0)))).await).is_wait_too_long()
        );
        assert_within(server.now(), 7.0, 7.002);
    });
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_at_once() {
    let client = Mock::new(|_| after(1.0, ok())).with(Policy::new().max_queued(2));
    let mut results = join_all((0..4).map(|_| client.send(get("/")))).await;
    assert!(error(results.pop().unwrap()).is_full());
    assert!(results.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn dropped_futures_free_their_places() {
    let server = Mock::new(|hit| match hit.path() {
        "/slow" => after(1_000.0, ok()),
        "/refused" => reply(429, ""),
        _ => ok(),
    });
    let client = server.with(Policy::new().max_concurrency(1));
    drop(client.send(get("/unpolled")));
    let (mut in_flight, mut admitted, mut queued) = [get("/slow"), get("/x"), get("/x")]
        .map(|r| Box::pin(client.send(r)))
        .into();
    assert!(
        poll!(&mut in_flight).is_pending()
            && poll!(&mut admitted).is_pending()
            && poll!(&mut queued).is_pending()
    );
    drop((queued, in_flight, admitted));
    in_turn(&client, "/next", 1).await;
    assert_eq!(server.times(), [0.0, 0.0]);

    assert!(
        timeout(secs(0.5), client.send(get("/refused")))
            .await
            .is_err()
    );
    in_turn(&client, "/next", 1).await;
    assert_within(server.now(), 1.0, 1.11);
    let status = client.pacer().status("a.test").unwrap();
    assert_eq!(
        (
            status.queued(),
            status.in_flight(),
            status.sent(),
            status.refused()
        ),
        (0, 0, 4, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_unit_is_given_back_only_if_the_request_never_left() {
    let server = Mock::new(|_| after(10.0, ok()));
    let client = server.with(Policy::new().limit(2, secs(60.0)));
    let (mut left, mut admitted) = (
        Box::pin(client.send(get("/"))),
        Box::pin(client.send(get("/"))),
    );
    assert!(poll!(&mut left).is_pending() && poll!(&mut admitted).is_pending());
    drop((left, admitted));
    assert_eq!(
        client.pacer().status("a.test").unwrap().quotas()[0].credit(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn futures_that_are_no_longer_polled_block_nobody() {
    let server = Mock::first(429, "retry-after: 10");
    let client = server.client();
    let mut ahead: Vec<_> = (0..3).map(|_| Box::pin(client.send(get("/")))).collect();
    for call in &mut ahead {
        assert!(poll!(call).is_pending());
    }
    let waiting = tokio::spawn(client.send(get("/")));
    sleep(secs(1.0)).await;
    let mut behind = pin!(client.send(get("/")));
    assert!(poll!(&mut behind).is_pending());

    assert_eq!(waiting.await.unwrap().unwrap().status(), 200);
    // The hold lasts 10 s, and a forgotten call is then the scout for 2 s. How soon the others look in depends on jitter.
    assert_within(server.now(), 12.0, 25.0);
}

#[tokio::test(start_paused = true)]
async fn the_place_of_a_call_that_is_no_longer_polled_lapses() {
    let server = Mock::new(|_| after(1.0, ok()));
    let client = server.with(Policy::new().max_concurrency(1));
    // The first is in flight when it is forgotten, and the second is admitted only later.
    let mut forgotten = [get("/"), get("/")].map(|request| Box::pin(client.send(request)));
    for call in &mut forgotten {
        assert!(poll!(call).is_pending());
    }
    assert_within(timed(in_turn(&client, "/", 1)).await, 22.0, 28.0);

    // Both still end well if they are taken up again, and the cap still holds.
    assert!(join_all(forgotten).await.iter().all(Result::is_ok));
    let before = server.hits().len();
    burst(&client, "/", 5).await;
    assert!(server.hits()[before..].iter().all(|hit| hit.in_flight == 1));
    let status = client.pacer().status("a.test").unwrap();
    assert_eq!((status.in_flight(), status.sent()), (0, 8));
}

#[test]
fn a_layer_outlives_the_runtime_that_it_was_used_on() {
    let client = Mock::new(|_| ok()).with(Policy::new().min_gap(secs(0.005)));
    for _ in 0..2 {
        tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(burst(&client, "/", 3));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn random_cancellation_on_many_threads_loses_and_leaks_nothing() {
    let client = Mock::new(|hit| {
        if hit.index % 8 == 0 {
            after(0.001, ok())
        } else {
            ok()
        }
    })
    .with(Policy::new().max_concurrency(4));
    let mut rng = fastrand::Rng::with_seed(7);
    let calls: Vec<_> = (0..4_000)
        .map(|_| (tokio::spawn(client.send(get("/"))), rng.u8(..3) == 0))
        .collect();
    calls
        .iter()
        .filter(|(_, cancels)| *cancels)
        .for_each(|(call, _)| call.abort());
    for (call, cancels) in calls {
        assert!(call.await.map_or(cancels, |result| result.is_ok()));
    }
    let status = client.pacer().status("a.test").unwrap();
    assert_eq!((status.queued(), status.in_flight()), (0, 0));
}

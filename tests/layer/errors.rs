//! `Policy::retry_errors`.

use std::io;

use futures_util::{StreamExt, stream};
use http::{Request, Response};
use tower::{Layer, ServiceExt};
use tower_pace::{BoxError, Fault, Outcome, Policy, RateLimitLayer, Verdict};

use crate::mock::*;

/// The server drops the connection instead of answering with this status.
const DROPPED: u16 = 599;

fn retrying() -> Policy {
    Policy::new().retry_errors(true)
}

/// Returns a function that makes a call.
fn caller(server: &Mock, policy: Policy) -> impl AsyncFn(Request<String>) -> Reply {
    let inner = ServiceExt::<Request<String>>::map_result(server.clone(), |result| {
        let response: Response<String> = result?;
        match response.status().as_u16() {
            DROPPED => Err(BoxError::from(io::Error::from(
                io::ErrorKind::ConnectionReset,
            ))),
            _ => Ok(response),
        }
    });
    let client = RateLimitLayer::builder()
        .policy(policy)
        .build()
        .layer(inner);
    async move |request| client.send(request).await
}

/// How often the request is sent if its first answer is this one.
async fn sends(policy: Policy, request: Request<String>, status: u16, headers: &str) -> usize {
    let server = Mock::first(status, headers);
    let _reply = caller(&server, policy)(request).await;
    server.hits().len()
}

#[tokio::test(start_paused = true)]
async fn only_passing_errors_of_safe_calls_are_retried_and_only_when_asked() {
    for status in [408, 500, 502, 503, 504, DROPPED] {
        let keyed = with_header(post("/"), "Idempotency-Key", "1");
        assert_eq!(sends(retrying(), get("/"), status, "").await, 2);
        assert_eq!(sends(retrying(), keyed, status, "").await, 2);
        assert_eq!(sends(retrying(), post("/"), status, "").await, 1);
        assert_eq!(sends(Policy::new(), get("/"), status, "").await, 1);
    }
    for status in [400, 404, 501, 505] {
        assert_eq!(sends(retrying(), get("/"), status, "").await, 1);
    }
    assert_eq!(
        sends(retrying(), get("/"), 500, "x-should-retry: false").await,
        1
    );
    assert_eq!(
        sends(retrying(), get("/"), 500, "retry-after: 3600").await,
        1
    );
    let is_final = retrying().classify(|_| Some(Verdict::Final));
    assert_eq!(sends(is_final, get("/"), 500, "").await, 1);
    assert_eq!(
        sends(retrying().max_wait(secs(0.4)), get("/"), 500, "").await,
        1
    );
}

#[tokio::test(start_paused = true)]
async fn the_users_function_says_which_writes_are_safe() {
    let policy = retrying().retry_writes_if(|request, fault| match fault {
        Fault::Transport(error) => error.is::<io::Error>() && request.path() == "/safe",
        Fault::Response(response) => response.status() == 408,
        _ => false,
    });
    for (path, status, expected) in [
        ("/safe", DROPPED, 2),
        ("/", DROPPED, 1),
        ("/", 408, 2),
        ("/safe", 502, 1),
    ] {
        assert_eq!(
            sends(policy.clone(), post(path), status, "").await,
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_call_backs_off_alone_and_ends_with_what_came_last() {
    let server = Mock::new(|hit| reply(if hit.path() == "/broken" { 502 } else { 200 }, ""));
    let call = caller(&server, retrying().max_attempts(5));
    let others = async {
        for _ in 0..10 {
            tokio::time::sleep(secs(1.0)).await;
            assert_eq!(timed(async { drop(call(get("/")).await) }).await, 0.0);
        }
    };
    let (response, ()) = tokio::join!(call(get("/broken")), others);
    let response = response.unwrap();
    let outcome = response.extensions().get::<Outcome>().unwrap();
    assert_eq!(
        (
            response.status().as_u16(),
            outcome.attempts(),
            outcome.is_rate_limited()
        ),
        (502, 5, false)
    );
    let broken: Vec<_> = server
        .hits()
        .into_iter()
        .filter(|hit| hit.status == 502)
        .collect();
    for (pair, most) in broken.windows(2).zip([1.0, 2.0, 4.0, 8.0]) {
        assert_within(pair[1].at - pair[0].at, most / 2.0, most + 0.01);
    }

    let dead = Mock::new(|_| reply(DROPPED, ""));
    let error = caller(&dead, retrying())(get("/")).await.unwrap_err();
    assert!(error.is::<io::Error>() && dead.hits().len() == 8);
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_paced_and_obeys_retry_after() {
    let limited = retrying().limit(1, secs(30.0));
    for (policy, headers, gap) in [(limited, "", 30.0), (retrying(), "retry-after: 7", 7.0)] {
        let server = Mock::first(502, headers);
        assert_eq!(status(&server.with(policy), "/").await, 200);
        assert_within(server.gaps()[0], gap, gap + 0.01);
    }
}

#[tokio::test(start_paused = true)]
async fn stray_errors_lose_no_read_and_repeat_no_write() {
    for (seed, callers) in (0..).zip([1, 32, 1_000]) {
        for (status, takes) in [(502, 0.05), (DROPPED, 0.0), (DROPPED, 30.0)] {
            let mut rng = fastrand::Rng::with_seed(seed);
            let server = Mock::new(move |_| match rng.f64() < 0.03 {
                true => after(takes, reply(status, "")),
                false => after(0.05, ok()),
            });
            let call = caller(&server, retrying());
            let reads = stream::iter(0..1_000)
                .map(|_| call(get("/")))
                .buffer_unordered(callers);
            assert!(
                reads
                    .all(async |reply| reply.unwrap().status() == 200)
                    .await
            );
            let before = server.hits().len();
            let writes = stream::iter(0..1_000).map(|_| call(post("/")));
            writes.buffer_unordered(callers).count().await;
            assert_eq!(server.hits().len() - before, 1_000);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_host_gets_a_fifth_more_even_after_a_long_healthy_time() {
    for (healthy, callers, most) in [
        (0, 1, 1_207),
        (0, 1_000, 1_207),
        (10_000, 1, 1_230),
        (10_000, 32, 1_260),
        (6_000, 1_000, 1_240),
    ] {
        let server = Mock::new(move |hit| {
            after(0.05, reply(if hit.index < healthy { 200 } else { 500 }, ""))
        });
        let client = server.with(retrying().scope_by_credential());
        work(&client, || get("/"), healthy, callers).await;
        let of_a_tenant = || with_header(get("/"), "api-key", &fastrand::u8(..).to_string());
        assert_eq!(work(&client, of_a_tenant, 1_000, callers).await, 1_000);
        assert_within((server.hits().len() - healthy) as f64, 1_190.0, most.into());
    }
}

#[tokio::test(start_paused = true)]
async fn an_idempotent_call_that_was_kept_waiting_goes_once_more_after_a_lost_connection() {
    let keyed = || with_header(post("/"), "idempotency-key", "1");
    for (request, left, drops, sends) in [
        (get("/"), 0, 1, 2),
        (get("/"), 0, 5, 2),
        (get("/"), 9, 1, 1),
        (post("/"), 0, 1, 1),
        (keyed(), 0, 1, 1),
    ] {
        let server = Mock::new(move |hit| match hit.index {
            0 => reply(200, &trio(10, left, 5.0)),
            index if index <= drops => reply(DROPPED, ""),
            _ => ok(),
        });
        let call = caller(&server, Policy::new());
        call(
            http::Request::builder()
                .method(request.method())
                .uri(request.uri())
                .body(String::new())
                .unwrap(),
        )
        .await
        .unwrap();
        assert_eq!(call(request).await.is_ok(), sends > drops);
        assert_eq!(server.hits().len() - 1, sends);
    }
}

#[tokio::test(start_paused = true)]
async fn the_retry_after_a_wait_needs_no_budget_and_hides_no_error() {
    let every_other = || Mock::new(|hit| reply(if hit.index % 2 == 1 { DROPPED } else { 200 }, ""));
    let slowly = |policy: Policy| policy.limit(1, secs(10.0));
    let servers = [every_other(), every_other()];
    let call = caller(&servers[0], slowly(retrying()));
    for _ in 0..40 {
        call(get("/")).await.unwrap();
    }
    let call = caller(&servers[1], slowly(Policy::new().max_wait(secs(12.0))));
    call(get("/")).await.unwrap();
    assert!(call(get("/")).await.unwrap_err().is::<io::Error>());
}

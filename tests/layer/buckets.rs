//! Routes that draw on different quotas.

use tokio::time::sleep;
use tower_pace::Policy;

use crate::mock::*;

/// Paths with `search` in them have 3 calls a minute, and the rest 100.
fn two_buckets(is_named: bool) -> Mock {
    let (mut search, mut core) = (Window::new(3, 60.0), Window::new(100, 60.0));
    Mock::new(move |hit| {
        let (window, name) = if hit.path().contains("search") {
            (&mut search, "search")
        } else {
            (&mut core, "core")
        };
        let (status, headers) = window.count(hit);
        after(
            0.1,
            reply(
                status,
                &if is_named {
                    format!("{headers}x-ratelimit-resource: {name}")
                } else {
                    headers
                },
            ),
        )
    })
}

#[tokio::test(start_paused = true)]
async fn an_empty_bucket_leaves_the_others_free() {
    let by_second_segment =
        Policy::new().route_by(|request| request.path().split('/').nth(2).map(String::from));
    for (is_named, prefix, policy) in [
        (true, "", Policy::new()),
        (false, "", Policy::new()),
        (true, "/v1", by_second_segment),
    ] {
        let (server, search, repos) = (
            two_buckets(is_named),
            format!("{prefix}/search/code"),
            format!("{prefix}/repos/a"),
        );
        let client = server.with(policy);
        in_turn(&client, &repos, 1).await;
        in_turn(&client, &search, 1).await;
        tokio::join!(burst(&client, &search, 6), async {
            sleep(secs(5.0)).await;
            burst(&client, &repos, 20).await;
            burst(&client, &format!("{prefix}/users/b"), 20).await;
            assert_within(server.now(), 5.0, 6.0);
        });
        assert_eq!(server.refusals(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_named_after_its_route_is_no_guess_for_others() {
    let server = two_buckets(true);
    let client = server.client();
    burst(&client, "/search", 3).await;
    burst(&client, "/repos", 10).await;
    assert_within(server.now(), 0.0, 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_new_route_sends_a_scout_charged_to_the_commonest_bucket() {
    let server = two_buckets(true);
    let client = server.with(Policy::new().pacing(tower_pace::Pacing::Burst));
    in_turn(&client, "/repos", 1).await;
    burst(&client, "/search", 5).await;
    burst(&client, "/repos", 100).await;
    burst(&client, "/users", 5).await;
    assert_eq!(server.refusals(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_403_holds_only_the_bucket_that_it_names() {
    let server = Mock::new(|hit| match hit.path() {
        "/search" => reply(
            403,
            &format!("{}x-ratelimit-resource: search", trio(30, 0, 1_000.0)),
        ),
        _ => reply(
            200,
            &format!("{}x-ratelimit-resource: core", trio(5_000, 4_000, 1_000.0)),
        ),
    });
    let client = server.client();
    assert_eq!(status(&client, "/search").await, 403);
    burst(&client, "/repos", 5).await;
    assert!(error(client.send(get("/search")).await).is_held());
    assert_eq!(server.now(), 0.0);
}

#[tokio::test(start_paused = true)]
async fn endless_routes_and_buckets_stay_bounded() {
    let server = Mock::new(|hit| {
        reply(
            200,
            &format!("{}x-ratelimit-bucket: {}", trio(50, 49, 60.0), hit.index),
        )
    });
    let client = server.client();
    for route in 0..1_000 {
        in_turn(&client, &format!("/{route}"), 1).await;
    }
    assert_eq!(client.pacer().status("a.test").unwrap().quotas().len(), 60);
    assert_eq!(server.now(), 0.0);
}

//! Refusals that are about some URLs, and hosts that refuse everything.

use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::sleep;
use tower_pace::Policy;

use crate::mock::*;

fn refusing_bad_paths() -> Mock {
    Mock::new(|hit| {
        after(
            0.05,
            reply(if hit.path().contains("bad") { 429 } else { 200 }, ""),
        )
    })
}

/// Fetches the files with so many workers, and returns how many of the good ones were lost.
async fn good_files_lost(
    client: &Client,
    path: impl Fn(usize) -> String,
    files: usize,
    workers: usize,
) -> usize {
    let fetch = |path: String| async move {
        let reply = client.send(get(&path)).await;
        !path.contains("bad") && !reply.is_ok_and(|response| response.status() == 200)
    };
    let losses = stream::iter(0..files)
        .map(path)
        .map(fetch)
        .buffer_unordered(workers);
    losses
        .filter(|is_lost| std::future::ready(*is_lost))
        .count()
        .await
}

#[tokio::test(start_paused = true)]
async fn a_run_of_bad_urls_loses_no_good_one() {
    for (bad, workers) in [(40, 16), (40, 1), (100, 7), (40, 2_000), (300, 64)] {
        for policy in [
            Policy::new(),
            Policy::batch(),
            Policy::new().scope_by(|_| Some("one")),
        ] {
            let kind = move |file| {
                if (500..500 + bad).contains(&file) {
                    "bad"
                } else {
                    "good"
                }
            };
            let client = refusing_bad_paths().with(policy);
            let path = |file| format!("/files/{}{file}.txt", kind(file));
            assert_eq!(
                good_files_lost(&client, path, 2_000, workers).await,
                0,
                "{bad} bad, {workers} workers"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_with_one_worker_goes_on_after_a_bad_url() {
    let client = refusing_bad_paths().with(Policy::batch());
    let path = |file| format!("/{}{file}", if file == 10 { "bad" } else { "good" });
    assert_eq!(good_files_lost(&client, path, 100, 1).await, 0);
}

#[tokio::test(start_paused = true)]
async fn the_scout_is_the_newest_call_that_has_not_been_refused() {
    let server = Mock::new(|hit| after(0.05, reply(if hit.index < 2 { 429 } else { 200 }, "")));
    let client = server.client();
    join_all(["/1", "/2", "/3", "/4"].map(|path| status(&client, path))).await;
    let paths: Vec<_> = server
        .hits()
        .iter()
        .map(|hit| hit.path().to_owned())
        .collect();
    assert_eq!(paths[..3], ["/1", "/4", "/3"]);
}

#[tokio::test(start_paused = true)]
async fn where_only_scouts_are_accepted_new_calls_do_not_starve_the_old() {
    for (seconds, most_refused) in [(1.0, 25.0), (3.0, 42.0)] {
        let server = Window::new(1, seconds).serve_silently();
        assert_eq!(work(&server.client(), || get("/"), 100, 16).await, 0);
        assert_within(server.refusals() as f64, 1.0, most_refused);
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_refuses_everything_gets_a_call_a_minute() {
    for workers in [1, 16, 200] {
        let server = Mock::new(|_| after(0.05, reply(429, "")));
        let calls = 20 * workers;
        assert_eq!(
            work(&server.client(), || get("/"), calls, workers).await,
            calls
        );
        server.gaps()[7..]
            .iter()
            .for_each(|gap| assert_within(*gap, 60.0, 61.2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_given_up_host_fails_only_the_calls_that_waited_through_a_refused_scout() {
    let server = Mock::new(|hit| after(1.0, reply(if hit.index < 7 { 429 } else { 200 }, "")));
    let client = server.with(Policy::new().max_attempts(2));
    assert_eq!(work(&client, || get("/"), 3, 1).await, 3);
    assert!(client.pacer().status("a.test").unwrap().is_given_up());

    let once_the_scout_has_left = async {
        while server.hits().len() < 7 {
            sleep(secs(0.1)).await;
        }
        status(&client, "/").await
    };
    let (older, scout, later) = tokio::join!(
        client.send(get("/")),
        status(&client, "/"),
        once_the_scout_has_left
    );
    assert!(error(older).is_given_up());
    assert_eq!((scout, later), (429, 200));
}

#[tokio::test(start_paused = true)]
async fn a_crawler_gives_a_host_up_until_it_is_reset() {
    let server = Mock::new(|_| reply(429, ""));
    let client = server.with(Policy::crawler().max_attempts(2));
    assert_eq!(work(&client, || get("/"), 3, 1).await, 3);
    sleep(secs(3_600.0)).await;
    assert!(error(client.send(get("/")).await).is_given_up());
    assert_eq!(server.hits().len(), 6);
}

#[tokio::test(start_paused = true)]
async fn bad_urls_at_the_end_of_a_job_lose_no_good_one() {
    let client = refusing_bad_paths().client();
    let path = |file| {
        format!(
            "/{file}{}",
            if (1..=20).contains(&file) {
                "good"
            } else {
                "bad"
            }
        )
    };
    assert_eq!(good_files_lost(&client, path, 100, 100).await, 0);
}

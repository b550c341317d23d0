//! Tenants, scopes and routes take turns, so that a large job does not keep a small one waiting.

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_pace::{Limit, Policy, Tenant};

use crate::mock::*;

/// Holds 600, and gains 10 a second.
fn bucket() -> Mock {
    let (mut left, mut last) = (600.0_f64, 0.0);
    Mock::new(move |hit| {
        left = (left + (hit.at - std::mem::replace(&mut last, hit.at)) * 10.0).min(600.0);
        let status = if left >= 1.0 { 200 } else { 429 };
        left -= f64::from(status == 200);
        after(
            0.05,
            reply(
                status,
                &trio(600, left as u64, ((600.0 - left) / 10.0).ceil()),
            ),
        )
    })
}

/// One user queues 10,000 calls, and `others` send one now and then. Returns the median time of theirs, and that of the job.
async fn beside_a_large_job(client: Client, others: usize) -> (f64, f64) {
    let of = |user: usize| with_header(get("/"), "x-api-key", &user.to_string());
    let job = timed(async { assert_eq!(work(&client, || of(0), 10_000, 10_000).await, 0) });
    let small = (0..others * 4).map(|call| {
        let client = client.clone();
        async move {
            sleep(secs(70.0 + 800.0 * call as f64 / (others * 4) as f64)).await;
            timed(async {
                assert_eq!(
                    client.send(of(1 + call % others)).await.unwrap().status(),
                    200
                )
            })
            .await
        }
    });
    let (job, mut times) = tokio::join!(job, join_all(small));
    times.sort_by(f64::total_cmp);
    (times[times.len() / 2], job)
}

#[tokio::test(start_paused = true)]
async fn small_tenants_do_not_wait_for_a_large_one() {
    let policy = Policy::new().fair_by(|request| request.headers().get("x-api-key").cloned());
    let (small, large) = beside_a_large_job(bucket().with(policy), 49).await;
    assert_within(small, 0.0, 2.0);
    // Alone it cannot take less than 940 s.
    assert_within(large, 940.0, 940.0 * 1.05);
}

#[tokio::test(start_paused = true)]
async fn scopes_take_turns_under_a_limit_across_them() {
    let policy = Policy::new()
        .scope_by_credential()
        .written(Limit::new(10, secs(1.0)).across_scopes());
    let (small, _) = beside_a_large_job(Mock::new(|_| after(0.05, ok())).with(policy), 1).await;
    assert_within(small, 0.0, 2.5);
}

fn count(server: &Mock, path: &str) -> usize {
    server
        .hits()
        .iter()
        .filter(|hit| hit.path() == path)
        .count()
}

#[tokio::test(start_paused = true)]
async fn tenants_get_turns_by_their_weights() {
    let server = Mock::new(|_| ok());
    let client = server.with(Policy::new().min_gap(secs(1.0)));
    let heavy = client.clone().with_tenant(Tenant::new("heavy").weight(3));
    for _ in 0..100 {
        tokio::spawn(heavy.send(get("/heavy")));
        tokio::spawn(heavy.send(tagged(get("/light"), Tenant::new("light"))));
    }
    sleep(secs(80.5)).await;
    assert_eq!(
        [count(&server, "/heavy"), count(&server, "/light")],
        [61, 20]
    );
}

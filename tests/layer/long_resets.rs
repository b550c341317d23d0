//! Quotas whose reset is days away, or is never stated.

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_pace::{Policy, Priority};

use crate::mock::*;

const HOUR: f64 = 3_600.0;
const DAY: f64 = 24.0 * HOUR;

/// States that nothing is left until day 20.
pub fn spent_for_20_days(status: u16) -> Mock {
    Mock::new(move |hit| reply(status, &trio(1_000, 0, (20.0 * DAY - hit.at).ceil())))
}

#[tokio::test(start_paused = true)]
async fn a_reset_in_20_days_fails_calls_at_once_and_says_when_to_come_back() {
    for first in [200, 429] {
        let server = spent_for_20_days(first);
        let client = server.client();
        assert_eq!(status(&client, "/").await, first);
        let failure = error(client.send(get("/")).await);
        assert!(failure.is_held());
        let host = client.pacer().status("a.test").unwrap();
        let expected = host.expected_wait().unwrap().duration();
        for wait in [
            failure.retry_in().unwrap(),
            host.quotas()[0].reset_in().unwrap(),
            expected,
        ] {
            assert_within(wait.as_secs_f64(), 20.0 * DAY, 20.0 * DAY + 1.0);
        }
        assert_eq!((server.now(), server.hits().len()), (0.0, 1));

        // The host is tried once a day all the same.
        sleep(secs(DAY)).await;
        assert_eq!(status(&client, "/").await, first);
        assert!(error(client.send(get("/")).await).is_held());
        assert_eq!((server.now(), server.hits().len()), (DAY, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_in_a_day_is_waited_for() {
    let server = Window::new(2, DAY).serve();
    in_turn(&server.client(), "/", 3).await;
    assert_within(server.now(), DAY, DAY + 1.1);
}

#[tokio::test(start_paused = true)]
async fn batches_bulk_calls_and_a_max_hold_that_was_set_keep_waiting() {
    for (policy, priority, wait) in [
        (Policy::batch(), Priority::Normal, DAY),
        (Policy::new(), Priority::Bulk, DAY),
        (Policy::new().max_hold(secs(HOUR)), Priority::Normal, HOUR),
        (
            Policy::new().max_hold(secs(30.0 * DAY)),
            Priority::Normal,
            20.0 * DAY,
        ),
    ] {
        let server = spent_for_20_days(200);
        in_turn(&server.with(policy).with_priority(priority), "/", 2).await;
        assert_within(server.now(), wait, wait + 1.1);
    }
}

/// Refuses with nothing left and no reset, until this time.
fn empty_until(end: f64) -> Mock {
    Mock::new(move |hit| {
        let (status, left) = if hit.at < end { (429, 0) } else { (200, 99) };
        let headers = format!("x-ratelimit-limit: 100\nx-ratelimit-remaining: {left}");
        after(0.05, reply(status, &headers))
    })
}

#[tokio::test(start_paused = true)]
async fn calls_wait_about_an_hour_for_a_quota_that_states_no_reset() {
    let server = empty_until(f64::MAX);
    let client = server.client();
    for calls in [1, 50, 1] {
        let round = async { assert_eq!(work(&client, || get("/"), calls, calls).await, calls) };
        assert_within(timed(round).await, HOUR, 1.26 * HOUR);
    }
    assert_within(server.hits().len() as f64, 20.0, 45.0);
}

#[tokio::test(start_paused = true)]
async fn an_hourly_quota_with_no_reset_loses_no_call_and_a_batch_waits_for_a_daily_one() {
    for (policy, end) in [(Policy::new(), HOUR), (Policy::batch(), 20.0 * HOUR)] {
        let client = empty_until(end).with(policy);
        assert_eq!(
            join_all((0..5).map(|_| status(&client, "/"))).await,
            [200; 5]
        );
    }
}

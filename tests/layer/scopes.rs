//! Many scopes of one host.

use futures_util::future::join_all;
use tokio::time::sleep;
use tower::Layer;
use tower_pace::{Policy, RateLimitLayer};

use crate::mock::*;

fn of_tenant(tenant: usize) -> http::Request<String> {
    with_header(get("/"), "authorization", &format!("Bearer {tenant}"))
}

#[tokio::test(start_paused = true)]
async fn scopes_share_one_scout_and_one_backoff_through_an_outage() {
    for first_call in [true, false] {
        let server = Mock::new(move |hit| {
            let is_down = hit.at < 300.0 && (first_call || hit.index > 0);
            after(
                0.05,
                if is_down {
                    reply(503, "retry-after: 30")
                } else {
                    ok()
                },
            )
        });
        let client = server.with(Policy::new().scope_by_credential());
        if !first_call {
            client.send(of_tenant(0)).await.unwrap();
        }
        let call = async |tenant: usize| {
            sleep(secs(tenant as f64 / 100.0)).await;
            client
                .send(of_tenant(tenant))
                .await
                .is_ok_and(|response| response.status() == 200)
        };
        let answers = join_all((0..1_000).map(call)).await;
        assert!(answers.iter().all(|is_ok| *is_ok));
        assert_within(server.refusals() as f64, 5.0, 15.0);
    }
}

#[tokio::test(start_paused = true)]
async fn idle_scopes_are_kept_up_to_the_limit_and_totals_outlast_them() {
    let layer = RateLimitLayer::builder().policy(Policy::new().scope_by_credential());
    let client = layer
        .build()
        .layer(Mock::new(|_| reply(200, &trio(10, 9, 60.0))));
    for tenant in 0..5_000 {
        client.send(of_tenant(tenant)).await.unwrap();
    }
    assert_eq!(
        client.pacer().status("a.test").unwrap().quotas().len(),
        5_000
    );

    let layer = RateLimitLayer::builder()
        .policy(Policy::new().scope_by_credential())
        .max_idle_hosts(160);
    let client = layer
        .build()
        .layer(Mock::new(|_| reply(200, &trio(10, 0, 60.0))));
    for tenant in 0..5_000 {
        client.send(of_tenant(tenant)).await.unwrap();
    }
    assert_eq!(
        client.pacer().status("a.test").unwrap().quotas().len(),
        5_000
    );
    sleep(secs(120.0)).await;
    client.send(of_tenant(0)).await.unwrap();
    let status = client.pacer().status("a.test").unwrap();
    assert!(status.quotas().len() <= 160);
    assert_eq!(status.sent(), 5_001);
}

#[tokio::test(start_paused = true)]
#[cfg_attr(debug_assertions, ignore = "takes too long without optimisation")]
async fn one_host_can_have_more_spent_scopes_than_one_part_of_the_table_holds() {
    let client = Mock::new(|_| ok()).with(Policy::new().scope_by_credential().limit(1, secs(60.0)));
    for tenant in 0..270_000 {
        assert_eq!(client.send(of_tenant(tenant)).await.unwrap().status(), 200);
    }
}

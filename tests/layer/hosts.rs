//! What a host is, which policy it gets, and when it is forgotten.

use http::Request;
use tower::Layer;
use tower_pace::{Policy, RateLimitLayer};

use crate::mock::*;

fn relative(host: Option<&str>) -> Request<String> {
    host.into_iter()
        .fold(Request::get("/x"), |request, host| {
            request.header("host", host)
        })
        .body(String::new())
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn every_spelling_of_a_host_shares_its_hold() {
    let client = RateLimitLayer::builder()
        .default_host("A.test")
        .build()
        .layer(Mock::first(429, "retry-after: 3600"));
    assert_eq!(status(&client, "/").await, 429);
    let same = [
        "http://A.TEST./",
        "https://a.test:443/",
        "http://user:pass@a.test:80/",
    ]
    .map(get);
    for request in same
        .into_iter()
        .chain([relative(Some("a.test.")), relative(None)])
    {
        assert_eq!(error(client.send(request).await).host(), "a.test");
    }
    for request in [
        get("http://a.test:8080/"),
        get("https://a.test:80/"),
        get("http://b.a.test/"),
        relative(Some("b.test")),
    ] {
        assert_eq!(client.send(request).await.unwrap().status(), 200);
    }
    assert!(
        client
            .send(get(&format!("http://{}/", "a".repeat(300))))
            .await
            .is_err()
    );
}

#[tokio::test(start_paused = true)]
async fn exact_names_beat_wildcards_and_longer_wildcards_shorter() {
    let gap = |seconds| Policy::new().min_gap(secs(seconds));
    let layer = RateLimitLayer::builder()
        .host("*.example.org", gap(2.0))
        .host(" https://API.example.org/ ", gap(3.0))
        .host("*.eu.example.org", gap(4.0))
        .policy(gap(1.0))
        .build();
    let client = layer.layer(Mock::new(|_| ok()));
    for (host, seconds) in [
        ("example.org", 1.0),
        ("badexample.org", 1.0),
        ("a.b.example.org", 2.0),
        ("www.example.org:8443", 2.0),
        ("api.example.org", 3.0),
        ("x.eu.example.org", 4.0),
    ] {
        in_turn(&client, &format!("http://{host}/"), 1).await;
        assert_eq!(
            layer.status(host).unwrap().pace(),
            Some(secs(seconds)),
            "for {host}"
        );
    }
    assert_eq!(layer.statuses().len(), 6);
}

#[test]
fn bad_settings_get_a_message_that_names_them() {
    for (host, policy, words) in [
        ("", Policy::new(), "empty"),
        ("*", Policy::new(), "wildcard"),
        ("api.*.org", Policy::new(), "wildcard"),
        ("a.test/v1?key=secret", Policy::new(), "no path"),
        ("a.test:http", Policy::new(), "port"),
        ("bücher.test", Policy::new(), "xn--"),
        ("a b", Policy::new(), "not a valid host"),
        (
            "a.test",
            Policy::new().max_attempts(0),
            "a.test: max_attempts",
        ),
        (
            "a.test",
            Policy::new().max_concurrency(0),
            "max_concurrency",
        ),
        ("a.test", Policy::new().limit(0, secs(1.0)), "count"),
        ("a.test", Policy::new().limit(1, secs(0.0)), "span"),
        ("a.test", Policy::new().headroom(30.0), "headroom"),
        (
            "a.test",
            Policy::new().bulk_reserve(f64::NAN),
            "bulk_reserve",
        ),
    ] {
        let message = RateLimitLayer::builder()
            .host(host, policy)
            .try_build()
            .unwrap_err()
            .to_string();
        assert!(
            message.contains(words) && !message.contains("secret"),
            "{message}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_table_stays_bounded_and_keeps_holds_and_empty_budgets() {
    let server = Mock::new(|hit| match hit.index {
        0 => reply(429, "retry-after: 3600"),
        1 => reply(200, &trio(5, 0, 3_600.0)),
        _ => reply(200, &trio(5, 4, 3_600.0)),
    });
    let layer = RateLimitLayer::builder().max_idle_hosts(160).build();
    let client = layer.layer(server);
    for host in 0..5_000 {
        status(&client, &format!("http://{host}.test/")).await;
    }
    assert!(layer.statuses().len() <= 200);
    assert!(error(client.send(get("http://0.test/")).await).is_held());
    assert_eq!(layer.status("1.test").unwrap().quotas()[0].credit(), 0);
}

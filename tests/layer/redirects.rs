//! Redirects that are followed above the layer, and beneath it.

use http::Request;
use tower::{Layer, ServiceExt};
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_pace::{Endpoint, MaxWait, Policy, RateLimitLayer};

use crate::{mock::*, stacks::paced};

/// `/moved` leads to `location`, which refuses once.
fn redirecting(location: &'static str, retry_after: u32) -> Mock {
    Mock::new(move |hit| match (hit.path(), hit.index) {
        ("/moved", _) => reply(303, &format!("location: {location}")),
        (_, 1) => reply(429, &format!("retry-after: {retry_after}")),
        _ => ok(),
    })
}

#[tokio::test(start_paused = true)]
async fn the_host_that_refused_is_held_with_redirects_above_or_beneath() {
    for is_above in [true, false] {
        let (server, layer) = (redirecting("http://b.test/", 3_600), RateLimitLayer::new());
        let response = match is_above {
            true => {
                FollowRedirectLayer::new()
                    .layer(layer.layer(server))
                    .oneshot(get("/moved"))
                    .await
            }
            false => {
                layer
                    .layer(FollowRedirectLayer::new().layer(server))
                    .oneshot(get("/moved"))
                    .await
            }
        };
        assert_eq!(response.unwrap().status(), 429);
        assert!(layer.status("b.test").unwrap().held_for().is_some());
        assert!(layer.status("a.test").unwrap().held_for().is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_redirect_beneath_only_idempotent_calls_go_again() {
    for location in ["/result", "http://b.test/"] {
        let server = redirecting(location, 10);
        let client = paced(Policy::new())
            .layer(FollowRedirectLayer::new())
            .service(server.clone());
        assert_eq!(client.send(post("/moved")).await.unwrap().status(), 429);
        assert_eq!(server.hits().len(), 2);

        let server = redirecting(location, 10);
        let client = paced(Policy::new())
            .layer(FollowRedirectLayer::new())
            .service(server.clone());
        assert_eq!(client.send(get("/moved")).await.unwrap().status(), 200);
        assert_within(server.times()[2], 10.0, 11.01);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_not_redirected_is_retried() {
    let client = paced(Policy::new())
        .layer(FollowRedirectLayer::new())
        .service(Mock::first(429, ""));
    assert_eq!(client.send(post("/x?y")).await.unwrap().status(), 200);
}

const FORM: &str = "application/x-www-form-urlencoded";

fn order(content_type: &str) -> Request<String> {
    with_header(post("/orders"), "content-type", content_type)
}

/// How many orders are placed, where each leads to `location` and that is refused once with these headers.
async fn orders_placed(
    request: Request<String>,
    location: &'static str,
    refusal: &'static str,
) -> usize {
    let server = Mock::new(move |hit| match hit.index {
        1 => reply(429, refusal),
        _ if hit.head.method == "POST" => reply(303, &format!("location: {location}")),
        _ => ok(),
    });
    let client = RateLimitLayer::new().layer(FollowRedirectLayer::new().layer(server.clone()));
    assert_eq!(client.send(request).await.unwrap().status(), 429);
    server
        .hits()
        .iter()
        .filter(|hit| hit.head.method == "POST")
        .count()
}

#[tokio::test(start_paused = true)]
async fn a_write_is_not_repeated_if_its_final_url_differs_in_any_way() {
    for location in [
        "/orders?created=1",
        "/orders?",
        "/orders/",
        "/Orders",
        "https://a.test/orders",
        "//a.test:81/orders",
    ] {
        let refusal = "content-type: application/json";
        assert_eq!(
            orders_placed(order("application/json"), location, refusal).await,
            1
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_form_that_may_have_been_redirected_to_its_own_url_is_not_repeated() {
    for form in [FORM, "Multipart/Form-Data ; boundary=x"] {
        for refusal in ["", "content-type: text/html"] {
            assert_eq!(orders_placed(order(form), "/orders", refusal).await, 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_to_an_api_is_retried_and_so_is_any_where_no_redirect_is_followed() {
    let layer = RateLimitLayer::new;
    for (layer, request, refusal) in [
        (layer(), order("application/json"), ""),
        (
            layer(),
            order(FORM),
            "content-type: Application/Problem+JSON; charset=utf-8",
        ),
        (
            layer(),
            with_header(order(FORM), "authorization", "Basic eDp5"),
            "",
        ),
        (
            layer(),
            with_header(order(FORM), "idempotency-key", "1"),
            "",
        ),
        (layer().with_no_redirects_beneath(), order(FORM), ""),
    ] {
        let client = layer.layer(FollowRedirectLayer::new().layer(Mock::first(429, refusal)));
        assert_eq!(client.send(request).await.unwrap().status(), 200);
    }
    let bare = Mock::first(429, "").client();
    assert_eq!(bare.send(order(FORM)).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_relative_write_is_retried_only_if_it_ended_at_its_own_path_and_host() {
    for (base, status) in [
        ("http://a.test", 200),
        ("http://a.test/done", 429),
        ("http://b.test", 429),
    ] {
        let add_base = move |mut request: Request<String>| {
            *request.uri_mut() = format!("{base}{}", request.uri()).parse().unwrap();
            request
        };
        let client = tower::ServiceBuilder::new()
            .layer(RateLimitLayer::builder().default_host("a.test").build())
            .map_request(add_base)
            .layer(FollowRedirectLayer::new())
            .service(Mock::first(429, ""));
        let write = Request::post("/orders").body(String::new()).unwrap();
        assert_eq!(client.send(write).await.unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_the_last_hop_states_binds_direct_calls_for_its_url() {
    for (new, attempts) in [
        ("http://b.test/new", 8),
        ("http://a.test/new", 8),
        ("http://a.test/new", 1),
    ] {
        let server = Mock::new(move |hit| match hit.path() {
            "/old" => reply(302, &format!("location: {new}")),
            _ => reply(200, &trio(10, 0, 100.0)),
        });
        let client = paced(Policy::new().max_attempts(attempts))
            .layer(FollowRedirectLayer::new())
            .service(server.clone());
        client.send(get("/old")).await.unwrap();
        client.send(get(new)).await.unwrap();
        assert_within(server.times()[2], 100.0, 101.1);
    }
}

/// `/jobs/1` leads to `location`, after a wait of 30 s.
fn not_yet(location: &'static str) -> Mock {
    Mock::new(move |hit| match hit.index {
        0 => reply(302, &format!("location: {location}\nRetry-After: 30")),
        _ => ok(),
    })
}

#[tokio::test(start_paused = true)]
async fn the_next_hop_waits_for_a_redirects_retry_after() {
    for location in [
        "/result",
        "2",
        "../a b?c=d#e",
        "?again",
        "/jobs/1",
        "HTTP://B.test:80/",
    ] {
        for policy in [Policy::new(), Policy::new().max_attempts(1)] {
            let server = not_yet(location);
            let client = FollowRedirectLayer::new().layer(server.with(policy));
            assert_eq!(client.oneshot(get("/jobs/1")).await.unwrap().status(), 200);
            assert_within(server.times()[1], 30.0, 30.01);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_redirects_retry_after_delays_no_other_call_and_respects_max_wait() {
    let server = not_yet("/jobs/2");
    let client = server.client();
    assert_eq!(status(&client, "/jobs/1").await, 302);
    assert_eq!(status(&client, "/jobs/3").await, 200);
    let expected = client.pacer().expected_wait(&get("/jobs/2")).unwrap();
    assert_eq!(expected.unwrap().duration(), secs(30.0));
    let hurried = tagged(get("/jobs/2"), MaxWait::new(secs(29.0)));
    assert_eq!(
        error(client.send(hurried).await).retry_in(),
        Some(secs(30.0))
    );
    assert_eq!(status(&client, "/jobs/2").await, 200);
    assert_eq!(server.now(), 0.0);
}

#[tokio::test(start_paused = true)]
async fn an_endpoints_redirect_is_followed_at_the_endpoint_that_it_names() {
    for location in ["/v2/result/7", "result/7", "http://b.test/v2/result/7"] {
        let server = Mock::new(move |hit| match hit.index {
            0 => reply(429, "retry-after: 1"),
            1 => after(5.0, reply(303, &format!("location: {location}"))),
            _ => ok(),
        });
        let endpoints = [
            Endpoint::new("http://a.test/v1"),
            Endpoint::new("http://b.test/v2").header("api-key", "b"),
        ];
        let layer = RateLimitLayer::builder().failover(endpoints).build();
        let client = FollowRedirectLayer::new().layer(layer.layer(server.clone()));
        client.oneshot(post("/v1/jobs")).await.unwrap();
        let hop = &server.hits()[2].head;
        assert!(
            hop.uri == "http://b.test/v2/result/7" && hop.headers["api-key"] == "b",
            "{hop:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_hop_of_a_relative_uri_waits_too() {
    let server = not_yet("/result");
    let client = server.client();
    for uri in ["/jobs/1", "/result"] {
        let request = Request::get(uri).body(String::new()).unwrap();
        client.send(request).await.unwrap();
    }
    assert_within(server.times()[1], 30.0, 30.01);
}

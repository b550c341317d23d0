//! reqwest through tower-reqwest, with redirects above the layer.

use std::future::ready;

use tower::{ServiceBuilder, ServiceExt};
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_pace::{BoxError, RateLimitLayer};
use tower_reqwest::HttpClientLayer;

use crate::{Server, support, too_many};

#[tokio::test]
async fn every_hop_is_paced_and_a_refused_write_goes_again() -> Result<(), BoxError> {
    let client = ServiceBuilder::new()
        .layer(FollowRedirectLayer::new())
        .layer(RateLimitLayer::new())
        .layer(HttpClientLayer)
        .service(
            reqwest::Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .build()?,
        );

    let server = Server::start("", too_many).await;
    let location = server.url.clone();
    let moved = support::serve(move |_| {
        ready(
            http::Response::builder()
                .status(302)
                .header("location", &location)
                .body(support::Body::default())
                .unwrap(),
        )
    });
    let moved = moved.await;
    let send = |request: http::request::Builder, body: &'static str| {
        support::succeeds(
            client
                .clone()
                .oneshot(request.body(reqwest::Body::from(body)).unwrap()),
        )
    };
    server
        .check(
            || send(http::Request::get(&moved), ""),
            send(http::Request::post(&server.url), "refuse me"),
        )
        .await;
    Ok(())
}

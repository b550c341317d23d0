//! tonic.

use http::Request;
use tonic::{body::Body, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::ServiceBuilder;
use tower_pace::{Policy, RateLimitLayer, Verdict, body::Recorded};

use crate::Server;

#[tokio::test]
async fn it_is_paced_and_a_refused_stream_goes_again() {
    // One empty message, and a refusal with no message at all.
    let server = Server::start("\0\0\0\0\0", |response| {
        response.header("grpc-status", 8).body(Default::default())
    })
    .await;
    let channel = Channel::from_shared(server.url.clone())
        .unwrap()
        .connect_lazy();
    // The test server sends no trailers, so its successes get their status here.
    let channel = tower::ServiceExt::map_response(channel, |response: http::Response<Body>| {
        let trailers = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        response.map(|body| {
            Body::new(http_body_util::BodyExt::with_trailers(
                body,
                std::future::ready(Some(Ok(trailers))),
            ))
        })
    });

    let grpc = Policy::new().classify(|response| {
        (response.headers().get("grpc-status")? == "8").then_some(Verdict::Refused)
    });
    let channel = ServiceBuilder::new()
        .map_request(|request: Request<Body>| request.map(|body| Recorded::new(body, 4 << 20)))
        .layer(RateLimitLayer::builder().policy(grpc).build())
        .map_request(|request: Request<Recorded>| request.map(Body::new))
        .service(channel);
    let client = HealthClient::new(channel);

    let check = async |service: &str| {
        client
            .clone()
            .check(HealthCheckRequest {
                service: service.into(),
            })
            .await
            .is_ok()
    };
    server.check(|| check(""), check("refuse me")).await;
}

//! Request bodies on a retry, and refusals that only a response's body tells.

use std::{
    cell::Cell,
    convert::Infallible,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Empty, Full, StreamBody, combinators::UnsyncBoxBody};
use tower::{Layer, ServiceBuilder, service_fn};
use tower_pace::{
    RateLimitLayer,
    body::{ErrorBodyLayer, Recorded},
};

use crate::mock::*;

type Stream = UnsyncBoxBody<Bytes, Infallible>;

/// Three chunks and trailers, which can be read once.
fn upload() -> Stream {
    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), "9".parse().unwrap())]);
    let frames = ["one", "two", "six"]
        .map(|chunk| Frame::data(Bytes::from(chunk)))
        .into_iter()
        .chain([Frame::trailers(trailers)]);
    StreamBody::new(stream::iter(frames.map(Ok))).boxed_unsync()
}

/// Sends `body` to a server that refuses it once, after reading `frames` of it. Returns the last status, and what
/// the second attempt carried.
async fn refused_after<B>(frames: usize, layer: RateLimitLayer, body: B) -> (u16, Option<String>)
where
    B: Body<Data = Bytes, Error: std::fmt::Debug> + Unpin + 'static,
{
    let (first, received) = (Mutex::new(None), Mutex::new(None));
    let client = layer.layer(service_fn(async |request: Request<B>| {
        let mut body = request.into_body();
        if first.lock().unwrap().is_none() {
            for _ in 0..frames {
                body.frame().await;
            }
            // A connection may keep the body of a refused request.
            *first.lock().unwrap() = Some(body);
            return Ok::<_, Infallible>(reply(429, ""));
        }
        let all = body.collect().await.unwrap();
        let sum = all
            .trailers()
            .map_or("", |trailers| trailers["x-sum"].to_str().unwrap())
            .to_owned();
        *received.lock().unwrap() = Some(String::from_utf8(all.to_bytes().into()).unwrap() + &sum);
        Ok(ok())
    }));
    let status = client
        .send(post("/").map(|_| body))
        .await
        .unwrap()
        .status()
        .as_u16();
    (status, received.lock().unwrap().take())
}

#[tokio::test(start_paused = true)]
async fn whole_bodies_are_sent_again_intact() {
    let new = RateLimitLayer::new;
    assert_eq!(
        refused_after(9, new(), Full::new(Bytes::from("all"))).await,
        (200, Some("all".into()))
    );
    assert_eq!(
        refused_after(9, new(), String::from("all")).await,
        (200, Some("all".into()))
    );
    assert_eq!(
        refused_after(9, new(), Empty::<Bytes>::new()).await,
        (200, Some("".into()))
    );
    assert_eq!(
        Mock::first(429, "")
            .client()
            .send(post("/").map(drop))
            .await
            .unwrap()
            .status(),
        200
    );

    let taught = RateLimitLayer::builder()
        .replay_with(|_: &Stream| Some(upload()))
        .build();
    assert_eq!(
        refused_after(9, taught, upload()).await,
        (200, Some("onetwosix9".into()))
    );
}

#[tokio::test(start_paused = true)]
async fn other_bodies_are_sent_once_and_still_hold_the_host() {
    assert_eq!(
        refused_after(1, RateLimitLayer::new(), upload()).await,
        (429, None)
    );

    // It is `Clone`, which is not trusted, and not `Sync`, which the future does not need.
    let client = Mock::first(429, "retry-after: 3").client();
    let response = tokio::spawn(client.send(post("/").map(|_| Cell::new(1))))
        .await
        .unwrap();
    assert_eq!(response.unwrap().status(), 429);
    assert!(
        client
            .pacer()
            .status("a.test")
            .unwrap()
            .held_for()
            .is_some()
    );
}

#[tokio::test(start_paused = true)]
async fn a_recorded_upload_is_whole_however_much_the_first_attempt_read() {
    for frames in 0..=5 {
        let retried =
            refused_after(frames, RateLimitLayer::new(), Recorded::new(upload(), 9)).await;
        assert_eq!(
            retried,
            (200, Some("onetwosix9".into())),
            "after {frames} frames"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_recording_past_its_cap_is_sent_whole_but_not_again() {
    assert_eq!(
        Recorded::new(upload(), 4)
            .collect()
            .await
            .unwrap()
            .to_bytes(),
        "onetwosix"
    );
    assert_eq!(
        refused_after(2, RateLimitLayer::new(), Recorded::new(upload(), 4)).await,
        (429, None)
    );
    assert_eq!(
        refused_after(1, RateLimitLayer::new(), Recorded::new(upload(), 4)).await,
        (200, Some("onetwosix9".into()))
    );
}

#[tokio::test(start_paused = true)]
async fn a_refused_response_is_released_before_the_wait() {
    let (connection, server) = (
        Arc::new(tokio::sync::Semaphore::new(1)),
        Mock::new(|hit| reply(if hit.index < 3 { 429 } else { 200 }, "")),
    );
    let client = RateLimitLayer::new().layer(service_fn(async |request: Request<String>| {
        let permit = connection
            .clone()
            .try_acquire_owned()
            .expect("the only connection is free");
        tower::ServiceExt::oneshot(server.clone(), request)
            .await
            .map(|response| response.map(|_| permit))
    }));
    tokio::join!(
        async { assert_eq!(client.send(get("/")).await.unwrap().status(), 200) },
        async {
            tokio::time::sleep(secs(0.5)).await;
            assert_eq!(connection.available_permits(), 1);
        }
    );
}

#[tokio::test(start_paused = true)]
async fn an_error_body_can_make_a_refusal_or_unmake_one() {
    let server = Mock::new(|hit| {
        if hit.index == 0 {
            reply(403, "").map(|_| "a Secondary Rate Limit".into())
        } else {
            ok()
        }
    });
    let client = ServiceBuilder::new()
        .layer(RateLimitLayer::new())
        .layer(ErrorBodyLayer::github())
        .service(server.clone());
    assert_eq!(client.send(post("/")).await.unwrap().status(), 200);
    assert_within(server.now(), 60.0, 61.01);

    let text = format!("insufficient_quota{}", "x".repeat(100_000));
    let body = text.clone();
    let server = Mock::new(move |_| reply(429, "").map(|_| body.clone()));
    let client = ServiceBuilder::new()
        .layer(RateLimitLayer::new())
        .layer(ErrorBodyLayer::openai())
        .service(server.clone());
    let body = client.send(post("/")).await.unwrap().into_body();
    assert_eq!(body.size_hint().exact(), Some(text.len() as u64));
    assert_eq!(body.collect().await.unwrap().to_bytes(), text);
    assert_eq!(
        (
            server.hits().len(),
            client.pacer().status("a.test").unwrap().held_for()
        ),
        (1, None)
    );
}

#[tokio::test(start_paused = true)]
async fn endless_and_stalled_error_bodies_are_read_only_so_far() {
    let chunks = || stream::repeat_with(|| Ok::<_, Infallible>(Frame::data(Bytes::from("more"))));
    for body in [
        chunks().boxed(),
        chunks().take(1).chain(stream::pending()).boxed(),
    ] {
        let response = Mutex::new(Some(
            Response::builder().status(400).body(StreamBody::new(body)),
        ));
        let client = ErrorBodyLayer::github().layer(service_fn(async |()| {
            response.lock().unwrap().take().unwrap()
        }));
        let mut body = tower::ServiceExt::oneshot(client, ())
            .await
            .unwrap()
            .into_body();
        assert_eq!(
            body.frame().await.unwrap().unwrap().into_data().unwrap(),
            "more"
        );
    }
}

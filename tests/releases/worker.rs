//! A worker that `run` builds against earlier releases. Its argument is a Redis URL, and it answers each line of its input.
//!
//! The line `call HOST STATUS REMAINING` makes a call that is answered so. It prints the status, `held` or `failed`.

use std::{
    future::{Ready, ready},
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response};
use tower_layer::Layer;
use tower_pace::{Error, Policy, RateLimitLayer, RedisStore};

/// States a quota of 100 in ten minutes, and asks for an hour's hold if it refuses.
#[derive(Clone)]
struct Host<'a> {
    status: &'a str,
    remaining: &'a str,
}

impl tower_service::Service<Request<()>> for Host<'_> {
    type Response = Response<()>;
    type Error = http::Error;
    type Future = Ready<Result<Response<()>, http::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), http::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<()>) -> Self::Future {
        let quota = format!("limit=100, remaining={}, reset=600", self.remaining);
        let response = Response::builder().status(self.status);
        let response = response.header("ratelimit", quota);
        ready(response.header("retry-after", 3_600).body(()))
    }
}

async fn carry_out(layer: &RateLimitLayer, order: &str) -> String {
    match order.split(' ').collect::<Vec<_>>()[..] {
        ["call", host, status, remaining] => {
            let request = Request::get(format!("http://{host}/")).body(()).unwrap();
            match layer.layer(Host { status, remaining }).send(request).await {
                Ok(response) => response.status().as_str().into(),
                Err(error) if error.downcast_ref::<Error>().unwrap().is_held() => "held".into(),
                Err(_) => "failed".into(),
            }
        }
        _ => panic!("no such order: {order}"),
    }
}

fn main() {
    let store = RedisStore::lazy(std::env::args().nth(1).unwrap()).unwrap();
    let policy = Policy::new().limit(10, Duration::from_secs(600));
    let policy = policy.max_wait(Duration::from_secs(2));
    let layer = RateLimitLayer::builder().policy(policy).store(store);
    let layer = layer.build();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().unwrap();
    for order in std::io::stdin().lines() {
        let result = runtime.block_on(carry_out(&layer, &order.unwrap()));
        runtime.block_on(layer.flush()).unwrap();
        println!("{result}");
    }
}

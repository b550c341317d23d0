//! Workers inside this process, and the hosts that they call.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use http::{Request, Response};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use tower::Layer;
use tower_pace::{Error, MaxWait, Policy, RateLimit, RateLimitLayer, RedisStore};

use crate::{
    server::Redis,
    support::{self, Body, get, succeeds},
};

pub type Peer = RateLimit<Client<HttpConnector, Body>>;

/// A worker with a connection of its own.
pub fn peer(redis: &Redis, policy: Policy) -> Peer {
    peer_of(RedisStore::lazy(redis.url()).unwrap(), policy)
}

pub fn peer_of(store: RedisStore, policy: Policy) -> Peer {
    RateLimitLayer::builder()
        .policy(policy)
        .store(store)
        .build()
        .layer(support::client())
}

/// Waits for a condition while the runtime goes on.
pub async fn until(what: &str, mut is_done: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !is_done().await {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "gave up waiting until {what}"
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub async fn rejoined(peer: &Peer) {
    until("the worker has rejoined", async || {
        peer.pacer().flush().await.is_ok()
    })
    .await;
}

/// When each call came to a host that accepts all and states nothing.
pub struct Arrivals(Arc<Mutex<Vec<Instant>>>);

impl Arrivals {
    /// Also returns the host's URL.
    pub async fn serve() -> (String, Arrivals) {
        let times = Arc::new(Mutex::new(Vec::new()));
        let seen = times.clone();
        let url = support::serve(move |_| {
            seen.lock().unwrap().push(Instant::now());
            std::future::ready(Response::new(Body::default()))
        });
        (url.await, Arrivals(times))
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn most_in_any(&self, span: Duration) -> usize {
        let times = self.0.lock().unwrap();
        let from =
            |first: usize| times[first..].partition_point(|time| *time < times[first] + span);
        (0..times.len()).map(from).max().unwrap_or(0)
    }
}

/// Refuses the first request for this many seconds. Returns its URL and when each request came.
pub async fn refusing_once(seconds: u32) -> (String, Arc<Mutex<Vec<Instant>>>) {
    let times = Arc::new(Mutex::new(Vec::new()));
    let seen = times.clone();
    let url = support::serve(move |_| {
        let mut seen = seen.lock().unwrap();
        seen.push(Instant::now());
        let response = if seen.len() == 1 {
            Response::builder().status(429)
        } else {
            Response::builder()
        };
        std::future::ready(
            response
                .header("retry-after", seconds)
                .body(Body::default())
                .unwrap(),
        )
    });
    (url.await, times)
}

pub async fn is_held(peer: &Peer, request: Request<Body>) -> bool {
    peer.send(request)
        .await
        .is_err_and(|error| error.downcast_ref::<Error>().unwrap().is_held())
}

/// How many of these calls go without waiting for the budget.
pub async fn calls_allowed(peer: &Peer, url: &str, calls: usize) -> usize {
    let mut allowed = 0;
    for _ in 0..calls {
        allowed += usize::from(goes_within(peer, url, Duration::from_secs(2)).await);
    }
    let _redis_may_be_down = peer.pacer().flush().await;
    allowed
}

pub async fn goes_within(peer: &Peer, url: &str, max_wait: Duration) -> bool {
    let mut request = get(url);
    request.extensions_mut().insert(MaxWait::new(max_wait));
    succeeds(peer.send(request)).await
}

/// Makes calls until one would wait for longer than this.
pub async fn spend_all(peer: &Peer, url: &str, max_wait: Duration) {
    while goes_within(peer, url, max_wait).await {}
}

//! What workers share while Redis is well.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use http::{Request, Response};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use tokio::time::sleep;
use tower::Layer;
use tower_pace::{
    Error, HoldCovers, MaxWait, Policy, Priority, RateLimit, RateLimitLayer, RedisStore,
};

use crate::{
    server::Redis,
    support::{self, Body, Limit, get, succeeds},
    worker::Worker,
};

pub type Peer = RateLimit<Client<HttpConnector, Body>>;

/// A worker inside this process, with a connection of its own.
pub fn peer(redis: &Redis, policy: Policy) -> Peer {
    RateLimitLayer::builder()
        .policy(policy)
        .store(RedisStore::lazy(redis.url()).unwrap())
        .build()
        .layer(support::client())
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
        let mut request = get(url);
        request
            .extensions_mut()
            .insert(MaxWait::new(Duration::from_secs(2)));
        allowed += usize::from(succeeds(peer.send(request)).await);
    }
    let _redis_may_be_down = peer.pacer().flush().await;
    allowed
}

pub async fn ten_workers_against_express() {
    let (redis, express) = (
        Redis::start(&[]),
        std::env::var("EXPRESS").expect("run this through tests/servers/run"),
    );
    let (url, start) = (
        format!("{express}/draft-8?key={}", fastrand::u64(..)),
        Instant::now(),
    );
    let tallies =
        join_all((0..10).map(|_| Worker::start(&redis.url(), &url, 20, 100).finish())).await;
    println!(
        "ten workers, 200 calls: {:.1} s, {} round trips\n{tallies:?}",
        start.elapsed().as_secs_f64(),
        redis.swaps()
    );
    assert!(
        tallies
            .iter()
            .all(|tally| tally.lost == 0 && tally.refused == 0)
    );
    // None starved: each had an answer within the first quarter of the job.
    assert!(
        tallies.iter().map(|tally| tally.first * 4).max()
            < tallies.iter().map(|tally| tally.last).max()
    );
}

pub async fn workers_share_a_budget_on_a_cluster() {
    let nodes = Redis::cluster();
    let limits = [(); 3].map(|()| Limit::new(10, Duration::from_secs(1)));
    let urls = join_all(limits.iter().map(Limit::serve)).await;
    let workers = urls.iter().flat_map(|url| {
        nodes
            .iter()
            .map(move |node| Worker::start(&node.url(), url, 12, 100).finish())
    });
    assert!(join_all(workers).await.iter().all(|tally| tally.lost == 0));
    assert_eq!(limits.map(|limit| limit.refused()), [0; 3]);
    assert_eq!(
        nodes
            .iter()
            .map(|node| node.ask::<u32>("DBSIZE"))
            .sum::<u32>(),
        3
    );
}

pub async fn one_refusal_holds_every_worker_without_polling() {
    let (redis, (url, times)) = (Redis::start(&[]), refusing_once(5).await);
    // It returns once Redis has the hold, and then the worker is gone.
    assert_eq!(
        peer(&redis, Policy::new().max_attempts(1))
            .send(get(&url))
            .await
            .unwrap()
            .status(),
        429
    );
    let late_starters: Vec<_> = (0..3)
        .map(|_| Worker::start(&redis.url(), &url, 5, 100))
        .collect();
    sleep(Duration::from_secs(2)).await;
    let swaps = redis.swaps();
    sleep(Duration::from_secs(2)).await;
    assert_eq!(redis.swaps(), swaps);

    assert!(
        join_all(late_starters.into_iter().map(Worker::finish))
            .await
            .iter()
            .all(|tally| tally.lost == 0)
    );
    let times = times.lock().unwrap();
    assert!(times.len() == 16 && times[1] - times[0] >= Duration::from_secs(5));
}

pub async fn written_limits_and_the_concurrency_cap_are_shared() {
    let (redis, in_flight, times) = (
        Redis::start(&[]),
        Arc::new(AtomicUsize::new(0)),
        Arc::new(Mutex::new(Vec::new())),
    );
    let seen = times.clone();
    let url = support::serve(move |_| {
        seen.lock()
            .unwrap()
            .push((Instant::now(), in_flight.fetch_add(1, Ordering::SeqCst) + 1));
        let in_flight = in_flight.clone();
        async move {
            sleep(Duration::from_millis(30)).await;
            in_flight.fetch_sub(1, Ordering::SeqCst);
            Response::new(Body::default())
        }
    });
    let url = url.await;
    let peers = [(); 4].map(|()| {
        peer(
            &redis,
            Policy::new()
                .limit(15, Duration::from_secs(1))
                .max_concurrency(3),
        )
    });
    assert_eq!(
        join_all(
            peers
                .iter()
                .cycle()
                .take(48)
                .map(|peer| succeeds(peer.send(get(&url))))
        )
        .await,
        [true; 48]
    );
    let times = times.lock().unwrap();
    assert!(times.iter().all(|(_, in_flight)| *in_flight <= 3));
    assert!(
        times
            .windows(16)
            .all(|calls| calls[15].0 - calls[0].0 >= Duration::from_secs(1))
    );
}

pub async fn a_reset_leaves_written_spending_spent() {
    let (redis, url) = (
        Redis::start(&[]),
        Limit::new(1_000, Duration::from_secs(60)).serve().await,
    );
    let [first, resetting, last] =
        [(); 3].map(|()| peer(&redis, Policy::new().limit(10, Duration::from_secs(600))));
    assert_eq!(calls_allowed(&first, &url, 6).await, 6);
    resetting.pacer().reset(&url);
    resetting.pacer().flush().await.unwrap();
    assert_eq!(calls_allowed(&last, &url, 2).await, 2);
    assert_eq!(calls_allowed(&first, &url, 6).await, 2);
}

pub async fn the_bulk_reserve_is_shared() {
    let (redis, url) = (
        Redis::start(&[]),
        Limit::new(100, Duration::from_secs(600)).serve().await,
    );
    let [first, second, person] =
        [(); 3].map(|()| peer(&redis, Policy::new().pacing(tower_pace::Pacing::Burst)));
    assert_eq!(
        calls_allowed(&first.with_priority(Priority::Bulk), &url, 50).await,
        50
    );
    assert_eq!(
        calls_allowed(&second.with_priority(Priority::Bulk), &url, 50).await,
        20
    );
    assert_eq!(calls_allowed(&person, &url, 50).await, 30);
}

pub async fn scopes_share_a_hold_and_a_reset_and_keys_keep_no_secret() {
    let redis = Redis::start(&[]);
    for covers in [HoldCovers::Host, HoldCovers::Scope] {
        let (url, _) = refusing_once(3_600).await;
        let signed = |token: &str| {
            Request::get(format!("{url}/secret?secret"))
                .header("x-api-key", token)
                .body(Body::default())
                .unwrap()
        };
        let [refused, other, resetting] = [(); 3].map(|()| {
            peer(
                &redis,
                Policy::new().scope_by_credential().hold_covers(covers),
            )
        });
        assert_eq!(
            refused.send(signed("secret-a")).await.unwrap().status(),
            429
        );
        assert!(is_held(&other, signed("secret-a")).await);
        assert_eq!(
            is_held(&other, signed("secret-b")).await,
            covers == HoldCovers::Host
        );

        for key in redis.ask::<Vec<String>>("KEYS *") {
            assert!(
                redis.ask::<i64>(&format!("TTL {key}")) > 0
                    && redis.ask::<u8>(&format!("HGET {key} format")) == 1
            );
            let fields = redis
                .ask::<Vec<Vec<u8>>>(&format!("HGETALL {key}"))
                .concat();
            assert!(
                key.starts_with("tower-pace:")
                    && !(key + &String::from_utf8_lossy(&fields)).contains("secret")
            );
        }

        resetting.pacer().reset(&url);
        resetting.pacer().flush().await.unwrap();
        sleep(Duration::from_millis(150)).await;
        assert!(
            succeeds(refused.send(signed("secret-a"))).await
                && succeeds(other.send(signed("secret-a"))).await
        );
    }
}

pub async fn a_password_or_the_users_own_connection() {
    let (redis, (url, _)) = (
        Redis::start(&["--requirepass", "secret"]),
        refusing_once(3_600).await,
    );
    let with_password = |password: &str| redis.url().replace("//", &format!("//:{password}@"));
    for bad in [
        redis.url(),
        with_password("wrong-secret"),
        "http://:secret@x".into(),
    ] {
        assert!(
            !RedisStore::connect(bad)
                .await
                .unwrap_err()
                .to_string()
                .contains("secret")
        );
    }
    let own = redis::Client::open(with_password("secret"))
        .unwrap()
        .get_multiplexed_async_connection()
        .await
        .unwrap();
    let [by_url, by_connection, apart] = [
        RedisStore::connect(with_password("secret")).await.unwrap(),
        RedisStore::from_connection(own.clone()),
        RedisStore::from_connection(own).prefix("other"),
    ]
    .map(|store| {
        RateLimitLayer::builder()
            .store(store)
            .build()
            .layer(support::client())
    });
    assert_eq!(by_url.send(get(&url)).await.unwrap().status(), 429);
    assert!(is_held(&by_connection, get(&url)).await && !is_held(&apart, get(&url)).await);
}

#[cfg(feature = "redis-tls")]
pub async fn a_worker_connects_over_tls() {
    let (folder, port) = (
        tempfile::tempdir().unwrap(),
        crate::server::free_port().to_string(),
    );
    let [certificate, key] =
        ["cert.pem", "key.pem"].map(|name| folder.path().join(name).display().to_string());
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(&certificate, made.cert.pem())
        .and(std::fs::write(&key, made.signing_key.serialize_pem()))
        .unwrap();
    let redis = Redis::start(&[
        "--tls-port",
        &port,
        "--tls-cert-file",
        &certificate,
        "--tls-key-file",
        &key,
        "--tls-auth-clients",
        "no",
    ]);

    let url = Limit::new(100, Duration::from_secs(60)).serve().await;
    let mut command = Worker::command(&format!("rediss://127.0.0.1:{port}"), &url, 3, 100);
    assert_eq!(
        Worker(command.env("SSL_CERT_FILE", certificate).spawn().unwrap())
            .finish()
            .await
            .lost,
        0
    );
    assert_eq!(redis.ask::<u32>("DBSIZE"), 1);
}

/// Every later release must read these bytes whole: a quota of 100 with 7 left, beside a written limit.
pub async fn format_1_opens_whole() {
    let redis = Redis::start(&[]);
    let mut connection = redis::Client::open(redis.url())
        .unwrap()
        .get_connection()
        .unwrap();
    let mut store = redis::cmd("HSET");
    store
        .arg(&[
            "tower-pace:{a.test}",
            "format",
            "1",
            "version",
            "1",
            "state",
        ])
        .arg(&include_bytes!("../formats/redis-1.bin")[..]);
    store.exec(&mut connection).unwrap();

    let server = tower::service_fn(async |_: Request<Body>| Err::<Response<()>, _>("no answer"));
    let policy = Policy::new()
        .limit(10, Duration::from_secs(60))
        .pacing(tower_pace::Pacing::Burst);
    let layer = RateLimitLayer::builder()
        .policy(policy)
        .store(RedisStore::lazy(redis.url()).unwrap())
        .build();
    layer
        .layer(server)
        .send(get("http://a.test/"))
        .await
        .unwrap_err();
    let status = layer.status("a.test").unwrap();
    let quota = &status.quotas()[0];
    assert_eq!(
        (quota.limit(), quota.remaining(), quota.credit()),
        (Some(100), Some(7), 6)
    );
}

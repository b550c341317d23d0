//! Dead workers, and Redis in trouble.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::future::join_all;
use http::Response;
use redis::{
    Cmd, Pipeline, RedisFuture, Value,
    aio::{ConnectionLike, MultiplexedConnection},
};
use tokio::time::sleep;
use tower::Layer;
use tower_pace::{Error, Policy, RateLimitLayer, RedisStore};

use crate::{
    server::{Redis, wait_until},
    sharing::{Peer, calls_allowed, is_held, peer, refusing_once},
    support::{self, Body, Limit, get, succeeds},
    worker::Worker,
};

async fn rejoined(peer: &Peer) {
    while peer.pacer().flush().await.is_err() {
        sleep(Duration::from_millis(50)).await;
    }
}

pub async fn a_killed_workers_calls_expire() {
    let (redis, hanging) = (Redis::start(&[]), Arc::new(AtomicUsize::new(0)));
    let count = hanging.clone();
    let url = support::serve(move |request| {
        let hangs = request.uri().path() == "/hang";
        count.fetch_add(usize::from(hangs), Ordering::SeqCst);
        async move {
            sleep(Duration::from_secs(if hangs { 600 } else { 0 })).await;
            Response::new(Body::default())
        }
    });
    let url = url.await;
    let mut doomed = Worker::start(&redis.url(), &format!("{url}/hang"), 2, 2);
    while hanging.load(Ordering::SeqCst) < 2 {
        sleep(Duration::from_millis(20)).await;
    }
    doomed.0.kill().await.unwrap();

    let tally = Worker::start(&redis.url(), &url, 10, 2).finish().await;
    println!("a worker killed mid-call: {tally:?}");
    assert!(
        tally.lost == 0 && tally.first > 5_000,
        "it waits for the lease, and no call is lost"
    );
}

pub async fn redis_is_killed_stalled_and_restarted_mid_job() {
    let (mut redis, limit) = (Redis::start(&[]), Limit::new(20, Duration::from_secs(2)));
    let url = limit.serve().await;
    let workers: Vec<_> = (0..5)
        .map(|_| Worker::start(&redis.url(), &url, 40, 100))
        .collect();
    sleep(Duration::from_secs(3)).await;
    redis.kill();
    sleep(Duration::from_secs(4)).await;
    redis.restart();
    sleep(Duration::from_secs(3)).await;
    redis.ask::<()>("CLIENT PAUSE 3000 ALL");
    sleep(Duration::from_secs(4)).await;
    redis.restart();

    let tallies = join_all(workers.into_iter().map(Worker::finish)).await;
    println!(
        "Redis killed, stalled and restarted: {} of 200 refused\n{tallies:?}",
        limit.refused()
    );
    assert!(tallies.iter().all(|tally| tally.lost == 0) && limit.refused() <= 20);
    assert_eq!(redis.ask::<u32>("DBSIZE"), 1, "sharing resumed");
}

pub async fn a_worker_alone_keeps_its_holds_and_its_share() {
    let (mut redis, (held, _), url) = (
        Redis::start(&[]),
        refusing_once(3_600).await,
        refusing_once(0).await.0,
    );
    support::client().request(get(&url)).await.unwrap();
    let peers = [(); 4].map(|()| peer(&redis, Policy::new().limit(44, Duration::from_secs(600))));
    for peer in &peers {
        assert_eq!(calls_allowed(peer, &url, 1).await, 1);
    }
    assert_eq!(peers[3].send(get(&held)).await.unwrap().status(), 429);

    redis.kill();
    assert!(is_held(&peers[3], get(&held)).await);
    assert_eq!(calls_allowed(&peers[3], &url, 20).await, 10);

    // The hold goes back into the empty Redis, where a new worker finds it.
    redis.restart();
    sleep(Duration::from_millis(200)).await;
    assert!(is_held(&peers[3], get(&held)).await);
    rejoined(&peers[3]).await;
    sleep(Duration::from_millis(200)).await;
    assert!(is_held(&peer(&redis, Policy::new()), get(&held)).await);
}

pub async fn a_lazy_store_starts_without_redis_and_joins_later() {
    let (mut redis, url) = (
        Redis::start(&[]),
        Limit::new(1_000, Duration::from_secs(60)).serve().await,
    );
    redis.kill();
    let (lenient, strict) = (
        peer(&redis, Policy::new()),
        peer(&redis, Policy::new().require_store(true)),
    );
    for _ in 0..3 {
        assert!(succeeds(lenient.send(get(&url))).await);
        assert!(
            strict
                .send(get(&url))
                .await
                .unwrap_err()
                .downcast_ref::<Error>()
                .unwrap()
                .is_store_unavailable()
        );
    }
    redis.restart();
    tokio::join!(rejoined(&lenient), rejoined(&strict));
    assert!(succeeds(strict.send(get(&url))).await);
    assert_eq!(redis.ask::<u32>("DBSIZE"), 1);
}

pub async fn a_failover_is_followed() {
    let ([old, new], url) = (
        [(); 2].map(|()| Redis::start(&["--repl-diskless-sync-delay", "0"])),
        Limit::new(1_000, Duration::from_secs(60)).serve().await,
    );
    let worker = peer(&old, Policy::new());
    assert_eq!(calls_allowed(&worker, &url, 3).await, 3);

    // The address leads to a read-only replica for a while, as it does until a name moves to the new primary.
    old.ask::<()>(&format!("REPLICAOF 127.0.0.1 {}", new.port));
    wait_until("the replica is in step", || old.ask::<u32>("DBSIZE") == 0);
    assert_eq!(calls_allowed(&worker, &url, 3).await, 3);
    old.ask::<()>("REPLICAOF NO ONE");
    rejoined(&worker).await;
    assert_eq!(calls_allowed(&worker, &url, 3).await, 3);
    assert_eq!(old.ask::<u32>("DBSIZE"), 1);
}

pub async fn a_newer_format_is_left_alone() {
    let (redis, url) = (
        Redis::start(&[]),
        Limit::new(1_000, Duration::from_secs(60)).serve().await,
    );
    let key = format!("tower-pace:{{{}}}", url.trim_start_matches("http://"));
    for fields in [
        "format 3 state unknown",
        "format 1 facts_format 3 facts unknown",
    ] {
        redis.ask::<()>(&format!("DEL {key}"));
        redis.ask::<()>(&format!("HSET {key} {fields}"));
        let worker = peer(&redis, Policy::new());
        assert_eq!(calls_allowed(&worker, &url, 3).await, 3);
        worker.pacer().reset(&url);
        assert!(worker.pacer().flush().await.is_err());
        assert_eq!(
            redis
                .ask::<Vec<String>>(&format!("HGETALL {key}"))
                .join(" "),
            fields
        );
    }
}

/// Sends every command twice and gives the second reply, as a client does that repeats one after a timeout.
#[derive(Clone)]
struct Repeating(MultiplexedConnection);

impl ConnectionLike for Repeating {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async {
            self.0.req_packed_command(command).await?;
            self.0.req_packed_command(command).await
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        all: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.0.req_packed_commands(all, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.0.get_db()
    }
}

pub async fn a_repeated_swap_counts_once() {
    let (redis, url) = (
        Redis::start(&[]),
        Limit::new(1_000, Duration::from_secs(60)).serve().await,
    );
    let connection = redis::Client::open(redis.url())
        .unwrap()
        .get_multiplexed_async_connection()
        .await
        .unwrap();
    let policy = Policy::new()
        .limit(10, Duration::from_secs(600))
        .require_store(true);
    let layer = RateLimitLayer::builder()
        .policy(policy.clone())
        .store(RedisStore::from_connection(Repeating(connection)))
        .build();
    assert_eq!(
        calls_allowed(&layer.layer(support::client()), &url, 6).await,
        6
    );
    assert_eq!(calls_allowed(&peer(&redis, policy), &url, 6).await, 4);
}

//! Keys and workers of other releases.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
    time::Duration,
};

use http::{Request, Response};
use tower::{Layer, service_fn};
use tower_pace::{Error, Policy, RateLimitLayer, RedisStore};

use crate::{
    peers::{calls_allowed, peer, until},
    server::Redis,
    support::{Body, Limit, get},
};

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

pub async fn a_newer_format_is_left_alone() {
    let (redis, url) = (
        Redis::start(&[]),
        Limit::new(1_000, Duration::from_secs(60)).serve().await,
    );
    let key = format!("tower-pace:{{{}}}", url.trim_start_matches("http://"));
    for (fields, cause) in [
        ("format 3 state unknown", "has format 3"),
        ("format 1 feed_format 3 e1 unknown", "has format 3"),
        ("name theirs", "something else"),
    ] {
        redis.ask::<()>(&format!("DEL {key}"));
        redis.ask::<()>(&format!("HSET {key} {fields}"));
        let worker = peer(&redis, Policy::new());
        assert_eq!(calls_allowed(&worker, &url, 3).await, 3);
        worker.pacer().reset(&url);
        let error = worker.pacer().flush().await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(
            redis
                .ask::<Vec<String>>(&format!("HGETALL {key}"))
                .join(" "),
            fields
        );
    }
}

/// A worker of release 0.1, which tests/release-0.1/run builds.
struct OldWorker(Child, BufReader<ChildStdout>);

impl OldWorker {
    fn start(redis: &Redis) -> OldWorker {
        let program = std::env::var("OLD_WORKER").expect("run this through tests/release-0.1/run");
        let mut command = Command::new(program);
        let mut process = command
            .arg(redis.url())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        OldWorker(process, output)
    }

    /// tests/release-0.1/worker.rs lists the orders.
    fn order(&mut self, order: &str) -> String {
        writeln!(self.0.stdin.as_ref().unwrap(), "{order}").unwrap();
        (&mut self.1).lines().next().unwrap().unwrap()
    }
}

impl Drop for OldWorker {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// Has the policy of the old worker.
fn new_worker(redis: &Redis) -> RateLimitLayer {
    let policy = Policy::new()
        .limit(10, Duration::from_secs(600))
        .max_wait(Duration::from_secs(2));
    RateLimitLayer::builder()
        .policy(policy)
        .store(RedisStore::lazy(redis.url()).unwrap())
        .build()
}

/// A call that is answered with this status. It ends as the old worker would say.
async fn call(layer: &RateLimitLayer, host: &str, status: u16) -> String {
    let server = service_fn(async |_| {
        Response::builder()
            .status(status)
            .header("retry-after", 3_600)
            .body(())
    });
    match layer
        .layer(server)
        .send(get(&format!("http://{host}/")))
        .await
    {
        Ok(response) => response.status().as_str().into(),
        Err(error) if error.downcast_ref::<Error>().unwrap().is_held() => "held".into(),
        Err(_) => "failed".into(),
    }
}

pub async fn a_worker_of_release_0_1_hands_over_its_budget_and_spending() {
    let redis = Redis::start(&[]);
    let mut old = OldWorker::start(&redis);
    for remaining in (50..56).rev() {
        assert_eq!(old.order(&format!("call a.test 200 {remaining}")), "200");
    }
    let [first, second] = [(); 2].map(|()| new_worker(&redis));
    let mut results = Vec::new();
    for layer in [&first, &second].repeat(3) {
        results.push(call(layer, "a.test", 200).await);
    }
    assert_eq!(results, ["200", "200", "200", "200", "failed", "failed"]);
    let status = second.status("a.test").unwrap();
    assert_eq!(
        (status.quotas()[0].limit(), status.quotas()[0].remaining()),
        (Some(100), Some(50))
    );
    // From here on each kind of worker counts only its own calls, as the changelog says.
    assert_eq!(old.order("call a.test 200 45"), "200");
}

pub async fn workers_of_release_0_1_and_new_ones_obey_each_others_holds_and_resets() {
    let redis = Redis::start(&[]);
    let (mut old, new) = (OldWorker::start(&redis), new_worker(&redis));
    for host in ["a.test", "b.test"] {
        assert_eq!(old.order(&format!("call {host} 200 90")), "200");
        assert_eq!(call(&new, host, 200).await, "200");
    }
    assert_eq!(old.order("call a.test 429 90"), "429");
    assert_eq!(call(&new, "a.test", 200).await, "held");
    assert_eq!(call(&new, "b.test", 429).await, "429");
    assert_eq!(old.order("call b.test 200 90"), "held");

    new.reset("a.test");
    new.flush().await.unwrap();
    old.order("reset b.test");
    until("the old worker goes", async || {
        old.order("call a.test 200 90") == "200"
    })
    .await;
    until("the new worker goes", async || {
        call(&new, "b.test", 200).await == "200"
    })
    .await;
}

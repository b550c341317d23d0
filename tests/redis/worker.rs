//! Worker processes: this same program, started again with a job in its environment.

use std::process::Stdio;

use tokio::process::{Child, Command};
use tower::Layer;
use tower_pace::{Policy, RateLimitLayer, RedisStore};

use crate::support::{self, Job, get, succeeds};

const VARIABLE: &str = "TOWER_PACE_WORKER";

pub struct Worker(pub Child);

#[derive(Debug, Default)]
pub struct Tally {
    pub lost: u64,
    pub refused: u64,
    /// When its first and last calls succeeded, in milliseconds from its start.
    pub first: u64,
    pub last: u64,
}

impl Worker {
    pub fn start(redis: &str, url: &str, calls: usize, max_concurrency: u32) -> Worker {
        Worker(
            Worker::command(redis, url, calls, max_concurrency)
                .spawn()
                .unwrap(),
        )
    }

    /// The worker makes all its calls at once.
    pub fn command(redis: &str, url: &str, calls: usize, max_concurrency: u32) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .env(VARIABLE, format!("{redis} {url} {calls} {max_concurrency}"))
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        command
    }

    pub async fn finish(self) -> Tally {
        let output = String::from_utf8(self.0.wait_with_output().await.unwrap().stdout).unwrap();
        let figures: Vec<u64> = output
            .split_whitespace()
            .map(|figure| figure.parse().unwrap())
            .collect();
        let [lost, refused, first, last] = figures.try_into().expect("the worker ran to its end");
        Tally {
            lost,
            refused,
            first,
            last,
        }
    }
}

/// Does the job and exits without a flush, if this process is a worker.
pub fn work_if_asked() {
    let Ok(job) = std::env::var(VARIABLE) else {
        return;
    };
    let [redis, url, calls, cap] = job.split(' ').collect::<Vec<_>>().try_into().unwrap();
    crate::block_on(async {
        let policy = Policy::new().max_concurrency(cap.parse().unwrap());
        let layer = RateLimitLayer::builder()
            .policy(policy)
            .store(RedisStore::lazy(redis).unwrap())
            .build();
        let (client, start, first) = (
            layer.layer(support::client()),
            std::time::Instant::now(),
            std::cell::OnceCell::new(),
        );
        let calls = calls.parse().unwrap();
        let job = Job::run(calls, calls, async || {
            let sent = client.send(get(url)).await;
            let succeeded =
                succeeds(async { sent.inspect_err(|error| eprintln!("lost: {error:?}")) }).await;
            first.get_or_init(|| start.elapsed());
            succeeded
        });
        let Job { lost, time, .. } = job.await;
        println!(
            "{lost} {} {} {}",
            layer.status(url).unwrap().refused(),
            first.get().unwrap().as_millis(),
            time.as_millis()
        );
    });
    std::process::exit(0);
}

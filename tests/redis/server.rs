//! Real `redis-server` processes on loopback.

use std::{
    hash::{BuildHasher, RandomState},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use redis::FromRedisValue;

/// A server that is killed when dropped.
pub struct Redis {
    pub port: u16,
    arguments: Vec<String>,
    folder: tempfile::TempDir,
    process: Option<Child>,
}

/// Below the range that the system hands out, so that no other test's connection takes it during a restart.
pub fn free_port() -> u16 {
    // Tests that run side by side may have seeded `fastrand` alike.
    let mut rng = fastrand::Rng::with_seed(RandomState::new().hash_one(()));
    let mut ports = std::iter::repeat_with(|| rng.u16(11_000..22_000));
    ports
        .find(|port| {
            [*port, port + 10_000]
                .iter()
                .all(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        })
        .unwrap()
}

#[track_caller]
pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "gave up waiting until {what}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl Redis {
    pub fn start(arguments: &[&str]) -> Redis {
        let arguments = arguments
            .iter()
            .map(|argument| argument.to_string())
            .collect();
        let mut redis = Redis {
            port: free_port(),
            arguments,
            folder: tempfile::tempdir().unwrap(),
            process: None,
        };
        redis.restart();
        redis
    }

    /// A replica that has caught up with this server.
    pub fn replica(&self) -> Redis {
        self.ask::<()>("CONFIG SET repl-diskless-sync-delay 0");
        let replica = Redis::start(&["--replicaof", "127.0.0.1", &self.port.to_string()]);
        wait_until("the replica is in step", || {
            replica
                .ask::<String>("INFO replication")
                .contains("master_link_status:up")
        });
        replica
    }

    /// A Sentinel that watches this server as `main`, and promotes a replica half a second after it fails.
    pub fn sentinel(&self) -> Redis {
        let sentinel = Redis::start(&["--sentinel"]);
        sentinel.ask::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 1", self.port));
        sentinel.ask::<()>("SENTINEL SET main down-after-milliseconds 500 failover-timeout 2000");
        sentinel
    }

    /// Three nodes, each with a third of the slots.
    pub fn cluster() -> [Redis; 3] {
        let nodes = [(); 3].map(|()| Redis::start(&["--cluster-enabled", "yes"]));
        for (node, slots) in nodes.iter().zip(["0 5460", "5461 10922", "10923 16383"]) {
            node.ask::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
            node.ask::<()>(&format!("CLUSTER MEET 127.0.0.1 {}", nodes[0].port));
        }
        wait_until("the cluster is up", || {
            nodes.iter().all(|node| {
                node.ask::<String>("CLUSTER INFO")
                    .contains("cluster_state:ok")
            })
        });
        nodes
    }

    /// Starts it empty, on the same port.
    pub fn restart(&mut self) {
        self.kill();
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        // A Sentinel must have a file to write its state to.
        let settings = self.folder.path().join("redis.conf");
        let is_sentinel = self
            .arguments
            .iter()
            .any(|argument| argument == "--sentinel");
        let unsaved = if is_sentinel { "" } else { "save \"\"" };
        std::fs::write(
            &settings,
            format!("bind 127.0.0.1\nport {}\n{unsaved}\n", self.port),
        )
        .unwrap();
        command.arg(settings).args(&self.arguments);
        let started = command
            .current_dir(&self.folder)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        self.process = Some(started.expect("these tests need redis-server on the PATH"));
        wait_until("Redis listens", || {
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        });
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Sentinel closes every connection to a server that it promotes, so a command is sent once more after that.
    pub fn ask<T: FromRedisValue>(&self, command: &str) -> T {
        let send = || {
            let mut connection = redis::Client::open(self.url())?.get_connection()?;
            let words: Vec<_> = command.split(' ').collect();
            redis::Cmd::new().arg(words).query(&mut connection)
        };
        match send() {
            Err(error) if error.is_connection_dropped() => send().unwrap(),
            result => result.unwrap(),
        }
    }

    /// How many hosts it has keys for, in its first database.
    pub fn hosts(&self) -> usize {
        self.ask::<Vec<String>>("KEYS *}:v3").len()
    }

    /// How many commands workers have sent it, apart from those for connecting.
    pub fn commands(&self) -> u64 {
        self.script_figure(1)
    }

    /// How long it has spent on them.
    #[allow(dead_code, reason = "only the benchmark asks")]
    pub fn script_time(&self) -> Duration {
        Duration::from_micros(self.script_figure(3))
    }

    fn script_figure(&self, position: usize) -> u64 {
        let stats = self.ask::<String>("INFO commandstats");
        let counts = stats
            .lines()
            .filter(|line| line.starts_with("cmdstat_eval"));
        counts
            .filter_map(|line| line.split(['=', ',']).nth(position)?.parse::<u64>().ok())
            .sum()
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}

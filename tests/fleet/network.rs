//! A real Redis that keeps the test's time, and each worker's way to it.

use std::{
    io,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use redis::{Arg, Cmd, Pipeline, RedisFuture, RedisResult, Value, aio::ConnectionLike};
use tokio::time::{Instant, sleep, sleep_until};

#[allow(dead_code, reason = "the other tests of Redis use the rest")]
#[path = "../redis/server.rs"]
mod server;

const SCRIPT: &str = concat!(
    include_str!("paused_clock.lua"),
    include_str!("../../src/store/redis/pace.lua")
);

thread_local! {
    /// The stories of one test take turns on one server.
    static SERVER: server::Redis = server::Redis::start(&[]);
}

/// Every key, with its contents as `DUMP` gives them.
pub type Contents = Vec<(String, Vec<u8>)>;

/// Redis, and what is wrong with it at present. Its connection blocks, so the paused clock stands still while it works.
pub struct Redis {
    connection: redis::Connection,
    script_hash: String,
    started: Instant,
    /// What its clock said then, in microseconds.
    pub clock: i64,
    pub is_down: bool,
    pub is_read_only: bool,
    pub stalled_until: Instant,
    /// The chance that a request or reply is lost, late or repeated.
    pub noise: f64,
    pub commands: u64,
    /// How often the server has been replaced, which breaks every connection.
    pub generation: u32,
}

impl Redis {
    pub fn start() -> Redis {
        let client = redis::Client::open(SERVER.with(server::Redis::url)).unwrap();
        let mut connection = client.get_connection().unwrap();
        let mut redis = Redis {
            script_hash: redis::Script::new(SCRIPT).load(&mut connection).unwrap(),
            connection,
            started: Instant::now(),
            clock: 1_800_000_000_000_000 + fastrand::i64(0..86_400_000_000),
            is_down: false,
            is_read_only: false,
            stalled_until: Instant::now(),
            noise: 0.0,
            commands: 0,
            generation: 0,
        };
        redis.restore(Contents::new());
        redis
    }

    pub fn contents(&mut self) -> Contents {
        let keys: Vec<String> = (redis::cmd("KEYS").arg("*").query(&mut self.connection)).unwrap();
        let with_contents = |key: String| {
            let contents = redis::cmd("DUMP").arg(&key).query(&mut self.connection);
            (key, contents.unwrap())
        };
        keys.into_iter().map(with_contents).collect()
    }

    /// Leaves it with these keys alone.
    pub fn restore(&mut self, contents: Contents) {
        let mut commands = redis::pipe();
        commands.cmd("FLUSHALL");
        for (key, bytes) in contents {
            commands.cmd("RESTORE").arg((key, 0, &bytes[..]));
        }
        commands.exec(&mut self.connection).unwrap();
    }

    fn run(&mut self, command: &Cmd) -> RedisResult<Value> {
        if self.is_down {
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        if self.is_read_only {
            return Err((redis::ErrorKind::Client, "it cannot be written").into());
        }
        self.commands += 1;
        let mut timed = redis::cmd("EVALSHA");
        timed.arg(&self.script_hash);
        for argument in command.args_iter().skip(2) {
            if let Arg::Simple(bytes) = argument {
                timed.arg(bytes);
            }
        }
        timed.arg(self.clock + self.started.elapsed().as_micros() as i64);
        let reply = timed.query(&mut self.connection);
        Ok(reply.unwrap_or_else(|error| {
            // A panic would end only the worker's task.
            eprintln!("the script failed: {error}");
            std::process::abort()
        }))
    }
}

/// One worker's way to Redis.
#[derive(Clone)]
pub struct Wire {
    redis: Arc<Mutex<Redis>>,
    one_way: Duration,
    /// Until then, all that is sent either way is lost.
    cut_until: Arc<Mutex<Instant>>,
    /// The generation of the server that it last reached.
    generation: Arc<AtomicU32>,
}

impl Wire {
    pub fn new(redis: Arc<Mutex<Redis>>, round_trip: Duration) -> Wire {
        Wire {
            redis,
            one_way: round_trip / 2,
            cut_until: Arc::new(Mutex::new(Instant::now())),
            generation: Arc::default(),
        }
    }

    pub fn cut_for(&self, span: Duration) {
        *self.cut_until.lock().unwrap() = Instant::now() + span;
    }

    fn redis(&self) -> MutexGuard<'_, Redis> {
        self.redis.lock().unwrap()
    }

    fn is_unlucky(&self) -> bool {
        fastrand::f64() < self.redis().noise
    }

    /// One way of a round trip, which may be late or never end.
    async fn travel(&self) {
        sleep(self.one_way).await;
        if self.is_unlucky() {
            sleep(Duration::from_millis(fastrand::u64(..3_000))).await;
        }
        let is_cut = Instant::now() < *self.cut_until.lock().unwrap();
        if is_cut || self.is_unlucky() {
            std::future::pending().await
        }
    }

    async fn round_trip(self, command: Cmd) -> RedisResult<Value> {
        let generation = self.redis().generation;
        if self.generation.swap(generation, Ordering::Relaxed) != generation {
            return Err(io::Error::from(io::ErrorKind::ConnectionReset).into());
        }
        self.travel().await;
        let stalled_until = self.redis().stalled_until;
        sleep_until(stalled_until).await;
        if self.is_unlucky() {
            self.redis().run(&command)?;
        }
        let reply = self.redis().run(&command);
        self.travel().await;
        reply
    }
}

impl ConnectionLike for Wire {
    /// The trip goes on when the worker has stopped waiting, so a request can be carried out late.
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let trip = tokio::spawn(self.clone().round_trip(command.clone()));
        Box::pin(async { trip.await.unwrap() })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        _: &'a Pipeline,
        _: usize,
        _: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        unreachable!("the store sends no pipelines")
    }

    fn get_db(&self) -> i64 {
        0
    }
}

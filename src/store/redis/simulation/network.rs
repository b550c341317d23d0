//! The model of Redis, and each worker's way to it.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

use super::model::Key;
use crate::{
    base::Time,
    lock,
    store::{
        Store,
        redis::{
            RedisStore,
            link::{Keys, Link},
            protocol::message::{Reply, Request},
            transport::{Extent, Fault, MAX_SIGNALS, Outcome, Signal, Signals, Transport},
        },
        sealed,
    },
};

/// Redis with one host's key, and what is wrong with it at present.
pub struct Redis {
    pub key: Key,
    started: Instant,
    /// What its clock said then.
    pub clock: Time,
    pub is_down: bool,
    pub is_read_only: bool,
    pub stalled_until: Instant,
    /// The chance that a request or reply is lost, late or repeated.
    pub noise: f64,
    /// When it came back after closing its connections.
    pub came_back: Option<Instant>,
    listeners: Vec<(Wire, mpsc::Sender<Signal>)>,
    pub commands: u64,
}

impl Redis {
    pub fn start(clock: Time) -> Arc<Mutex<Redis>> {
        Arc::new(Mutex::new(Redis {
            key: Key::default(),
            started: Instant::now(),
            clock,
            is_down: false,
            is_read_only: false,
            stalled_until: Instant::now(),
            noise: 0.0,
            came_back: None,
            listeners: Vec::new(),
            commands: 0,
        }))
    }

    pub fn close_connections(&mut self) {
        self.listeners.clear();
    }

    fn run(&mut self, request: &Request) -> Result<Reply, Fault> {
        if self.is_down {
            return Err(Fault::Dropped("connection refused".into()));
        }
        self.commands += 1;
        let denial = self.is_read_only.then_some("OOM");
        let (reply, push) = self
            .key
            .run(request, self.clock + self.started.elapsed(), denial);
        self.listeners.retain(|(_, listener)| !listener.is_closed());
        for ((wire, listener), push) in self.listeners.iter().zip(push.iter().cycle()) {
            if !wire.is_cut() && fastrand::f64() >= self.noise {
                let (listener, push, delay) = (listener.clone(), push.clone(), wire.one_way);
                tokio::spawn(async move {
                    sleep(delay).await;
                    listener.try_send(Signal::Push(push))
                });
            }
        }
        Ok(Reply {
            reconnected: self.came_back.map(|at| at.elapsed()),
            ..reply
        })
    }
}

/// One worker's way to Redis.
#[derive(Clone)]
pub struct Wire {
    redis: std::sync::Weak<Mutex<Redis>>,
    one_way: Duration,
    has_pushes: bool,
    /// Until then, all that is sent either way is lost.
    cut_until: Arc<Mutex<Instant>>,
}

impl Wire {
    pub fn new(redis: &Arc<Mutex<Redis>>, round_trip: Duration, has_pushes: bool) -> Wire {
        Wire {
            redis: Arc::downgrade(redis),
            one_way: round_trip / 2,
            has_pushes,
            cut_until: Arc::new(Mutex::new(Instant::now())),
        }
    }

    pub fn cut_for(&self, span: Duration) {
        *lock(&self.cut_until) = Instant::now() + span;
    }

    fn is_cut(&self) -> bool {
        Instant::now() < *lock(&self.cut_until)
    }

    fn redis<T>(&self, step: impl FnOnce(&mut Redis) -> T) -> T {
        step(&mut lock(
            &self.redis.upgrade().expect("Redis outlives its workers"),
        ))
    }

    fn is_unlucky(&self) -> bool {
        fastrand::f64() < self.redis(|redis| redis.noise)
    }

    /// One way of a round trip, which may be late or never end.
    async fn travel(&self) {
        sleep(self.one_way).await;
        if self.is_unlucky() {
            sleep(Duration::from_millis(fastrand::u64(..3_000))).await;
        }
        if self.is_cut() || self.is_unlucky() {
            std::future::pending().await
        }
    }

    /// It goes on when the worker has stopped waiting, so a request can be carried out late.
    async fn round_trip(self, request: Request) -> Result<Reply, Fault> {
        self.travel().await;
        sleep_until(self.redis(|redis| redis.stalled_until)).await;
        if self.is_unlucky() {
            self.redis(|redis| redis.run(&request))?;
        }
        let reply = self.redis(|redis| redis.run(&request));
        self.travel().await;
        reply
    }
}

impl Transport for Wire {
    fn connect(&self) -> Outcome<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    fn on_fault(self: Arc<Self>) -> Extent {
        Extent::All
    }

    fn exchange<'a>(&'a self, _: &'a Keys, request: &'a Request) -> Outcome<'a, Reply> {
        let trip = tokio::spawn(self.clone().round_trip(request.clone()));
        Box::pin(async { trip.await.unwrap() })
    }

    fn subscribe(self: Arc<Self>, _: &Keys) -> Signals {
        let (listener, signals) = mpsc::channel(MAX_SIGNALS);
        tokio::spawn(async move {
            sleep(self.one_way * 2).await;
            if self.has_pushes && !self.is_cut() && listener.try_send(Signal::Listening).is_ok() {
                self.redis(|redis| redis.listeners.push(((*self).clone(), listener)));
            }
        });
        signals
    }
}

impl Store for Wire {}

/// Its workers' names depend on the seed alone.
impl sealed::Store for Wire {
    fn into_keeper(self) -> sealed::Keeper {
        sealed::Keeper(Arc::new(Arc::new(Link::new(RedisStore::new(self), 0))))
    }
}

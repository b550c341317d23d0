//! One worker's side of sharing a host, as a state machine with no I/O and no clock of its own.
//!
//! Each host has a *feed* in Redis. A worker appends *entries*, and reads the others' with the same command. An entry has
//! the worker's news, its *presence* (what it has in flight and waits for), and perhaps a *bid* for calls to send. Redis
//! only puts the entries in order. Every worker works out from them, on its [`Board`], which bids won. Now and then one
//! writes a *summary*, which stands for the older entries.
//!
//! A busy worker writes at least once each *beat*. Its calls count as in flight for a *lease* after that. One that has
//! promised to write and has not is *absent*, and the others leave it its share of the written limits. It is *missing*
//! if Redis has lost that promise. A worker that cannot reach Redis is *alone*. Then, and for a time of *caution*
//! afterwards, it keeps to a ration.
//!
//! [`Session::next`] says what to do, and the `on_` methods take what came of it. `compose` decides what to send, and
//! `hear` takes in what comes back. docs/redis.md follows a call through it.

mod bidder;
pub(super) mod board;
mod caution;
mod clock;
mod compose;
mod hear;
pub(super) mod message;
mod waiting;

use std::time::Duration;

use self::{
    board::Board,
    caution::{Caution, Missing},
    clock::FeedClock,
    message::{Entry, Request},
    waiting::Waiting,
};
use super::mailbox::mailbox;
use crate::{
    base::Time,
    limits::Absent,
    model::Rules,
    runtime::{Locked, Plan},
};

/// What one worker knows of one host's feed, and what it has yet to tell.
#[derive(Debug)]
pub(super) struct Session {
    /// This worker's name in the feed.
    id: u64,
    round: u64,
    board: Board,
    clock: FeedClock,
    /// When the host was last reset. `None` before the first reply.
    reset: Option<i64>,
    /// The last entry that the stored summary stands for, and the size of the last summary that we saw.
    base: u64,
    summary_size: usize,
    /// When we last had all of the feed.
    synced: Time,
    /// Until when Redis keeps the key for our sake. One that is gone later has expired, and was not lost.
    kept_until: Time,
    sent: Option<Sent>,
    /// An entry that the feed may or may not have. It is sent again until the feed shows it.
    unconfirmed: Option<Entry>,
    untold_since: Option<Time>,
    owes: Owes,
    waiting: Waiting,
    /// When our bid last won.
    last_won: Time,
    /// Since when Redis has been out of reach, if it is.
    alone_since: Option<Time>,
    caution: Option<Caution>,
    /// The workers whose promises Redis has lost, and that have not written since.
    missing: Vec<Missing>,
}

/// The request that is on its way.
#[derive(Debug)]
struct Sent {
    at: Time,
    /// What to carry out if its bid wins.
    plan: Option<Plan>,
    /// How many of the callers that wait for a flush are done once it is stored.
    flushes: usize,
    reset_token: Option<u64>,
    listens_until: Option<Time>,
    ttl: Duration,
}

/// What must go to Redis at once, whatever else there is to do.
#[derive(Clone, Copy, Debug, Default)]
struct Owes {
    /// We may have missed entries: a push did not follow on from our cursor, or the pushes stopped.
    read: bool,
    /// Redis could not take our hold, because it did not know our clock.
    hold: bool,
    /// Redis has lost entries, so it needs all that we know.
    recall: bool,
}

#[derive(Debug)]
pub(super) enum Next {
    /// Answer with [`Session::on_reply`] or [`Session::on_failure`].
    Send(Request),
    /// Until then, or until something changes.
    Sleep(Time),
    Idle,
}

/// How often a busy worker writes. It is four times in the span of a written limit, but at least three times in a lease.
fn beat(rules: &Rules) -> Duration {
    let (least, most) = (Duration::from_millis(250), Duration::from_secs(3));
    let shortest = rules.limits.iter().map(|limit| limit.per).min();
    shortest.map_or(most, |span| (span / 4).clamp(least, most))
}

impl Session {
    pub fn new(id: u64) -> Session {
        Session {
            id,
            round: 0,
            board: Board::default(),
            clock: FeedClock::default(),
            reset: None,
            base: 0,
            summary_size: 0,
            synced: Time::PAST,
            kept_until: Time::PAST,
            sent: None,
            unconfirmed: None,
            untold_since: None,
            owes: Owes::default(),
            waiting: Waiting::default(),
            last_won: Time::PAST,
            alone_since: None,
            caution: None,
            missing: Vec::new(),
        }
    }

    /// Whether Redis is out of reach, so that the host's calls go without it.
    pub fn is_alone(&self) -> bool {
        self.alone_since.is_some()
    }

    /// Whether the feed's entries should be pushed to this worker as they come.
    pub fn wants_pushes(&self, now: Time) -> bool {
        !self.is_alone() && self.waiting.wants_pushes(now)
    }

    /// Pushes have begun to arrive.
    pub fn on_listening(&mut self) {
        self.waiting.on_listening();
    }

    /// Pushes have stopped, or could not be had.
    pub fn on_deaf(&mut self, now: Time) {
        // Redis may have been restarted.
        self.owes.read |= self.waiting.is_pushed_to(now) && self.waiting.wants_pushes(now);
        self.waiting.on_deaf(now);
    }

    /// The request got no reply, or Redis would not write. The worker goes on with its share.
    pub fn on_failure(&mut self, host: &mut Locked<'_>, cause: &str) {
        self.sent = None;
        mailbox(host).on_failure(cause);
        if !self.is_alone() {
            self.alone_since = Some(host.now);
            let (workers, now) = (self.begin_ration(host), host.now);
            host.state_mut().go_alone(workers, now);
        }
        host.dispatch();
    }

    /// The task that did the I/O has ended, and its subscription with it.
    pub fn on_task_gone(&mut self) {
        self.sent = None;
        self.waiting.stop_listening();
    }

    /// Returns the number of workers that the ration is for.
    fn begin_ration(&mut self, host: &mut Locked<'_>) -> u32 {
        let stored = self.board.workers.get(&self.id).map(|own| &own.presence);
        let unconfirmed = self
            .unconfirmed
            .as_ref()
            .and_then(|entry| entry.presence.as_ref());
        let promises = stored
            .into_iter()
            .chain(unconfirmed)
            .filter(|presence| presence.keeps_share);
        let (promised, now) = (promises.map(|presence| presence.expected).max(), host.now);
        let mut seat = caution::seat(&self.board, self.id, self.clock, promised, now);
        if self.board.cursor.number == 0 {
            // Workers that share other hosts may well begin on this one too.
            seat.workers = mailbox(host).link().fleet_size();
            seat.rank = (self.id % u64::from(seat.workers)) as u32;
        }
        // It begins even with no written limit, since the policy may be given one while it lasts.
        host.state_mut().begin_ration(seat, now);
        seat.workers
    }

    /// Brings the others' calls in flight, and the share that is left to absent ones, up to date in the state.
    fn count_others(&self, host: &mut Locked<'_>) {
        let (now, feed_now) = (host.now, self.clock.to_feed(host.now));
        let (board, state) = (&self.board, host.state_mut());
        let in_flight = board.others_in_flight(self.id, feed_now);
        state.set_others(in_flight, &board.others_charges(self.id, feed_now), now);
        state.leave_to_absent(self.absent());
    }

    fn has_company(&self) -> bool {
        self.board
            .absent_and_present(self.id, self.board.cursor.stamp)
            != (0, 0)
    }

    /// The workers that may be spending unheard. One is overdue only by a view that is newer than the time at which it was
    /// expected.
    fn absent(&self) -> Absent {
        let view = self.clock.to_feed(self.synced);
        let (absent, present) = self.board.absent_and_present(self.id, view);
        let workers = (absent + self.missing.len()) as u32;
        Absent {
            workers,
            of: workers + present as u32 + 1,
        }
    }
}

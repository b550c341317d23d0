//! One worker's side of sharing a host: what to send to Redis next, and what to do with the reply.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    link::{Reply, Swap, Swapped},
    roster::{LEASE, Roster, TURN},
};
use crate::{
    gate::{Locked, Plan, replica::Replica},
    pace::{Reason, State, Time},
};

/// An answer waits this long for a call to share its round trip with.
const LINGER: Duration = Duration::from_millis(2);
/// While only another worker's answer can end a wait, Redis is asked at gaps that grow between these.
const POLL: (Duration, Duration) = (Duration::from_millis(4), Duration::from_millis(100));
/// A call is failed only on a state that is this fresh.
const FRESH: Duration = Duration::from_millis(100);
/// A worker that has made way for another for this long stops waiting for it.
const MAX_COURTESY: Duration = Duration::from_millis(200);
/// A key outlives its last hold, reset and written span by this.
const KEY_TTL: Duration = Duration::from_secs(3_600);
const MAX_TTL: Duration = Duration::from_secs(400 * 86_400);
/// A larger change of skew, in microseconds, means another clock.
const CLOCK_JUMP: i64 = 250_000;

/// The bytes in Redis. Changing this or anything in it changes the format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Stored {
    pub state: State,
    pub roster: Roster,
}

#[derive(Debug, Default)]
pub(super) struct Follower {
    /// The stored version that the host's state follows from. `None` until it has been read.
    version: Option<Vec<u8>>,
    roster: Roster,
    /// When the host was last reset, as Redis reported it. `None` before the first contact.
    reset: Option<i64>,
    /// These are by the local clock.
    synced: Time,
    unsent_since: Option<Time>,
    yielding_since: Option<Time>,
    poll: Duration,
}

pub(super) enum Next {
    Swap(Box<Round>),
    /// Until then by the local clock, or until something changes.
    Sleep(Time),
    Idle,
}

pub(super) struct Round {
    pub swap: Swap,
    /// The state and decisions that stand if the swap wins.
    result: Option<(Stored, Plan)>,
    /// How much of the journal, and how many flushes, it covers.
    steps: usize,
    flushes: usize,
    sent: Time,
}

pub(super) fn replica<'a>(host: &'a mut Locked<'_>) -> &'a mut Replica {
    host.inner
        .replica
        .as_mut()
        .expect("only a shared host has a follower")
}

impl Follower {
    pub fn next(&mut self, host: &mut Locked<'_>, worker: u64) -> Next {
        let (local, now, (in_flight, queued)) = (host.now.local, host.now.time(), host.load());
        let shared = replica(host);
        let (has_steps, is_flushing) = (!shared.journal.is_empty(), !shared.flushes.is_empty());
        if !(has_steps || shared.wants_reset || is_flushing || queued > 0 || in_flight > 0) {
            return Next::Idle;
        }
        if self.version.is_none() || shared.wants_reset {
            return Next::Swap(self.read(host));
        }

        let mut stored = Stored {
            state: host.inner.state.clone(),
            roster: self.roster.clone(),
        };
        stored.roster.enter(worker, now).in_flight = in_flight;
        stored.state.set_in_flight(stored.roster.in_flight());
        let others_in_flight = stored.roster.in_flight() > in_flight;
        let plan = host.plan(
            &mut stored.state,
            self.allowance(host, &stored.roster, worker),
        );
        let blocked = plan.first_blocked();
        let is_yielding = blocked.is_some_and(|blocked| blocked.reason == Reason::Queue);
        self.yielding_since = self
            .yielding_since
            .or(Some(local))
            .filter(|_| is_yielding && plan.admitted() == 0);

        let own = stored.roster.enter(worker, now);
        // A wait that an answer may end can end at any moment. Bulk calls claim no turn for that.
        let due = blocked.map(
            |blocked| match blocked.is_bulk && blocked.until != Time::NEVER {
                true => blocked.until.shifted(host.now.skew),
                false => blocked.at_least.shifted(host.now.skew),
            },
        );
        // Making way is no reason for others to make way in turn.
        let is_news = |due: &Time| !is_yielding && !own.is_due(*due, TURN / 2);
        let new_due = due.filter(is_news);
        let heartbeat = if in_flight > 0 {
            host.now.to_local(own.lease - LEASE * 2 / 3)
        } else {
            Time::NEVER
        };
        self.unsent_since = self.unsent_since.or(Some(local)).filter(|_| has_steps);
        let is_held = host.inner.state.held_until() > now;
        let send_steps =
            self.unsent_since.map_or(
                Time::NEVER,
                |since| if is_held { since } else { since + LINGER },
            );

        let writes = plan.admitted() > 0
            || new_due.is_some()
            || is_flushing
            || send_steps.min(heartbeat) <= local;
        if writes {
            own.due = due.and(new_due.or(own.due));
            own.in_flight += plan.admitted();
            own.served += u64::from(plan.admitted());
            // It is not heard from while it is held, yet it still counts among the workers.
            own.lease = own
                .due
                .filter(|_| own.in_flight == 0)
                .map_or(now, |due| due.max(now))
                + LEASE;
            own.version = fastrand::u64(..) ^ worker;
        }
        let poll = match blocked.is_some() && (is_yielding || others_in_flight) {
            true => plan
                .at_least
                .max(self.synced + self.poll.clamp(POLL.0, POLL.1)),
            false => Time::NEVER,
        };
        if writes || poll <= local || plan.has_failures() && local - self.synced > FRESH {
            self.poll = if writes {
                POLL.0
            } else {
                (self.poll * 3 / 2).clamp(POLL.0, POLL.1)
            };
            return Next::Swap(self.round(host, Some((stored, plan)), writes.then_some(worker)));
        }
        let wake = plan.next.min(poll).min(heartbeat).min(send_steps);
        host.carry_out(plan);
        Next::Sleep(if host.load() == (0, 0) {
            wake.min(local + LINGER)
        } else {
            wake
        })
    }

    fn allowance(&self, host: &Locked<'_>, roster: &Roster, worker: u64) -> u32 {
        let room = host
            .inner
            .state
            .room(&host.host.policy.rules, host.now.time());
        let has_waited = self
            .yielding_since
            .is_some_and(|since| host.now.local - since > MAX_COURTESY);
        roster
            .allowance(worker, room, host.now.time())
            .max(has_waited.into())
    }

    /// A round that only fetches the stored state, after a reset if one is wanted.
    pub fn read(&mut self, host: &mut Locked<'_>) -> Box<Round> {
        self.version = None;
        self.round(host, None, None)
    }

    fn round(
        &self,
        host: &mut Locked<'_>,
        result: Option<(Stored, Plan)>,
        writer: Option<u64>,
    ) -> Box<Round> {
        let (now, rules) = (host.now.time(), &host.host.policy.rules);
        let written = result
            .as_ref()
            .zip(writer)
            .map(|((stored, _), worker)| (stored, worker));
        let state = written.map_or(&host.inner.state, |(stored, _)| &stored.state);
        let mut swap = Swap {
            read: self.version.clone(),
            version: written
                .and_then(|(stored, worker)| stored.roster.get(worker))
                .map_or(0, |own| own.version),
            state: written
                .and_then(|(stored, _)| postcard::to_allocvec(stored).ok())
                .unwrap_or_default(),
            ttl: (state.matters_until(rules, now) - now).min(MAX_TTL) + KEY_TTL,
            // Before the first contact, our times are not on Redis's clock.
            hold: self.reset.map_or(Time::PAST, |_| state.held_until()),
            known_reset: self.reset.unwrap_or(0),
            wants_reset: false,
        };
        let (sent, writes, shared) = (host.now.local, written.is_some(), replica(host));
        swap.wants_reset = std::mem::take(&mut shared.wants_reset);
        let (steps, flushes) = if writes {
            (shared.journal.len(), shared.flushes.len())
        } else {
            (0, 0)
        };
        Box::new(Round {
            swap,
            result,
            steps,
            flushes,
            sent,
        })
    }

    /// Returns whether the swap lost to another worker's.
    pub fn on_reply(
        &mut self,
        host: &mut Locked<'_>,
        round: Round,
        reply: Reply,
        worker: u64,
    ) -> bool {
        let shift = self.set_clock(host, round.sent, reply.now);
        self.synced = host.now.local;
        if replica(host).wants_reset {
            return false; // It was reset here meanwhile, which voids whatever this round did.
        }
        let Round {
            swap,
            result,
            steps,
            flushes,
            ..
        } = round;
        let has_written = !swap.state.is_empty();
        let (stored, plan) = match (reply.outcome, result) {
            (Swapped::Done, Some((_, plan))) if !has_written => {
                host.carry_out(plan);
                return false;
            }
            (Swapped::Done, Some((stored, plan))) => {
                self.version = Some(swap.version.to_string().into_bytes());
                (Some(stored), Some(plan))
            }
            (Swapped::Conflict { version, state }, result) => {
                self.version = Some(version);
                let stored = postcard::from_bytes::<Stored>(&state)
                    .ok()
                    .filter(|stored| stored.state.is_sound());
                // A client that repeats a command can make a swap conflict with itself.
                let own = stored.as_ref().and_then(|stored| stored.roster.get(worker));
                let was_stored = has_written && own.is_some_and(|own| own.version == swap.version);
                (stored, result.filter(|_| was_stored).map(|(_, plan)| plan))
            }
            _ => return false,
        };
        if plan.is_some() {
            let shared = replica(host);
            shared.journal.drain(..steps.min(shared.journal.len()));
            for flush in shared.flushes.drain(..flushes.min(shared.flushes.len())) {
                let _caller_left = flush.send(Ok(()));
            }
            self.unsent_since = None;
        }
        let was_reset = self
            .reset
            .replace(reply.reset)
            .is_some_and(|known| reply.reset > known)
            && !swap.wants_reset;
        self.rebase(host, stored, was_reset, shift);
        let now = host.now.time();
        host.inner.state.hold_until(reply.hold, now);
        let is_lost = has_written && plan.is_none();
        plan.into_iter().for_each(|plan| host.carry_out(plan));
        is_lost
    }

    /// Keeps the skew within what the reply allows. Returns how far it jumped, if it did.
    fn set_clock(&self, host: &mut Locked<'_>, sent: Time, redis: Time) -> i64 {
        let (least, most) = (
            redis.as_micros() - host.now.local.as_micros(),
            redis.as_micros() - sent.as_micros(),
        );
        let known = host.now.skew;
        let skew = if self.reset.is_none() || known > most {
            least
        } else {
            known.max(least)
        };
        host.set_skew(skew);
        if self.reset.is_none() || (skew - known).abs() > CLOCK_JUMP {
            skew - known
        } else {
            0
        }
    }

    /// Makes the host's state the stored one plus the journal.
    fn rebase(
        &mut self,
        host: &mut Locked<'_>,
        stored: Option<Stored>,
        was_reset: bool,
        shift: i64,
    ) {
        let (now, rules) = (host.now, &host.host.policy.rules);
        let alone_since = replica(host).alone_since.take();
        if stored.is_none() && !was_reset && shift.abs() <= CLOCK_JUMP {
            // Redis has nothing, or lost it. What we know, journal included, is the best that there is.
            return host.inner.state.make_whole();
        }
        let Stored { mut state, roster } = stored.unwrap_or_else(|| Stored {
            state: State::new(fastrand::u32(..)),
            roster: Roster::default(),
        });
        replica(host)
            .journal
            .iter()
            .for_each(|step| step.replay(&mut state, rules, now.time()));
        if !was_reset {
            state.inherit(&host.inner.state, shift, now.time());
        }
        if let Some(since) = alone_since.filter(|_| !was_reset) {
            state.absorb(
                &host.inner.state,
                since.shifted(now.skew - shift),
                rules,
                now.time(),
            );
        }
        (host.inner.state, self.roster) = (state, roster);
    }

    /// Redis is out of reach: goes on with this worker's share. The round is not repeated.
    pub fn on_failure(&mut self, host: &mut Locked<'_>, round: &Round, worker: u64) {
        let (now, shared) = (host.now, replica(host));
        self.version = None;
        shared.wants_reset |= round.swap.wants_reset;
        shared.journal.clear();
        for flush in shared.flushes.drain(..) {
            let _caller_left = flush.send(Err(std::io::Error::other("Redis is out of reach")));
        }
        if shared.alone_since.is_none() {
            shared.alone_since = Some(now.local);
            // Those who were there when we last looked, since none of them can be heard from now.
            self.roster.enter(worker, self.synced.shifted(now.skew));
            host.inner.state.split(self.roster.len(), fastrand::u32(..));
        }
        host.dispatch();
    }
}

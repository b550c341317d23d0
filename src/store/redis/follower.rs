//! One worker's side of sharing a host: what to send to Redis next, and what to do with the reply.

use std::time::Duration;

use super::{
    format1,
    format2::{self, Shared},
    link::{Reply, Swap, Swapped},
    replica::{Covered, replica},
    roster::{LEASE, Roster, TURN},
};
use crate::{
    gate::{Locked, Plan},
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

/// A state that is planned on, and stored if the plan changes it.
#[derive(Debug)]
struct Draft {
    state: State,
    roster: Roster,
}

#[derive(Debug, Default)]
pub(super) struct Follower {
    /// The stored version that the host's state follows from. `None` until it has been read.
    version: Option<Vec<u8>>,
    roster: Roster,
    /// The host's state without the journal. It has this worker's guesses, which must not be taught the same
    /// answer again when the journal is replayed.
    base: Option<State>,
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
    result: Option<(Draft, Plan)>,
    covered: Covered,
    sent: Time,
}

impl Follower {
    pub fn next(&mut self, host: &mut Locked<'_>, worker: u64) -> Next {
        let (local, now, (in_flight, queued)) = (host.now.local, host.now.time(), host.load());
        let shared = replica(host);
        let (has_steps, is_flushing) = (!shared.journal().is_empty(), shared.is_flushing());
        if !(has_steps || shared.wants_reset() || is_flushing || queued > 0 || in_flight > 0) {
            return Next::Idle;
        }
        if self.version.is_none() || shared.wants_reset() {
            return Next::Swap(self.read(host));
        }

        let mut draft = Draft {
            state: host.state().clone(),
            roster: self.roster.clone(),
        };
        draft.roster.enter(worker, now).in_flight = in_flight;
        draft.state.set_in_flight(draft.roster.in_flight());
        let others_in_flight = draft.roster.in_flight() > in_flight;
        let plan = host.plan(
            &mut draft.state,
            self.allowance(host, &draft.roster, worker),
        );
        let blocked = plan.first_blocked();
        let is_yielding = blocked.is_some_and(|blocked| blocked.reason == Reason::Queue);
        self.yielding_since = self
            .yielding_since
            .or(Some(local))
            .filter(|_| is_yielding && plan.admitted() == 0);

        let own = draft.roster.enter(worker, now);
        // A wait that an answer may end can end at any moment. Bulk calls claim no turn for that.
        let due = blocked.map(
            |blocked| match blocked.is_bulk && blocked.until != Time::NEVER {
                true => blocked.until.shifted(host.now.skew),
                false => blocked.at_least.shifted(host.now.skew),
            },
        );
        // A worker that waits only because it is another's turn claims no turn of its own. Otherwise two workers
        // would each keep making way for the other.
        let is_news = |due: &Time| !is_yielding && !own.is_due(*due, TURN / 2);
        let new_due = due.filter(is_news);
        let heartbeat = if in_flight > 0 {
            host.now.to_local(own.lease - LEASE * 2 / 3)
        } else {
            Time::NEVER
        };
        self.unsent_since = self.unsent_since.or(Some(local)).filter(|_| has_steps);
        let is_held = host.state().held_until() > now;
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
            return Next::Swap(self.round(host, Some((draft, plan)), writes.then_some(worker)));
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
        let room = host.state().room(&host.host.policy.rules, host.now.time());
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
        result: Option<(Draft, Plan)>,
        writer: Option<u64>,
    ) -> Box<Round> {
        let (now, rules) = (host.now.time(), &host.host.policy.rules);
        let written = result
            .as_ref()
            .zip(writer)
            .map(|((draft, _), worker)| (draft, worker));
        let state = written.map_or(host.state(), |(draft, _)| &draft.state);
        let mut swap = Swap {
            read: self.version.clone(),
            version: written
                .and_then(|(draft, worker)| draft.roster.get(worker))
                .map_or(0, |own| own.version),
            state: written.map_or(Vec::new(), |(draft, _)| {
                let (snapshot, roster) = (draft.state.snapshot(rules), draft.roster.clone());
                format2::encode(Shared {
                    snapshot,
                    roster,
                    last_reset: self.reset.unwrap_or(0),
                })
            }),
            ttl: (state.matters_until(rules, now) - now).min(MAX_TTL) + KEY_TTL,
            // Before the first contact, our times are not on Redis's clock.
            hold: self.reset.map_or(Time::PAST, |_| state.held_until()),
            known_reset: self.reset.unwrap_or(0),
            wants_reset: false,
        };
        let (sent, writes, shared) = (host.now.local, written.is_some(), replica(host));
        swap.wants_reset = shared.take_reset();
        let covered = if writes {
            shared.unstored()
        } else {
            Covered::default()
        };
        Box::new(Round {
            swap,
            result,
            covered,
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
        if replica(host).wants_reset() {
            return false; // It was reset here meanwhile, which voids whatever this round did.
        }
        let Round {
            swap,
            result,
            covered,
            ..
        } = round;
        let has_written = !swap.state.is_empty();
        let is_newer = |known: i64| reply.reset > known && !swap.wants_reset;
        let was_reset = self.reset.is_some_and(is_newer);
        let (stored, plan) = match (reply.outcome, result) {
            (Swapped::Done, Some((_, plan))) if !has_written => {
                host.carry_out(plan);
                return false;
            }
            (Swapped::Done, Some((draft, plan))) => {
                self.version = Some(swap.version.to_string().into_bytes());
                (Some(draft), Some(plan))
            }
            (
                Swapped::Conflict {
                    version,
                    state,
                    format,
                },
                result,
            ) => {
                self.version = Some(version);
                let shared = decode(&state, format, reply.reset);
                // A client that repeats a command can make a swap conflict with itself.
                let own = shared.as_ref().and_then(|shared| shared.roster.get(worker));
                let was_stored = has_written && own.is_some_and(|own| own.version == swap.version);
                let (draft, plan) = result.filter(|_| was_stored).unzip();
                let base = draft.map(|draft| draft.state).or(self.base.take());
                let base = base.filter(|_| !was_reset && !swap.wants_reset);
                (
                    shared.map(|shared| restore(base, shared, reply.reset, host)),
                    plan,
                )
            }
            _ => return false,
        };
        if plan.is_some() {
            replica(host).on_stored(covered);
            self.unsent_since = None;
        }
        self.reset = Some(reply.reset);
        self.rebase(host, stored, was_reset, shift);
        let now = host.now.time();
        host.state_mut().hold_until(reply.hold, now);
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
        stored: Option<Draft>,
        was_reset: bool,
        shift: i64,
    ) {
        let (now, rules) = (host.now, &host.host.policy.rules);
        let alone_since = replica(host).on_contact();
        if stored.is_none() && !was_reset && shift.abs() <= CLOCK_JUMP {
            // Redis has nothing, or lost it. What we know, journal included, is the best that there is.
            return host.state_mut().make_whole();
        }
        let Draft { mut state, roster } = stored.unwrap_or_else(|| Draft {
            state: State::new(fastrand::u32(..)),
            roster: Roster::default(),
        });
        self.base = Some(state.clone());
        for step in replica(host).journal() {
            step.replay(&mut state, rules, now.time());
        }
        if !was_reset {
            state.inherit(host.state(), shift, now.time());
        }
        if let Some(since) = alone_since {
            state.absorb(host.state(), since.shifted(now.skew - shift), now.time());
        }
        *host.state_mut() = state;
        self.roster = roster;
    }

    /// Redis is out of reach: goes on with this worker's share. The round is not repeated.
    pub fn on_failure(&mut self, host: &mut Locked<'_>, round: &Round, worker: u64) {
        let now = host.now;
        self.version = None;
        if replica(host).on_failure(round.swap.wants_reset, now.local) {
            // The budget is split among those who were there when we last looked, since none can be heard from now.
            self.roster.enter(worker, self.synced.shifted(now.skew));
            host.state_mut().split(self.roster.len(), fastrand::u32(..));
        }
        host.dispatch();
    }
}

/// `None` if Redis has no state, or a damaged one.
fn decode(bytes: &[u8], format: i64, last_reset: i64) -> Option<Shared> {
    match format {
        _ if bytes.is_empty() => None,
        // A reset deletes a state in format 1, so one that is still there is newer than the last.
        1 => format1::decode(bytes).map(|(snapshot, roster)| Shared {
            snapshot,
            roster,
            last_reset,
        }),
        _ => format2::decode(bytes),
    }
}

/// The stored facts, with this worker's guesses from `base`.
fn restore(base: Option<State>, shared: Shared, last_reset: i64, host: &Locked<'_>) -> Draft {
    let mut state = base.unwrap_or_else(|| State::new(0));
    state.restore(&shared.snapshot, &host.host.policy.rules);
    if shared.last_reset < last_reset {
        state.forget();
    }
    Draft {
        state,
        roster: shared.roster,
    }
}

//! One worker's side of the exchanges about one host. It has no I/O: it makes each request, and takes in its reply or its failure.

use std::{collections::BTreeMap, time::Duration};

use foldhash::HashMap;

use super::{
    compose::{Draft, Grant, micros},
    import::Imported,
    keys::{Keys, limit_name},
    learned,
    wire::{self, ChangeKind, Request},
};
use crate::{
    base::Time,
    limits::{Seat, View},
    model::{
        Part, Reason, Resource, Rules, Scope,
        exchange::{
            Ask, Counter, Deferral, Granted, QuotaTally, Reply, Ruling, ScopeNews, Tally, Update,
        },
    },
    pacer::Pacer,
    store::record::Clocks,
};

/// Leases last 10 s, and a seat at least as long. A worker with calls in flight renews both this often, and one whose
/// calls only wait renews its seat a third as often.
const RENEW_EVERY: Duration = Duration::from_secs(3);
/// A worker that has heard from Redis within this time knows who else is at work.
const FRESH_FOR: Duration = Duration::from_secs(12);
/// A worker that has lost its seat may only be cut off, so it still counts as one of the fleet for this long.
const ABSENCE: Duration = Duration::from_secs(60);
/// Redis keeps a worker's last round for a minute, and a host for an hour.
const ROUND_KEPT: Duration = Duration::from_secs(50);
const HOST_KEPT: Duration = Duration::from_secs(3_000);
/// A worker that has not asked again this long after it was told to no longer wants its place in line.
const LEAVE_AFTER: Duration = Duration::from_millis(300);
/// Once Redis is back, every worker at work has told it of its spending within this time, since all come every 9 s.
const TIME_TO_REPORT: Duration = Duration::from_secs(10);
/// If only this worker is cut off, the others leave it its share once it is this late.
const TIME_TO_BE_MISSED: Duration = Duration::from_secs(1);
/// After Redis has lost its keys, even a worker that was resting has noticed by then.
const TIME_TO_NOTICE_LOSS: Duration = Duration::from_secs(60);
/// The first worker in line asks four times in the time that an answer takes, but within these bounds.
const POLLS: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(100));

/// What a worker assumes of its fleet at a host where it has never heard from Redis.
#[derive(Clone, Copy)]
pub(super) enum Assumed {
    /// It has seen this many workers at other hosts.
    Seen(u32),
    Expected(u32),
}

/// What the last reply said of the host.
#[derive(Clone, Copy, Debug)]
struct Contact {
    at: Time,
    round: u64,
    born: i64,
    epoch: i64,
    seat: u32,
    period: i64,
    /// The size of the fleet, and when Redis last said that it was so large.
    workers: u32,
    counted_at: Time,
    /// How far Redis's clock is ahead of ours, in microseconds.
    skew: i64,
}

/// What a request stands for, by which its reply is understood.
pub(super) struct Sent {
    pub request: Request,
    counters: Vec<Counter>,
    pub scopes: Vec<Scope>,
    asks: Vec<Ask>,
    /// The calls whose leases it renews.
    renewed: Vec<u64>,
    is_repeat: bool,
}

#[derive(Debug)]
pub(super) struct Session {
    pub keys: Keys,
    worker: u64,
    round: u64,
    contact: Option<Contact>,
    /// The calls that Redis counts as in flight, by sequence number, and when their leases were last renewed.
    granted: BTreeMap<u64, Vec<Grant>>,
    renewed_at: Time,
    /// The counters in whose lines the worker stands, with their spans and when it is to leave them.
    lines: HashMap<Resource, (Counter, Option<Duration>, Time)>,
    next_leave: Time,
    /// The updates of the last request that would count twice if they were sent anew. If it has failed, they go again under
    /// the same round. All others can be told again from the pacer's state.
    unconfirmed: Vec<Update>,
    /// Set while Redis is out of reach.
    alone_as: Option<Seat>,
    /// How often the connection had broken at the last reply.
    breaks: u32,
}

/// Making requests.
impl Session {
    pub fn new(keys: Keys, worker: u64) -> Session {
        Session {
            keys,
            // Lua's numbers are exact up to 53 bits.
            worker: worker >> 12,
            round: 0,
            contact: None,
            granted: BTreeMap::new(),
            renewed_at: Time::PAST,
            lines: HashMap::default(),
            next_leave: Time::NEVER,
            unconfirmed: Vec::new(),
            alone_as: None,
            breaks: 0,
        }
    }

    pub fn is_alone(&self) -> bool {
        self.alone_as.is_some()
    }

    pub fn is_in_a_line(&self) -> bool {
        !self.lines.is_empty()
    }

    /// When a request is due although the pacer has nothing to tell or ask. `has_calls` if any wait or are in flight.
    pub fn next_upkeep(&mut self, has_calls: bool, now: Time) -> Time {
        if now >= self.next_leave {
            // Many lines are looked over together.
            let next = self.lines.values().map(|(.., leave_at)| *leave_at).min();
            self.next_leave = match next {
                Some(next) if next > now => next.max(now + LEAVE_AFTER),
                next => next.unwrap_or(Time::NEVER),
            };
        }
        let last_contact = self.contact.map_or(Time::PAST, |contact| contact.at);
        match (self.granted.is_empty(), has_calls) {
            (false, _) => self.next_leave.min(self.renewed_at + RENEW_EVERY),
            (true, true) => self.next_leave.min(last_contact + RENEW_EVERY * 3),
            (true, false) if self.is_in_a_line() => Time::PAST,
            (true, false) => Time::NEVER,
        }
    }

    pub fn compose(&mut self, pacer: &mut Pacer, rules: &Rules, now: Time) -> Sent {
        let contact = self.contact;
        // Redis may answer a repeat with its reply to the first request, so a repeat has nothing new in it.
        let is_repeat = !self.unconfirmed.is_empty();
        let (mut updates, asks) = match is_repeat {
            true => (std::mem::take(&mut self.unconfirmed), Vec::new()),
            false => pacer.take_requests(),
        };
        self.round += u64::from(!is_repeat);
        if is_repeat && contact.is_none_or(|contact| now - contact.at >= ROUND_KEPT) {
            // Redis can no longer tell a repeat. Spending may safely count twice, but not what is given back.
            for update in &mut updates {
                if let Update::Spent(account) = update {
                    account.spending.retain(|(_, amount)| *amount > 0);
                }
            }
        }
        let answer_time = asks
            .first()
            .map_or(Duration::ZERO, |ask| pacer.answer_time(ask.scope));
        let request = Request {
            worker: self.worker,
            round: self.round,
            last_round: contact
                .filter(|contact| now - contact.at < ROUND_KEPT)
                .map_or(0, |contact| contact.round),
            born: contact
                .filter(|contact| now - contact.at < HOST_KEPT)
                .map(|contact| contact.born),
            epoch: contact.map(|contact| contact.epoch),
            seat: contact.map(|contact| contact.seat),
            period: contact.map(|contact| contact.period),
            workers: contact.map_or(0, |contact| contact.workers),
            poll: micros(if answer_time.is_zero() {
                POLLS.1 / 4
            } else {
                (answer_time / 4).clamp(POLLS.0, POLLS.1)
            }),
            limits: rules
                .limits
                .iter()
                .map(|limit| (limit_name(limit.id), true))
                .collect(),
            ..Request::default()
        };
        let mut draft = Draft::new(&self.keys, request, now);
        if draft.request.born.is_none() {
            draft.scope(Scope::NONE, pacer.version(Scope::NONE));
        }
        let clocks = Clocks {
            now,
            store: now.shifted(contact.map_or(0, |contact| contact.skew)),
        };
        for update in updates {
            if matches!(update, Update::Spent(_) | Update::Reset) {
                self.unconfirmed.push(update.clone());
            }
            if matches!(update, Update::InFlight { .. }) {
                self.renewed_at = Time::PAST;
            }
            tell(&mut draft, update, &mut self.granted, pacer, clocks);
        }
        let mut renewed = Vec::new();
        if self.granted.is_empty() || now >= self.renewed_at + RENEW_EVERY {
            self.renewed_at = now;
            for (seq, grants) in &self.granted {
                renewed.push(*seq);
                for lease in grants.iter().filter(|grant| grant.span.is_none()) {
                    draft.settle(lease, None, false, None);
                }
            }
        }
        for need in asks.iter().flat_map(|ask| &ask.needs) {
            // It keeps its place by asking again.
            let line = self
                .lines
                .get_mut(&need.counter.part.of(need.counter.scope));
            line.into_iter()
                .for_each(|(.., leave_at)| *leave_at = (*leave_at).max(now + LEAVE_AFTER));
        }
        if now >= self.next_leave || pacer.queued() == 0 {
            let unwanted = self
                .lines
                .extract_if(|_, (.., leave_at)| now >= *leave_at || pacer.queued() == 0);
            unwanted.for_each(|(_, (counter, span, _))| draft.leave_line(counter, span));
            self.next_leave = if self.lines.is_empty() {
                Time::NEVER
            } else {
                now + LEAVE_AFTER
            };
        }
        asks.iter().for_each(|ask| draft.ask(ask));
        let Draft {
            request,
            counters,
            scopes,
            ..
        } = draft;
        Sent {
            request,
            counters,
            scopes,
            asks,
            renewed,
            is_repeat,
        }
    }
}

fn tell(
    draft: &mut Draft<'_>,
    update: Update,
    granted: &mut BTreeMap<u64, Vec<Grant>>,
    pacer: &Pacer,
    clocks: Clocks,
) {
    match update {
        Update::Ended {
            seq,
            end,
            is_stream,
            mut counts,
        } => {
            for grant in granted.remove(&seq).unwrap_or_default() {
                let stated = counts
                    .iter()
                    .position(|(counter, _)| *counter == grant.counter);
                let keeps_place = is_stream && grant.counter.part == Part::Scope;
                draft.settle(
                    &grant,
                    Some(end),
                    keeps_place,
                    stated.map(|index| counts.swap_remove(index).1),
                );
                if keeps_place {
                    // Its new lease is not known until the reply.
                    granted.insert(seq, vec![Grant { entry: 0, ..grant }]);
                }
            }
            counts
                .into_iter()
                .for_each(|(counter, count)| draft.at_most(counter, count, 1));
        }
        Update::InFlight { seq, scope } => {
            _ = granted
                .entry(seq)
                .or_insert_with(|| vec![Grant::of_place(scope)])
        }
        Update::StreamEnded { seq } => {
            for grant in granted.remove(&seq).unwrap_or_default() {
                draft.end_stream(&grant);
            }
        }
        Update::Held {
            counter,
            until,
            streak,
        } => draft.hold(counter, until, streak),
        Update::Spent(account) => draft.spending(&account, |log| ChangeKind::Spend { log }),
        Update::AtLeast(account) => draft.spending(&account, |log| ChangeKind::AtLeast { log }),
        Update::AtMost(counter, count) => draft.at_most(counter, count, 0),
        Update::Learned(scope) => {
            let position = draft.scope(scope, pacer.version(scope));
            draft.request.scopes[position - 1].learned =
                learned::encode(pacer.snapshot(scope), clocks);
        }
        Update::Reset => draft.reset(),
    }
}

/// Taking in what becomes of them.
impl Session {
    /// A reply has come, and the connection has broken this often in all. After a break it may be from a replica that has lost
    /// what the others spent last, and only they can tell. So a worker that was at work with them waits for their reports.
    pub fn note_breaks(&mut self, breaks: u32, pacer: &mut Pacer, now: Time) {
        let seat = self.seat(Assumed::Seen(1), now);
        let has_broken = std::mem::replace(&mut self.breaks, breaks) != breaks;
        if has_broken && !self.is_alone() && matches!(seat.view, View::Together { .. }) {
            pacer.on_store_back(seat, now + TIME_TO_REPORT, now);
        }
    }

    /// `imports` has what earlier releases left of each of the request's scopes. Returns the size of the fleet.
    pub fn on_reply(
        &mut self,
        sent: Sent,
        reply: wire::Reply,
        imports: Vec<Option<Imported>>,
        pacer: &mut Pacer,
        rules: &Rules,
        now: Time,
    ) -> u32 {
        let (was_alone, seat) = (
            self.alone_as.take(),
            self.seat(Assumed::Seen(reply.workers), now),
        );
        let clocks = Clocks {
            now,
            store: Time::from_micros(reply.now),
        };
        self.unconfirmed.clear();
        let larger = (self.contact)
            .filter(|last| last.workers > reply.workers && now - last.counted_at < ABSENCE);
        self.contact = Some(Contact {
            at: now,
            round: self.round,
            born: reply.born,
            epoch: reply.epoch,
            seat: reply.seat,
            period: reply.period,
            workers: larger.map_or(reply.workers, |last| last.workers),
            counted_at: larger.map_or(now, |last| last.counted_at),
            skew: reply.now - now.as_micros(),
        });
        for (seq, grants) in &mut self.granted {
            let leases = grants.iter_mut().filter(|grant| grant.span.is_none());
            for lease in
                leases.filter(|lease| lease.entry == 0 || sent.renewed.binary_search(seq).is_ok())
            {
                lease.entry = reply.lease;
            }
        }

        let mut heard = Reply {
            was_reset: reply.was_reset,
            ..Reply::default()
        };
        let mut rulings = reply.rulings.iter();
        for ask in &sent.asks {
            let ruling = rulings.next().map_or(Ruling::Returned, |ruling| {
                self.read_ruling(ask, ruling, reply.now, now)
            });
            heard.rulings.push((ask.seq, ruling));
        }
        // What Redis has is worth hearing only once it has been told all that we know.
        if was_alone.is_none() && !reply.is_lost && !sent.is_repeat {
            let tallies = sent.counters.iter().zip(reply.tallies);
            heard.tallies = tallies
                .map(|(counter, tally)| read_tally(*counter, tally, now))
                .collect();
        }
        let mut to_tell_again = Vec::new();
        for (((scope, asked), state), import) in sent
            .scopes
            .iter()
            .zip(&sent.request.scopes)
            .zip(reply.scopes)
            .zip(imports)
            .filter(|_| !sent.is_repeat)
        {
            let stored = state
                .learned
                .and_then(|json| learned::decode(&json, rules, clocks));
            if let Some(stored) = stored.as_ref().filter(|_| asked.learned.is_some()) {
                to_tell_again.extend(
                    learned::has_more(&pacer.snapshot(*scope), stored, now).then_some(*scope),
                );
            }
            let mut imported = None;
            if let Some(import) = import {
                let (snapshot, accounts) = import.read(*scope, rules, clocks);
                heard.narrow_accounts.extend(accounts);
                imported = (!state.is_imported).then_some(snapshot);
            }
            heard.scopes.push(ScopeNews {
                scope: *scope,
                version: state.version,
                stored,
                imported,
            });
        }
        pacer.on_reply(heard, now);
        to_tell_again
            .into_iter()
            .for_each(|scope| pacer.tell_again(scope));

        let seat = was_alone.unwrap_or(seat);
        let time_to_notice = if reply.is_lost {
            TIME_TO_NOTICE_LOSS.min(pacer.longest_span())
        } else {
            Duration::ZERO
        };
        if reply.is_lost || was_alone.is_some() {
            let others_report = if seat.workers > 1 {
                time_to_notice.max(TIME_TO_REPORT)
            } else {
                Duration::ZERO
            };
            pacer.on_store_back(seat, now + others_report, now);
        }
        reply.workers
    }

    fn read_ruling(&mut self, ask: &Ask, ruling: &wire::Ruling, granted: i64, now: Time) -> Ruling {
        if ruling.receipts.len() == ask.needs.len() {
            let grants =
                ask.needs
                    .iter()
                    .zip(&ruling.receipts)
                    .map(|(need, &(entry, mark, number))| {
                        self.lines.remove(&need.counter.part.of(need.counter.scope));
                        let span = need.span.map(|span| span.window);
                        Grant {
                            counter: need.counter,
                            span,
                            cost: need.cost,
                            granted,
                            entry,
                            mark,
                            number,
                        }
                    });
            self.granted.insert(ask.seq, grants.collect());
            return Ruling::Granted {
                not_before: now.shifted(ruling.delay),
            };
        }
        let Some((reason, need)) = ruling
            .reason
            .zip(ask.needs.get(ruling.need.wrapping_sub(1)))
        else {
            return Ruling::Returned;
        };
        let (counter, until) = (need.counter, now.shifted(ruling.wait));
        if ruling.is_in_line {
            let line = (
                counter,
                need.span.map(|span| span.window),
                until + LEAVE_AFTER,
            );
            self.lines.insert(counter.part.of(counter.scope), line);
            self.next_leave = self.next_leave.min(until + LEAVE_AFTER);
        }
        Ruling::Deferred(Deferral {
            part: counter.part,
            cost: if matches!(counter.part, Part::Quota(_) | Part::Account(_)) {
                need.credit.map_or(need.cost, |terms| terms.least_cost)
            } else {
                0
            },
            reason: match reason {
                wire::Reason::Hold => Reason::Hold,
                wire::Reason::Scout => Reason::Scout,
                wire::Reason::Budget => Reason::Budget,
                wire::Reason::Pace => Reason::Pace,
                wire::Reason::Limit if counter.holder.is_some() => Reason::WrittenLimit,
                wire::Reason::Limit => Reason::Budget,
                wire::Reason::Concurrency => Reason::Concurrency,
                wire::Reason::Queue => Reason::Queue,
            },
            until,
            at_least: now.shifted(ruling.least),
        })
    }

    /// The request had no reply, though it may have been carried out. The leases that Redis has are left to lapse.
    pub fn on_failure(&mut self, assumed: Assumed, pacer: &mut Pacer, now: Time) {
        self.granted.clear();
        let seat = self.seat(assumed, now);
        pacer.on_store_lost(*self.alone_as.get_or_insert(seat), now);
    }

    /// The worker has had no call for some time while Redis was out of reach. Its next call tries Redis first.
    pub fn stop_trying(&mut self, pacer: &mut Pacer, now: Time) {
        if let Some(seat) = self.alone_as.take() {
            self.lines.clear();
            self.unconfirmed
                .retain(|update| matches!(update, Update::Reset));
            pacer.on_store_back(seat, now, now);
        }
    }

    fn seat(&self, assumed: Assumed, now: Time) -> Seat {
        let Some(Contact {
            at,
            seat,
            workers,
            skew,
            ..
        }) = self.contact
        else {
            let (workers, view) = match assumed {
                Assumed::Seen(workers) => (workers.max(1), View::Stale),
                Assumed::Expected(workers) => (workers, View::Blind),
            };
            let rank = (self.worker % u64::from(workers)) as u32;
            return Seat {
                workers,
                rank,
                view,
                skew: 0,
            };
        };
        let view = match workers {
            _ if now - at > FRESH_FOR => View::Stale,
            0 | 1 => View::Solitary,
            _ => View::Together {
                shares_from: now + TIME_TO_BE_MISSED,
            },
        };
        Seat {
            workers: workers.max(1),
            rank: seat.saturating_sub(1),
            view,
            skew,
        }
    }
}

fn read_tally(counter: Counter, tally: wire::Tally, now: Time) -> Tally {
    let granted = |(calls, amount)| Granted { calls, amount };
    Tally {
        counter,
        held_until: if tally.held > 0 {
            now.shifted(tally.held)
        } else {
            Time::PAST
        },
        streak: tally.streak,
        expiries: tally
            .log
            .into_iter()
            .map(|(expiry, amount)| (now.shifted(expiry), amount))
            .collect(),
        granted_before: granted(tally.before),
        granted: granted(tally.after),
        reopened: tally.reopened.map(|(at, amount)| (now.shifted(at), amount)),
        quota: tally.credit.map(|credit| QuotaTally {
            credit,
            remaining: tally.remaining,
            in_flight: tally.used,
            answered: tally.answered,
            stated_at: now.shifted(-tally.age),
            reset: tally.reset.map(|reset| now.shifted(reset)),
            has_fallen: tally.has_fallen,
        }),
    }
}

//! Decides what a worker sends to the feed, and when.

use std::time::Duration;

use super::{
    Next, Sent, Session, beat,
    bidder::{Bidder, Leftover, Line},
    board::LEASE,
    message::{Bid, Entry, Presence, Request, Summary},
    waiting::Awaited,
};
use crate::{
    base::{Id, Time},
    model::{Part, Reason, Rules},
    runtime::{Locked, Plan},
    store::redis::{format2, mailbox::mailbox},
};

/// Unless others need it at once, news is kept back for this long, so that it can go with the next bid.
const LINGER: Duration = Duration::from_millis(2);
/// A call is failed only on a view that is this fresh.
const FRESH: Duration = Duration::from_millis(100);
/// A worker is expected this long after it means to write, or one beat if that is shorter.
const GRACE: Duration = Duration::from_secs(1);
/// Under written limits, a worker that only waits for a time to come still writes this often. That way it finds out in
/// time if Redis has lost what it spent.
const LOOK_IN: Duration = Duration::from_secs(20);
/// Workers disagree by less than this about when a part has room.
const DUE_ERROR: Duration = Duration::from_millis(50);
/// A worker stands in line for at most this many parts.
const MAX_LACKS: usize = 16;
/// A key outlives its last hold, reset and written span by this.
const KEY_TTL: Duration = Duration::from_secs(3_600);
const MAX_TTL: Duration = Duration::from_secs(400 * 86_400);
/// A summary is due once there are this many entries for each worker, and they are about as large as the last summary.
const ENTRIES_PER_WORKER: usize = 4;
const ENTRY_SIZE: usize = 128;
const ENTRIES_PER_SUMMARY: (usize, usize) = (32, 4_096);

/// What the queue asks for at one moment.
#[derive(Default)]
struct Wish {
    plan: Option<Plan>,
    bid: Option<Bid>,
    /// What the other calls lack, as [`Presence`] has it.
    lacks: Vec<(Id, i64)>,
    is_bulk: bool,
}

impl Session {
    /// What to do now. This may fail waiting calls.
    pub fn next(&mut self, host: &mut Locked<'_>) -> Next {
        if self.is_alone() || self.unconfirmed.is_some() || mailbox(host).wants_reset() {
            return Next::Send(self.probe(host));
        }
        let (now, rules) = (host.now, &host.host.policy().rules);
        let mut wish = self.wish(host);
        let presence = self.presence(host, &wish);
        let is_fresh = now - self.synced <= FRESH;
        if let Some(plan) = wish.plan.as_mut().filter(|_| is_fresh) {
            host.carry_out_failures(plan);
        }

        let must_write = wish.bid.is_some()
            || self.owes.hold
            || self.owes.recall
            || mailbox(host).is_flushing()
            || self.waiting.must_ask_for_pushes(now)
            || self.has_changed(&presence, now);
        let write_at = self.news_due(host).min(self.heartbeat(&presence, rules));
        if must_write || write_at <= now {
            return Next::Send(self.write(host, presence, wish));
        }
        let vigil = self.vigil(rules);
        let read_at = self.read_due(&wish, now).min(vigil);
        if read_at <= now {
            return Next::Send(self.request(host, None));
        }

        let mut wake = write_at.min(read_at);
        if let Some(plan) = wish.plan {
            // From then on another worker's answer may end the wait.
            let may_end = plan.at_least - self.clock.lead() - GRACE;
            let lapse = self.board.next_lapse(self.id, self.clock.to_feed(now));
            wake = wake
                .min(plan.next - self.clock.lead())
                .min(self.clock.to_local(lapse))
                .min(self.waiting.next_subscription(now))
                .min(if may_end > now { may_end } else { Time::NEVER })
                .min(self.waiting.patience_ends(self.clock.lead()));
            host.carry_out(plan);
        }
        match host.load() {
            // The calls that have just failed leave the line at once.
            (_, 0) if !presence.lacks.is_empty() => Next::Sleep(now),
            (0, 0) if wake == Time::NEVER => Next::Idle,
            _ => Next::Sleep(wake),
        }
    }

    /// Plans the queue for the moment at which a reply would come.
    fn wish(&mut self, host: &mut Locked<'_>) -> Wish {
        let (now, lead) = (host.now, self.clock.lead());
        if host.load().1 == 0 {
            self.waiting.on_plan(None, now);
            return Wish::default();
        }
        self.count_others(host);
        let next_turn = self.board.cursor.number + 1;
        let line = Line {
            board: &self.board,
            worker: self.id,
            passed: self.waiting.passed(next_turn, lead, now),
            due: self.clock.to_feed(now + lead + DUE_ERROR),
        };
        let mut bidder = Bidder::new(host.state(), line);
        let plan = host.plan(&mut bidder, now + lead);
        let others_in_flight = self
            .board
            .others_in_flight(self.id, self.clock.to_feed(now));
        let (
            bid,
            Leftover {
                costs,
                barred,
                could_rival_go,
            },
        ) = bidder.finish(others_in_flight);

        let blocked = plan.first_blocked();
        let mut lacks: Vec<_> = plan
            .lacks()
            .chain(barred.iter().map(|part| part.key()))
            .map(|key| (key, costs.get(&key).copied().unwrap_or(1)))
            .collect();
        lacks.sort_unstable();
        lacks.dedup();
        lacks.truncate(MAX_LACKS);
        let may_end_soon = blocked.is_some() && plan.at_least <= now + lead + GRACE;
        let depends_on_others =
            others_in_flight > 0 || self.caution.is_some() || self.absent().workers > 0;
        let wait = match blocked.filter(|_| bid.is_none()) {
            None => None,
            Some(_) if could_rival_go => Some(Awaited::MakingWay),
            Some(_) if !barred.is_empty() || may_end_soon && depends_on_others => {
                Some(Awaited::Entry)
            }
            Some(_) => self.has_company().then_some(Awaited::Time),
        };
        self.waiting.on_plan(wait, now);
        let is_limited = blocked.is_some_and(|blocked| blocked.reason == Reason::WrittenLimit)
            || barred.iter().any(|part| matches!(part, Part::Account(..)));
        if is_limited {
            self.waiting.on_limited(now);
        }
        Wish {
            plan: Some(plan),
            bid,
            lacks,
            is_bulk: blocked.is_some_and(|blocked| blocked.is_bulk),
        }
    }

    fn presence(&self, host: &Locked<'_>, wish: &Wish) -> Presence {
        let (now, rules, (in_flight, queued)) = (host.now, &host.host.policy().rules, host.load());
        let (beat, is_idle) = (beat(rules), (in_flight, queued) == (0, 0));
        let due = wish.plan.as_ref().map_or(Time::NEVER, |plan| plan.at_least);
        let next_entry = match due.max(now + beat) {
            _ if in_flight > 0 || wish.bid.is_some() || due == Time::NEVER => now + beat,
            due if rules.limits.is_empty() => due,
            due => due.min(now + LOOK_IN),
        };
        let expected = if is_idle {
            now
        } else {
            next_entry + beat.min(GRACE)
        };
        Presence {
            in_flight,
            charges: Vec::new(),
            lacks: wish.lacks.clone(),
            due: if wish.lacks.is_empty() {
                Time::PAST
            } else {
                self.clock.to_feed(due)
            },
            is_bulk: wish.is_bulk,
            expected: self.clock.to_feed(expected),
            keeps_share: !is_idle && now < self.waiting.last_limited() + LOOK_IN + beat,
            is_rationed: !is_idle && self.caution.is_some() && !rules.limits.is_empty(),
        }
    }

    /// Whether the others would act differently if they knew the present presence and not the stored one.
    fn has_changed(&self, presence: &Presence, now: Time) -> bool {
        let Some(stored) = self.board.workers.get(&self.id).map(|own| &own.presence) else {
            return !presence.lacks.is_empty();
        };
        let lacks_more = presence.lacks.iter().any(|(key, cost)| {
            !stored
                .lacks
                .iter()
                .any(|told| told.0 == *key && told.1 >= *cost)
        });
        let has_left_line = presence.lacks.is_empty() && !stored.lacks.is_empty();
        let is_due_sooner = presence.due.max(self.clock.to_feed(now)) + DUE_ERROR * 2 < stored.due;
        let promises = |presence: &Presence| (presence.keeps_share, presence.is_rationed);
        lacks_more || has_left_line || is_due_sooner || promises(presence) != promises(stored)
    }

    fn news_due(&mut self, host: &Locked<'_>) -> Time {
        let has_news = host.state().has_news();
        self.untold_since = self.untold_since.or(Some(host.now)).filter(|_| has_news);
        let is_urgent =
            || host.state().held_until() > host.now || self.board.are_others_waiting(self.id);
        self.untold_since
            .map_or(Time::NEVER, |since| match is_urgent() {
                true => since,
                false => since + LINGER,
            })
    }

    /// When a worker that is not idle must write so as to keep its promise.
    fn heartbeat(&self, presence: &Presence, rules: &Rules) -> Time {
        let is_idle = presence.in_flight == 0 && presence.lacks.is_empty();
        match self.board.workers.get(&self.id) {
            _ if is_idle => Time::NEVER,
            Some(own) => self.clock.to_local(own.presence.expected) - beat(rules).min(GRACE),
            None => Time::PAST,
        }
    }

    /// A new primary may lack the latest entries, and only the workers that saw them can tell. So one that has spent under
    /// written limits goes on reading at each beat for a while, even if it is idle.
    fn vigil(&self, rules: &Rules) -> Time {
        match rules.longest_span() {
            Some(span) if self.synced < self.last_won + span.min(LEASE) => {
                self.synced + beat(rules)
            }
            _ => Time::NEVER,
        }
    }

    /// When to read the feed with nothing to write.
    fn read_due(&self, wish: &Wish, now: Time) -> Time {
        let Some(plan) = &wish.plan else {
            return Time::NEVER;
        };
        if self.owes.read || plan.has_failures() {
            return now;
        }
        let feed_now = self.clock.to_feed(now);
        let ahead = |(key, _): &(Id, i64)| {
            self.board
                .rivals(self.id, *key, wish.is_bulk, 0, feed_now)
                .ahead
        };
        let ahead = wish.lacks.iter().map(ahead).min().unwrap_or(0);
        let poll = self.waiting.next_poll(ahead as u32, self.synced, now);
        let end_of_caution = self
            .caution
            .as_ref()
            .map_or(Time::NEVER, |caution| caution.until());
        poll.max(plan.at_least - self.clock.lead())
            .min(end_of_caution)
    }

    fn new_entry(&mut self, host: &Locked<'_>) -> Entry {
        self.round += 1;
        Entry {
            worker: self.id,
            round: self.round,
            reset: self.reset.unwrap_or(0),
            next_seq: host.state().next_seq(),
            ..Entry::default()
        }
    }

    /// A request that shows whether Redis can be written. It repeats the entry that is in doubt, without the parts that
    /// are out of date by now.
    fn probe(&mut self, host: &mut Locked<'_>) -> Request {
        let entry = self.unconfirmed.take();
        let entry = Entry {
            presence: None,
            bid: None,
            ..entry.unwrap_or_else(|| self.new_entry(host))
        };
        self.request(host, Some(entry))
    }

    fn write(&mut self, host: &mut Locked<'_>, presence: Presence, wish: Wish) -> Request {
        let (mut entry, rules) = (self.new_entry(host), &host.host.policy().rules);
        // Before the first reply we know neither the feed's clock nor the last reset.
        let can_tell = self.reset.is_some();
        if can_tell && host.state().has_news() {
            entry.news = Some(Box::new(
                host.state_mut()
                    .take_news(|key| self.board.total(key), rules),
            ));
            self.untold_since = None;
        }
        if std::mem::take(&mut self.owes.recall) {
            entry.recalled = Some(Box::new(self.summary(host)));
        }
        mailbox(host).set_keeps_share(presence.keeps_share || presence.is_rationed);
        entry.presence = Some(Presence {
            charges: host.state().own_charges(),
            ..presence
        });
        entry.bid = wish.bid;
        let plan = wish.plan.filter(|_| entry.bid.is_some());
        let summary = self.is_summary_due().then(|| self.summary(host));

        let mut request = self.request(host, Some(entry));
        if let Some(summary) = summary {
            request.summary = format2::encode_summary(summary, self.clock.skew());
            self.summary_size = request.summary.len();
        }
        if let Some(sent) = &mut self.sent {
            sent.plan = plan;
            sent.flushes = if can_tell { mailbox(host).flushes() } else { 0 };
        }
        request
    }

    /// It stands for the feed up to our cursor and for our present round, so all our news must have been taken.
    fn summary(&self, host: &Locked<'_>) -> Summary {
        Summary {
            board: self.board.clone(),
            snapshot: host.state().snapshot(&host.host.policy().rules),
            reset: self.reset.unwrap_or(0),
            includes: (self.id, self.round),
        }
    }

    /// Once a summary is due, each worker writes it by chance, so that about one of them does the work.
    fn is_summary_due(&self) -> bool {
        let workers = self.board.workers.len().max(1);
        let (least, most) = ENTRIES_PER_SUMMARY;
        let due = (workers * ENTRIES_PER_WORKER).max(self.summary_size / ENTRY_SIZE);
        let entries = self.board.cursor.number.saturating_sub(self.base);
        match entries / due.clamp(least, most) as u64 {
            0 => false,
            1 => fastrand::usize(..workers) == 0,
            _ => true,
        }
    }

    fn request(&mut self, host: &mut Locked<'_>, entry: Option<Entry>) -> Request {
        let (now, rules) = (host.now, &host.host.policy().rules);
        let ttl = (host.state().worth_keeping_until(rules, now) - now).min(MAX_TTL) + KEY_TTL;
        // The worker writes again before it is expected, and then asks anew.
        let presence = entry.as_ref().and_then(|entry| entry.presence.as_ref());
        let listens_until = presence
            .filter(|_| self.waiting.is_listening())
            .map(|presence| self.clock.to_local(presence.expected).max(now + GRACE));
        let hold = shared_hold(host);
        let request = Request {
            cursor: self.board.cursor,
            entry: entry.as_ref().map_or(Vec::new(), |entry| {
                format2::encode_entry(entry, self.clock.to_feed(now), self.clock.skew())
            }),
            summary: Vec::new(),
            ttl,
            hold: self
                .clock
                .to_feed(if hold > now { hold } else { Time::PAST }),
            known_reset: self.reset.unwrap_or(0),
            reset_token: mailbox(host).reset_token(),
            listens_for: listens_until.map_or(Duration::ZERO, |until| until - now),
        };
        mailbox(host).set_sending(entry.is_some());
        self.sent = Some(Sent {
            at: now,
            plan: None,
            flushes: 0,
            reset_token: request.reset_token,
            listens_until,
            ttl: if entry.is_some() { ttl } else { Duration::ZERO },
        });
        self.unconfirmed = entry;
        request
    }
}

/// The hold that belongs in the key's `hold` field. A scope that uses the whole host's field keeps its own holds out.
pub(super) fn shared_hold(host: &mut Locked<'_>) -> Time {
    match host.host.scope.is_some() && host.host.shares_holds() {
        true => mailbox(host).host_hold(),
        false => host.state().held_until(),
    }
}

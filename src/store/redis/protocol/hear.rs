//! Takes the feed's entries into the board and the host's state.

use std::time::Duration;

use super::{
    Session, beat,
    board::{ABSENCE, Board},
    caution::{Caution, Missing},
    compose::shared_hold,
    message::{Entry, Push, Reply, Start, Summary, split_stamp},
};
use crate::{
    base::{Id, Time},
    model::{Intake, News, Take},
    pacer::calls_in,
    quota::unseen,
    runtime::{Locked, Sharing},
    store::redis::{format1, format2, mailbox::mailbox},
};

/// Two readings of one hold differ by less than this, although the feed's clock comes between them.
const SAME_HOLD: Duration = Duration::from_millis(2);
/// An entry that has not been pushed this long after it was appended never will be.
const MAX_PUSH_DELAY: Duration = Duration::from_secs(1);

/// How one run of entries is to be taken.
#[derive(Default)]
struct Reading {
    /// The entry whose news the summary has already.
    included: Option<(u64, u64)>,
    /// A summary has replaced our accounts, so our own entries after it must be entered in them again.
    is_after_summary: bool,
    /// Our board from before Redis lost entries. We have heard those that it has seen.
    lost: Option<Board>,
    /// How many calls our own bid won.
    won: Option<u32>,
}

impl Session {
    /// If the reply has a denial, [`on_failure`](Self::on_failure) must follow.
    pub fn on_reply(&mut self, host: &mut Locked<'_>, reply: &Reply) {
        let (now, Some(sent)) = (host.now, &self.sent) else {
            return;
        };
        let (written_at, sent_token) = (self.clock.to_feed(sent.at), sent.reset_token);
        self.clock.on_reply(sent.at, reply.now, now);
        self.check_pushes(reply, sent.at, now);
        let known_reset = self.reset.replace(reply.reset);
        let has_reset = sent_token.is_some() && reply.denial.is_none();
        if has_reset || known_reset.is_some_and(|known| known < reply.reset) {
            host.state_mut().forget();
            mailbox(host).forget_host_hold();
        }

        // By a new primary's clock, the workers that we knew may all seem to be long gone.
        let new_primary = reply.reconnected.map(|age| (now - age, self.has_company()));
        let mut reading = self.start(host, reply);
        for (position, stored) in reply.entries.iter().enumerate() {
            // Our own entry comes last, and need not be decoded unless its times have to be moved.
            let is_own = position + 1 == reply.entries.len() && reply.denial.is_none();
            let own = self
                .unconfirmed
                .take_if(|_| is_own && format2::is_same_clock(written_at, reply.now));
            let (stamp, bytes) = split_stamp(stored).unwrap_or((self.board.cursor.stamp, &[]));
            self.hear(
                host,
                stamp,
                own.or_else(|| self.decode(stamp, bytes, now)),
                &mut reading,
            );
        }
        self.hear_hold(host, reply);
        self.base = reply.base;
        self.owes.read = false;
        if let Some((made, _)) =
            new_primary.filter(|(_, had_company)| *had_company || self.has_company())
        {
            self.on_new_connection(host, made);
        }
        self.on_view(host);
        if reply.denial.is_none() {
            self.on_stored(host, reply, reading.won);
        }
        host.state_mut().skip_to(self.board.next_seq);
    }

    /// It must not be called while a request is on its way.
    pub fn on_push(&mut self, host: &mut Locked<'_>, push: &Push) {
        let (stamp, bytes) = split_stamp(&push.entry).unwrap_or((self.board.cursor.stamp, &[]));
        let begins_other_feed = push.follows.number == 0 && stamp != self.board.origin;
        if push.follows.number < self.board.cursor.number && !begins_other_feed || self.is_alone() {
            return;
        }
        let entry = self.decode(stamp, bytes, host.now);
        let follows_reset = entry
            .as_ref()
            .is_some_and(|entry| Some(entry.reset) > self.reset);
        if push.follows != self.board.cursor || follows_reset {
            self.owes.read = true;
            return;
        }
        self.hear(host, stamp, entry, &mut Reading::default());
        self.on_view(host);
    }

    fn decode(&self, stamp: Time, bytes: &[u8], now: Time) -> Option<Entry> {
        format2::decode_entry(bytes, stamp, self.clock.of_stamp(stamp, now).skew())
    }

    /// A subscription can die without a word. That shows when a reply brings an entry that should have been pushed.
    fn check_pushes(&mut self, reply: &Reply, sent: Time, now: Time) {
        let oldest = reply.entries.first().and_then(|entry| split_stamp(entry));
        let was_missed =
            oldest.is_some_and(|(stamp, _)| self.clock.to_local(stamp) + MAX_PUSH_DELAY < sent);
        if was_missed && self.waiting.is_pushed_to(sent) {
            self.waiting.on_deaf(now);
        }
    }

    /// Takes in what the reply's entries follow on from.
    fn start(&mut self, host: &mut Locked<'_>, reply: &Reply) -> Reading {
        let (now, skew, rules) = (host.now, self.clock.skew(), &host.host.policy().rules);
        let summary = match &reply.start {
            Start::Cursor => return Reading::default(),
            Start::Summary(bytes) => {
                self.summary_size = bytes.len();
                format2::decode_summary(bytes, skew)
            }
            Start::Beginning(_) => None,
        };
        let mut board = summary
            .as_ref()
            .map(|summary| summary.board.clone())
            .unwrap_or_default();
        board.cursor.number = reply.from;
        let is_lost = self.is_lost(&board);
        if is_lost && now < self.kept_until {
            self.on_loss(host);
        }
        let old = std::mem::replace(&mut self.board, board);

        if let Start::Beginning(bytes) = &reply.start
            && let Some(snapshot) = format1::decode(bytes)
        {
            let (snapshot, state) = (format2::on_our_clock(snapshot, skew), host.state_mut());
            state.take_in_spending(&snapshot, None, Intake::Merge, |_| 0, now);
            state.take_in(&snapshot, |_| 0, rules, now);
        }
        if let Some(Summary {
            snapshot, reset, ..
        }) = &summary
        {
            let intake = if is_lost {
                Intake::Merge
            } else {
                Intake::Replace
            };
            let missed = |key| {
                if is_lost {
                    0
                } else {
                    unseen(self.board.total(key), old.total(key))
                }
            };
            host.state_mut().take_in_spending(
                snapshot,
                self.travelling().filter(|_| is_lost),
                intake,
                |_| 0,
                now,
            );
            if *reset >= reply.reset {
                host.state_mut().take_in(snapshot, missed, rules, now);
            }
        }
        Reading {
            included: summary.as_ref().map(|summary| summary.includes),
            is_after_summary: summary.is_some() && !is_lost,
            lost: is_lost.then_some(old),
            won: None,
        }
    }

    /// Whether a feed that does not go on from our cursor, and whose stored part begins with `start`, lacks entries that
    /// we have seen. Otherwise we have merely fallen behind its summary.
    fn is_lost(&self, start: &Board) -> bool {
        let (ours, rounds) = (&self.board, |board: &Board| {
            board.workers.get(&self.id).map(|own| own.round)
        });
        let has_gone_back = rounds(start).is_some_and(|stored| Some(stored) < rounds(ours));
        ours.cursor.number > 0
            && (start.cursor.number <= ours.cursor.number
                || start.origin != ours.origin
                || has_gone_back)
    }

    /// A new primary may lack entries of other workers that we never saw, so we wait for them to tell of those.
    fn on_new_connection(&mut self, host: &mut Locked<'_>, made: Time) {
        let (rules, now) = (&host.host.policy().rules, host.now);
        let caution = Caution::after_outage(None, made + beat(rules));
        let is_needed = caution.until() > now && !rules.limits.is_empty();
        if is_needed && self.caution.is_none() && !self.is_alone() {
            self.begin_ration(host);
            self.caution = Some(caution);
        }
    }

    /// Redis has been out of reach from `since`. Within a beat of that, every worker that had spent of
    /// late has noticed.
    fn on_outage_over(&mut self, host: &Locked<'_>, since: Time) {
        let noticed = host.now.max(since + beat(&host.host.policy().rules));
        self.caution = Some(Caution::after_outage(self.caution.take(), noticed));
    }

    fn on_loss(&mut self, host: &mut Locked<'_>) {
        tracing::warn!(
            host = &*host.host.name,
            "Redis has lost some of what workers stored; they are storing it again"
        );
        self.begin_ration(host);
        let span = host.host.policy().rules.longest_span().unwrap_or_default();
        self.caution = Some(Caution::after_loss(&self.board, self.id, span, host.now));
        self.missing
            .extend(Missing::all_in(&self.board, self.id, host.now));
        self.owes.recall = true;
    }

    /// One entry, which is `None` if it is damaged. Every worker then skips it.
    fn hear(
        &mut self,
        host: &mut Locked<'_>,
        stamp: Time,
        entry: Option<Entry>,
        reading: &mut Reading,
    ) {
        self.board.advance(stamp);
        let Some(entry) = entry
            .filter(|entry| entry.round > 0 && !self.board.has_seen(entry.worker, entry.round))
        else {
            return;
        };
        // A board drops workers that are long gone, so their entries are known only by being older than it.
        let was_heard = |lost: &Board| {
            lost.has_seen(entry.worker, entry.round)
                || stamp + ABSENCE < lost.cursor.stamp && lost.origin == self.board.origin
        };
        if reading.lost.as_ref().is_some_and(was_heard) {
            self.board.apply(&entry);
            return;
        }

        let (at, rules) = (
            self.clock
                .of_stamp(stamp, host.now)
                .to_local(stamp)
                .min(host.now),
            &host.host.policy().rules,
        );
        host.state_mut()
            .skip_to(self.board.next_seq.max(entry.next_seq));
        let is_included = reading.included == Some((entry.worker, entry.round));
        if entry.worker == self.id {
            self.hear_own_news(host, &entry, reading.is_after_summary && !is_included, at);
        } else if !is_included {
            self.hear_news(host, &entry, at);
        }
        let has_won = self.board.apply(&entry);
        let Some(bid) = entry.bid.filter(|_| has_won) else {
            return;
        };
        self.waiting.on_win();
        let takes: Vec<Take> = bid.lots.iter().map(|lot| lot.take).collect();
        let calls = calls_in(&takes);
        if entry.worker == self.id {
            host.state_mut().on_own_bid(&takes, at);
            reading.won = Some(calls);
            self.last_won = at;
        } else {
            let crowd = self
                .board
                .others_in_flight(self.id, stamp)
                .saturating_add(host.load().0);
            host.state_mut()
                .hear_bid(&takes, crowd.saturating_sub(calls), rules, at);
            host.state_mut().skip_to(self.board.next_seq);
        }
    }

    /// Of news from before the last reset, only the spending under written limits still counts.
    fn hear_news(&self, host: &mut Locked<'_>, entry: &Entry, at: Time) {
        let rules = &host.host.policy().rules;
        let (state, is_current) = (host.state_mut(), Some(entry.reset) >= self.reset);
        if let Some(news) = &entry.news {
            state.hear_spending(news, at);
            if is_current {
                state.hear(news, |key| self.board.total(key), rules, at);
            }
        }
        if let Some(Summary {
            board, snapshot, ..
        }) = entry.recalled.as_deref()
        {
            let unseen = |key: Id| unseen(self.board.total(key), board.total(key));
            state.take_in_spending(snapshot, self.travelling(), Intake::Merge, unseen, at);
            if is_current {
                state.take_in(snapshot, |_| 0, rules, at);
            }
        }
    }

    /// Our news that has been sent and has yet to come back in the feed.
    fn travelling(&self) -> Option<&News> {
        let entry = self.unconfirmed.as_ref();
        let entry = entry.filter(|entry| !self.board.has_seen(self.id, entry.round))?;
        entry.news.as_deref()
    }

    fn hear_own_news(&self, host: &mut Locked<'_>, entry: &Entry, must_enter: bool, at: Time) {
        let Some(news) = &entry.news else {
            return;
        };
        if must_enter {
            host.state_mut().hear_spending(news, at);
        }
        if Some(entry.reset) >= self.reset {
            host.state_mut()
                .hear_own(news, |key| self.board.total(key), at);
        }
    }

    /// The `hold` field has the holds of other scopes, and of workers of release 0.1.
    fn hear_hold(&mut self, host: &mut Locked<'_>, reply: &Reply) {
        let (stored, now) = (self.clock.to_local(reply.hold), host.now);
        if stored > host.held_until() + SAME_HOLD {
            host.state_mut().hold_until(stored, now);
        }
        self.owes.hold =
            reply.start != Start::Cursor && shared_hold(host) > (stored + SAME_HOLD).max(now);
        mailbox(host).on_host_hold(stored);
    }

    /// The board is up to date.
    fn on_view(&mut self, host: &mut Locked<'_>) {
        self.synced = host.now;
        self.missing
            .retain(|missing| missing.is_still_missing(&self.board, host.now));
        if let Some(caution) = &mut self.caution {
            caution.on_view(&self.board, self.id, host.now);
        }
        if self.is_alone() {
            return;
        }
        if self
            .caution
            .take_if(|caution| caution.until() <= host.now)
            .is_some()
        {
            host.state_mut().end_ration();
        }
        self.count_others(host);
    }

    /// Redis has carried out the request, in which our bid may have `won` some calls.
    fn on_stored(&mut self, host: &mut Locked<'_>, reply: &Reply, won: Option<u32>) {
        let (now, Some(sent)) = (host.now, self.sent.take()) else {
            return;
        };
        self.unconfirmed = None;
        self.kept_until = self.kept_until.max(sent.at + sent.ttl);
        match sent.listens_until {
            Some(until) if reply.is_published => self.waiting.on_published(until),
            Some(_) => self.waiting.on_deaf(now),
            None => {}
        }
        if let Some(since) = self.alone_since.take() {
            host.state_mut().rejoin();
            self.on_outage_over(host, since);
            self.count_others(host);
        }
        let (_, others) = self
            .board
            .absent_and_present(self.id, self.board.cursor.stamp);
        mailbox(host).link().on_fleet_seen(others as u32 + 1);
        mailbox(host).on_reset_stored(sent.reset_token);
        if let Some(won) = won {
            // A reset that the user has asked for meanwhile must be stored before any more calls go.
            let plan = sent.plan.filter(|_| !mailbox(host).wants_reset());
            let admitted = plan.map_or(0, |plan| host.carry_out(plan));
            host.state_mut().on_bid_used(won.saturating_sub(admitted));
        }
        let is_complete = !self.owes.hold && !self.owes.recall;
        mailbox(host).on_stored(if is_complete { sent.flushes } else { 0 });
    }
}

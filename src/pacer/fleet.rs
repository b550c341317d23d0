//! One worker's rules as part of a fleet.
//!
//! Each worker keeps a whole [`State`] and makes its own guesses. It tells the others its [`News`], and takes theirs
//! in beside its own calls, so that its ledgers, logs and hold stand for the whole fleet. Each keeper of facts has its
//! side of this in a `fleet` file of its own. How the news travels is the store's business.

use smallvec::SmallVec;

use super::State;
use crate::{
    base::{Id, Time},
    limits::{Absent, Seat},
    model::{
        Call, Context, Intake, Need, News, Part, Peers, Permit, Rules, Take, snapshot::Snapshot,
    },
};

/// A stored sequence number or count of calls is cut to these, so that counting on cannot overflow.
pub(super) const MAX_SEQ: u64 = u64::MAX / 2;
pub(super) const MAX_IN_FLIGHT: u32 = u32::MAX / 2;

/// What a state has in addition when it is one of a fleet's.
#[derive(Clone, Debug, Default)]
pub(super) struct Membership {
    /// The other workers' calls in flight, which the state's own count includes.
    pub others_in_flight: u32,
    /// The others are out of reach, so nothing more will be heard of them.
    pub is_alone: bool,
    /// What the others have not been told, apart from what the keepers of facts note for themselves.
    untold: Option<Untold>,
}

impl Membership {
    pub fn peers(&self) -> Peers {
        Peers {
            others_in_flight: self.others_in_flight,
            is_alone: self.is_alone,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Untold {
    pub accepted: u32,
    pub refused: u32,
    pub unsent: u32,
    pub has_asked_gap: bool,
    pub has_new_guesses: bool,
}

/// What a call that may go needs.
#[derive(Clone, Debug)]
pub(crate) struct Needs {
    pub parts: SmallVec<[Need; 4]>,
    /// How many calls could join those in flight, this one included.
    pub places: u32,
}

impl Permit {
    /// What the attempt takes of each part.
    pub fn takes(&self) -> impl Iterator<Item = Take> {
        let quotas = self.charges.iter().map(|charge| charge.part_and_cost());
        let accounts = self.written.iter().map(|spent| spent.part_and_cost());
        let barrier = self.barrier.map(|id| (Part::Barrier(id), 1));
        let parts = [(Part::Host, 1)].into_iter().chain(barrier);
        parts
            .chain(quotas)
            .chain(accounts)
            .map(|(part, amount)| Take {
                part,
                calls: 1,
                amount,
            })
    }
}

/// How many calls these takes are of. Each call takes one of the host.
pub(crate) fn calls_in(takes: &[Take]) -> u32 {
    let host = takes.iter().find(|take| take.part == Part::Host);
    host.map_or(0, |take| take.calls)
}

/// Telling.
impl State {
    /// Makes the state note its news from now on.
    pub fn join_fleet(&mut self) {
        self.fleet = Some(Box::default());
        self.budget.join_fleet();
        self.written.join_fleet();
    }

    /// Notes that there is something to tell. It does nothing outside a fleet.
    pub(super) fn note(&mut self, note: impl FnOnce(&mut Untold)) {
        if let Some(fleet) = &mut self.fleet {
            note(fleet.untold.get_or_insert_default());
        }
    }

    pub fn has_news(&self) -> bool {
        self.fleet
            .as_ref()
            .is_some_and(|fleet| fleet.untold.is_some())
    }

    /// All that the others have not been told. `total` gives the fleet's total for a part's key.
    pub fn take_news(&mut self, total: impl Fn(Id) -> i64, rules: &Rules) -> News {
        let untold = self.fleet.as_mut().and_then(|fleet| fleet.untold.take());
        let untold = untold.unwrap_or_default();
        let has_new_guesses = untold.has_new_guesses || untold.refused > 0;
        let hold = self.hold.snapshot();
        let mut news = News {
            accepted: untold.accepted,
            refused: untold.refused,
            unsent: untold.unsent,
            accepted_through: hold.accepted_through,
            hold: (untold.refused > 0).then_some(hold),
            asked_gap: untold.has_asked_gap.then_some(self.asked_gap),
            accounts: self.written.take_news(),
            guesses: has_new_guesses.then(|| self.discovery.snapshot(rules)),
            ..News::default()
        };
        self.budget.take_news(&mut news, total);
        news
    }

    /// What this worker's own calls in flight were charged on each quota.
    pub fn own_charges(&self) -> Vec<(Id, i64)> {
        self.budget.own_charges()
    }

    pub fn next_seq(&self) -> u64 {
        self.next_seq
    }

    /// Until when a store should keep what it has of the host.
    pub fn worth_keeping_until(&self, rules: &Rules, now: Time) -> Time {
        self.learned_matters_until(rules)
            .max(now + rules.longest_span().unwrap_or_default())
    }
}

/// Bidding.
impl State {
    /// A copy to try calls on. It has no accounts until [`lend`](Self::lend) gives it those of a call, since there
    /// can be very many.
    pub fn draft(&self) -> State {
        State {
            written: self.written.draft(),
            hold: self.hold.clone(),
            discovery: self.discovery.clone(),
            budget: self.budget.clone(),
            fleet: self.fleet.clone(),
            ..*self
        }
    }

    pub fn lend(&self, draft: &mut State, call: &Call, rules: &Rules) {
        self.written.lend(&mut draft.written, call, rules);
    }

    pub fn needs(&self, call: &Call, rules: &Rules, now: Time) -> Needs {
        let (context, mut parts) = (self.context(rules, now), SmallVec::new());
        let has_budget = self.budget.add_needs(call, context, &mut parts);
        self.written.add_needs(call, rules, now, &mut parts);
        let mut width = rules
            .max_concurrency
            .map_or(u32::MAX, |cap| cap.saturating_sub(self.streams.open()));
        let mut goes_singly = self.hold.is_scouting();
        if rules.learns {
            width = width.min(self.discovery.width(has_budget, context));
            goes_singly |=
                !self.least_gap(rules).is_zero() || self.discovery.goes_singly(has_budget, context);
        }
        if rules.crawler {
            width = width.min(self.discovery.crawl_width(self.in_flight, now));
        }
        let room = if goes_singly { 1 } else { i64::MAX };
        parts.push(Need::new(Part::Host, 1, room));
        Needs {
            parts,
            places: width.saturating_sub(self.in_flight).max(1),
        }
    }

    /// This worker's bid won at `at`, so the others have entered it as sent. Whatever of it the worker does not go on
    /// to send is taken back in its next news.
    pub fn on_own_bid(&mut self, takes: &[Take], at: Time) {
        self.budget.on_own_bid(takes, at);
        self.written.on_own_bid(takes, at);
    }

    /// Of the calls that its bid won, the worker sends all but `unsent`. News that came with the win may have changed
    /// which quotas they draw on.
    pub fn on_bid_used(&mut self, unsent: u32) {
        if unsent > 0 || self.budget.has_untold_charges() {
            self.note(|untold| untold.unsent = untold.unsent.saturating_add(unsent));
        }
    }
}

/// Hearing.
impl State {
    /// The fleet has given out every sequence number below this.
    pub fn skip_to(&mut self, next_seq: u64) {
        self.next_seq = self.next_seq.max(next_seq.min(MAX_SEQ));
    }

    /// Another worker's bid won at `at`, with `crowd` calls in flight in the whole fleet.
    pub fn hear_bid(&mut self, takes: &[Take], crowd: u32, rules: &Rules, at: Time) {
        let (first, calls) = (self.next_mark(at), calls_in(takes));
        let has_budget = takes.iter().any(|take| matches!(take.part, Part::Quota(_)));
        let mut traffic = self.traffic(has_budget);
        traffic.in_flight = crowd.min(MAX_IN_FLIGHT);
        let context = Context {
            rules,
            timing: &self.timing,
            share: 1,
            now: at,
        };
        self.budget.hear_bid(takes, first.seq, context);
        self.written.hear_bid(takes, at);
        // A worker that bid before it had heard of the hold hears of it with its win, and sends nothing.
        if self.hold.until() <= at {
            self.hold.on_send(first.seq, context);
        }
        if rules.learns {
            self.discovery
                .hear_sends(calls, traffic, self.hold.until(), context);
        }
        self.last_admitted = self.last_admitted.max(at);
        self.admitted_before = self.last_admitted;
    }

    /// What another worker spent under written limits, which counts even if the rest of its news is out of date.
    pub fn hear_spending(&mut self, news: &News, at: Time) {
        self.written.hear(&news.accounts, at);
    }

    /// The rest of another worker's news, which was told at `at`. `total` is as for [`take_news`](Self::take_news),
    /// and does not include this news.
    pub fn hear(&mut self, news: &News, total: impl Fn(Id) -> i64, rules: &Rules, at: Time) {
        let next = self.next_mark(at);
        self.hold.hear_accepted(news.accepted_through, at);
        let was_held = self.hold.until() > at;
        let is_new_burst = news
            .hold
            .as_ref()
            .is_some_and(|hold| self.hold.hear(hold, next));
        // Guesses that come with a later refusal of a burst are older than those that we made from its first.
        match news
            .guesses
            .as_ref()
            .filter(|_| is_new_burst || news.refused == 0)
        {
            Some(guesses) => self.discovery.hear_guesses(guesses, rules),
            None => self
                .discovery
                .hear_answers(news, was_held, self.in_flight, rules, at),
        }
        self.asked_gap = news.asked_gap.unwrap_or(self.asked_gap);
        let own_in_flight = self.own_in_flight();
        let is_charged = self.budget.hear(news, total, own_in_flight, next);
        if is_charged {
            self.note(|_| ());
        }
    }

    /// This worker's own news has come back in its place among the others'.
    pub fn hear_own(&mut self, news: &News, total: impl Fn(Id) -> i64, at: Time) {
        let next = self.next_mark(at);
        if news.hold.is_some() {
            self.hold.on_told(next);
        }
        self.budget.hear_own(news, total, next);
    }

    /// The spending in a whole state that another worker wrote. `unseen` gives what the fleet has spent of a part
    /// since that worker looked. `travelling` is news of ours that is on its way, which that worker cannot have had.
    pub fn take_in_spending(
        &mut self,
        whole: &Snapshot,
        travelling: Option<&News>,
        intake: Intake,
        unseen: impl Fn(Id) -> i64,
        now: Time,
    ) {
        let travelling = travelling.map_or(&[][..], |news| &news.accounts);
        self.written
            .take_in(&whole.facts.accounts, travelling, intake, unseen, now);
    }

    /// The rest of such a state, as far as it is newer than ours. `missed` gives what the fleet had spent of a part
    /// by then that this worker has not heard of.
    pub fn take_in(
        &mut self,
        whole: &Snapshot,
        missed: impl Fn(Id) -> i64,
        rules: &Rules,
        now: Time,
    ) {
        let facts = &whole.facts;
        self.skip_to(facts.next_seq);
        self.hold.take_in(&facts.hold, self.next_mark(now));
        self.budget.take_in(&facts.budget, missed);
        self.asked_gap = self.asked_gap.max(facts.asked_gap);
        let is_newer = facts.last_admitted >= self.last_admitted;
        if let Some(guesses) = whole.guesses.as_ref().filter(|_| is_newer) {
            self.discovery.restore(guesses, facts.last_admitted, rules);
        }
        self.last_admitted = self.last_admitted.max(facts.last_admitted);
        self.admitted_before = self.last_admitted;
    }

    fn own_in_flight(&self) -> u32 {
        let others = self
            .fleet
            .as_ref()
            .map_or(0, |fleet| fleet.others_in_flight);
        self.in_flight.saturating_sub(others)
    }

    /// The other workers have this many calls in flight, which were charged this much on each quota.
    pub fn set_others(&mut self, in_flight: u32, charges: &[(Id, i64)], now: Time) {
        let in_flight = in_flight.min(MAX_IN_FLIGHT);
        self.in_flight = self.own_in_flight() + in_flight;
        if let Some(fleet) = &mut self.fleet {
            fleet.others_in_flight = in_flight;
        }
        if self.in_flight == 0 {
            self.hold.on_no_news(u64::MAX);
        }
        self.budget.set_others(charges, self.next_mark(now));
    }

    /// Leaves these workers their shares of each written limit.
    pub fn leave_to_absent(&mut self, absent: Absent) {
        self.written.leave_to_absent(absent);
    }
}

/// Going on without the others.
impl State {
    /// The others are out of reach, so each of these `workers` keeps to its share of the budget, pace and cap.
    pub fn go_alone(&mut self, workers: u32, now: Time) {
        self.share = workers.max(1);
        self.set_others(0, &[], now);
        self.set_alone(true);
    }

    /// The others are in reach again.
    pub fn rejoin(&mut self) {
        self.share = 1;
        self.budget.on_rejoin();
        self.set_alone(false);
        self.note(|_| ());
    }

    fn set_alone(&mut self, is_alone: bool) {
        if let Some(fleet) = &mut self.fleet {
            fleet.is_alone = is_alone;
        }
    }

    /// The others may spend under written limits without this worker hearing of it, so it keeps to a ration until
    /// [`end_ration`](Self::end_ration). A ration that has begun goes on as it is.
    pub fn begin_ration(&mut self, seat: Seat, now: Time) {
        self.written.begin_ration(seat, self.timing.usual(), now);
    }

    pub fn end_ration(&mut self) {
        self.written.end_ration();
    }
}

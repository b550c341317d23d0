//! A meter that keeps a whole fleet's count of a quota.
//!
//! This worker's spending is *untold* until it goes into news, and *travelling* until that news comes back. Both
//! together are *unheard*: no other worker can know of them. Spending is *unseen* by a worker if it came after that
//! worker last read the feed. What was unseen by this worker and is now only in a summary, it has *missed*.

use super::Meter;
use crate::{
    base::{Log, Mark, Time},
    model::{Call, Context, Kind, Need, Part, QuotaNews, Stated, snapshot},
    quota::{guess::Evidence, outlook::Books, spread},
};

/// Tells the other workers' part of a meter's totals from this one's.
#[derive(Clone, Debug, Default)]
pub(super) struct FleetTotals {
    /// What the others have sent and have in flight, and in how many calls they sent it.
    sent: i64,
    in_flight: i64,
    pub calls: u32,
    /// What each of their latest calls was charged.
    last_cost: i64,
    /// How much of what this worker has sent the others know of.
    told: i64,
    told_stated_at: Time,
    /// The lowest count among this worker's answers since its last news.
    untold_lowest: Option<i64>,
    /// The spending and the lowest count in the news that is on its way.
    travelling: i64,
    travelling_lowest: Option<i64>,
}

impl FleetTotals {
    /// For a new quota, which has been charged this much for the others' calls in flight.
    pub fn charged(in_flight: i64) -> FleetTotals {
        FleetTotals {
            sent: in_flight,
            in_flight,
            ..FleetTotals::default()
        }
    }

    /// For a quota on which the others know of `sent` already.
    pub fn knowing(sent: i64) -> FleetTotals {
        FleetTotals {
            told: sent,
            ..FleetTotals::default()
        }
    }

    /// One of this worker's calls ended, with this count or with none.
    pub fn on_ended(&mut self, remaining: Option<i64>) {
        let count = remaining.unwrap_or(0);
        self.untold_lowest = Some(self.untold_lowest.map_or(count, |lowest| lowest.min(count)));
    }
}

impl Meter {
    fn fleet(&mut self) -> &mut FleetTotals {
        self.fleet.get_or_insert_default()
    }

    /// This worker is about to change the meter.
    pub fn keep_changes(&mut self) {
        self.fleet();
        self.log.keep_changes(self.span());
    }

    /// This worker has made the meter, so the others know nothing of it.
    pub fn keep_all_as_changes(&mut self) {
        self.fleet();
        self.log.keep_all_as_changes(self.span());
    }

    /// What this worker has sent that the others have not been told.
    pub fn untold(&mut self) -> i64 {
        let (sent, fleet) = (self.ledger.sent(), self.fleet());
        sent.wrapping_sub(fleet.sent).wrapping_sub(fleet.told)
    }

    pub fn own_in_flight(&self) -> i64 {
        let others = self.fleet.as_ref().map_or(0, |fleet| fleet.in_flight);
        (self.ledger.in_flight() - others).max(0)
    }

    pub fn has_others_in_flight(&self) -> bool {
        self.fleet.as_ref().is_some_and(|fleet| fleet.in_flight > 0)
    }

    /// What was answered while the worker was alone shows in the server's counts, so it need not be told as well.
    pub fn on_rejoin(&mut self) {
        let answered = (self.untold() - self.own_in_flight()).max(0);
        self.fleet().told = self.fleet().told.wrapping_add(answered);
    }

    pub fn take_news(&mut self, total: i64) -> QuotaNews {
        let (spent, ledger) = (self.untold(), self.ledger.snapshot());
        let fleet = self.fleet();
        let is_stated = ledger.stated_at > fleet.told_stated_at || fleet.untold_lowest.is_some();
        let (lowest, is_first) = (
            fleet.untold_lowest.take(),
            fleet.told_stated_at == Time::PAST,
        );
        fleet.told = fleet.told.wrapping_add(spent);
        fleet.told_stated_at = ledger.stated_at;
        fleet.travelling = spent;
        fleet.travelling_lowest = lowest;
        let is_birth = is_first && self.born_seq > 0;
        let stated = is_stated.then(|| Stated {
            terms: self.terms,
            longest_reset: self.outlook.longest_reset().unwrap_or_default(),
            born_cost: is_birth.then_some(self.born_cost),
            born_seq: if is_birth { self.born_seq } else { 0 },
            remaining: ledger.remaining,
            newest: ledger.newest,
            stated_at: ledger.stated_at,
            reset: ledger.reset,
            credit: ledger.credit.min(ledger.remaining),
            total,
        });
        QuotaNews {
            id: self.id(),
            spent,
            log: self.log.take_changes(),
            held_until: self.held_until,
            lowest,
            stated,
            costs: self.costs.take_news(self.terms.counts_requests()),
        }
    }

    /// `None` if the call is expected to cost nothing.
    pub fn need(&self, call: &Call, context: Context<'_>) -> Option<Need> {
        let price = self.price(call, context.now);
        let demand = self.demand(call, price, context);
        let room = match self.terms.kind {
            Kind::Counted => spread::unspaced(
                self.ledger.credit() - demand.reserve,
                &self.outlook,
                self.books(context),
            ),
            Kind::Concurrent => self.terms.size - self.ledger.in_flight(),
            Kind::Logged => {
                self.terms.size - demand.reserve - self.log.used(context.now, self.span())
            }
            Kind::Spread => 0,
        };
        (demand.cost > 0).then(|| Need::new(Part::Quota(self.id()), demand.cost, room))
    }

    pub fn on_own_bid(&mut self, amount: i64, at: Time) {
        self.fleet().told = self.fleet().told.wrapping_add(amount);
        self.log.on_told_sent(amount, at);
    }

    /// Another worker won `calls`, whose sequence numbers begin with `first_seq`.
    pub fn hear_bid(&mut self, amount: i64, calls: u32, first_seq: u64, context: Context<'_>) {
        let (amount, at) = (snapshot::count(amount), context.now);
        let (is_counted, spare) = (
            self.terms.kind == Kind::Counted,
            self.ledger.credit() - amount,
        );
        let is_in_tail = spare <= spread::tail(self.terms.size);
        if is_counted && calls == 1 && is_in_tail {
            let books = Books {
                terms: &self.terms,
                ledger: &self.ledger,
                log: &self.log,
                context,
            };
            self.outlook.on_send(first_seq, books);
        }
        // A worker cannot see the calls that wait in the others, so it goes by the fleet's spending. Where spreading is brief
        // it does not wait for proof, since the guesses learn most from calls that go one at a time.
        let is_brief = is_in_tail && spread::is_brief(self.span().window);
        if let Some(reset) = self.ledger.reset().filter(|_| spare <= 0 || is_brief) {
            self.outlook.on_excess_demand(reset.latest);
        }
        if is_counted && spare < 0 {
            self.ledger.on_scout(first_seq, context);
        }
        self.fleet().last_cost = amount / i64::from(calls.max(1));
        self.hear_spent(amount);
        self.fleet().calls = self.fleet().calls.wrapping_add(calls);
        self.log.hear_sent(amount, at, self.span());
        self.outlook.on_spend(amount, at, &self.terms);
        self.charged_before = at;
        self.last_charged = Some(Mark {
            seq: first_seq + u64::from(calls.saturating_sub(1)),
            at: at.max(self.last_charged_at()),
        });
    }

    /// The others charged this much more, or gave it back if it is negative.
    fn hear_spent(&mut self, amount: i64) {
        let amount = if amount < 0 {
            amount.max(-self.fleet().in_flight)
        } else {
            snapshot::count(amount)
        };
        if amount < 0 {
            self.ledger.hear_refund(-amount);
        } else if amount > 0 {
            self.ledger.spend(amount);
            // Our latest answers may have come after those calls left, although we hear of the calls only now.
            let lowest = [self.fleet().untold_lowest, self.fleet().travelling_lowest];
            self.ledger.hear_lowest(lowest.into_iter().flatten().min());
        }
        let fleet = self.fleet();
        fleet.sent = fleet.sent.wrapping_add(amount);
        fleet.in_flight = snapshot::count(fleet.in_flight + amount);
    }

    /// A quota that another worker was the first to hear of. `own_in_flight` of our calls left before that.
    pub fn heard_of(stated: &Stated, own_in_flight: u32, next: Mark) -> Meter {
        let mut meter = Meter::blank(stated.terms.bounded());
        if let Some(cost) = stated.born_cost.filter(|_| own_in_flight > 0) {
            meter.born_seq = next.seq;
            meter.born_cost = snapshot::count(cost);
            let charged = meter.born_cost.saturating_mul(own_in_flight.into());
            meter.ledger.spend(snapshot::count(charged));
        }
        meter.last_charged = stated.newest;
        meter
    }

    /// Another worker's news. `total` is the fleet's total for the quota without it. `were_all_accepted` if it has no refusal.
    pub fn hear(&mut self, news: &QuotaNews, total: i64, were_all_accepted: bool, next: Mark) {
        if let Some(stated) = &news.stated {
            self.terms = stated.terms.bounded();
            self.outlook.restore(stated.longest_reset);
            if were_all_accepted {
                self.test_guesses(stated);
            }
        }
        self.costs.hear(&news.costs, self.terms.counts_requests());
        self.hear_spent(news.spent);
        self.log.hear(&news.log, self.span());
        self.hold_until(news.held_until);
        self.hear_count(news, total, next);
    }

    /// Guesses need other workers' counts too. A window's length is proved by its last calls, several windows running, and
    /// no one worker makes all of those.
    fn test_guesses(&mut self, stated: &Stated) {
        let Some(call) = stated.newest else {
            return;
        };
        let cost = self.fleet().last_cost.max(1);
        let later_calls = self
            .last_charged
            .map_or(0, |last| last.seq.saturating_sub(call.seq));
        let count = Evidence {
            remaining: snapshot::count(stated.remaining),
            size: self.terms.size,
            cost,
            window: self.span().window,
            reset: stated.reset,
            is_refusal: false,
            retry_after: None,
            others: self
                .fleet()
                .calls
                .wrapping_sub(later_calls as u32)
                .wrapping_sub(1),
            departed: call.at,
            now: stated.stated_at,
        };
        if self.terms.counts_requests() && Some(call.seq) > self.ledger.newest_seq() {
            self.costs.hear_count(&count);
        }
        self.outlook
            .hear_count(&count, call.seq, (self.ledger.in_flight() - cost).max(0));
    }

    /// This worker's own news. Only here, with all earlier calls of the fleet known, can its count be held against
    /// the credit.
    pub fn hear_own(&mut self, news: &QuotaNews, total: i64, next: Mark) {
        self.fleet().travelling = 0;
        self.fleet().travelling_lowest = None;
        let uncharged = news
            .stated
            .as_ref()
            .map_or(0, |stated| uncharged(stated, next));
        self.ledger.withhold(uncharged);
        self.hear_count(news, total, next);
    }

    fn hear_count(&mut self, news: &QuotaNews, total: i64, next: Mark) {
        self.ledger.hear_lowest(news.lowest);
        let Some(stated) = &news.stated else {
            return;
        };
        let unseen = unseen(total, stated.total) + self.unheard() + uncharged(stated, next);
        let has_fallen = self.ledger.hear(stated, unseen, self.last_charged, next);
        if has_fallen {
            self.cross_traffic.on_sign(self.span().window, next.at);
        }
        let stated_at = self.fleet().told_stated_at.max(stated.stated_at);
        self.fleet().told_stated_at = stated_at;
    }

    /// What this worker has spent that no other can have heard of.
    fn unheard(&mut self) -> i64 {
        snapshot::count(self.untold()) + snapshot::count(self.fleet().travelling)
    }

    /// Another worker's whole state of the quota, in which `missed` has been spent that we never heard of.
    pub fn take_in(&mut self, saved: &snapshot::Quota, missed: i64) {
        self.hear_spent(missed.max(0));
        self.costs.on_unseen_counts();
        self.hold_until(saved.held_until);
        self.outlook.restore(saved.longest_reset);
        self.costs.hear(&saved.costs, self.terms.counts_requests());
        let last_charged = saved.last_charged.map_or(Time::PAST, |last| last.at);
        if last_charged >= self.last_charged_at() {
            self.last_charged = saved.last_charged;
            self.charged_before = last_charged;
            self.log.replace(Log::restored(&saved.log), self.span());
        }
        let unheard = self.unheard();
        if self.ledger.take_in(&saved.ledger, unheard) {
            self.terms = saved.terms.bounded();
        }
    }

    /// The other workers' calls in flight were charged this much.
    pub fn set_others(&mut self, in_flight: i64, next: Mark) {
        let in_flight = snapshot::count(in_flight);
        let ended = std::mem::replace(&mut self.fleet().in_flight, in_flight) - in_flight;
        let may_lag = self.lag.trial(self.span().window, next.at).is_some();
        self.ledger.hear_ended(ended);
        if ended > 0 && !may_lag {
            self.ledger.raise_if_quiet(next);
        }
    }
}

/// Calls that other workers sent between a quota's first answer and the news of it were not charged to it, yet may draw on it.
fn uncharged(stated: &Stated, next: Mark) -> i64 {
    let calls = i64::try_from(next.seq.saturating_sub(stated.born_seq)).unwrap_or(i64::MAX);
    snapshot::count(calls.saturating_mul(stated.born_cost.unwrap_or(0)))
}

/// How much has been added to a total since it was `seen`. One that is lower has been forgotten and begun again.
pub(crate) fn unseen(total: i64, seen: i64) -> i64 {
    snapshot::count(if total >= seen {
        total.saturating_sub(seen)
    } else {
        total
    })
}

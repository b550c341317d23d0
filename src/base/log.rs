//! What we spent of late, in a bounded number of entries.

use std::{collections::VecDeque, time::Duration};

use super::{amount::count, time::Time};

/// Spending within this fraction of the span shares an entry, and expires with the latest of it.
const ENTRIES_PER_SPAN: u32 = 64;

/// How long spending counts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    /// From the moment that the server counts it.
    pub window: Duration,
    /// The server is taken to have counted a call this long after it left, if it has not answered by then.
    pub transit: Duration,
}

impl Span {
    /// How long a call counts that is never answered.
    fn unanswered(self) -> Duration {
        self.window.saturating_add(self.transit)
    }
}

/// A sliding log. A call is entered when it leaves and moved when it is answered, since the server counts
/// it at some moment between the two.
#[derive(Clone, Debug, Default)]
pub(crate) struct Log {
    departed: Entries,
    counted: Entries,
}

impl Log {
    pub fn on_send(&mut self, cost: i64, now: Time, span: Span) {
        self.departed.add(cost, now, span.unanswered());
    }

    /// As [`on_send`](Log::on_send), for a log that must never show spending later than it was. Calls that share an entry
    /// then expire with the first of them.
    pub fn on_send_rounding_down(&mut self, cost: i64, now: Time, span: Span) {
        let open = self.departed.list.back().map(|entry| entry.first);
        let open = open.filter(|first| now - *first < span.unanswered() / ENTRIES_PER_SPAN);
        self.on_send(cost, open.map_or(now, |first| first.min(now)), span);
    }

    /// Enters spending that the server had counted by `counted`.
    pub fn enter(&mut self, cost: i64, counted: Time, span: Span) {
        self.counted.add(cost, counted, span.window);
    }

    pub fn on_refund(&mut self, cost: i64, sent: Time) {
        self.departed.remove(cost, sent);
    }

    /// `counted` is the latest moment at which the server can have counted the call. `cost` is what it is now
    /// known to have cost, which may be less than it was `charged`.
    pub fn on_answer(&mut self, charged: i64, cost: i64, sent: Time, counted: Time, span: Span) {
        if counted < sent + span.transit {
            self.on_refund(charged, sent);
            self.enter(cost, counted, span);
        } else if cost < charged {
            self.on_refund(charged - cost, sent);
        }
    }

    /// A call that left at `sent` and was answered at `counted` cost this much less than it was entered with.
    pub fn give_back(&mut self, amount: i64, sent: Time, counted: Time, span: Span) {
        if counted < sent + span.transit {
            self.counted.remove(amount, counted);
        } else {
            self.on_refund(amount, sent);
        }
    }

    fn live(&self, now: Time, span: Span) -> [impl Iterator<Item = (Time, i64)>; 2] {
        [
            (&self.departed, span.unanswered()),
            (&self.counted, span.window),
        ]
        .map(|(entries, lifetime)| {
            let expiries = entries
                .list
                .iter()
                .map(move |entry| (entry.last + lifetime, entry.amount));
            expiries.skip_while(move |(expiry, _)| *expiry <= now)
        })
    }

    /// When each part of what still counts expires, in order.
    pub fn expiries(&self, now: Time, span: Span) -> Vec<(Time, i64)> {
        let mut expiries: Vec<_> = self.live(now, span).into_iter().flatten().collect();
        expiries.sort_unstable();
        expiries
    }

    pub fn used(&self, now: Time, span: Span) -> i64 {
        self.live(now, span)
            .into_iter()
            .flatten()
            .map(|(_, amount)| amount)
            .sum()
    }

    /// The moment from which no more than `allowed` still counts. It is in the past if that is so already.
    pub fn falls_to(&self, allowed: i64, now: Time, span: Span) -> Time {
        if self.departed.total + self.counted.total <= allowed {
            return Time::PAST;
        }
        let (mut used, mut time) = (self.used(now, span), Time::PAST);
        let [mut departed, mut counted] = self.live(now, span).map(Iterator::peekable);
        while used > allowed {
            let is_departed_first = departed
                .peek()
                .is_some_and(|next| counted.peek().is_none_or(|other| next < other));
            let Some((expiry, amount)) = (if is_departed_first {
                departed.next()
            } else {
                counted.next()
            }) else {
                break;
            };
            used -= amount;
            time = expiry;
        }
        time
    }

    /// When the first of the latest `amount` that was answered was counted. `None` if there is not so much.
    pub fn start_of_latest(&self, amount: i64) -> Option<Time> {
        let mut sum = 0;
        let mut entries = self.counted.list.iter().rev();
        entries
            .find(|entry| {
                sum += entry.amount;
                sum >= amount
            })
            .map(|entry| entry.first)
    }

    /// What still counts of the calls that were not answered soon after they left, or not yet.
    pub fn unanswered(&self, now: Time, span: Span) -> i64 {
        let entries = self.departed.list.iter();
        let expired = entries.take_while(|entry| entry.last + span.unanswered() <= now);
        self.departed.total - expired.map(|entry| entry.amount).sum::<i64>()
    }

    /// Whether an answer can still bring an expiry forward.
    pub fn awaits_answers(&self) -> bool {
        self.departed.total > 0
    }

    /// An entry that began before `time` counts in proportion.
    pub fn counted_since(&self, time: Time) -> i64 {
        let part = |entry: &Entry| match entry.first < time {
            true => (entry.amount as f64
                * (entry.last - time).div_duration_f64(entry.last - entry.first))
            .ceil() as i64,
            false => entry.amount,
        };
        self.counted
            .list
            .iter()
            .rev()
            .take_while(|entry| entry.last > time)
            .map(part)
            .sum()
    }
}

/// Steps for spending that comes from elsewhere: another limit, an earlier run or a store.
#[allow(dead_code, reason = "only the stores use some of these")]
impl Log {
    /// A log of amounts that were counted at these times, which may come in any order.
    pub fn of(mut spending: Vec<(Time, i64)>, span: Span) -> Log {
        let mut log = Log::default();
        spending.sort_unstable();
        for (counted, amount) in spending {
            let room = i64::MAX / 4 - log.counted.total;
            // A call in flight is entered ahead of the present, so it must not push out older ones.
            log.counted
                .push(count(amount).min(room), counted, span.window);
        }
        log
    }

    /// What still counts, each part with the latest time at which the server can have counted it.
    pub fn spending(&self, now: Time, span: Span) -> Vec<(Time, i64)> {
        let expiries = self.expiries(now, span).into_iter();
        expiries
            .map(|(at, amount)| (at - span.window, amount))
            .collect()
    }

    /// The same without the calls that are still in flight.
    pub fn answered(&self, now: Time, span: Span) -> Vec<(Time, i64)> {
        let [_, counted] = self.live(now, span);
        counted
            .map(|(at, amount)| (at - span.window, amount))
            .collect()
    }
}

/// Spending of which as much lies after each moment as in whichever of the two lists has more. It stands for two records of
/// what may be the same calls.
pub(crate) fn greater_spending(ours: &[(Time, i64)], theirs: &[(Time, i64)]) -> Vec<(Time, i64)> {
    let ours = ours.iter().map(|(at, amount)| (*at, *amount, 0));
    let mut both = Vec::from_iter(ours.chain(theirs.iter().map(|(at, amount)| (*at, 0, *amount))));
    both.sort_unstable();
    let (mut our_sum, mut their_sum) = (0_i64, 0_i64);
    let greater = both.into_iter().rev().map(|(at, ours, theirs)| {
        let before = our_sum.max(their_sum);
        our_sum = our_sum.saturating_add(ours);
        their_sum = their_sum.saturating_add(theirs);
        (at, our_sum.max(their_sum) - before)
    });
    greater.filter(|(_, amount)| *amount > 0).collect()
}

/// What was spent from `first` to `last`.
#[derive(Clone, Copy, Debug)]
struct Entry {
    first: Time,
    last: Time,
    amount: i64,
}

#[derive(Clone, Debug, Default)]
struct Entries {
    list: VecDeque<Entry>,
    total: i64,
}

impl Entries {
    fn add(&mut self, amount: i64, now: Time, lifetime: Duration) {
        if self.push(amount, now, lifetime) {
            while let Some(entry) = self
                .list
                .front()
                .filter(|entry| entry.last + lifetime <= now)
            {
                self.total -= entry.amount;
                self.list.pop_front();
            }
        }
    }

    /// Returns whether the amount has an entry of its own.
    #[inline]
    fn push(&mut self, amount: i64, at: Time, lifetime: Duration) -> bool {
        if amount == 0 {
            return false;
        }
        self.total += amount;
        let grain = (Time::PAST + lifetime).as_micros() / i64::from(ENTRIES_PER_SPAN);
        if let Some(entry) = self.list.back_mut()
            && at <= entry.first.shifted(grain)
        {
            entry.last = entry.last.max(at);
            entry.amount += amount;
            return false;
        }
        // Most logs never have more than an entry or two.
        self.list.reserve_exact(self.list.is_empty().into());
        self.list.push_back(Entry {
            first: at,
            last: at,
            amount,
        });
        true
    }

    fn remove(&mut self, amount: i64, at: Time) {
        if let Some(index) = self.list.iter().rposition(|entry| entry.first <= at) {
            self.take_from(index, amount);
        }
    }

    /// Takes up to `amount` out of one entry, and returns how much that was.
    fn take_from(&mut self, index: usize, amount: i64) -> i64 {
        let entry = &mut self.list[index];
        let taken = amount.min(entry.amount);
        entry.amount -= taken;
        self.total -= taken;
        if entry.amount == 0 {
            self.list.remove(index);
        }
        taken
    }
}

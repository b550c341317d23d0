//! What we spent of late, in a bounded number of entries.

mod fleet;

use std::{collections::VecDeque, time::Duration};

use self::fleet::Journal;
use super::{
    amount::count,
    saved::{self, Entry},
    time::Time,
};

/// Spending within this fraction of the span shares an entry, and expires with the latest of it.
const ENTRIES_PER_SPAN: u32 = 64;
/// Far more than a log of ours has. The bound keeps the sum of a damaged one from overflowing.
const MAX_RESTORED_ENTRIES: usize = 1_024;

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
    journal: Option<Box<Journal>>,
}

impl Log {
    fn note(&mut self, change: impl FnOnce(&mut Journal)) {
        self.journal.as_deref_mut().map(change);
    }

    pub fn on_send(&mut self, cost: i64, now: Time, span: Span) {
        self.departed.add(cost, now, span.unanswered());
        self.note(|journal| journal.departed(cost, now));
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
        self.note(|journal| journal.counted(cost, counted));
    }

    pub fn on_refund(&mut self, cost: i64, sent: Time) {
        self.departed.remove(cost, sent);
        self.note(|journal| journal.departed(-cost, sent));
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
            self.note(|journal| journal.counted(-amount, counted));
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

    pub fn snapshot(&self) -> saved::Log {
        saved::Log {
            departed: self.departed.list.iter().copied().collect(),
            counted: self.counted.list.iter().copied().collect(),
        }
    }

    pub fn restored(saved: &saved::Log) -> Log {
        Log {
            departed: Entries::restored(&saved.departed),
            counted: Entries::restored(&saved.counted),
            journal: None,
        }
    }
}

#[derive(Clone, Debug, Default)]
struct Entries {
    list: VecDeque<Entry>,
    total: i64,
}

impl Entries {
    fn restored(saved: &[Entry]) -> Entries {
        let sound = |entry: &Entry| Entry {
            amount: count(entry.amount),
            ..*entry
        };
        let list: VecDeque<_> = saved.iter().take(MAX_RESTORED_ENTRIES).map(sound).collect();
        Entries {
            total: list.iter().map(|entry| entry.amount).sum(),
            list,
        }
    }

    fn add(&mut self, amount: i64, now: Time, lifetime: Duration) {
        if amount == 0 {
            return;
        }
        self.total += amount;
        let lifetime = (Time::PAST + lifetime).as_micros();
        if let Some(entry) = self.list.back_mut()
            && now <= entry.first.shifted(lifetime / i64::from(ENTRIES_PER_SPAN))
        {
            entry.last = entry.last.max(now);
            entry.amount += amount;
            return;
        }
        while let Some(entry) = self
            .list
            .front()
            .filter(|entry| entry.last.shifted(lifetime) <= now)
        {
            self.total -= entry.amount;
            self.list.pop_front();
        }
        self.list.push_back(Entry {
            first: now,
            last: now,
            amount,
        });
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

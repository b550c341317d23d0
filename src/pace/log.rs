//! What we spent of late, in a bounded number of entries.

use std::{collections::VecDeque, time::Duration};

use super::Time;

/// Spending within this fraction of the span shares an entry, and expires with the latest of it.
const ENTRIES_PER_SPAN: u32 = 64;

/// How long spending counts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    /// From the moment that the server counts it.
    pub window: Duration,
    /// The server is taken to have counted a call this long after it left, if it has not answered by then.
    pub transit: Duration,
}

/// A sliding log. A call is entered when it leaves and moved when it is answered, since the server counts
/// it at some moment between the two.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Log {
    left: Entries,
    answered: Entries,
}

impl Log {
    pub fn on_send(&mut self, cost: i64, now: Time, span: Span) {
        let lifetime = span.window.saturating_add(span.transit);
        self.left.add(cost, now, lifetime);
    }

    /// Enters spending that the server had counted by `counted`.
    #[cfg(any(feature = "file", feature = "redis"))]
    pub fn enter(&mut self, cost: i64, counted: Time, span: Span) {
        self.answered.add(cost, counted, span.window);
    }

    pub fn on_refund(&mut self, cost: i64, sent: Time) {
        self.left.remove(cost, sent);
    }

    /// `counted` is the latest moment at which the server can have counted the call.
    pub fn on_answer(&mut self, cost: i64, sent: Time, counted: Time, span: Span) {
        if counted < sent + span.transit {
            self.left.remove(cost, sent);
            self.answered.add(cost, counted, span.window);
        }
    }

    fn live(&self, now: Time, span: Span) -> [impl Iterator<Item = (Time, i64)>; 2] {
        [
            (&self.left, span.window.saturating_add(span.transit)),
            (&self.answered, span.window),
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
    #[cfg(feature = "file")]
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
        if self.left.total + self.answered.total <= allowed {
            return Time::PAST;
        }
        let (mut used, mut time) = (self.used(now, span), Time::PAST);
        let [mut left, mut answered] = self.live(now, span).map(Iterator::peekable);
        while used > allowed {
            let left_first = left
                .peek()
                .is_some_and(|next| answered.peek().is_none_or(|other| next < other));
            let Some((expiry, amount)) = (if left_first {
                left.next()
            } else {
                answered.next()
            }) else {
                break;
            };
            (used, time) = (used - amount, expiry);
        }
        time
    }

    /// Whether an answer can still bring an expiry forward.
    pub fn awaits_answers(&self) -> bool {
        self.left.total > 0
    }

    /// An entry that began before `time` counts in proportion.
    pub fn answered_since(&self, time: Time) -> i64 {
        let part = |entry: &Entry| match entry.first < time {
            true => (entry.amount as f64
                * (entry.last - time).div_duration_f64(entry.last - entry.first))
            .ceil() as i64,
            false => entry.amount,
        };
        self.answered
            .list
            .iter()
            .rev()
            .take_while(|entry| entry.last > time)
            .map(part)
            .sum()
    }

    /// Keeps one part in `parts` of each entry.
    #[cfg(feature = "redis")]
    pub fn divide(&mut self, parts: u32) {
        for entries in [&mut self.left, &mut self.answered] {
            let (mut whole, mut kept) = (0, 0);
            for entry in &mut entries.list {
                whole += entry.amount;
                entry.amount = (whole + i64::from(parts) - 1) / i64::from(parts) - kept;
                kept += entry.amount;
            }
            entries.total = kept;
        }
    }
}

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
struct Entries {
    list: VecDeque<Entry>,
    total: i64,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
struct Entry {
    first: Time,
    last: Time,
    amount: i64,
}

impl Entries {
    fn add(&mut self, amount: i64, now: Time, lifetime: Duration) {
        if amount == 0 {
            return;
        }
        self.total += amount;
        let lifetime = (Time::PAST + lifetime).as_micros();
        if let Some(entry) = self.list.back_mut()
            && now <= entry.first.shifted(lifetime / i64::from(ENTRIES_PER_SPAN))
        {
            (entry.last, entry.amount) = (entry.last.max(now), entry.amount + amount);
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
        let Some(index) = self.list.iter().rposition(|entry| entry.first <= at) else {
            return;
        };
        let entry = &mut self.list[index];
        let removed = amount.min(entry.amount);
        entry.amount -= removed;
        self.total -= removed;
        if entry.amount == 0 {
            self.list.remove(index);
        }
    }
}

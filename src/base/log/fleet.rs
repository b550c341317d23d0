//! A log that holds a whole fleet's spending: the changes that this worker made, and those that others tell of.

use std::time::Duration;

use super::{ENTRIES_PER_SPAN, Entries, Entry, Log, MAX_RESTORED_ENTRIES, Span};
use crate::base::{amount::MAX_AMOUNT, saved, time::Time};

/// Workers know each other's clocks to well within this, so a change is looked for this far from its time.
const MAX_CLOCK_ERROR: Duration = Duration::from_secs(1);

/// The changes to a log that the other workers have not been told. A negative amount takes spending out.
#[derive(Clone, Debug)]
pub(super) struct Journal {
    changes: saved::Log,
    span: Span,
}

/// Adds a change to one from about the same time, so that a call which leaves and is answered leaves no trace among
/// the departed, and so that the list is no longer than a log's.
fn note(changes: &mut Vec<Entry>, amount: i64, at: Time, lifetime: Duration) {
    let grain = lifetime / ENTRIES_PER_SPAN;
    let is_near = |entry: &Entry| (at - entry.first).max(entry.first - at) <= grain;
    match changes.iter().rposition(is_near) {
        Some(index) if changes[index].amount + amount == 0 => drop(changes.remove(index)),
        Some(index) => {
            let entry = &mut changes[index];
            entry.amount += amount;
            if amount > 0 {
                entry.last = entry.last.max(at);
            }
        }
        None if amount == 0 => {}
        None => {
            changes.retain(|entry| entry.last + lifetime > at);
            changes.push(Entry {
                first: at,
                last: at,
                amount,
            });
        }
    }
}

impl Journal {
    pub fn departed(&mut self, amount: i64, at: Time) {
        note(
            &mut self.changes.departed,
            amount,
            at,
            self.span.unanswered(),
        );
    }

    pub fn counted(&mut self, amount: i64, at: Time) {
        note(&mut self.changes.counted, amount, at, self.span.window);
    }
}

impl saved::Log {
    pub fn sum(&self) -> i64 {
        let entries = self.departed.iter().chain(&self.counted);
        entries.fold(0, |sum, entry| sum.saturating_add(entry.amount))
    }

    pub fn is_empty(&self) -> bool {
        self.departed.is_empty() && self.counted.is_empty()
    }
}

impl Log {
    /// Notes this worker's changes from now on, until they are taken.
    pub fn keep_changes(&mut self, span: Span) {
        let changes = saved::Log::default();
        self.journal
            .get_or_insert_with(|| Box::new(Journal { changes, span }));
    }

    /// The same for a log of which the others know nothing yet.
    pub fn keep_all_as_changes(&mut self, span: Span) {
        let changes = self.snapshot();
        self.journal = Some(Box::new(Journal { changes, span }));
    }

    pub fn take_changes(&mut self) -> saved::Log {
        let journal = self.journal.take();
        journal.map(|journal| journal.changes).unwrap_or_default()
    }

    /// The others have entered this much as sent by us, so entering it here is no change to them.
    pub fn on_told_sent(&mut self, amount: i64, at: Time) {
        self.note(|journal| journal.departed(-amount, at));
    }

    pub fn hear_sent(&mut self, amount: i64, at: Time, span: Span) {
        self.departed.change(amount, at, span.unanswered());
    }

    pub fn hear(&mut self, changes: &saved::Log, span: Span) {
        for entry in changes.departed.iter().take(MAX_RESTORED_ENTRIES) {
            self.hear_sent(entry.amount, entry.last, span);
        }
        for entry in changes.counted.iter().take(MAX_RESTORED_ENTRIES) {
            self.counted.change(entry.amount, entry.last, span.window);
        }
    }

    fn add_untold_to(&self, theirs: &mut Log, span: Span) {
        if let Some(journal) = &self.journal {
            theirs.hear(&journal.changes, span);
        }
    }

    /// Becomes `theirs` with our untold changes added.
    pub fn replace(&mut self, mut theirs: Log, span: Span) {
        self.add_untold_to(&mut theirs, span);
        theirs.journal = self.journal.take();
        *self = theirs;
    }

    /// Makes as much count at each moment as does in this log or in `theirs` with our untold changes added, whichever has
    /// more.
    pub fn raise_to(&mut self, mut theirs: Log, span: Span) {
        self.add_untold_to(&mut theirs, span);
        self.departed.raise_to(&theirs.departed, span.unanswered());
        self.counted.raise_to(&theirs.counted, span.window);
    }
}

impl Entries {
    fn raise_to(&mut self, theirs: &Entries, lifetime: Duration) {
        let ours = self.list.iter().map(|entry| (entry.last, entry.amount, 0));
        let theirs = theirs
            .list
            .iter()
            .map(|entry| (entry.last, 0, entry.amount));
        let mut both: Vec<_> = ours.chain(theirs).collect();
        both.sort_unstable();
        // Going back in time, each entry becomes what it adds to the greater of the two sums.
        let (mut our_sum, mut their_sum) = (0, 0);
        for (_, amount, their_amount) in both.iter_mut().rev() {
            let before = i64::max(our_sum, their_sum);
            our_sum += *amount;
            their_sum += *their_amount;
            *amount = our_sum.max(their_sum) - before;
        }
        *self = Entries::default();
        for (at, amount, _) in both {
            self.add(amount, at, lifetime);
        }
    }

    /// Adds or takes out an amount at a time that may lie before the latest entry.
    fn change(&mut self, amount: i64, at: Time, lifetime: Duration) {
        if amount < 0 {
            return self.take_nearest(amount.saturating_neg(), at, lifetime);
        }
        let amount = amount.min(MAX_AMOUNT as i64);
        let next = self.list.partition_point(|entry| entry.first <= at);
        if self.total > i64::MAX / 4 {
            return;
        } else if next == self.list.len() || amount == 0 {
            return self.add(amount, at, lifetime);
        }
        let grain = lifetime / ENTRIES_PER_SPAN;
        let fits = |index: &usize| {
            let entry = &self.list[*index];
            entry.last.max(at) - entry.first.min(at) <= grain
        };
        self.total += amount;
        match next.checked_sub(1).into_iter().chain([next]).find(fits) {
            Some(index) => {
                let entry = &mut self.list[index];
                entry.first = entry.first.min(at);
                entry.last = entry.last.max(at);
                entry.amount += amount;
            }
            None => self.list.insert(
                next,
                Entry {
                    first: at,
                    last: at,
                    amount,
                },
            ),
        }
    }

    fn take_nearest(&mut self, mut amount: i64, at: Time, lifetime: Duration) {
        let distance = |entry: &Entry| (entry.first - at).max(at - entry.last);
        let reach = MAX_CLOCK_ERROR.max(lifetime / ENTRIES_PER_SPAN);
        while amount > 0 {
            let distances = self.list.iter().map(distance).zip(0..);
            let Some((_, index)) = distances.min().filter(|(distance, _)| *distance <= reach)
            else {
                return;
            };
            amount -= self.take_from(index, amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::*;

    const SPAN: Span = Span {
        window: Duration::from_secs(60),
        transit: Duration::from_secs(5),
    };

    fn log_of(entries: &[(f64, i64)]) -> Log {
        let mut log = Log::default();
        for (seconds, amount) in entries {
            log.counted.change(*amount, at(*seconds), SPAN.window);
        }
        log
    }

    fn used(log: &Log) -> [i64; 4] {
        [59.0, 69.0, 79.0, 89.0].map(|seconds| log.used(at(seconds), SPAN))
    }

    #[test]
    fn another_workers_log_follows_from_its_changes() {
        let (mut ours, mut theirs) = (Log::default(), Log::default());
        theirs.keep_changes(SPAN);
        theirs.on_send(5, at(0.0), SPAN);
        ours.hear(&theirs.take_changes(), SPAN);

        theirs.keep_changes(SPAN);
        theirs.on_answer(4, 4, at(0.0), at(0.1), SPAN);
        theirs.on_send(2, at(20.0), SPAN);
        theirs.on_answer(2, 2, at(20.0), at(20.1), SPAN);
        let changes = theirs.take_changes();
        ours.hear(&changes, SPAN);
        assert_eq!(changes.departed.len(), 1, "the answered call left no trace");
        assert_eq!(
            ours.expiries(at(30.0), SPAN),
            theirs.expiries(at(30.0), SPAN)
        );
    }

    #[test]
    fn spending_that_is_told_late_expires_at_its_own_time() {
        assert_eq!(
            used(&log_of(&[(20.0, 1), (0.0, 4), (10.0, 2)])),
            [7, 3, 1, 0]
        );
    }

    #[test]
    fn merging_takes_the_greater_at_each_moment_however_often_it_is_done() {
        let (mut ours, theirs) = (
            log_of(&[(0.0, 9), (20.0, 1)]),
            log_of(&[(10.0, 3), (20.0, 2)]),
        );
        for _ in 0..2 {
            ours.raise_to(theirs.clone(), SPAN);
            assert_eq!(used(&ours), [10, 5, 2, 0]);
        }
    }
}

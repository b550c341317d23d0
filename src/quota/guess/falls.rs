//! The evidence for a guess at costs: how far each answer's count lies below the next higher one.
//!
//! Answers come out of order, but counts only fall until the quota refills. So whichever call had the next higher
//! count was counted before this one, and the fall between them includes this call's cost.

use std::{collections::VecDeque, time::Duration};

use super::Evidence;
use crate::base::Time;

/// How many counts an answer that was overtaken is compared with.
const MAX_COUNTS: usize = 16;
/// Two statements of one reset can differ by this much.
const MAX_ROUNDING: Duration = Duration::from_secs(2);
/// The average of mixed falls counts once it is over this many times as many calls as it can be wrong by, so that a cost
/// of 1 does not round to 2. Past the second figure, the older half of them is forgotten.
const MIXED_EVIDENCE: f32 = 8.0;
const MIXED_MEMORY: f32 = 128.0;

#[derive(Clone, Debug, Default)]
pub(super) struct Falls {
    /// The counts that were each the lowest so far since the quota last rose, the lowest last.
    lows: VecDeque<Low>,
    /// Answers since the lowest that had a higher count, because they were overtaken.
    overtaken: u32,
    mixed: Mixed,
}

/// The falls that have other workers' calls in them. How many of those calls the server had counted is not known for any
/// one fall, but the errors cancel in a sum. So the call is taken to have cost the average of them all.
#[derive(Clone, Copy, Debug, Default)]
struct Mixed {
    falls: f32,
    calls: f32,
    /// The most calls in one fall, which is about as far as their sum can be wrong.
    error: f32,
}

impl Mixed {
    fn add(&mut self, fall: i64, others: i32) {
        if self.calls > self.error * MIXED_MEMORY {
            self.falls /= 2.0;
            self.calls /= 2.0;
        }
        self.falls += fall as f32;
        self.calls += others as f32 + 1.0;
        self.error = self.error.max(others.unsigned_abs() as f32);
    }

    /// It errs on the high side, since a cost that is too low leads to refusals.
    fn average(self) -> Option<i64> {
        let is_sure = self.calls > self.error * MIXED_EVIDENCE;
        is_sure.then(|| (self.falls / (self.calls - self.error)).round() as i64)
    }
}

#[derive(Clone, Copy, Debug)]
struct Low {
    remaining: i64,
    others: u32,
    /// When its call left, and when it was answered.
    departed: Time,
    answered: Time,
    /// Until its reset, the quota regains no more than its steady rate.
    calm_until: Time,
}

/// The fall of the count that one answer showed.
#[derive(Clone, Copy)]
pub(super) struct Fall {
    /// How far the count lay below the next higher one.
    pub seen: i64,
    /// What the quota can have regained meanwhile, which would hide as much of the fall.
    pub refill: f64,
    /// It has other workers' calls in it too, and it is not yet known what those cost.
    pub is_only_a_bound: bool,
    /// A lower count had come before it.
    pub is_overtaken: bool,
    /// No reset came in between, which could have hidden any part of it.
    pub is_calm: bool,
    /// The reset stood still for seconds, as a window's does and a busy bucket's does not.
    pub is_same_window: bool,
}

impl Falls {
    pub fn is_empty(&self) -> bool {
        self.lows.is_empty()
    }

    /// How many answers have been overtaken since this was last asked. Their costs are part of the next fall.
    pub fn take_overtaken(&mut self) -> u32 {
        std::mem::take(&mut self.overtaken)
    }

    /// The most that a call can have cost whose count has risen, if a steady refill explains the rise. That is the
    /// refill less the rise. Ask before [`on_count`](Falls::on_count) takes the count in.
    pub fn most_despite_rise(&self, count: &Evidence) -> Option<i64> {
        let lowest = self
            .lows
            .back()
            .filter(|lowest| (lowest.answered..lowest.calm_until).contains(&count.departed))?;
        let rise = count.remaining - lowest.remaining;
        let refill =
            count.size as f64 * (count.now - lowest.departed).div_duration_f64(count.window);
        (rise > 0 && rise as f64 <= refill.ceil()).then(|| (refill.ceil() as i64 - rise).max(1))
    }

    /// How far the count lies below the next higher one. `None` if there is none, as when the quota has risen.
    pub fn on_count(&mut self, count: &Evidence) -> Option<Fall> {
        let calm_until = count.reset.map_or(Time::NEVER, |reset| reset.earliest);
        // The count of a call that left after this one may include a refill that this one has not seen.
        let without_refill = |low: &Low| {
            if low.departed <= count.departed {
                return low.remaining;
            }
            let windows = (low.departed - count.departed).div_duration_f64(count.window);
            low.remaining
                .saturating_sub((count.size as f64 * windows).round() as i64)
        };
        let lowest = (self.lows.back()).filter(|lowest| count.remaining > without_refill(lowest));
        let is_overtaken = lowest.is_some_and(|lowest| count.departed < lowest.answered);
        if lowest.is_some() && !is_overtaken {
            self.lows.clear();
        }
        let above = (self.lows.iter().rev())
            .find(|low| without_refill(low) >= count.remaining + i64::from(is_overtaken));
        let fall = above.map(|above| {
            let elapsed = count.departed - above.departed;
            let has_reset_moved = calm_until - above.calm_until > elapsed / 2;
            let windows = elapsed.div_duration_f64(count.window);
            let (seen, refill) = (
                above.remaining - count.remaining,
                count.size as f64 * windows,
            );
            let others = count.others.wrapping_sub(above.others).cast_signed();
            // An overtaken count does not begin the next fall, so its error would not cancel.
            if others != 0 && !is_overtaken {
                self.mixed.add(seen, others);
            }
            let average = self.mixed.average().filter(|_| others != 0);
            Fall {
                seen: average.map_or(seen, |average| average.max(1).min(seen)),
                refill: average.map_or(refill, |_| refill / f64::from(others.max(0) + 1)),
                is_only_a_bound: others != 0 && average.is_none(),
                is_overtaken,
                is_same_window: elapsed > MAX_ROUNDING && !has_reset_moved,
                is_calm: count.departed < above.calm_until && above.departed < calm_until,
            }
        });
        if is_overtaken {
            self.overtaken = self.overtaken.saturating_add(1);
        } else {
            if self.lows.len() >= MAX_COUNTS {
                self.lows.pop_front();
            }
            self.lows.push_back(Low {
                remaining: count.remaining,
                others: count.others,
                departed: count.departed,
                answered: count.now,
                calm_until,
            });
        }
        fall
    }
}

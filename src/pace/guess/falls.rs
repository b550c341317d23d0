//! The evidence for a guess at costs: how far each answer's count lies below the next higher one.
//!
//! Answers come out of order, but counts only fall until the quota refills. So whichever call had the next higher
//! count was counted before this one, and the fall between them includes this call's cost.

use std::{collections::VecDeque, time::Duration};

use super::Evidence;
use crate::pace::Time;

/// How many counts an answer that was overtaken is compared with.
const MAX_COUNTS: usize = 16;
/// Two statements of one reset can differ by this much.
const MAX_ROUNDING: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub(super) struct Falls {
    /// The counts that were each the lowest so far since the quota last rose, the lowest last.
    lows: VecDeque<Low>,
    /// Answers since the lowest that had a higher count, because they were overtaken.
    overtaken: u32,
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
        let lowest = self
            .lows
            .back()
            .filter(|lowest| count.remaining > lowest.remaining);
        let is_overtaken = lowest.is_some_and(|lowest| count.departed < lowest.answered);
        if lowest.is_some() && !is_overtaken {
            self.lows.clear();
        }
        let above = self
            .lows
            .iter()
            .rev()
            .find(|low| low.remaining >= count.remaining + i64::from(is_overtaken));
        let fall = above.map(|above| {
            let elapsed = count.departed - above.departed;
            let has_reset_moved = calm_until - above.calm_until > elapsed / 2;
            let windows = elapsed.div_duration_f64(count.window);
            // Other workers' calls in between are in the fall too, and are taken to have cost as much as this one.
            let calls = 1 + i64::from(count.others.wrapping_sub(above.others).cast_signed().max(0));
            let fall = above.remaining - count.remaining;
            Fall {
                seen: ((fall + calls / 2) / calls).max(fall.min(1)),
                refill: count.size as f64 * windows / calls as f64,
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

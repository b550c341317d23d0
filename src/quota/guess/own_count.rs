//! The guess that a route, or each owner on it, has a count of its own.
//!
//! - **Starts** when counts contradict a [`SharedCount`](super::SharedCount).
//! - **Costs** refusals, because one count is then spent as if it were several.
//! - **Ends** when three counts show spending that we did not charge to them. The first count of a new owner
//!   shows that by being lower than that of the last new owner.

const SIGNS_TO_END: u8 = 3;

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::quota) struct OwnCount {
    signs: u8,
    /// What the last new owner had used at its first count.
    last_used: Option<i64>,
}

impl OwnCount {
    /// The first count of a new owner. Returns whether the guess has ended.
    pub fn on_first_count(&mut self, used: i64, is_shortage: bool) -> bool {
        let has_grown = self.last_used.replace(used).is_some_and(|last| used > last);
        if used <= 1 {
            self.signs = 0;
        }
        self.on_count(has_grown || is_shortage)
    }

    /// A later count, of a meter that had this much credit. Returns whether the guess has ended.
    pub fn on_later_count(&mut self, remaining: i64, credit: i64, size: i64) -> bool {
        self.on_count(remaining < credit - size / 10)
    }

    fn on_count(&mut self, is_sign: bool) -> bool {
        self.signs += u8::from(is_sign);
        let has_ended = self.signs >= SIGNS_TO_END;
        if has_ended {
            *self = OwnCount::default();
        }
        has_ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends_with(first_counts: &[i64]) -> bool {
        let mut guess = OwnCount::default();
        first_counts
            .iter()
            .any(|used| guess.on_first_count(*used, false))
    }

    #[test]
    fn new_ids_that_find_ever_more_used_share_one_count() {
        assert!(ends_with(&[1, 2, 3, 4]));
        assert!(!ends_with(&[5; 10]));
        assert!(!ends_with(&[1, 2, 3, 1, 2, 3, 1, 2, 3]));
    }
}

//! A crawler's pace: it starts slow and feels its way.

use std::time::Duration;

const FIRST_GAP: Duration = Duration::from_secs(2);
const MIN_GAP: Duration = Duration::from_millis(200);
const MAX_GAP: Duration = Duration::from_secs(8);

#[derive(Clone, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Probe {
    pub gap: Duration,
    /// Which of the last eight answers were 5xx, one bit each.
    errors: u8,
}

impl Default for Probe {
    fn default() -> Probe {
        Probe {
            gap: FIRST_GAP,
            errors: 0,
        }
    }
}

impl Probe {
    /// Returns whether the host is in trouble. One 5xx is only a broken page; a second soon after is more.
    pub fn on_answer(&mut self, is_server_error: bool) -> bool {
        let is_in_trouble = is_server_error && self.errors != 0;
        if !is_server_error {
            self.gap = (self.gap - self.gap / 10).max(MIN_GAP);
        }
        self.errors = self.errors << 1 | u8::from(is_server_error);
        is_in_trouble
    }

    pub fn slow_down(&mut self) {
        self.gap = (self.gap * 2).min(MAX_GAP);
    }

    #[cfg(feature = "file")]
    pub fn start_from(&mut self, gap: Duration) {
        self.gap = gap.clamp(MIN_GAP, MAX_GAP);
    }
}

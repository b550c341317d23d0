//! A crawler's gap between calls. It is the user's policy and no guess, so it is neither tested nor forgotten.

use std::time::Duration;

const FIRST_GAP: Duration = Duration::from_secs(2);
const MIN_GAP: Duration = Duration::from_millis(200);
const MAX_GAP: Duration = Duration::from_secs(8);

#[derive(Clone, Debug)]
pub(super) struct Crawl {
    gap: Duration,
    /// Which of the last eight answers were 5xx, one bit each.
    errors: u8,
}

impl Default for Crawl {
    fn default() -> Crawl {
        Crawl {
            gap: FIRST_GAP,
            errors: 0,
        }
    }
}

impl Crawl {
    pub fn gap(&self) -> Duration {
        self.gap
    }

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

    pub fn restore(&mut self, gap: Duration) {
        self.gap = gap.clamp(MIN_GAP, MAX_GAP);
    }
}

//! Answered calls that keep their places under `max_concurrency` until their bodies end.
//!
//! They count under no guessed cap, which is about calls that the host has yet to accept.

use std::time::Duration;

use super::State;

/// How many streams the average length is over.
const SAMPLES: u32 = 8;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Streams {
    open: u32,
    /// The average time from a stream's head to its end. It is zero until one has ended.
    usual: Duration,
}

impl Streams {
    pub fn open(&self) -> u32 {
        self.open
    }

    pub fn usual(&self) -> Duration {
        self.usual
    }
}

impl State {
    pub fn open_streams(&self) -> u32 {
        self.streams.open
    }

    pub fn on_stream_start(&mut self) {
        self.streams.open += 1;
    }

    pub fn on_stream_end(&mut self, took: Duration) {
        let Streams { open, usual } = &mut self.streams;
        let samples = if usual.is_zero() { 1 } else { SAMPLES };
        *open -= 1;
        *usual = *usual - *usual / samples + took / samples;
        // Other workers may be waiting for the place.
        self.note(|_| ());
    }
}

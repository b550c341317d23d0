//! The ways in which servers count. Times are seconds on the server's clock.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    /// Windows that begin on the clock.
    FixedOnClock,
    /// Windows that begin with their first hit.
    FixedFromFirstHit,
    /// Its reset is when the oldest hit is gone.
    SlidingLog,
    /// Its reset is when the bucket is full.
    TokenBucket,
    /// The last window's count, fading, plus this one's. Its reset is the window's end.
    SlidingCounter,
    /// A token bucket whose reset is when its next token comes.
    BucketUntilNextToken,
    /// A bucket that gets a fifth of its tokens five times a window. Its reset is the next step.
    BucketInSteps,
    /// A sliding log whose reset is when the newest hit is gone.
    LogUntilEmpty,
    /// Windows that begin with their first hit. The reset is always the window's whole length.
    FixedWithConstantReset,
    /// A sliding log whose reset is a timer of its own, which the first hit after its end starts again.
    LogWithTimer,
}

const STEPS: f64 = 5.0;

#[derive(Clone, Debug)]
pub struct Limiter {
    algorithm: Algorithm,
    limit: f64,
    window: f64,
    /// When the window began, or the bucket last drained.
    since: f64,
    used: f64,
    used_before: f64,
    hits: VecDeque<(f64, f64)>,
}

impl Limiter {
    pub fn new(algorithm: Algorithm, limit: u64, window: f64) -> Limiter {
        Limiter {
            algorithm,
            limit: limit as f64,
            window,
            since: 0.0,
            used: 0.0,
            used_before: 0.0,
            hits: VecDeque::new(),
        }
    }

    fn advance(&mut self, now: f64) {
        match self.algorithm {
            Algorithm::FixedFromFirstHit | Algorithm::FixedWithConstantReset
                if now >= self.since + self.window =>
            {
                (self.since, self.used) = (now, 0.0)
            }
            Algorithm::FixedOnClock | Algorithm::SlidingCounter
                if now >= self.since + self.window =>
            {
                self.used_before = if now < self.since + 2.0 * self.window {
                    self.used
                } else {
                    0.0
                };
                (self.since, self.used) = ((now / self.window).floor() * self.window, 0.0);
            }
            Algorithm::SlidingLog | Algorithm::LogUntilEmpty | Algorithm::LogWithTimer => {
                if now >= self.since + self.window {
                    self.since = now;
                }
                while let Some((_, cost)) =
                    self.hits.front().filter(|(at, _)| at + self.window <= now)
                {
                    self.used -= cost;
                    self.hits.pop_front();
                }
            }
            Algorithm::BucketInSteps => {
                let step = self.window / STEPS;
                let steps = ((now - self.since) / step).floor();
                self.since += steps * step;
                self.used = (self.used - steps * self.limit / STEPS).max(0.0);
            }
            Algorithm::TokenBucket | Algorithm::BucketUntilNextToken => {
                (self.since, self.used) = (
                    now,
                    (self.used - (now - self.since) * self.limit / self.window).max(0.0),
                );
            }
            _ => {}
        }
    }

    pub fn remaining(&self, now: f64) -> f64 {
        let is_fading = self.algorithm == Algorithm::SlidingCounter;
        let fading = if is_fading {
            self.used_before * (1.0 - (now - self.since) / self.window)
        } else {
            0.0
        };
        (self.limit - self.used - fading + 1e-6).max(0.0)
    }

    /// Counts a hit if it fits.
    pub fn hit(&mut self, now: f64, cost: f64) -> bool {
        self.advance(now);
        let fits = self.remaining(now) >= cost;
        // A free call is not in the log, or its expiry would be stated as a reset that brings nothing.
        if fits && cost > 0.0 {
            self.used += cost;
            self.hits.push_back((now, cost));
        }
        fits
    }

    /// Says how long it is until a hit would fit, unless it does now.
    pub fn check(&mut self, now: f64, cost: f64) -> Result<(), f64> {
        self.advance(now);
        if self.remaining(now) >= cost {
            Ok(())
        } else {
            Err(self.retry_in(now, cost))
        }
    }

    /// Puts tokens back into a bucket.
    pub fn give_back(&mut self, now: f64, tokens: f64) {
        self.advance(now);
        self.used = (self.used - tokens).max(0.0);
    }

    /// What has been counted since `time`.
    pub fn spent_since(&self, time: f64) -> f64 {
        let start = if matches!(
            self.algorithm,
            Algorithm::SlidingLog | Algorithm::TokenBucket
        ) {
            0.0
        } else {
            self.since
        };
        self.hits
            .iter()
            .rev()
            .take_while(|(at, _)| *at > time && *at >= start)
            .map(|(_, cost)| cost)
            .sum()
    }

    pub fn reset_in(&self, now: f64) -> f64 {
        match self.algorithm {
            Algorithm::SlidingLog => self
                .hits
                .front()
                .map_or(0.0, |(at, _)| at + self.window - now),
            Algorithm::TokenBucket => self.used * self.window / self.limit,
            Algorithm::BucketUntilNextToken => {
                (1.0 - self.remaining(now).fract()) * self.window / self.limit
            }
            Algorithm::BucketInSteps => self.since + self.window / STEPS - now,
            Algorithm::LogUntilEmpty => self
                .hits
                .back()
                .map_or(0.0, |(at, _)| at + self.window - now),
            Algorithm::FixedWithConstantReset => self.window,
            _ => self.since + self.window - now,
        }
    }

    /// The time until a hit that was just refused could fit.
    pub fn retry_in(&self, now: f64, cost: f64) -> f64 {
        let lacking = cost - self.remaining(now);
        match self.algorithm {
            Algorithm::TokenBucket | Algorithm::BucketUntilNextToken => {
                lacking * self.window / self.limit
            }
            Algorithm::LogUntilEmpty | Algorithm::LogWithTimer => self
                .hits
                .front()
                .map_or(0.0, |(at, _)| at + self.window - now),
            Algorithm::FixedWithConstantReset => self.since + self.window - now,
            Algorithm::SlidingCounter if self.used + cost <= self.limit => {
                lacking * self.window / self.used_before
            }
            Algorithm::SlidingCounter => {
                self.reset_in(now) + (self.used + cost - self.limit) * self.window / self.used
            }
            _ => self.reset_in(now),
        }
    }
}

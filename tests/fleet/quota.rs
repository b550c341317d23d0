//! The host's own limit.

use std::time::Duration;

use http::Response;

/// So many units in a window.
#[derive(Clone, Copy, Debug)]
pub enum Quota {
    None,
    /// A window that begins with its first call, and one of which the host says nothing.
    Stated(u64, Duration),
    Silent(u64, Duration),
}

/// When each spent unit comes back, in order.
#[derive(Debug, Default)]
pub struct Count {
    returns: Vec<Duration>,
    /// What was spent of the first window before the fleet began.
    spent_before: u64,
}

impl Count {
    pub fn with_spent(spent_before: u64) -> Count {
        Count {
            returns: Vec::new(),
            spent_before,
        }
    }

    /// The quota's limit is multiplied by `scale`.
    pub fn answer(&mut self, quota: Quota, scale: u64, cost: u64, now: Duration) -> Response<()> {
        let (limit, window) = match quota {
            Quota::None => return Response::new(()),
            Quota::Stated(limit, window) | Quota::Silent(limit, window) => (limit * scale, window),
        };
        self.returns
            .drain(..self.returns.partition_point(|at| *at <= now));
        let before = if now < window { self.spent_before } else { 0 };
        let left = limit - before - self.returns.len() as u64;
        let spent = if cost <= left { cost } else { 0 };
        for _ in 0..spent {
            let last = self.returns.last().copied();
            self.returns.push(last.unwrap_or(now + window));
        }

        let reset = self
            .returns
            .first()
            .map_or(0.0, |at| (*at - now).as_secs_f64().ceil());
        let mut response = Response::builder();
        if spent == 0 {
            response = response
                .status(429)
                .header("retry-after", reset.to_string());
        }
        if !matches!(quota, Quota::Silent(..)) {
            let remaining = left - spent;
            response = response.header(
                "ratelimit",
                format!("limit={limit}, remaining={remaining}, reset={reset}"),
            );
        }
        response.body(()).unwrap()
    }
}

//! How long a call is expected to wait when several endpoints work off one queue together.

use std::time::Duration;

use super::{Choice, Failover};
use crate::{Error, ExpectedWait};

impl Failover {
    /// `None` if the call need not wait. If all endpoints would fail it, this gives the error that passes soonest.
    pub fn expected_wait(&self) -> Result<Option<ExpectedWait>, Error> {
        let now = self.now();
        let (mut open, mut errors) = (Vec::new(), Vec::new());
        for choice in &self.choices {
            let closed = choice
                .closure(now)
                .map(|closure| Err(closure.error.clone()));
            match closed.unwrap_or_else(|| choice.upstream.admission.expected_wait()) {
                Ok(wait) => open.push((choice, wait)),
                Err(error) => errors.push(error),
            }
        }
        if open.is_empty() {
            let soonest = errors
                .into_iter()
                .min_by_key(|error| error.retry_in().unwrap_or(Duration::MAX));
            return soonest.map_or(Ok(None), Err);
        }
        if open.iter().any(|(choice, _)| self.is_sound(choice, now)) {
            open.retain(|(choice, _)| self.is_sound(choice, now));
        }
        let waits = open.into_iter().map(|(choice, wait)| Some((choice, wait?)));
        Ok(waits.collect::<Option<_>>().and_then(together))
    }
}

/// Each wait is as if its endpoint had to take all the calls ahead. An endpoint is taken to work them off evenly, from
/// when it can take the first until the end of that wait. The result is when all endpoints together have done so.
fn together(waits: Vec<(&Choice, ExpectedWait)>) -> Option<ExpectedWait> {
    let mut spans: Vec<_> = waits
        .iter()
        .map(|(choice, wait)| [choice.upstream.admission.wait_at_front(), wait.duration()])
        .filter(|[start, end]| start < end)
        .collect();
    spans.sort_unstable();
    // By the time `t`, the endpoints so far have taken `t * speed - late` of the calls, as a share.
    let (mut speed, mut late, mut done) = (0.0, 0.0, f64::INFINITY);
    for [start, end] in spans
        .into_iter()
        .map(|span| span.map(|time| time.as_secs_f64()))
    {
        if start < done {
            speed += 1.0 / (end - start);
            late += start / (end - start);
            done = (1.0 + late) / speed;
        }
    }
    let shortest = waits
        .into_iter()
        .map(|(_, wait)| wait)
        .min_by_key(ExpectedWait::duration)?;
    Some(shortest.cut_to(Duration::try_from_secs_f64(done).unwrap_or(Duration::MAX)))
}

//! How long refusals and faults make calls wait.

use std::time::Duration;

use super::{call::Call, rules::Rules, wait::Denial};
use crate::base::{Time, scale};

const MAX_JITTER: Duration = Duration::from_secs(1);

/// Fails an impatient call that a hold would keep for longer than `max_pause`.
pub(crate) fn check_pause(
    until: Time,
    call: &Call,
    rules: &Rules,
    now: Time,
) -> Result<(), Denial> {
    let is_long = until > now && until - now > rules.max_pause;
    if is_long && !call.bulk {
        Err(Denial::Held { left: until - now })
    } else {
        Ok(())
    }
}

/// The policy's backoff after `nth` setbacks in a row.
pub(crate) fn backoff(nth: u32, rules: &Rules) -> Duration {
    let doublings = nth.clamp(1, u32::BITS) - 1;
    rules
        .first_backoff
        .saturating_mul(1 << doublings)
        .min(rules.max_backoff)
}

/// The wait after the `nth` refusal in a row, before jitter.
pub(crate) fn hold_length(stated: Option<Duration>, nth: u32, rules: &Rules) -> Duration {
    let length = match stated.map(|stated| stated.min(rules.max_hold)) {
        Some(stated) if nth < 2 => stated,
        stated => backoff(nth, rules).max(stated.unwrap_or_default()),
    };
    length.max(rules.min_hold)
}

/// Jitter never carries a hold past `max_pause` or `max_hold`, where it would change what calls do.
pub(crate) fn with_jitter(length: Duration, jitter: f64, rules: &Rules) -> Duration {
    let bounds = [rules.max_pause, rules.max_hold]
        .into_iter()
        .filter(|bound| *bound >= length);
    bounds.fold(
        length.saturating_add(scale((length / 10).min(MAX_JITTER), jitter)),
        Duration::min,
    )
}

/// The wait after a call's `nth` error: from half of the policy's backoff to all of it, by `jitter`, a random
/// fraction. Calls that failed together so come back apart.
pub(crate) fn backoff_after_error(nth: u32, jitter: f64, rules: &Rules) -> Duration {
    scale(backoff(nth, rules), (1.0 + jitter) / 2.0)
}

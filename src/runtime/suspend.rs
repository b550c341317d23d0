//! The time that the machine has spent asleep.
//!
//! On Linux and macOS, Tokio's clock stands still while the machine sleeps, but a server's does not.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use tokio::time::Instant;

use crate::base::Time;

/// A thread asks the system at most this often, so that calls do not pay for it.
const ASK_EVERY: Duration = Duration::from_millis(100);

/// Whole seconds, so that the noise between two readings of a clock never counts.
static SECONDS_ASLEEP: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static LAST_ASKED: Cell<Time> = const { Cell::new(Time::PAST) };
}

/// How long the machine has slept since this was first called. `now` is the present on any clock that runs while it is awake.
#[inline]
pub(super) fn time_asleep(now: Time) -> Duration {
    let asked = LAST_ASKED.get();
    if !(asked..asked + ASK_EVERY).contains(&now) {
        LAST_ASKED.set(now);
        if is_real_time() {
            SECONDS_ASLEEP.fetch_max(ask_system().as_secs(), Ordering::Relaxed);
        }
    }
    Duration::from_secs(SECONDS_ASLEEP.load(Ordering::Relaxed))
}

/// Whether Tokio's clock follows the system's, as it does unless a test has paused it.
pub(crate) fn is_real_time() -> bool {
    let (before, now) = (std::time::Instant::now(), Instant::now().into_std());
    (before..=std::time::Instant::now()).contains(&now)
}

/// The time on a clock that runs during sleep, less that on the standard library's, which does not.
#[cfg(unix)]
fn ask_system() -> Duration {
    use std::{sync::LazyLock, time::Instant};

    use nix::time::ClockId;

    #[cfg(any(target_os = "linux", target_os = "android"))]
    const CLOCK: ClockId = ClockId::CLOCK_BOOTTIME;
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    const CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;

    // The order of the readings makes a delay between them shorten the result, and never lengthen it.
    static START: LazyLock<(Instant, nix::Result<Duration>)> =
        LazyLock::new(|| (Instant::now(), CLOCK.now().map(Duration::from)));
    match (START.1, CLOCK.now().map(Duration::from)) {
        (Ok(start), Ok(now)) => now.saturating_sub(start).saturating_sub(START.0.elapsed()),
        _ => Duration::ZERO,
    }
}

/// On Windows the standard library's clock runs during sleep.
#[cfg(not(unix))]
fn ask_system() -> Duration {
    Duration::ZERO
}

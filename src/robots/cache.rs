//! The rules of each origin, fetched once and kept for a day.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;

use super::{rules::Rules, turns::Turns};
use crate::{BoxError, error::robots::Cause, lock};

const KEEP: Duration = Duration::from_secs(24 * 3_600);
const RETRY: Duration = Duration::from_secs(60);
/// Past this, the half that was used longest ago is forgotten, and fetched again if need be.
const MAX_ORIGINS: usize = 10_000;

type Fetched = Result<Arc<Rules>, Cause>;

/// A scheme and a host, which have one robots.txt.
#[derive(Debug, Default)]
pub(super) struct Origin {
    /// With the time at which it expires. It is locked during a fetch, so that the origin's other calls wait for that.
    fetched: tokio::sync::Mutex<Option<(Instant, Fetched)>>,
    /// The last `Crawl-delay` and when it was fetched, which can be read during a fetch too.
    delay: Mutex<Option<(Instant, Duration)>>,
    pub turns: Turns,
}

impl Origin {
    /// Runs `fetch` only if the rules are not known, or have expired.
    pub async fn rules(&self, fetch: impl Future<Output = Result<Rules, BoxError>>) -> Fetched {
        let mut slot = self.fetched.lock().await;
        if let Some((_, fetched)) = slot.as_ref().filter(|(expiry, _)| Instant::now() < *expiry) {
            return fetched.clone();
        }
        let (keep, fetched) = match (fetch.await, slot.take()) {
            (Ok(rules), _) => (KEEP, Ok(Arc::new(rules))),
            (Err(_), Some((_, Ok(last)))) => (RETRY, Ok(last)),
            (Err(cause), _) => (RETRY, Err(cause.into())),
        };
        if let Ok(rules) = &fetched {
            *lock(&self.delay) = Some((Instant::now(), rules.crawl_delay()));
        }
        slot.insert((Instant::now() + keep, fetched)).1.clone()
    }
}

#[derive(Debug, Default)]
pub(super) struct Cache(Mutex<Origins>);

#[derive(Debug, Default)]
struct Origins {
    /// Each origin, with the value of `look_ups` when it was last used.
    slots: HashMap<String, (u64, Arc<Origin>)>,
    look_ups: u64,
    sweep_at: usize,
}

impl Cache {
    pub fn origin(&self, name: &str) -> Arc<Origin> {
        lock(&self.0).slot(name)
    }

    /// An origin's last `Crawl-delay`. It outlasts the rules by a day, since calls that they let pass may still be queued.
    pub fn known_delay(&self, name: &str) -> Option<Duration> {
        let origins = lock(&self.0);
        let (_, origin) = origins.slots.get(name)?;
        let (fetched, delay) = (*lock(&origin.delay))?;
        (fetched.elapsed() < 2 * KEEP).then_some(delay)
    }
}

impl Origins {
    fn slot(&mut self, origin: &str) -> Arc<Origin> {
        if self.slots.len() >= self.sweep_at.max(MAX_ORIGINS) {
            let mut uses: Vec<u64> = self.slots.values().map(|(used, _)| *used).collect();
            let middle = *uses.select_nth_unstable(self.slots.len() / 2).1;
            self.slots
                .retain(|_, (used, slot)| *used > middle || Arc::strong_count(slot) > 1);
            self.sweep_at = self.slots.len() * 2;
        }
        self.look_ups += 1;
        let (used, slot) = self.slots.entry(origin.to_owned()).or_default();
        *used = self.look_ups;
        slot.clone()
    }
}

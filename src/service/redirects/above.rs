//! Redirects that are followed above the layer, where each hop comes as a call of its own.
//!
//! A redirect with `Retry-After` asks the client to wait before the next hop (RFC 9110, section 10.2.3). The layer
//! returns the redirect at once, and delays the calls for its `Location`.

use std::{
    collections::VecDeque,
    hash::BuildHasher,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use foldhash::HashMap;
use url::Url;

use crate::{lock, pace::Time, policy::host_name};

/// The most URLs that are remembered. Past it, the one that was noted first is forgotten. A client asks for the next hop
/// at once, so few entries are needed for long.
const MAX_HOPS: usize = 16_384;

/// The URLs that redirects have asked us not to call yet.
#[derive(Default)]
pub(crate) struct DelayedHops {
    /// It spares calls the lock while the table is empty, as it nearly always is.
    has_any: AtomicBool,
    table: Mutex<Table>,
}

/// URLs are kept as hashes, since they may hold secrets.
#[derive(Default)]
struct Table {
    until: HashMap<u64, Time>,
    /// The keys of `until`, in the order in which they were first noted.
    order: VecDeque<u64>,
}

impl DelayedHops {
    /// A call for `asked` was redirected to `location`, which is not to be called before `until`.
    pub fn note(&self, asked: &str, location: &str, until: Time) {
        let Ok(url) = Url::parse(asked).and_then(|asked| asked.join(location)) else {
            return;
        };
        let mut table = lock(&self.table);
        let key = table.key(&url);
        if table.until.insert(key, until).is_none() {
            table.order.push_back(key);
        }
        if table.order.len() > MAX_HOPS {
            table.forget_first();
        }
        self.has_any.store(true, Ordering::Release);
    }

    pub fn is_empty(&self) -> bool {
        !self.has_any.load(Ordering::Acquire)
    }

    /// How long a call for `url` must wait.
    pub fn delay(&self, url: &str, now: Time) -> Option<Duration> {
        let url = Url::parse(url).ok()?;
        let mut table = lock(&self.table);
        while (table.order.front()).is_some_and(|first| table.until[first] <= now) {
            table.forget_first();
        }
        self.has_any
            .store(!table.order.is_empty(), Ordering::Release);
        let until = *table.until.get(&table.key(&url))?;
        (until > now).then(|| until - now)
    }
}

impl Table {
    fn key(&self, url: &Url) -> u64 {
        let host = host_name::normalize(Some(url.scheme()), url.authority());
        self.until
            .hasher()
            .hash_one((host, url.path(), url.query()))
    }

    fn forget_first(&mut self) {
        if let Some(first) = self.order.pop_front() {
            self.until.remove(&first);
        }
    }
}

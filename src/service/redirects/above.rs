//! Redirects that are followed above the layer, where each hop comes as a call of its own.
//!
//! A redirect with `Retry-After` asks the client to wait before the next hop (RFC 9110, section 10.2.3). The layer
//! returns the redirect at once, and delays the next call for its `Location`. It delays no more calls than there were redirects,
//! so that one host cannot keep us from a URL of another.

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
    hops: HashMap<u64, Hop>,
    /// The keys of `hops`, in the order in which they were first noted.
    order: VecDeque<u64>,
}

#[derive(Default)]
struct Hop {
    until: Time,
    /// The redirects to it that have not been followed yet.
    awaited: u32,
}

impl DelayedHops {
    /// A call for `asked` was redirected to `location`, which is not to be called before `until`.
    pub fn note(&self, asked: &str, location: &str, until: Time) {
        let Ok(url) = Url::parse(asked).and_then(|asked| asked.join(location)) else {
            return;
        };
        let mut table = lock(&self.table);
        let key = table.key(&url);
        if !table.hops.contains_key(&key) {
            table.order.push_back(key);
        }
        let hop = table.hops.entry(key).or_default();
        hop.until = until;
        hop.awaited = hop.awaited.saturating_add(1);
        if table.order.len() > MAX_HOPS {
            table.forget_first();
        }
        self.has_any.store(true, Ordering::Release);
    }

    /// How long a call for `url` would have to wait.
    pub fn peek(
        &self,
        url: impl FnOnce() -> String,
        clock: impl FnOnce() -> Time,
    ) -> Option<Duration> {
        self.with_hop(url, clock, |_| ())
    }

    /// How long this call for `url` must wait, which is taken to be the next hop of one redirect.
    pub fn take(
        &self,
        url: impl FnOnce() -> String,
        clock: impl FnOnce() -> Time,
    ) -> Option<Duration> {
        self.with_hop(url, clock, |hop| hop.awaited -= 1)
    }

    fn with_hop(
        &self,
        url: impl FnOnce() -> String,
        clock: impl FnOnce() -> Time,
        change: impl FnOnce(&mut Hop),
    ) -> Option<Duration> {
        if !self.has_any.load(Ordering::Acquire) {
            return None;
        }
        let (url, now) = (Url::parse(&url()).ok()?, clock());
        let is_due = |hop: &Hop| hop.awaited > 0 && hop.until > now;
        let mut table = lock(&self.table);
        while (table.order.front()).is_some_and(|first| !is_due(&table.hops[first])) {
            table.forget_first();
        }
        self.has_any
            .store(!table.order.is_empty(), Ordering::Release);
        let key = table.key(&url);
        let hop = table.hops.get_mut(&key).filter(|hop| is_due(hop))?;
        change(hop);
        Some(hop.until - now)
    }
}

impl Table {
    fn key(&self, url: &Url) -> u64 {
        let host = host_name::normalize(Some(url.scheme()), url.authority());
        self.hops.hasher().hash_one((host, url.path(), url.query()))
    }

    fn forget_first(&mut self) {
        if let Some(first) = self.order.pop_front() {
            self.hops.remove(&first);
        }
    }
}

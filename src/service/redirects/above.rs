//! Redirects that are followed above the layer, where each hop comes as a call of its own.
//!
//! Two kinds of redirect bind the next hop. One with `Retry-After` asks the client to wait before it (RFC 9110, section
//! 10.2.3). One from an endpoint of a failover means the very URL that it names, so the hop must not move to another endpoint.
//!
//! The layer returns the redirect at once, and takes the next call for its `Location` to be that hop. It binds no more calls
//! than there were redirects, so that one host cannot keep us from a URL of another.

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
use http::{HeaderMap, header};
use url::Url;

use super::sent::Sent;
use crate::{RequestView, base::Time, lock, policy::host_name, runtime::Hosts};

/// The most URLs that are remembered. Past it, the one that was noted first is forgotten.
const MAX_URLS: usize = 16_384;
/// A client asks for the next hop at once, or when its wait is over. One that has not by this much later never will.
const KEPT: Duration = Duration::from_secs(60);

/// A response that redirects, and is about to go to the caller.
pub(in crate::service) struct Redirect<'a> {
    pub sent: Sent<'a>,
    /// The position in its failover of the endpoint that gave it, if one did.
    pub from_endpoint: Option<usize>,
    /// Its `Retry-After`.
    pub wait: Duration,
}

impl Redirect<'_> {
    /// `headers` are the response's.
    pub fn bind_next_hop(self, headers: &mut HeaderMap, next_hops: &NextHops, now: Time) {
        let Redirect {
            sent,
            from_endpoint,
            wait,
        } = self;
        let is_binding = !wait.is_zero() || from_endpoint.is_some();
        let Some(stated) = headers.get_mut(header::LOCATION).filter(|_| is_binding) else {
            return;
        };
        let Some(Ok(location)) = sent
            .url()
            .map(|url| url.join(&String::from_utf8_lossy(stated.as_bytes())))
        else {
            return;
        };
        // The caller does not know which endpoint answered, and would resolve a relative `Location` against another URL.
        if let (Some(_), Ok(absolute)) = (from_endpoint, location.as_str().parse()) {
            *stated = absolute;
        }
        let not_before = now + wait;
        next_hops.note(
            &location,
            NextHop {
                not_before,
                from_endpoint,
            },
        );
    }
}

/// What a redirect asks of the call that follows it.
#[derive(Clone, Copy)]
pub(crate) struct NextHop {
    pub not_before: Time,
    /// The position in its failover of the endpoint that redirected, if one did.
    pub from_endpoint: Option<usize>,
}

/// The redirects that have not been followed yet.
#[derive(Default)]
pub(crate) struct NextHops {
    /// It spares calls the lock while the table is empty, as it nearly always is.
    has_any: AtomicBool,
    table: Mutex<Table>,
}

/// URLs are kept as hashes, since they may hold secrets.
#[derive(Default)]
struct Table {
    by_url: HashMap<u64, Awaited>,
    /// The keys of `by_url`, in the order in which they were first noted.
    order: VecDeque<u64>,
}

struct Awaited {
    /// What the latest redirect to the URL asked for.
    hop: NextHop,
    /// How many redirects to the URL have not been followed yet.
    calls: u32,
}

impl Awaited {
    fn is_current(&self, now: Time) -> bool {
        self.calls > 0 && now < self.hop.not_before + KEPT
    }
}

impl NextHops {
    /// A call was redirected to `location`.
    fn note(&self, location: &Url, hop: NextHop) {
        let mut table = lock(&self.table);
        let key = table.key(location);
        let earlier = table.by_url.get(&key).map(|awaited| awaited.calls);
        let calls = earlier.unwrap_or(0).saturating_add(1);
        table.by_url.insert(key, Awaited { hop, calls });
        if earlier.is_none() {
            table.order.push_back(key);
        }
        if table.order.len() > MAX_URLS {
            table.forget_first();
        }
        self.has_any.store(true, Ordering::Release);
    }

    /// The hop that this request would be taken for.
    pub fn peek(&self, request: &RequestView<'_>, hosts: &Hosts) -> Option<NextHop> {
        self.find(request, hosts, false)
    }

    /// The hop that this request is, which is then no longer awaited.
    pub fn take(&self, request: &RequestView<'_>, hosts: &Hosts) -> Option<NextHop> {
        self.find(request, hosts, true)
    }

    #[inline]
    fn find(&self, request: &RequestView<'_>, hosts: &Hosts, is_taken: bool) -> Option<NextHop> {
        if !self.has_any.load(Ordering::Acquire) {
            return None;
        }
        let url = Sent::Request(*request).url()?;
        let (now, mut table) = (hosts.now(), lock(&self.table));
        while (table.order.front()).is_some_and(|first| !table.by_url[first].is_current(now)) {
            table.forget_first();
        }
        self.has_any
            .store(!table.order.is_empty(), Ordering::Release);
        let key = table.key(&url);
        let awaited = table
            .by_url
            .get_mut(&key)
            .filter(|awaited| awaited.is_current(now))?;
        awaited.calls -= u32::from(is_taken);
        Some(awaited.hop)
    }
}

impl Table {
    fn key(&self, url: &Url) -> u64 {
        let host = host_name::normalize(Some(url.scheme()), url.authority());
        self.by_url
            .hasher()
            .hash_one((host, url.path(), url.query()))
    }

    fn forget_first(&mut self) {
        if let Some(first) = self.order.pop_front() {
            self.by_url.remove(&first);
        }
    }
}

//! The place that an answered call keeps until its body ends.

use std::sync::Arc;

use super::host::{Host, Locked};
use crate::{model::Permit, pacer::Stream};

/// Counts under `max_concurrency` until it is dropped, which locks the host.
pub(crate) struct OpenStream {
    host: Arc<Host>,
    stream: Stream,
}

impl OpenStream {
    pub(super) fn new(host: &mut Locked<'_>, permit: &Permit) -> OpenStream {
        host.inner.totals.streams += 1;
        OpenStream {
            host: host.host.clone(),
            stream: host.inner.pacer.start_stream(permit, host.now),
        }
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        let mut host = self.host.lock();
        host.inner.totals.streams -= 1;
        host.inner.pacer.end_stream(self.stream, host.now);
        host.dispatch();
    }
}

//! The place that an answered call keeps until its body ends.

use std::sync::Arc;

use super::{Host, Locked};
use crate::base::Time;

/// Counts under `max_concurrency` until it is dropped, which locks the host.
pub(crate) struct OpenStream {
    host: Arc<Host>,
    began: Time,
}

impl OpenStream {
    pub(super) fn new(host: &mut Locked<'_>) -> OpenStream {
        host.inner.state.on_stream_start();
        OpenStream {
            host: host.host.clone(),
            began: host.now,
        }
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        let mut host = self.host.lock();
        let took = host.now - self.began;
        host.inner.state.on_stream_end(took);
        host.dispatch();
    }
}

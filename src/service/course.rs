//! Where a call can go: one way, or any endpoint of a failover.
//!
//! A call has one `Course`. That has a `Way` for each host or endpoint that could take the call. A way has the policy's
//! terms and a `Passage`, which is the call's one or two `Place`s in that host's queues.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use http::Extensions;

use super::{failover::Failover, reading, way::Way};
use crate::{Error, ExpectedWait, RateLimitLayer, Request, RequestView};

#[allow(
    clippy::large_enum_variant,
    reason = "nearly every call is direct, and must not allocate"
)]
pub(super) enum Course {
    Direct(Way),
    Failover(Failover),
}

impl Course {
    /// How long a request would wait if it were sent now.
    pub fn expected_wait_of(
        layer: &RateLimitLayer,
        request: &RequestView<'_>,
    ) -> Result<Option<ExpectedWait>, Error> {
        let shared = &*layer.shared;
        let hop = shared.next_hops.peek(request, shared);
        let failover = match shared.endpoints.find(request.target) {
            Some(_) => Failover::of(layer, &mut sketch(request), request.extensions, hop)?,
            None => None,
        };
        let mut course = match failover {
            Some(failover) => Course::Failover(failover),
            None => Course::Direct(Way::new(layer, request, None)?),
        };
        if let Some(hop) = hop {
            course.delay(hop.not_before - shared.gate.now())?;
        }
        course.expected_wait()
    }

    /// The way of the last attempt, or of the one that has been admitted.
    pub fn way(&self) -> &Way {
        match self {
            Course::Direct(way) => way,
            Course::Failover(failover) => failover.way(),
        }
    }

    pub fn way_mut(&mut self) -> &mut Way {
        match self {
            Course::Direct(way) => way,
            Course::Failover(failover) => failover.way_mut(),
        }
    }

    /// The position in its failover of the endpoint that took the last attempt.
    pub fn endpoint(&self) -> Option<usize> {
        match self {
            Course::Direct(_) => None,
            Course::Failover(failover) => Some(failover.position()),
        }
    }

    /// Makes the call wait for this long before its first attempt, wherever that goes.
    pub fn delay(&mut self, delay: Duration) -> Result<(), Error> {
        match self {
            Course::Direct(way) => way.passage.own_mut().delay(delay),
            Course::Failover(failover) => failover
                .ways_mut()
                .try_for_each(|way| way.passage.own_mut().delay(delay)),
        }
    }

    /// Whether a policy has been replaced since the request was read.
    pub fn is_outdated(&self) -> bool {
        match self {
            Course::Direct(way) => way.passage.is_outdated(),
            Course::Failover(failover) => failover.is_outdated(),
        }
    }

    pub fn renew<R: Request>(
        &mut self,
        layer: &RateLimitLayer,
        request: &mut R,
        extensions: Option<&Extensions>,
    ) -> Result<(), Error> {
        match self {
            Course::Direct(way) => way.renew(layer, &reading::view(request, extensions), None),
            Course::Failover(failover) => failover.renew(layer, request, extensions),
        }
    }

    /// Ready once the next attempt has been admitted.
    pub fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        match self {
            Course::Direct(way) => way.poll_turn(cx),
            Course::Failover(failover) => failover.poll_turn(cx),
        }
    }

    /// Returns false if the call must wait for another turn.
    pub fn depart<R: Request>(&mut self, request: &mut R) -> bool {
        match self {
            Course::Direct(way) => way.depart(),
            Course::Failover(failover) => failover.depart(request),
        }
    }

    /// Tells a failover whether the last attempt ended in a fault.
    pub fn on_attempt_over(&mut self, is_fault: bool) {
        if let Course::Failover(failover) = self {
            failover.on_attempt_over(is_fault);
        }
    }

    /// Whether another attempt could go elsewhere than the last.
    pub fn has_other_way(&self) -> bool {
        matches!(self, Course::Failover(failover) if failover.has_other_way())
    }

    /// Whether it could go to another endpoint that is not failing.
    pub fn has_sound_way(&self) -> bool {
        matches!(self, Course::Failover(failover) if failover.has_sound_way())
    }

    /// All further attempts go the way of the last.
    pub fn stay(&mut self) {
        if let Course::Failover(failover) = self {
            failover.stay();
        }
    }

    /// Begins the wait for another attempt.
    pub fn retry(&mut self, last_way: LastWay, is_last_attempt: bool) {
        if let LastWay::OpenAfter(backoff) = last_way {
            self.way_mut().passage.own_mut().back_off(backoff);
        }
        if let Course::Failover(failover) = self {
            if let LastWay::Closed { back_in } = last_way {
                failover.give_up_chosen(back_in);
            }
            if is_last_attempt {
                failover.on_last_attempt();
            }
        }
    }

    /// How long the call is expected to wait from now, or why it would fail. `None` if it need not wait.
    pub fn expected_wait(&self) -> Result<Option<ExpectedWait>, Error> {
        match self {
            Course::Direct(way) => way.passage.expected_wait(),
            Course::Failover(failover) => failover.expected_wait(),
        }
    }
}

/// A copy of a request that can be pointed at each endpoint in turn. It has a body only if a policy could read that.
fn sketch(request: &RequestView<'_>) -> http::Request<bytes::Bytes> {
    let mut sketch = http::Request::new(request.body().unwrap_or_default());
    *sketch.method_mut() = request.method().clone();
    *sketch.uri_mut() = request.target.to_url().parse().unwrap_or_default();
    *sketch.headers_mut() = request.headers().clone();
    sketch
}

/// Whether the next attempt can go the way of the last.
#[derive(Clone, Copy)]
pub(super) enum LastWay {
    /// It can, once the call has waited alone for this long.
    OpenAfter(Duration),
    /// That would fail the call. `back_in` is when that way is worth asking again, if ever.
    Closed { back_in: Option<Duration> },
}

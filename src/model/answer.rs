//! What the rules are told about a response.

use http::StatusCode;

use super::{call::Costs, route::Route, rules::HoldCovers};
use crate::headers::Signals;

/// A response, as the rules see it.
#[derive(Clone, Debug)]
pub(crate) struct Answer {
    pub kind: AnswerKind,
    pub status: StatusCode,
    pub signals: Signals,
    /// `None` unless it has a `Date` and states a quota.
    pub dated: Option<Dated>,
    /// Which calls it holds, if it is a refusal.
    pub covers: HoldCovers,
    /// What the server says that such a call needs to be accepted.
    pub needs: Costs,
    /// The call has no attempt left after this one.
    pub is_last_attempt: bool,
    /// Its body has yet to end, and keeps the call's place under `max_concurrency` until then.
    pub is_stream: bool,
    /// The route of its last hop, if it was redirected within the host beneath the layer.
    pub redirected_to: Option<Box<Route>>,
    /// A random fraction below one.
    pub jitter: f64,
}

impl Answer {
    pub fn without_quotas(&self) -> Answer {
        let mut answer = self.clone();
        answer.signals.quotas.clear();
        answer
    }

    pub fn as_cached(&self) -> Answer {
        let mut answer = self.without_quotas();
        answer.signals.cached = true;
        answer
    }

    /// An answer that says nothing, which is all that is known of a redirect followed beneath the layer.
    #[inline]
    pub fn bare() -> Answer {
        Answer {
            kind: AnswerKind::Other,
            status: StatusCode::FOUND,
            signals: Signals::default(),
            dated: None,
            covers: HoldCovers::Host,
            needs: Costs::new(),
            is_last_attempt: false,
            is_stream: false,
            redirected_to: None,
            jitter: 0.0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AnswerKind {
    Success,
    /// A redirect or a client error: not refused, yet no proof that the host has stopped stating its quotas.
    Other,
    ServerError,
    /// Over a rate limit.
    Refused,

    /// The host is down for a time, which says nothing about its budget.
    Unavailable,
}

impl AnswerKind {
    /// Whether the host says that we call too much, as opposed to being down.
    pub fn is_over_limit(self) -> bool {
        self == AnswerKind::Refused
    }

    pub fn is_refusal(self) -> bool {
        matches!(self, AnswerKind::Refused | AnswerKind::Unavailable)
    }
}

/// How an attempt ended that has no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// It never left.
    Unsent,
    /// It left, and then its caller dropped it, or it failed for a reason on our side.
    Dropped,
    /// The network or the server failed it.
    Failed,
}

/// An answer's `Date`, and the system's clock when it arrived. Both are seconds from the Unix epoch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dated {
    pub date: u64,
    pub received: u64,
}

impl Dated {
    pub fn lag(self) -> i64 {
        self.received.wrapping_sub(self.date) as i64
    }
}

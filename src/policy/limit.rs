//! A limit written in code.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
    time::Duration,
};

use super::OfRequest;
use crate::{RequestView, base::Id, headers::Unit, model::WrittenLimit};

/// A limit that a provider publishes, for [`Policy::written`](crate::Policy::written).
///
/// ```
/// use std::time::Duration;
/// use tower_pace::{Limit, Policy};
///
/// let minute = Duration::from_secs(60);
/// let policy = Policy::new()
///     .written(Limit::new(90_000, minute).unit("tokens").source("https://example.com/limits"))
///     .written(Limit::new(80, minute).only(|request| request.method() == "POST"))
///     .written(Limit::new(20, minute).per_key(|request| request.headers().get("x-mailbox").cloned()));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Limit {
    pub(super) count: u64,
    pub(super) per: Duration,
    unit: Unit,
    pub(crate) source: Option<Arc<str>>,
    only: OfRequest<()>,
    key: OfRequest<Id>,
    pub(super) is_across_scopes: bool,
}

// Its functions would take these traits away, which it has had since its first release. It has no state of its own that a
// panic could leave half changed.
impl UnwindSafe for Limit {}
impl RefUnwindSafe for Limit {}

impl Limit {
    /// At most `count` requests in any span of `per`.
    pub fn new(count: u64, per: Duration) -> Limit {
        Limit {
            count,
            per,
            unit: Unit::REQUESTS,
            source: None,
            only: None,
            key: None,
            is_across_scopes: false,
        }
    }

    /// Counts the [`Cost`](crate::Cost) of calls in this unit instead of requests.
    pub fn unit(mut self, unit: impl AsRef<str>) -> Limit {
        self.unit = Unit::new(unit.as_ref());
        self
    }

    /// Applies the limit only to the requests that `applies` picks. Others neither count nor wait for it.
    pub fn only(
        mut self,
        applies: impl Fn(&RequestView<'_>) -> bool + Send + Sync + 'static,
    ) -> Limit {
        self.only = Some(Arc::new(move |request| applies(request).then_some(())));
        self
    }

    /// Gives each value of `key` the whole limit to itself. A request whose key is `None` is not limited. Only a
    /// hash of the key is kept.
    pub fn per_key<K: AsRef<[u8]>>(
        mut self,
        key: impl Fn(&RequestView<'_>) -> Option<K> + Send + Sync + 'static,
    ) -> Limit {
        self.key = Some(Arc::new(move |request| {
            Some(Id::exactly(key(request)?.as_ref()))
        }));
        self
    }

    /// Counts the calls of all [scopes](crate::Policy::scope_by) together. By default each scope has the whole limit.
    pub fn across_scopes(mut self) -> Limit {
        self.is_across_scopes = true;
        self
    }

    /// Where the provider publishes the limit. [`QuotaStatus::source`](crate::QuotaStatus::source) shows it.
    pub fn source(mut self, link: impl AsRef<str>) -> Limit {
        self.source = Some(link.as_ref().into());
        self
    }

    fn is_selective(&self) -> bool {
        self.only.is_some() || self.key.is_some()
    }

    fn has_terms_of(&self, other: &Limit) -> bool {
        (self.unit, self.per) == (other.unit, other.per)
    }

    /// Whether the two count the same calls over the same span, so that only the lower matters.
    pub(super) fn counts_as(&self, other: &Limit) -> bool {
        let are_for_all = !self.is_selective() && !other.is_selective();
        are_for_all && self.has_terms_of(other) && self.is_across_scopes == other.is_across_scopes
    }

    /// `earlier` are the limits that the policy has before this one. A function has no name that a store could keep,
    /// so a limit with one goes by its place among those of the same unit and span.
    pub(super) fn terms(&self, earlier: &[Limit]) -> WrittenLimit {
        let terms = WrittenLimit::new(self.unit, self.count, self.per);
        if !self.is_selective() {
            return terms;
        }
        let place = earlier
            .iter()
            .filter(|other| other.is_selective() && self.has_terms_of(other))
            .count();
        WrittenLimit {
            id: terms.id.and_number(place as u64),
            ..terms
        }
    }

    /// The account that a request is entered in, given the limit's id. `None` if the limit does not apply to it.
    pub(crate) fn account(&self, id: Id, request: &RequestView<'_>) -> Option<Id> {
        self.only.as_ref().map_or(Some(()), |only| only(request))?;
        self.key
            .as_ref()
            .map_or(Some(id), |key| Some(id.and_id(key(request)?)))
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit")
            .field("count", &self.count)
            .field("unit", &self.unit.as_str())
            .field("per", &self.per)
            .finish_non_exhaustive()
    }
}

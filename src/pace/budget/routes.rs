//! Which route draws on which quotas.

use crate::{headers::Id, pace::Time};

/// Past this, the oldest of the routes that draw on the commonest quotas is forgotten.
const MAX_ROUTES: usize = 256;

/// A set of the budget's meters, one bit each by position.
pub(super) type Meters = u64;

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Routes {
    list: Vec<Route>,
    /// What a route that has not been answered yet is charged to.
    pub commonest: Meters,
    /// Routes are known to differ, so each new one needs a scout.
    pub differ: bool,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Route {
    pub id: Id,
    /// `None` until its scout is answered.
    pub meters: Option<Meters>,
    /// When another scout may follow.
    pub next_scout: Time,
    /// Its bucket is named after it, as GitHub's `search` is, and so is no guess for other routes.
    pub is_special: bool,
}

impl Routes {
    pub fn get(&self, id: Id) -> Option<&Route> {
        self.list.iter().find(|route| route.id == id)
    }

    pub fn entry(&mut self, id: Id) -> &mut Route {
        let at = self
            .list
            .iter()
            .position(|route| route.id == id)
            .unwrap_or_else(|| {
                if self.list.len() >= MAX_ROUTES {
                    let is_ordinary =
                        |route: &Route| route.meters.is_none_or(|meters| meters == self.commonest);
                    self.list
                        .remove(self.list.iter().position(is_ordinary).unwrap_or(0));
                }
                self.list.push(Route {
                    id,
                    meters: None,
                    next_scout: Time::PAST,
                    is_special: false,
                });
                self.list.len() - 1
            });
        &mut self.list[at]
    }

    pub fn set(&mut self, id: Id, meters: Meters, is_special: bool) {
        let route = self.entry(id);
        let was_new = route.meters.replace(meters).is_none();
        route.is_special = is_special;
        if !(was_new && meters == self.commonest) {
            self.recount();
        }
    }

    /// Drops the meter at `at`, whose place the one at `moved` takes.
    pub fn on_meter_removed(&mut self, at: usize, moved: usize) {
        for meters in self
            .list
            .iter_mut()
            .filter_map(|route| route.meters.as_mut())
        {
            let had_moved = at != moved && *meters & 1 << moved != 0;
            *meters = *meters & !(1 << at | 1 << moved) | Meters::from(had_moved) << at;
        }
        self.recount();
    }

    #[cfg(any(feature = "file", feature = "redis"))]
    pub fn iter(&self) -> impl Iterator<Item = &Route> {
        self.list.iter()
    }

    fn recount(&mut self) {
        let mut counts: Vec<(Meters, u32)> = Vec::new();
        for route in &self.list {
            let Some(meters) = route.meters else { continue };
            let at = counts
                .iter()
                .position(|(known, _)| *known == meters)
                .unwrap_or_else(|| {
                    counts.push((meters, 0));
                    counts.len() - 1
                });
            counts[at].1 += u32::from(!route.is_special && meters != 0);
        }
        self.differ |= counts.len() > 1;
        let candidates = counts.into_iter().rev().filter(|(_, count)| *count > 0);
        self.commonest = candidates
            .max_by_key(|(_, count)| *count)
            .map_or(0, |(meters, _)| meters);
    }
}

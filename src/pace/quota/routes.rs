//! Which route draws on which quotas.

use crate::{headers::Id, pace::guess::Scouts};

/// Past this, the oldest of the routes that draw on the commonest quotas is forgotten.
const MAX_ROUTES: usize = 256;

/// A set of the budget's meters, one bit each by position.
pub(super) type Meters = u64;

#[derive(Clone, Debug, Default)]
pub(super) struct Routes {
    list: Vec<Route>,
    /// What a route that has not been answered yet is charged to.
    commonest: Meters,
    /// Routes are known to differ, so each new one needs a scout.
    differ: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub id: Id,
    /// `None` until its scout is answered.
    pub meters: Option<Meters>,
    pub scouts: Scouts,
    /// Its bucket is named after it, as GitHub's `search` is, and so is no guess for other routes.
    pub is_special: bool,
}

impl Routes {
    /// The quotas that a route's answers state, if it has been answered.
    pub fn known(&self, id: Id) -> Option<Meters> {
        self.get(id)?.meters
    }

    /// The quotas that a call is charged to, and the route's scouts if it needs them.
    pub fn look_up(&self, id: Id) -> (Meters, Option<Scouts>) {
        match self.get(id) {
            Some(Route {
                meters: Some(meters),
                ..
            }) => (*meters, None),
            unanswered => (
                self.commonest,
                self.differ
                    .then(|| unanswered.map(|route| route.scouts).unwrap_or_default()),
            ),
        }
    }

    pub fn differ(&self) -> bool {
        self.differ
    }

    /// From now on each new route needs a scout.
    pub fn set_differ(&mut self) {
        self.differ = true;
    }

    pub fn scouts(&mut self, id: Id) -> &mut Scouts {
        &mut self.entry(id).scouts
    }

    /// A call on this route ended without showing what the route draws on.
    pub fn on_no_news(&mut self, id: Id, seq: u64) {
        if let Some(route) = self.list.iter_mut().find(|route| route.id == id) {
            route.scouts.on_no_news(seq);
        }
    }

    /// Takes a route to be like most others from now on.
    pub fn set_ordinary(&mut self, id: Id) {
        self.set(id, self.commonest, false);
    }

    pub fn restored(routes: impl Iterator<Item = Route>, differ: bool) -> Routes {
        let mut routes = Routes {
            list: routes.take(MAX_ROUTES).collect(),
            commonest: 0,
            differ,
        };
        routes.recount();
        routes
    }

    fn get(&self, id: Id) -> Option<&Route> {
        self.list.iter().find(|route| route.id == id)
    }

    fn entry(&mut self, id: Id) -> &mut Route {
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
                    scouts: Scouts::default(),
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

//! Takes a fleet's news to and from the meters, routes and barriers.

use smallvec::SmallVec;

use super::{Budget, meter::Meter};
use crate::{
    base::{Id, Mark, Time},
    model::{Call, Charge, Context, Need, News, Part, Take, snapshot},
};

impl Charge {
    pub(crate) fn part_and_cost(&self) -> (Part, i64) {
        (Part::Quota(self.meter), self.cost)
    }
}

impl Budget {
    pub fn join_fleet(&mut self) {
        self.meters.keep_changes();
        self.routes.keep_changes();
        self.barriers.keep_changes();
    }

    pub fn take_news(&mut self, news: &mut News, total: impl Fn(Id) -> i64) {
        for id in self.meters.take_changed() {
            let meter = self.meters.get_for_others(id);
            news.quotas
                .extend(meter.map(|meter| meter.take_news(total(id))));
        }
        (news.routes, news.routes_differ) = self.routes.take_news();
        news.barriers = self.barriers.take_news();
    }

    pub fn own_charges(&self) -> Vec<(Id, i64)> {
        let charges = self
            .meters
            .iter()
            .map(|meter| (meter.id(), meter.own_in_flight()));
        charges.filter(|(_, cost)| *cost > 0).collect()
    }

    pub fn on_rejoin(&mut self) {
        self.meters.iter_mut().for_each(Meter::on_rejoin);
    }

    /// Adds what a call that may go needs of its quotas and barrier. Returns whether it has a budget.
    pub fn add_needs(
        &self,
        call: &Call,
        context: Context<'_>,
        needs: &mut SmallVec<[Need; 4]>,
    ) -> bool {
        let (route, lookup) = (&call.route, self.routes.look_up(&call.route));
        let meters = self.drawn(lookup, route);
        needs.extend(meters.filter_map(|meter| meter.need(call, context)));
        self.has_budget(lookup, route, context.now)
    }

    pub fn on_own_bid(&mut self, takes: &[Take], at: Time) {
        for take in takes {
            match take.part {
                Part::Quota(id) => {
                    if let Some(meter) = self.meters.get_mut(id) {
                        meter.on_own_bid(take.amount, at);
                    }
                }
                // If the scout does not go after all, the others must hear that it is not out.
                Part::Barrier(id) => self.barriers.note_change(id),
                Part::Host | Part::Account(..) => {}
            }
        }
    }

    /// Whether calls were charged otherwise than their bid said.
    pub fn has_untold_charges(&mut self) -> bool {
        let changed: SmallVec<[Id; 4]> = self.meters.changed().collect();
        let is_untold = |id| {
            self.meters
                .get_for_others(id)
                .is_some_and(|meter| meter.untold() != 0)
        };
        changed.into_iter().any(is_untold)
    }

    pub fn hear_bid(&mut self, takes: &[Take], first_seq: u64, context: Context<'_>) {
        for take in takes {
            match take.part {
                Part::Quota(id) => {
                    if let Some(meter) = self.meters.get_for_others(id) {
                        meter.hear_bid(take.amount, take.calls, first_seq, context);
                    }
                }
                Part::Barrier(id) => self.barriers.on_send(id, first_seq, context),
                Part::Host | Part::Account(..) => {}
            }
        }
    }

    /// Returns whether our `own_in_flight` calls were charged to a quota that is new to us.
    pub fn hear(
        &mut self,
        news: &News,
        total: impl Fn(Id) -> i64,
        own_in_flight: u32,
        next: Mark,
    ) -> bool {
        let mut is_charged = false;
        for quota in &news.quotas {
            if let Some(stated) = quota
                .stated
                .as_ref()
                .filter(|stated| stated.terms.id == quota.id)
                && self.meters.get(quota.id).is_none()
            {
                let meter = Meter::heard_of(stated, own_in_flight, next);
                if meter.own_in_flight() > 0 {
                    self.last_birth = next.seq;
                    is_charged = true;
                    self.meters.insert(meter);
                } else {
                    self.meters.insert_for_others(meter);
                }
            }
            if let Some(meter) = self.meters.get_for_others(quota.id) {
                meter.hear(quota, total(quota.id), news.refused == 0, next);
            }
        }
        self.hear_tables(news, next.at);
        is_charged
    }

    pub fn hear_own(&mut self, news: &News, total: impl Fn(Id) -> i64, next: Mark) {
        for quota in &news.quotas {
            if let Some(meter) = self.meters.get_for_others(quota.id) {
                meter.hear_own(quota, total(quota.id), next);
            }
        }
        self.hear_tables(news, next.at);
    }

    /// Of two workers' words on a route or barrier the later stands, so a worker takes in its own as well.
    fn hear_tables(&mut self, news: &News, now: Time) {
        self.routes.hear(&news.routes, news.routes_differ);
        self.barriers.hear(&news.barriers, now);
    }

    pub fn take_in(&mut self, saved: &snapshot::Budget, missed: impl Fn(Id) -> i64) {
        for quota in &saved.quotas {
            let id = quota.terms.id;
            if self.meters.get(id).is_none() {
                self.meters
                    .insert_for_others(Meter::blank(quota.terms.bounded()));
            }
            if let Some(meter) = self.meters.get_for_others(id) {
                meter.take_in(quota, missed(id));
            }
        }
        self.routes.hear(&saved.routes, saved.routes_differ);
        self.barriers.take_in(&saved.barriers);
    }

    /// `charges` is in the order of its ids.
    pub fn set_others(&mut self, charges: &[(Id, i64)], next: Mark) {
        for meter in self.meters.iter_mut() {
            match charges.binary_search_by_key(&meter.id(), |(id, _)| *id) {
                Ok(index) => meter.set_others(charges[index].1, next),
                Err(_) if meter.has_others_in_flight() => meter.set_others(0, next),
                Err(_) => {}
            }
        }
    }
}

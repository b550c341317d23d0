//! A budget as the state file keeps it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Budget, MAX_METERS,
    meter::{Kind, Meter},
    positions,
    reset::Reset,
};
use crate::{
    headers::{Id, Unit},
    pace::{Time, call::amount},
};

/// Only counted quotas are kept: the others are known again from the first answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct BudgetMemory {
    quotas: Vec<QuotaMemory>,
    routes: Vec<RouteMemory>,
    routes_differ: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct QuotaMemory {
    id: Id,
    unit: String,
    limit: Option<u64>,
    /// In microseconds.
    window: Option<u64>,
    credit: u64,
    reset: Time,
    held_until: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct RouteMemory {
    id: Id,
    quotas: Vec<Id>,
    special: bool,
}

impl Budget {
    pub fn remember(&self, to_wall: impl Fn(Time) -> Time) -> BudgetMemory {
        let quotas = self
            .meters
            .iter()
            .filter(|meter| meter.kind == Kind::Counted)
            .map(|meter| QuotaMemory {
                id: meter.id,
                unit: meter.unit.as_str().to_owned(),
                limit: meter.limit.map(i64::unsigned_abs),
                window: meter.window.map(|window| window.as_micros() as u64),
                credit: meter.credit.left.unsigned_abs(),
                reset: meter
                    .reset
                    .map_or(Time::PAST, |reset| to_wall(reset.latest)),
                held_until: to_wall(meter.held_until),
            });
        let routes = self.routes.iter().filter_map(|route| {
            let quotas = positions(route.meters?)
                .map(|at| self.meters[at].id)
                .collect();
            Some(RouteMemory {
                id: route.id,
                quotas,
                special: route.is_special,
            })
        });
        BudgetMemory {
            quotas: quotas.collect(),
            routes: routes.collect(),
            routes_differ: self.routes.differ,
        }
    }

    /// A quota whose reset has passed says nothing about today.
    pub fn recall(&mut self, memory: &BudgetMemory, now: Time, from_wall: impl Fn(Time) -> Time) {
        for quota in memory.quotas.iter().take(MAX_METERS) {
            let (reset, held_until) = (from_wall(quota.reset), from_wall(quota.held_until));
            if reset.max(held_until) > now {
                let (limit, window) = (
                    quota.limit.map(|limit| amount(limit).max(1)),
                    quota.window.map(Duration::from_micros),
                );
                let mut meter =
                    Meter::unspent(quota.id, Unit::new(&quota.unit), limit, window, now);
                (meter.credit.left, meter.remaining) = (amount(quota.credit), amount(quota.credit));
                (meter.size, meter.reset, meter.held_until) = (
                    limit.unwrap_or(meter.remaining + 1),
                    Some(Reset::exactly(reset)),
                    held_until,
                );
                self.meters.push(meter);
            }
        }
        if self.meters.is_empty() {
            return;
        }
        self.routes.differ = memory.routes_differ;
        for route in &memory.routes {
            let live = self
                .meters
                .iter()
                .enumerate()
                .filter(|(_, meter)| route.quotas.contains(&meter.id));
            self.routes.set(
                route.id,
                live.fold(0, |meters, (at, _)| meters | 1 << at),
                route.special,
            );
        }
    }
}

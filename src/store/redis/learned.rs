//! What workers pass on of a scope beside its counters: which quotas there are, which routes draw on them, and the pace.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::{
    base::Time,
    model::{
        Rules,
        snapshot::{Rise, Snapshot},
    },
    store::record::{Clocks, Record},
};

/// Every worker reads the record whenever it changes, so it has only this many routes: the families that are best confirmed,
/// and those that draw on other quotas than most.
const MAX_ROUTES: usize = 256;

#[derive(Serialize, Deserialize)]
struct Learned {
    record: Record,
    rise: Option<Rise>,
}

pub(super) fn encode(mut snapshot: Snapshot, clocks: Clocks) -> Option<String> {
    let usual = snapshot
        .routes
        .iter()
        .max_by_key(|route| route.confirmations)
        .map(|route| route.draws.clone());
    (snapshot.routes).sort_by_key(|route| {
        (
            Some(&route.draws) == usual.as_ref() && route.confirmations == Some(0),
            Reverse(route.confirmations),
        )
    });
    snapshot.routes.truncate(MAX_ROUTES);
    // The counts of single routes and owners are found by their ids, and holds have counters of their own.
    let Snapshot { quotas, routes, .. } = &mut snapshot;
    quotas.retain(|quota| {
        routes
            .iter()
            .flat_map(|route| &route.draws)
            .any(|draw| draw.quota == quota.terms.id)
    });
    snapshot.held_until = Time::PAST;
    let (record, rise) = (Record::of(&snapshot, clocks), snapshot.rise);
    serde_json::to_string(&Learned { record, rise }).ok()
}

pub(super) fn decode(json: &str, rules: &Rules, clocks: Clocks) -> Option<Snapshot> {
    let Learned { record, rise } = serde_json::from_str(json).ok()?;
    Some(Snapshot {
        rise,
        ..record.snapshot(rules, clocks)
    })
}

/// Whether `ours` has something that others must know and `stored` lacks.
pub(super) fn has_more(ours: &Snapshot, stored: &Snapshot, now: Time) -> bool {
    let draws = |snapshot: &Snapshot| {
        let draws = snapshot.routes.iter().flat_map(|route| &route.draws);
        foldhash::HashSet::from_iter(draws.map(|draw| draw.quota))
    };
    let is_held_there = |gate| {
        stored
            .held_routes
            .iter()
            .any(|(other, until)| *other == gate && *until > now)
    };
    stored.routes.len() < MAX_ROUTES && !draws(ours).is_subset(&draws(stored))
        || ours
            .held_routes
            .iter()
            .any(|(gate, until)| *until > now && !is_held_there(*gate))
}

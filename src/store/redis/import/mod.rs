//! Reads what releases before 0.3 left in Redis: holds, stated quotas, spending and the pace. Their keys are never written,
//! and expire by themselves.

mod format1;
mod format2;
mod imported;

use redis::FromRedisValue;

pub(super) use self::imported::Imported;
use super::client::{Client, Fault};

/// Entries are read this many at a time. A feed had at most some thousands since its last summary.
const BATCH: u64 = 1_000;
const MAX_ENTRIES: u64 = 20_000;

async fn fields<T: FromRedisValue>(
    client: &Client,
    key: &str,
    names: &[impl AsRef<str> + Sync],
) -> Result<T, Fault> {
    let command = || {
        let mut command = redis::cmd("HMGET");
        command
            .arg(key)
            .arg(Vec::from_iter(names.iter().map(AsRef::as_ref)));
        command
    };
    redis::from_redis_value(client.send(command).await?).map_err(|_| Fault::Foreign(None))
}

/// What these keys have together. One that cannot be read is passed to `warn`, and left out.
pub(super) async fn fetch(
    client: &Client,
    keys: impl Iterator<Item = &str>,
    warn: impl Fn(&Fault),
) -> Result<Imported, Fault> {
    let mut imported = Imported::default();
    for key in keys {
        match read_key(client, key, &mut imported).await {
            Err(fault @ Fault::Foreign(_)) => warn(&fault),
            result => result?,
        }
    }
    Ok(imported)
}

async fn read_key(client: &Client, key: &str, imported: &mut Imported) -> Result<(), Fault> {
    type Bytes = Option<Vec<u8>>;
    let names = [
        "format",
        "feed_format",
        "hold",
        "reset",
        "base",
        "head",
        "summary",
        "state",
    ];
    type Head = (
        Option<u32>,
        Option<u32>,
        Option<i64>,
        Option<i64>,
        Option<u64>,
        Option<u64>,
        Bytes,
        Bytes,
    );
    let (layout, format, hold, reset, base, head, summary, state): Head =
        fields(client, key, &names).await?;
    match (layout, format) {
        (None, _) => return Ok(()),
        (Some(1), None | Some(2)) => {}
        (layout, format) => return Err(Fault::Foreign(layout.max(format))),
    }
    imported.hold_until(hold.unwrap_or(0));
    let reset = reset.unwrap_or(0);
    let read = match (summary, state) {
        (Some(summary), _) => format2::read_summary(&summary, reset, imported),
        (None, Some(state)) => format1::read(&state, imported),
        (None, None) => Some(()),
    };
    read.ok_or(Fault::Foreign(None))?;
    let first = base.unwrap_or(0).saturating_add(1);
    let last = head.unwrap_or(0).min(first.saturating_add(MAX_ENTRIES));
    for start in (first..=last).step_by(BATCH as usize) {
        let names = Vec::from_iter(
            (start..=last)
                .take(BATCH as usize)
                .map(|number| format!("e{number}")),
        );
        for entry in fields::<Vec<Bytes>>(client, key, &names)
            .await?
            .iter()
            .flatten()
        {
            format2::read_entry(entry, reset, imported).ok_or(Fault::Foreign(None))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{
        base::{Id, Time},
        model::{Rules, Scope, snapshot::Snapshot},
        store::record::Clocks,
    };

    /// Written by two workers of release 0.1. They found a pace, learned four quotas on three routes, spent under two written
    /// limits, and were held for an hour with one call still in flight.
    const FORMAT_1: &[u8] = include_bytes!("../../../../tests/formats/redis-1-busy.bin");
    const WRITTEN_AT: Time = Time::from_micros(1_798_213_716_958_000);
    /// The same state, as release 0.2 summed it up.
    const SUMMARY: &[u8] = include_bytes!("../../../../tests/formats/redis-2-summary.bin");
    /// The entry of a worker of release 0.2 that has had one answer, and bids for three more calls.
    const ENTRY: &[u8] = include_bytes!("../../../../tests/formats/redis-2-entry.bin");
    const ENTRY_STAMP: i64 = 1_800_017_734_142_522;

    /// Returns the snapshot on a clock that is an hour behind Redis's, the present on that clock, and what counts in each account.
    fn handed_over(imported: Imported, store: Time) -> (Snapshot, Time, Vec<(u64, i64)>) {
        let now = store - Duration::from_secs(3_600);
        let (snapshot, accounts) =
            imported.read(Scope::NONE, &Rules::default(), Clocks { now, store });
        let spent = accounts.iter().map(|account| {
            (
                account.per.as_secs(),
                account.spending.iter().map(|(_, amount)| amount).sum(),
            )
        });
        let mut spent = Vec::from_iter(spent);
        spent.sort_unstable();
        (snapshot, now, spent)
    }

    /// The figures are those of release 0.1's own status, taken as the sample was.
    fn assert_is_the_busy_sample(imported: Imported) {
        let (snapshot, now, spent) = handed_over(imported, WRITTEN_AT);
        let quotas = snapshot.quotas.iter().map(|quota| {
            let reset = quota.reset.map(|reset| (reset - now).as_secs() / 10);
            (
                quota.terms.unit.as_str(),
                quota.terms.size,
                quota.credit,
                reset,
                (quota.held_until - now).as_secs(),
            )
        });
        let expected = [
            ("requests", 5_000, 4_321, Some(174), 0),
            ("tokens", 90_000, 60_000, Some(0), 0),
            ("requests", 30, 0, Some(87), 870),
        ];
        assert_eq!(
            Vec::from_iter(quotas.filter(|quota| quota.3.is_some())),
            expected
        );
        assert_eq!(
            (snapshot.quotas.len(), spent),
            (4, vec![(600, 1_500), (3_600, 102)])
        );
        assert_eq!((snapshot.held_until - now).as_secs(), 3_600);
        assert_eq!(snapshot.pace.unwrap().0.as_millis(), 114);
        let draws = |name| {
            snapshot
                .routes
                .iter()
                .find(|route| route.id == Id::of(name))
                .map(|route| route.draws.len())
        };
        assert_eq!([draws("core"), draws("search")], [Some(2), Some(1)]);
    }

    #[test]
    fn format_1_opens_whole_and_is_refused_if_cut_short() {
        let mut imported = Imported::default();
        format1::read(FORMAT_1, &mut imported).unwrap();
        assert_is_the_busy_sample(imported);
        assert!(
            (0..FORMAT_1.len()).all(|length| format1::read(
                &FORMAT_1[..length],
                &mut Imported::default()
            )
            .is_none())
        );
    }

    #[test]
    fn a_summary_of_format_2_opens_whole() {
        let mut imported = Imported::default();
        format2::read_summary(SUMMARY, 0, &mut imported).unwrap();
        assert_is_the_busy_sample(imported);
    }

    #[test]
    fn an_entry_of_format_2_counts_once() {
        let (mut imported, entry) = (
            Imported::default(),
            [ENTRY_STAMP.to_string().as_bytes(), ENTRY].concat(),
        );
        (0..2).for_each(|_| format2::read_entry(&entry, 0, &mut imported).unwrap());
        let (snapshot, _, spent) = handed_over(imported, Time::from_micros(ENTRY_STAMP));
        assert_eq!((snapshot.quotas.len(), spent), (1, vec![(60, 4)]));
    }
}

//! A sample of the worlds benchmark, on virtual time.

#[allow(dead_code, reason = "the benchmarks use the rest")]
mod sim;

use sim::worlds::{Comparison, Totals};

#[test]
fn a_host_with_one_quota_or_none_is_seldom_harmed_and_loses_no_call() {
    let all = Comparison::of_all(0..300);
    let totals = Totals::of(all.iter().filter(|one| one.world.is_simple()));
    assert_eq!(totals.lost, 0);
    assert!(totals.percent_of_worlds(totals.harmed) <= 3.7, "{totals:?}");
    assert!(
        totals.percent_of_worlds(totals.harmed_together) <= 2.5,
        "{totals:?}"
    );
    assert!(totals.percent_of_calls(totals.refused) <= 0.4, "{totals:?}");
}

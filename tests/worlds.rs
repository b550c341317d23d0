//! A sample of the worlds benchmark, on virtual time. Each bound is just above what the sample measures.

#[allow(dead_code, reason = "the benchmarks use the rest")]
mod sim;

use sim::worlds::{Comparison, Tenants, Totals};

#[test]
fn few_worlds_are_harmed_and_none_loses_a_call() {
    let all = Comparison::of_all(0..300, Tenants::OneForEachJob);
    // The most that are harmed, and that are refused, in percent.
    for (is_simple, harmed, refused) in [(true, 2.5, 0.36), (false, 3.7, 0.21)] {
        let totals = Totals::of(all.iter().filter(|one| one.world.is_simple() == is_simple));
        assert_eq!(totals.lost, 0);
        assert!(
            totals.percent_of_worlds(totals.harmed) <= harmed,
            "{totals:?}"
        );
        assert!(
            totals.percent_of_calls(totals.refused) <= refused,
            "{totals:?}"
        );
    }
}

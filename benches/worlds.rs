//! Harm, lost calls and refusals against generated providers, on virtual time. Each job is a tenant of its own.
//!
//! | Command | Runs |
//! |-|-|
//! | `cargo bench --bench worlds` | The published seeds, and lists the worst worlds |
//! | `cargo bench --bench worlds -- 5000..6000` | Other seeds |
//! | `cargo bench --bench worlds -- 5123` | One world, which it describes with all its requests |
//! | `cargo bench --bench worlds -- each` | The published seeds, with a line for each, so that two commits can be compared |

#[allow(dead_code, reason = "the other benchmark uses the rest")]
#[path = "../tests/sim/mod.rs"]
mod sim;

use std::{num::ParseIntError, ops::Range};

use sim::worlds::{Comparison, Rivals, Tenants, Totals};

const PUBLISHED_SEEDS: Range<u64> = 4_000_000..4_004_000;
const WORST_LISTED: usize = 10;

fn main() -> Result<(), ParseIntError> {
    let argument = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'));
    match argument
        .as_deref()
        .map(|seeds| (seeds, seeds.split_once("..")))
    {
        None => report(PUBLISHED_SEEDS),
        Some((_, Some((first, end)))) => report(first.parse()?..end.parse()?),
        Some(("each", _)) => print_each(),
        Some((seed, None)) => replay(seed.parse()?),
    }
    Ok(())
}

fn report(seeds: Range<u64>) {
    let mut all = Comparison::of_all(seeds.clone(), Tenants::OneForEachJob);
    println!(
        "| Worlds | Count | Harmed | Worst harm | Harmed, rivals together | Worst harm | Calls | Lost | Refused | Refused without the layer |"
    );
    println!("|-|-:|-:|-:|-:|-:|-:|-:|-:|-:|");
    print_row(
        "One quota or none",
        Totals::of(all.iter().filter(|one| one.world.is_simple())),
    );
    print_row(
        "Several quotas",
        Totals::of(all.iter().filter(|one| !one.world.is_simple())),
    );
    print_row("All", Totals::of(&all));
    print_row(
        "All, without tenants",
        Totals::of(&Comparison::of_all(seeds, Tenants::None)),
    );

    let by_spreading = all.iter().filter(|one| one.is_harmed_by_spreading());
    let seeds: Vec<_> = by_spreading.map(|one| one.world.seed).collect();
    println!("\nHarmed, and not so under Pacing::Burst: {seeds:?}");

    all.retain(|one| one.harm(Rivals::Apart) > 0.0 || one.paced.lost > 0);
    all.sort_by(|a, b| {
        b.paced
            .lost
            .cmp(&a.paced.lost)
            .then(b.harm(Rivals::Apart).total_cmp(&a.harm(Rivals::Apart)))
    });
    for is_simple in [true, false] {
        println!();
        for one in all
            .iter()
            .filter(|one| one.world.is_simple() == is_simple)
            .take(WORST_LISTED)
        {
            let (world, harm, lost) = (&one.world, one.harm(Rivals::Apart), one.paced.lost);
            println!(
                "seed {}: {:?}, harmed by {harm:.0} s, {lost} lost",
                world.seed, world.sharing
            );
        }
    }
}

fn print_each() {
    for Comparison { world, paced, .. } in
        Comparison::of_all(PUBLISHED_SEEDS, Tenants::OneForEachJob)
    {
        let requests = paced.record.requests.len();
        println!(
            "seed {}: jobs {:.6?}, {requests} requests, {} lost",
            world.seed, paced.jobs, paced.lost
        );
    }
}

fn print_row(name: &str, totals: Totals) {
    let harm = |count, worst: f64| {
        format!(
            "{count} ({:.2}%) | {worst:.0} s",
            totals.percent_of_worlds(count)
        )
    };
    println!(
        "| {name} | {} | {} | {} | {} | {} | {:.2}% | {:.2}% |",
        totals.worlds,
        harm(totals.harmed, totals.worst_harm),
        harm(totals.harmed_together, totals.worst_harm_together),
        totals.calls,
        totals.lost,
        totals.percent_of_calls(totals.refused),
        totals.percent_of_calls(totals.refused_without),
    );
}

fn replay(seed: u64) {
    let comparison = Comparison::of(seed, Tenants::OneForEachJob);
    let Comparison {
        world,
        paced,
        plain,
        ..
    } = &comparison;
    println!("{world:?}");
    for (at, excess) in comparison.excess(Rivals::Apart).enumerate() {
        println!(
            "job {at}: {:.1?} s with the layer, {:.1?} s without; {excess:+.1} s against the time allowed",
            paced.jobs[at], plain.jobs[at]
        );
    }
    println!("{} lost. The requests with the layer:", paced.lost);
    for (time, route, status) in &paced.record.requests {
        println!(
            "{time:10.3} {} {}",
            world.routes[*route].name,
            status.as_u16()
        );
    }
}

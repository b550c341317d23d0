//! Refusals, lost calls and time against simulated servers, on virtual time.
//!
//! `cargo bench --bench pacing [-- NAME]`. A name runs only the grids that contain it, and lists their worst jobs.
//! `-- chart` draws `docs/pacing.svg`. `-- each` prints a line for every job, so that two commits can be compared.

mod chart;
#[allow(dead_code, reason = "the other benchmark uses the rest")]
#[path = "../../tests/sim/mod.rs"]
mod sim;

use std::collections::BTreeSet;

use sim::{Client, Scenario, Summary, grids};

type Grid = (&'static str, fn() -> Vec<Scenario>);

const GRIDS: &[Grid] = &[
    ("stated budget", grids::stated),
    ("every answer 2 to 4 s", grids::all_answers_slow),
    ("counted midway", grids::counted_midway),
    ("sliding counter", grids::sliding_counter),
    ("answers of 30 to 60 s", grids::very_slow_answers),
    ("stranger on the key", grids::stranger),
    ("lagging counter", grids::lagging_counter),
    ("lags of 0.2 and 3 s", grids::other_lags),
    ("windows of 2 to 5 s", grids::short_windows),
    ("answers under 10 ms", grids::very_quick_answers),
    ("hourly windows", grids::hourly_windows),
    ("fractional windows", grids::fractional_windows),
    ("half spent at the start", grids::half_spent),
    ("other meanings of reset", grids::other_resets),
    ("no reset", grids::no_reset),
    ("1 to 4 a second", grids::few_a_second),
    ("count alone", grids::count_only),
    ("count and window", grids::count_in_window),
    ("reset a second late", grids::late_reset),
    ("reset by a separate timer", grids::separate_timer),
    ("token costs", grids::tokens),
    ("no budget stated", grids::unstated),
    ("bare 429s, 7.5 windows", grids::short_bare_jobs),
    ("bare 429s, 30 windows", grids::longer_bare_jobs),
    ("unstated limits of 1 to 5", grids::very_low_limits),
    ("a refusal blocks for 5 s", grids::blocks),
    ("first burst of 1,000", grids::first_burst),
    ("idle hour", grids::idle_hour),
    ("2% random refusals", grids::random_refusals),
    ("2% random, no limit", grids::only_random_refusals),
    (
        "the same, with 30 other seeds each",
        grids::only_random_refusals_reseeded,
    ),
];

fn main() -> std::io::Result<()> {
    let only = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'));
    if only.as_deref() == Some("chart") {
        return std::fs::write(
            concat!(env!("CARGO_MANIFEST_DIR"), "/docs/pacing.svg"),
            chart::draw(),
        );
    }
    if only.as_deref() == Some("each") {
        GRIDS.iter().for_each(print_each);
        return Ok(());
    }
    println!(
        "| Grid | Client | Jobs | Calls | Refused | Most in a job | Lost | Median time | Worst time |"
    );
    println!("|-|-|-:|-:|-:|-:|-:|-:|-:|");
    for (name, grid) in GRIDS
        .iter()
        .filter(|(name, _)| only.as_ref().is_none_or(|only| name.contains(only)))
    {
        if only.is_some() {
            let [paced] = Summary::of(&grid(), [Client::Paced]);
            print_row(name, "tower-pace", &paced);
            print_worst(paced);
        } else {
            let [paced, plain] = Summary::of(&grid(), [Client::Paced, Client::RetryAfterOnly]);
            print_row(name, "tower-pace", &paced);
            print_row("", "Retry-After only", &plain);
        }
    }
    Ok(())
}

fn print_each((name, grid): &Grid) {
    let [mut paced] = Summary::of(&grid(), [Client::Paced]);
    paced.jobs.sort_by_key(|(.., job)| job.seed);
    for (time, refused, job) in paced.jobs {
        println!(
            "{name}, seed {}: time {time:.9}, {refused} refused",
            job.seed
        );
    }
}

fn print_row(grid: &str, client: &str, summary: &Summary) {
    let Summary {
        calls,
        refused,
        lost,
        jobs,
    } = summary;
    let most = jobs
        .iter()
        .map(|(_, refused, _)| *refused)
        .max()
        .unwrap_or(0);
    let (share, median, worst) = (summary.refused_percent(), summary.median(), summary.worst());
    println!(
        "| {grid} | {client} | {} | {calls} | {refused} ({share:.2}%) | {most} | {lost} | {median:.3} | {worst:.3} |",
        jobs.len()
    );
}

fn print_worst(Summary { mut jobs, .. }: Summary) {
    let print = |jobs: &[(f64, u64, Scenario)]| {
        for (time, refused, job) in jobs.iter().rev().take(3) {
            let Scenario {
                algorithm,
                dialect,
                limit,
                window,
                callers,
                answers,
                seed,
                ..
            } = job;
            println!(
                "  time {time:.3}, {refused} refused: {algorithm:?} {dialect:?} {limit}/{window:?}, {callers} callers, {answers:?}, seed {seed}"
            );
        }
    };
    let limits: BTreeSet<_> = jobs
        .iter()
        .map(|(.., job)| (job.limit, job.window))
        .collect();
    for (limit, window) in limits {
        let own: Vec<_> = jobs
            .iter()
            .copied()
            .filter(|(.., job)| (job.limit, job.window) == (limit, window))
            .collect();
        let slow = own.iter().filter(|(time, ..)| *time > 1.12).count();
        println!(
            "{limit} per {window:?}: {slow} of {} jobs over 1.12",
            own.len()
        );
        print(&own);
    }
    jobs.retain(|(_, refused, _)| *refused > 0);
    jobs.sort_by_key(|(_, refused, job)| refused * 10_000 / job.calls);
    println!("most refused:");
    print(&jobs);
}

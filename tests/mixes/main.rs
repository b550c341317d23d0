//! Random mixes of all features, driven through the public API on a paused clock.
//!
//! `mix` makes a story from a seed, `run` plays it against the `server`, and `checks` says what must hold whatever the
//! story is. `MIX_SEEDS=0..20000 cargo test --release --test mixes` runs other seeds, and a range of one
//! seed prints its story and its requests.

mod checks;
mod mix;
#[cfg(feature = "redis")]
#[allow(dead_code, reason = "here Redis has no faults")]
#[path = "../fleet/network.rs"]
mod network;
mod run;
mod server;

use std::{ops::Range, sync::mpsc, thread, time::Duration};

use mix::Mix;

/// A mix takes milliseconds, or seconds with Redis. One that loops inside a single poll cannot be stopped or counted, only given up on.
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(seeds) = std::env::var("MIX_SEEDS") else {
        return usual;
    };
    let (first, end) = seeds.split_once("..").expect("a range, such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

fn try_seed(seed: u64, has_store: bool, is_verbose: bool) -> Result<(), String> {
    let (tell, result) = mpsc::channel();
    thread::spawn(move || {
        let mix = Mix {
            has_store,
            ..Mix::new(seed)
        };
        if is_verbose {
            println!("{mix:#?}");
        }
        let record = run::run(&mix);
        if is_verbose {
            record
                .attempts
                .iter()
                .for_each(|attempt| println!("{attempt:?}"));
        }
        tell.send(checks::check(&mix, &record))
    });
    match result.recv_timeout(GIVE_UP_AFTER) {
        Ok(result) => result,
        Err(mpsc::RecvTimeoutError::Timeout) => Err("one poll never returned".into()),
        Err(mpsc::RecvTimeoutError::Disconnected) => Err("it panicked".into()),
    }
}

#[test]
fn no_mix_of_features_spins_hangs_or_breaks_a_promise() {
    try_seeds(seeds(0..300), false);
}

#[cfg(feature = "redis")]
#[test]
fn nor_does_one_that_goes_through_redis() {
    try_seeds(seeds(0..40), true);
}

fn try_seeds(seeds: Range<u64>, has_store: bool) {
    let (count, mut failed) = (seeds.end - seeds.start, 0);
    for seed in seeds {
        if let Err(fault) = try_seed(seed, has_store, count == 1) {
            println!("seed {seed}: {fault}");
            failed += 1;
        }
    }
    assert_eq!(failed, 0, "of {count} mixes");
}

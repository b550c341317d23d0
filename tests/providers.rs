//! Each preset's jobs against its simulated provider, on virtual time. Each bound is just above what
//! `cargo bench --bench providers --features providers` measures.
#![cfg(feature = "providers")]

#[allow(dead_code, reason = "the benchmarks use the rest")]
mod sim;

use sim::providers::{
    Client, Job, anthropic, discord, github, grpc, kubernetes, openai, shopify, slack,
};

/// The most that a task may be refused, and the seconds that it and its slowest call may take.
struct Bounds(u64, f64, f64);

#[track_caller]
fn check<const TASKS: usize>(job: Job, bounds: [Bounds; TASKS]) {
    let tasks = job.run(Client::Preset, 0);
    assert_eq!(tasks.len(), TASKS);
    for (task, Bounds(refused, time, slowest_call)) in tasks.iter().zip(bounds) {
        let is_quick =
            task.time.as_secs_f64() <= time && task.slowest_call.as_secs_f64() <= slowest_call;
        assert!(
            task.lost == 0 && task.refused <= refused && is_quick,
            "{task:?}"
        );
    }
}

#[test]
fn githubs_resources_and_secondary_limits_are_kept_apart() {
    check(
        github::sync(),
        [
            Bounds(0, 7_400.0, 3_310.0),
            Bounds(0, 378.0, 63.0),
            Bounds(0, 10.0, 0.5),
        ],
    );
    check(github::dear_queries(), [Bounds(0, 10_900.0, 3_610.0)]);
    check(
        github::comments(),
        [Bounds(0, 184.0, 61.0), Bounds(0, 200.0, 0.3)],
    );
}

#[test]
fn openais_models_do_not_block_each_other() {
    check(
        openai::two_models(),
        [Bounds(0, 560.0, 25.0), Bounds(0, 560.0, 135.0)],
    );
}

#[test]
fn anthropics_529s_back_off_alone_and_its_output_is_paced() {
    check(anthropic::overloaded(), [Bounds(125, 183.0, 15.0)]);
    check(anthropic::short_of_output(), [Bounds(0, 306.0, 30.0)]);
}

#[test]
fn discords_channels_share_only_the_global_limit() {
    check(discord::channels_in_turn(), [Bounds(0, 20.5, 2.5)]);
    check(discord::channels_at_once(), [Bounds(0, 20.5, 20.5)]);
}

#[test]
fn shopifys_bucket_is_read_from_the_body() {
    check(shopify::one_query(), [Bounds(0, 246.0, 14.0)]);
    check(shopify::two_queries(), [Bounds(0, 396.0, 28.0)]);
}

#[test]
fn one_slack_method_does_not_hold_another() {
    check(
        slack::paging(),
        [Bounds(8, 550.0, 62.0), Bounds(0, 539.0, 0.2)],
    );
}

#[test]
fn blocked_evictions_do_not_hold_a_lease() {
    check(
        kubernetes::drain(),
        [Bounds(120, 94.0, 94.0), Bounds(0, 89.0, 0.3)],
    );
}

#[test]
fn a_grpc_pushback_sets_the_wait_or_forbids_the_retry() {
    check(grpc::pushback(30_000), [Bounds(1, 31.2, 31.2)]);
    let write = grpc::pushback(-1).run(Client::Preset, 0)[0];
    assert_eq!((write.refused, write.lost), (1, 1));
}

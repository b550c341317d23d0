//! A budget shared through a real Redis. These tests fail if `redis-server` is missing.
//!
//! `cargo test --features redis --test redis`

mod faults;
mod server;
mod sharing;
#[path = "../../examples/support/mod.rs"]
mod support;
mod worker;

use libtest_mimic::{Arguments, Trial};

fn block_on(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    runtime.block_on(async {
        tokio::time::timeout(std::time::Duration::from_secs(120), test)
            .await
            .expect("it hangs")
    });
}

macro_rules! trials {
    ($($test:path),* $(,)?) => {
        vec![$(Trial::test(stringify!($test), || Ok(block_on($test())))),*]
    };
}

fn main() {
    worker::work_if_asked();
    let mut trials = trials![
        sharing::workers_share_a_budget_on_a_cluster,
        sharing::one_refusal_holds_every_worker_without_polling,
        sharing::written_limits_and_the_concurrency_cap_are_shared,
        sharing::a_reset_leaves_written_spending_spent,
        sharing::the_bulk_reserve_is_shared,
        sharing::scopes_share_a_hold_and_a_reset_and_keys_keep_no_secret,
        sharing::a_password_or_the_users_own_connection,
        sharing::format_1_opens_whole,
        faults::a_killed_workers_calls_expire,
        faults::redis_is_killed_stalled_and_restarted_mid_job,
        faults::a_worker_alone_keeps_its_holds_and_its_share,
        faults::a_lazy_store_starts_without_redis_and_joins_later,
        faults::a_failover_is_followed,
        faults::a_repeated_swap_counts_once,
        faults::a_newer_format_is_left_alone,
    ];
    #[cfg(feature = "redis-tls")]
    trials.extend(trials![sharing::a_worker_connects_over_tls]);
    // It needs the servers that tests/servers/run starts.
    trials.extend(
        trials![sharing::ten_workers_against_express]
            .into_iter()
            .map(|trial| trial.with_ignored_flag(true)),
    );
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

//! 150 calls from 32 callers, with no configuration, against servers that others wrote.
//!
//! `tests/servers/run cargo test --test real_servers -- --ignored --nocapture`

#[path = "../examples/support/mod.rs"]
mod support;

use support::{Job, get, succeeds};
use tower::Layer;
use tower_pace::RateLimitLayer;

/// The variable that has the server's URL, the path, and the refusals allowed.
const SERVERS: &[(&str, &str, u64)] = &[
    ("EXPRESS", "/legacy", 0),
    ("EXPRESS", "/draft-6", 0),
    ("EXPRESS", "/draft-7", 0),
    ("EXPRESS", "/draft-8", 0),
    ("FLASK_FIXED", "/", 0),
    ("FLASK_MOVING", "/", 0),
    ("FLASK_SLIDING", "/", 2),
    ("NGINX", "/limit-req", 30),
    ("NGINX", "/limit-conn", 15),
];

#[tokio::test]
#[ignore = "needs the servers that tests/servers/run starts"]
async fn no_call_is_lost_and_few_are_refused() {
    let jobs = SERVERS
        .iter()
        .zip(0..)
        .map(async |(&(server, path, allowed), turn)| {
            // The jobs share a thread, so first bursts at one moment would slow each other's answers.
            tokio::time::sleep(std::time::Duration::from_millis(430) * turn).await;
            let base = std::env::var(server).expect("run this through tests/servers/run");
            let (url, client) = (
                format!("{base}{path}?key={}", fastrand::u64(..)),
                RateLimitLayer::new().layer(support::client()),
            );
            let job = Job::run(150, 32, || succeeds(client.send(get(&url)))).await;
            let refused = client.pacer().status(&base).unwrap().refused();
            println!("{server} {path}: {refused} refused, {job}");
            job.lost == 0 && refused <= allowed
        });
    assert_eq!(
        futures_util::future::join_all(jobs).await,
        [true; SERVERS.len()]
    );
}

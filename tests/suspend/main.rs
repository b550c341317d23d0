//! A machine that sleeps through a hold. The test runs itself again, with `clock.c` in place of the system's clocks.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::{
    convert::Infallible, env, fs, future::ready, path::Path, process::Command, time::Duration,
};

use http::{Request, Response};
use tokio::time::{sleep, timeout};
use tower::{Layer, service_fn};
use tower_pace::{Policy, RateLimitLayer};

#[test]
fn time_asleep_counts_toward_a_hold() {
    if let Some(woken) = env::var_os("WOKEN") {
        return sleep_through_a_hold(woken.as_ref());
    }
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("clock.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suspend/clock.c");
    let mut compile = Command::new("cc");
    compile
        .args(["-shared", "-fPIC", source, "-o"])
        .arg(&library);
    assert!(compile.status().unwrap().success());

    let mut again = Command::new(env::current_exe().unwrap());
    again
        .env("LD_PRELOAD", library)
        .env("WOKEN", folder.path().join("woken"));
    assert!(again.status().unwrap().success());
}

#[tokio::main(flavor = "current_thread")]
async fn sleep_through_a_hold(woken: &Path) {
    let server = service_fn(|_: Request<()>| {
        let status = if woken.exists() { 200 } else { 429 };
        let response = Response::builder()
            .status(status)
            .header("retry-after", "3000");
        ready(Ok::<_, Infallible>(response.body(()).unwrap()))
    });
    let client = RateLimitLayer::builder()
        .policy(Policy::batch())
        .build()
        .layer(server);
    let call = client.send(Request::get("http://a.test/").body(()).unwrap());
    let (response, ()) = tokio::join!(timeout(Duration::from_secs(60), call), async {
        sleep(Duration::from_millis(50)).await;
        fs::write(woken, "").unwrap();
    });
    assert_eq!(response.expect("the hold is over").unwrap().status(), 200);
    assert_eq!(client.pacer().status("a.test").unwrap().refused(), 1);
}

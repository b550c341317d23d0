//! Host names, as settings and as URIs. No user info, path or query may end up in one.
#![no_main]

use http::{Request, Response};
use tower::{Layer, service_fn};
use tower_pace::{Policy, RateLimitLayer};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let layer = RateLimitLayer::builder()
        .host(text, Policy::new())
        .try_build()
        .unwrap_or_default();
    layer.reset(text);
    let Ok(request) = Request::get(format!("gopher://{text}")).body(()) else {
        return;
    };
    let call = layer
        .layer(service_fn(async |_| {
            Ok::<_, http::Error>(Response::new(()))
        }))
        .send(request);
    let _too_long = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(call);
    for status in layer.statuses() {
        assert!(
            !status.host().contains(['@', '/', '?'])
                && status.host() == status.host().to_ascii_lowercase()
        );
    }
});

//! Header names and values, through the parser and then through the rules.
//!
//! The input is responses split by `|`, each a status byte and `name:value` lines.
#![no_main]

use std::{cell::Cell, time::UNIX_EPOCH};

use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use tower::{Layer, service_fn};
use tower_pace::RateLimitLayer;

fn response(text: &[u8]) -> Response<()> {
    let mut response = Response::new(());
    let Some((status, lines)) = text.split_first() else {
        return response;
    };
    *response.status_mut() =
        StatusCode::from_u16([200, 200, 200, 304, 403, 429, 500, 503][usize::from(status % 8)])
            .unwrap();
    for line in lines.split(|byte| *byte == b'\n') {
        let mut halves = line.splitn(2, |byte| *byte == b':');
        if let (Some(Ok(name)), Some(Ok(value))) = (
            halves.next().map(HeaderName::from_bytes),
            halves.next().map(HeaderValue::from_bytes),
        ) {
            response.headers_mut().append(name, value);
        }
    }
    response
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let responses: Vec<_> = input
        .split(|byte| *byte == b'|')
        .take(4)
        .map(response)
        .collect();
    for response in &responses {
        let signals = tower_pace::headers::parse(response.status(), response.headers(), UNIX_EPOCH);
        assert!(
            signals.quotas().len() <= 16
                && signals
                    .quotas()
                    .iter()
                    .all(|quota| quota.limit() != Some(0))
        );
    }
    let turn = Cell::new(0);
    let client = RateLimitLayer::new().layer(service_fn(async |_| {
        Ok::<_, http::Error>(responses[turn.replace(turn.get() + 1) % responses.len()].clone())
    }));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    for _ in 0..5 {
        let _ends_either_way = runtime.block_on(client.send(Request::new(())));
    }
});

//! Dates, durations and Unix times. Letter case and surrounding spaces must not change the result.
#![no_main]

use std::time::{Duration, UNIX_EPOCH};

use http::{HeaderMap, StatusCode};

fn read(text: &str) -> Option<Duration> {
    let headers = HeaderMap::from_iter([(http::header::RETRY_AFTER, text.parse().ok()?)]);
    tower_pace::headers::parse(StatusCode::OK, &headers, UNIX_EPOCH).retry_after()
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    if text.len() < 200 {
        assert_eq!(
            read(text),
            read(&format!(" {} ", text.to_ascii_uppercase()))
        );
    }
});

//! Discord.

use std::time::Duration;

use crate::{HoldCovers, Limit, Policy, Report, RequestView, ResponseView, Verdict};

const DOCS: &str = "https://discord.com/developers/docs/topics/rate-limits";

impl Policy {
    /// For one Discord bot, by [its rules](https://discord.com/developers/docs/topics/rate-limits).
    ///
    /// Each channel, guild and webhook has its own count of each bucket, and all calls but those that answer an
    /// interaction share 50 a second. A 429 for a user or a shared resource holds its bucket, and any other the host. A 403
    /// is final, because sending it again would count toward a ban.
    pub fn discord() -> Policy {
        let global = Limit::new(50, Duration::from_secs(1)).source(DOCS);
        Policy::new()
            .count_by(major_id)
            .written(global.only(|request| segments(request).next() != Some("interactions")))
            .report_by(|response| match response.status().as_u16() {
                403 => Some(Verdict::Final.into()),
                429 if is_for_bucket(response) => {
                    Some(Report::new().hold_covers(HoldCovers::Bucket))
                }
                _ => None,
            })
    }
}

/// The segments of the path, without `/api` and its version.
fn segments<'a>(request: &RequestView<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
    let is_version = |segment: &str| {
        segment
            .strip_prefix('v')
            .is_some_and(|number| number.parse::<u8>().is_ok())
    };
    request
        .path()
        .split('/')
        .skip_while(move |segment| matches!(*segment, "" | "api") || is_version(segment))
}

fn major_id(request: &RequestView<'_>) -> Option<String> {
    let mut segments = segments(request);
    match (segments.next()?, segments.next()) {
        ("channels" | "guilds" | "interactions", Some(id)) => Some(id.to_owned()),
        // An application's interactions all use its id, and differ by their token.
        ("webhooks", Some(id)) => Some(format!("{id}/{}", segments.next().unwrap_or(""))),
        // No other id has a count of its own.
        _ => Some(String::new()),
    }
}

/// A ban, like the global limit, names no bucket.
fn is_for_bucket(response: &ResponseView<'_>) -> bool {
    let says = |name: &str, word: &str| {
        let value = response.headers().get(name);
        value.is_some_and(|value| {
            value
                .as_bytes()
                .trim_ascii()
                .eq_ignore_ascii_case(word.as_bytes())
        })
    };
    let is_global = says("x-ratelimit-global", "true") || says("x-ratelimit-scope", "global");
    let is_scoped = says("x-ratelimit-scope", "user") || says("x-ratelimit-scope", "shared");
    !is_global && (is_scoped || response.headers().contains_key("x-ratelimit-bucket"))
}

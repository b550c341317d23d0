//! Which of a request's headers are credentials.

use http::{HeaderMap, HeaderName};

/// How the names of such headers end, as `proxy-authorization`, `x-goog-api-key` and `x-shopify-access-token` do. A bare
/// `-key` or `-token` would take in `idempotency-key` and `continuation-token`.
const ENDINGS: [&str; 17] = [
    "authorization",
    "cookie",
    "secret",
    "password",
    "apikey",
    "api-key",
    "api_key",
    "access-key",
    "application-key",
    "auth-key",
    "subscription-key",
    "access-token",
    "api-token",
    "auth-token",
    "private-token",
    "security-token",
    "session-token",
];

/// The headers that have a credential's name, or a value that is marked sensitive.
pub(crate) fn credentials_in(headers: &HeaderMap) -> HeaderMap {
    let is_credential = |name: &HeaderName| {
        ENDINGS.iter().any(|ending| name.as_str().ends_with(ending))
            || headers
                .get_all(name)
                .iter()
                .any(|value| value.is_sensitive())
    };
    let credentials = headers.iter().filter(|(name, _)| is_credential(name));
    credentials
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

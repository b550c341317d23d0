//! Splitting a host's budget.

use crate::RequestView;

/// The headers whose values name a credential's scope. Stores keep the hash of them, so this list cannot grow as freely as the
/// wider rule in `credentials.rs`, which says what a failover leaves behind.
const CREDENTIALS: [&str; 7] = [
    "authorization",
    "x-api-key",
    "api-key",
    "apikey",
    "private-token",
    "x-auth-token",
    "x-goog-api-key",
];

/// The first half of a SHA-256, which is all that is kept of what names a scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope(pub u128);

impl Scope {
    /// Stands for what all scopes of a host share. No hash comes to this.
    pub const COMMON: Scope = Scope(0);

    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Option<Scope> {
        let mut hash = None;
        for part in parts {
            let hash = hash.get_or_insert_with(hmac_sha256::Hash::new);
            hash.update((part.len() as u64).to_be_bytes());
            hash.update(part);
        }
        hash?
            .finalize()
            .first_chunk()
            .map(|half| Scope(u128::from_be_bytes(*half)))
    }

    /// The part of this scope that is also in `other`.
    pub fn and(self, other: Scope) -> Scope {
        Scope::of([&self.0.to_be_bytes()[..], &other.0.to_be_bytes()]).unwrap_or(self)
    }

    pub fn of_credential(request: &RequestView<'_>) -> Option<Scope> {
        let values = CREDENTIALS
            .iter()
            .filter_map(|name| request.headers().get(*name));
        // `Bearer x`, `bearer  x` and `token x` are one credential.
        let secrets = values.filter_map(|value| {
            value
                .as_bytes()
                .trim_ascii()
                .splitn(2, |byte| *byte == b' ')
                .last()
        });
        let user_info = request
            .target
            .authority
            .rsplit_once('@')
            .map(|(user_info, _)| user_info.as_bytes());
        Scope::of(secrets.map(<[u8]>::trim_ascii).chain(user_info))
    }
}

impl std::fmt::Display for Scope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

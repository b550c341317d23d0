//! Points a request at one endpoint of its failover.

use http::HeaderMap;

use crate::{
    Request,
    policy::{Destination, Match, credentials_in},
};

/// What it takes to point one request at any endpoint of its set, as often as needed.
pub(super) struct Address {
    original: Match,
    /// The credentials that the request came with.
    credentials: HeaderMap,
}

impl Address {
    pub fn new(original: Match, headers: &HeaderMap) -> Address {
        Address {
            original,
            credentials: credentials_in(headers),
        }
    }

    pub fn destinations(&self) -> &[Destination] {
        &self.original.set
    }

    /// Gives the request the URL and headers for the endpoint at this position. Returns false, and changes nothing, if that
    /// URL would be too long.
    pub fn point(&self, request: &mut impl Request, position: usize) -> bool {
        let Match { set, rest, .. } = &self.original;
        let destination = &set[position];
        if !request.set_url(&destination.url(rest)) {
            return false;
        }
        destination.put_headers(
            request.headers_mut(),
            &set[self.original.position],
            &self.credentials,
        );
        true
    }
}

//! Points a request at one endpoint of its failover.

use http::HeaderMap;

use crate::{
    Request,
    policy::{Destination, Match, credentials_in},
};

/// What it takes to point one request at any endpoint of its set, as often as needed.
pub(super) struct Address {
    asked: Match,
    /// The credentials that the request came with.
    credentials: HeaderMap,
}

impl Address {
    pub fn new(asked: Match, headers: &HeaderMap) -> Address {
        Address {
            asked,
            credentials: credentials_in(headers),
        }
    }

    pub fn destinations(&self) -> &[Destination] {
        &self.asked.set
    }

    /// Gives the request the URL and headers for the endpoint at this position. Returns false, and changes nothing, if that
    /// URL would be too long.
    pub fn point(&self, request: &mut impl Request, position: usize) -> bool {
        let Match { set, rest, .. } = &self.asked;
        let destination = &set[position];
        if !request.set_url(&destination.url(rest)) {
            return false;
        }
        let headers = request.headers_mut();
        if destination.gets_credentials_for(&set[self.asked.position]) {
            headers.extend(self.credentials.clone());
        } else {
            for name in self.credentials.keys() {
                headers.remove(name);
            }
        }
        destination.put_headers(headers);
        true
    }
}

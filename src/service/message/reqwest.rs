//! reqwest's own types.

use std::any::Any;

use http::{Extensions, HeaderMap};
use reqwest::Url;

use super::sealed;
use crate::{RequestView, ResponseView, policy::Target, service::replay::Replay};

/// The host that reqwest gives a response that was converted from an `http::Response`.
const NO_URL: &str = "no.url.provided.local";

fn target(url: &Url) -> Target<'_> {
    Target {
        scheme: Some(url.scheme()),
        authority: url.authority(),
        path: url.path(),
        query: url.query(),
    }
}

impl super::Request for reqwest::Request {}

impl sealed::Request for reqwest::Request {
    fn view(&self) -> RequestView<'_> {
        RequestView {
            method: self.method(),
            target: target(self.url()),
            headers: self.headers(),
            extensions: None,
            body: self.body().map(|body| body as &dyn Any),
        }
    }

    fn copy(&self, _: &Replay) -> Option<Self> {
        self.try_clone()
    }

    fn set_url(&mut self, url: &str) -> bool {
        url.parse().map(|url| *self.url_mut() = url).is_ok()
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }
}

impl super::Response for reqwest::Response {}

impl sealed::Response for reqwest::Response {
    fn view(&self) -> ResponseView<'_> {
        ResponseView {
            status: self.status(),
            headers: self.headers(),
            extensions: self.extensions(),
        }
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }

    fn extensions_mut(&mut self) -> &mut Extensions {
        self.extensions_mut()
    }

    fn last_hop(&self) -> Option<Target<'_>> {
        Some(target(self.url())).filter(|target| target.authority != NO_URL)
    }
}

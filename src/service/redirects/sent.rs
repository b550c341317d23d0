//! What is still known of a request once it has been sent.

use std::sync::LazyLock;

use url::Url;

use crate::{RequestView, policy::host_name};

/// What a relative URI is resolved against. Its host stands for none.
static NO_HOST: LazyLock<Url> = LazyLock::new(|| {
    Url::parse(&format!("http://{}", host_name::UNNAMED)).expect("it is a valid URL")
});

#[derive(Clone, Copy)]
pub(in crate::service) enum Sent<'a> {
    /// The copy that was kept for another attempt.
    Request(RequestView<'a>),
    Url(&'a str),
}

impl<'a> Sent<'a> {
    pub fn request(self) -> Option<RequestView<'a>> {
        match self {
            Sent::Request(request) => Some(request),
            Sent::Url(_) => None,
        }
    }

    /// Whether its URI names no host.
    pub fn is_relative(self) -> bool {
        match self {
            Sent::Request(request) => request.target.authority.is_empty(),
            Sent::Url(url) => url.starts_with('/'),
        }
    }

    pub fn has_path(self, path: &str) -> bool {
        match self {
            Sent::Request(request) => request.path() == path,
            Sent::Url(_) => self.url().is_none_or(|url| url.path() == path),
        }
    }

    pub fn url(self) -> Option<Url> {
        match self {
            Sent::Request(request) => NO_HOST.join(&request.target.to_url()).ok(),
            Sent::Url(url) => NO_HOST.join(url).ok(),
        }
    }
}

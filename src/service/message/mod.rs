//! The request and response types that the layer works with.

mod http;
#[cfg(feature = "reqwest")]
mod reqwest;

/// A request that the layer can pace: `http::Request<B>` with any `'static` body, or with the `reqwest`
/// feature, `reqwest::Request`. This trait is sealed.
pub trait Request: sealed::Request {}

/// A response that the layer can read: `http::Response<B>`, or with the `reqwest` feature,
/// `reqwest::Response`. This trait is sealed.
pub trait Response: sealed::Response {}

pub(crate) mod sealed {
    use crate::{RequestView, ResponseView, policy::Target, service::replay::Replay};

    pub trait Request: Sized {
        fn view(&self) -> RequestView<'_>;

        /// A copy for the next attempt, if the body allows one.
        fn copy(&self, replay: &Replay) -> Option<Self>;

        /// Returns false, and changes nothing, if `url` is not valid.
        fn set_url(&mut self, url: &str) -> bool;

        fn headers_mut(&mut self) -> &mut http::HeaderMap;

        /// Readies a copy to be sent. Returns false if its body has been lost since it was made.
        fn take_over(&self) -> bool {
            true
        }
    }

    pub trait Response {
        fn view(&self) -> ResponseView<'_>;

        fn headers_mut(&mut self) -> &mut http::HeaderMap;

        fn extensions_mut(&mut self) -> &mut http::Extensions;

        /// Where the last hop went, if something beneath the layer follows redirects and tells.
        fn last_hop(&self) -> Option<Target<'_>>;
    }
}

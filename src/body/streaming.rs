//! Ties a call's place under `max_concurrency` to its response's body.
//!
//! [`Streaming`] is the service just beneath the layer. It wraps each body, and leaves a [`StreamLink`] in the response.
//! The layer takes that link out, and hands the body the call's place through it.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, ready},
};

use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower_service::Service;

use crate::runtime::OpenStream;

/// The place is freed when the last clone is dropped.
#[derive(Clone, Default)]
pub(crate) struct StreamLink(Arc<OnceLock<OpenStream>>);

impl StreamLink {
    pub fn hand_over(self, place: OpenStream) {
        self.0.get_or_init(|| place);
    }
}

/// A response whose body can be wrapped.
pub trait Wrap {
    type Wrapped;

    fn wrap(self) -> Self::Wrapped;
}

impl<B: Body> Wrap for http::Response<B> {
    type Wrapped = http::Response<Streamed<B>>;

    fn wrap(mut self) -> Self::Wrapped {
        let link = (!self.body().is_end_stream()).then(StreamLink::default);
        if let Some(link) = link.clone() {
            self.extensions_mut().insert(link);
        }
        self.map(|body| Streamed { body, link })
    }
}

#[cfg(feature = "reqwest")]
impl Wrap for reqwest::Response {
    type Wrapped = Self;

    fn wrap(self) -> Self {
        let response = super::peeked::Peek::take_apart(self);
        response.wrap().map(reqwest::Body::wrap).into()
    }
}

/// The inner service of a client that [`StreamingLayer`](crate::StreamingLayer) makes.
#[derive(Clone, Debug)]
pub struct Streaming<S> {
    pub(crate) inner: S,
}

/// For `http::Response<B>` the response is `http::Response<Streamed<B>>`. A `reqwest::Response` stays one.
impl<S, R, T> Service<R> for Streaming<S>
where
    S: Service<R, Response = T>,
    T: Wrap,
{
    type Response = T::Wrapped;
    type Error = S::Error;
    type Future = StreamingFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: R) -> Self::Future {
        StreamingFuture {
            future: self.inner.call(request),
        }
    }
}

pin_project! {
    /// The response future of [`Streaming`].
    #[derive(Debug)]
    pub struct StreamingFuture<F> {
        #[pin]
        future: F,
    }
}

impl<F, T, E> Future for StreamingFuture<F>
where
    F: Future<Output = Result<T, E>>,
    T: Wrap,
{
    type Output = Result<T::Wrapped, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().future.poll(cx).map_ok(Wrap::wrap)
    }
}

pin_project! {
    /// A response body that keeps its call's place under `max_concurrency` until it ends, fails or is dropped. See
    /// [`RateLimitLayer::streaming`](crate::RateLimitLayer::streaming).
    pub struct Streamed<B> {
        #[pin]
        body: B,
        link: Option<StreamLink>,
    }
}

impl<B: Body> Body for Streamed<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let next = ready!(this.body.as_mut().poll_frame(cx));
        let may_go_on = matches!(&next, Some(Ok(frame)) if frame.is_data());
        if !may_go_on || this.body.is_end_stream() {
            *this.link = None;
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// An empty body, which keeps no place.
impl<B: Default> Default for Streamed<B> {
    fn default() -> Self {
        Streamed {
            body: B::default(),
            link: None,
        }
    }
}

impl<B> fmt::Debug for Streamed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streamed").finish_non_exhaustive()
    }
}

//! Reads the start of an error's body to tell what kind of error it is.

use std::{
    collections::VecDeque,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{StatusCode, response::Parts};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tokio::time::Sleep;
use tower_layer::Layer;
use tower_service::Service;

use crate::Verdict;

const MAX_BYTES: usize = 16 * 1024;
const MAX_FRAMES: usize = 1024;
const MAX_TIME: Duration = Duration::from_secs(2);

type Judge = dyn Fn(StatusCode, &str) -> Option<Verdict> + Send + Sync;

/// A layer that goes beneath [`RateLimitLayer`](crate::RateLimitLayer) and marks responses with a [`Verdict`]
/// by what their body says.
///
/// It reads only 4xx and 5xx responses, and stops after 16 KiB or 2 s. The caller still gets the whole body.
///
/// ```
/// use tower_pace::{Verdict, body::ErrorBodyLayer};
///
/// let layer = ErrorBodyLayer::new(|_status, body| body.contains("RATELIMITED").then_some(Verdict::Refused));
/// ```
#[derive(Clone)]
pub struct ErrorBodyLayer {
    judge: Arc<Judge>,
}

impl ErrorBodyLayer {
    /// `judge` gets the status and the start of the body. `None` leaves the response to the usual rules.
    pub fn new(
        judge: impl Fn(StatusCode, &str) -> Option<Verdict> + Send + Sync + 'static,
    ) -> ErrorBodyLayer {
        ErrorBodyLayer { judge: Arc::new(judge) }
    }

    /// GitHub's secondary limit, which may come as a plain 403, is a refusal for a minute.
    pub fn github() -> ErrorBodyLayer {
        ErrorBodyLayer::new(|status, body| {
            let is_limit =
                matches!(status.as_u16(), 403 | 429) && body.to_lowercase().contains("secondary rate limit");
            is_limit.then_some(Verdict::RefusedFor(Duration::from_secs(60)))
        })
    }

    /// OpenAI's 429 for exhausted billing is final, since waiting does not cure it.
    pub fn openai() -> ErrorBodyLayer {
        ErrorBodyLayer::new(|_, body| body.contains("insufficient_quota").then_some(Verdict::Final))
    }
}

impl fmt::Debug for ErrorBodyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorBodyLayer").finish_non_exhaustive()
    }
}

impl<S> Layer<S> for ErrorBodyLayer {
    type Service = ErrorBody<S>;

    fn layer(&self, inner: S) -> ErrorBody<S> {
        ErrorBody { inner, layer: self.clone() }
    }
}

/// The service that [`ErrorBodyLayer`] makes.
#[derive(Clone, Debug)]
pub struct ErrorBody<S> {
    inner: S,
    layer: ErrorBodyLayer,
}

impl<S, R, B> Service<R> for ErrorBody<S>
where
    S: Service<R, Response = http::Response<B>>,
    B: Body<Data = Bytes> + Unpin,
{
    type Response = http::Response<Peeked<B>>;
    type Error = S::Error;
    type Future = ErrorBodyFuture<S::Future, B>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: R) -> Self::Future {
        ErrorBodyFuture { future: self.inner.call(request), layer: self.layer.clone(), reading: None }
    }
}

pin_project! {
    /// The response future of [`ErrorBody`].
    pub struct ErrorBodyFuture<F, B: Body> {
        #[pin]
        future: F,
        layer: ErrorBodyLayer,
        reading: Option<Box<Reading<B>>>,
    }
}

struct Reading<B: Body> {
    head: Parts,
    body: Peeked<B>,
    text: Vec<u8>,
    timeout: Pin<Box<Sleep>>,
}

impl<B: Body<Data = Bytes> + Unpin> Reading<B> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.text.len() < MAX_BYTES && self.body.read.len() < MAX_FRAMES {
            let Some(rest) = &mut self.body.rest else { break };
            let Poll::Ready(next) = Pin::new(rest).poll_frame(cx) else {
                return self.timeout.as_mut().poll(cx);
            };
            match &next {
                Some(Ok(frame)) => {
                    self.text.extend(frame.data_ref().into_iter().flatten().take(MAX_BYTES - self.text.len()))
                }
                None | Some(Err(_)) => self.body.rest = None,
            }
            self.body.read.extend(next);
        }
        Poll::Ready(())
    }
}

impl<F, B, E> Future for ErrorBodyFuture<F, B>
where
    F: Future<Output = Result<http::Response<B>, E>>,
    B: Body<Data = Bytes> + Unpin,
{
    type Output = Result<http::Response<Peeked<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut reading = match this.reading.take() {
            Some(reading) => reading,
            None => {
                let response = ready!(this.future.poll(cx))?
                    .map(|body| Peeked { read: VecDeque::new(), rest: Some(body) });
                if response.status().as_u16() < 400 {
                    return Poll::Ready(Ok(response));
                }
                let (head, body) = response.into_parts();
                Box::new(Reading {
                    head,
                    body,
                    text: Vec::new(),
                    timeout: Box::pin(tokio::time::sleep(MAX_TIME)),
                })
            }
        };
        if reading.poll(cx).is_pending() {
            *this.reading = Some(reading);
            return Poll::Pending;
        }
        let Reading { mut head, body, text, .. } = *reading;
        if let Some(verdict) = (this.layer.judge)(head.status, &String::from_utf8_lossy(&text)) {
            head.extensions.insert(verdict);
        }
        Poll::Ready(Ok(http::Response::from_parts(head, body)))
    }
}

impl<F, B: Body> fmt::Debug for ErrorBodyFuture<F, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorBodyFuture").finish_non_exhaustive()
    }
}

pin_project! {
    /// A response body whose start [`ErrorBody`] may have read. It yields all of it.
    pub struct Peeked<B: Body> {
        read: VecDeque<Result<Frame<Bytes>, B::Error>>,
        // `None` once it has ended or failed.
        rest: Option<B>,
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Peeked<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        match (this.read.pop_front(), this.rest) {
            (None, Some(rest)) => Pin::new(rest).poll_frame(cx),
            (next, _) => Poll::Ready(next),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.read.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let read: u64 =
            self.read.iter().flatten().filter_map(Frame::data_ref).map(|data| data.len() as u64).sum();
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint);
        let mut size = SizeHint::new();
        size.set_lower(rest.lower().saturating_add(read));
        if let Some(upper) = rest.upper() {
            size.set_upper(upper.saturating_add(read));
        }
        size
    }
}

impl<B: Body> fmt::Debug for Peeked<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peeked").finish_non_exhaustive()
    }
}

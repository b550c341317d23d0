//! Reads the start of an error's body to tell what kind of error it is.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{StatusCode, response::Parts};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::Sleep;
use tower_layer::Layer;
use tower_service::Service;

use super::peeked::{Peek, Peeked};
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
        ErrorBodyLayer {
            judge: Arc::new(judge),
        }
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
        ErrorBody {
            inner,
            layer: self.clone(),
        }
    }
}

/// The service that [`ErrorBodyLayer`] makes.
#[derive(Clone, Debug)]
pub struct ErrorBody<S> {
    inner: S,
    layer: ErrorBodyLayer,
}

/// For `http::Response<B>` the response is `http::Response<Peeked<B>>`. A `reqwest::Response` stays one.
impl<S, R, T> Service<R> for ErrorBody<S>
where
    S: Service<R, Response = T>,
    T: Peek,
{
    type Response = T::Peeked;
    type Error = S::Error;
    type Future = ErrorBodyFuture<S::Future, T::Body>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: R) -> Self::Future {
        ErrorBodyFuture {
            future: self.inner.call(request),
            layer: self.layer.clone(),
            reading: None,
        }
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
            let Some(rest) = &mut self.body.rest else {
                break;
            };
            let Poll::Ready(next) = Pin::new(rest).poll_frame(cx) else {
                return self.timeout.as_mut().poll(cx);
            };
            match &next {
                Some(Ok(frame)) => self.text.extend(
                    frame
                        .data_ref()
                        .into_iter()
                        .flatten()
                        .take(MAX_BYTES - self.text.len()),
                ),
                None | Some(Err(_)) => self.body.rest = None,
            }
            self.body.read.extend(next);
        }
        Poll::Ready(())
    }
}

impl<F, T, E> Future for ErrorBodyFuture<F, T::Body>
where
    F: Future<Output = Result<T, E>>,
    T: Peek,
{
    type Output = Result<T::Peeked, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut reading = match this.reading.take() {
            Some(reading) => reading,
            None => {
                let response = ready!(this.future.poll(cx))?;
                if response.status().as_u16() < 400 {
                    return Poll::Ready(Ok(response.unread()));
                }
                let (head, body) = response.take_apart().map(Peeked::new).into_parts();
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
        let Reading {
            mut head,
            body,
            text,
            ..
        } = *reading;
        if let Some(verdict) = (this.layer.judge)(head.status, &String::from_utf8_lossy(&text)) {
            head.extensions.insert(verdict);
        }
        Poll::Ready(Ok(T::put_together(http::Response::from_parts(head, body))))
    }
}

impl<F, B: Body> fmt::Debug for ErrorBodyFuture<F, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorBodyFuture").finish_non_exhaustive()
    }
}

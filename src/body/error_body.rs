//! Reads a response's body to find refusals and quotas that its head does not show.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header, response::Parts};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::Sleep;
use tower_layer::Layer;
use tower_service::Service;

use super::peeked::{Peek, Peeked};
use crate::{Report, ResponseView, Verdict};

const MAX_ERROR_BYTES: usize = 16 * 1024;
/// A body may come in this many frames, and in one more for each [`BYTES_PER_FRAME`] that may be read of it.
const MIN_FRAMES: usize = 1024;
const BYTES_PER_FRAME: usize = 256;
const MAX_TIME: Duration = Duration::from_secs(2);

type Reader = dyn Fn(&ResponseView<'_>, &[u8]) -> Option<Report> + Send + Sync;

/// A layer that goes beneath [`RateLimitLayer`](crate::RateLimitLayer) and tells it what a response's body
/// says.
///
/// It reads the first 16 KiB of 4xx and 5xx responses. One made by [`reporting`](ErrorBodyLayer::reporting) reads
/// successful JSON too. It never reads for more than 2 s, and the caller still gets the whole body.
///
/// ```
/// use tower_pace::{Verdict, body::ErrorBodyLayer};
///
/// let layer = ErrorBodyLayer::new(|_status, body| body.contains("RATELIMITED").then_some(Verdict::Refused));
/// ```
#[derive(Clone)]
pub struct ErrorBodyLayer {
    reader: Arc<Reader>,
    max_json_bytes: usize,
}

impl ErrorBodyLayer {
    /// `judge` gets the status and the start of the body. `None` leaves the response to the usual rules.
    pub fn new(
        judge: impl Fn(StatusCode, &str) -> Option<Verdict> + Send + Sync + 'static,
    ) -> ErrorBodyLayer {
        ErrorBodyLayer::reporting(0, move |head, body| {
            judge(head.status(), &String::from_utf8_lossy(body)).map(Report::from)
        })
    }

    /// For APIs that refuse inside a 200, or state their quota in the body. `read` gets the head, and either the
    /// start of an error's body or the whole of a successful one.
    ///
    /// A successful body is read only if its `Content-Type` is JSON. If it proves longer than `max_json_bytes`, or
    /// slower than 2 s, `read` is not called. So streams and large downloads pass as they are.
    ///
    /// ```
    /// use tower_pace::{Verdict, body::ErrorBodyLayer};
    ///
    /// let layer = ErrorBodyLayer::reporting(4_096, |_head, body| {
    ///     let json: serde_json::Value = serde_json::from_slice(body).ok()?;
    ///     (json["error"] == "slow_down").then(|| Verdict::Refused.into())
    /// });
    /// ```
    pub fn reporting(
        max_json_bytes: usize,
        read: impl Fn(&ResponseView<'_>, &[u8]) -> Option<Report> + Send + Sync + 'static,
    ) -> ErrorBodyLayer {
        ErrorBodyLayer {
            reader: Arc::new(read),
            max_json_bytes,
        }
    }

    /// How much to read of this response's body, if any.
    fn extent(&self, status: StatusCode, headers: &HeaderMap) -> Option<Extent> {
        if status.as_u16() >= 400 {
            return Some(Extent::Start(MAX_ERROR_BYTES));
        }
        let length = headers.get(header::CONTENT_LENGTH);
        let length = length.and_then(|length| length.to_str().ok()?.trim().parse().ok());
        let may_fit = (1..=self.max_json_bytes).contains(&length.unwrap_or(1));
        (status.is_success() && crate::headers::is_json(headers) && may_fit)
            .then_some(Extent::Whole(self.max_json_bytes))
    }
}

#[derive(Clone, Copy)]
enum Extent {
    /// Up to this many bytes.
    Start(usize),
    /// All of it, or nothing if it has more bytes than this.
    Whole(usize),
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
    extent: Extent,
    text: Vec<u8>,
    timeout: Pin<Box<Sleep>>,
}

impl<B: Body<Data = Bytes> + Unpin> Reading<B> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // One byte past the most shows that a body is too long.
        let wanted = match self.extent {
            Extent::Start(most) => most,
            Extent::Whole(most) => most.saturating_add(1),
        };
        while self.text.len() < wanted
            && self.body.read.len() < MIN_FRAMES + wanted / BYTES_PER_FRAME
        {
            let Some(rest) = &mut self.body.rest else {
                break;
            };
            let Poll::Ready(next) = Pin::new(rest).poll_frame(cx) else {
                return self.timeout.as_mut().poll(cx);
            };
            match &next {
                Some(Ok(frame)) => {
                    let data = frame.data_ref().map_or(&[][..], |data| data);
                    self.text
                        .extend_from_slice(&data[..data.len().min(wanted - self.text.len())]);
                }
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
                let Some(extent) = this.layer.extent(response.status(), response.headers()) else {
                    return Poll::Ready(Ok(response.unread()));
                };
                let (head, body) = response.take_apart().map(Peeked::new).into_parts();
                Box::new(Reading {
                    head,
                    body,
                    extent,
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
            extent,
            text,
            ..
        } = *reading;
        let view = ResponseView {
            status: head.status,
            headers: &head.headers,
            extensions: &head.extensions,
        };
        let is_enough = matches!(extent, Extent::Start(_)) || body.rest.is_none();
        if let Some(report) = is_enough
            .then(|| (this.layer.reader)(&view, &text))
            .flatten()
        {
            if let Some(verdict) = report.verdict {
                head.extensions.insert(verdict);
            }
            // Another such layer beneath this one may have left a report too.
            let earlier = head.extensions.remove().unwrap_or_default();
            head.extensions.insert(report.or(&earlier));
        }
        Poll::Ready(Ok(T::put_together(http::Response::from_parts(head, body))))
    }
}

impl<F, B: Body> fmt::Debug for ErrorBodyFuture<F, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorBodyFuture").finish_non_exhaustive()
    }
}

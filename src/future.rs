//! The response future.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_service::Service;

use crate::{BoxError, RateLimitLayer, Request, Response, attempts::Attempts};

pin_project! {
    /// The future of a [`RateLimit`](crate::RateLimit) call. All waiting happens here, from its first poll on.
    ///
    /// `S` is the inner service, `R` the request, `F` the inner service's future and `T` its response.
    #[must_use = "a call does nothing until it is polled"]
    pub struct ResponseFuture<S, R, F, T> {
        #[pin]
        attempt: Option<F>,
        // The request until it leaves, and from then on its copy for a retry.
        request: Option<R>,
        // The last response, while a store records it.
        response: Option<T>,
        service: S,
        layer: RateLimitLayer,
        attempts: Option<Attempts>,
    }
}

impl<S, R, F, T> ResponseFuture<S, R, F, T> {
    pub(crate) fn new(layer: RateLimitLayer, service: S, request: R) -> Self {
        ResponseFuture {
            attempt: None,
            request: Some(request),
            response: None,
            service,
            layer,
            attempts: None,
        }
    }
}

impl<S, R, F, T, E> ResponseFuture<S, R, F, T>
where
    S: Service<R, Future = F, Error = E> + Clone,
    F: Future<Output = Result<T, E>>,
    R: Request,
    T: Response,
    E: Into<BoxError>,
{
    fn poll_attempts(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T, BoxError>> {
        const FINISHED: &str = "ResponseFuture was polled after it finished";
        let mut this = self.project();
        let attempts = match this.attempts {
            Some(attempts) => attempts,
            None => this.attempts.insert(Attempts::new(
                this.layer,
                &this.request.as_ref().expect(FINISHED).view(),
            )?),
        };
        loop {
            if let Some(attempt) = this.attempt.as_mut().as_pin_mut() {
                let result = ready!(attempt.poll(cx));
                this.attempt.set(None);
                let mut response = result.map_err(Into::into)?;
                if !attempts.on_response(this.layer, &mut response, this.request.as_ref()) {
                    if attempts.place.poll_recorded(cx).is_ready() {
                        return Poll::Ready(Ok(response));
                    }
                    *this.response = Some(response);
                }
            }
            if this.response.is_some() {
                return attempts
                    .place
                    .poll_recorded(cx)
                    .map(|()| Ok(this.response.take().expect(FINISHED)));
            }
            ready!(attempts.place.poll_turn(cx))?;
            if this
                .service
                .poll_ready(cx)
                .map_err(Into::into)?
                .is_pending()
            {
                attempts.place.on_delay();
                return Poll::Pending;
            }
            if attempts.place.depart() {
                let request = this.request.take().expect(FINISHED);
                *this.request = attempts.spare(this.layer, &request);
                this.attempt.set(Some(this.service.call(request)));
            } else {
                // A ready service may hold a permit that other hosts need; its clone does not.
                *this.service = this.service.clone();
            }
        }
    }
}

impl<S, R, F, T, E> Future for ResponseFuture<S, R, F, T>
where
    S: Service<R, Future = F, Error = E> + Clone,
    F: Future<Output = Result<T, E>>,
    R: Request,
    T: Response,
    E: Into<BoxError>,
{
    type Output = Result<T, BoxError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.as_mut().poll_attempts(cx));
        // The place is freed now, however long the caller keeps the future.
        let this = self.project();
        (*this.attempts, *this.request) = (None, None);
        Poll::Ready(result)
    }
}

impl<S, R, F, T> fmt::Debug for ResponseFuture<S, R, F, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

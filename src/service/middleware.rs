//! The layer as a reqwest-middleware `Middleware`.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Mutex,
    task::{Context, Poll},
};

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next, Result};
use tower_service::Service;

use super::{attempts::Attempts, future::Failed, message::sealed::Request as _};
use crate::{RateLimitLayer, RequestView, ResponseFuture, lock};

/// Add it with `.with(layer.clone())`; it shares its state with every other use of the layer. `Priority`, `Cost`
/// and `MaxWait` go in with `with_extension`. The layer's own errors are `Error::Middleware`, which downcasts
/// to [`Error`](crate::Error).
#[async_trait::async_trait]
impl Middleware for RateLimitLayer {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let attempts = Attempts::new(
            self,
            &RequestView {
                extensions: Some(extensions),
                ..request.view()
            },
        )
        .map_err(Error::middleware)?;
        let extensions = Mutex::new(Some(extensions));
        let rest = RestOfChain {
            next,
            extensions: &extensions,
        };
        let mut call =
            pin!(ResponseFuture::new(self.clone(), rest, request).with_attempts(attempts));
        poll_fn(|cx| call.as_mut().poll_call(cx))
            .await
            .map_err(|failed| match failed {
                Failed::Layer(error) => Error::middleware(error),
                Failed::Inner(error) => error,
            })
    }
}

/// The middleware beneath ours, as a service.
#[derive(Clone)]
struct RestOfChain<'a, 'e> {
    next: Next<'a>,
    /// Each attempt borrows the caller's extensions, and puts them back for the next.
    extensions: &'a Mutex<Option<&'e mut Extensions>>,
}

impl<'a> Service<Request> for RestOfChain<'a, '_> {
    type Response = Response;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response>> + Send + 'a>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let RestOfChain { next, extensions } = self.clone();
        Box::pin(async move {
            let borrowed = lock(extensions)
                .take()
                .expect("a call makes one attempt at a time");
            let result = next.run(request, borrowed).await;
            *lock(extensions) = Some(borrowed);
            result
        })
    }
}

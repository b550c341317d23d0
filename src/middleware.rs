//! The layer as a reqwest-middleware `Middleware`.

use std::future::poll_fn;

use http::Extensions;
use reqwest_middleware::{Error, Middleware, Next, Result};

use crate::{RateLimitLayer, RequestView, attempts::Attempts, message::sealed::Request};

/// Add it with `.with(layer.clone())`; it shares its state with every other use of the layer. `Priority`, `Cost`
/// and `MaxWait` go in with `with_extension`. The layer's own errors are `Error::Middleware`, which downcasts
/// to [`Error`](crate::Error).
#[async_trait::async_trait]
impl Middleware for RateLimitLayer {
    async fn handle(
        &self,
        mut request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<reqwest::Response> {
        let mut attempts = Attempts::new(
            self,
            &RequestView {
                extensions: Some(extensions),
                ..request.view()
            },
        )
        .map_err(Error::middleware)?;
        loop {
            poll_fn(|cx| attempts.place.poll_turn(cx))
                .await
                .map_err(Error::middleware)?;
            if !attempts.place.depart() {
                continue;
            }
            let spare = attempts.spare(self, &request);
            let mut response = next.clone().run(request, extensions).await?;
            let goes_again = attempts.on_response(self, &mut response, spare.as_ref());
            let Some(spare) = spare.filter(|_| goes_again) else {
                poll_fn(|cx| attempts.place.poll_recorded(cx)).await;
                return Ok(response);
            };
            request = spare;
        }
    }
}

//! Fetches and reads one robots.txt.

use std::{future::poll_fn, pin::pin, time::Duration};

use bytes::{Buf, BufMut};
use http::{HeaderValue, Request, Response, StatusCode, Uri, header};
use http_body::Body;
use http_body_util::BodyExt;
use texting_robots::Robot;
use tower_service::Service;
use url::Url;

use super::error::BadStatus;
use crate::BoxError;

/// RFC 9309 asks for 500 KiB and five hops at least.
const MAX_BYTES: usize = 500 * 1024;
const MAX_HOPS: usize = 10;
const MAX_BODY_TIME: Duration = Duration::from_secs(30);
const MAX_CRAWL_DELAY: Duration = Duration::from_secs(3_600);

#[derive(Debug)]
pub(super) struct Agent {
    pub name: String,
    pub header: HeaderValue,
}

/// What an origin asks of our agent. `None` if it has no robots.txt.
#[derive(Debug)]
pub(super) struct Rules(Option<Robot>);

impl Rules {
    pub fn allows(&self, uri: &Uri) -> bool {
        self.0
            .as_ref()
            .is_none_or(|robot| robot.allowed(&uri.to_string()))
    }

    pub fn crawl_delay(&self) -> Option<Duration> {
        let seconds = self.0.as_ref()?.delay.filter(|seconds| *seconds > 0.0)?;
        Some(
            Duration::try_from_secs_f32(seconds)
                .unwrap_or(MAX_CRAWL_DELAY)
                .min(MAX_CRAWL_DELAY),
        )
    }
}

pub(super) async fn send<S: Service<R, Error: Into<BoxError>>, R>(
    service: &mut S,
    request: R,
) -> Result<S::Response, BoxError> {
    poll_fn(|cx| service.poll_ready(cx))
        .await
        .map_err(Into::into)?;
    service.call(request).await.map_err(Into::into)
}

/// An error means that the file is unreachable, as opposed to absent.
pub(super) async fn rules<S, B, ResponseBody>(
    service: &mut S,
    agent: &Agent,
    origin: &str,
) -> Result<Rules, BoxError>
where
    S: Service<Request<B>, Response = Response<ResponseBody>, Error: Into<BoxError>>,
    B: Default,
    ResponseBody: Body<Error: Into<BoxError>>,
{
    let mut url = Url::parse(origin)?.join("/robots.txt")?;
    for _ in 0..=MAX_HOPS {
        let request = Request::get(url.as_str())
            .header(header::USER_AGENT, &agent.header)
            .body(B::default())?;
        let (head, body) = send(service, request).await?.into_parts();
        let location = || {
            url.join(head.headers.get(header::LOCATION)?.to_str().ok()?)
                .ok()
        };
        match head.status {
            status if status.is_success() => {
                let text = tokio::time::timeout(MAX_BODY_TIME, read(body)).await??;
                // The parser's own message could quote a path.
                return Ok(Rules(Some(
                    Robot::new(&agent.name, &text).map_err(|_| "a rule is too large to match")?,
                )));
            }
            status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                return Err(BadStatus(status).into());
            }
            status => match location()
                .filter(|next| status.is_redirection() && matches!(next.scheme(), "http" | "https"))
            {
                Some(next) => url = next,
                None => break,
            },
        }
    }
    Ok(Rules(None))
}

async fn read(body: impl Body<Error: Into<BoxError>>) -> Result<Vec<u8>, BoxError> {
    let (mut body, mut text) = (pin!(body), Vec::new());
    while let Some(frame) = body.frame().await {
        if let Ok(data) = frame.map_err(Into::into)?.into_data() {
            text.put(data.take(MAX_BYTES + 1 - text.len()));
        }
        if text.len() > MAX_BYTES {
            // Half a rule would mean something else.
            text.truncate(
                text.iter()
                    .rposition(|byte| matches!(byte, b'\n' | b'\r'))
                    .unwrap_or(0),
            );
            break;
        }
    }
    Ok(text)
}

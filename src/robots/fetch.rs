//! Fetches one robots.txt.

use std::{future::poll_fn, pin::pin, time::Duration};

use bytes::{Buf, BufMut};
use http::{Request, Response, StatusCode, header};
use http_body::Body;
use http_body_util::BodyExt;
use tower_service::Service;
use url::Url;

use super::{agent::Agent, rules::Rules};
use crate::{BoxError, Outcome, error::robots::BadStatus};

/// RFC 9309 asks for 500 KiB and five hops at least.
const MAX_BYTES: usize = 500 * 1024;
const MAX_HOPS: usize = 10;
const COMPRESSIONS: [&[u8]; 4] = [b"gzip", b"deflate", b"br", b"zstd"];
const MAX_BODY_TIME: Duration = Duration::from_secs(30);
/// How often the file is asked for again if its body breaks off. A layer beneath has seen a good head, and will not retry.
const MAX_BROKEN_BODIES: u32 = 2;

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
    let (mut hops, mut broken_bodies) = (0, 0);
    while hops <= MAX_HOPS {
        let request = Request::get(url.as_str())
            .header(header::USER_AGENT, &agent.header)
            .body(B::default())?;
        let (head, body) = send(service, request).await?.into_parts();
        let location = || {
            url.join(str::from_utf8(head.headers.get(header::LOCATION)?.as_bytes()).ok()?)
                .ok()
        };
        let is_refusal = head.status == StatusCode::TOO_MANY_REQUESTS
            || head.extensions.get().is_some_and(Outcome::is_rate_limited);
        let encoding = head.headers.get(header::CONTENT_ENCODING);
        let is_compressed = encoding.is_some_and(|name| {
            COMPRESSIONS
                .iter()
                .any(|known| name.as_bytes().eq_ignore_ascii_case(known))
        });
        match head.status {
            // Read as text, it would allow everything.
            status if status.is_success() && is_compressed => {
                return Err("it is compressed; put a decompression layer beneath".into());
            }
            status if status.is_success() => {
                match tokio::time::timeout(MAX_BODY_TIME, read(body)).await? {
                    Ok(text) => return Ok(Rules::parse(&text, &agent.token)),
                    Err(error) if broken_bodies == MAX_BROKEN_BODIES => return Err(error),
                    Err(_) => broken_bodies += 1,
                }
            }
            status
                if is_refusal
                    || status.is_server_error()
                    || status == StatusCode::REQUEST_TIMEOUT =>
            {
                return Err(BadStatus { status, is_refusal }.into());
            }
            status => match location()
                .filter(|next| status.is_redirection() && matches!(next.scheme(), "http" | "https"))
            {
                Some(next) => {
                    url = next;
                    hops += 1;
                }
                None => break,
            },
        }
    }
    Ok(Rules::default())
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

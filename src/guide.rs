//! Answers by problem. Find yours, and copy the snippet.
//!
//! - [I get 429s from an API](#i-get-429s-from-an-api)
//! - [The API states no limit, but its docs do](#the-api-states-no-limit-but-its-docs-do)
//! - [Some calls fail with a 502 or a lost connection](#some-calls-fail-with-a-502-or-a-lost-connection)
//! - [A person is waiting](#a-person-is-waiting)
//! - [My job seems to hang](#my-job-seems-to-hang)
//! - [My service should shed load instead of queueing](#my-service-should-shed-load-instead-of-queueing)
//! - [Several processes share a key](#several-processes-share-a-key)
//! - [Each of my users has a key of their own](#each-of-my-users-has-a-key-of-their-own)
//! - [One user's large job keeps the others waiting](#one-users-large-job-keeps-the-others-waiting)
//! - [I have several regions, deployments or keys](#i-have-several-regions-deployments-or-keys)
//! - [My limits change while I run](#my-limits-change-while-i-run)
//! - [Responses are long streams](#responses-are-long-streams)
//! - [Redirects escape the pacing](#redirects-escape-the-pacing)
//! - [I use octocrab, kube, tonic or async-openai](#i-use-octocrab-kube-tonic-or-async-openai)
//!
//! Three words recur. A *refusal* is an answer that says "not now", such as a 429. A *hold* is the time after one in
//! which no call goes to that host. A host's *budget* is the quotas that its headers state, such as 100 requests a minute.
//!
//! # I get 429s from an API
//!
//! Wrap your client once, and share the result. It needs no settings: it reads the budget from the headers, and finds
//! the pace of a host that states none. This needs the feature `reqwest`.
//!
//! ```no_run
//! # #[cfg(feature = "reqwest")]
//! # async fn run() -> Result<(), tower_pace::BoxError> {
//! use tower::Layer;
//! use tower_pace::RateLimitLayer;
//!
//! let http = reqwest::Client::new();
//! let client = RateLimitLayer::new().layer(http.clone());
//!
//! // Calls through `client` and its clones are paced together. Calls through `http` are not.
//! let response = client.send(http.get("https://api.example.com/items").build()?).await?;
//! # Ok(())
//! # }
//! ```
//!
//! hyper's client is wrapped in the same way. With reqwest-middleware, add the layer by `.with(layer)`. Some providers
//! have rules that no header states, which [`Policy::github`] and the presets beside it know.
//!
//! The snippets below make a `layer`, which goes in place of `RateLimitLayer::new()` above.
//!
//! # The API states no limit, but its docs do
//!
//! Write the limit down. The server then never sees more, and no refusal is needed to find it.
//!
//! ```
//! use std::time::Duration;
//! use tower_pace::{Policy, RateLimitLayer};
//!
//! let policy = Policy::new().limit(100, Duration::from_secs(60)).max_concurrency(10);
//! let layer = RateLimitLayer::builder().host("api.example.com", policy).build();
//! ```
//!
//! [`Limit`] counts tokens, or only some calls.
//!
//! # Some calls fail with a 502 or a lost connection
//!
//! Turn on [`Policy::retry_errors`]. It repeats only calls that are safe to repeat, and over many calls sends a
//! failing host about a fifth more.
//!
//! ```
//! use tower_pace::{Policy, RateLimitLayer};
//!
//! let layer = RateLimitLayer::builder().policy(Policy::new().retry_errors(true)).build();
//! ```
//!
//! # A person is waiting
//!
//! Bound the wait, and tell them when to come back. Mark your background work as bulk, so that it goes after their calls
//! and leaves them 30% of each quota.
//!
//! ```
//! use std::time::Duration;
//! use tower_pace::{BoxError, Error, Policy, Priority, RateLimitLayer};
//!
//! let policy = Policy::new().max_wait(Duration::from_secs(2));
//! let layer = RateLimitLayer::builder().policy(policy).build();
//!
//! // It shares the budget with `layer`.
//! let for_jobs = layer.with_priority(Priority::Bulk).with_max_wait(Duration::MAX);
//!
//! fn message(error: &BoxError) -> String {
//!     match Error::find(&**error).and_then(Error::retry_in) {
//!         Some(wait) => format!("We are busy. Try again in {} s.", wait.as_secs() + 1),
//!         None => "Something went wrong.".into(),
//!     }
//! }
//! ```
//!
//! A call that was refused and has no time left for a retry ends with the 429 itself, and not with an error.
//!
//! # My job seems to hang
//!
//! It is probably waiting for a quota to come back. Have the layer say so, or ask it.
//!
//! ```
//! use std::time::Duration;
//! use tower_pace::RateLimitLayer;
//!
//! // Prints "waiting for api.example.com: 540 s (budget)".
//! let layer = RateLimitLayer::builder()
//!     .on_long_wait(Duration::from_secs(5), |wait| eprintln!("waiting for {wait}"))
//!     .build();
//!
//! for host in layer.statuses() {
//!     if let Some(wait) = host.expected_wait() {
//!         println!("{} calls wait; a new one would wait for {wait}", host.queued());
//!     }
//! }
//! ```
//!
//! # My service should shed load instead of queueing
//!
//! tower's `LoadShed` does nothing here, because the service is always ready. Ask for the
//! [expected wait](RateLimitLayer::expected_wait) instead, which counts the calls that wait already, and turn the request
//! away at once if that is too long. Keep a `max_wait` as well, for waits that grow after they have begun.
//!
//! ```
//! use std::time::Duration;
//! use http::{Request, Response};
//! use tower_pace::{Error, RateLimitLayer};
//!
//! /// The answer for a request that should not be passed on.
//! fn shed(layer: &RateLimitLayer, request: &Request<String>) -> Option<Response<String>> {
//!     let wait = match layer.expected_wait(request) {
//!         Ok(None) => Duration::ZERO,
//!         Ok(Some(wait)) => wait.duration(),
//!         // The layer would fail the call, as during a long hold.
//!         Err(error) => error.retry_in().unwrap_or(Duration::from_secs(60)),
//!     };
//!     if wait <= Duration::from_secs(2) {
//!         return None;
//!     }
//!     let busy = Response::builder().status(503).header("retry-after", wait.as_secs().saturating_add(1));
//!     Some(busy.body(String::new()).expect("a number is a valid header"))
//! }
//! # use tower::Layer;
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! #     let policy = tower_pace::Policy::new().limit(10, Duration::from_millis(900));
//! #     let layer = RateLimitLayer::builder().policy(policy).build();
//! #     let upstream = tower::service_fn(async |_| Ok::<_, Error>(Response::new(String::new())));
//! #     let (client, start) = (layer.layer(upstream), tokio::time::Instant::now());
//! #     let handle = async |_| {
//! #         let request = Request::get("http://a.test/").body(String::new()).unwrap();
//! #         match shed(&layer, &request) {
//! #             Some(busy) => (busy.status().as_u16(), start.elapsed().as_secs()),
//! #             None => (client.send(request).await.unwrap().status().as_u16(), start.elapsed().as_secs()),
//! #         }
//! #     };
//! #     let answers = futures_util::future::join_all((0..100).map(handle)).await;
//! #     assert_eq!(answers, [vec![(200, 0); 20], vec![(200, 1); 10], vec![(503, 0); 70]].concat());
//! # }
//! ```
//!
//! # Several processes share a key
//!
//! Give them all the same Redis and the same policies. They then share each host's budget, limits and holds. This needs
//! the feature `redis`.
//!
//! ```no_run
//! # #[cfg(feature = "redis")]
//! # async fn run() -> Result<(), tower_pace::BoxError> {
//! use tower_pace::{RateLimitLayer, RedisStore};
//!
//! let store = RedisStore::connect("redis://127.0.0.1:6379").await?;
//! let layer = RateLimitLayer::builder().store(store).try_build()?;
//!
//! // Before the process exits:
//! layer.flush().await?;
//! # Ok(())
//! # }
//! ```
//!
//! Processes that run one after another, as a command-line tool's do, need only a file: give `store` a
//! `FileStore::open("pace.json")?`, with the feature `file`. If the other user of the key is not yours to change, leave it
//! some [`headroom`](Policy::headroom).
//!
//! # Each of my users has a key of their own
//!
//! Give each credential its own budget, and let a refusal hold only the one that was refused.
//!
//! ```
//! use tower_pace::{HoldCovers, Policy, RateLimitLayer};
//!
//! let policy = Policy::new().scope_by_credential().hold_covers(HoldCovers::Scope);
//! let layer = RateLimitLayer::builder().host("api.example.com", policy).build();
//! ```
//!
//! # One user's large job keeps the others waiting
//!
//! Say whose each call is. Users then take turns at the budget that they share.
//!
//! ```
//! use tower_pace::{Policy, RateLimitLayer};
//!
//! let policy = Policy::new().fair_by(|request| request.headers().get("x-user").cloned());
//! let layer = RateLimitLayer::builder().policy(policy).build();
//! ```
//!
//! Where no header tells, put a [`Tenant`] in the request's extensions, or give each user a layer from
//! [`with_tenant`](RateLimitLayer::with_tenant).
//!
//! # I have several regions, deployments or keys
//!
//! List them as a [failover](Builder::failover), and address your requests to any one of them. Each call goes to the one
//! that can take it soonest. **Do this only where the provider allows it:** many forbid using several keys or accounts to
//! get round a limit.
//!
//! A request's own credentials reach another origin only if that endpoint has [`forward_credentials`](crate::Endpoint::forward_credentials).
//!
//! ```
//! use tower_pace::{Endpoint, RateLimitLayer};
//!
//! # let keys = ["a", "b"];
//! let with_key = |key| Endpoint::new("https://api.example.org").header("authorization", format!("Bearer {key}"));
//! let region = |url| Endpoint::new(url).forward_credentials(true);
//! let layer = RateLimitLayer::builder()
//!     .failover(["https://eu.example.com/v1", "https://us.example.com/v1"].map(region))
//!     .failover(keys.map(with_key))
//!     .try_build()?;
//! # Ok::<(), tower_pace::ConfigError>(())
//! ```
//!
//! If you use tower's `Balance` already, give each of its services a layer of its own. [`RateLimit`] implements `Load`, so
//! `Balance` avoids one that is held. A call that it has given to a service waits there, though, even if that host is
//! then held, and it favours a service that fails quickly.
//!
//! # My limits change while I run
//!
//! [Replace the policy](RateLimitLayer::set_policy). What was spent under the old limit still counts, and waiting calls
//! keep their order. A limit where there was none counts only from now.
//!
//! ```
//! use std::time::Duration;
//! use tower_pace::{ConfigError, Policy, RateLimitLayer};
//!
//! fn on_new_plan(layer: &RateLimitLayer, per_minute: u64) -> Result<(), ConfigError> {
//!     // The new policy inherits nothing, so it has every setting that the host needs.
//!     let policy = Policy::new().retry_errors(true).limit(per_minute, Duration::from_secs(60));
//!     layer.set_policy("api.example.com", policy)
//! }
//! ```
//!
//! # Responses are long streams
//!
//! `max_concurrency` counts a call until its response's head arrives. To count it until the body ends, use the layer's
//! [`streaming`](RateLimitLayer::streaming) form. If you know that the host takes 8 at once, also skip the careful start,
//! in which one call goes ahead of the rest.
//!
//! ```
//! use tower_pace::{Policy, RateLimitLayer};
//!
//! let policy = Policy::new().max_concurrency(8).start_at_full_speed(true);
//! let layer = RateLimitLayer::builder().host("llm.example.com", policy).build().streaming();
//! ```
//!
//! # Redirects escape the pacing
//!
//! reqwest follows redirects beneath the layer, which sees only the last answer. To pace every hop, follow them above it.
//! This recipe and those below need other crates, so they are compiled and tested apart from this page.
//!
//! ```ignore
#![doc = include_str!("../docs/recipes/redirects.rs")]
//! ```
//!
//! With hyper, use the same `FollowRedirectLayer`, and copy a body with `Clone`.
//!
//! # I use octocrab, kube, tonic or async-openai
//!
//! ## octocrab
//!
//! ```ignore
#![doc = include_str!("../docs/recipes/octocrab.rs")]
//! ```
//!
//! ## kube
//!
//! ```ignore
#![doc = include_str!("../docs/recipes/kube.rs")]
//! ```
//!
//! ## tonic
//!
//! ```ignore
#![doc = include_str!("../docs/recipes/tonic.rs")]
//! ```
//!
//! ## async-openai
//!
//! ```ignore
#![doc = include_str!("../docs/recipes/async_openai.rs")]
//! ```

use crate::{Builder, Limit, Policy, RateLimit, RateLimitLayer, Tenant};

//! The last hop of a redirect beneath the layer, which is what the quotas and the refusal in the answer speak of.

use std::sync::Arc;

use http::{HeaderMap, Method};

use super::sent::Sent;
use crate::{
    RateLimitLayer, RequestView,
    model::Route,
    policy::{Target, host_name},
    runtime::{Elsewhere, Host},
    service::reading,
};

pub(in crate::service) enum LastHop {
    /// On the call's own host, or in its group.
    OtherRoute(Route),
    OtherHost(Box<Elsewhere>),
}

impl LastHop {
    /// `None` if `final_url` has the host and path of the request, which went to `own` host.
    pub fn read(
        final_url: Target<'_>,
        sent: Sent<'_>,
        own: &Arc<Host>,
        layer: &RateLimitLayer,
    ) -> Option<LastHop> {
        let name = host_name::normalize(final_url.scheme, final_url.authority);
        // A relative URI gets its host from a layer beneath, which is no redirect.
        let is_own_host = sent.is_relative() || name.is_empty() || *name == *own.name;
        if is_own_host && sent.has_path(final_url.path) {
            return None;
        }
        let (request, no_headers) = (sent.request(), HeaderMap::new());
        let hop = RequestView {
            // Most redirects turn a POST into a GET.
            method: match request.map(|request| request.method) {
                None | Some(&Method::POST) => &Method::GET,
                Some(method) => method,
            },
            target: final_url,
            headers: request.map_or(&no_headers, |request| request.headers),
            extensions: request.and_then(|request| request.extensions),
            body: None,
        };
        let hosts = &layer.shared.hosts;
        let host = match is_own_host {
            true => own.clone(),
            false => hosts.get(hosts.group_of(&name).unwrap_or(&name)).ok()?,
        };
        let call = reading::call(&hop, layer, &host.policy(), None);
        Some(match host.name == own.name {
            true => LastHop::OtherRoute(call.route),
            false => LastHop::OtherHost(Box::new(Elsewhere { host, call })),
        })
    }
}

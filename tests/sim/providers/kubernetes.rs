//! Kubernetes: <https://kubernetes.io/docs/concepts/scheduling-eviction/api-eviction/>.

use http::Request;
use tower_pace::Policy;

use super::{Decision, Job, Provider, Task, accept, json_head, refuse, request};

/// A disruption budget forbids evictions until this time.
const BLOCKED_UNTIL: f64 = 60.0;

struct ApiServer;

impl Provider for ApiServer {
    fn on_arrival(&mut self, request: &Request<String>, now: f64) -> Decision {
        if request.uri().path().ends_with("/eviction") && now < BLOCKED_UNTIL {
            let body = r#"{"kind":"Status","reason":"TooManyRequests","code":429}"#;
            return refuse(
                json_head(429, now).header("retry-after", 10),
                body,
                BLOCKED_UNTIL - now,
            );
        }
        accept(json_head(200, now), "{}", 0.05)
    }
}

pub fn drain() -> Job {
    let evict = |pod| {
        request(
            "POST",
            &format!("/api/v1/namespaces/shop/pods/web-{pod}/eviction"),
            "{}",
        )
    };
    let renew = |_| {
        request(
            "PUT",
            "/apis/coordination.k8s.io/v1/namespaces/shop/leases/leader",
            "{}",
        )
    };
    Job {
        name: "Kubernetes",
        provider: Box::new(ApiServer),
        policy: Policy::kubernetes(),
        bodies: None,
        tasks: vec![
            Task::new("20 evictions, blocked for 60 s", 20, 20, evict),
            Task::regular("a lease renewed every 2 s", 45, 2, renew),
        ],
    }
}

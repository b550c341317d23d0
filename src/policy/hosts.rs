//! Which policy applies to which host, and the checks on both.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::Policy;
use crate::{ConfigError, pace::MAX_AMOUNT, policy::host_name};

const MAX_LIMITS: usize = 16;
const MAX_SPAN: Duration = Duration::from_secs(366 * 86_400);

#[derive(Debug)]
pub(crate) struct Policies {
    default: Arc<Policy>,
    /// By host, or by the suffix of a wildcard with its leading dot.
    named: HashMap<String, Arc<Policy>>,
}

impl Policies {
    pub fn new(default: Policy, named: Vec<(String, Policy)>) -> Result<Policies, ConfigError> {
        let checked = |policy: Policy, of: &str| match fault(&policy) {
            Some(fault) => Err(ConfigError::new(format!("in the policy for {of}: {fault}"))),
            None => Ok(Arc::new(policy)),
        };
        let mut policies = Policies {
            default: checked(default, "all hosts")?,
            named: HashMap::new(),
        };
        for (typed, policy) in named {
            let pattern = pattern(&typed)?;
            let policy = checked(policy, &pattern)?;
            policies
                .named
                .insert(pattern.trim_start_matches('*').to_owned(), policy);
        }
        Ok(policies)
    }

    /// The host's own policy, else that of the longest wildcard, else the default.
    pub fn of(&self, host: &str) -> &Arc<Policy> {
        if self.named.is_empty() {
            return &self.default;
        }
        let wildcards = host.match_indices('.').flat_map(|(dot, _)| {
            let suffix = &host[dot..];
            [
                Some(suffix),
                suffix
                    .rsplit_once(':')
                    .map(|(without_port, _)| without_port),
            ]
        });
        std::iter::once(host)
            .chain(wildcards.flatten())
            .find_map(|key| self.named.get(key))
            .unwrap_or(&self.default)
    }
}

/// A host or wildcard in its one spelling. Errors show only that much, since a URL may hold secrets.
pub(crate) fn pattern(typed: &str) -> Result<String, ConfigError> {
    let pattern = host_name::from_typed(typed);
    let name = pattern.strip_prefix("*.").unwrap_or(&pattern);
    let after_scheme = typed
        .trim()
        .split_once("://")
        .map_or(typed.trim(), |(_, rest)| rest);
    let has_bad_port = name
        .rsplit_once(':')
        .is_some_and(|(_, port)| !port.ends_with(']') && port.parse::<u16>().is_err());
    let fault = if name.is_empty() {
        "it is empty"
    } else if name.contains('*') {
        "a wildcard looks like \"*.example.org\"; use `policy` for all hosts"
    } else if after_scheme.trim_end_matches('/').contains(['/', '?', '#']) {
        "a host has no path; use `Policy::route_by` to tell paths apart"
    } else if !name.is_ascii() {
        "write an international name in its xn-- form"
    } else if has_bad_port {
        "its port is not a number up to 65535"
    } else if name.len() > host_name::MAX_LEN
        || name.starts_with('.')
        || name.parse::<http::uri::Authority>().is_err()
    {
        "it is not a valid host name"
    } else {
        return Ok(pattern.into_owned());
    };
    Err(ConfigError::new(format!(
        "cannot use {pattern:?} as a host: {fault}"
    )))
}

fn fault(policy: &Policy) -> Option<&'static str> {
    let rules = &policy.rules;
    let limits = || rules.limits.iter();
    let faults = [
        (
            policy.max_attempts == Some(0),
            "max_attempts counts the first attempt, so it must be 1 or more",
        ),
        (
            rules.max_concurrency == Some(0),
            "max_concurrency must be 1 or more",
        ),
        (
            !(0.0..1.0).contains(&rules.headroom),
            "headroom is a share, from 0.0 to below 1.0",
        ),
        (
            !(0.0..1.0).contains(&rules.bulk_reserve),
            "bulk_reserve is a share, from 0.0 to below 1.0",
        ),
        (rules.max_hold.is_zero(), "max_hold must be above zero"),
        (
            rules.min_hold > rules.max_hold,
            "min_hold must not exceed max_hold",
        ),
        (rules.min_gap > MAX_SPAN, "min_gap must be at most a year"),
        (
            rules.limits.len() > MAX_LIMITS,
            "at most 16 limits can be written",
        ),
        (
            limits().any(|limit| !(1..=MAX_AMOUNT).contains(&limit.count)),
            "a limit's count must be from 1 to 2^48",
        ),
        (
            limits().any(|limit| limit.per.is_zero() || limit.per > MAX_SPAN),
            "a limit's span must be above zero and at most a year",
        ),
    ];
    faults
        .into_iter()
        .find(|(is_faulty, _)| *is_faulty)
        .map(|(_, fault)| fault)
}

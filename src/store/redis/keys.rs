//! The names of a host's keys. None has a credential, path or query in it.

use crate::{
    base::Id,
    model::{Part, Scope, exchange::Counter},
};

#[derive(Debug)]
pub(super) struct Keys {
    /// The braces keep all of a host's keys on one node of a cluster.
    base: String,
}

/// What a written limit is called in its key.
pub(super) fn limit_name(limit: Id) -> String {
    format!("{:x}", limit.as_number())
}

impl Keys {
    pub fn new(prefix: &str, host: &str) -> Keys {
        Keys {
            base: format!("{prefix}:{{{host}}}"),
        }
    }

    pub fn host(&self) -> String {
        format!("{}:v3", self.base)
    }

    pub fn worker(&self, worker: u64) -> String {
        format!("{}:v3:worker:{worker:x}", self.base)
    }

    pub fn scope(&self, Scope(scope): Scope) -> String {
        format!("{}:v3:{scope:x}", self.base)
    }

    /// The key that has the written limits of one scope, unit and user's key.
    pub fn accounts(&self, Scope(scope): Scope, unit: Id, key: Id) -> String {
        format!(
            "{}:v3:{scope:x}:limits:{:x}:{:x}",
            self.base,
            unit.as_number(),
            key.as_number()
        )
    }

    /// The counter's key, and its name there.
    pub fn counter(&self, counter: &Counter) -> (String, String) {
        let in_scope =
            |kind, id: Id| format!("{}:{kind}:{:x}", self.scope(counter.scope), id.as_number());
        let (key, name) = match (counter.part, counter.holder) {
            (_, Some(holder)) => {
                return (
                    self.accounts(counter.scope, holder.unit, holder.key),
                    limit_name(holder.limit),
                );
            }
            (Part::Quota(id), _) => (in_scope("quota", id), "quota"),
            (Part::ProbeGate(id), _) => (in_scope("gate", id), "gate"),
            (Part::Host, _) => (self.scope(Scope::NONE), "host"),
            _ => (self.scope(counter.scope), "scope"),
        };
        (key, name.to_owned())
    }

    /// Where releases before 0.3 kept the scope. They had what all scopes share under a scope of zeros.
    pub fn before_0_3(&self, scope: Scope) -> Vec<String> {
        let whole = (scope == Scope::NONE).then(|| self.base.clone());
        whole
            .into_iter()
            .chain([format!("{}:{scope}", self.base)])
            .collect()
    }
}

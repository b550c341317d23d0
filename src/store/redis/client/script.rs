//! Runs the script.

use std::sync::LazyLock;

use redis::{Cmd, Script, Value};

use super::{fault::Fault, supervisor::Client};
use crate::store::redis::wire::{Reply, Request};

const SOURCE: &str = include_str!("../pace.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

impl Client {
    pub async fn run_script(&self, request: &Request) -> Result<Reply, Fault> {
        let unreadable = |_| Fault::Denied("the script's reply cannot be read".into());
        let encoded =
            rmp_serde::to_vec_named(request).map_err(|error| Fault::Denied(error.to_string()))?;
        let command = |name: &str, script: &str| {
            let mut command = Cmd::new();
            command.arg((
                name,
                script,
                request.keys.len(),
                &request.keys[..],
                &encoded[..],
            ));
            command
        };
        let value = match self.send(|| command("EVALSHA", SCRIPT.get_hash())).await {
            // `EVAL` loads the script on just the node that has the keys.
            Err(Fault::Denied(cause)) if cause.contains("NoScript") => {
                self.send(|| command("EVAL", SOURCE)).await?
            }
            result => result?,
        };
        let bytes = if let Value::BulkString(bytes) = value {
            bytes
        } else {
            Vec::new()
        };
        rmp_serde::from_slice(&bytes).map_err(unreadable)
    }
}

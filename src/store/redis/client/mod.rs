//! The transport to a real Redis: running the script, and reading its reply.

mod connection;
mod pushes;
mod sentinel;
mod topology;

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::future::join;
use redis::{Cmd, ErrorKind, RedisError, RedisResult, Script, ServerErrorKind, Value};

use self::connection::Connection;
pub(super) use self::{connection::Client, topology::Topology};
use super::{
    format2::FORMAT,
    link::Keys,
    protocol::message::{Reply, Request, Start, digits},
    transport::{Extent, Fault, Outcome, Signals, Transport},
};
use crate::base::Time;

const SOURCE: &str = include_str!("append.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

impl From<RedisError> for Fault {
    fn from(error: RedisError) -> Fault {
        match error.to_string() {
            _ if error.is_timeout() => Fault::TimedOut,
            cause if error.is_io_error() || error.is_connection_dropped() => Fault::Dropped(cause),
            cause => Fault::Denied(cause),
        }
    }
}

impl Transport for Client {
    fn connect(&self) -> Outcome<'_, ()> {
        Box::pin(async { self.connection().await.map(drop) })
    }

    fn on_fault(self: Arc<Self>) -> Extent {
        self.replace_connections()
    }

    fn exchange<'a>(&'a self, keys: &'a Keys, request: &'a Request) -> Outcome<'a, Reply> {
        Box::pin(async move {
            let connection = self.connection().await?;
            let has_moved = async {
                match &connection.sentinel {
                    Some(sentinel) => sentinel.has_primary_moved().await,
                    None => false,
                }
            };
            let result = match join(self.run(&connection, keys, request), has_moved).await {
                (_, true) => Err(Fault::Dropped("Sentinel has named a new primary".into())),
                (result, false) => result.map_err(Fault::from),
            };
            if let Err(Fault::Dropped(_)) = result {
                self.forget_connection(&connection);
            }
            read(
                result?,
                request,
                connection.reconnected.map(|made| made.elapsed()),
            )
        })
    }

    fn subscribe(self: Arc<Self>, keys: &Keys) -> Signals {
        let channel = self.channel(keys);
        pushes::subscribe(self, channel)
    }
}

impl Client {
    /// Channels belong to no database, so the name has its number.
    fn channel(&self, keys: &Keys) -> String {
        format!("{}@{}", keys.own, self.database())
    }

    async fn run(
        &self,
        connection: &Connection,
        keys: &Keys,
        request: &Request,
    ) -> RedisResult<Value> {
        match connection
            .send(self.command("EVALSHA", SCRIPT.get_hash(), keys, request))
            .await
        {
            // `EVAL` loads the script on just the node that has the key.
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                connection
                    .send(self.command("EVAL", SOURCE, keys, request))
                    .await
            }
            result => result,
        }
    }

    fn command(&self, name: &str, script: &str, keys: &Keys, request: &Request) -> Cmd {
        // With room for all of it, the command need not grow as it is written.
        let size =
            script.len() + keys.own.len() * 2 + request.entry.len() + request.summary.len() + 200;
        let mut command = Cmd::with_capacity(16, size);
        command.arg(name);
        match keys.own == keys.whole {
            true => command.arg((script, 1, &keys.own)),
            false => command.arg((script, 2, &keys.own, &keys.whole)),
        };
        command.arg((
            request.cursor.number,
            digits(request.cursor.stamp),
            &request.entry[..],
        ));
        command.arg((request.ttl.as_millis() as u64, request.known_reset));
        command.arg((u8::from(keys.shares_holds), self.database()));
        let is_plain = request.hold == Time::PAST
            && request.reset_token.is_none()
            && request.summary.is_empty()
            && request.listens_for.is_zero();
        if !is_plain {
            command.arg((
                request.hold.as_micros(),
                request
                    .reset_token
                    .map_or(String::new(), |token| token.to_string()),
            ));
            command.arg((&request.summary[..], request.listens_for.as_micros() as u64));
        }
        command
    }
}

/// Reads the script's reply, which its last lines make.
fn read(value: Value, request: &Request, reconnected: Option<Duration>) -> Result<Reply, Fault> {
    let mut values = value.into_sequence().unwrap_or_default();
    if let [Value::Int(format)] = values[..] {
        let format = Some(format).filter(|format| *format > FORMAT);
        return Err(Fault::Foreign { format });
    }
    values.resize(5, Value::Nil);
    let (now, appended, base, mut entries, rest): (_, u8, _, Vec<_>, Option<_>) =
        redis::from_redis_value(Value::Array(values)).map_err(RedisError::from)?;
    let usual = || {
        (
            0,
            request.known_reset,
            request.cursor.number,
            0,
            Vec::new(),
            String::new(),
        )
    };
    let (hold, reset, from, format, start, denial) = rest.unwrap_or_else(usual);
    let now = Time::from_micros(now);
    if appended > 0 {
        entries.push([digits(now).as_bytes(), &request.entry].concat());
    }
    Ok(Reply {
        now,
        hold: Time::from_micros(hold),
        reset,
        denial: Some(denial).filter(|denial| !denial.is_empty()),
        is_published: appended == 2,
        base,
        start: match format {
            0 => Start::Cursor,
            FORMAT => Start::Summary(start),
            _ => Start::Beginning(start),
        },
        from,
        entries,
        reconnected,
    })
}

//! The transport to a real Redis: running the script, and reading its reply.

mod connection;
mod pushes;
mod topology;

use std::sync::{Arc, LazyLock};

use redis::{Cmd, ErrorKind, RedisError, RedisResult, Script, ServerErrorKind, Value};

use self::connection::Connection;
pub(super) use self::{connection::Client, topology::Topology};
use super::{
    format2::FORMAT,
    link::Keys,
    protocol::message::{Reply, Request, Start, digits},
    transport::{Fault, Outcome, Signals, Transport},
};
use crate::pace::Time;

const SOURCE: &str = include_str!("append.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

impl From<RedisError> for Fault {
    fn from(error: RedisError) -> Fault {
        match error.to_string() {
            _ if error.is_timeout() => Fault::TimedOut,
            cause if error.is_io_error() || error.is_connection_dropped() => Fault::Dropped(cause),
            cause => Fault::Refused(cause),
        }
    }
}

impl Transport for Client {
    fn connect(&self) -> Outcome<'_, ()> {
        Box::pin(async { self.connection().await.map(drop) })
    }

    fn disconnect(&self) {
        self.forget_connections();
    }

    fn exchange<'a>(&'a self, keys: &'a Keys, request: &'a Request) -> Outcome<'a, Reply> {
        Box::pin(async move {
            let connection = self.connection().await?;
            let result = self
                .run(&connection, keys, request)
                .await
                .map_err(Fault::from);
            if let Err(Fault::Dropped(_)) = result {
                self.forget_connection(&connection);
            }
            read(result?, connection.number)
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
        let mut command = redis::cmd(name);
        command.arg((script, 2, &keys.own, &keys.whole));
        command.arg((FORMAT, request.cursor.number, digits(request.cursor.stamp)));
        command.arg((
            &request.entry[..],
            &request.summary[..],
            request.ttl.as_millis() as u64,
        ));
        command.arg((
            request.hold.as_micros(),
            if keys.shares_holds { 2 } else { 1 },
        ));
        command.arg((request.known_reset, u8::from(request.wants_reset)));
        command.arg((self.channel(keys), request.listens_for.as_micros() as u64));
        command
    }
}

/// The script's reply, in the order of its last lines.
type Returned = (
    u8,
    i64,
    i64,
    i64,
    String,
    bool,
    u64,
    u64,
    bool,
    i64,
    Vec<u8>,
    Vec<Vec<u8>>,
);

fn read(value: Value, connection: u64) -> Result<Reply, Fault> {
    if let Some(&[Value::Int(format)]) = value.as_sequence() {
        let format = Some(format).filter(|format| *format > FORMAT);
        return Err(Fault::Foreign { format });
    }
    let returned: Returned = redis::from_redis_value(value).map_err(RedisError::from)?;
    let (
        _,
        now,
        hold,
        reset,
        refusal,
        is_published,
        base,
        from,
        is_continuous,
        format,
        start,
        entries,
    ) = returned;
    Ok(Reply {
        now: Time::from_micros(now),
        hold: Time::from_micros(hold),
        reset,
        refusal: Some(refusal).filter(|refusal| !refusal.is_empty()),
        is_published,
        base,
        start: match format {
            _ if is_continuous => Start::Cursor,
            FORMAT => Start::Summary(start),
            _ => Start::Beginning(start),
        },
        from,
        entries,
        connection,
    })
}

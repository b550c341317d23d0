//! What `append.lua` does to one host's key. `script` holds it against the real one.

use std::collections::BTreeMap;

use crate::{
    base::Time,
    store::redis::protocol::message::{Cursor, Push, Reply, Request, Start, digits, split_stamp},
};

#[derive(Clone, Debug, Default)]
pub struct Key {
    entries: BTreeMap<u64, Vec<u8>>,
    head: Cursor,
    base: u64,
    summary: Vec<u8>,
    /// On Redis's clock, which is `offset` behind the feed's.
    hold: Time,
    offset: i64,
    reset: i64,
    reset_token: Option<u64>,
    listened: Time,
}

impl Key {
    /// Runs the script at `clock`. With a `denial`, Redis does not write.
    pub fn run(
        &mut self,
        request: &Request,
        clock: Time,
        denial: Option<&str>,
    ) -> (Reply, Option<Push>) {
        if denial.is_none() {
            return self.write(request, clock);
        }
        let read = Request {
            cursor: request.cursor,
            ..Request::default()
        };
        let writes = !request.entry.is_empty() || request.reset_token.is_some();
        let reply = Reply {
            denial: denial.filter(|_| writes).map(String::from),
            ..self.write(&read, clock).0
        };
        (reply, None)
    }

    fn write(&mut self, request: &Request, clock: Time) -> (Reply, Option<Push>) {
        if request.reset_token.is_some() && request.reset_token != self.reset_token {
            self.reset_token = request.reset_token;
            self.reset = clock.as_micros().max(self.reset + 1);
            self.hold = Time::PAST;
        }
        let offset = self
            .offset
            .max(self.head.stamp.as_micros() - clock.as_micros());
        if !request.entry.is_empty() {
            self.hold = self.hold.on_clock_ahead_by(self.offset - offset);
            self.offset = offset;
        }
        let now = clock.shifted(offset);

        let at_cursor = self.entries.get(&request.cursor.number);
        let is_continuous = at_cursor
            .and_then(|entry| split_stamp(entry))
            .is_some_and(|(stamp, _)| stamp == request.cursor.stamp);
        let hold = request.hold.shifted(-self.offset);
        if is_continuous && request.known_reset >= self.reset && hold > self.hold.max(clock) {
            self.hold = hold;
        }
        let (from, start) = match self.base {
            _ if is_continuous => (request.cursor.number, Start::Cursor),
            0 => (0, Start::Beginning(Vec::new())),
            base => (base, Start::Summary(self.summary.clone())),
        };
        let push = (!request.entry.is_empty()).then(|| self.append(request, now));
        let entries = self
            .entries
            .range(from + 1..)
            .map(|(_, entry)| entry.clone())
            .collect();
        if push.is_some() && !request.summary.is_empty() && is_continuous && from > self.base {
            self.entries = self.entries.split_off(&self.base);
            self.base = from;
            self.summary.clone_from(&request.summary);
        }
        let push = push.filter(|push| self.listened > now || push.follows.number == 0);
        let reply = Reply {
            now,
            hold: Some(self.hold.shifted(self.offset))
                .filter(|hold| *hold > now)
                .unwrap_or_default(),
            reset: self.reset,
            denial: None,
            is_published: push.is_some(),
            base: self.base,
            start,
            from,
            entries,
            reconnected: None,
        };
        (reply, push)
    }

    fn append(&mut self, request: &Request, now: Time) -> Push {
        let entry = [digits(now).as_bytes(), &request.entry].concat();
        let number = self.head.number + 1;
        self.entries.insert(number, entry.clone());
        self.listened = self.listened.max(now + request.listens_for);
        let follows = std::mem::replace(&mut self.head, Cursor { number, stamp: now });
        Push { follows, entry }
    }
}

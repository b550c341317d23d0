//! The state file, in format 2: one JSON value with every entry, and then a line for each thing that has been spent since.
//!
//! Format 1 had the same first value, with each scope's spending in its own entry, and no lines.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read},
    path::Path,
    time::Duration,
};

use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::entry::{Account, Entry};
use crate::{base::Time, model::Scope};

const FORMAT: u64 = 2;
pub(super) const MAX_FILE_BYTES: u64 = 256 << 20;
/// Past this, the hosts that were called longest ago are dropped, unless they are held.
const MAX_ENTRIES: usize = 100_000;
const MAX_AGE: Duration = Duration::from_secs(30 * 86_400);

/// By host, followed by a space and the scope if there is one.
#[derive(Debug, Default)]
pub(super) struct Entries(pub BTreeMap<String, Entry>);

#[derive(Serialize, Deserialize)]
struct Contents<H> {
    tower_pace_format: u64,
    #[serde(default)]
    hosts: H,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Line {
    /// Replaces the host's entry.
    Host(String, Box<Entry>),
    /// Adds what one attempt was charged, at this time.
    Spent(String, i64, Vec<Account>),
}

impl Line {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(self)?;
        line.push(b'\n');
        Ok(line)
    }
}

pub(super) fn key(host: &str, scope: Scope) -> String {
    match scope {
        Scope::NONE => host.to_owned(),
        scope => format!("{host} {scope}"),
    }
}

impl Entries {
    /// A file that is missing or empty has none.
    pub fn read(path: &Path) -> io::Result<Entries> {
        let mut json = Vec::new();
        match fs::File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => drop(file?.take(MAX_FILE_BYTES + 1).read_to_end(&mut json)?),
        }
        match json.len() as u64 {
            0 => Ok(Entries::default()),
            1..=MAX_FILE_BYTES => Entries::decode(&json),
            _ => Err(io::Error::other("it is over 256 MiB")),
        }
    }

    fn decode(json: &[u8]) -> io::Result<Entries> {
        // The parser's own message could quote the file, which may be anything.
        let damaged = |error: serde_json::Error| {
            let (line, column) = (error.line(), error.column());
            io::Error::other(format!(
                "it is damaged or not a state file (line {line}, column {column}); move it away to start afresh"
            ))
        };
        let reader = || serde_json::Deserializer::from_slice(json);
        let format = Contents::<IgnoredAny>::deserialize(&mut reader())
            .map_err(damaged)?
            .tower_pace_format;
        if !(1..=FORMAT).contains(&format) {
            return Err(io::Error::other(format!(
                "it has format {format} and this release reads up to format {FORMAT}; upgrade tower-pace"
            )));
        }
        let mut reader = reader();
        let mut entries = Entries(Contents::deserialize(&mut reader).map_err(damaged)?.hosts);
        if format == 1 {
            entries.gather_spending();
        }
        for line in reader.into_iter() {
            match line {
                Ok(Line::Host(host, entry)) => drop(entries.0.insert(host, *entry)),
                Ok(Line::Spent(host, time, accounts)) => {
                    entries.0.entry(host).or_default().add(time, accounts)
                }
                // The process ended as it wrote this line, and so never sent the call.
                Err(error) if error.is_eof() => break,
                Err(error) => return Err(damaged(error)),
            }
        }
        Ok(entries)
    }

    fn gather_spending(&mut self) {
        for (key, mut entry) in std::mem::take(&mut self.0) {
            // A host's own entry sorts before those of its scopes.
            if let Some((host, scope)) = key.split_once(' ') {
                self.0
                    .entry(host.to_owned())
                    .or_default()
                    .take_over_from(&mut entry, scope);
            }
            self.0.insert(key, entry);
        }
    }

    /// Leaves out entries that are too old, and then the oldest of the rest until the file is within its limits.
    pub fn encode(&mut self, max_bytes: u64, wall: Time) -> io::Result<Vec<u8>> {
        self.0.retain(|_, entry| entry.worth() > wall - MAX_AGE);
        self.keep_newest(MAX_ENTRIES);
        loop {
            let mut json = serde_json::to_vec(&Contents {
                tower_pace_format: FORMAT,
                hosts: &self.0,
            })?;
            json.push(b'\n');
            if json.len() as u64 <= max_bytes || self.0.is_empty() {
                return Ok(json);
            }
            // A tenth to spare leaves room to grow, so that the next saves need not encode twice.
            let share = 0.9 * max_bytes as f64 / json.len() as f64;
            self.keep_newest((self.0.len() as f64 * share) as usize);
        }
    }

    fn keep_newest(&mut self, count: usize) {
        if self.0.len() > count {
            let mut entries = Vec::from_iter(
                std::mem::take(&mut self.0)
                    .into_iter()
                    .map(|(key, entry)| (entry.worth(), key, entry)),
            );
            entries.select_nth_unstable_by_key(count, |(worth, ..)| std::cmp::Reverse(*worth));
            self.0 = entries
                .into_iter()
                .take(count)
                .map(|(_, key, entry)| (key, entry))
                .collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_would_be_too_large_keeps_its_newest_entries() {
        let entry = |number: i64| {
            let mut entry = Entry::default();
            entry.add(1_000 + number, Vec::new());
            (format!("{number}.test"), entry)
        };
        let json = Entries((0..1_000).map(entry).collect())
            .encode(20_000, Time::PAST)
            .unwrap();
        let kept = Entries::decode(&json).unwrap().0;
        assert!((15_000..=20_000).contains(&json.len()), "{}", json.len());
        assert!(
            (1_000 - kept.len()..1_000).all(|number| kept.contains_key(&format!("{number}.test")))
        );
    }
}

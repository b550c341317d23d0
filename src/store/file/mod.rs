//! A file that carries what one run learned to the next.

mod format;

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock, mpsc},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use self::format::{Clocks, Entry};
use super::sealed;
use crate::{
    ConfigError,
    base::Time,
    lock,
    runtime::{Clock, Flush, Gate, Host, Keeper, Locked},
};

const FORMAT: u64 = 1;
const MAX_FILE_BYTES: u64 = 256 << 20;
/// Past this, the hosts that were called longest ago are dropped, unless they are held.
const MAX_HOSTS: usize = 100_000;
const MAX_AGE: Duration = Duration::from_secs(30 * 86_400);
const SAVE_EVERY: Duration = Duration::from_secs(5);
/// A hold is saved at once, but saves stay this far apart.
const MIN_SAVE_GAP: Duration = Duration::from_millis(200);

/// Keeps each host's discovered pace, budget and hold in a file, so that the next run starts from them.
///
/// A thread replaces the file atomically: soon after each hold, every 5 s while calls are made, on
/// [`flush`](crate::RateLimitLayer::flush), and when the layer's last clone is dropped. It is for one process at
/// a time; to share a budget, use Redis.
///
/// ```no_run
/// use tower_pace::{FileStore, RateLimitLayer};
///
/// let layer = RateLimitLayer::builder().store(FileStore::open("pace.json")?).build();
/// # Ok::<(), tower_pace::ConfigError>(())
/// ```
#[derive(Debug)]
pub struct FileStore {
    path: PathBuf,
    hosts: Mutex<Hosts>,
    /// Held while writing: the file's size and time when we last read or wrote it.
    written: Mutex<Option<(u64, SystemTime)>>,
    saver: OnceLock<mpsc::Sender<Option<Saved>>>,
}

type Saved = oneshot::Sender<io::Result<()>>;

#[derive(Debug, Default)]
struct Hosts {
    /// By host, followed by a space and the scope if there is one. Times are by the wall clock.
    entries: BTreeMap<String, Entry>,
    is_changed: bool,
    /// When the table was last read, by the layer's clock.
    gathered: Time,
}

#[derive(Serialize, Deserialize)]
struct Contents<H> {
    tower_pace_format: u64,
    #[serde(default)]
    hosts: H,
}

impl FileStore {
    /// Reads the file. One that is missing or empty starts with nothing known.
    ///
    /// # Errors
    ///
    /// If it cannot be read, is damaged, was written by a newer release, or its folder does not exist. Such a
    /// file is left as it is.
    pub fn open(path: impl AsRef<Path>) -> Result<FileStore, ConfigError> {
        let path = path.as_ref();
        let open = || -> io::Result<FileStore> {
            // Saves replace the file, which must not replace a link to it or follow a change of directory.
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            if !path.parent().is_some_and(Path::is_dir) {
                return Err(io::Error::other("its folder does not exist"));
            }
            let written = Mutex::new(stamp(&path));
            let hosts = Mutex::new(Hosts {
                entries: read(&path)?,
                ..Hosts::default()
            });
            Ok(FileStore {
                path,
                hosts,
                written,
                saver: OnceLock::new(),
            })
        };
        open().map_err(|error| {
            ConfigError::new(format!("cannot use the state file {path:?}: {error}"))
        })
    }

    fn remember(&self, host: &Arc<Host>) {
        let locked = host.lock();
        let entry = Entry::of(
            locked.state().snapshot(&host.policy().rules),
            clocks(&locked),
        );
        let mut hosts = lock(&self.hosts);
        hosts.is_changed |= match entry {
            Some(entry) => {
                hosts.entries.insert(key(host), entry);
                true
            }
            None => hosts.entries.remove(&key(host)).is_some(),
        };
    }

    fn save(&self, gate: &Gate) -> io::Result<()> {
        let mut written = lock(&self.written);
        let since = std::mem::replace(&mut lock(&self.hosts).gathered, gate.now());
        gate.hosts()
            .iter()
            .filter(|host| host.lock().has_changed_since(since))
            .for_each(|host| self.remember(host));
        let Some(json) = lock(&self.hosts).encode_if_changed(MAX_FILE_BYTES)? else {
            return Ok(());
        };
        let result = self.replace(&json, *written);
        match result {
            Ok(()) => *written = stamp(&self.path),
            Err(_) => lock(&self.hosts).is_changed = true,
        }
        result
    }

    fn replace(&self, json: &[u8], written: Option<(u64, SystemTime)>) -> io::Result<()> {
        if stamp(&self.path) != written {
            read(&self.path)?; // Someone else wrote it. If it is not ours to read, it is not ours to replace.
        }
        let mut file = tempfile::NamedTempFile::new_in(self.path.parent().unwrap_or(&self.path))?;
        file.write_all(json)?;
        file.as_file().sync_all()?;
        file.persist(&self.path)?;
        Ok(())
    }

    fn warn(&self, error: &io::Error) {
        tracing::warn!(file = ?self.path, %error, "cannot save the rate-limit state");
    }
}

impl Hosts {
    /// Leaves out hosts that are too old, and then the oldest of the rest until the file is within its limits.
    fn encode_if_changed(&mut self, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
        if !std::mem::take(&mut self.is_changed) {
            return Ok(None);
        }
        let oldest = Clock::wall() - MAX_AGE;
        self.entries.retain(|_, entry| entry.worth() > oldest);
        self.keep_newest(MAX_HOSTS);
        loop {
            let json = serde_json::to_vec(&Contents {
                tower_pace_format: FORMAT,
                hosts: &self.entries,
            })?;
            if json.len() as u64 <= max_bytes || self.entries.is_empty() {
                return Ok(Some(json));
            }
            // A tenth to spare leaves room to grow, so that the next saves need not encode twice.
            let share = 0.9 * max_bytes as f64 / json.len() as f64;
            self.keep_newest((self.entries.len() as f64 * share) as usize);
        }
    }

    fn keep_newest(&mut self, count: usize) {
        if self.entries.len() > count {
            let mut entries: Vec<_> = std::mem::take(&mut self.entries).into_iter().collect();
            entries
                .select_nth_unstable_by_key(count, |(_, entry)| std::cmp::Reverse(entry.worth()));
            self.entries = entries.into_iter().take(count).collect();
        }
    }
}

fn clocks(host: &Locked<'_>) -> Clocks {
    Clocks {
        now: host.now,
        wall: Clock::wall(),
    }
}

fn key(host: &Host) -> String {
    host.scope.map_or_else(
        || host.name.to_string(),
        |scope| format!("{} {scope}", host.name),
    )
}

fn stamp(path: &Path) -> Option<(u64, SystemTime)> {
    let metadata = fs::metadata(path).ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

fn read(path: &Path) -> io::Result<BTreeMap<String, Entry>> {
    let mut json = Vec::new();
    match fs::File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        file => drop(file?.take(MAX_FILE_BYTES + 1).read_to_end(&mut json)?),
    }
    if json.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is over 256 MiB"));
    }
    if json.is_empty() {
        return Ok(BTreeMap::new());
    }
    // The parser's own message could quote the file, which may be anything.
    let damaged = |error: serde_json::Error| {
        let (line, column) = (error.line(), error.column());
        io::Error::other(format!(
            "it is damaged or not a state file (line {line}, column {column}); move it away to start afresh"
        ))
    };
    match serde_json::from_slice::<Contents<serde::de::IgnoredAny>>(&json)
        .map_err(damaged)?
        .tower_pace_format
    {
        FORMAT => Ok(serde_json::from_slice::<Contents<_>>(&json)
            .map_err(damaged)?
            .hosts),
        format => Err(io::Error::other(format!(
            "it has format {format} and this release reads format {FORMAT}; upgrade tower-pace"
        ))),
    }
}

impl super::Store for FileStore {}

impl sealed::Store for FileStore {
    fn into_keeper(self) -> sealed::Keeper {
        sealed::Keeper(Arc::new(self))
    }
}

impl Keeper for FileStore {
    fn on_start(self: Arc<Self>, gate: &Arc<Gate>) -> io::Result<()> {
        let (sender, requests) = mpsc::channel::<Option<Saved>>();
        self.saver.get_or_init(|| sender);
        let (store, gate) = (Arc::downgrade(&self), Arc::downgrade(gate));
        let mut was_failing = false;
        // Ends when the store is dropped, and the sender with it.
        let saver = move || loop {
            let first = requests.recv_timeout(SAVE_EVERY).ok();
            let flushes: Vec<Saved> = first
                .into_iter()
                .chain(requests.try_iter())
                .flatten()
                .collect();
            let Some((store, gate)) = store.upgrade().zip(gate.upgrade()) else {
                return;
            };
            let result = store.save(&gate);
            result
                .as_ref()
                .err()
                .filter(|_| !was_failing)
                .into_iter()
                .for_each(|error| store.warn(error));
            was_failing = result.is_err();
            drop((store, gate));
            for flush in flushes {
                let copy = result
                    .as_ref()
                    .copied()
                    .map_err(|error| io::Error::new(error.kind(), error.to_string()));
                let _caller_left = flush.send(copy);
            }
            std::thread::sleep(MIN_SAVE_GAP);
        };
        std::thread::Builder::new()
            .name("tower-pace-file".into())
            .spawn(saver)
            .map(drop)
    }

    fn on_stop(&self, gate: &Gate) {
        if let Err(error) = self.save(gate) {
            self.warn(&error);
        }
    }

    fn on_new(&self, host: &Arc<Host>) {
        let Some(entry) = lock(&self.hosts).entries.get(&key(host)).cloned() else {
            return;
        };
        let mut locked = host.lock();
        let rules = &host.policy().rules;
        let mut snapshot = locked.state().snapshot(rules);
        let held_until = entry.recall(&mut snapshot, rules, clocks(&locked));
        locked.state_mut().restore(&snapshot, rules);
        locked.hold_until(held_until);
    }

    fn on_evict(&self, host: &Arc<Host>) {
        self.remember(host);
    }

    fn on_reset(&self, name: &str) {
        let mut hosts = lock(&self.hosts);
        let family = hosts.entries.range_mut(name.to_owned()..format!("{name}!"));
        let emptied = family.filter_map(|(key, entry)| (!entry.forget()).then(|| key.clone()));
        for key in emptied.collect::<Vec<_>>() {
            hosts.entries.remove(&key);
        }
        hosts.is_changed = true;
        self.on_hold();
    }

    fn on_hold(&self) {
        let _stopped = self.saver.get().map(|saver| saver.send(None));
    }

    fn flush(&self, _: &Gate) -> Flush {
        let (sender, saved) = oneshot::channel();
        let _stopped = self.saver.get().map(|saver| saver.send(Some(sender)));
        Box::pin(async { saved.await.map_err(io::Error::other)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_that_outgrows_the_file_loses_its_oldest_hosts() {
        let entry = |age: u64| {
            let saved = (Clock::wall() - Duration::from_secs(age)).as_micros();
            let budget = serde_json::json!({ "quotas": [], "routes": [], "routes_differ": false });
            let entry = serde_json::json!({ "saved": saved, "held_until": 0, "gap": 1, "budget": budget, "written": [] });
            (
                format!("{age}.test"),
                serde_json::from_value(entry).unwrap(),
            )
        };
        let mut hosts = Hosts {
            entries: (0..1_000).map(entry).collect(),
            is_changed: true,
            ..Hosts::default()
        };
        let json = hosts.encode_if_changed(50_000).unwrap().unwrap();
        assert!((40_000..=50_000).contains(&json.len()));

        let kept = serde_json::from_slice::<Contents<BTreeMap<String, Entry>>>(&json)
            .unwrap()
            .hosts;
        assert!((0..kept.len()).all(|age| kept.contains_key(&format!("{age}.test"))));
    }
}

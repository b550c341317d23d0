//! A file that carries what one run learned to the next.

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

use super::sealed;
use crate::{
    ConfigError,
    gate::{Clock, Flush, Gate, Host, Keeper},
    lock,
    pace::{Memory, Time},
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

#[derive(Debug, Serialize, Deserialize)]
struct Entry {
    saved: Time,
    #[serde(flatten)]
    memory: Memory,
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
        let (saved, now) = (Clock::wall(), locked.now.time());
        let memory = locked.inner.state.remember(&host.policy.rules, now, saved);
        let mut hosts = lock(&self.hosts);
        hosts.is_changed |= match memory {
            Some(memory) => {
                hosts.entries.insert(key(host), Entry { saved, memory });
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
        let Some(json) = lock(&self.hosts).encode_if_changed()? else {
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
    fn encode_if_changed(&mut self) -> io::Result<Option<Vec<u8>>> {
        if !std::mem::take(&mut self.is_changed) {
            return Ok(None);
        }
        let now = Clock::wall();
        let worth = |entry: &Entry| entry.saved.max(entry.memory.held_until);
        let mut oldest = now - MAX_AGE;
        if let Some(excess) = self.entries.len().checked_sub(MAX_HOSTS + 1) {
            let mut times: Vec<Time> = self.entries.values().map(worth).collect();
            oldest = oldest.max(*times.select_nth_unstable(excess).1);
        }
        self.entries.retain(|_, entry| worth(entry) > oldest);
        Ok(Some(serde_json::to_vec(&Contents {
            tower_pace_format: FORMAT,
            hosts: &self.entries,
        })?))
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
        let memory = lock(&self.hosts)
            .entries
            .get(&key(host))
            .map(|entry| entry.memory.clone());
        if let Some(memory) = memory {
            let mut locked = host.lock();
            let now = locked.now.time();
            locked
                .inner
                .state
                .recall(&memory, &host.policy.rules, now, Clock::wall());
        }
    }

    fn on_evict(&self, host: &Arc<Host>) {
        self.remember(host);
    }

    fn on_reset(&self, name: &str) {
        let mut hosts = lock(&self.hosts);
        let family = hosts.entries.range(name.to_owned()..format!("{name}!"));
        for key in family.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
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

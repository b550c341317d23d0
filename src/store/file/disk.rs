//! The file itself. It is replaced atomically as a whole, and between those saves lines are added to its end.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use tempfile::NamedTempFile;

use super::format::{Entries, MAX_FILE_BYTES};

#[derive(Debug)]
pub(super) struct Disk {
    path: PathBuf,
    /// The file's size and time when we last read or wrote it.
    stamp: Option<(u64, SystemTime)>,
    /// The file as we last saved it, to add lines to.
    file: Option<File>,
    /// The lines that each host has added since its entry was last brought up to date. A save must repeat them.
    lines: HashMap<Arc<str>, Vec<u8>>,
}

fn stamp(metadata: io::Result<fs::Metadata>) -> Option<(u64, SystemTime)> {
    let metadata = metadata.ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

/// The slow half of a save, which needs no lock: a new file beside `path` that is safely on disk.
pub(super) fn write_beside(path: &Path, json: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(json)?;
    file.as_file().sync_all()?;
    Ok(file)
}

impl Disk {
    pub fn new(path: PathBuf) -> Disk {
        Disk {
            stamp: stamp(fs::metadata(&path)),
            path,
            file: None,
            lines: HashMap::new(),
        }
    }

    /// Whether lines can be added, which is so once the file has been saved in this run.
    pub fn is_open(&self) -> bool {
        self.file.is_some()
    }

    /// Puts `new` in the file's place.
    pub fn replace(&mut self, mut new: NamedTempFile) -> io::Result<()> {
        if stamp(fs::metadata(&self.path)) != self.stamp {
            // Someone else wrote it. If it is not ours to read, it is not ours to replace.
            Entries::read(&self.path)?;
        }
        self.lines
            .values()
            .try_for_each(|lines| new.write_all(lines))?;
        let file = self.file.insert(new.persist(&self.path)?);
        self.stamp = stamp(file.metadata());
        Ok(())
    }

    /// The line is with the system when this returns, so it outlasts the process, though not a loss of power.
    pub fn add_line(&mut self, host: &Arc<str>, line: &[u8]) -> io::Result<()> {
        self.lines.entry(host.clone()).or_default().extend(line);
        let size = self.stamp.map_or(0, |(size, _)| size) + line.len() as u64;
        // After a failure the file may end in half a line, so no more are added before the next save.
        let mut file = self
            .file
            .take()
            .ok_or_else(|| io::Error::other("it has not been saved"))?;
        if size <= MAX_FILE_BYTES {
            file.write_all(line)?;
            self.stamp = stamp(file.metadata());
        }
        self.file = Some(file);
        Ok(())
    }

    /// The host's entry now has all that its lines said.
    pub fn drop_lines(&mut self, host: &str) {
        self.lines.remove(host);
    }
}

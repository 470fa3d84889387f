//! A `checkpoint_dir` that this job alone writes to.
//!
//! A checkpoint gets its final name in one step, when all of it is on the disk, and loses that name before any of it is
//! removed. So whatever has such a name and is not whole has been damaged since.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rankwise_core::checkpoint::{Manifest, outdated};
use rankwise_proto::state::StateFile;
use rankwise_transport::payload::{Payload, file};

use super::folder::{DRIVER_STATE, Folder, MANIFEST, is_own_file};
use super::stored::{Checkpoint, manifest_text};

/// A job that has just been killed may hold its lock for a moment longer.
const LOCK_ATTEMPTS: usize = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(50);

pub(crate) struct LockedFolder {
    pub folder: Folder,
    /// What stands in the lock file. No other job's is the same.
    pub holder: String,
    lock: File,
    /// Of this job's latest attempt.
    last_number: AtomicU64,
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

impl LockedFolder {
    /// Makes the folder if it is missing.
    pub fn lock(folder: Folder, holder: String) -> io::Result<Self> {
        if folder.is_a_checkpoint() {
            return Err(io::Error::other(
                "it is itself a checkpoint; name a folder that holds it, or a link to it",
            ));
        }
        fs::create_dir_all(&folder.0)?;
        let mut lock =
            File::options().read(true).write(true).create(true).truncate(false).open(folder.lock_file())?;
        for attempt in 1.. {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if attempt < LOCK_ATTEMPTS => std::thread::sleep(LOCK_PAUSE),
                Err(TryLockError::WouldBlock) => {
                    let other = io::read_to_string(&lock)?;
                    let other = other.lines().next().unwrap_or("another job");
                    return Err(io::Error::other(format!(
                        "{other} is using it, or a process forked from that; give each job a folder of its own"
                    )));
                }
                Err(TryLockError::Error(cause)) => {
                    return Err(io::Error::other(format!(
                        "it cannot be locked ({cause}); mount it with `flock`"
                    )));
                }
            }
        }
        // Over what is there, so that a job can still resume from a disk that is full.
        lock.write_all(holder.as_bytes())?;
        lock.set_len(holder.len() as u64)?;
        lock.sync_all()?;
        Ok(Self { folder, holder, lock, last_number: AtomicU64::new(0) })
    }

    /// False once the lock file has been removed, so that another job could lock a new one.
    pub fn is_in_force(&self) -> bool {
        fs::read_to_string(self.folder.lock_file()).is_ok_and(|holder| holder == self.holder)
    }

    /// Also removes what earlier attempts have left.
    pub fn begin(&self) -> io::Result<Draft> {
        let listing = self.folder.list()?;
        // Never an earlier attempt's number, since one of its ranks may still be writing.
        let own = self.last_number.load(Ordering::Relaxed);
        let number = listing.committed.union(&listing.partial).copied().fold(own, u64::max).saturating_add(1);
        self.last_number.store(number, Ordering::Relaxed);
        for old in listing.partial {
            let _ = remove_own_files(&self.folder.partial(old));
        }
        fs::create_dir(self.folder.partial(number))?;
        Ok(Draft { folder: self.folder.clone(), number })
    }

    /// Removes the checkpoints before the newest `keep`, but none that the user has added a file to or linked here.
    pub fn prune(&self, damaged: &BTreeSet<u64>, keep: usize) -> io::Result<()> {
        for number in outdated(&self.folder.list()?.committed, damaged, keep) {
            let (path, partial) = (self.folder.committed(number), self.folder.partial(number));
            if fs::symlink_metadata(&path)?.is_dir()
                && own_files(&path)?.len() == fs::read_dir(&path)?.count()
            {
                fs::rename(&path, &partial)?;
                sync(&self.folder.0)?;
                remove_own_files(&partial)?;
            }
        }
        Ok(())
    }
}

impl Drop for LockedFolder {
    /// A child that the program has forked would keep the lock.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

fn own_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    Ok(entries
        .iter()
        .filter(|entry| entry.file_name().to_str().is_some_and(is_own_file))
        .map(fs::DirEntry::path)
        .collect())
}

/// And the folder, unless it has others.
fn remove_own_files(folder: &Path) -> io::Result<()> {
    if fs::symlink_metadata(folder)?.is_dir() {
        own_files(folder)?.iter().try_for_each(fs::remove_file)?;
    }
    fs::remove_dir(folder)
}

/// A checkpoint that is being written.
#[derive(Clone)]
pub(crate) struct Draft {
    folder: Folder,
    number: u64,
}

impl Draft {
    /// What the files of the object at this position in the manifest begin with.
    pub fn prefix(&self, object: usize) -> PathBuf {
        self.folder.partial(self.number).join(format!("{object}."))
    }

    pub fn write_driver_state(&self, state: &Payload) -> io::Result<StateFile> {
        file::write(&self.folder.partial(self.number).join(DRIVER_STATE), state)
    }

    pub fn commit(&self, manifest: Manifest) -> io::Result<Checkpoint> {
        let (partial, path) = (self.folder.partial(self.number), self.folder.committed(self.number));
        let mut file = File::create_new(partial.join(MANIFEST))?;
        file.write_all(manifest_text(&manifest)?.as_bytes())?;
        file.sync_all()?;
        sync(&partial)?;
        fs::rename(partial, &path)?;
        sync(&self.folder.0)?;
        Ok(Checkpoint { path, manifest })
    }

    /// What cannot be removed now is left to the next checkpoint.
    pub fn discard(&self) -> io::Result<()> {
        remove_own_files(&self.folder.partial(self.number))
    }
}

//! A run's folder on this node, with one log file for each rank.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rankwise_proto::messages::agent::LogSpec;
use rankwise_transport::random::random_u64;
use rankwise_transport::runtime::BlockingThread;

use crate::os::folders;
use crate::run_logs::{self, RUN_MARKER};

static USED_FOLDERS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// The default, and every `log_dir` that this agent's jobs have had.
pub(super) fn known_folders() -> BTreeSet<PathBuf> {
    USED_FOLDERS.lock().iter().cloned().chain(run_logs::default_folder()).collect()
}

pub struct RunFolder {
    path: PathBuf,
    max_size: u64,
    /// Tells other runs that this one is not over.
    _lock: File,
}

impl RunFolder {
    /// It blocks.
    pub fn create(spec: &LogSpec) -> io::Result<Self> {
        let runs = spec.folder.clone().or_else(run_logs::default_folder);
        let runs = runs.ok_or_else(|| io::Error::other("this user has no home folder"))?;
        let path = std::path::absolute(runs.join(folders::file_name(&spec.run)))?;
        let located = |cause: io::Error| io::Error::new(cause.kind(), format!("{}: {cause}", path.display()));
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(located)?;
        let lock = File::open(&path).map_err(located)?;
        let _ = lock.try_lock_shared();
        // Nodes that share the folder each add a line, and the first counts.
        let marker = File::options().create(true).append(true).open(path.join(RUN_MARKER));
        marker
            .and_then(|mut marker| marker.write_all(format!("{:016x}\n", random_u64()?).as_bytes()))
            .map_err(located)?;
        USED_FOLDERS.lock().insert(runs.clone());
        let keep = spec.keep_runs;
        let own = path.clone();
        // Removing large logs takes a while. If no thread is to be had, the next run does it.
        let _ = BlockingThread::new("rankwise-prune").start(move || prune(&runs, &own, keep));
        Ok(Self { path, max_size: spec.max_size, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path of a rank's file, and what opens it. After a restart, the file goes on.
    pub(super) fn log_of(
        &self,
        group: &str,
        rank: usize,
        restart_count: usize,
    ) -> (PathBuf, impl FnOnce() -> io::Result<LogFile> + use<>) {
        let path = self.path.join(format!("{}.{rank}.log", folders::file_name(group)));
        let half = (self.max_size / 2).max(1);
        (path.clone(), move || {
            let file = File::options().create(true).append(true).open(&path)?;
            let mut log = LogFile { size: file.metadata()?.len(), file, path, half };
            if restart_count > 0 {
                log.append(format!("--- rankwise: restart {restart_count} ---\n").as_bytes())?;
            }
            Ok(log)
        })
    }
}

/// Keeps the newest `keep` finished runs.
fn prune(runs: &Path, own: &Path, keep: u64) {
    let started =
        |folder: PathBuf| Some((fs::metadata(folder.join(RUN_MARKER)).ok()?.modified().ok()?, folder));
    let is_over = |folder: &Path| {
        folder != own
            && File::open(folder)
                .is_ok_and(|lock| !matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)))
    };
    let all = fs::read_dir(runs).into_iter().flatten().filter_map(|entry| started(entry.ok()?.path()));
    let mut finished: Vec<_> = all.filter(|(_, folder)| is_over(folder)).collect();
    finished.sort();
    for (_, folder) in finished.iter().rev().skip(usize::try_from(keep).unwrap_or(usize::MAX)) {
        folders::remove_unless_locked(folder);
    }
}

/// When the file reaches half the limit it replaces `NAME.old`, so the newest output is always kept.
pub(super) struct LogFile {
    path: PathBuf,
    file: File,
    size: u64,
    half: u64,
}

impl LogFile {
    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.size >= self.half {
                fs::rename(&self.path, self.path.with_added_extension("old"))?;
                self.file = File::create(&self.path)?;
                self.size = 0;
            }
            let (now, later) = bytes.split_at((self.half - self.size).min(bytes.len() as u64) as usize);
            self.file.write_all(now)?;
            self.size += now.len() as u64;
            bytes = later;
        }
        Ok(())
    }
}

impl Write for LogFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! Reads the run folders on this machine.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rankwise_proto::messages::logs::{LogSelection, RunView};

use crate::os::folders;

/// Only folders with this file in them are runs, since `log_dir` may hold the user's own. It holds a random number,
/// which tells a folder that nodes share from one of the same name on each, or nothing.
pub const RUN_MARKER: &str = ".rankwise-run";

const LOOK_EVERY: Duration = Duration::from_millis(100);

pub fn default_folder() -> Option<PathBuf> {
    Some(folders::state()?.join("runs"))
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_running(run: &Path) -> bool {
    File::open(run).is_ok_and(|lock| matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)))
}

/// By group, as its files spell it, and rank.
fn files(run: &Path) -> BTreeMap<(String, usize), PathBuf> {
    let read = |path: PathBuf| {
        let name = name_of(&path);
        let (group, rank) = name.strip_suffix(".log")?.rsplit_once('.')?;
        Some(((group.to_owned(), rank.parse().ok()?), path))
    };
    entries(run).filter_map(read).collect()
}

/// Oldest first, each with its path.
pub fn runs(folder: &Path) -> Vec<(PathBuf, RunView)> {
    let read = |run: PathBuf| {
        let marker = run.join(RUN_MARKER);
        let (metadata, number) =
            (fs::metadata(&marker).ok()?, fs::read_to_string(&marker).unwrap_or_default());
        let view = RunView {
            name: name_of(&run),
            folder_id: number
                .lines()
                .next()
                .map_or_else(|| metadata.ino().to_string(), |first| format!("{first:.16}")),
            started: metadata.modified().ok()?,
            is_running: is_running(&run),
            logs: files(&run).into_keys().collect(),
        };
        Some((run, view))
    };
    let mut runs: Vec<_> = entries(folder).filter_map(read).collect();
    runs.sort_by(|(_, a), (_, b)| (a.started, &a.name).cmp(&(b.started, &b.name)));
    runs
}

/// One rank's log, through its rotations.
struct Tail {
    path: PathBuf,
    mark: String,
    file: BufReader<File>,
    unfinished: Vec<u8>,
}

impl Tail {
    fn open(path: PathBuf, mark: String) -> io::Result<Self> {
        let oldest = File::open(path.with_added_extension("old")).or_else(|_| File::open(&path))?;
        Ok(Self { path, mark, file: BufReader::new(oldest), unfinished: Vec::new() })
    }

    fn show(&mut self, out: &mut dyn Write) -> io::Result<()> {
        loop {
            // First, so that the file is read to its end after it was replaced.
            let own = self.file.get_ref().metadata()?.ino();
            let next = File::open(&self.path)
                .ok()
                .filter(|next| next.metadata().is_ok_and(|next| next.ino() != own));
            while self.file.read_until(b'\n', &mut self.unfinished)? > 0 && self.unfinished.ends_with(b"\n") {
                out.write_all(self.mark.as_bytes())
                    .and_then(|()| out.write_all(&std::mem::take(&mut self.unfinished)))?;
            }
            let Some(next) = next else { return Ok(()) };
            self.file = BufReader::new(next);
        }
    }
}

/// Writes whole lines, marked with their rank unless one is selected. It blocks, and flushes before each pause.
pub fn show(run: &Path, selection: &LogSelection, out: &mut dyn Write) -> io::Result<()> {
    let is_one_rank = selection.group.is_some() && selection.rank.is_some();
    let mut tails = BTreeMap::new();
    loop {
        let goes_on = selection.follow && is_running(run);
        for (key, path) in files(run).into_iter().filter(|(key, _)| selection.includes(key)) {
            let mark = if is_one_rank { String::new() } else { format!("[{} {}] ", key.0, key.1) };
            // A file that is missing is just being rotated.
            let Some(mut tail) = tails.remove(&key).or_else(|| Tail::open(path, mark).ok()) else {
                continue;
            };
            tail.show(out)?;
            tails.extend(goes_on.then_some((key, tail)));
        }
        out.flush()?;
        if !goes_on {
            return Ok(());
        }
        std::thread::sleep(LOOK_EVERY);
    }
}

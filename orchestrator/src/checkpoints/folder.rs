//! The names in a `checkpoint_dir`.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

/// Unlike `checkpoint-`, no trainer's own folders begin so.
const PREFIX: &str = "rankwise-";
/// Of a checkpoint that is being written or removed. It is never read.
const PARTIAL: &str = ".partial";

pub(super) const MANIFEST: &str = "manifest.json";
pub(super) const DRIVER_STATE: &str = "driver.state";

/// Whether a file in a checkpoint's folder is one that Rankwise writes.
pub(super) fn is_own_file(name: &str) -> bool {
    let is_number = |text: &str| text.parse::<usize>().is_ok();
    let numbers = name.strip_suffix(".state").and_then(|stem| stem.split_once('.'));
    [MANIFEST, DRIVER_STATE].contains(&name)
        || numbers.is_some_and(|(object, rank)| is_number(object) && is_number(rank))
}

/// The numbers of a folder's checkpoints.
#[derive(Default)]
pub(crate) struct Listing {
    pub committed: BTreeSet<u64>,
    pub partial: BTreeSet<u64>,
}

#[derive(Clone)]
pub(crate) struct Folder(pub PathBuf);

impl Folder {
    pub fn committed(&self, number: u64) -> PathBuf {
        self.0.join(format!("{PREFIX}{number:06}"))
    }

    pub fn partial(&self, number: u64) -> PathBuf {
        self.0.join(format!("{PREFIX}{number:06}{PARTIAL}"))
    }

    pub fn lock_file(&self) -> PathBuf {
        self.0.join("rankwise.lock")
    }

    /// Whether the user has named one checkpoint in place of the folder that holds it.
    pub fn is_a_checkpoint(&self) -> bool {
        [MANIFEST, DRIVER_STATE].iter().all(|name| self.0.join(name).exists())
    }

    pub fn list(&self) -> io::Result<Listing> {
        let mut listing = Listing::default();
        for entry in std::fs::read_dir(&self.0)? {
            let path = entry?.path();
            match number_in(&path) {
                Some(number) if path == self.committed(number) => listing.committed.insert(number),
                Some(number) if path == self.partial(number) => listing.partial.insert(number),
                _ => continue,
            };
        }
        Ok(listing)
    }
}

fn number_in(path: &Path) -> Option<u64> {
    path.file_stem()?.to_str()?.strip_prefix(PREFIX)?.parse().ok()
}

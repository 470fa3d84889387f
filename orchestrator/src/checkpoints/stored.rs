//! One checkpoint that has been committed, and its manifest's file.

use std::io;
use std::path::{Path, PathBuf};

use rankwise_core::checkpoint::{FORMAT, Manifest, SavedState};
use rankwise_proto::state::StateFile;
use rankwise_transport::payload::file::FileError;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::folder::MANIFEST;

/// All that any format has in common.
#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct ManifestFile {
    format: u32,
    /// Of the text of `checkpoint`.
    blake3: String,
    checkpoint: Box<RawValue>,
}

pub(super) fn manifest_text(manifest: &Manifest) -> io::Result<String> {
    let checkpoint = RawValue::from_string(serde_json::to_string_pretty(manifest)?)?;
    let blake3 = blake3::hash(checkpoint.get().as_bytes()).to_string();
    Ok(serde_json::to_string_pretty(&ManifestFile { format: FORMAT, blake3, checkpoint })? + "\n")
}

pub(crate) struct Checkpoint {
    pub path: PathBuf,
    pub manifest: Manifest,
}

impl Checkpoint {
    /// Reads and checks the manifest, and no state.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let file = path.join(MANIFEST);
        let text = std::fs::read(&file).map_err(|cause| FileError::of(&file, &cause))?;
        let malformed = |cause| FileError::Damaged(format!("{MANIFEST} is malformed: {cause}"));
        let Versioned { format } = serde_json::from_slice(&text).map_err(malformed)?;
        if format > FORMAT {
            return Err(FileError::Unreadable(format!(
                "{} is of format {format}, and this release reads up to {FORMAT}; upgrade Rankwise",
                path.display()
            )));
        }
        let ManifestFile { blake3, checkpoint, .. } = serde_json::from_slice(&text).map_err(malformed)?;
        if blake3::hash(checkpoint.get().as_bytes()).to_string() != blake3 {
            return Err(FileError::Damaged(format!("{MANIFEST} does not have its hash")));
        }
        let manifest: Manifest = serde_json::from_str(checkpoint.get()).map_err(malformed)?;
        match manifest.contradiction() {
            Some(problem) => Err(FileError::Damaged(format!("{MANIFEST} is wrong: {problem}"))),
            None => Ok(Self { path: path.to_owned(), manifest }),
        }
    }

    pub fn file_of(&self, state: &SavedState) -> StateFile {
        StateFile { path: self.path.join(&state.file).into(), size: state.size, blake3: state.blake3.clone() }
    }
}

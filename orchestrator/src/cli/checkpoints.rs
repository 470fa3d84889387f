//! `rankwise checkpoints`.

use std::path::PathBuf;

use bytesize::ByteSize;
use rankwise_core::checkpoint::{Manifest, SavedObject};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_transport::payload::file::{self, FileError};
use serde_json::json;

use super::output::{print, print_json};
use super::table;
use crate::checkpoints::{Checkpoint, Folder};

#[derive(clap::Args)]
pub(super) struct Options {
    /// A job's `checkpoint_dir`, or one checkpoint in it
    dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Row {
    name: String,
    state: &'static str,
    manifest: Option<Manifest>,
    problems: Vec<String>,
}

impl Row {
    fn new(path: &std::path::Path, state: &'static str) -> Self {
        let name = path.file_name().unwrap_or_default().display().to_string();
        Self { name, state, manifest: None, problems: Vec::new() }
    }

    /// `None` if a running job has removed it meanwhile.
    fn verified(path: &std::path::Path) -> Option<Self> {
        let (manifest, faults) = match Checkpoint::open(path) {
            Ok(checkpoint) => {
                let faults = checkpoint
                    .manifest
                    .states()
                    .filter_map(|state| file::verify(&checkpoint.file_of(state)).err());
                let faults = faults.collect();
                (Some(checkpoint.manifest), faults)
            }
            Err(fault) => (None, vec![fault]),
        };
        let state = match faults.iter().any(|fault| matches!(fault, FileError::Damaged(_))) {
            true => "damaged",
            false if faults.is_empty() => "whole",
            false => "unreadable",
        };
        let problems = faults.iter().map(FileError::to_string).collect();
        path.symlink_metadata().is_ok().then(|| Self { manifest, problems, ..Self::new(path, state) })
    }

    fn size(&self) -> Option<u64> {
        Some(self.manifest.as_ref()?.states().fold(0, |size, state| state.size.saturating_add(size)))
    }

    fn objects(&self) -> impl Iterator<Item = &SavedObject> {
        self.manifest.iter().flat_map(|manifest| &manifest.objects)
    }

    fn time(&self) -> Option<String> {
        self.manifest.as_ref().map(|manifest| manifest.time.clone())
    }

    fn cells(&self) -> [String; 5] {
        let object = |object: &SavedObject| {
            format!("{} ({}) x{}", object.worker, object.roles.join(", "), object.ranks)
        };
        [
            self.name.clone(),
            self.state.to_owned(),
            self.time().unwrap_or_default(),
            self.size().map(|size| ByteSize(size).to_string()).unwrap_or_default(),
            self.objects().map(object).collect::<Vec<_>>().join(", "),
        ]
    }

    fn json(&self) -> serde_json::Value {
        let object = |one: &SavedObject| json!({"worker": one.worker, "roles": one.roles, "ranks": one.ranks, "layout": one.layout});
        let objects: Vec<_> = self.objects().map(object).collect();
        json!({
            "name": self.name, "state": self.state, "time": self.time(), "size": self.size(),
            "objects": objects, "problems": self.problems,
        })
    }
}

/// The status is 1 if any checkpoint is damaged or cannot be read.
pub(super) fn run(options: &Options) -> Result<i32, Error> {
    let (folder, dir) = (Folder(options.dir.clone()), options.dir.display());
    let unlisted = |cause| {
        error(ErrorKind::Config, format!("cannot list {dir}: {cause}; name a job's `checkpoint_dir`"))
    };
    let listing = folder.list().map_err(unlisted)?;
    let mut rows: Vec<Row> =
        listing.committed.iter().filter_map(|&number| Row::verified(&folder.committed(number))).collect();
    rows.extend(listing.partial.iter().map(|&number| Row::new(&folder.partial(number), "unfinished")));
    if folder.is_a_checkpoint() {
        rows.extend(Row::verified(&folder.0));
    }
    if options.json {
        print_json(&json!({"checkpoints": rows.iter().map(Row::json).collect::<Vec<_>>()}))?;
    } else if rows.is_empty() {
        print(|out| writeln!(out, "there is no checkpoint in {dir}"))?;
    } else {
        print(|out| {
            table::write(
                out,
                ["CHECKPOINT", "STATE", "TIME", "SIZE", "OBJECTS"],
                rows.iter().map(Row::cells),
            )?;
            let mut problems =
                rows.iter().flat_map(|row| row.problems.iter().map(|problem| (&row.name, problem)));
            problems.try_for_each(|(name, problem)| writeln!(out, "{name}: {}", table::harmless(problem)))
        })?;
    }
    Ok(i32::from(rows.iter().any(|row| !row.problems.is_empty())))
}

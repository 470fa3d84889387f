//! A rank's part in a checkpoint: it writes its own state, and reads those that it needs.

use std::ffi::OsStr;
use std::path::Path;

use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::Failure;
use rankwise_proto::state::{StateFile, StateLayout};
use rankwise_transport::limits::explained;
use rankwise_transport::payload::file::{self, FileError};
use rankwise_transport::payload::{Decoder, Payload, shards};

fn failure(problem: impl ToString) -> Failure {
    Failure::new(ErrorKind::Checkpoint, problem.to_string())
}

/// Gives `state` with its file in the place of its value.
pub(super) fn save(
    state: Payload,
    layout: StateLayout,
    prefix: &OsStr,
    rank: usize,
) -> Result<Payload, Failure> {
    let mut path = prefix.to_owned();
    path.push(format!("{rank}.state"));
    if layout != StateLayout::Sharded {
        return write(path.as_ref(), &state);
    }
    let (item_count, value) = shards::open(state).map_err(failure)?;
    Ok(shards::shard(item_count, write(path.as_ref(), &value)?))
}

fn write(path: &Path, value: &Payload) -> Result<Payload, Failure> {
    if value.handles().next().is_some() {
        return Err(failure(
            "its state has a `Remote`, which ends with the job; fetch it, and save the value",
        ));
    }
    let unwritable = |cause| failure(format_args!("cannot write {}: {}", path.display(), explained(&cause)));
    Payload::of(&file::write(path, value).map_err(unwritable)?).map_err(failure)
}

/// Gives a `#[restore]`'s argument with values in the place of their files.
pub(super) fn load(argument: Payload, layout: StateLayout) -> Result<Payload, Failure> {
    let mut files = Decoder::new(argument);
    if layout != StateLayout::Sharded {
        return read(&files.take().map_err(failure)?);
    }
    let (items, mut loaded) = (files.take().map_err(failure)?, Vec::new());
    while !files.is_at_end() {
        loaded.push(shards::shard(files.take().map_err(failure)?, read(&files.take().map_err(failure)?)?));
    }
    Ok(shards::share(items, &loaded))
}

fn read(stored: &StateFile) -> Result<Payload, Failure> {
    let folder = Path::new(&stored.path).parent().unwrap_or(Path::new(""));
    file::read(stored).map_err(|cause| match folder.exists() {
        true => failure(format_args!("the checkpoint {} cannot be used: {cause}", folder.display())),
        false => {
            failure(format_args!("the checkpoint {} is gone, or its node does not see it", folder.display()))
        }
    })
}

/// Gives what is wrong with each of the files that is damaged.
pub(super) fn verify(files: &Payload) -> Result<Payload, Failure> {
    let mut damage = Vec::new();
    for stored in files.value::<Vec<StateFile>>().map_err(failure)? {
        match file::verify(&stored) {
            Ok(()) => {}
            Err(FileError::Damaged(problem)) => damage.push(problem),
            Err(FileError::Unreadable(problem)) => return Err(failure(problem)),
        }
    }
    Payload::of(&damage).map_err(failure)
}

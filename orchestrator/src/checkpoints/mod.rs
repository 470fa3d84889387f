//! Checkpoints as they lie on a disk. Everything here blocks.

mod folder;
mod locked;
mod stored;

pub(crate) use self::folder::Folder;
pub(crate) use self::locked::{Draft, LockedFolder};
pub(crate) use self::stored::Checkpoint;

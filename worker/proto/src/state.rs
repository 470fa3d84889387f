//! What a rank's `#[snapshot]` gives, on its way to a `#[restore]`.
//!
//! A state is one value, or in a checkpoint the [`StateFile`] that has it. A shard has its number of items before it.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// How a worker's state lies over its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateLayout {
    /// Each rank has its own, which no other can use.
    PerRank,
    /// All have the same.
    Replicated,
    /// Each has one stretch of a batch.
    Sharded,
}

impl std::fmt::Display for StateLayout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::PerRank => "one for each rank",
            Self::Replicated => "replicated",
            Self::Sharded => "sharded",
        })
    }
}

/// A file with one state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateFile {
    #[serde(with = "crate::encoding::os_bytes")]
    pub path: OsString,
    pub size: u64,
    /// Of the whole file, in hexadecimal.
    pub blake3: String,
}

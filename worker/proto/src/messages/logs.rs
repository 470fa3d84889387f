//! What `rankwise logs` asks of a node, and what it answers.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogRequest {
    /// Where the runs are. Without it, the node looks in its default folder and in those that its jobs have named.
    #[serde(with = "crate::encoding::any_path")]
    pub folder: Option<PathBuf>,
    pub query: LogQuery,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LogQuery {
    Runs,
    /// Of the run with this name.
    Lines(String, LogSelection),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogSelection {
    /// As its files spell it.
    pub group: Option<String>,
    pub rank: Option<usize>,
    /// Whether to go on until the run ends.
    pub follow: bool,
}

impl LogSelection {
    pub fn includes(&self, (group, rank): &(String, usize)) -> bool {
        self.group.as_ref().is_none_or(|wanted| wanted == group)
            && self.rank.is_none_or(|wanted| wanted == *rank)
    }
}

/// A run's folder, as one node sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunView {
    pub name: String,
    /// Equal on nodes that share the folder.
    pub folder_id: String,
    pub started: SystemTime,
    pub is_running: bool,
    /// Each by its group, as its files spell it, and its rank.
    pub logs: Vec<(String, usize)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum LogReply {
    Run(RunView),
    /// A line may go on in the next.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    Failed(String),
    End,
}

//! The nodes that a driver has declared lost, for whatever in this process waits on one.
//!
//! A frozen node's kernel keeps its connections open, so only the driver's word can end such a wait.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use rankwise_proto::ids::JobNode;
use tokio::sync::watch;

/// Each with what its agent did.
static LOST: LazyLock<watch::Sender<BTreeMap<JobNode, String>>> = LazyLock::new(watch::Sender::default);

pub fn note(node: JobNode, why: &str) {
    LOST.send_modify(|lost| _ = lost.insert(node, why.to_owned()));
}

pub(crate) fn why_lost(node: JobNode) -> Option<String> {
    LOST.borrow().get(&node).cloned()
}

/// Waits until the node is lost, and gives what its agent did.
pub async fn until_lost(node: JobNode) -> String {
    let _ = LOST.subscribe().wait_for(|lost| lost.contains_key(&node)).await;
    why_lost(node).unwrap_or_default()
}

//! Asks the nodes where their ranks are.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use rankwise_core::stacks::merge;
use rankwise_proto::messages::agent::{Answer, Ask};
use rankwise_proto::messages::stack::{SharedStack, Stack};
use rankwise_proto::messages::status::{RankView, STACKS_TIMEOUT};
use tokio::time::timeout;

use super::group_launch::GroupLaunch;
use super::node_launch::NodeLaunch;

async fn ask(node: &NodeLaunch, wanted: &BTreeSet<usize>) -> BTreeMap<usize, Vec<Stack>> {
    let ranks: Vec<usize> = node.ranks.iter().copied().filter(|rank| wanted.contains(rank)).collect();
    if ranks.is_empty() {
        return BTreeMap::new();
    }
    let why = match timeout(STACKS_TIMEOUT, node.ask(Ask::Stacks(ranks.clone()))).await {
        Ok(Ok(Answer::Stacks(stacks))) => return stacks,
        Ok(Ok(Answer::Refused(why))) => why,
        Ok(Err(deed)) => format!("its node's agent {deed}"),
        Ok(Ok(_)) | Err(_) => "its node does not answer".to_owned(),
    };
    ranks.into_iter().map(|rank| (rank, vec![Stack::Unreadable(why.clone())])).collect()
}

/// Of the ranks of `views`, which ascend. Call it on the control runtime.
pub(crate) async fn stacks(launch: Option<&GroupLaunch>, views: &[&RankView]) -> Vec<SharedStack> {
    let wanted = views.iter().map(|view| view.rank).collect();
    let nodes = launch.map(GroupLaunch::node_launches).unwrap_or_default();
    let asked: Vec<_> = nodes.iter().map(|node| ask(node, &wanted)).collect();
    let mut all: BTreeMap<usize, Vec<Stack>> = join_all(asked).await.into_iter().flatten().collect();
    let absent = || vec![Stack::Unreadable("it has no process".to_owned())];
    merge(views.iter().map(|&view| (view, all.remove(&view.rank).unwrap_or_else(absent))))
}

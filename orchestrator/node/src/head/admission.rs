//! Which nodes a head takes.

use std::collections::BTreeSet;

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::messages::head::{NodeInfo, NodeRank};

use crate::os::role::own_interpreter;

/// What a head is for.
#[derive(Clone)]
pub enum HeadMode {
    OneMachine,
    /// With node 0's place in the job, which the others' must match.
    Job(NodeRank),
    Standing,
}

impl HeadMode {
    /// How many nodes must have joined before anything is placed. Under `rankwise run`, the driver waits for them.
    pub(super) fn awaited_nodes(&self) -> usize {
        match self {
            Self::Job(NodeRank { nnodes, run_id: None, .. }) => *nnodes,
            _ => 1,
        }
    }

    /// Gives the node a node rank, if it leaves that to the head. `others` have joined before it.
    ///
    /// A refusal of the kind `Placement` is one for now: a script's replacement node may come before the old one is gone.
    pub(super) fn admit(
        &self,
        info: &mut NodeInfo,
        others: &[&NodeInfo],
        has_started: bool,
    ) -> Result<(), Box<Report>> {
        let node_rank = |info: &NodeInfo| info.in_job.as_ref().map(|in_job| in_job.node_rank);
        if let Some(in_job) = info.in_job.as_mut().filter(|in_job| in_job.is_flexible) {
            let taken: BTreeSet<usize> = others.iter().filter_map(|other| node_rank(other)).collect();
            in_job.node_rank = (1..).find(|node_rank| !taken.contains(node_rank)).unwrap_or(0);
        }
        // A config would be spread over a spare as well.
        let may_be_spare = info.share.as_ref().is_some_and(|share| share.processes.is_some());
        let [count_name, rank_name] = match info.share {
            Some(_) => ["`--nnodes`", "`--node-rank` "],
            None => ["RANKWISE_NNODES", "RANKWISE_NODE_RANK="],
        };
        let mut is_taken = false;
        let problem = match (self, &info.in_job) {
            (Self::Job(_), None) => {
                "the head belongs to one job, and is no standing cluster; start one with `rankwise head`"
                    .to_owned()
            }
            (Self::Job(ours), Some(theirs)) if ours.run_id != theirs.run_id => {
                let [ours, theirs] = [ours, theirs].map(|in_job| in_job.run_id.clone().unwrap_or_default());
                format!(
                    "its `--rdzv-id` is `{theirs}`, and node 0's is `{ours}`; give each job a port of its own"
                )
            }
            (Self::Job(ours), Some(theirs)) if !ours.program.is_same_build(&theirs.program) => {
                let fix = match own_interpreter() {
                    Some(_) => "install the same versions on every machine",
                    None => "copy one executable to every machine",
                };
                format!("it runs {}, and node 0 runs {}; {fix}", theirs.program, ours.program)
            }
            (Self::Job(ours), Some(theirs)) if ours.nnodes != theirs.nnodes => {
                format!(
                    "its number of nodes ({count_name}) is {}, and node 0's is {}",
                    theirs.nnodes, ours.nnodes
                )
            }
            (Self::Job(ours), Some(theirs))
                if theirs.node_rank >= ours.nnodes && !(theirs.is_flexible && may_be_spare) =>
            {
                is_taken = true;
                format!("the job has all its {} nodes", ours.nnodes)
            }
            (Self::Job(_), Some(theirs)) => {
                is_taken = true;
                match others.iter().find(|other| node_rank(other) == Some(theirs.node_rank)) {
                    Some(other) => format!(
                        "node {} already has {rank_name}{}; give each machine its own",
                        other.name, theirs.node_rank
                    ),
                    None => return Ok(()),
                }
            }
            (_, Some(_)) => {
                "the head is a standing cluster's; run the program once, with only RANKWISE_HEAD set"
                    .to_owned()
            }
            (_, None) => return Ok(()),
        };
        let is_for_now = is_taken && has_started && info.share.is_some();
        Err(Box::new(Report::new(if is_for_now { ErrorKind::Placement } else { ErrorKind::Config }, problem)))
    }
}

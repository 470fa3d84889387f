//! Finds the nodes for ranks that are about to start. The head moves those whose node or GPU has failed.

use std::collections::BTreeMap;
use std::sync::Arc;

use rankwise_proto::error::{ErrorKind, RankLocation, Report};
use rankwise_proto::ids::{LaunchId, NodeId};
use rankwise_proto::mesh::Axis;
use rankwise_proto::messages::head::Want;
use rankwise_proto::resources::{Device, GroupSpec};

use super::node_launch::{LaunchResult, NodeLaunch};
use crate::driver::services::JobServices;

pub(super) struct NodeSearch<'a> {
    pub services: &'a JobServices,
    pub group: &'a GroupSpec,
    /// Ascending.
    pub ranks: &'a [usize],
    pub replicas: Axis,
    pub restart_count: usize,
}

impl NodeSearch<'_> {
    /// In rank order.
    pub async fn run(&self) -> LaunchResult<Vec<Arc<NodeLaunch>>> {
        self.services.agents.forget_failed_dials();
        loop {
            match self.as_placed() {
                Ok(launches) if self.replace_faulty_gpus(&launches).await? => {}
                Ok(launches) => return Ok(launches),
                Err(cause) => self.move_off_lost_nodes(cause).await?,
            }
        }
    }

    /// Fails if one of the nodes is lost, or was never linked to.
    fn as_placed(&self) -> LaunchResult<Vec<Arc<NodeLaunch>>> {
        let name = self.group.name();
        let unreachable =
            || Report::new(ErrorKind::WorkerLost, "one of its nodes cannot be reached").in_group(name);
        let placements = self.services.placements(name);
        let mut sorted = BTreeMap::<(usize, NodeId), Vec<usize>>::new();
        for &rank in self.ranks {
            let node = placements.get(rank).ok_or_else(unreachable)?.node;
            sorted.entry((self.replicas.coordinate(rank), node)).or_default().push(rank);
        }
        let mut launches = Vec::new();
        for ((replica, node), ranks) in sorted {
            launches.push(Arc::new(NodeLaunch {
                id: LaunchId(self.services.fresh_id()),
                group: name.to_owned(),
                replica,
                restart_count: self.restart_count,
                agent: self.services.agents.get(node).ok_or_else(unreachable)?,
                ranks,
            }));
        }
        launches.sort_by_key(|launch| launch.ranks[0]);
        match launches.iter().find_map(|launch| Some(launch.node_lost(&launch.agent.loss()?))) {
            Some(cause) => Err(Box::new(cause)),
            None => Ok(launches),
        }
    }

    /// Gives `cause` back if the ranks may not move, or cannot.
    async fn move_off_lost_nodes(&self, cause: Box<Report>) -> LaunchResult<()> {
        if self.group.max_restarts == 0 || self.services.is_one_machine {
            return Err(cause);
        }
        let unreachable = self.services.agents.unreachable();
        let known = unreachable.clone();
        match self.services.reserve(Want::Move { group: self.group.name().to_owned(), unreachable }).await {
            // A spare that turns out to be unreachable is one more node to avoid.
            Err(failure) if self.services.agents.unreachable().iter().all(|node| known.contains(node)) => {
                Err(Box::new(cause.note(format!("it could not be moved: {failure}"))))
            }
            _ => Ok(()),
        }
    }

    /// Returns whether the launches had any, and so are out of date.
    async fn replace_faulty_gpus(&self, launches: &[Arc<NodeLaunch>]) -> LaunchResult<bool> {
        if self.group.demand.device != Device::Gpu {
            return Ok(false);
        }
        let placements = self.services.placements(self.group.name());
        let mut faults = Vec::new();
        let mut first = None;
        for launch in launches {
            for &rank in &launch.ranks {
                let Some(placement) = placements.get(rank) else { continue };
                for &position in &placement.devices {
                    if let Some(error) = launch.agent.gpu_fault(position) {
                        first.get_or_insert((rank, launch.agent.contact.name.clone(), error.clone()));
                        faults.push((placement.node, position, error));
                    }
                }
            }
        }
        let Some((rank, node, error)) = first else { return Ok(false) };
        let want = Want::ReplaceGpus {
            group: self.group.name().to_owned(),
            faults,
            may_change_node: self.group.max_restarts > 0,
            unreachable: self.services.agents.unreachable(),
        };
        let Err(failure) = self.services.reserve(want).await else { return Ok(true) };
        let report = Report::new(ErrorKind::WorkerLost, format!("cannot be started, because {error}"))
            .in_group(self.group.name())
            .on_rank(rank)
            .note(format!("it could not be moved: {failure}"))
            .note("fix: reset that GPU, or leave it out of the node's mask; a spare GPU lets a job go on");
        Err(Box::new(Report { place: Some(RankLocation { node, pid: None, log: None }), ..report }))
    }
}

//! The driver of a very large job, with its head: what carries out the actions of the real ledger and the real group.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use rankwise_core::group::{
    CallAction, GroupEvent, GroupSettings, GroupState, ProcessAction, RankEvent, Reach, StartId, StateCodec,
};
use rankwise_core::ledger::{Decision, Ledger, Node};
use rankwise_core::placement::environment;
use rankwise_core::relay::{MOST_RELAYS, nodes_by_relay};
use rankwise_proto::address::{LocalName, PeerAddress};
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{JobId, JobNode, LaunchId, NodeId, RequestId};
use rankwise_proto::messages::directory::{Directory, Listing};
use rankwise_proto::messages::head::Want;
use rankwise_proto::resources::{
    Accelerators, Demand, Device, GroupSpec, Hardware, Health, Inventory, RankPlacement, Ranks, Roles,
};

use super::network::{Launch, Message, Network, Process};
use crate::head::want_groups;

pub const RANKS_PER_NODE: usize = 8;
const JOB: JobId = JobId(1);

/// A call's argument tells whether its ranks all-reduce.
pub type Reduces = bool;

pub struct Driver {
    pub group: GroupState<Reduces>,
    settings: GroupSettings,
    spec: GroupSpec,
    ledger: Ledger,
    inventory: Inventory,
    pub placements: Vec<RankPlacement>,
    directory: Directory,
    /// By replica.
    launches: BTreeMap<usize, Vec<Launch>>,
    /// The node that each node's relay leads to.
    first_hops: HashMap<NodeId, NodeId>,
    /// How many launches each start, and each stop of a replica or of all, still waits for.
    starting: BTreeMap<StartId, usize>,
    stopping: BTreeMap<Option<usize>, usize>,
    lost: Option<NodeId>,
}

impl Driver {
    pub fn new(settings: GroupSettings, node_count: usize, network: &Network) -> Self {
        let demand = Demand::new(&settings.name, Device::Gpu, Ranks::Count(settings.world_size));
        let mut ledger = Ledger::new(node_count, true);
        ledger.open(JOB, "job".to_owned());
        ledger.ask(
            JOB,
            RequestId(0),
            want_groups(vec![demand.clone()]),
            Duration::from_secs(600),
            network.now,
        );
        let gpus = Accelerators::numbered(vec![Hardware::Unknown; RANKS_PER_NODE], String::new());
        let (group, world_size) = (settings.name.clone(), settings.world_size);
        let codec = StateCodec { item_count: |_| 0, of_shards: |_, _| false, size: |_| 0 };
        Self {
            group: GroupState::new(settings.clone(), codec),
            settings,
            spec: GroupSpec::new(demand, Roles::Every),
            ledger,
            inventory: Inventory::imagined((gpus, Accelerators::default())),
            placements: Vec::new(),
            directory: Directory { group, launch: LaunchId(1), world_size, ranks: BTreeMap::new() },
            launches: BTreeMap::new(),
            first_hops: HashMap::new(),
            starting: BTreeMap::new(),
            stopping: BTreeMap::new(),
            lost: None,
        }
    }

    pub fn forwards(&self, node: NodeId) -> bool {
        self.first_hops.iter().any(|(served, first)| *first == node && *served != node)
    }

    fn take_placements(&mut self, network: &Network) {
        for decision in self.ledger.decide(network.now) {
            if let Decision::Answer(_, _, answer) = decision {
                self.placements = answer.expect("there should be enough nodes").swap_remove(0).placements;
            }
        }
    }

    pub fn receive(&mut self, network: &mut Network, from: Process, message: Message) {
        let Process::Agent(node) = from else { panic!("the driver hears from {from:?}") };
        match message {
            Message::Join => {
                let (name, node_rank, inventory) =
                    (format!("n{}", node.0), Some(node.0 as usize), self.inventory.clone());
                self.ledger.add_node(Node {
                    id: node,
                    name,
                    node_rank,
                    inventory,
                    health: Health::default(),
                });
                self.take_placements(network);
            }
            Message::Ready(rank) => {
                let address = PeerAddress { local: LocalName(String::new()), port: None };
                let (ip, node_id) = ([10, 0, 0, 1].into(), JobNode(JOB, node));
                self.directory
                    .ranks
                    .insert(rank, Listing { address, ip, node: String::new(), node_id, devices: Vec::new() });
            }
            Message::Seek(rank, wanted) => {
                assert!(self.directory.is_whole(), "every rank should be listed by its first call");
                network.send(
                    Process::Driver,
                    from,
                    Message::Found(rank, self.directory.excerpt(&wanted).ranks.len()),
                );
            }
            Message::Started(launch) => {
                let first = *self.first_hops.entry(node).or_insert(node);
                network.send(Process::Driver, Process::Agent(first), Message::Attach(launch));
            }
            Message::Attached(Launch { start, .. }) => {
                if count_down(&mut self.starting, &start) {
                    self.group.handle(
                        network.now,
                        GroupEvent::Started { start, locations: Vec::new(), is_remote: true },
                    );
                }
            }
            Message::Replies(replies) => {
                for (call, rank) in replies {
                    self.group.handle_rank(network.now, rank, call, RankEvent::Done(false));
                }
            }
            Message::Stopped(launch) => self.on_stopped(network, &launch),
            other => panic!("the driver gets {other:?}"),
        }
    }

    fn on_stopped(&mut self, network: &Network, &Launch { start, replica, .. }: &Launch) {
        if count_down(&mut self.stopping, &Some(replica)) {
            self.group.handle(network.now, GroupEvent::ReplicaStopped { start, replica });
        } else if count_down(&mut self.stopping, &None) {
            self.group.handle(network.now, GroupEvent::Stopped(Ok(Vec::new())));
        }
    }

    /// Its own launches are lost first, and then those that it forwards to.
    pub fn lose_node(&mut self, network: &mut Network, node: NodeId) {
        self.lost = Some(node);
        self.ledger.remove_node(node);
        let mut by_node = BTreeMap::<NodeId, Vec<usize>>::new();
        for (rank, placement) in
            self.placements.iter().enumerate().filter(|(_, placement)| placement.node != node)
        {
            by_node.entry(placement.node).or_default().push(rank);
        }
        by_node
            .into_iter()
            .for_each(|(to, ranks)| network.send(Process::Driver, Process::Agent(to), Message::Loss(ranks)));
        let mut hit = Vec::from_iter(
            self.launches
                .values()
                .flatten()
                .filter(|launch| launch.node == node || self.first_hops[&launch.node] == node),
        );
        hit.sort_by_key(|launch| launch.node != node);
        for Launch { start, replica, ranks, .. } in hit {
            let cause = Report::new(ErrorKind::WorkerLost, "was lost").on_rank(ranks[0]);
            self.group.handle(
                network.now,
                GroupEvent::Lost { start: *start, replica: *replica, cause, reach: Reach::Node(node) },
            );
        }
        self.first_hops.retain(|_, first| *first != node);
    }

    pub fn perform_actions(&mut self, network: &mut Network) {
        while self.group.has_actions() {
            network.count_work(1);
            match self.group.next_call_action() {
                Some(CallAction::Send { request, parts }) => {
                    let mut by_relay = BTreeMap::<NodeId, Vec<usize>>::new();
                    for part in &parts {
                        by_relay
                            .entry(self.first_hops[&self.placements[part.rank].node])
                            .or_default()
                            .push(part.rank);
                    }
                    for (first, ranks) in by_relay {
                        network.send(
                            Process::Driver,
                            Process::Agent(first),
                            Message::Call(request.call, parts[0].payload, ranks),
                        );
                    }
                }
                Some(_) => {}
                None => self.perform_process_action(network),
            }
        }
    }

    fn perform_process_action(&mut self, network: &mut Network) {
        match self.group.next_process_action() {
            Some(ProcessAction::Start { start, replica, .. }) => self.start(network, start, replica),
            Some(ProcessAction::AnnounceLoss { replica, .. }) => {
                for launch in self.launches.range(replicas(replica)).flat_map(|(_, launches)| launches) {
                    for &rank in &launch.ranks {
                        network.send(Process::Driver, Process::Agent(launch.node), Message::Loss(vec![rank]));
                    }
                }
            }
            Some(ProcessAction::StopReplica { replica, .. }) => self.stop(network, Some(replica)),
            Some(ProcessAction::Stop { .. }) => self.stop(network, None),
            _ => {}
        }
    }

    fn start(&mut self, network: &mut Network, start: StartId, replica: Option<usize>) {
        let ranks = self.settings.ranks_of(replica);
        if let Some(lost) =
            self.lost.filter(|lost| ranks.iter().any(|&rank| self.placements[rank].node == *lost))
        {
            let want = Want::Move { group: self.settings.name.clone(), unreachable: vec![lost] };
            self.ledger.ask(JOB, RequestId(1), want, Duration::ZERO, network.now);
            self.take_placements(network);
        }
        let (mut launches, mut nodes, mut seen) =
            (BTreeMap::<(usize, NodeId), Vec<usize>>::new(), Vec::new(), HashSet::new());
        let (env, is_wanted) = (BTreeMap::new(), |rank| ranks.binary_search(&rank).is_ok());
        network.count_work(self.placements.len());
        for setup in
            environment::setups(None, &env, &self.spec, &self.placements, |_| &self.inventory, is_wanted)
        {
            let rank = setup.position.rank;
            launches.entry((self.settings.replicas().coordinate(rank), setup.node)).or_default().push(rank);
            nodes.extend(seen.insert(setup.node).then_some(setup.node));
            self.directory.ranks.remove(&rank);
        }
        if replica.is_none() {
            let hops = nodes_by_relay(&nodes, MOST_RELAYS)
                .flat_map(|served| served.iter().map(|node| (*node, served[0])));
            self.first_hops = hops.collect();
        }
        self.starting.insert(start, launches.len());
        for ((replica, node), ranks) in launches {
            let launch = Launch { start, replica, node, ranks };
            self.launches.entry(replica).or_default().push(launch.clone());
            network.send(Process::Driver, Process::Agent(node), Message::Start(launch));
        }
    }

    fn stop(&mut self, network: &mut Network, replica: Option<usize>) {
        let launches = Vec::from_iter(
            self.launches.extract_if(replicas(replica), |_, _| true).flat_map(|(_, launches)| launches),
        );
        self.stopping.insert(replica, launches.len());
        for launch in launches {
            if self.lost == Some(launch.node) {
                self.on_stopped(network, &launch);
            } else {
                network.send(Process::Driver, Process::Agent(launch.node), Message::Stop(launch));
            }
        }
    }
}

fn replicas(only: Option<usize>) -> std::ops::RangeInclusive<usize> {
    only.map_or(0..=usize::MAX, |replica| replica..=replica)
}

/// Returns whether that was the last.
fn count_down<K: Ord>(counts: &mut BTreeMap<K, usize>, key: &K) -> bool {
    let Some(count) = counts.get_mut(key) else { return false };
    *count -= 1;
    *count == 0 && counts.remove(key).is_some()
}

//! The agents of a very large job, and its ranks.

use std::collections::{BTreeMap, HashMap};

use rankwise_core::relay::{HeldReplies, Urgency};
use rankwise_proto::ids::{CallId, NodeId};
use rankwise_proto::rounds::{children, parent, tree_neighbours};

use super::network::{Launch, Message, Network, Process};

#[derive(Default)]
struct Agent {
    /// Where its relay comes from.
    upstream: Option<Process>,
    /// The node of each rank of the relay.
    nodes: HashMap<usize, NodeId>,
    held: HeldReplies<(CallId, usize)>,
}

#[derive(Clone, Default)]
struct Rank {
    node: Option<NodeId>,
    has_listings: bool,
    /// The call whose all-reduce it is in.
    reducing: Option<CallId>,
    tallies: usize,
    contributions: usize,
}

pub struct Nodes {
    agents: HashMap<NodeId, Agent>,
    ranks: Vec<Rank>,
}

impl Nodes {
    pub fn new(nodes: impl Iterator<Item = NodeId>, world_size: usize) -> Self {
        Self {
            agents: nodes.map(|node| (node, Agent::default())).collect(),
            ranks: vec![Rank::default(); world_size],
        }
    }

    /// It takes no further message.
    pub fn lose(&mut self, node: NodeId) {
        self.agents.remove(&node);
    }

    /// For when nothing else is under way. Returns whether any agent held replies.
    pub fn end_holds(&mut self, network: &mut Network) -> bool {
        let due = self.agents.iter().filter_map(|(node, agent)| Some((*node, agent.held.next_timeout()?)));
        let due = BTreeMap::from_iter(due);
        network.now = due.values().copied().fold(network.now, Ord::max);
        for &node in due.keys() {
            self.agents.entry(node).and_modify(|agent| agent.send_due(network, node));
        }
        !due.is_empty()
    }

    pub fn at_agent(&mut self, network: &mut Network, from: Process, node: NodeId, message: Message) {
        let (own, Some(agent)) = (Process::Agent(node), self.agents.get_mut(&node)) else { return };
        match message {
            Message::Start(launch) => {
                for &rank in &launch.ranks {
                    self.ranks[rank] = Rank { node: Some(node), ..Rank::default() };
                    network.send(Process::Rank(rank), own, Message::Ready(rank));
                }
                network.send(own, Process::Driver, Message::Started(launch));
            }
            Message::Ready(_) | Message::Seek(..) => network.send(own, Process::Driver, message),
            Message::Found(rank, _) => network.send(own, Process::Rank(rank), message),
            Message::Attach(launch) => {
                agent.upstream = Some(from);
                agent.nodes.extend(launch.ranks.iter().map(|&rank| (rank, launch.node)));
                match launch.node == node {
                    true => network.send(own, from, Message::Attached(launch)),
                    false => network.send(own, Process::Agent(launch.node), Message::Attach(launch)),
                }
            }
            Message::Attached(_) => {
                network.send(own, agent.upstream.expect("it should have a relay"), message)
            }
            Message::Call(call, reduces, ranks) => {
                let mut forwarded = BTreeMap::<NodeId, Vec<usize>>::new();
                for rank in ranks {
                    agent.held.on_sent(call, rank);
                    match agent.nodes[&rank] {
                        there if there != node => forwarded.entry(there).or_default().push(rank),
                        _ => network.send(own, Process::Rank(rank), Message::Call(call, reduces, Vec::new())),
                    }
                }
                for (there, ranks) in forwarded {
                    network.send(own, Process::Agent(there), Message::Call(call, reduces, ranks));
                }
            }
            Message::Replies(replies) => {
                for (call, rank) in replies {
                    let earlier = agent.held.add(network.now, rank, Urgency::Done(call), 0, (call, rank));
                    assert!(earlier.is_none(), "replies without bytes should always fit");
                }
                agent.send_due(network, node);
            }
            Message::Loss(ranks) => {
                ranks
                    .into_iter()
                    .for_each(|rank| network.send(own, Process::Rank(rank), Message::Loss(Vec::new())));
            }
            Message::Stop(launch) => {
                for &rank in &launch.ranks {
                    network.send(
                        own,
                        Process::Rank(rank),
                        Message::Stop(Launch { ranks: Vec::new(), ..launch }),
                    );
                }
                network.send(own, Process::Driver, Message::Stopped(launch));
            }
            other => panic!("an agent gets {other:?}"),
        }
    }

    pub fn at_rank(&mut self, network: &mut Network, number: usize, message: Message) {
        let (size, own) = (self.ranks.len(), Process::Rank(number));
        let rank = &mut self.ranks[number];
        let agent = Process::Agent(rank.node.expect("it should have been started"));
        let mut has_result = false;
        match message {
            Message::Call(call, false, _) => {
                return network.send(own, agent, Message::Replies(vec![(call, number)]));
            }
            Message::Call(call, true, _) => {
                rank.reducing = Some(call);
                if !rank.has_listings {
                    network.send(
                        own,
                        agent,
                        Message::Seek(number, tree_neighbours(number, size).chain([number]).collect()),
                    );
                }
            }
            Message::Found(..) => rank.has_listings = true,
            Message::Tally(count) => {
                (rank.tallies, rank.contributions) = (rank.tallies + 1, rank.contributions + count)
            }
            Message::Result => has_result = true,
            Message::Loss(_) | Message::Stop(_) => return,
            other => panic!("a rank gets {other:?}"),
        }
        let Some(call) = rank.reducing.filter(|_| rank.has_listings) else { return };
        if !has_result && rank.tallies == children(number, size).len() {
            rank.tallies = 0;
            let count = std::mem::take(&mut rank.contributions) + 1;
            if let Some(parent) = parent(number) {
                return network.send(own, Process::Rank(parent), Message::Tally(count));
            }
            assert_eq!(count, size, "the root should have every rank's number");
            has_result = true;
        }
        if has_result {
            rank.reducing = None;
            children(number, size).for_each(|child| network.send(own, Process::Rank(child), Message::Result));
            network.send(own, agent, Message::Replies(vec![(call, number)]));
        }
    }
}

impl Agent {
    fn send_due(&mut self, network: &mut Network, node: NodeId) {
        if let Some((replies, upstream)) = self.held.take_due(network.now).zip(self.upstream) {
            network.send(Process::Agent(node), upstream, Message::Replies(replies));
        }
    }
}

//! The messages of a very large job, and their counting.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use rankwise_core::group::StartId;
use rankwise_proto::ids::{CallId, NodeId};

const LATENCY: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Process {
    /// With the head.
    Driver,
    Agent(NodeId),
    Rank(usize),
}

/// One replica's ranks on one node.
#[derive(Clone, Debug)]
pub struct Launch {
    pub start: StartId,
    pub replica: usize,
    pub node: NodeId,
    pub ranks: Vec<usize>,
}

#[derive(Debug)]
pub enum Message {
    Join,
    Start(Launch),
    Started(Launch),
    Ready(usize),
    Attach(Launch),
    Attached(Launch),
    /// To these ranks. With `true`, they all-reduce one number.
    Call(CallId, bool, Vec<usize>),
    Replies(Vec<(CallId, usize)>),
    Seek(usize, Vec<usize>),
    /// With the number of listings.
    Found(usize, usize),
    /// Up the tree of a collective, with the number of contributions.
    Tally(usize),
    Result,
    /// News of a loss, for these ranks.
    Loss(Vec<usize>),
    Stop(Launch),
    Stopped(Launch),
}

impl Message {
    /// How many ranks' entries it has.
    fn entries(&self) -> usize {
        match self {
            Self::Start(launch) | Self::Started(launch) | Self::Attach(launch) => launch.ranks.len(),
            Self::Call(.., ranks) | Self::Seek(_, ranks) => ranks.len(),
            Self::Replies(replies) => replies.len(),
            Self::Found(_, count) | Self::Tally(count) => *count,
            _ => 0,
        }
    }
}

/// What one phase has taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Between any two processes.
    pub messages: u64,
    /// Those that the driver has sent or received.
    pub driver_messages: u64,
    /// The messages, the ranks' entries in them, and the actions of the group's state machine.
    pub work: u64,
    /// The most other processes that any one has talked to.
    pub most_peers: usize,
}

pub struct Network {
    pub now: Instant,
    under_way: VecDeque<(Instant, Process, Process, Message)>,
    counts: Counts,
    peers: HashMap<Process, HashSet<Process>>,
}

impl Network {
    pub fn new(now: Instant) -> Self {
        Self { now, under_way: VecDeque::new(), counts: Counts::default(), peers: HashMap::new() }
    }

    pub fn send(&mut self, from: Process, to: Process, message: Message) {
        self.counts.messages += 1;
        self.counts.driver_messages += u64::from(from == Process::Driver || to == Process::Driver);
        self.count_work(1 + message.entries());
        self.peers.entry(from).or_default().insert(to);
        self.peers.entry(to).or_default().insert(from);
        self.under_way.push_back((self.now + LATENCY, from, to, message));
    }

    pub fn count_work(&mut self, steps: usize) {
        self.counts.work += steps as u64;
    }

    /// The next message, with its sender and its receiver. The clock moves on to its arrival.
    pub fn receive(&mut self) -> Option<(Process, Process, Message)> {
        let (at, from, to, message) = self.under_way.pop_front()?;
        self.now = at;
        Some((from, to, message))
    }

    /// Since the last time.
    pub fn take_counts(&mut self) -> Counts {
        let most_peers = self.peers.drain().map(|(_, peers)| peers.len()).max().unwrap_or(0);
        Counts { most_peers, ..std::mem::take(&mut self.counts) }
    }
}

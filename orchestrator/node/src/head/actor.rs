//! The actor that connects the ledger to nodes and drivers.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{Actor, ActorProcessingErr, ActorRef};
use rankwise_core::ledger::{Decision, Ledger, Node};
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{JobId, NodeId};
use rankwise_proto::messages::head::{FromHead, Grant, Member, NodeContact, NodeInfo, ToHead};
use rankwise_proto::messages::status::{Inspection, JobDetail};
use rankwise_proto::resources::Health;
use rankwise_transport::link::{Closed, Inbox, PendingRequests, Sender};
use rankwise_transport::runtime::Task;
use tokio::sync::oneshot;

use super::admission::HeadMode;
use super::job_events;
use super::published::{Published, Publisher};

pub(super) struct NodeLinks {
    pub by_name: BTreeMap<String, Sender<FromHead>>,
    /// How long a node may be silent.
    pub liveness: Duration,
}

/// Every connection gets a `NodeId`, which means a node only if it joins as one.
pub(super) enum Message {
    Connected(NodeId, Sender<FromHead>, Inbox<ToHead>, Option<IpAddr>),
    Received(NodeId, Result<ToHead, Closed>),
    /// For the peer that asked, with `None` from each driver that did not answer.
    Described(NodeId, BTreeMap<JobId, Option<JobDetail>>),
    Deadline,
    ListNodes(oneshot::Sender<NodeLinks>),
    Finish(i32, oneshot::Sender<()>),
    WindDown(i32, oneshot::Sender<()>),
}

impl ractor::Message for Message {}

enum PeerRole {
    Unknown,
    Node(Box<NodeInfo>),
    Driver(JobId),
}

struct Peer {
    sender: Sender<FromHead>,
    role: PeerRole,
    /// The head's address, as this peer dialled it. Absent within the machine.
    reached_at: Option<IpAddr>,
    inspections: PendingRequests<JobDetail, ()>,
    /// Dropped when the node has no ranks left, or is gone.
    winding_down: Option<oneshot::Sender<()>>,
    _listening: Task,
}

pub(super) struct Head {
    pub head_mode: HeadMode,
    pub listens_on: Option<IpAddr>,
    pub published: Arc<Published>,
}

pub(super) struct State {
    ledger: Ledger,
    peers: HashMap<NodeId, Peer>,
    /// Under `rankwise run`, in the order in which they joined.
    members: Vec<Member>,
    has_placed_ranks: bool,
    liveness: Duration,
    deadline: Option<Task>,
}

impl Actor for Head {
    type Msg = Message;
    type State = State;
    type Arguments = Duration;

    async fn pre_start(&self, _: ActorRef<Message>, liveness: Duration) -> Result<State, ActorProcessingErr> {
        let ledger =
            Ledger::new(self.head_mode.awaited_nodes(), !matches!(self.head_mode, HeadMode::OneMachine));
        Ok(State {
            ledger,
            peers: HashMap::new(),
            members: Vec::new(),
            has_placed_ranks: false,
            liveness,
            deadline: None,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Connected(id, sender, inbox, reached_at) => {
                if reached_at.is_some() {
                    sender.watch(state.liveness);
                }
                let listening = inbox.forward(myself.clone(), move |message| Message::Received(id, message));
                state.peers.insert(
                    id,
                    Peer {
                        sender,
                        role: PeerRole::Unknown,
                        reached_at,
                        inspections: PendingRequests::default(),
                        winding_down: None,
                        _listening: listening,
                    },
                );
            }
            Message::Received(id, Ok(ToHead::Describe(wanted))) => state.inspect(id, &wanted, myself.clone()),
            Message::Described(id, mut answers) => {
                // A job that has opened meanwhile was not asked.
                let answer = |job| Some((job, answers.remove(&job).unwrap_or(Some(JobDetail::default()))?));
                let details = state.jobs().filter_map(answer).collect();
                let outward = self.outward_ip(state);
                let overview = state.ledger.overview(|node| Some(state.contact(node, outward)?.ip), &details);
                if let Some(asker) = state.peers.get(&id) {
                    asker.sender.send(&FromHead::Overview(overview));
                }
            }
            Message::Received(id, Ok(message)) => self.on_message(state, id, message),
            Message::Received(id, Err(closed)) => {
                if let Some(Peer { role: PeerRole::Driver(job), .. }) = state.peers.get(&id) {
                    self.published.withdraw(*job);
                    job_events::lose(*job, &closed);
                }
                state.remove_peer(id, &closed);
            }
            Message::Deadline => {}
            Message::ListNodes(reply) => {
                let by_name = state.nodes().map(|(_, peer, info)| (info.name.clone(), peer.sender.clone()));
                let _ = reply.send(NodeLinks { by_name: by_name.collect(), liveness: state.liveness });
            }
            Message::WindDown(signal, done) => {
                let mut nodes = Vec::new();
                for peer in state.peers.values_mut().filter(|peer| matches!(peer.role, PeerRole::Node(_))) {
                    let (winding_down, is_wound_down) = oneshot::channel();
                    peer.winding_down = Some(winding_down);
                    peer.sender.send(&FromHead::Signalled(signal));
                    nodes.push(is_wound_down);
                }
                tokio::spawn(async move {
                    futures::future::join_all(nodes).await;
                    done.send(())
                });
            }
            Message::Finish(status, told) => {
                let nodes: Vec<_> = state.nodes().map(|(_, peer, _)| peer.sender.clone()).collect();
                for node in &nodes {
                    node.send(&FromHead::Finished(status));
                }
                tokio::spawn(async move {
                    futures::future::join_all(nodes.iter().map(Sender::flush)).await;
                    told.send(())
                });
            }
        }
        self.announce(state);
        state.deadline = state.ledger.next_deadline().map(|deadline| {
            Task::spawn(async move {
                tokio::time::sleep_until(deadline.into()).await;
                let _ = myself.cast(Message::Deadline);
            })
        });
        Ok(())
    }

    async fn post_stop(&self, _: ActorRef<Message>, state: &mut State) -> Result<(), ActorProcessingErr> {
        // Such a head is stopped by its own driver, which lives on.
        if matches!(self.head_mode, HeadMode::OneMachine) {
            state.jobs().for_each(job_events::close);
        }
        Ok(())
    }
}

impl Head {
    fn on_message(&self, state: &mut State, id: NodeId, message: ToHead) {
        let Some(peer) = state.peers.get(&id) else { return };
        let sender = peer.sender.clone();
        let is_remote = peer.reached_at.is_some();
        match (message, &peer.role) {
            (ToHead::Join(mut info), PeerRole::Unknown) => {
                let others: Vec<_> = state.nodes().map(|(.., other)| other).collect();
                if let Err(refusal) = self.head_mode.admit(&mut info, &others, state.has_placed_ranks) {
                    return sender.send(&FromHead::Refused(refusal));
                }
                info.name = state.unique_name(&info);
                sender.send(&FromHead::Joined(id, info.name.clone()));
                watch_both_ways(&sender, state.liveness);
                state.peers.entry(id).and_modify(|peer| peer.role = PeerRole::Node(info));
            }
            (ToHead::Ready(health), PeerRole::Node(info)) => {
                let node_rank =
                    info.in_job.as_ref().map(|in_job| in_job.node_rank).or((!is_remote).then_some(0));
                state.ledger.remove_node(id);
                state.ledger.add_node(Node {
                    id,
                    name: info.name.clone(),
                    node_rank,
                    inventory: info.inventory.clone(),
                    health: Health::default(),
                });
                state.ledger.note_health(id, health);
                if let Some((share, node_rank)) = info.share.clone().zip(node_rank) {
                    let member = Member { id, name: info.name.clone(), node_rank, share };
                    state.tell_drivers(&FromHead::MemberJoined(member.clone()));
                    state.members.push(member);
                }
            }
            (ToHead::Health(health), PeerRole::Node(_)) => state.ledger.note_health(id, health),
            (ToHead::Leaving, PeerRole::Node(_)) => state.ledger.remove_node(id),
            (ToHead::WoundDown, PeerRole::Node(_)) => {
                state.peers.entry(id).and_modify(|peer| peer.winding_down = None);
            }
            (ToHead::Confirm(request_id), PeerRole::Driver(_)) => {
                sender.send(&FromHead::Confirmed(request_id))
            }
            (ToHead::Vacated(job), PeerRole::Node(_)) => state.ledger.vacated(job, id),
            (ToHead::Open { .. }, PeerRole::Unknown)
                if is_remote && matches!(self.head_mode, HeadMode::Job(_)) =>
            {
                let problem = "the head belongs to one job; set RANKWISE_NNODES and RANKWISE_NODE_RANK to be one of its nodes";
                sender.send(&FromHead::Refused(Box::new(Report::new(ErrorKind::Config, problem))));
            }
            (ToHead::Open { job, name, liveness }, PeerRole::Unknown) => {
                if is_remote {
                    sender.watch(liveness);
                } else {
                    // This head serves one program, so that program's config speaks for its nodes.
                    state.liveness = liveness;
                    for (_, node, _) in state.nodes() {
                        watch_both_ways(&node.sender, liveness);
                    }
                }
                state.members.iter().for_each(|member| sender.send(&FromHead::MemberJoined(member.clone())));
                job_events::open(job, name.clone());
                state.ledger.open(job, name);
                state.peers.entry(id).and_modify(|peer| peer.role = PeerRole::Driver(job));
            }
            (ToHead::Reserve(request_id, want, timeout), &PeerRole::Driver(job)) => {
                state.ledger.ask(job, request_id, want, timeout, Instant::now())
            }
            (ToHead::ShuttingDown, &PeerRole::Driver(job)) => job_events::close(job),
            (ToHead::Release(group), &PeerRole::Driver(job)) => state.ledger.release(job, &group),
            (ToHead::Publish(request_id, name), &PeerRole::Driver(job)) => {
                let publisher = Publisher { job, driver: sender.clone(), liveness: state.liveness };
                sender.send(&FromHead::Published(request_id, self.published.claim(name, publisher)));
            }
            (ToHead::Inspected(request_id, detail), PeerRole::Driver(_)) => {
                peer.inspections.answer(request_id, detail)
            }
            _ => sender.close(),
        }
    }

    /// This machine's address, as other machines reach it. Their own connections are the best evidence.
    fn outward_ip(&self, state: &State) -> IpAddr {
        let dialled = |nodes_only: bool| {
            let peers =
                state.peers.values().filter(|peer| !nodes_only || matches!(peer.role, PeerRole::Node(_)));
            peers.filter_map(|peer| peer.reached_at).filter(|ip| !ip.is_loopback()).min()
        };
        let guess = || {
            self.listens_on
                .and_then(|ip| if ip.is_unspecified() { local_ip_address::local_ip().ok() } else { Some(ip) })
        };
        dialled(true).or_else(|| dialled(false)).or_else(guess).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    fn announce(&self, state: &mut State) {
        for decision in state.ledger.decide(Instant::now()) {
            let (job, message) = match decision {
                Decision::StillWaiting(job, why) => (job, FromHead::Waiting(why)),
                Decision::Answer(job, request_id, answer) => {
                    state.has_placed_ranks |= answer.as_ref().is_ok_and(|groups| !groups.is_empty());
                    let outward = self.outward_ip(state);
                    let grant = answer.map(|groups| {
                        let used: std::collections::BTreeSet<_> = groups
                            .iter()
                            .flat_map(|group| &group.placements)
                            .map(|placement| placement.node)
                            .collect();
                        Grant {
                            nodes: used.into_iter().filter_map(|node| state.contact(node, outward)).collect(),
                            groups,
                        }
                    });
                    (job, FromHead::Decided(request_id, grant))
                }
            };
            let drivers =
                state.peers.values().filter(|peer| matches!(peer.role, PeerRole::Driver(own) if own == job));
            for driver in drivers {
                driver.sender.send(&message);
            }
        }
    }
}

fn watch_both_ways(node: &Sender<FromHead>, liveness: Duration) {
    node.watch(liveness);
    node.send(&FromHead::Liveness(liveness));
}

impl State {
    fn nodes(&self) -> impl Iterator<Item = (NodeId, &Peer, &NodeInfo)> {
        self.peers.iter().filter_map(|(&id, peer)| {
            if let PeerRole::Node(info) = &peer.role { Some((id, peer, &**info)) } else { None }
        })
    }

    fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.peers
            .values()
            .filter_map(|peer| if let PeerRole::Driver(job) = peer.role { Some(job) } else { None })
    }

    fn tell_drivers(&self, message: &FromHead) {
        for driver in self.peers.values().filter(|peer| matches!(peer.role, PeerRole::Driver(_))) {
            driver.sender.send(message);
        }
    }

    /// Asks every driver about its job, for the peer `asker`.
    fn inspect(&self, asker: NodeId, wanted: &Inspection, head: ActorRef<Message>) {
        let ask = |peer: &Peer| {
            let (PeerRole::Driver(job), sender) = (&peer.role, peer.sender.clone()) else { return None };
            let (job, limit, wanted) = (*job, wanted.timeout(), wanted.clone());
            let asked =
                peer.inspections.ask(move |request_id| sender.send(&FromHead::Inspect(request_id, wanted)));
            Some(async move { (job, tokio::time::timeout(limit, asked).await.ok().and_then(Result::ok)) })
        };
        let asked = futures::future::join_all(self.peers.values().filter_map(ask));
        tokio::spawn(async move {
            let details = asked.await.into_iter().collect();
            let _ = head.cast(Message::Described(asker, details));
        });
    }

    fn unique_name(&self, info: &NodeInfo) -> String {
        let suffix = info
            .in_job
            .as_ref()
            .map(|in_job| in_job.node_rank.to_string())
            .or(info.own_ip.map(|ip| ip.to_string()));
        let suffixes = suffix.into_iter().chain((2..).map(|number: u32| number.to_string()));
        let mut names = std::iter::once(info.name.clone())
            .chain(suffixes.map(|suffix| format!("{}/{suffix}", info.name)));
        names.find(|name| self.nodes().all(|(_, _, other)| other.name != *name)).unwrap_or_default()
    }

    fn contact(&self, id: NodeId, outward: IpAddr) -> Option<NodeContact> {
        let PeerRole::Node(info) = &self.peers.get(&id)?.role else { return None };
        // A node that reached the head over loopback, or without a network, is on the head's machine.
        let ip = info.chosen.or(info.own_ip.filter(|ip| !ip.is_loopback())).unwrap_or(outward);
        Some(NodeContact {
            id,
            name: info.name.clone(),
            inventory: info.inventory.clone(),
            local: info.local.clone(),
            ip,
            port: info.port,
        })
    }

    fn remove_peer(&mut self, id: NodeId, closed: &Closed) {
        match self.peers.remove(&id).map(|peer| peer.role) {
            Some(PeerRole::Node(_)) => {
                self.ledger.remove_node(id);
                self.members.retain(|member| member.id != id);
                self.tell_drivers(&FromHead::NodeLost(id, closed.to_string()));
            }
            Some(PeerRole::Driver(job)) => {
                for node in self.ledger.close(job).iter().filter_map(|node| self.peers.get(node)) {
                    node.sender.send(&FromHead::Evict(job));
                }
            }
            Some(PeerRole::Unknown) | None => {}
        }
    }
}

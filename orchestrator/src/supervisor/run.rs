//! One start of a device group's processes: what is said to the agents, from the port to the stop.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use rankwise_worker::background::DATA;
use rankwise_worker::context::own_args;
use rankwise_worker::error::{Report, Whereabouts, list_of};
use rankwise_worker::handover::receive_descriptors;
use rankwise_worker::lane::LaneEnd;
use rankwise_worker::net::{Connection, NetError};
use rankwise_worker::protocol::{GroupIdentity, StopMode};
use tokio::io::Interest;

use crate::agent::protocol::{Answer, Ask, Ending, Hello, LaunchId, LaunchSpec, RankEnded};
use crate::calls::{Queue, Routes};
use crate::config::GroupSpec;
use crate::head::protocol::Want;
use crate::job::{AgentLink, Commons, NodeEvent};
use crate::placement::NodeId;
use crate::placement::environment::{self, MASTER_ADDR, MASTER_PORT};
use crate::{Error, ErrorKind};

/// How long an error waits for the last lines of its rank.
const OUTPUT_PATIENCE: Duration = Duration::from_millis(500);

/// After the grace, processes that are still there this much later are beyond SIGKILL.
const KILL_PATIENCE: Duration = Duration::from_secs(30);

pub(super) enum Event {
    Serving,
    Lost(Box<Report>),
    /// Lost, with nowhere to restart.
    Stranded(Box<Report>),
    /// With a warning, if ranks had to be signalled.
    Stopped(Result<Option<String>, Error>),
}

/// The group's ranks on one node.
struct Share {
    agent: Arc<AgentLink>,
    ranks: Vec<usize>,
}

impl Share {
    fn blame(&self, group: &str, message: String) -> Box<Report> {
        let mut report = Report::new(ErrorKind::WorkerLost, message).in_group(group).on_rank(self.ranks[0]);
        report.place = Some(Whereabouts { node: self.agent.contact.name.clone(), pid: None, log: None });
        report.notes.extend(
            (self.ranks.len() > 1)
                .then(|| format!("that node has {}", list_of("rank", self.ranks.iter().copied()))),
        );
        Box::new(report)
    }

    fn lost(&self, group: &str, why: &str) -> Box<Report> {
        self.blame(group, format!("was lost with node {}, whose agent {why}", self.agent.contact.name))
    }
}

pub(super) struct Run {
    pub id: LaunchId,
    spec: Arc<GroupSpec>,
    commons: Arc<Commons>,
    /// In node order. Set before any agent is asked anything.
    shares: OnceLock<Vec<Arc<Share>>>,
    tell: Arc<dyn Fn(Event) + Send + Sync>,
}

type Step<T> = Result<T, Box<Report>>;

impl Run {
    pub fn new(
        id: LaunchId,
        spec: Arc<GroupSpec>,
        commons: Arc<Commons>,
        tell: impl Fn(Event) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { id, spec, commons, shares: OnceLock::new(), tell: Arc::new(tell) })
    }

    fn shares(&self) -> &[Arc<Share>] {
        self.shares.get().map_or(&[], Vec::as_slice)
    }

    /// Asks the agent of `rank`.
    pub fn ask(
        &self,
        rank: usize,
        ask: Ask,
    ) -> Option<impl Future<Output = Result<Answer, String>> + Send + use<>> {
        self.shares()
            .iter()
            .find(|share| share.ranks.binary_search(&rank).is_ok())
            .map(|share| share.agent.ask(self.id, ask))
    }

    pub async fn with_last_output(&self, mut report: Report) -> Report {
        if let Some(asked) = report.rank.and_then(|rank| self.ask(rank, Ask::LastOutput(rank)))
            && let Ok(Ok(Answer::LastOutput(lines))) = tokio::time::timeout(OUTPUT_PATIENCE, asked).await
        {
            report.output = lines;
        }
        report
    }

    /// Starts the processes, builds again the objects that `queue` remembers, and opens it.
    pub async fn bring_up(&self, queue: &Arc<Queue>, restart_count: usize) {
        let event = match self.find_nodes().await {
            Err(cause) => Event::Stranded(cause),
            Ok(()) => self.start(queue, restart_count).await.map_or_else(Event::Lost, |()| Event::Serving),
        };
        (self.tell)(event);
    }

    /// The group's ranks by node, or `None` if some node was never linked to.
    fn current_shares(&self) -> Option<Vec<Arc<Share>>> {
        let mut shares: Vec<Share> = Vec::new();
        let mut positions = HashMap::<NodeId, usize>::new();
        for (rank, berth) in self.commons.berths(self.spec.name()).iter().enumerate() {
            let at = *positions.entry(berth.node).or_insert(shares.len());
            if at == shares.len() {
                shares.push(Share { agent: self.commons.agents.get(berth.node)?, ranks: Vec::new() });
            }
            shares[at].ranks.push(rank);
        }
        Some(shares.into_iter().map(Arc::new).collect())
    }

    /// Moves ranks off lost nodes, if the group may restart.
    async fn find_nodes(&self) -> Step<()> {
        let group = self.spec.name();
        loop {
            let shares = self.current_shares();
            let loss =
                shares.iter().flatten().find_map(|share| Some(share.lost(group, &share.agent.loss()?)));
            let mut cause = match (shares, loss) {
                (Some(shares), None) => {
                    self.shares.get_or_init(|| shares);
                    return Ok(());
                }
                (_, Some(loss)) => loss,
                (None, None) => Box::new(
                    Report::new(ErrorKind::WorkerLost, "one of its nodes cannot be reached").in_group(group),
                ),
            };
            if self.spec.max_restarts == 0 || self.commons.is_one_machine {
                return Err(cause);
            }
            let unreachable = self.commons.agents.unreachable();
            let known = unreachable.len();
            let moved = self.commons.reserve(Want::Move { group: group.to_owned(), unreachable }).await;
            // A spare that turns out to be unreachable is one more node to avoid.
            if let Some(failure) = moved.err().filter(|_| self.commons.agents.unreachable().len() == known) {
                cause.notes.push(format!("it could not be moved: {failure}"));
                return Err(cause);
            }
        }
    }

    /// Asks one node. `expected` picks the answer out.
    async fn request<T>(
        &self,
        share: &Share,
        ask: Ask,
        expected: fn(Answer) -> Result<T, Answer>,
    ) -> Step<T> {
        let group = self.spec.name();
        expected(share.agent.ask(self.id, ask).await.map_err(|why| share.lost(group, &why))?).map_err(
            |answer| match answer {
                Answer::Refused(why) => share.blame(group, why),
                _ => share.lost(group, "gave an answer that makes no sense"),
            },
        )
    }

    fn watch(&self, share: &Arc<Share>) {
        let (tell, group, weak) = (self.tell.clone(), self.spec.name().to_owned(), Arc::downgrade(share));
        let (id, spec, commons) = (self.id, self.spec.clone(), self.commons.clone());
        let berths = commons.berths(&group);
        share.agent.watch(self.id, move |event| match event {
            NodeEvent::Said(rank, message) => {
                if let Some((share, berth)) = weak.upgrade().zip(berths.get(rank)) {
                    super::introductions::answer(&commons, &spec, &share.agent, (id, rank, berth), message);
                }
            }
            NodeEvent::Lost(why) => {
                if let Some(share) = weak.upgrade() {
                    tell(Event::Lost(share.lost(&group, &why)));
                }
            }
            NodeEvent::Ended(RankEnded { rank, ending, place, output }) => {
                let kind = if ending == Ending::Overdue { ErrorKind::Stopped } else { ErrorKind::WorkerLost };
                let report = Report::new(kind, ending.to_string()).in_group(&group).on_rank(rank);
                tell(Event::Lost(Box::new(Report { place: Some(place), output, ..report })));
            }
        });
    }

    /// What each node is to start, in the order of the shares.
    fn launch_specs(&self, master_port: u16, restart_count: usize) -> Vec<LaunchSpec> {
        let Commons { config, settings, .. } = &*self.commons;
        let (shares, berths) = (self.shares(), self.commons.berths(self.spec.name()));
        let group = GroupIdentity {
            name: self.spec.name().to_owned(),
            world_size: berths.len(),
            restart_count,
            seed: settings.seed,
            max_message: settings.max_message,
            driver_args: own_args(),
            launch: self.id,
            mesh: self.spec.mesh.clone(),
            straggler_warning: settings.straggler_warning,
            token: self.commons.peer_token.clone(),
        };
        let neighbours = self.commons.ranks_by_node();
        let spec = |share: &Arc<Share>| {
            let contact = &share.agent.contact;
            let threads = environment::thread_count(
                &self.spec,
                &contact.inventory,
                neighbours.get(&contact.id).copied().unwrap_or(1),
            );
            LaunchSpec { group: group.clone(), ranks: Vec::new(), threads }
        };
        let mut specs: Vec<LaunchSpec> = shares.iter().map(spec).collect();
        let inventories: HashMap<_, _> =
            shares.iter().map(|share| (share.agent.contact.id, &share.agent.contact.inventory)).collect();
        let rendezvous =
            [(MASTER_ADDR, shares[0].agent.contact.ip.to_string()), (MASTER_PORT, master_port.to_string())];
        let inventory = |node| inventories.get(&node).copied().unwrap_or(&shares[0].agent.contact.inventory);
        for mut setup in environment::setups(config, &self.spec, &berths, inventory) {
            setup.env.extend(rendezvous.clone().map(|(name, value)| (name.to_owned(), value)));
            if let Some(spec) = specs.get_mut(setup.seat.node_rank) {
                spec.ranks.push(setup);
            }
        }
        specs
    }

    async fn start(&self, queue: &Arc<Queue>, restart_count: usize) -> Step<()> {
        let shares = self.shares();
        self.commons.directories.reset(self.spec.name(), Some(self.id));
        shares.iter().for_each(|share| self.watch(share));
        let port = self
            .request(&shares[0], Ask::Port, |answer| {
                if let Answer::Port(port) = answer { Ok(port) } else { Err(answer) }
            })
            .await?;
        let starts =
            shares.iter().zip(self.launch_specs(port, restart_count)).map(|(share, spec)| async move {
                let started =
                    |answer| if let Answer::Started(places) = answer { Ok(places) } else { Err(answer) };
                let places = self.request(share, Ask::Start(Box::new(spec)), started).await?;
                Step::Ok((
                    places,
                    self.claim_lanes(share).await.map_err(|cause| self.unconnected(share, &cause))?,
                ))
            });
        let mut places = Vec::new();
        let mut routes = Routes::default();
        for (share, (started, way)) in shares.iter().zip(try_join_all(starts.collect::<Vec<_>>()).await?) {
            places.extend(started);
            self.route(share, way, queue, &mut routes)
                .map_err(|cause| self.unconnected(share, &cause.into()))?;
        }
        places.sort_by_key(|(rank, _)| *rank);
        let rebuilds = queue.lock().attach(routes, places.into_iter().map(|(_, place)| place).collect());
        for rebuild in rebuilds {
            if let Err(failure) = queue.submit(rebuild).await {
                let message = format!(
                    "failed in `{}` during a restart: {}",
                    failure.function.as_deref().unwrap_or_default(),
                    failure.message
                );
                return Err(Box::new(
                    self.with_last_output(Report {
                        kind: ErrorKind::WorkerLost,
                        message,
                        function: None,
                        ..*failure
                    })
                    .await,
                ));
            }
        }
        queue.lock().open();
        Ok(())
    }

    fn unconnected(&self, share: &Share, cause: &NetError) -> Box<Report> {
        share.blame(self.spec.name(), format!("could not be connected to: {cause}"))
    }

    async fn claim_lanes(&self, share: &Share) -> Result<Way, NetError> {
        let (agent, hello, count) =
            (share.agent.clone(), Hello::Lanes(self.commons.id, self.id), share.ranks.len());
        // On the data runtime, which then owns the socket.
        let claim = DATA.run(async move {
            let socket = match agent.open(&hello).await? {
                Connection::Local(socket) => socket,
                stream @ Connection::Remote(_) => return Ok(Way::Relay(stream)),
            };
            let mut ends = Vec::with_capacity(count);
            for _ in 0..count {
                let descriptors =
                    socket.async_io(Interest::READABLE, || receive_descriptors(&socket)).await?;
                ends.push(LaneEnd::from_descriptors(&mut descriptors.into_iter())?);
            }
            Ok(Way::Lanes(ends))
        });
        claim.await?
    }

    fn route(&self, share: &Arc<Share>, way: Way, queue: &Arc<Queue>, routes: &mut Routes) -> io::Result<()> {
        let max_message = self.commons.settings.max_message;
        let (tell, group) = (self.tell.clone(), self.spec.name().to_owned());
        match way {
            Way::Relay(stream) => {
                let lost = share.clone();
                let broken = move |cause| {
                    tell(Event::Lost(lost.lost(&group, &format!("broke off the stream of calls ({cause})"))))
                };
                queue.connect_relay(routes, &share.ranks, (stream, max_message), broken);
            }
            Way::Lanes(ends) => {
                for (&rank, end) in share.ranks.iter().zip(ends) {
                    let (tell, report) =
                        (tell.clone(), Report::new(ErrorKind::WorkerLost, "").in_group(&group).on_rank(rank));
                    let broken = move |cause| {
                        tell(Event::Lost(Box::new(Report {
                            message: format!("sent a reply that cannot be read: {cause}"),
                            ..report
                        })))
                    };
                    queue.connect_lane(routes, rank, end.open_as_caller(max_message)?, broken)?;
                }
            }
        }
        Ok(())
    }

    /// Shortens a stop that is under way, and has the ranks take no further call.
    pub fn hasten(&self, grace: Duration) {
        self.shares()
            .iter()
            .for_each(|share| drop(share.agent.ask(self.id, Ask::Stop(StopMode::Abandon, grace))));
    }

    /// Ends the processes on all nodes at once. [`Event::Stopped`] follows.
    pub fn stop(self: Arc<Self>, mode: StopMode, grace: Duration) {
        let asked: Vec<_> =
            self.shares().iter().map(|share| share.agent.ask(self.id, Ask::Stop(mode, grace))).collect();
        tokio::spawn(async move {
            let answers =
                join_all(asked.into_iter().map(|asked| tokio::time::timeout(grace + KILL_PATIENCE, asked)))
                    .await;
            let (group, mut overdue, mut outcome) = (self.spec.name(), Vec::new(), Ok(()));
            for (share, answer) in self.shares().iter().zip(answers) {
                share.agent.unwatch(self.id);
                match answer {
                    Ok(Ok(Answer::Stopped(ranks))) => overdue.extend(ranks),
                    // A lost node ends its own workers.
                    Ok(_) => {}
                    Err(_) => {
                        let report = share.blame(group, "a process on this node survives SIGKILL; it is probably stuck in a device driver".to_owned());
                        outcome = Err(Report { kind: ErrorKind::Timeout, ..*report }.into());
                    }
                }
            }
            self.commons.directories.reset(group, None);
            overdue.sort_unstable();
            let grace = humantime::format_duration(grace);
            let warning = (!overdue.is_empty()).then(|| {
                format!(
                    "group `{group}`: {} did not finish within {grace}, and had to be ended",
                    list_of("rank", overdue)
                )
            });
            (self.tell)(Event::Stopped(outcome.map(|()| warning)));
        });
    }
}

/// How calls reach one node's ranks.
enum Way {
    Lanes(Vec<LaneEnd>),
    Relay(Connection),
}

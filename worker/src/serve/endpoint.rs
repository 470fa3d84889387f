//! The actor that speaks for a worker while its main thread runs user code.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ractor::{Actor, ActorProcessingErr, ActorRef};
use rankwise_proto::messages::worker::{FromWorker, StopMode, ToWorker};
use rankwise_transport::limits;
use rankwise_transport::link::{self, Closed, Side};
use rankwise_transport::net::Listener;
use rankwise_transport::runtime::{DATA, Task, spawn_supervised};
use rankwise_transport::signals::{self, UnhandledSignals};

use super::peer_listener;
use crate::invocation::WorkerLane;
use crate::peers::Fabric;
use crate::scope::RankScope;
use crate::{client, lost_nodes, metrics, remote, timeline};

/// When the agent dies, its keeper ends the workers. If the keeper died too, they end themselves after this.
const LAST_RESORT: Duration = Duration::from_millis(2600);

pub(super) struct Endpoint {
    pub rank: Arc<RankScope>,
    pub fabric: Arc<Fabric>,
    pub lane: Arc<WorkerLane>,
}

pub(super) enum Message {
    FromAgent(Result<ToWorker, Closed>),
    Signal(i32),
}

impl ractor::Message for Message {}

fn exit_because(why: &str) {
    let _ = writeln!(std::io::stderr(), "rankwise: {why}");
    std::process::exit(1);
}

impl Endpoint {
    pub async fn run(self, agent: UnixStream, mut signals: UnhandledSignals) {
        // Without it the rank could not be stopped, and would wait for ever for its peers' addresses.
        let endpoint =
            match spawn_supervised("this worker's endpoint", self, agent, |why| exit_because(&why)).await {
                Ok(endpoint) => endpoint,
                Err(error) => return exit_because(&format!("this worker cannot start: {error}")),
            };
        loop {
            let number = signals.next().await;
            if signals::ENDING.contains(&number) || signals::PREEMPTING.contains(&number) {
                let _ = endpoint.cast(Message::Signal(number));
            }
        }
    }

    fn stop(&self, mode: StopMode) {
        metrics::send(&self.fabric);
        self.rank.stopping.store(true, Ordering::Relaxed);
        self.fabric.halt(mode == StopMode::Abandon);
        if mode == StopMode::Abandon {
            self.lane.close();
            client::of_rank::stop();
        }
    }
}

impl Actor for Endpoint {
    type Msg = Message;
    type State = (Listener, [Task; 2]);
    type Arguments = UnixStream;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        agent: UnixStream,
    ) -> Result<Self::State, ActorProcessingErr> {
        agent.set_nonblocking(true)?;
        let (sender, inbox) = link::establish(tokio::net::UnixStream::from_std(agent)?, Side::Client).await?;
        let fabric = self.fabric.clone();
        let ip = self.rank.identity.listen;
        let (address, listener) = DATA
            .run(async move { peer_listener::listen_for_peers(&fabric, ip) })
            .await
            .flatten()
            .map_err(|cause| limits::explained(&cause))?;
        sender.send(&FromWorker::Ready(address));
        self.fabric.attach(sender);
        let world_size = self.rank.identity.group.world_size;
        let sending_metrics = Task::spawn(metrics::keep_sending(self.fabric.clone(), world_size));
        Ok((listener, [inbox.forward(myself, Message::FromAgent), sending_metrics]))
    }

    async fn handle(
        &self,
        _: ActorRef<Message>,
        message: Message,
        _: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let message = match message {
            Message::FromAgent(message) => message,
            Message::Signal(number) => {
                self.fabric.tell_agent(&FromWorker::Signalled(number));
                return Ok(());
            }
        };
        match message {
            Ok(ToWorker::Stop(mode)) => self.stop(mode),
            Ok(ToWorker::Lost { rank, cause }) => self.fabric.note_loss(rank, cause),
            Ok(ToWorker::Found(role, found)) => self.fabric.learn(role, found),
            Ok(ToWorker::NodeLost(node, why)) => {
                lost_nodes::note(node, &why);
                self.fabric.lose_node(node, &why);
            }
            Ok(ToWorker::Abort(sequence, blame)) => self.fabric.abort(sequence, blame),
            Ok(ToWorker::NoGateway(why)) => client::of_rank::refuse(&why),
            Ok(ToWorker::Free(ids)) => {
                if let Err(cause) = remote::free(ids) {
                    self.fabric.warn(format!("cannot free the values of its `Remote`s: it is {cause}"));
                }
            }
            Ok(ToWorker::Inspect { watch }) => {
                // First, so that whoever asks sees the latest values.
                metrics::send(&self.fabric);
                let recent = if watch { timeline::watch() } else { Vec::new() };
                self.fabric.tell_activity(client::of_rank::call_waits(), recent);
            }
            Err(_) => {
                self.stop(StopMode::Abandon);
                tokio::time::sleep(LAST_RESORT).await;
                // The agent made this process the leader of a group of its own.
                rustix::process::kill_process_group(
                    rustix::process::getpid(),
                    rustix::process::Signal::KILL,
                )?;
            }
        }
        Ok(())
    }
}

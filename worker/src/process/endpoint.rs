//! The actor that speaks for a worker while its main thread runs user code.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::background::Task;
use crate::context::Rank;
use crate::lane::Closer;
use crate::link::{self, Closed, Sender, Side};
use crate::protocol::{FromWorker, StopMode, ToWorker};

/// When the agent dies, its keeper ends the workers. If the keeper died too, they end themselves after this.
const LAST_RESORT: Duration = Duration::from_millis(2600);

pub(super) struct Endpoint {
    pub rank: Arc<Rank>,
    pub abandoned: Arc<AtomicBool>,
    pub lane: Closer,
}

pub(super) struct FromAgent(Result<ToWorker, Closed>);

impl ractor::Message for FromAgent {}

impl Endpoint {
    pub async fn run(self, agent: UnixStream) {
        if let Err(error) = Actor::spawn(None, self, agent).await {
            eprintln!("rankwise: this worker cannot reach its agent: {error}");
            std::process::exit(1);
        }
    }

    fn stop(&self, mode: StopMode) {
        self.rank.stopping.store(true, Ordering::Relaxed);
        if mode == StopMode::Abandon {
            self.abandoned.store(true, Ordering::Relaxed);
            self.lane.close();
        }
    }
}

impl Actor for Endpoint {
    type Msg = FromAgent;
    type State = (Sender<FromWorker>, Task);
    type Arguments = UnixStream;

    async fn pre_start(
        &self,
        myself: ActorRef<FromAgent>,
        agent: UnixStream,
    ) -> Result<Self::State, ActorProcessingErr> {
        agent.set_nonblocking(true)?;
        let (sender, inbox) = link::establish(tokio::net::UnixStream::from_std(agent)?, Side::Client).await?;
        sender.send(&FromWorker::Ready);
        Ok((sender, inbox.forward(myself, FromAgent)))
    }

    async fn handle(
        &self,
        _: ActorRef<FromAgent>,
        FromAgent(message): FromAgent,
        _: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Ok(ToWorker::Stop(mode)) => self.stop(mode),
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

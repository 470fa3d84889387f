//! Finds out what a new connection to the agent is for.

use std::io;
use std::sync::Arc;

use futures::FutureExt;
use ractor::ActorRef;
use rankwise_proto::messages::agent::{Hello, JobSpec};
use rankwise_proto::token::Token;
use rankwise_transport::limits::{Shortage, explained};
use rankwise_transport::link::{self, Side};
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT, read_message, write_message};
use rankwise_transport::runtime::DATA;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::actor::{Message, NewJob};
use super::disk::Disk;
use super::job_context::LaunchKey;
use super::lanes::{ALREADY_STOPPED, Lanes};
use super::log_files::RunFolder;
use super::relay::{self, RelaySetup};
use crate::os::role::executable_of;
use crate::programs::Cache;

/// A failure here concerns one connection, whose other end will report it.
pub(super) async fn accept(
    mut connection: Connection,
    agent: ActorRef<Message>,
    token: Option<Token>,
) -> io::Result<()> {
    match timeout(HANDSHAKE_TIMEOUT, read_message(&mut connection)).await?? {
        Hello::Control(spec) => open_job(connection, *spec, &agent).await,
        Hello::Program(program) => DATA.run(Cache::of_this_user().receive(program, connection)).await?,
        Hello::Lanes(job, launch) => {
            let lanes = take_lanes(agent, (job, launch)).await.ok_or(ALREADY_STOPPED);
            write_message(&mut connection, &lanes.as_ref().map(drop)).await?;
            DATA.run(lanes.map_err(io::Error::other)?.hand_over(connection)).await?
        }
        Hello::Relay(job, liveness) => {
            let (token, asked) = (token.ok_or(io::ErrorKind::InvalidInput)?, agent.clone());
            let take_lanes = Box::new(move |launch| take_lanes(asked.clone(), (job, launch)).boxed());
            write_message(&mut connection, &Ok::<(), String>(())).await?;
            let served =
                DATA.run(relay::serve(connection, RelaySetup { job, token, liveness, take_lanes })).await?;
            // The driver sees the stream end, and cannot know of a cause that lies on this node.
            if let Err(cause) = &served
                && Shortage::of(cause).is_some()
            {
                let _ = agent.cast(Message::RelayFailed(job, explained(cause)));
            }
            served
        }
    }
}

async fn take_lanes(agent: ActorRef<Message>, launch: LaunchKey) -> Option<Lanes> {
    let (reply, taken) = oneshot::channel();
    let _ = agent.cast(Message::TakeLanes(launch, reply));
    taken.await.ok()
}

async fn open_job(mut connection: Connection, spec: JobSpec, agent: &ActorRef<Message>) -> io::Result<()> {
    let disk = Arc::new(Disk::default());
    let executable = match &spec.program {
        None => Ok((executable_of(&spec.entry).to_owned(), None)),
        Some(program) => {
            let program = program.clone();
            let pinned = disk.run(move || Cache::of_this_user().pin(&program)).await;
            pinned.map(|(path, pin)| (path, Some(pin)))
        }
    };
    let executable = executable.map_err(|cause| format!("it has no copy of the program: {cause}"));
    write_message(&mut connection, &executable.as_ref().map(drop)).await?;
    let (executable, pin) = executable.map_err(io::Error::other)?;
    let is_remote = connection.peer_ip().is_some();
    let (driver, inbox) = timeout(HANDSHAKE_TIMEOUT, link::establish(connection, Side::Server)).await??;
    if is_remote {
        driver.watch(spec.liveness_timeout);
    }
    let log_spec = spec.logs.clone();
    let logs = disk.run(move || RunFolder::create(&log_spec)).await;
    let _ =
        agent.cast(Message::Arrived(Box::new(NewJob { spec, executable, pin, logs, disk, driver, inbox })));
    Ok(())
}

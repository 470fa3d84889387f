//! Finds out what a new connection to the agent is for.

use std::io;
use std::path::PathBuf;

use ractor::ActorRef;
use rankwise_worker::background::DATA;
use rankwise_worker::link::{self, Side};
use rankwise_worker::net::{Connection, HANDSHAKE_DEADLINE, read_message, write_message};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::actor::{Arrival, Message};
use super::programs::Cache;
use super::protocol::{Hello, JobSpec};
use super::relay;
use crate::process::role::OWN_EXECUTABLE;

/// A failure here concerns one connection, whose other end will report it.
pub(super) async fn admit(mut connection: Connection, agent: ActorRef<Message>) -> io::Result<()> {
    match timeout(HANDSHAKE_DEADLINE, read_message(&mut connection)).await?? {
        Hello::Control(spec) => open_job(connection, *spec, &agent).await,
        Hello::Program(program) => {
            DATA.run(async move { Cache::of_this_user().receive(&program, connection).await }).await?
        }
        Hello::Lanes(job, launch) => {
            let (claim, claimed) = oneshot::channel();
            let _ = agent.cast(Message::Claim((job, launch), claim));
            let lanes = claimed.await.map_err(|_| "the ranks have already been stopped".to_owned());
            write_message(&mut connection, &lanes.as_ref().map(drop)).await?;
            let lanes = lanes.map_err(io::Error::other)?;
            DATA.run(relay::serve(connection, lanes)).await?
        }
    }
}

async fn open_job(mut connection: Connection, spec: JobSpec, agent: &ActorRef<Message>) -> io::Result<()> {
    let executable = match &spec.program {
        None => Ok((PathBuf::from(OWN_EXECUTABLE), None)),
        Some(program) => Cache::of_this_user().pin(program).map(|(path, pin)| (path, Some(pin))),
    };
    let executable = executable.map_err(|cause| format!("it has no copy of the program: {cause}"));
    write_message(&mut connection, &executable.as_ref().map(drop)).await?;
    let (executable, pin) = executable.map_err(io::Error::other)?;
    let is_remote = connection.peer_ip().is_some();
    let (driver, inbox) = timeout(HANDSHAKE_DEADLINE, link::establish(connection, Side::Server)).await??;
    if is_remote {
        driver.watch(spec.liveness_timeout);
    }
    let _ = agent.cast(Message::Arrived(Box::new(Arrival { spec, executable, pin, driver, inbox })));
    Ok(())
}

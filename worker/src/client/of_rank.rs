//! A rank's session with its own job. It is made at the rank's first call, and again if it breaks.
//!
//! The driver dials, so that it needs no port of its own, and knows who is calling.

use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::{Condvar, Mutex};
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{ClientId, JobId};
use rankwise_proto::messages::worker::{CallWait, FromWorker};
use rankwise_transport::lane::Channel;
use rankwise_transport::limits::explained;
use rankwise_transport::net::Connection;

use super::session::{Client, Session};
use crate::invocation::WorkerLane;
use crate::peers::Fabric;

enum Stage {
    Unconnected,
    Asked,
    /// For those who were waiting. A later call asks again.
    Failed(Box<Report>),
    Connected(Arc<Session>),
    Stopping,
}

static RANK: OnceLock<(Arc<Fabric>, Arc<WorkerLane>)> = OnceLock::new();
static STAGE: Mutex<Stage> = Mutex::new(Stage::Unconnected);
static ANSWERED: Condvar = Condvar::new();

pub(crate) fn set_up(fabric: Arc<Fabric>, lane: Arc<WorkerLane>) {
    RANK.get_or_init(|| (fabric, lane));
}

/// `None` outside a worker.
pub fn own_job() -> Option<JobId> {
    RANK.get().map(|(fabric, _)| fabric.identity().group.job)
}

fn stopping() -> Report {
    Report::new(ErrorKind::Stopped, "the call was given up, because the rank that made it is being stopped")
}

/// Blocks until the driver has connected.
///
/// # Errors
/// When it cannot, or this process is no worker that goes on.
pub fn own_session() -> Result<Arc<Session>, Box<Report>> {
    let (fabric, _) = RANK.get().ok_or_else(stopping)?;
    let mut stage = STAGE.lock();
    let mut has_waited = false;
    loop {
        match &*stage {
            Stage::Connected(session) if has_waited || session.is_open() => return Ok(session.clone()),
            Stage::Failed(report) if has_waited => return Err(report.clone()),
            Stage::Stopping => return Err(Box::new(stopping())),
            Stage::Asked => {}
            Stage::Unconnected | Stage::Failed(_) | Stage::Connected(_) => {
                fabric.tell_agent(&FromWorker::WantsGateway(fabric.address().clone()));
                *stage = Stage::Asked;
            }
        }
        ANSWERED.wait(&mut stage);
        has_waited = true;
    }
}

fn answer(next: Stage) {
    let mut stage = STAGE.lock();
    if matches!(*stage, Stage::Asked) {
        *stage = next;
        ANSWERED.notify_all();
    }
}

/// Takes the driver's connection. Call it on the data runtime.
pub(crate) async fn accept(id: ClientId, mut connection: Connection) -> io::Result<()> {
    let Some((fabric, lane)) = RANK.get().cloned() else { return Ok(()) };
    let accepting = async {
        connection.notice_silence(fabric.identity().group.liveness_timeout)?;
        Channel::accept(connection).await
    };
    let channel = accepting.await.inspect_err(|cause| refuse(&explained(cause)))?;
    answer(Stage::Connected(Session::of_rank(Client::Rank { id, fabric, lane }, channel)));
    Ok(())
}

pub(crate) fn refuse(why: &str) {
    let problem = format!("the driver cannot connect to this rank, to take its calls: {why}");
    answer(Stage::Failed(Box::new(Report::new(ErrorKind::Network, problem))));
}

/// The rank's results will not be read, so its own calls fail, now and from now on.
pub(crate) fn stop() {
    let earlier = std::mem::replace(&mut *STAGE.lock(), Stage::Stopping);
    ANSWERED.notify_all();
    if let Stage::Connected(session) = earlier {
        session.close(stopping());
    }
}

/// `None` unless the rank has called.
pub fn connected_session() -> Option<Arc<Session>> {
    if let Stage::Connected(session) = &*STAGE.lock() { Some(session.clone()) } else { None }
}

pub(crate) fn call_waits() -> Vec<CallWait> {
    connected_session().map(|session| session.call_waits()).unwrap_or_default()
}

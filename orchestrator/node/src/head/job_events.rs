//! Tells dashboards which jobs open, close and fail.
//!
//! It belongs to the process and not to one head: a driver's own head is gone before its exit status is known.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rankwise_proto::ids::JobId;
use rankwise_proto::messages::status::{FailedJob, JobEvent};
use rankwise_transport::link::{self, Closed, Sender, Side};
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT};
use rankwise_transport::random::random_u64;
use tokio::time::timeout;

pub const KEPT_FAILED_JOBS: usize = 20;

/// A follower on another machine that is silent for this long is forgotten.
const FOLLOWER_LIVENESS: Duration = Duration::from_secs(60);

struct Jobs {
    open: BTreeMap<JobId, String>,
    failed: VecDeque<FailedJob>,
    followers: BTreeMap<u64, Sender<JobEvent>>,
}

static JOBS: Mutex<Jobs> =
    Mutex::new(Jobs { open: BTreeMap::new(), failed: VecDeque::new(), followers: BTreeMap::new() });

impl Jobs {
    fn tell(&self, event: &JobEvent) {
        self.followers.values().for_each(|follower| follower.send(event));
    }

    fn fail(&mut self, job: FailedJob) {
        self.tell(&JobEvent::Failed(job.clone()));
        self.failed.retain(|earlier| earlier.id != job.id);
        self.failed.push_back(job);
        if self.failed.len() > KEPT_FAILED_JOBS {
            self.failed.pop_front();
        }
    }
}

pub(super) fn open(job: JobId, name: String) {
    let mut jobs = JOBS.lock();
    jobs.tell(&JobEvent::Opened(job, name.clone()));
    jobs.open.insert(job, name);
}

pub(super) fn close(job: JobId) {
    let mut jobs = JOBS.lock();
    if jobs.open.remove(&job).is_some() {
        jobs.tell(&JobEvent::Closed(job));
    }
}

/// The link to its driver has ended. That is a failure, unless the job was closed first.
pub(super) fn lose(id: JobId, closed: &Closed) {
    let mut jobs = JOBS.lock();
    if let Some(name) = jobs.open.remove(&id) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let cause =
            format!("its driver {closed} without shutting down; it was killed, crashed or was cut off");
        jobs.fail(FailedJob { id, name, time, cause, failures: Vec::new(), metrics: Vec::new() });
    }
}

/// Returns when every follower has heard of it.
pub async fn announce_failure(job: FailedJob) {
    let followers: Vec<_> = {
        let mut jobs = JOBS.lock();
        jobs.fail(job);
        jobs.followers.values().cloned().collect()
    };
    futures::future::join_all(followers.iter().map(Sender::flush)).await;
}

/// From a driver in another process.
pub(super) async fn receive_failure(connection: Connection) -> io::Result<()> {
    let receiving = async {
        let (_, mut inbox) = link::establish::<(), FailedJob>(connection, Side::Server).await?;
        // The driver closes the link once it has its receipt.
        while let Ok(job) = inbox.recv().await {
            JOBS.lock().fail(job);
        }
        Ok(())
    };
    timeout(HANDSHAKE_TIMEOUT, receiving).await?
}

/// Tells what is known, and then each event, until the follower goes away.
pub(super) async fn serve_follower(connection: Connection) -> io::Result<()> {
    let (is_remote, id) = (connection.peer_ip().is_some(), random_u64()?);
    let linking = link::establish::<JobEvent, ()>(connection, Side::Server);
    let (follower, mut inbox) = timeout(HANDSHAKE_TIMEOUT, linking).await??;
    if is_remote {
        follower.watch(FOLLOWER_LIVENESS);
    }
    {
        let mut jobs = JOBS.lock();
        for job in &jobs.failed {
            follower.send(&JobEvent::Failed(job.clone()));
        }
        for (&job, name) in &jobs.open {
            follower.send(&JobEvent::Opened(job, name.clone()));
        }
        jobs.followers.insert(id, follower);
    }
    let _ = inbox.recv().await;
    JOBS.lock().followers.remove(&id);
    Ok(())
}

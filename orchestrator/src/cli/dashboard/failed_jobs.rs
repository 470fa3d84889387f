//! Follows the heads, and keeps the jobs that have ended by a failure.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_node::head::KEPT_FAILED_JOBS;
use rankwise_proto::address::{HeadAddress, HostPort, LocalName};
use rankwise_proto::ids::JobId;
use rankwise_proto::messages::head::{HEAD_SOCKET, Opening};
use rankwise_proto::messages::metric::MetricView;
use rankwise_proto::messages::status::{FailedJob, FailureView, JobEvent, Overview};
use rankwise_proto::token::Token;
use rankwise_transport::link::Closed;
use rankwise_transport::net::local_names;
use rankwise_transport::runtime::Task;
use rankwise_worker::timeline;

use crate::driver::failed_exit::EXIT_FOLLOWS_WITHIN;
use crate::driver::head_client::HeadClient;

const LOOK_EVERY: Duration = Duration::from_millis(250);

/// A head on another machine that is silent for this long is dialled again.
const LIVENESS: Duration = Duration::from_secs(10);

/// What is known of a job, in case that its driver ends without a word.
#[derive(Default)]
struct OpenJob {
    name: String,
    failures: Vec<FailureView>,
    metrics: Vec<MetricView>,
}

#[derive(Default)]
struct Jobs {
    open: HashMap<JobId, OpenJob>,
    /// Oldest first.
    failed: VecDeque<Arc<FailedJob>>,
}

impl Jobs {
    fn fail(&mut self, mut job: FailedJob) {
        // A head knows neither of these.
        if let Some(known) = self.open.remove(&job.id)
            && job.failures.is_empty()
            && job.metrics.is_empty()
        {
            (job.failures, job.metrics) = (known.failures, known.metrics);
        }
        // A head tells all again on each new link.
        if self.failed.iter().all(|earlier| earlier.id != job.id) {
            self.failed
                .insert(self.failed.partition_point(|earlier| earlier.time <= job.time), Arc::new(job));
        }
        if self.failed.len() > KEPT_FAILED_JOBS {
            self.failed.pop_front();
        }
    }

    fn take(&mut self, event: JobEvent) {
        match event {
            JobEvent::Opened(id, name) => {
                // It was only the way to its head that had failed.
                self.failed.retain(|job| job.id != id);
                self.open.entry(id).or_default().name = name;
            }
            JobEvent::Closed(id) => _ = self.open.remove(&id),
            JobEvent::Failed(job) => self.fail(job),
        }
    }
}

#[derive(Default)]
pub(super) struct FailedJobs(Mutex<Jobs>);

impl FailedJobs {
    /// Oldest first.
    pub fn list(&self) -> Vec<Arc<FailedJob>> {
        self.0.lock().failed.iter().cloned().collect()
    }

    pub fn note(&self, overview: &Overview) {
        let mut jobs = self.0.lock();
        for job in &overview.jobs {
            if let Some((known, detail)) = jobs.open.get_mut(&job.id).zip(job.detail.as_ref()) {
                (known.failures, known.metrics) = (detail.failures.clone(), detail.metrics.clone());
            }
        }
    }

    /// Returns when the link ends, with whether there was one.
    async fn follow(&self, head: &HeadAddress, token: Option<&Token>) -> bool {
        let linking = HeadClient::link_for::<(), JobEvent>(&Opening::Follow, head, token, LIVENESS);
        let Ok((_, mut inbox)) = linking.await else { return false };
        let mut own = BTreeSet::new();
        let closed = loop {
            let event = match inbox.recv().await {
                Ok(event) => event,
                Err(closed) => break closed,
            };
            match &event {
                JobEvent::Opened(id, _) => own.insert(*id),
                JobEvent::Closed(id) | JobEvent::Failed(FailedJob { id, .. }) => own.remove(id),
            };
            self.0.lock().take(event);
        };
        let cause = match head {
            HeadAddress::Local(_) => "its driver ended without shutting down; it was killed, or crashed",
            HeadAddress::Remote(_) => {
                "its head closed its connection while the job ran; it was killed, or crashed"
            }
        };
        let mut jobs = self.0.lock();
        for id in own {
            let Some(OpenJob { name, failures, metrics }) = jobs.open.remove(&id) else { continue };
            if closed == Closed::Hangup {
                jobs.fail(FailedJob {
                    id,
                    name,
                    time: timeline::now(),
                    cause: cause.to_owned(),
                    failures,
                    metrics,
                });
            }
        }
        true
    }

    pub async fn follow_remote_head(self: Arc<Self>, head: HostPort, token: Token) {
        loop {
            self.follow(&HeadAddress::Remote(head.clone()), Some(&token)).await;
            tokio::time::sleep(4 * LOOK_EVERY).await;
        }
    }

    pub async fn follow_local_heads(self: Arc<Self>) {
        let mut followed = HashMap::<LocalName, (Task, Instant)>::new();
        loop {
            for name in local_names(HEAD_SOCKET) {
                let (jobs, head) = (self.clone(), HeadAddress::Local(name.clone()));
                // A suspended driver answers no handshake until it goes on.
                let follow = async move {
                    while !jobs.follow(&head, None).await {
                        tokio::time::sleep(LIVENESS).await;
                    }
                };
                let (_, last_seen) =
                    followed.entry(name).or_insert_with(|| (Task::spawn(follow), Instant::now()));
                *last_seen = Instant::now();
            }
            // The link outlives its head, for the driver's exit status.
            followed.retain(|_, (_, last_seen)| last_seen.elapsed() < 2 * EXIT_FOLLOWS_WITHIN);
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}

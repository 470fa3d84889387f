//! What a group's workers and the driver say to each other outside of calls.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::JobNode;
use rankwise_proto::messages::call::Owner;
use rankwise_proto::messages::directory::Listing;
use rankwise_proto::messages::head::NodeContact;
use rankwise_proto::messages::peer::{Blame, Sequence};
use rankwise_proto::messages::worker::{Activity, FromWorker, ToWorker};
use rankwise_proto::resources::{GroupSpec, RankPlacement};
use tokio::sync::oneshot;

use super::node_launch::NodeLaunch;
use crate::driver::clients::Applicant;
use crate::driver::services::JobServices;

/// Like `GPU 3`.
pub(super) fn device_names(group: &GroupSpec, placement: &RankPlacement, node: &NodeContact) -> Vec<String> {
    let kind = group.demand.device;
    let ids = placement.devices.iter().filter_map(|&at| node.inventory.ids(kind).get(at));
    ids.map(|id| format!("{kind} {id}")).collect()
}

pub(super) struct WorkerMessages {
    services: Arc<JobServices>,
    group: Arc<GroupSpec>,
    /// How many losses the job had seen when the latest wait in `across` began, for waits outside a user's call.
    losses_at_meeting: AtomicU64,
    /// Who waits to hear what each rank is doing.
    inspectors: Mutex<HashMap<usize, Vec<oneshot::Sender<Activity>>>>,
}

impl WorkerMessages {
    pub fn new(services: Arc<JobServices>, group: Arc<GroupSpec>) -> Arc<Self> {
        Arc::new(Self { losses_at_meeting: AtomicU64::new(0), services, group, inspectors: Mutex::default() })
    }

    pub fn on_message(&self, launch: &NodeLaunch, rank: usize, message: FromWorker) {
        let services = &self.services;
        let name = self.group.name();
        match message {
            FromWorker::Ready(address) => {
                let node = &launch.agent.contact;
                let placements = services.placements(name);
                let devices =
                    placements.get(rank).map(|placement| device_names(&self.group, placement, node));
                let listing = Listing {
                    address,
                    ip: node.ip,
                    node: node.name.clone(),
                    node_id: JobNode(services.id, node.id),
                    devices: devices.unwrap_or_default(),
                };
                services.directories.list(name, rank, listing);
            }
            FromWorker::Seek(role, ranks) => {
                let found = services.directories.find(name, role.as_deref(), &ranks);
                launch.agent.tell(launch.id, rank, ToWorker::Found(role, found));
            }
            FromWorker::WantsGateway(address) => {
                let (agent, id) = (launch.agent.clone(), launch.id);
                let node = &agent.contact;
                let owner = Owner {
                    group: name.to_owned(),
                    rank,
                    address,
                    node: JobNode(services.id, node.id),
                    ip: node.ip,
                    token: services.peer_token.clone(),
                    liveness: services.settings.liveness_timeout,
                };
                let refuse = Box::new(move |why| agent.tell(id, rank, ToWorker::NoGateway(why)));
                services.clients.apply(Applicant { rank: owner, refuse });
            }
            FromWorker::Warning(text) => {
                services.console.warn(format_args!("group `{name}`, rank {rank} {text}"))
            }
            FromWorker::LongWait(text) => {
                let services = services.clone();
                let report = Report::new(ErrorKind::Timeout, "").in_group(name).on_rank(rank);
                let text = format!("group `{name}`, rank {rank} {text}");
                tokio::spawn(async move {
                    let notes = services.diagnosis.trace(report).await.notes;
                    services.console.warn(Report { notes, ..Report::new(ErrorKind::Timeout, text) });
                });
            }
            FromWorker::Meeting { sequence, group, is_new } => {
                let losses = &self.losses_at_meeting;
                if is_new {
                    losses.store(services.directories.losses(), Ordering::Relaxed);
                }
                if let Some(blame) = self.loss_that_strands(sequence, &group, losses.load(Ordering::Relaxed))
                {
                    launch.agent.tell(launch.id, rank, ToWorker::Abort(sequence, blame));
                }
            }
            FromWorker::Metrics(new) => services.note_metrics(name, rank, new),
            // Whoever started the rank has taken it.
            FromWorker::Signalled(_) => {}
            FromWorker::Activity(activity) => {
                for inspector in self.inspectors.lock().remove(&rank).unwrap_or_default() {
                    let _ = inspector.send(activity.clone());
                }
            }
        }
    }

    /// The loss for which the `other` group will not come to `across`, where this one's `sequence` waits for it.
    fn loss_that_strands(&self, sequence: Sequence, other: &str, losses_at_begin: u64) -> Option<Blame> {
        let groups = self.services.diagnosis.groups()?;
        let of_call = if let Sequence::Call(call) = sequence {
            groups.job_losses_before(self.group.name(), call)
        } else {
            None
        };
        let known_losses =
            if groups.has_missed_a_call(other) { 0 } else { of_call.unwrap_or(losses_at_begin) };
        let blame = self.services.directories.loss_after(other, known_losses)?;
        // A call that runs again after the restart may still come.
        (!groups.has_exclusive_calls(other)).then_some(blame)
    }

    /// Warns of a call that waits, and names the rank that is really behind it.
    pub fn warn_of_wait(&self, report: Report) {
        let services = self.services.clone();
        tokio::spawn(async move { services.console.warn(services.diagnosis.trace(report).await) });
    }

    /// With `watch`, the rank keeps its recent spans for a while.
    pub fn ask_activity(&self, launch: &NodeLaunch, rank: usize, watch: bool) -> oneshot::Receiver<Activity> {
        let (inspector, answer) = oneshot::channel();
        let mut inspectors = self.inspectors.lock();
        let waiting = inspectors.entry(rank).or_default();
        waiting.retain(|earlier| !earlier.is_closed());
        waiting.push(inspector);
        launch.agent.tell(launch.id, rank, ToWorker::Inspect { watch });
        answer
    }
}

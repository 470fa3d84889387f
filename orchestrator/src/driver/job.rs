//! What stands behind a `Cluster`: its head, its agents and its device groups.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::SystemTime;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use rankwise_node::console::Console;
use rankwise_node::head::HeadMode;
use rankwise_node::local::{LocalNode, job_node};
use rankwise_node::os::role::{own_entry, own_interpreter};
use rankwise_node::os::{address, limits, token};
use rankwise_node::programs::own_program;
use rankwise_proto::address::HeadAddress;
use rankwise_proto::env_names::FORWARDED;
use rankwise_proto::error::{Error, ErrorKind, Report, error};
use rankwise_proto::ids::{CallId, JobId, NodeId};
use rankwise_proto::messages::agent::{JobSpec, LogSpec};
use rankwise_proto::messages::head::Want;
use rankwise_proto::messages::status::{Inspection, JobDetail, RankView, job_name};
use rankwise_proto::resources::{GroupSpec, PlacementRequest, Roles};
use rankwise_transport::limits::explained;
use rankwise_transport::random::{random_token, random_u64};
use rankwise_transport::runtime::{BlockingThread, DATA};

use super::agents::Agents;
use super::checkpoint_dir::CheckpointDir;
use super::clients::Clients;
use super::device_group::DeviceGroup;
use super::diagnosis::{AllGroups, Diagnosis};
use super::directories::Directories;
use super::failed_exit;
use super::head_client::HeadClient;
use super::inspection;
use super::preemption::Preemption;
use super::published::Published;
use super::services::JobServices;
use super::state_changes::StateChanges;
use super::supervisor::{ScriptRunner, ScriptSettings};
use super::timeline::Timeline;
use crate::config::mistake::suggest;
use crate::config::{Config, Settings};
use crate::site::LaunchMode;

pub(crate) struct Job {
    services: Arc<JobServices>,
    /// This cluster's own head and agent, on one machine.
    local_node: Option<Arc<LocalNode>>,
    groups: Mutex<Groups>,
    /// Groups are added and removed one change at a time.
    changing: tokio::sync::Mutex<()>,
    shut_down: tokio::sync::OnceCell<Result<(), Error>>,
}

#[derive(Default)]
struct Groups {
    list: Vec<Arc<DeviceGroup>>,
    closed: Option<Error>,
}

fn trouble(cause: std::io::Error) -> Error {
    error(ErrorKind::Spawn, format!("the cluster cannot start: {}", explained(&cause)))
}

/// Of a job that this process drives.
pub(crate) fn name(title: &str, run_id: Option<&str>) -> String {
    let machine = address::host_name();
    job_name(title, std::process::id(), &run_id.map_or(machine.clone(), |id| format!("{machine}, run {id}")))
}

async fn job_spec(id: JobId, mode: &LaunchMode, settings: &Settings) -> Result<JobSpec, Error> {
    let is_standing = matches!(mode, LaunchMode::Standing(_));
    let program = if is_standing && own_interpreter().is_none() {
        Some(BlockingThread::new("rankwise-disk").run(own_program).await.map_err(trouble)?)
    } else {
        None
    };
    let stamp = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
    Ok(JobSpec {
        job: id,
        node: NodeId(0),
        program: program.transpose().map_err(trouble)?,
        entry: own_entry()?.clone(),
        directory: std::env::current_dir().ok().filter(|_| is_standing),
        env: FORWARDED
            .iter()
            .filter_map(|&name| Some((name.to_owned(), std::env::var(name).ok()?)))
            .collect(),
        liveness_timeout: settings.liveness_timeout,
        shutdown_grace: settings.shutdown_grace,
        preemption_grace: settings.preemption_grace,
        start_timeout: settings.placement_timeout,
        logs: LogSpec {
            folder: settings.log_dir.clone(),
            run: format!("{stamp}-{:08x}", id.0 >> 32),
            max_size: settings.max_log_size,
            keep_runs: settings.keep_runs,
        },
    })
}

impl Job {
    /// Reserves the config's groups. `register` gets the job before anything is reserved. Call it on the control runtime.
    pub async fn start(
        name: String,
        config: Config,
        settings: Settings,
        mode: LaunchMode,
        console: Console,
        register: fn(&Arc<Self>),
    ) -> Result<Arc<Self>, Error> {
        let liveness = settings.liveness_timeout;
        let unwritable = |path: &std::path::Path, cause| {
            error(
                ErrorKind::Config,
                format!("cannot write the `timeline` {}: {cause}; name another file", path.display()),
            )
        };
        let timeline = settings
            .timeline
            .as_deref()
            .map(|path| Timeline::create(path, console.clone()).map_err(|cause| unwritable(path, cause)))
            .transpose()?;
        let (local_node, address) = match (&mode, job_node()) {
            (LaunchMode::Standing(head), _) => (None, HeadAddress::Remote(head.clone())),
            (_, Some(local_node)) => (None, local_node.address()),
            _ => {
                let local_node =
                    Arc::new(LocalNode::start(HeadMode::OneMachine, None, liveness, None).await?);
                (Some(local_node.clone()), local_node.address())
            }
        };
        let id = JobId(random_u64().map_err(trouble)?);
        let is_one_machine = local_node.is_some() || mode == LaunchMode::OneMachine;
        let token = (!is_one_machine).then(token::load).transpose()?;
        let preemption = Preemption::new(settings.preemption_grace, console.clone());
        let agents =
            Agents::new(job_spec(id, &mode, &settings).await?, token, console.clone(), preemption.clone());
        let checkpoint_dir =
            CheckpointDir::new(settings.checkpoint_dir.clone(), format!("{name}\n{:016x}\n", id.0))
                .map_err(trouble)?;
        let head =
            HeadClient::open(address, (id, name.clone()), liveness, agents.clone(), console.clone()).await?;
        let specs = config.groups.clone();
        let services = JobServices {
            id,
            name,
            config,
            settings,
            head,
            agents,
            console,
            is_one_machine,
            directories: Directories::default(),
            diagnosis: Diagnosis::default(),
            peer_token: random_token().map_err(trouble)?,
            timeline,
            preemption,
            clients: Clients::new(),
            published: Published::new(),
            publishing: tokio::sync::Mutex::new(()),
            checkpoint_dir,
            state_changes: StateChanges::default(),
            resizing: tokio::sync::Mutex::new(()),
            has_resumed: AtomicBool::new(false),
            has_shared_handles: AtomicBool::new(false),
            failures: Mutex::default(),
            metrics: Mutex::default(),
            recent_spans: Mutex::default(),
            placements: Mutex::default(),
            next_id: AtomicU64::new(1),
        };
        let job = Arc::new(Self {
            services: Arc::new(services),
            local_node,
            groups: Mutex::default(),
            changing: tokio::sync::Mutex::new(()),
            shut_down: tokio::sync::OnceCell::new(),
        });
        register(&job);
        let inspected = Arc::downgrade(&job);
        job.services.diagnosis.set_groups(inspected.clone());
        job.services.head.answer_inspections(move |wanted| {
            let job = inspected.upgrade()?;
            Some(Box::pin(job.inspect(wanted)))
        });

        let agent_failed = async {
            match job.local_node.as_deref().or(job_node()) {
                Some(local_node) => local_node.failure().await,
                None => std::future::pending().await,
            }
        };
        let added = tokio::select! {
            biased;
            added = job.add_groups(|_| Ok(specs)) => added,
            failure = agent_failed => Err(failure),
        };
        if let Err(failure) = added {
            job.services.note_failure(&failure.clone().into());
            let _ = job.shut_down("the cluster did not start").await;
            return Err(failure);
        }
        // An agent that froze cannot end its workers, but its keeper can.
        if let Some((local_node, agent)) =
            job.local_node.as_ref().map(Arc::downgrade).zip(job.services.agents.all().pop())
        {
            tokio::spawn(async move {
                agent.lost().await;
                local_node.upgrade().inspect(|local_node| local_node.keeper.dismiss());
            });
        }
        Ok(job)
    }

    pub fn groups(&self) -> Result<Vec<Arc<DeviceGroup>>, Error> {
        let groups = self.groups.lock();
        groups.closed.clone().map_or_else(|| Ok(groups.list.clone()), Err)
    }

    /// `read` gives the new groups, from those that there are. Call it on the control runtime.
    pub async fn add_groups(
        &self,
        read: impl FnOnce(&[GroupSpec]) -> Result<Vec<GroupSpec>, Error>,
    ) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        let specs =
            read(&self.groups()?.iter().map(|group| GroupSpec::clone(&group.spec)).collect::<Vec<_>>())?;
        let services = &self.services;
        // It must not be placed on devices that its host is giving up.
        let has_guest = specs.iter().any(|spec| spec.demand.colocate_with.is_some());
        let _resizing = if has_guest { Some(services.resizing.lock().await) } else { None };
        services.agents.forget_failed_dials();
        let request = PlacementRequest {
            nproc_per_node: services.config.nproc_per_node,
            groups: specs.iter().map(|spec| spec.demand.clone()).collect(),
        };
        services
            .reserve(Want::Groups(request))
            .await
            .inspect_err(|_| specs.iter().for_each(|spec| services.release(spec.name())))?;
        limits::make_room_for_ranks(services.ranks_by_node().values().sum());
        for spec in specs {
            self.start_group(spec).await?;
        }
        Ok(())
    }

    async fn start_group(&self, spec: GroupSpec) -> Result<Arc<DeviceGroup>, Error> {
        self.services.directories.add(&spec);
        let group = DeviceGroup::start(spec, self.services.clone(), &DATA.handle().map_err(trouble)?).await?;
        let mut groups = self.groups.lock();
        groups.closed.clone().map_or(Ok(()), Err)?;
        groups.list.push(group.clone());
        Ok(group)
    }

    /// Adds a group whose ranks are scripts. Its runner finds their places. Call it on the control runtime.
    pub async fn add_script_group(
        &self,
        spec: GroupSpec,
        settings: ScriptSettings,
    ) -> Result<ScriptRunner, Error> {
        Ok(self.start_group(spec).await?.script_runner(settings))
    }

    pub fn group_named(&self, name: &str) -> Result<Arc<DeviceGroup>, Error> {
        let groups = self.groups()?;
        let names: Vec<&str> = groups.iter().map(|group| group.spec.name()).collect();
        let unknown =
            || error(ErrorKind::Config, format!("there is no group `{name}`; {}", suggest(name, &names)));
        groups.iter().find(|group| group.spec.name() == name).cloned().ok_or_else(unknown)
    }

    pub async fn remove_group(&self, name: &str) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        let (group, groups) = (self.group_named(name)?, self.groups()?);
        if let Some(guest) =
            groups.iter().find(|group| group.spec.demand.colocate_with.as_deref() == Some(name))
        {
            return Err(error(
                ErrorKind::Config,
                format!("group `{}` shares the devices of `{name}`; remove it first", guest.spec.name()),
            ));
        }
        group.close("its device group was removed").await?;
        self.groups.lock().list.retain(|other| !Arc::ptr_eq(other, &group));
        self.services.release(name);
        Ok(())
    }

    /// The device group that serves `role`.
    pub fn home_of(&self, role: &str) -> Result<Arc<DeviceGroup>, Error> {
        let groups = self.groups()?;
        let named = groups.iter().find(|group| group.spec.roles.listed().iter().any(|listed| listed == role));
        named.or_else(|| groups.iter().find(|group| group.spec.roles == Roles::Every)).cloned().ok_or_else(
            || {
                let roles: Vec<&str> =
                    groups.iter().flat_map(|group| group.spec.roles.listed()).map(String::as_str).collect();
                error(
                    ErrorKind::Config,
                    format!(
                        "no device group has the role `{role}`; add it to a group's `workers`, or {}",
                        suggest(role, &roles)
                    ),
                )
            },
        )
    }

    fn inspect(&self, wanted: Inspection) -> impl Future<Output = JobDetail> + use<> {
        inspection::inspect(self.services.clone(), self.groups.lock().list.clone(), wanted)
    }

    pub fn services(&self) -> &Arc<JobServices> {
        &self.services
    }

    /// Ends every process and gives everything back. Call it on the control runtime, as often as you like.
    pub async fn shut_down(&self, why: &str) -> Result<(), Error> {
        let work = || async {
            let reason = format!("the cluster was shut down: {why}");
            let closed = error(ErrorKind::Stopped, &reason);
            let groups = {
                let mut groups = self.groups.lock();
                groups.closed = Some(closed.clone());
                groups.list.clone()
            };
            let unpublished = self.services.published.close();
            let stopped = futures::future::join_all(groups.iter().map(|group| group.close(&reason))).await;
            unpublished.await;
            self.services.agents.flush_output().await;
            // Not before, since a driver that is killed while it waits for its ranks has failed.
            self.services.head.announce_shutdown().await;
            let has_head = self.services.head.is_open();
            // The agent first, so that it does not take the head's going for a fault.
            if let Some(local_node) = &self.local_node {
                local_node.close().await;
            }
            self.let_go(closed);
            if let Some(timeline) = &self.services.timeline {
                timeline.close().await;
            }
            self.services.console.flush().await;
            if has_head {
                failed_exit::remember(&self.services);
            }
            stopped.into_iter().collect()
        };
        self.shut_down.get_or_init(work).await.clone()
    }

    /// Waits until all that the ranks have printed so far is shown. Call it on the control runtime.
    pub async fn show_output(&self) {
        let groups = self.groups.lock().list.clone();
        futures::future::join_all(groups.iter().map(|group| group.fetch_output())).await;
        self.services.console.flush().await;
    }

    /// Skips what is left of the grace.
    pub fn hurry(&self) {
        self.groups.lock().list.iter().for_each(|group| group.hurry());
        self.services.console.give_up();
    }

    fn let_go(&self, why: Error) {
        drop(self.services.published.close());
        self.services.clients.close();
        self.services.checkpoint_dir.release();
        self.services.agents.release();
        self.services.head.close(why);
    }
}

impl Job {
    pub(super) fn group(&self, name: &str) -> Option<Arc<DeviceGroup>> {
        self.groups.lock().list.iter().find(|group| group.spec.name() == name).cloned()
    }
}

impl AllGroups for Job {
    fn ranks(self: Arc<Self>) -> BoxFuture<'static, Vec<RankView>> {
        Box::pin(async move {
            let mut ranks = self.inspect(Inspection::default()).await.ranks;
            let mut cancelled = self.services.clients.cancelled_waits();
            for view in ranks.iter_mut().filter(|view| view.call.is_none() && view.collective.is_none()) {
                view.call = cancelled.remove(&(view.group.clone(), view.rank));
            }
            ranks
        })
    }

    fn describe_rank(&self, report: Report) -> BoxFuture<'static, Report> {
        match report.group.as_deref().and_then(|name| self.group(name)) {
            Some(group) => Box::pin(group.describe_rank(report)),
            None => Box::pin(std::future::ready(report)),
        }
    }

    fn job_losses_before(&self, group: &str, call: CallId) -> Option<u64> {
        self.group(group)?.shared.with_state(|state| state.call_in_flight(call)?.job_losses())
    }

    fn has_exclusive_calls(&self, group: &str) -> bool {
        self.group(group).is_some_and(|group| group.shared.with_state(|state| state.has_exclusive_calls()))
    }

    fn has_missed_a_call(&self, group: &str) -> bool {
        self.group(group).is_some_and(|group| group.shared.with_state(|state| state.has_missed_a_call()))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.let_go(error(ErrorKind::Stopped, "the cluster was dropped"));
    }
}

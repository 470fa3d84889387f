//! Takes this node's part in the job.

use std::io::Write;

use futures::FutureExt;
use rankwise_node::agent::{AgentSpec, NodeLifetime, Script};
use rankwise_node::head::HeadMode;
use rankwise_node::keeper;
use rankwise_node::local::{self, LocalNode};
use rankwise_node::os::address::host_name;
use rankwise_node::os::signals::TerminationSignals;
use rankwise_node::probe::probe_inventory;
use rankwise_node::programs::own_program;
use rankwise_proto::address::{HeadAddress, HostPort};
use rankwise_proto::error::{Error, ErrorKind};
use rankwise_proto::messages::head::NodeRank;
use rankwise_transport::random::random_u64;
use rankwise_transport::runtime::CONTROL;

use super::drive::{JobSetup, refuse};
use super::election::{FileRole, is_this_machine, meet_at_file};
use super::flags::Options;
use super::meeting::{Meeting, head_beside};
use crate::cli::output::system;
use crate::site::LaunchMode;

enum Part {
    /// It had the head, or was interrupted first. With the exit status.
    Done(i32),
    /// It is to serve the head at this address.
    Serve(HostPort, TerminationSignals),
}

struct Node {
    script: Script,
    meeting: Meeting,
    /// Absent if it is alone.
    in_job: Option<NodeRank>,
    is_host: Option<bool>,
    setup: JobSetup,
}

impl Node {
    async fn start_head(&self, listen: Option<HostPort>) -> Result<LocalNode, Error> {
        let head_mode = self.in_job.clone().map_or(HeadMode::OneMachine, HeadMode::Job);
        LocalNode::start(head_mode, listen, self.setup.settings.liveness_timeout, Some(self.script.clone()))
            .await
    }

    /// Drives the job to its end, if this node gets the head.
    async fn take_part(self) -> Result<Part, Error> {
        let mut signals = TerminationSignals::listen_also(&self.script.signals).map_err(system)?;
        let limit = self.setup.settings.placement_timeout;
        let mut lock = None;
        let electing = async {
            Ok::<_, Error>(match &self.meeting {
                Meeting::Alone(_) => (true, None),
                Meeting::Static { master, node_rank } => (*node_rank == 0, Some(head_beside(master))),
                Meeting::Endpoint(head) if let Some(is_host) = self.is_host => (is_host, Some(head.clone())),
                Meeting::Endpoint(head) => (is_this_machine(head, limit).await?, Some(head.clone())),
                Meeting::File(path) => match meet_at_file(path, limit).await? {
                    FileRole::Node(head) => (false, Some(head)),
                    FileRole::Head(file) => {
                        lock = Some(file);
                        (
                            true,
                            Some(HostPort {
                                host: self.script.local_addr.clone().unwrap_or_else(host_name),
                                port: 0,
                            }),
                        )
                    }
                },
            })
        };
        let (has_head, address) = tokio::select! {
            elected = electing => elected?,
            number = signals.next() => return Ok(Part::Done(128 + number)),
        };
        // Several launchers on one machine are several nodes, and the first to listen has the head.
        let may_yield = matches!(self.meeting, Meeting::Endpoint(_)) && self.is_host.is_none();
        let started = if has_head { Some(self.start_head(address.clone()).await) } else { None };
        let started = started.filter(|started| {
            !started.as_ref().is_err_and(|taken| may_yield && taken.kind() == ErrorKind::Network)
        });
        let (local_node, mode) = match (started.transpose()?, address) {
            (None, Some(head)) => return Ok(Part::Serve(head, signals)),
            (Some(local_node), Some(HostPort { host, port })) => {
                let head = HostPort { host, port: local_node.head.bound.map_or(port, |bound| bound.port()) };
                if let Some(file) = &mut lock {
                    file.write_all(head.to_string().as_bytes())
                        .and_then(|()| file.sync_all())
                        .map_err(system)?;
                }
                (
                    Some(local_node),
                    LaunchMode::Job {
                        node_rank: 0,
                        nnodes: self.in_job.map_or(1, |in_job| in_job.nnodes),
                        head,
                    },
                )
            }
            (local_node, None) => (local_node, LaunchMode::OneMachine),
        };
        local_node.into_iter().for_each(local::set_job_node);
        let status = self.setup.drive(mode, signals).await;
        lock.inspect(|file| _ = file.set_len(0));
        status.map(Part::Done)
    }
}

pub(in crate::cli) fn run(options: Options) -> Result<i32, Error> {
    let meeting = options.meeting().map_err(refuse)?;
    let run_id = if options.is_standalone() {
        format!("{:016x}", random_u64().map_err(system)?)
    } else {
        options.rdzv_id.clone()
    };
    let script = options.script(&probe_inventory()?, run_id).map_err(refuse)?;
    let node_rank = if let Meeting::Static { node_rank, .. } = meeting { Some(node_rank) } else { None };
    let in_job = (!matches!(meeting, Meeting::Alone(_))).then(own_program).transpose().map_err(system)?.map(
        |program| NodeRank {
            node_rank: node_rank.unwrap_or(0),
            nnodes: options.nnodes.1,
            program,
            is_flexible: false,
            run_id: Some(options.rdzv_id.clone()),
        },
    );
    let setup = JobSetup::new(&options, &meeting)?;
    let lifetime = NodeLifetime::Job(setup.settings.placement_timeout);
    let node = Node {
        script: script.clone(),
        meeting,
        in_job: in_job.clone(),
        is_host: options.rdzv_conf.is_host,
        setup,
    };
    let (head, mut signals) = match CONTROL.wait(node.take_part()).map_err(system)?? {
        Part::Done(status) => return Ok(status),
        Part::Serve(head, signals) => (head, signals),
    };
    let in_job = in_job.map(|in_job| NodeRank { is_flexible: node_rank.is_none(), ..in_job });
    let spec = local::node_spec(HeadAddress::Remote(head), lifetime, in_job)?;
    // From here on the keeper listens.
    if let Some(number) = signals.next().now_or_never() {
        return Ok(128 + number);
    }
    keeper::keep(&AgentSpec { script: Some(script), ..spec }, None).map_err(system)
}

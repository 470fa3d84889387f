//! Asks a head, or every head on this machine, what its jobs are doing.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_node::os::{address, token, tree};
use rankwise_proto::address::{HeadAddress, HostPort, LocalName};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::ids::JobId;
use rankwise_proto::messages::head::{FromHead, HEAD_SOCKET, ToHead};
use rankwise_proto::messages::status::{Inspection, JobView, Overview, job_name};
use rankwise_proto::token::Token;
use rankwise_transport::net::{listening_process, local_names};
use rustix::process::Pid;

use crate::config::Settings;
use crate::driver::head_client::HeadClient;

/// How much longer a head is waited for than it waits for its drivers.
const HEAD_MARGIN: Duration = Duration::from_secs(2);

#[derive(Clone, clap::Args)]
pub(super) struct Heads {
    /// The head of a cluster or of a job on many machines [default: your jobs that have their head on this machine]
    #[arg(long, env = "RANKWISE_HEAD", value_name = "HOST:PORT")]
    pub head: Option<HostPort>,
}

async fn ask(address: &HeadAddress, token: Option<&Token>, wanted: &Inspection) -> Result<Overview, Error> {
    let (sender, mut inbox) =
        HeadClient::link(address, token, Settings::from_environment()?.liveness_timeout).await?;
    sender.send(&ToHead::Describe(wanted.clone()));
    loop {
        let message = inbox
            .recv()
            .await
            .map_err(|closed| error(ErrorKind::Network, format!("the head at {address} {closed}")))?;
        if let FromHead::Overview(overview) = message {
            sender.close();
            return Ok(overview);
        }
    }
}

/// What stands for a head on this machine while it does not answer.
#[derive(Clone)]
struct KnownHead {
    pid: Option<Pid>,
    /// Its last answer, without what the drivers said.
    overview: Overview,
}

impl KnownHead {
    /// `None` if it is another user's, or its job has just ended.
    async fn find(name: &LocalName) -> Option<Self> {
        let pid = listening_process(name).await.ok()?;
        let number = Pid::as_raw(pid).cast_unsigned();
        let program = pid.and_then(tree::name).unwrap_or_else(|| "a driver".to_owned());
        let job = JobView {
            id: JobId(number.into()),
            name: job_name(&program, number, &address::host_name()),
            ending: false,
            groups: Vec::new(),
            waiting: Vec::new(),
            detail: None,
        };
        Some(Self { pid, overview: Overview { nodes: Vec::new(), jobs: vec![job] } })
    }
}

pub(super) struct Inspector {
    head: Option<HostPort>,
    known: Mutex<HashMap<LocalName, KnownHead>>,
}

impl Inspector {
    pub fn new(Heads { head }: Heads) -> Self {
        Self { head, known: Mutex::default() }
    }

    /// Also gives how many heads on this machine did not answer. Call it on the control runtime.
    pub async fn overview(&self, wanted: &Inspection) -> Result<(Overview, usize), Error> {
        if let Some(head) = &self.head {
            return Ok((ask(&HeadAddress::Remote(head.clone()), Some(&token::load()?), wanted).await?, 0));
        }
        let names = local_names(HEAD_SOCKET);
        self.known.lock().retain(|name, _| names.contains(name));
        let asked = names.into_iter().map(|name| self.ask_locally(name, wanted));
        let mut all = Overview::default();
        let mut silent = 0;
        for (overview, has_answered) in futures::future::join_all(asked).await.into_iter().flatten() {
            merge(&mut all, overview);
            silent += usize::from(!has_answered);
        }
        all.jobs.sort_by(|a, b| a.name.cmp(&b.name));
        Ok((all, silent))
    }

    /// With whether the head has answered.
    async fn ask_locally(&self, name: LocalName, wanted: &Inspection) -> Option<(Overview, bool)> {
        let known = self.known.lock().get(&name).cloned();
        let KnownHead { pid, overview: last } = match known {
            Some(known) => known,
            None => KnownHead::find(&name).await?,
        };
        let mut answer = None;
        // Connections would pile up before a suspended process, and hold up the answers of all others.
        if !pid.is_some_and(tree::is_stopped) {
            let address = HeadAddress::Local(name.clone());
            answer = tokio::time::timeout(wanted.timeout() + HEAD_MARGIN, ask(&address, None, wanted))
                .await
                .ok()
                .transpose()
                .ok()?;
        }
        let mut kept = answer.clone().unwrap_or(last);
        kept.jobs.iter_mut().for_each(|job| job.detail = None);
        self.known.lock().insert(name, KnownHead { pid, overview: kept.clone() });
        Some(answer.map_or((kept, false), |answer| (answer, true)))
    }
}

/// Jobs that each have a head of their own still share the machine.
fn merge(all: &mut Overview, other: Overview) {
    for node in other.nodes {
        let Some(known) = all.nodes.iter_mut().find(|known| known.name == node.name) else {
            all.nodes.push(node);
            continue;
        };
        // Each has the machine to itself, so together they may have reserved more than there is.
        let reserved_cores = node.cores - node.free_cores;
        known.free_cores = (((known.free_cores - reserved_cores) * 1000.0).round() / 1000.0).max(0.0);
        known.free_memory = known.free_memory.saturating_sub(node.memory.saturating_sub(node.free_memory));
        for reason in node.left_out {
            if !known.left_out.contains(&reason) {
                known.left_out.push(reason);
            }
        }
        for device in node.devices {
            match known.devices.iter_mut().find(|known| (known.kind, &known.id) == (device.kind, &device.id))
            {
                Some(known) => {
                    known.job = known.job.take().or(device.job);
                    known.fault = known.fault.take().or(device.fault);
                }
                None => known.devices.push(device),
            }
        }
    }
    all.jobs.extend(other.jobs);
}

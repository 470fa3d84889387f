//! Where a program runs: on one machine, as one job on many, or on a standing cluster.

pub(crate) mod address;
pub(crate) mod hosts;
mod outpost;
pub(crate) mod token;

use std::io::Write;
use std::sync::OnceLock;

use rankwise_worker::background::CONTROL;
use rankwise_worker::error::error;

pub(crate) use self::outpost::{Outpost, node_spec};
use crate::agent::Tenure;
use crate::agent::programs::Program;
use crate::config::{MAX_RANKS, Settings};
use crate::head::Purpose;
use crate::head::protocol::{HeadAddress, HostPort, JobSeat};
use crate::inventory::variable;
use crate::{Error, ErrorKind};

/// Kept from workers: the secret, and what would make a program that they start join this job.
pub(crate) const PRIVATE_VARIABLES: [&str; 4] =
    ["RANKWISE_TOKEN", "RANKWISE_NNODES", "RANKWISE_NODE_RANK", "RANKWISE_HEAD"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    OneMachine,
    Job { node_rank: usize, nnodes: usize, head: HostPort },
    Standing(HostPort),
}

impl Site {
    pub fn from_environment() -> Result<Self, Error> {
        Self::read(&variable).map_err(|problem| error(ErrorKind::Config, problem))
    }

    fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Self, String> {
        let number = |name: &str| {
            let parse = |text: String| {
                text.parse()
                    .ok()
                    .filter(|n| *n <= MAX_RANKS)
                    .ok_or(format!("{name} is `{text}`; write a whole number"))
            };
            variable(name).map(parse).transpose()
        };
        let head = variable("RANKWISE_HEAD")
            .map(|text| text.parse::<HostPort>())
            .transpose()
            .map_err(|fault| format!("RANKWISE_HEAD: {fault}"))?;
        let (node_rank, nnodes, head) = match (
            number("RANKWISE_NODE_RANK")?,
            number("RANKWISE_NNODES")?,
            head,
        ) {
            (None | Some(0), Some(1), _) => return Ok(Self::OneMachine),
            (Some(node_rank), Some(nnodes), Some(head)) => (node_rank, nnodes, head),
            // A batch script has Slurm's other variables too, and is no step.
            (None, None, head) => {
                match (number("SLURM_STEP_NUM_TASKS")?, number("SLURM_STEP_NUM_NODES")?, head) {
                    (Some(tasks @ 2..), Some(nodes), _) if tasks != nodes => {
                        return Err(format!(
                            "srun started {tasks} tasks on {nodes} nodes, and Rankwise starts the ranks itself; use `--ntasks-per-node=1`"
                        ));
                    }
                    (Some(2..), Some(nodes), head) => {
                        let node_rank = number("SLURM_NODEID")?.ok_or("SLURM_NODEID is not set")?;
                        (node_rank, nodes, head.map_or_else(|| slurm_head(variable), Ok)?)
                    }
                    (.., head) => return Ok(head.map_or(Self::OneMachine, Self::Standing)),
                }
            }
            _ => return Err(
                "one job on many machines needs all of RANKWISE_NNODES, RANKWISE_NODE_RANK and RANKWISE_HEAD"
                    .to_owned(),
            ),
        };
        if node_rank >= nnodes {
            return Err(format!(
                "RANKWISE_NODE_RANK is {node_rank}, and must be below RANKWISE_NNODES, which is {nnodes}"
            ));
        }
        if head.port == 0 {
            return Err(
                "RANKWISE_HEAD has port 0, which the other nodes cannot guess; choose a port".to_owned()
            );
        }
        Ok(Self::Job { node_rank, nnodes, head })
    }
}

/// Slurm gives no port, so every node works the same one out from the step's identity.
fn slurm_head(variable: &dyn Fn(&str) -> Option<String>) -> Result<HostPort, String> {
    let list = variable("SLURM_STEP_NODELIST").ok_or("SLURM_STEP_NODELIST is not set")?;
    let host = hosts::expand(&list).map_err(|fault| format!("SLURM_STEP_NODELIST: {fault}"))?.swap_remove(0);
    let id = |name| variable(name).and_then(|text| text.parse::<u32>().ok()).map_or(0, u64::from);
    Ok(HostPort { host, port: 10000 + ((id("SLURM_JOB_ID") * 61 + id("SLURM_STEP_ID")) % 10000) as u16 })
}

/// The head and node of this process, when it is node 0 of a job. They serve every cluster that `main` starts.
static JOB_OUTPOST: OnceLock<Outpost> = OnceLock::new();

pub(crate) fn settle(outpost: Outpost) {
    JOB_OUTPOST.get_or_init(|| outpost);
}

pub(crate) fn job_outpost() -> Option<&'static Outpost> {
    JOB_OUTPOST.get()
}

pub(crate) async fn finish_job(status: i32) {
    if let Some(outpost) = job_outpost() {
        outpost.head.finish(status).await;
        outpost.close().await;
    }
}

/// In one job on many machines, returns only on node 0. The others serve it, and exit with its status.
///
/// The head starts now, so that nodes do not give up while `main` is busy before its first cluster.
pub(crate) fn take_seat() {
    let seated = Site::from_environment().and_then(|site| {
        let Site::Job { node_rank, nnodes, head } = site else { return Ok(()) };
        let trouble = |cause| error(ErrorKind::Spawn, format!("node {node_rank} cannot start: {cause}"));
        let seat = JobSeat {
            node_rank,
            nnodes,
            program: Program::own().map_err(trouble)?,
            is_flexible: false,
            run_id: None,
        };
        let settings = Settings::from_environment()?;
        if node_rank > 0 {
            let spec =
                node_spec(HeadAddress::Remote(head), Tenure::Job(settings.placement_timeout), Some(seat))?;
            std::process::exit(crate::process::keeper::keep(&spec, None).map_err(trouble)?);
        }
        crate::signals::install()?;
        let outpost = CONTROL
            .wait(Outpost::start(Purpose::Job(seat), Some(head), settings.liveness_timeout, None))
            .map_err(trouble)??;
        settle(outpost);
        Ok(())
    });
    if let Err(error) = seated {
        let _ = writeln!(std::io::stderr(), "rankwise: {error}");
        std::process::exit(if error.kind() == ErrorKind::Config { 2 } else { 1 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site(variables: &str) -> Result<Site, String> {
        let pairs: Vec<_> = variables.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
        Site::read(&|name| pairs.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned()))
    }

    #[test]
    fn the_variables_choose_the_way_to_run() {
        let head = |host: &str, port| HostPort { host: host.to_owned(), port };
        assert_eq!(site("SLURM_PROCID=0 SLURM_NODEID=0 SLURM_NNODES=4"), Ok(Site::OneMachine));
        assert_eq!(site("RANKWISE_HEAD=[fd00::1]:7"), Ok(Site::Standing(head("fd00::1", 7))));
        assert_eq!(
            site("RANKWISE_NNODES=3 RANKWISE_NODE_RANK=2 RANKWISE_HEAD=a:7"),
            Ok(Site::Job { node_rank: 2, nnodes: 3, head: head("a", 7) })
        );
        assert_eq!(
            site(
                "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_NODEID=1 SLURM_STEP_NODELIST=n[07,09] SLURM_JOB_ID=2 SLURM_STEP_ID=1"
            ),
            Ok(Site::Job { node_rank: 1, nnodes: 2, head: head("n07", 10123) })
        );
    }

    #[test]
    fn half_a_set_up_is_an_error() {
        for (variables, says) in [
            ("RANKWISE_NNODES=2 RANKWISE_HEAD=a:7", "needs all of"),
            ("RANKWISE_NNODES=2 RANKWISE_NODE_RANK=2 RANKWISE_HEAD=a:7", "must be below"),
            ("RANKWISE_NNODES=two", "whole number"),
            ("RANKWISE_HEAD=fd00::1", "is not an address"),
            ("SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2", "--ntasks-per-node=1"),
        ] {
            assert!(site(variables).unwrap_err().contains(says), "{variables}");
        }
    }
}

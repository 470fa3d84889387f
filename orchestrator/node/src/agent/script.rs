//! A rank that is any program, started as torchrun would start it.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rankwise_proto::env_names::{CUDA_MASK, PRIVATE_VARIABLES};
use rankwise_proto::messages::agent::{LaunchSpec, OutputChannel, RankSetup};
use rustix::thread::CpuSet;

use super::job_context::JobContext;
use super::script_logs::ERROR_FILE;
use super::showing::Showing;
use super::spec::Script;
use super::template::substitute;
use crate::os::env::set_environment;

pub(super) struct ScriptRank {
    pub command: Command,
    /// Of its standard output and its error.
    pub showings: [Showing; 2],
    pub error_file: Option<PathBuf>,
}

impl Script {
    pub(super) async fn prepare(
        &self,
        context: &JobContext,
        launch: &LaunchSpec,
        setup: &RankSetup,
    ) -> io::Result<ScriptRank> {
        let local_rank = setup.position.local_rank;
        let neighbours = launch.ranks.len();
        if let Some(own) = self.processes.filter(|own| *own != neighbours) {
            return Err(io::Error::other(format!(
                "this node's `--nproc-per-node` is {own}, and the config puts {neighbours} ranks here; give every node that `--config`"
            )));
        }
        let names = launch.script.ok_or_else(|| io::Error::other("this node runs only its own script"))?;
        let folder = self.make_folder(context, names, local_rank).await?;
        let error_file = folder.as_ref().map(|folder| folder.join(ERROR_FILE));

        let fill_in = |argument: &OsString| {
            OsString::from_vec(substitute(argument.as_bytes(), &[("local_rank", &local_rank.to_string())]))
        };
        let mut command = Command::new(&self.command[0]);
        command.args(self.command[1..].iter().map(fill_in)).process_group(0);
        let defaults = [("TORCH_NCCL_ASYNC_ERROR_HANDLING", true), ("OMP_NUM_THREADS", neighbours > 1)];
        command.envs(
            defaults
                .into_iter()
                .filter(|(name, applies)| *applies && std::env::var_os(name).is_none())
                .map(|(name, _)| (name, "1")),
        );
        set_environment(setup, &mut command);
        command.envs(&self.env).env("ROLE_NAME", &self.role).env("TORCHELASTIC_RUN_ID", self.run_id(context));
        command.env("TORCHELASTIC_ERROR_FILE", error_file.clone().unwrap_or_default());
        if let Some(gpu) = self.own_gpus.get(local_rank) {
            command.env("LOCAL_RANK", "0").env(CUDA_MASK, gpu);
        }
        for name in PRIVATE_VARIABLES {
            command.env_remove(name);
        }

        let cpus = self.cpus.get(local_rank).map(|cpus| {
            let mut set = CpuSet::new();
            cpus.iter().for_each(|&cpu| set.set(cpu));
            set
        });
        // As a worker does for itself: it keeps its orphans, and does not outlive both the agent and its keeper.
        let prepare = move || {
            cpus.iter().try_for_each(|cpus| rustix::thread::sched_setaffinity(None, cpus))?;
            rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
            Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?)
        };
        // SAFETY: it makes system calls only, which is allowed between fork and exec.
        unsafe { command.pre_exec(prepare) };
        let showing = |channel| self.showing(context, folder.as_deref(), setup.position, channel);
        Ok(ScriptRank {
            command,
            showings: [OutputChannel::Stdout, OutputChannel::Stderr].map(showing),
            error_file,
        })
    }
}

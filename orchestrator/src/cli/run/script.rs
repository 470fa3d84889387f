//! What the flags say that this node is to run.

use std::ffi::OsString;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};

use rankwise_node::agent::{Script, ScriptLogs};
use rankwise_node::os::env::{inherited, variable};
use rankwise_node::os::role::own_interpreter;
use rankwise_node::probe::numa::{NumaBinding, allowed_cpus, cpus_near};
use rankwise_proto::env_names::CUDA_MASK;
use rankwise_proto::resources::{Accelerators, Inventory};

use super::flags::Options;
use super::values::{Processes, needles, signal_number};
use crate::cli::output::warn;

fn python() -> OsString {
    let is_there = |name: &&str| {
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join(name).is_file())
    };
    // The command from the Python package runs scripts in its own environment, as torchrun does.
    let own = || own_interpreter().map(|interpreter| interpreter.executable.clone());
    let on_path = || ["python3", "python"].into_iter().find(is_there).unwrap_or("python3").into();
    variable("PYTHON_EXEC").map(OsString::from).or_else(own).unwrap_or_else(on_path)
}

/// Rankwise has no probe for Intel's GPUs.
fn xpu_count() -> Option<usize> {
    let mut command = Command::new(python());
    let output = command
        .args(["-c", "import torch; print(torch.xpu.device_count())"])
        .stderr(Stdio::inherit())
        .output();
    String::from_utf8_lossy(&output.ok()?.stdout).lines().last()?.parse().ok().filter(|count| *count > 0)
}

fn process_count(wanted: Processes, Inventory { gpus, npus, .. }: &Inventory) -> Result<usize, String> {
    let count = |devices: &Accelerators, kind: &str| {
        let none = || {
            format!("`--nproc-per-node {kind}` found no {}: {}", kind.to_uppercase(), devices.explanation())
        };
        Some(devices.ids.len()).filter(|count| *count > 0).ok_or_else(none)
    };
    let cpus = || allowed_cpus().len().max(1);
    match wanted {
        Processes::Count(count) => Ok(count),
        Processes::Gpu => count(gpus, "gpu"),
        Processes::Npu => count(npus, "npu"),
        Processes::Xpu => xpu_count()
            .ok_or_else(|| "`--nproc-per-node xpu` found no XPU through PyTorch; give a number".to_owned()),
        Processes::Cpu => Ok(cpus()),
        Processes::Auto => Ok(count(gpus, "gpu").or(count(npus, "npu")).unwrap_or_else(|_| cpus())),
    }
}

/// For `--virtual-local-rank`.
fn own_gpus(ranks: usize) -> Result<Vec<String>, String> {
    let Some(mask) = inherited(CUDA_MASK) else {
        return Ok((0..ranks).map(|rank| rank.to_string()).collect());
    };
    let gpus: Vec<String> = mask.split(',').map(|gpu| gpu.trim().to_owned()).collect();
    if gpus.len() < ranks {
        return Err(format!(
            "`--virtual-local-rank` needs a GPU for each of {ranks} ranks, and {CUDA_MASK} is `{mask}`"
        ));
    }
    Ok(gpus)
}

impl Options {
    pub(super) fn script_name(&self) -> String {
        let script = &self.script[0];
        Path::new(script).file_name().unwrap_or(script).to_string_lossy().into_owned()
    }

    /// What only code in torchrun's own process could do.
    fn refuse_plug_ins(&self) -> Result<(), String> {
        let is_built_in = |handler: &&str| ["null", "console", "dynamic_rendezvous"].contains(handler);
        let plug_ins = [
            ("`--logs-specs`", self.logs_specs.as_deref().filter(|name| *name != "default")),
            ("`--event-log-handler`", self.event_log_handler.as_deref().filter(|name| !is_built_in(name))),
        ];
        if let Some((flag, name)) = plug_ins.into_iter().find_map(|(flag, name)| Some((flag, name?))) {
            return Err(format!(
                "{flag} names `{name}`, a plug-in that only torchrun's own process can load; leave it out"
            ));
        }
        if variable("TORCHELASTIC_ENABLE_FILE_TIMER").is_some_and(|value| value == "1") {
            return Err("TORCHELASTIC_ENABLE_FILE_TIMER needs a server in torchrun's own process; use `--hang-timeout`".to_owned());
        }
        Ok(())
    }

    fn command(&self) -> Result<Vec<OsString>, String> {
        let start: Vec<OsString> = match (self.run_path, self.no_python, self.module) {
            (true, ..) => vec![python(), "-u".into(), "-c".into(), include_str!("run_path.py").into()],
            (_, true, true) => {
                return Err("`--no-python` and `--module` do not go together; remove one".to_owned());
            }
            (_, true, false) => Vec::new(),
            (_, false, true) => vec![python(), "-u".into(), "-m".into()],
            (_, false, false) => {
                let (file, mut magic) = (Path::new(&self.script[0]), [0; 4]);
                // Reading from a pipe would take the start of the script.
                if file.is_file()
                    && std::fs::File::open(file).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
                    && magic == *b"\x7fELF"
                {
                    return Err(format!("{} is no Python script; add `--no-python`", file.display()));
                }
                vec![python(), "-u".into()]
            }
        };
        Ok([start, self.script.clone()].concat())
    }

    fn signals(&self) -> Vec<i32> {
        let number = |name: &str| {
            let number = signal_number(name);
            if number.is_none() {
                warn(format_args!(
                    "`--signals-to-handle` has `{name}`, which is no signal that can be passed on"
                ));
            }
            number
        };
        self.signals_to_handle
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty())
            .filter_map(number)
            .collect()
    }

    fn cpus(&self, gpus: &Accelerators, ranks: usize) -> Vec<Vec<usize>> {
        let binding = match self.numa_binding.as_deref() {
            None => return Vec::new(),
            Some("socket") => NumaBinding::Socket,
            Some("exclusive") => NumaBinding::Exclusive,
            Some("core-complex") => NumaBinding::CoreComplex,
            Some(_) => NumaBinding::Node,
        };
        let cpus = cpus_near(gpus, ranks, binding);
        cpus.inspect_err(|why| warn(format_args!("`--numa-binding` has no effect: {why}")))
            .unwrap_or_default()
    }

    /// `run_id` is its ranks' `TORCHELASTIC_RUN_ID`.
    pub(super) fn script(&self, inventory: &Inventory, run_id: String) -> Result<Script, String> {
        self.refuse_plug_ins()?;
        if self.config.is_some() && (self.virtual_local_rank || self.numa_binding.is_some()) {
            return Err("`--config` chooses each rank's devices, so `--virtual-local-rank` and `--numa-binding` cannot; remove them".to_owned());
        }
        let processes = process_count(self.nproc_per_node.unwrap_or(Processes::Count(1)), inventory)?;
        if self.config.is_none()
            && self.local_ranks_filter.iter().min().is_some_and(|least| *least >= processes)
        {
            warn(format_args!(
                "`--local-ranks-filter` names none of this node's {processes} ranks, so no output is shown"
            ));
        }
        let prefix =
            inherited("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE").filter(|template| !template.is_empty());
        let duplicated = [&self.duplicate_stdout_filters, &self.duplicate_stderr_filters];
        Ok(Script {
            command: self.command()?,
            processes: self.config.is_none().then_some(processes),
            role: self.role.clone(),
            run_id,
            local_addr: self.local_addr.clone().filter(|address| !address.is_empty()),
            env: [("TORCHELASTIC_SIGNALS_TO_HANDLE".to_owned(), self.signals_to_handle.clone())].into(),
            signals: self.signals(),
            own_gpus: if self.virtual_local_rank { own_gpus(processes)? } else { Vec::new() },
            cpus: self.cpus(&inventory.gpus, processes),
            logs: ScriptLogs {
                // A rank may change its folder before it writes its error file. An empty path has no absolute form.
                log_dir: self.log_dir.as_ref().and_then(|folder| std::path::absolute(folder).ok()),
                tee: self.tee.clone(),
                redirects: self.redirects.clone(),
                shown_ranks: self.local_ranks_filter.clone(),
                prefix: prefix.unwrap_or_else(|| "[${role_name}${local_rank}]:".to_owned()),
                duplicated: duplicated.map(|texts| texts.as_deref().map(needles).unwrap_or_default()),
            },
        })
    }
}

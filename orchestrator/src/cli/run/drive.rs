//! The part of the node that has the head. Its launcher is the job's driver.

use std::time::Duration;

use rankwise_node::console::Console;
use rankwise_node::os::env::variable;
use rankwise_node::os::role::own_entry;
use rankwise_node::os::signals::TerminationSignals;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::resources::{Demand, Device, GroupSpec, PlacementRequest, Ranks, Roles};

use super::flags::Options;
use super::meeting::Meeting;
use crate::cli::output::{system, warn};
use crate::config::mistake::suggest;
use crate::config::{Config, GroupConfig, Settings, parse_duration};
use crate::driver::exit;
use crate::driver::job::{self, Job};
use crate::driver::supervisor::{ErrorFile, ScriptEnd, ScriptSettings};
use crate::site::LaunchMode;

/// As long as torchrun waits for its nodes.
const C10D_JOIN_TIMEOUT: Duration = Duration::from_secs(600);

const STATIC_JOIN_TIMEOUT: Duration = Duration::from_secs(900);

/// As long as it waits for a script to act on a signal.
const GRACE: Duration = Duration::from_secs(30);

/// What the flags, the config and the variables make of the job.
pub(super) struct JobSetup {
    /// Without its groups, since the runner places them.
    config: Config,
    pub settings: Settings,
    group: GroupSpec,
    script: ScriptSettings,
    name: String,
}

pub(super) fn refuse(problem: String) -> Error {
    error(ErrorKind::Config, problem)
}

/// The config, and the group to run on.
fn config(options: &Options) -> Result<(Config, GroupSpec), Error> {
    let (Some(file), Some(name)) = (&options.config, &options.group) else {
        const NAME: &str = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";
        let grace = variable(NAME)
            .map(|text| parse_duration(&text).map_err(|fix| refuse(format!("{NAME} is `{text}`; {fix}"))));
        let builder = Config::builder()
            .group(GroupConfig::new("default", Device::Cpu).ranks(1))
            .placement_timeout(if options.rdzv_backend == "static" {
                STATIC_JOIN_TIMEOUT
            } else {
                C10D_JOIN_TIMEOUT
            })
            .shutdown_grace(grace.transpose()?.unwrap_or(GRACE));
        let name = Some(&*options.role).filter(|role| !role.is_empty()).unwrap_or("default");
        return Ok((
            builder.build()?,
            GroupSpec::new(Demand::new(name, Device::Cpu, Ranks::Count(1)), Roles::Every),
        ));
    };
    let config = Config::load(file)?;
    let names: Vec<&str> = config.groups.iter().map(|group| group.name()).collect();
    let unknown = || refuse(format!("{} has no group `{name}`; {}", file.display(), suggest(name, &names)));
    let group = config.groups.iter().find(|group| group.name() == name).cloned().ok_or_else(unknown)?;
    Ok((config, group))
}

impl JobSetup {
    pub fn new(options: &Options, meeting: &Meeting) -> Result<Self, Error> {
        let (mut config, group) = config(options)?;
        let (conf, settings) = (&options.rdzv_conf, config.settings()?);
        let keep_alive =
            (conf.keep_alive_interval.is_some() || conf.keep_alive_max_attempt.is_some()).then(|| {
                conf.keep_alive_interval.unwrap_or(Duration::from_secs(5))
                    * conf.keep_alive_max_attempt.unwrap_or(3).into()
            });
        let settings = Settings {
            // A script hears of a signal itself, and saves within `shutdown_grace`.
            preemption_grace: None,
            shutdown_grace: options.shutdown_timeout.unwrap_or(settings.shutdown_grace),
            placement_timeout: options
                .join_timeout()
                .unwrap_or(settings.placement_timeout)
                .max(Duration::from_secs(1)),
            liveness_timeout: keep_alive
                .map_or(settings.liveness_timeout, |time| time.max(Duration::from_secs(1))),
            ..settings
        };
        let groups = std::mem::take(&mut config.groups).into_iter().map(|group| group.demand).collect();
        let master = match meeting {
            Meeting::Alone(Some(master)) | Meeting::Static { master, .. } => {
                (Some(master.host.clone()), Some(master.port).filter(|port| *port != 0))
            }
            _ => (None, None),
        };
        let script = ScriptSettings {
            rendezvous: options.rendezvous(
                meeting,
                settings.placement_timeout,
                options.max_restarts.unwrap_or(group.max_restarts),
            ),
            request: options
                .config
                .is_some()
                .then_some(PlacementRequest { nproc_per_node: config.nproc_per_node, groups }),
            master,
            hang_timeout: options.hang_timeout,
        };
        let title = config.experiment.clone().unwrap_or_else(|| options.script_name());
        let name = job::name(&title, Some(&*options.rdzv_id).filter(|id| !matches!(*id, "none" | "")));
        Ok(Self { config, settings, group, script, name })
    }

    /// Gives the exit status. Call it on the control runtime, once this process has the job's node.
    pub async fn drive(self, mode: LaunchMode, mut signals: TerminationSignals) -> Result<i32, Error> {
        let status = self.supervise(mode, &mut signals).await;
        exit::finish(*status.as_ref().unwrap_or(&1)).await;
        status
    }

    async fn supervise(self, mode: LaunchMode, signals: &mut TerminationSignals) -> Result<i32, Error> {
        let console = Console::start(own_entry()?).map_err(system)?;
        let job = tokio::select! {
            job = Job::start(self.name, self.config, self.settings, mode, console, exit::register) => job?,
            number = signals.next() => return Ok(128 + number),
        };
        let end = job.add_script_group(self.group, self.script).await?.run(signals).await;
        job.shut_down("the script has ended").await?;
        match end {
            ScriptEnd::Finished => Ok(0),
            ScriptEnd::Interrupted(number) => Ok(128 + number),
            ScriptEnd::Failed(cause, error_file) => {
                error_file.into_iter().for_each(pass_on);
                Err(cause)
            }
        }
    }
}

/// A scheduler such as TorchX gives the launcher an error file too, and reads the first cause there.
fn pass_on(ErrorFile { text, exit_code }: ErrorFile) {
    let Some(path) = std::env::var_os("TORCHELASTIC_ERROR_FILE").filter(|path| !path.is_empty()) else {
        return;
    };
    let written =
        serde_json::from_str(&text).map_err(std::io::Error::from).and_then(|mut error: serde_json::Value| {
            if let Some(message) = error.get_mut("message").and_then(serde_json::Value::as_object_mut) {
                message.insert("errorCode".to_owned(), exit_code.into());
            }
            std::fs::write(&path, error.to_string())
        });
    if let Err(cause) = written {
        warn(format_args!("the rank's error file cannot be copied to {}: {cause}", path.display()));
    }
}

//! `rankwise doctor`.

use bytesize::ByteSize;
use rankwise_node::os::address;
use rankwise_node::os::env::variable;
use rankwise_node::probe::probe_inventory;
use rankwise_proto::env_names::{ASCEND_MASK, CUDA_MASK, ROCR_MASK};
use rankwise_proto::error::Error;
use rankwise_proto::messages::status::Inspection;
use rankwise_proto::resources::{Accelerators, Inventory};
use rankwise_transport::runtime::CONTROL;
use rankwise_transport::shm::pool;
use rankwise_worker::nccl;
use rustix::process::{Resource, getrlimit};

use super::output::{print, system};
use super::overview::{Heads, Inspector};
use super::table;
use crate::config::mistake::suggest;
use crate::config::{SETTING_KEYS, Settings};
use crate::site::LaunchMode;

/// What a rank costs its agent.
const DESCRIPTORS_PER_RANK: u64 = 8;

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    heads: Heads,
}

/// Each with what was found. All but the first also have the fix.
enum Finding {
    Fine(String),
    /// Some jobs will suffer.
    Doubtful(String),
    /// No job will run.
    Broken(String),
}

impl From<Result<String, Error>> for Finding {
    fn from(found: Result<String, Error>) -> Self {
        found.map_or_else(|error| Self::Broken(error.to_string().replace("\n ", ";")), Self::Fine)
    }
}

/// Those that Rankwise reads beside the settings.
const VARIABLES: [&str; 13] = [
    "address",
    "cache_dir",
    "cache_size",
    "devices",
    "head",
    "labels",
    "nccl_library",
    "nnodes",
    "node_name",
    "node_port",
    "node_rank",
    "shared_devices",
    "token",
];

fn unknown_variables() -> impl Iterator<Item = Finding> {
    let known: Vec<String> =
        SETTING_KEYS.iter().chain(&VARIABLES).map(|key| format!("RANKWISE_{}", key.to_uppercase())).collect();
    std::env::vars_os().filter_map(move |(name, _)| {
        let name =
            name.into_string().ok().filter(|name| name.starts_with("RANKWISE_") && !known.contains(name))?;
        Some(Finding::Doubtful(format!(
            "nothing reads {name}; {}",
            suggest(&name, &known.iter().map(String::as_str).collect::<Vec<_>>())
        )))
    })
}

fn devices(found: &Accelerators, mask: &str) -> Finding {
    let entries = std::env::var_os(mask)
        .map(|text| text.to_string_lossy().split(',').filter(|entry| !entry.trim().is_empty()).count());
    let list = format!(
        "{} ({})",
        if found.ids.is_empty() { "none".to_owned() } else { found.ids.join(",") },
        found.explanation()
    );
    match entries {
        Some(entries) if entries == 0 || entries > found.ids.len() => Finding::Doubtful(format!(
            "{list}; to use more, unset {mask}, or list each device that exists once"
        )),
        _ if !found.left_out.is_empty() => Finding::Doubtful(format!(
            "{list}; `dmesg` says why a GPU is lost, and one that is forbidden needs its device file"
        )),
        _ => Finding::Fine(list),
    }
}

fn libraries(has_gpus: bool) -> [Finding; 2] {
    let [cuda, nccl] = nccl::versions();
    let cuda = cuda.map(|version| format!("the driver supports {version}"));
    [cuda, nccl].map(|found| match found {
        Ok(version) => Finding::Fine(version),
        Err(missing) if has_gpus => Finding::Doubtful(missing),
        Err(_) => Finding::Fine("not found, and not needed without one of NVIDIA's GPUs".to_owned()),
    })
}

fn address() -> Finding {
    match (address::chosen(), local_ip_address::local_ip()) {
        (Err(error), _) => Err(error).into(),
        (Ok(Some(ip)), _) => Finding::Fine(format!("{ip}, from RANKWISE_ADDRESS")),
        (Ok(None), Ok(ip)) => Finding::Fine(format!("{ip}, of the default route, unless the head is reached from another; RANKWISE_ADDRESS overrides it")),
        (Ok(None), Err(_)) => Finding::Fine("no default route, so that of the connection to the head, or loopback; RANKWISE_ADDRESS overrides it".to_owned()),
    }
}

fn shared_memory(has_gpus: bool) -> Finding {
    let room = rustix::fs::statvfs("/dev/shm").map_or(0, |shm| shm.f_bavail.saturating_mul(shm.f_frsize));
    if !pool::can_share(64 << 20) {
        Finding::Doubtful("64 MiB cannot be had, so buffers will be copied; raise `ulimit -f` and `ulimit -n`, or free some memory".to_owned())
    } else if has_gpus && room < 1 << 30 {
        Finding::Doubtful(format!(
            "/dev/shm, which NCCL uses, has only {} free; give the container `--shm-size=1g`",
            ByteSize(room)
        ))
    } else {
        Finding::Fine(format!("works, and /dev/shm has {} free for other libraries", ByteSize(room)))
    }
}

fn descriptors() -> Finding {
    let limit = getrlimit(Resource::Nofile);
    let [soft, hard] = [limit.current, limit.maximum].map(|limit| limit.unwrap_or(u64::MAX));
    let found = format!(
        "{soft} now and {hard} at most, enough for {} ranks on this node",
        hard.min(1 << 16).saturating_sub(64) / DESCRIPTORS_PER_RANK
    );
    if soft < 1024 || hard < 4096 {
        Finding::Doubtful(format!("{found}; run `ulimit -n 4096`, or raise the hard limit"))
    } else {
        Finding::Fine(found)
    }
}

fn head(heads: Heads) -> Result<Finding, Error> {
    let Some(head) = heads.head.clone() else {
        return Ok(Finding::Fine("none is set, so jobs run on this machine".to_owned()));
    };
    let answer = CONTROL
        .wait(async move { Inspector::new(heads).overview(&Inspection::default()).await })
        .map_err(system)?;
    Ok(answer
        .map(|(overview, _)| {
            format!("{head} answers, with {} nodes and {} jobs", overview.nodes.len(), overview.jobs.len())
        })
        .into())
}

pub(super) fn run(Options { heads }: Options) -> Result<i32, Error> {
    let variables = Settings::from_environment()
        .and(LaunchMode::from_environment())
        .map(|_| "the RANKWISE_ variables are readable".to_owned());
    let mut findings = vec![("settings", variables.into())];
    findings.extend(unknown_variables().map(|finding| ("settings", finding)));
    let inventory = probe_inventory();
    let has_gpus = inventory.as_ref().is_ok_and(|inventory| !inventory.gpus.ids.is_empty());
    let are_amd = inventory.as_ref().is_ok_and(|inventory| inventory.gpus.are_amd());
    match inventory {
        Ok(Inventory { gpus, npus, cores, memory, .. }) => findings.extend([
            ("machine", Finding::Fine(format!("{cores} and {} are usable", ByteSize(memory)))),
            ("GPUs", devices(&gpus, if are_amd { ROCR_MASK } else { CUDA_MASK })),
            ("NPUs", devices(&npus, ASCEND_MASK)),
        ]),
        Err(error) => findings.push(("machine", Err(error).into())),
    }
    findings.extend(variable("RANKWISE_DEVICES").map(|text| {
        (
            "devices",
            Finding::Doubtful(format!("`{text}` stands in for the real ones; unset RANKWISE_DEVICES")),
        )
    }));
    findings.extend(["CUDA", "NCCL"].into_iter().zip(libraries(has_gpus && !are_amd)));
    findings.extend([
        ("address", address()),
        ("shared memory", shared_memory(has_gpus)),
        ("descriptors", descriptors()),
        ("head", head(heads)?),
    ]);

    let is_broken = findings.iter().any(|(_, finding)| matches!(finding, Finding::Broken(_)));
    let row = |(check, finding): (&str, Finding)| match finding {
        Finding::Fine(text) => [check.to_owned(), "ok".to_owned(), text],
        Finding::Doubtful(text) => [check.to_owned(), "WARNING".to_owned(), text],
        Finding::Broken(text) => [check.to_owned(), "FAILED".to_owned(), text],
    };
    print(|out| table::write(out, ["CHECK", "RESULT", "FOUND"], findings.into_iter().map(row)))
        .map(|()| i32::from(is_broken))
}

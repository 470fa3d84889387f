//! The values of torchrun's flags.

use std::str::FromStr;
use std::time::Duration;

use rankwise_proto::resources::MAX_RANKS;

use crate::config::parse_duration;

#[derive(Clone, Copy)]
pub(super) enum Processes {
    Count(usize),
    Gpu,
    Npu,
    Xpu,
    Cpu,
    Auto,
}

impl FromStr for Processes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.trim().parse()) {
            (_, Ok(count @ 1..=MAX_RANKS)) => Ok(Self::Count(count)),
            ("gpu", _) => Ok(Self::Gpu),
            ("npu", _) => Ok(Self::Npu),
            ("xpu", _) => Ok(Self::Xpu),
            ("cpu", _) => Ok(Self::Cpu),
            ("auto", _) => Ok(Self::Auto),
            _ => Err("write a number above 0, `gpu`, `npu`, `xpu`, `cpu` or `auto`"),
        }
    }
}

/// The fewest and the most.
pub(super) fn node_counts(text: &str) -> Result<(usize, usize), &'static str> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    match (least.trim().parse(), most.trim().parse()) {
        (Ok(least @ 1..), Ok(most @ ..=MAX_RANKS)) if least <= most => Ok((least, most)),
        _ => Err("write a number above 0, or the fewest and the most, like `2:4`"),
    }
}

pub(super) fn local_ranks(text: &str) -> Result<Vec<usize>, &'static str> {
    if text.is_empty() {
        return Ok(Vec::new());
    }
    text.split(',')
        .map(|rank| rank.trim().parse().map_err(|_| "write local ranks between commas, like `0,1`"))
        .collect()
}

/// Between commas. Two commas stand for one that is part of a needle.
pub(super) fn needles(text: &str) -> Vec<String> {
    // No argument has a zero byte.
    text.replace(",,", "\0").split(',').map(|needle| needle.replace('\0', ",")).collect()
}

/// `None` if it names no signal that can be caught.
pub(super) fn signal_number(name: &str) -> Option<i32> {
    let cannot_be_caught = [
        libc::SIGKILL,
        libc::SIGSTOP,
        libc::SIGILL,
        libc::SIGFPE,
        libc::SIGSEGV,
        libc::SIGCHLD,
        libc::SIGCONT,
    ];
    (1..32)
        .filter(|number| !cannot_be_caught.contains(number))
        .find(|&number| rankwise_proto::exit_cause::signal_name(number) == name)
}

/// The keys of `--rdzv-conf` that mean something here. As for torchrun, any other is passed over.
#[derive(Clone, Default)]
pub(super) struct RendezvousConf {
    /// For the static backend.
    pub timeout: Option<Duration>,
    pub join_timeout: Option<Duration>,
    pub last_call_timeout: Option<Duration>,
    pub keep_alive_interval: Option<Duration>,
    pub keep_alive_max_attempt: Option<u16>,
    pub is_host: Option<bool>,
    /// Whether the endpoint is a file that all nodes see.
    pub has_file_store: bool,
}

impl FromStr for RendezvousConf {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut conf = Self::default();
        // PyTorch's own tests leave quotes around it.
        let text = text.trim().trim_matches('\'');
        for pair in text.split(',').filter(|_| !text.is_empty()) {
            let pair = pair.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
            let (key, value) = pair
                .filter(|(key, value)| !key.is_empty() && !value.is_empty())
                .ok_or("write `KEY=VALUE,KEY=VALUE`")?;
            let wrong = |fix| format!("`{key}` cannot be `{value}`; write {fix}");
            let seconds = || parse_duration(value).map(Some).map_err(|_| wrong("a number of seconds"));
            match (key, value.to_lowercase().as_str()) {
                ("timeout", _) => conf.timeout = seconds()?,
                ("join_timeout", _) => conf.join_timeout = seconds()?,
                ("last_call_timeout", _) => conf.last_call_timeout = seconds()?,
                ("keep_alive_interval", _) => conf.keep_alive_interval = seconds()?,
                ("keep_alive_max_attempt", _) => {
                    conf.keep_alive_max_attempt = Some(value.parse().map_err(|_| wrong("a whole number"))?)
                }
                ("is_host", "1" | "true" | "t" | "yes" | "y") => conf.is_host = Some(true),
                ("is_host", "0" | "false" | "f" | "no" | "n") => conf.is_host = Some(false),
                ("is_host", _) => return Err(wrong("1 or 0")),
                ("store_type", kind @ ("tcp" | "file")) => conf.has_file_store = kind == "file",
                ("store_type", _) => return Err(wrong("`tcp` or `file`")),
                _ => {}
            }
        }
        Ok(conf)
    }
}

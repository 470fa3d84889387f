//! One table of command lines, under `rankwise run` and under torchrun 2.13, whose side is recorded.
//!
//! With `RECORD_TORCHRUN=1`, the test first records the lines that recorded.jsonl lacks.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Child;

use rankwise_tests::eventually;
use rankwise_tests::hosts::{Hosts, run};
use serde_json::{Value, json};

use crate::RANKWISE;

const RECORDING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hosts/torchrun/recorded.jsonl");

const FILES: [(&str, &str); 4] = [
    ("rank.py", include_str!("rank.py")),
    ("pkg/train.py", include_str!("rank.py")),
    ("rank.sh", "#!/bin/sh\nexec python3 rank.py \"$@\"\n"),
    (
        "recorded.py",
        "#!/usr/bin/env python3\nimport runpy\nfrom torch.distributed.elastic.multiprocessing.errors import record\n\
         record(runpy.run_path)('rank.py')\n",
    ),
];

/// Those of the test, of a shell and of importing PyTorch, and the one that the manual says differs.
const OTHER_VARIABLES: [&str; 13] = [
    "GLOO_SOCKET_IFNAME",
    "HOME",
    "KMP_",
    "LAUNCHER",
    "LC_CTYPE",
    "OLDPWD",
    "PATH",
    "PWD",
    "RANKWISE_",
    "SHLVL",
    "TMPDIR",
    "TORCHINDUCTOR_",
    "TORCHELASTIC_USE_AGENT_STORE",
];

fn commands() -> impl Iterator<Item = &'static str> {
    include_str!("commands.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

/// The ranks' lines, in order of their text. The launchers' own words differ.
fn lines_of_ranks(path: &Path) -> Vec<String> {
    let text = fs::read_to_string(path).unwrap();
    let is_of_rank = |line: &&str| line.ends_with('>') && !line.starts_with(' ') && !line.contains("File \"");
    let mut lines: Vec<_> = text.lines().filter(is_of_rank).map(str::to_owned).collect();
    lines.sort();
    lines
}

/// Without the test's own folder, and the random name of the run's.
fn plain_path(path: &str) -> String {
    let Some((run, rest)) = path.rsplit_once("/attempt_") else { return path.to_owned() };
    let log_dir = run.find("/logs/").zip(run.rfind('/')).map_or("DEFAULT", |(start, end)| &run[start..end]);
    format!("{log_dir}/RUN/attempt_{rest}")
}

fn rank(command: &str, path: &Path) -> Value {
    let mut seen: Value = serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap();
    let variables = seen["variables"].as_object_mut().unwrap();
    variables.retain(|name, _| !OTHER_VARIABLES.iter().any(|other| name.starts_with(other)));
    let is_static = !command.contains("c10d") && !command.contains("--standa");
    let has_master = is_static && (command.contains("23456") || command.contains("--master-addr"));
    for (name, value) in variables {
        let text = value.as_str().unwrap();
        let is_chosen = match name.as_str() {
            "MASTER_PORT" => !has_master && text.parse::<u16>().is_ok(),
            "MASTER_ADDR" => !has_master && !command.contains("--local-addr") && !text.is_empty(),
            "TORCHELASTIC_RUN_ID" => text.len() > 8,
            _ => false,
        };
        *value = if is_chosen { "CHOSEN".into() } else { plain_path(text).into() };
    }
    seen
}

fn log_file(path: &Path) -> Value {
    if path.extension().is_some_and(|kind| kind == "json") {
        let error: Value = serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap();
        return json!([error["message"]["message"], error["message"]["errorCode"]]);
    }
    json!(lines_of_ranks(path))
}

/// What one job gives under `launcher`.
fn observe(hosts: &Hosts, launcher: &str, command: &str) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    ["pkg", "seen"].iter().for_each(|name| fs::create_dir(folder.join(name)).unwrap());
    for (name, text) in FILES {
        fs::write(folder.join(name), text).unwrap();
        fs::set_permissions(folder.join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let shares_host = command.contains(" && ");
    let start = |(node, line): (usize, &str)| {
        let mut shell = hosts.command(if shares_host { 0 } else { node }, "sh");
        shell.arg("-c").arg(format!(
            "exec env --default-signal LAUNCHER=$$ {} >out{node} 2>err{node}",
            line.replace("RUN ", &format!("{launcher} "))
        ));
        shell
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("TMPDIR", folder)
            .env("GLOO_SOCKET_IFNAME", "eth0");
        shell.env("RANKWISE_DEVICES", "gpu:0").current_dir(folder).spawn().unwrap()
    };
    let mut nodes: Vec<Child> =
        command.split(if shares_host { " && " } else { " || " }).enumerate().map(start).collect();
    eventually(command, || nodes.iter_mut().all(|node| node.try_wait().unwrap().is_some()));
    let of_node = |(node, child): (usize, &mut Child)| {
        let [stdout, stderr] =
            ["out", "err"].map(|name| lines_of_ranks(&folder.join(format!("{name}{node}"))));
        json!({"succeeded": child.wait().unwrap().success(), "stdout": stdout, "stderr": stderr})
    };
    let mut nodes: Vec<Value> = nodes.iter_mut().enumerate().map(of_node).collect();
    if shares_host {
        nodes.sort_by_key(Value::to_string);
    }
    let name = |path: &Path| plain_path(&format!("/{}", path.strip_prefix(folder).unwrap().display()));
    let ranks: BTreeMap<_, _> =
        files_below(&folder.join("seen")).iter().map(|path| (name(path), rank(command, path))).collect();
    let logs: BTreeMap<_, _> =
        files_below(&folder.join("logs")).iter().map(|path| (name(path), log_file(path))).collect();
    json!({"command": command, "nodes": nodes, "ranks": ranks, "logs": logs})
}

/// Where two values differ, each with its path.
fn differences(path: &str, ours: &Value, theirs: &Value) -> Vec<String> {
    match (ours.as_object(), theirs.as_object()) {
        _ if ours == theirs => Vec::new(),
        (Some(own), Some(other)) => {
            let keys = own.keys().chain(other.keys().filter(|key| !own.contains_key(*key)));
            keys.flat_map(|key| differences(&format!("{path}/{key}"), &ours[key], &theirs[key])).collect()
        }
        _ => vec![format!("{path}: {ours}, and under torchrun {theirs}")],
    }
}

#[test]
#[ignore = "needs root and PyTorch"]
fn each_command_line_gives_what_it_gives_under_torchrun() {
    let hosts = Hosts::new(3);
    let mut recorded: Vec<Value> = fs::read_to_string(RECORDING)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    if std::env::var_os("RECORD_TORCHRUN").is_some() {
        let known = |command| recorded.iter().find(|job| job["command"] == command).cloned();
        recorded = commands()
            .map(|command| known(command).unwrap_or_else(|| observe(&hosts, "torchrun", command)))
            .collect();
        fs::write(RECORDING, recorded.iter().map(|job| format!("{job}\n")).collect::<String>()).unwrap();
    }
    assert!(
        commands().eq(recorded.iter().map(|job| job["command"].as_str().unwrap())),
        "set RECORD_TORCHRUN=1"
    );
    let compare = |(command, theirs)| {
        differences(command, &observe(&hosts, &format!("{RANKWISE} run"), command), theirs)
    };
    let all: Vec<String> = commands().zip(&recorded).flat_map(compare).collect();
    assert!(all.is_empty(), "{}", all.join("\n"));
}

#[test]
#[ignore = "needs PyTorch"]
fn the_table_has_every_flag_of_torchrun() {
    let help = run(std::process::Command::new("torchrun").arg("--help"));
    let flags: Vec<&str> = help
        .lines()
        .filter(|line| line.starts_with("  -"))
        .filter_map(|line| line.split([' ', ',']).find(|word| word.starts_with("--")))
        .collect();
    let table = commands().collect::<String>().replace('_', "-");
    let absent: Vec<_> = flags.iter().filter(|flag| !table.contains(**flag)).collect();
    assert!(flags.len() > 25 && absent == [&"--help"], "{absent:?} of {flags:?}");
}

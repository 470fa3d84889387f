//! `rankwise logs`.

mod through_head;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use rankwise_node::os::folders;
use rankwise_node::run_logs;
use rankwise_proto::address::HostPort;
use rankwise_proto::error::{Error, ErrorKind, error, list_of};
use rankwise_proto::messages::logs::{LogSelection, RunView};

use self::through_head::Nodes;
use super::output::print;
use super::table;

#[derive(clap::Args)]
pub(super) struct Options {
    /// A run's name, or the start of it [default: the latest]
    run: Option<String>,
    /// Only this device group
    #[arg(short, long)]
    group: Option<String>,
    /// Only this rank
    #[arg(short, long)]
    rank: Option<usize>,
    /// Keep printing until the run ends
    #[arg(short, long)]
    follow: bool,
    /// List the runs instead
    #[arg(long, conflicts_with_all = ["run", "group", "rank", "follow"])]
    list: bool,
    /// The `log_dir` of the job [default: ~/.local/state/rankwise/runs]
    #[arg(long, env = "RANKWISE_LOG_DIR")]
    log_dir: Option<PathBuf>,
    /// Read on all nodes of this head [default: on this machine, whatever RANKWISE_HEAD says]
    #[arg(long, value_name = "HOST:PORT")]
    head: Option<HostPort>,
}

impl Options {
    fn selection(&self) -> LogSelection {
        LogSelection {
            group: self.group.as_deref().map(folders::file_name),
            rank: self.rank,
            follow: self.follow,
        }
    }

    fn names(&self, run: &RunView) -> bool {
        run.name.starts_with(self.run.as_deref().unwrap_or_default())
    }

    /// Whether the run has a log that is wanted, or may get one.
    fn finds_logs_in(&self, run: &RunView) -> bool {
        let selection = self.selection();
        run.logs.iter().any(|log| selection.includes(log)) || (self.follow && run.is_running)
    }
}

fn refuse(problem: String) -> Error {
    error(ErrorKind::Config, problem)
}

fn summary(run: &RunView) -> String {
    let mut groups = BTreeMap::<&str, BTreeSet<usize>>::new();
    for (group, rank) in &run.logs {
        groups.entry(group).or_default().insert(*rank);
    }
    let groups: Vec<_> =
        groups.into_iter().map(|(group, ranks)| format!("{group} ({})", list_of("rank", ranks))).collect();
    if groups.is_empty() { "no rank".to_owned() } else { groups.join(", ") }
}

fn list<'a>(runs: impl Iterator<Item = &'a RunView>, place: &str) -> Result<(), Error> {
    let row = |run: &RunView| {
        [run.name.clone(), if run.is_running { "running" } else { "ended" }.to_owned(), summary(run)]
    };
    print(|out| table::write(out, ["RUN", "STATE", place], runs.map(row)))
}

fn on_this_machine(options: &Options) -> Result<(), Error> {
    let folder = options.log_dir.clone().or_else(run_logs::default_folder).unwrap_or_default();
    let runs = run_logs::runs(&folder);
    if options.list {
        return list(runs.iter().map(|(_, run)| run), "ON THIS MACHINE");
    }
    let missing = || {
        refuse(format!(
            "{} has no such run; see `rankwise logs --list`, or give the job's `--log-dir` or `--head`",
            folder.display()
        ))
    };
    let (path, run) = runs.iter().rfind(|(_, run)| options.names(run)).ok_or_else(missing)?;
    if !options.finds_logs_in(run) {
        return Err(refuse(format!(
            "run {} has no such log on this machine, only {}; for those on other nodes, add `--head HOST:PORT`",
            run.name,
            summary(run)
        )));
    }
    print(|out| run_logs::show(path, &options.selection(), out))
}

fn on_all_nodes(options: &Options, head: &HostPort) -> Result<(), Error> {
    let nodes = Nodes::of(head, options.log_dir.clone())?;
    let runs = nodes.runs()?;
    if options.list {
        return list(runs.iter(), "ON THE NODES").and(nodes.check_all_answered());
    }
    let Some(run) = runs.iter().rfind(|run| options.names(run)) else {
        return nodes.check_all_answered().and(Err(refuse(format!(
            "no node of {head} has such a run; see `rankwise logs --head {head} --list`, or give the job's `--log-dir`"
        ))));
    };
    if !options.finds_logs_in(run) {
        let problem =
            format!("run {} has no such log on the nodes of {head}, only {}", run.name, summary(run));
        return nodes.check_all_answered().and(Err(refuse(problem)));
    }
    nodes.show(&run.name, options.selection()).and(nodes.check_all_answered())
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    match &options.head {
        Some(head) => on_all_nodes(options, head),
        None => on_this_machine(options),
    }
}

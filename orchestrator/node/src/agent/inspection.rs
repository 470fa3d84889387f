//! Answers a driver's questions about running ranks, without holding up the agent.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use rankwise_proto::messages::agent::{Answer, Vitals};
use rankwise_proto::messages::stack::Stack;
use rankwise_proto::messages::status::STACKS_TIMEOUT;
use rankwise_transport::limits::explained;
use rankwise_transport::runtime::BlockingThread;
use rustix::process::Pid;

use super::disk::Disk;
use super::worker::Worker;
use crate::os::tree::{self, ProcessTree};
use crate::stacks::{RankKind, StackReader};

const LARGEST_ERROR_FILE: u64 = 1 << 20;

/// One for the node, since a thread can have only one tracer.
static STACKS: BlockingThread = BlockingThread::new("rankwise-stacks");

/// `strays` has the rank of each.
pub(super) fn vitals(
    workers: &BTreeMap<usize, Worker>,
    strays: &HashMap<Pid, usize>,
) -> impl Future<Output = Answer> + use<> {
    let with_strays = |(&rank, worker): (&usize, &Worker)| {
        let strays = strays.iter().filter(|(_, owner)| **owner == rank).map(|(&stray, _)| stray);
        Some((
            rank,
            worker.pid?,
            worker.kind,
            worker.output.silence(),
            strays.chain(worker.pid).collect::<Vec<_>>(),
        ))
    };
    let ranks: Vec<_> = workers.iter().filter_map(with_strays).collect();
    async move {
        let (tree, mut all) = (ProcessTree::look(), BTreeMap::new());
        for (rank, pid, kind, silence, roots) in ranks {
            let vitals = Vitals {
                pid: pid.as_raw_pid().cast_unsigned(),
                memory: tree.with_descendants(roots).into_iter().map(tree::resident_memory).sum(),
                is_frozen: tree::is_stopped(pid),
                is_script: kind == RankKind::Script,
                silence,
            };
            all.insert(rank, vitals);
            // Reading hundreds takes a while, and heartbeats are answered on this thread.
            tokio::task::yield_now().await;
        }
        Answer::Vitals(all)
    }
}

/// Each ask for stacks holds a clone, until they are read.
static QUEUED: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

thread_local! {
    /// Kept while another ask is queued. Each replica has one of its own, and loading their program takes long.
    static READER: Cell<StackReader> = Cell::default();
}

pub(super) fn stacks(
    workers: &BTreeMap<usize, Worker>,
    ranks: &[usize],
) -> impl Future<Output = Answer> + use<> {
    let process =
        |&rank: &usize| workers.get(&rank).and_then(|worker| Some((rank, worker.pid?, worker.kind)));
    let processes: Vec<_> = ranks.iter().filter_map(process).collect();
    // The driver gets what there is before it gives up.
    let end = Instant::now() + STACKS_TIMEOUT * 3 / 4;
    let queued = QUEUED.clone();
    let read = STACKS.run(move || {
        let mut reader = READER.take();
        let too_late = || {
            vec![Stack::Unreadable(
                "its node had too many stacks to read; ask for this rank alone".to_owned(),
            )]
        };
        let read = |(rank, pid, kind)| {
            (rank, if Instant::now() < end { reader.read(pid, kind) } else { too_late() })
        };
        let stacks = processes.into_iter().map(read).collect();
        drop(queued);
        if Arc::strong_count(&QUEUED) > 1 {
            READER.set(reader);
        }
        stacks
    });
    async { read.await.map_or_else(|cause| Answer::Refused(explained(&cause)), Answer::Stacks) }
}

pub(super) async fn error_file(disk: Arc<Disk>, path: PathBuf) -> Answer {
    let read = disk.run(|| io::read_to_string(File::open(path)?.take(LARGEST_ERROR_FILE)));
    read.await.map_or_else(|cause| Answer::Refused(explained(&cause)), Answer::File)
}

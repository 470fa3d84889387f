//! Makes seeded faults in every phase of a job, and checks that nothing hangs, goes wrong or is left behind.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use clap::Parser;
use fastrand::Rng;
use rankwise::{Cluster, Error, ErrorKind, testing};
use rankwise_tests::probe::{Act, ProbeGroup};
use rankwise_tests::{PATIENCE, cpu, eventually, processes};

const GRACE: Duration = Duration::from_millis(500);

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 500)]
    faults: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Each freeze costs this long. On a busy machine, too short a limit makes faults of its own.
    #[arg(long, default_value_t = 600)]
    liveness_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Spawn,
    Call,
    Idle,
    Snapshot,
    Restart,
    Shutdown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Kill,
    Freeze,
    Panic,
    Exit,
}

struct Chaos {
    rng: Rng,
    ranks: usize,
    tally: BTreeMap<(Phase, Kind), usize>,
    next_entry: u64,
}

/// What every rank's log must be now, and what it goes back to at a restart.
#[derive(Default)]
struct Model {
    log: Vec<u64>,
    saved: Vec<u64>,
}

impl Model {
    /// Checks the error of a fault, and follows what the fault did.
    fn suffer(&mut self, outcome: Result<(), Error>, kind: Kind) -> anyhow::Result<()> {
        match (outcome.map_err(|error| (error.kind(), error.rank(), error)), kind) {
            (Err((ErrorKind::Panic, Some(_), _)), Kind::Panic) => {}
            (Err((ErrorKind::WorkerLost | ErrorKind::Restarted, Some(_), _)), _) => {
                self.log.clone_from(&self.saved)
            }
            (outcome, _) => bail!("a {kind:?} gave {outcome:?}"),
        }
        Ok(())
    }
}

impl Chaos {
    fn fault(&mut self, phase: Phase, kinds: &[Kind]) -> (Kind, usize, Act) {
        let kind = kinds[self.rng.usize(..kinds.len())];
        *self.tally.entry((phase, kind)).or_default() += 1;
        let act = match kind {
            Kind::Kill => Act::Kill,
            Kind::Freeze => Act::Freeze,
            Kind::Panic => Act::Panic,
            Kind::Exit => Act::Exit(self.rng.i32(0..4)),
        };
        let rank = self.rng.usize(..self.ranks);
        (kind, rank, Act::Sleep(Duration::from_micros(self.rng.u64(..3000))).then(act).on(rank))
    }

    /// Pipelines some calls. Each must be applied once, in order, on every rank.
    async fn work(&mut self, probe: &ProbeGroup, model: &mut Model) -> anyhow::Result<()> {
        let mut calls = Vec::new();
        for _ in 0..self.rng.usize(1..8) {
            self.next_entry += 1;
            model.log.push(self.next_entry);
            calls.push((model.log.len(), probe.note(self.next_entry, None).start().await));
        }
        for (len, call) in calls {
            ensure!(call.await? == vec![len; self.ranks], "a call was lost or repeated");
        }
        ensure!(probe.log().await? == vec![model.log.clone(); self.ranks], "the state is not the model's");
        if self.rng.bool() {
            probe.snapshot().await?;
            model.saved.clone_from(&model.log);
        }
        Ok(())
    }

    /// One cluster's life.
    async fn episode(&mut self, liveness: Duration) -> anyhow::Result<()> {
        const ALL: &[Kind] = &[Kind::Kill, Kind::Freeze, Kind::Panic, Kind::Exit];
        self.ranks = self.rng.usize(1..5);
        let cluster =
            Cluster::start(cpu(self.ranks, 100).liveness_timeout(liveness).shutdown_grace(GRACE).build()?)
                .await?;

        let (_, rank, act) = self.fault(Phase::Spawn, ALL);
        let failure =
            ProbeGroup::spawn(&cluster, Some(act)).await.err().context("a broken spawn succeeded")?;
        ensure!(
            (failure.kind(), failure.rank()) == (ErrorKind::Spawn, Some(rank)),
            "a broken spawn gave: {failure}"
        );

        // The constructor's fault strikes in the first restart, and is healed by the second.
        let (_, _, act) = self.fault(Phase::Restart, ALL);
        let probe = ProbeGroup::spawn(&cluster, Some(Act::InLife(1, Box::new(act)))).await?;
        let mut model = Model::default();
        let mut has_restarted = false;
        for round in 0.. {
            self.work(&probe, &mut model).await?;
            if round >= 3 && has_restarted {
                break;
            }
            let phase = [Phase::Call, Phase::Idle, Phase::Snapshot][self.rng.usize(..3)];
            let (kind, rank, act) = self.fault(phase, if phase == Phase::Idle { &ALL[..2] } else { ALL });
            let outcome = match phase {
                Phase::Call => probe.act(act).await,
                Phase::Snapshot => {
                    probe.arrange(None, Some(act)).await?;
                    probe.snapshot().await
                }
                _ => {
                    if kind == Kind::Kill {
                        testing::kill(&probe, rank).await?
                    } else {
                        testing::freeze(&probe, rank).await?
                    }
                    tokio::time::sleep(Duration::from_micros(self.rng.u64(1000..20_000))).await;
                    probe.note(0, Some(Act::Hang.on(rank))).await.map(drop)
                }
            };
            model.suffer(outcome, kind)?;
            has_restarted |= kind != Kind::Panic;
            probe.arrange(None, None).await?;
        }

        let (_, _, act) = self.fault(Phase::Shutdown, ALL);
        probe.arrange(Some(act), None).await?;
        Ok(cluster.shutdown().await?)
    }
}

/// This process's children, descriptors, and the files in the places where none may be left.
fn belongings() -> (usize, usize, usize) {
    let own = std::process::id();
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let children = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok());
    let files = ["/dev/shm".into(), std::env::temp_dir()]
        .map(|folder| std::fs::read_dir(folder).into_iter().flatten().flatten());
    let files =
        files.into_iter().flatten().filter(|file| file.file_name().to_string_lossy().contains("rankwise"));
    (
        children.map(|list| list.split_whitespace().count()).sum(),
        processes::descriptors(own).len(),
        files.count(),
    )
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    // Whatever escaped its cluster would become a child of this process, and be counted.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let mut chaos =
        Chaos { rng: Rng::with_seed(options.seed), ranks: 0, tally: BTreeMap::new(), next_entry: 0 };
    let start = Instant::now();
    // The first cluster starts threads and descriptors that stay for good.
    Cluster::start(cpu(1, 0).build()?).await?.shutdown().await?;
    let (_, descriptors, files) = belongings();
    while chaos.tally.values().sum::<usize>() < options.faults {
        tokio::time::timeout(PATIENCE, chaos.episode(Duration::from_millis(options.liveness_ms)))
            .await
            .context("an episode hung")??;
        ensure!(belongings().0 == 0, "a process outlived its cluster");
        eventually("descriptors and files are as before", || {
            belongings().1 <= descriptors && belongings().2 <= files
        });
    }
    for ((phase, kind), count) in &chaos.tally {
        println!("{phase:?} {kind:?}: {count}");
    }
    println!(
        "{} faults in {:.0?}, and nothing wrong or left",
        chaos.tally.values().sum::<usize>(),
        start.elapsed()
    );
    Ok(())
}

//! What a checkpoint of 1 GiB on 4 ranks costs, beside a plain parallel write and fsync of as many bytes.
//!
//! Both write under the build folder, in turns. It prints one JSON line for each figure.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use rankwise::{Buffer, Cluster, Context, worker};
use rankwise_tests::cpu;
use rankwise_tests::processes::status_field;

const RANKS: usize = 4;
const FLOATS_PER_RANK: usize = (1 << 30) / RANKS / size_of::<f32>();
const RUNS: u64 = 7;

fn weights(rank: usize) -> impl Iterator<Item = f32> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..FLOATS_PER_RANK).map(move |_| random.f32())
}

/// Its state is not copied on the way to the disk.
struct InBuffer(Buffer<f32>);

#[worker]
impl InBuffer {
    fn new(ctx: &Context) -> Self {
        Self(weights(ctx.rank()).collect())
    }

    #[snapshot]
    fn save(&self) -> Buffer<f32> {
        self.0.clone()
    }

    #[restore]
    fn load(&mut self, weights: Buffer<f32>) {
        assert!(weights == self.0);
    }
}

/// Its state is cloned by the snapshot.
struct InVec(Vec<f32>);

#[worker]
impl InVec {
    fn new(ctx: &Context) -> Self {
        Self(weights(ctx.rank()).collect())
    }

    #[snapshot]
    fn save(&self) -> Vec<f32> {
        self.0.clone()
    }

    #[restore]
    fn load(&mut self, weights: Vec<f32>) {
        assert!(weights == self.0);
    }
}

/// It keeps two rounds of files, as the checkpoints do, but the removal is not timed.
fn write_plainly(folder: &Path, run: u64, bytes: &[u8]) -> f64 {
    let path = |run: u64, rank| folder.join(format!("plain.{run}.{rank}"));
    let start = Instant::now();
    std::thread::scope(|scope| {
        for rank in 0..RANKS {
            scope.spawn(move || {
                let mut file = std::fs::File::create_new(path(run, rank)).unwrap();
                file.write_all(bytes).and_then(|()| file.sync_all()).unwrap();
            });
        }
    });
    let time = start.elapsed().as_secs_f64() * 1e3;
    if let Some(old) = run.checked_sub(2) {
        (0..RANKS).for_each(|rank| std::fs::remove_file(path(old, rank)).unwrap());
    }
    time
}

fn report(workload: &str, mut values: Vec<f64>, unit: &str) {
    values.sort_by(f64::total_cmp);
    let [least, value, most] =
        [0, values.len() / 2, values.len() - 1].map(|at| (values[at] * 10.0).round() / 10.0);
    println!(
        "{}",
        serde_json::json!({"workload": workload, "value": value, "least": least, "most": most, "unit": unit})
    );
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let bytes: Vec<u8> = weights(0).flat_map(f32::to_le_bytes).collect();
    for holder in ["buffer", "vec"] {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let cluster = Cluster::start(cpu(RANKS, 0).checkpoint_dir(&folder).build()?).await?;
        match holder {
            "buffer" => drop(InBufferGroup::spawn(&cluster).await?),
            _ => drop(InVecGroup::spawn(&cluster).await?),
        }
        let peak = || status_field(std::process::id(), "VmHWM").unwrap() as f64 / 1024.0;
        let (peak_before, mut plain, mut saves, mut resumes) = (peak(), vec![], vec![], vec![]);
        for run in 0..RUNS {
            plain.push(write_plainly(folder.path(), run, &bytes));
            let start = Instant::now();
            cluster.checkpoint(&run).await?;
            saves.push(start.elapsed().as_secs_f64() * 1e3);
            let start = Instant::now();
            assert_eq!(cluster.resume().await?, Some(run));
            resumes.push(start.elapsed().as_secs_f64() * 1e3);
        }
        report(&format!("plain_write_beside_{holder}"), plain, "ms");
        report(&format!("checkpoint_{holder}"), saves, "ms");
        report(&format!("resume_{holder}"), resumes, "ms");
        report(&format!("driver_growth_{holder}"), vec![peak() - peak_before], "MiB");
    }
    Ok(())
}

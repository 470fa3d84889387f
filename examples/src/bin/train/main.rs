//! Trains a small network on handwritten digits, with each batch shared out over the ranks.
//!
//! With `--checkpoints DIR`, a run that is preempted or killed goes on where it was when it is started again.
//!
//! The data is the UCI "Optical Recognition of Handwritten Digits" set by E. Alpaydin and C. Kaynak, as the
//! smartcore crate ships it.

mod gpu;
mod network;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use rankwise::{Cluster, Config, Context, Device, ErrorKind, GroupConfig, ReduceOp, worker};

use crate::gpu::Gpu;
use crate::network::Digits;

const BATCH: usize = 64;
const RATE: f32 = 0.5;
/// The digits after these are kept for the test.
const TRAINING_DIGITS: u32 = 1500;
const CHECKPOINT_EVERY: u64 = 10;
const RESTARTS: usize = 3;
/// Under the 30 s after which Slurm and Kubernetes kill a job, by default.
const PREEMPTION_GRACE: Duration = Duration::from_secs(20);

struct Trainer {
    digits: Digits,
    weights: Vec<f32>,
    gpu: Option<Gpu>,
}

#[worker(group = "trainer")]
impl Trainer {
    fn new(ctx: &Context) -> anyhow::Result<Self> {
        let digits = Digits::load();
        let gpu = ctx.device_index().map(|ordinal| Gpu::new(ctx, ordinal, &digits)).transpose()?;
        Ok(Self { digits, weights: network::initial_weights(ctx.seed()), gpu })
    }

    /// Gives the batch's mean loss. Every rank ends with the same weights.
    #[function(dispatch = "slice", collect = "first")]
    fn step(&mut self, ctx: &Context, rows: Vec<u32>) -> anyhow::Result<f32> {
        let sums = match &self.gpu {
            Some(gpu) => gpu.summed_gradient(ctx, &self.weights, &rows)?,
            None => {
                let mut sums = network::gradient(&self.weights, &self.digits, &rows);
                ctx.comm().all_reduce(&mut sums, ReduceOp::Sum)?;
                sums
            }
        };
        self.weights.iter_mut().zip(&sums).for_each(|(weight, sum)| *weight -= RATE * sum / BATCH as f32);
        Ok(sums[network::WEIGHTS] / BATCH as f32)
    }

    /// The mean loss and the share of right answers.
    #[function(dispatch = "slice", collect = "mean")]
    fn test(&self, rows: Vec<u32>) -> (f64, f64) {
        network::test(&self.weights, &self.digits, &rows)
    }

    #[snapshot(replicated)]
    fn save(&self) -> Vec<f32> {
        self.weights.clone()
    }

    #[restore]
    fn load(&mut self, weights: Vec<f32>) {
        self.weights = weights;
    }
}

/// Trains a small network on handwritten digits
#[derive(Parser)]
struct Options {
    /// How many CPU ranks train
    #[arg(long, default_value_t = 2, conflicts_with = "config")]
    ranks: usize,
    /// A config with the role `trainer`, such as config/train-gpu.yaml
    #[arg(long)]
    config: Option<PathBuf>,
    #[arg(long, default_value_t = 300)]
    steps: u64,
    /// A folder that all nodes see. With none here or in the config, a temporary one on this node serves
    #[arg(long)]
    checkpoints: Option<PathBuf>,
    /// Kill the last rank before this step
    #[arg(long)]
    kill_at: Option<u64>,
}

/// Runs the steps from `step` on, up to the last or to a notice of preemption.
async fn train(
    cluster: &Cluster,
    trainer: &TrainerGroup,
    options: &mut Options,
    mut step: u64,
) -> Result<(), rankwise::Error> {
    while step < options.steps {
        if options.kill_at.take_if(|at| *at == step).is_some() {
            rankwise::testing::kill(trainer, trainer.world_size() - 1).await?;
        }
        // Seeded by the step, so that a step that is made again has the same batch.
        let mut rng = fastrand::Rng::with_seed(step);
        let loss = trainer.step((0..BATCH).map(|_| rng.u32(..TRAINING_DIGITS)).collect()).await?;
        if step.is_multiple_of(50) {
            println!("step {step}: loss {loss:.4}");
        }
        step += 1;
        let is_preempted = cluster.is_preempted();
        if step.is_multiple_of(CHECKPOINT_EVERY) || step == options.steps || is_preempted {
            cluster.checkpoint(&step).await?;
        }
        if is_preempted {
            println!("preempted, and saved at step {step}");
            return Ok(());
        }
    }
    let (loss, right) = trainer.test((TRAINING_DIGITS..network::DIGITS).collect()).await?;
    println!("final loss {loss:.6}, and {:.1}% right, on digits that it has not seen", right * 100.0);
    Ok(())
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let mut options = Options::parse();
    let on_cpus = GroupConfig::new("trainer", Device::Cpu).ranks(options.ranks).max_restarts(RESTARTS);
    let config = match &options.config {
        Some(file) => Config::load(file)?,
        None => Config::builder().group(on_cpus).preemption_grace(PREEMPTION_GRACE).build()?,
    };
    let temporary = tempfile::tempdir()?;
    let folder =
        options.checkpoints.as_deref().or(config.checkpoint_dir()).unwrap_or(temporary.path()).to_owned();
    let cluster = Cluster::start(config.with_checkpoint_dir(folder)).await?;
    let trainer = TrainerGroup::spawn(&cluster).await?;

    // This ends too when the group has no restart left, for then `resume` fails.
    loop {
        let step = cluster.resume().await?.unwrap_or(0);
        if step > 0 {
            println!("resuming from step {step}");
        }
        match train(&cluster, &trainer, &mut options, step).await {
            Err(error) if matches!(error.kind(), ErrorKind::WorkerLost | ErrorKind::Restarted) => {}
            outcome => break outcome?,
        }
    }
    Ok(cluster.shutdown().await?)
}

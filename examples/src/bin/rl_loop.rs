//! Learns to balance a pole on a cart by REINFORCE. Three samplers play, and two trainers learn.
//!
//! Episodes go from samplers to trainers without passing through the driver, and weights go back by broadcast.
//! Whichever process is lost, the driver and both groups go back to one checkpoint, and the result is the same.

use std::path::PathBuf;

use clap::Parser;
use rankwise::{Cluster, Config, Context, Device, Error, ErrorKind, GroupConfig, ReduceOp, Remote, worker};
use serde::{Deserialize, Serialize};

const CHECKPOINT_EVERY: u64 = 5;
const EPISODES: u64 = 48;
const LONGEST: usize = 200;
const RATE: f32 = 0.5;

/// The cart's place and speed, and the pole's angle and its speed.
type State = [f32; 4];

/// Each state, and whether the cart was pushed right in it. Every step earns a reward of 1.
#[derive(Serialize, Deserialize)]
struct Episode(Vec<(State, bool)>);

fn chance_of_right(weights: &State, state: &State) -> f32 {
    1.0 / (1.0 + (-weights.iter().zip(state).map(|(weight, value)| weight * value).sum::<f32>()).exp())
}

/// A fiftieth of a second, for a cart of 1 kg and a pole of 100 g and 1 m.
fn advance([place, speed, angle, spin]: State, is_right: bool) -> State {
    let push = (if is_right { 10.0 } else { -10.0 } + 0.05 * spin * spin * angle.sin()) / 1.1;
    let torque =
        (9.8 * angle.sin() - angle.cos() * push) / (0.5 * (4.0 / 3.0 - 0.1 * angle.cos().powi(2) / 1.1));
    let thrust = push - 0.05 * torque * angle.cos() / 1.1;
    [place + 0.02 * speed, speed + 0.02 * thrust, angle + 0.02 * spin, spin + 0.02 * torque]
}

fn play(weights: &State, seed: u64) -> Episode {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut state, mut steps): (State, _) = (std::array::from_fn(|_| (rng.f32() - 0.5) * 0.1), Vec::new());
    while steps.len() < LONGEST && state[0].abs() < 2.4 && state[2].abs() < 0.21 {
        let is_right = rng.f32() < chance_of_right(weights, &state);
        steps.push((state, is_right));
        state = advance(state, is_right);
    }
    Episode(steps)
}

#[derive(Default)]
struct Policy {
    weights: State,
}

#[worker(group = ["sampler", "trainer"])]
impl Policy {
    #[function(dispatch = "slice", collect = "flatten")]
    fn roll_out(&self, seeds: Vec<u64>) -> Remote<Vec<Episode>> {
        Remote::new(seeds.into_iter().map(|seed| play(&self.weights, seed)).collect())
    }

    /// Gives the episodes' mean reward.
    #[function(group = "trainer", dispatch = "slice", collect = "first")]
    fn learn(&mut self, ctx: &Context, episodes: Remote<Vec<Episode>>) -> Result<f32, Error> {
        let episodes = episodes.fetch().wait()?;
        let mut reward = [episodes.iter().map(|episode| episode.0.len() as f32 / EPISODES as f32).sum()];
        ctx.comm().all_reduce(&mut reward, ReduceOp::Sum)?;

        let mut gradient = State::default();
        for Episode(steps) in &episodes {
            let advantage = (steps.len() as f32 - reward[0]) / reward[0] / EPISODES as f32;
            for (state, is_right) in steps {
                let surprise = f32::from(*is_right) - chance_of_right(&self.weights, state);
                gradient.iter_mut().zip(state).for_each(|(sum, value)| *sum += advantage * surprise * value);
            }
        }
        ctx.comm().all_reduce(&mut gradient, ReduceOp::Sum)?;
        let length = gradient.iter().map(|sum| sum * sum).sum::<f32>().sqrt().max(f32::EPSILON);
        self.weights.iter_mut().zip(gradient).for_each(|(weight, sum)| *weight += RATE * sum / length);
        Ok(reward[0])
    }

    #[function(group = "trainer")]
    fn give_weights(&mut self, ctx: &Context) -> Result<(), Error> {
        self.take_weights(ctx)
    }

    /// The trainers come first in this communicator, so its rank 0 is theirs.
    #[function]
    fn take_weights(&mut self, ctx: &Context) -> Result<(), Error> {
        ctx.comm().across("trainer", "sampler")?.broadcast(&mut self.weights, 0)
    }

    #[snapshot(replicated)]
    fn save(&self) -> State {
        self.weights
    }

    #[restore]
    fn load(&mut self, weights: State) {
        self.weights = weights;
    }
}

/// Learns to balance a pole on a cart
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 40)]
    rounds: u64,
    /// A folder that all nodes see. Without it, checkpoints last only as long as this run
    #[arg(long)]
    checkpoints: Option<PathBuf>,
}

async fn learn(cluster: &Cluster, policy: &PolicyGroup, rounds: std::ops::Range<u64>) -> Result<(), Error> {
    for round in rounds.clone() {
        let episodes = policy.roll_out((round * EPISODES..(round + 1) * EPISODES).collect()).await?;
        let reward = policy.learn(episodes).await?;
        let giving = policy.give_weights().start().await;
        policy.take_weights().await?;
        giving.await?;
        let done = round + 1;
        if round % 5 == 0 || done == rounds.end {
            println!("round {round}: mean reward {reward:.1}");
        }
        if done % CHECKPOINT_EVERY == 0 || done == rounds.end {
            cluster.checkpoint(&done).await?;
        }
    }
    Ok(())
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let [samplers, trainers] = [("sampler", 3), ("trainer", 2)]
        .map(|(role, ranks)| GroupConfig::new(role, Device::Cpu).ranks(ranks).max_restarts(5));
    let temporary = tempfile::tempdir()?;
    let folder = options.checkpoints.as_deref().unwrap_or(temporary.path());
    let config = Config::builder().group(samplers).group(trainers).checkpoint_dir(folder);
    let cluster = Cluster::start(config.build()?).await?;
    let policy = PolicyGroup::spawn(&cluster).await?;

    // The group that lost no rank goes back too, or it would learn from some rounds twice.
    loop {
        let first = cluster.resume().await?.unwrap_or(0);
        if first > 0 {
            println!("resuming from round {first}");
        }
        match learn(&cluster, &policy, first..options.rounds).await {
            Err(error) if matches!(error.kind(), ErrorKind::WorkerLost | ErrorKind::Restarted) => {}
            outcome => break outcome?,
        }
    }
    Ok(cluster.shutdown().await?)
}

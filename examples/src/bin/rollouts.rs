//! Rollouts that ask a reward group in mid-episode, while one of its replicas is killed.
//!
//! Each episode searches for a hidden word. At every turn it has its candidates scored, and goes on from the best.
//! So one wrong or missing score would change all that follows.

use std::time::Duration;

use rankwise::{Cluster, Config, Context, Device, Error, GroupConfig, Restart, worker};

const EPISODES: u64 = 48;
const TURNS: usize = 12;
const CANDIDATES: usize = 16;
const HIDDEN: &[u8] = b"rankwise";

fn reward(word: &[u8]) -> i64 {
    -word.iter().zip(HIDDEN).map(|(letter, wanted)| i64::from(letter.abs_diff(*wanted))).sum::<i64>()
}

/// The word that an episode ends with. `score` gives a reward for each of some words.
fn episode(
    seed: u64,
    mut score: impl FnMut(Vec<Vec<u8>>) -> Result<Vec<i64>, Error>,
) -> Result<Vec<u8>, Error> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut best = vec![b'm'; HIDDEN.len()];
    for _ in 0..TURNS {
        let mut candidates = vec![best; CANDIDATES];
        for candidate in &mut candidates[1..] {
            candidate[rng.usize(..HIDDEN.len())] = rng.u8(b'a'..=b'z');
        }
        let rewards = score(candidates.clone())?;
        best = candidates.swap_remove((0..CANDIDATES).max_by_key(|&at| rewards[at]).unwrap_or(0));
    }
    Ok(best)
}

#[derive(Default)]
struct Reward;

#[worker(group = "reward")]
impl Reward {
    /// With `retry`, a lost replica's chunks go to the others, and no caller notices.
    #[function(dispatch = "balance", chunk = 4, collect = "flatten", retry)]
    fn score(words: Vec<Vec<u8>>) -> Vec<i64> {
        std::thread::sleep(Duration::from_millis(1));
        words.iter().map(|word| reward(word)).collect()
    }
}

struct Rollout {
    reward: RewardGroup,
}

#[worker(group = "rollout")]
impl Rollout {
    fn new(reward: RewardGroup) -> Self {
        Self { reward }
    }

    #[function(dispatch = "balance", chunk = 1, collect = "flatten")]
    fn run(&self, ctx: &Context, seeds: Vec<u64>) -> Result<Vec<Vec<u8>>, Error> {
        let play = |seed| {
            let word = episode(seed, |words| self.reward.score(words).wait())?;
            ctx.metric("reward", reward(&word) as f64);
            Ok(word)
        };
        seeds.into_iter().map(play).collect()
    }
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let config = Config::builder()
        .group(GroupConfig::new("rollout", Device::Cpu).ranks(4))
        .group(GroupConfig::new("reward", Device::Cpu).ranks(3).restart(Restart::Replica).max_restarts(1));
    let cluster = Cluster::start(config.build()?).await?;
    let rewards = RewardGroup::spawn(&cluster).await?;
    let rollouts = RolloutGroup::spawn(&cluster, rewards.clone()).await?;

    let (report, mut done) = tokio::sync::watch::channel(0);
    let running =
        rollouts.run((0..EPISODES).collect()).progress(move |episodes, _| _ = report.send(episodes as u64));
    let sabotage = async {
        let _ = done.wait_for(|&episodes| episodes >= EPISODES / 4).await;
        println!("killing a reward replica");
        rankwise::testing::kill(&rewards, 1).await
    };
    let (words, ()) = tokio::try_join!(running, sabotage)?;

    let alone =
        (0..EPISODES).map(|seed| episode(seed, |words| Ok(words.iter().map(|word| reward(word)).collect())));
    anyhow::ensure!(
        words == alone.collect::<Result<Vec<_>, _>>()?,
        "the episodes differ from those of one process"
    );
    let best = words.iter().max_by_key(|word| reward(word)).map(|word| String::from_utf8_lossy(word));
    println!(
        "all {EPISODES} episodes equal those of one process; the best found {}",
        best.unwrap_or_default()
    );
    Ok(cluster.shutdown().await?)
}

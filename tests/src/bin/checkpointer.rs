//! Resumes from the folder that it is given, checks that all states are of one step, and then saves every step.
//!
//! It prints each step that it has resumed from or saved, and ends at a notice of preemption, unless a second
//! argument tells it to pay no heed.

use std::time::Duration;

use rankwise::{Cluster, Config, Device, GroupConfig};
use rankwise_tests::states::{CounterGroup, ModelGroup};

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let config = Config::builder()
        .group(GroupConfig::new("default", Device::Cpu).ranks(2))
        .group(GroupConfig::new("sampler", Device::Cpu))
        .checkpoint_dir(&arguments[1])
        .preemption_grace(Duration::from_secs(50));
    let cluster = Cluster::start(config.build()?).await?;
    let (counter, model) = futures::try_join!(
        CounterGroup::spawn(&cluster, 1 << 20),
        ModelGroup::spawn_in(&cluster, "sampler", 1)
    )?;
    let mut step: u64 = cluster.resume().await?.unwrap_or(0);
    assert_eq!((counter.add(0).await?, model.add(0).await?), (vec![step, 1000 + step], vec![step]));
    println!("resumed {step}");
    while !cluster.is_preempted() || arguments.len() > 2 {
        futures::try_join!(counter.add(1), model.add(1))?;
        step += 1;
        cluster.checkpoint(&step).await?;
        println!("saved {step}");
    }
    cluster.preempted().await;
    Ok(cluster.shutdown().await?)
}

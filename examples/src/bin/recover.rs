//! Counts the primes below 200,000, loses a rank halfway, and still ends with the exact count.

use rankwise::{Cluster, Config, Device, ErrorKind, GroupConfig, worker};

const BATCHES: u32 = 20;
const BATCH_SIZE: u32 = 10_000;

#[derive(Default)]
struct Counter {
    primes: u64,
}

#[worker(group = "counter")]
impl Counter {
    /// It changes the state, so running it twice would be wrong: no `retry`.
    #[function(dispatch = "slice")]
    fn count(&mut self, numbers: Vec<u32>) {
        let is_prime =
            |&&number: &&u32| number > 1 && (2..=number.isqrt()).all(|divisor| number % divisor != 0);
        self.primes += numbers.iter().filter(is_prime).count() as u64;
    }

    #[function(collect = "sum")]
    fn total(&self) -> u64 {
        self.primes
    }

    #[snapshot]
    fn save(&self) -> u64 {
        self.primes
    }

    #[restore]
    fn load(&mut self, primes: u64) {
        self.primes = primes;
    }
}

/// Runs the batches from `saved` on, and moves `saved` up with each snapshot.
async fn work(counter: &CounterGroup, saved: &mut u32, sabotage: bool) -> Result<u64, rankwise::Error> {
    for batch in *saved..BATCHES {
        if sabotage && batch == 12 {
            println!("killing rank 1 before batch {batch}");
            rankwise::testing::kill(counter, 1).await?;
        }
        counter.count((batch * BATCH_SIZE..(batch + 1) * BATCH_SIZE).collect()).await?;
        if batch % 5 == 4 {
            counter.snapshot().await?;
            *saved = batch + 1;
        }
    }
    counter.total().await
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    const RESTARTS: usize = 3;
    let group = GroupConfig::new("counter", Device::Cpu).ranks(3).max_restarts(RESTARTS);
    let cluster = Cluster::start(Config::builder().group(group).build()?).await?;
    let counter = CounterGroup::spawn(&cluster).await?;

    let (mut saved, mut losses) = (0, 0);
    let total = loop {
        match work(&counter, &mut saved, losses == 0).await {
            // The ranks are back at the last snapshot, so the driver goes back there too.
            Err(error)
                if matches!(error.kind(), ErrorKind::WorkerLost | ErrorKind::Restarted)
                    && losses < RESTARTS =>
            {
                losses += 1;
                println!("resuming from batch {saved}");
            }
            outcome => break outcome?,
        }
    };
    println!("{total} primes below {}", BATCHES * BATCH_SIZE);
    Ok(cluster.shutdown().await?)
}

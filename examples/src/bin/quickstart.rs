//! A sampler group continues prompts, and a reward group scores the results.

use rankwise::{Cluster, Config, Context, worker};

struct Sampler {
    ending: String,
}

#[worker(group = "sampler")]
impl Sampler {
    fn new(ending: String) -> Self {
        Self { ending }
    }

    #[function(dispatch = "slice", collect = "flatten")]
    fn generate(&self, ctx: &Context, prompts: Vec<String>) -> Vec<String> {
        println!("got {} of the prompts", prompts.len());
        prompts.iter().map(|prompt| format!("{prompt} {} {}", self.ending, ctx.rank())).collect()
    }
}

#[derive(Default)]
struct Reward;

#[worker(group = "reward")]
impl Reward {
    #[function(dispatch = "slice", collect = "mean")]
    fn score(&self, texts: Vec<String>) -> f64 {
        texts.iter().map(|text| text.len() as f64).sum::<f64>() / texts.len() as f64
    }
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let path = std::env::args().nth(1).unwrap_or("config/local.yaml".into());
    let cluster = Cluster::start(Config::load(path)?).await?;
    let sampler = SamplerGroup::spawn(&cluster, "from rank".into()).await?;
    let reward = RewardGroup::spawn(&cluster).await?;

    let texts = sampler.generate(["Hello", "Bonjour", "Hola", "Ciao"].map(String::from).into()).await?;
    println!("{texts:?}");
    println!("mean reward: {}", reward.score(texts).await?);
    Ok(cluster.shutdown().await?)
}

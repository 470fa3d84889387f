//! One group samples answers to a question. Two reward roles, which share a second group, pick the best.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Context as _;
use candle_core::Tensor;
use candle_transformers::generation::LogitsProcessor;
use clap::Parser;
use indicatif::ProgressBar;
use rankwise::{Cluster, Config, Context, worker};
use rankwise_models::chat::Chat;
use rankwise_models::hub::{self, Files};
use rankwise_models::llama::{Llama, Sequence};

struct Sampler(Llama);

#[worker(group = "sampler")]
impl Sampler {
    fn new(ctx: &Context, files: Files) -> anyhow::Result<Self> {
        Llama::load(ctx, &files, false).map(Self)
    }

    /// One answer for each seed. They differ in length, so ranks take the next when they are free.
    #[function(dispatch = "balance", chunk = 1, collect = "flatten", retry)]
    fn sample(
        &self,
        seeds: Vec<u64>,
        #[whole] prompt: Vec<u32>,
        end: u32,
        most: usize,
    ) -> anyhow::Result<Vec<Vec<u32>>> {
        let answer = |seed| {
            let (mut sequence, mut picker) =
                (Sequence::from(prompt.clone()), LogitsProcessor::new(seed, Some(0.8), Some(0.95)));
            while sequence.tokens.len() < prompt.len() + most && sequence.tokens.last() != Some(&end) {
                let logits = self.0.step(&mut [&mut sequence], None)?;
                sequence.tokens.push(picker.sample(&logits[0])?);
            }
            Ok(sequence.tokens.split_off(prompt.len()))
        };
        seeds.into_iter().map(answer).collect()
    }
}

struct Reward {
    /// Only where the role `prm` is played.
    model: Option<Llama>,
}

#[worker(group = ["prm", "orm"])]
impl Reward {
    fn new(ctx: &Context, files: Files) -> anyhow::Result<Self> {
        Ok(Self { model: ctx.has_role("prm").then(|| Llama::load(ctx, &files, false)).transpose()? })
    }

    /// Scores every step: the mean log-probability of an answer's tokens.
    #[function(group = "prm", dispatch = "slice", collect = "flatten")]
    fn likelihood(&self, answers: Vec<Vec<u32>>, #[whole] prompt: Vec<u32>) -> anyhow::Result<Vec<f32>> {
        let model = self.model.as_ref().context("this rank has no model")?;
        let score = |answer: Vec<u32>| {
            let states = model.states(&mut [&mut [&prompt[..], &answer].concat().into()], None)?;
            let chances = candle_nn::ops::log_softmax(
                &model.logits(&states[0].narrow(0, prompt.len() - 1, answer.len())?)?,
                1,
            )?;
            Ok(chances
                .gather(&Tensor::new(answer, chances.device())?.unsqueeze(1)?, 1)?
                .mean_all()?
                .to_scalar()?)
        };
        answers.into_iter().map(score).collect()
    }

    /// Scores the outcome: an answer should come to an end, and not repeat itself.
    #[function(group = "orm", dispatch = "slice", collect = "flatten")]
    fn form(answers: Vec<Vec<u32>>, end: u32) -> Vec<f32> {
        let variety =
            |answer: &[u32]| answer.windows(2).collect::<HashSet<_>>().len() as f32 / answer.len() as f32;
        answers.iter().map(|answer| f32::from(answer.last() == Some(&end)) + variety(answer)).collect()
    }
}

/// Samples several answers to a question, and prints them with the best first
#[derive(Parser)]
struct Options {
    #[arg(default_value = "What is the capital of France?")]
    question: String,
    /// How many answers to sample
    #[arg(short, default_value_t = 8)]
    n: u64,
    #[arg(long, default_value = "32")]
    max_tokens: std::num::NonZeroUsize,
    #[arg(long, default_value = "config/best_of_n.yaml")]
    config: PathBuf,
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let (options, files) = (Options::parse(), hub::download(hub::SMOL_LM).await?);
    let chat = Chat::load(&files)?;
    let prompt = chat.prompt(&[("user", &options.question)])?;
    let cluster = Cluster::start(Config::load(&options.config)?).await?;
    let (sampler, reward) =
        tokio::try_join!(SamplerGroup::spawn(&cluster, files.clone()), RewardGroup::spawn(&cluster, files))?;

    let bar = ProgressBar::new(options.n);
    let sampling =
        sampler.sample((0..options.n).collect(), prompt.clone(), chat.end, options.max_tokens.get());
    let answers = sampling.progress(move |done, _| bar.set_position(done as u64)).await?;
    let (likelihood, form) =
        tokio::try_join!(reward.likelihood(answers.clone(), prompt), reward.form(answers.clone(), chat.end))?;

    let mut scored: Vec<_> =
        likelihood.iter().zip(form).map(|(likelihood, form)| likelihood + form).zip(answers).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (score, answer) in scored {
        println!("{score:.2}  {:?}", chat.decode(&answer)?);
    }
    Ok(cluster.shutdown().await?)
}

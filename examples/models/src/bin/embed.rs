//! Embeds the lines of a text file over several ranks, and prints the lines nearest to a query.

use std::path::PathBuf;

use anyhow::Context as _;
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::BertModel;
use clap::Parser;
use indicatif::ProgressBar;
use rankwise::{Cluster, Config, Context, worker};
use rankwise_models::hub::{self, Files};
use tokenizers::{PaddingParams, Tokenizer, TruncationParams};

const MODEL: (&str, &str) = ("sentence-transformers", "all-MiniLM-L6-v2");

/// The model was trained on inputs of up to this many tokens.
const MAX_TOKENS: usize = 256;

struct Embedder {
    model: BertModel,
    tokenizer: Tokenizer,
    device: Device,
}

#[worker]
impl Embedder {
    fn new(ctx: &Context, Files { config, tokenizer, weights }: Files) -> anyhow::Result<Self> {
        let device = ctx.device_index().map_or(Ok(Device::Cpu), Device::new_cuda)?;
        let weights = VarBuilder::from_buffered_safetensors(std::fs::read(weights)?, DType::F32, &device)?;
        let model = BertModel::load(weights, &serde_json::from_slice(&std::fs::read(config)?)?)?;
        let mut tokenizer = Tokenizer::from_file(tokenizer).map_err(anyhow::Error::from_boxed)?;
        let truncation = TruncationParams { max_length: MAX_TOKENS, ..TruncationParams::default() };
        tokenizer
            .with_padding(Some(PaddingParams::default()))
            .with_truncation(Some(truncation))
            .map_err(anyhow::Error::from_boxed)?;
        Ok(Self { model, tokenizer, device })
    }

    /// A vector of length 1 for each line: the mean of its tokens' states.
    #[function(dispatch = "balance", chunk = 32, collect = "flatten", retry)]
    fn embed(&self, lines: Vec<String>) -> anyhow::Result<Vec<Vec<f32>>> {
        if lines.is_empty() {
            return Ok(Vec::new());
        }
        let encodings = self.tokenizer.encode_batch(lines, true).map_err(anyhow::Error::from_boxed)?;
        let matrix = |row: fn(&tokenizers::Encoding) -> &[u32]| {
            Tensor::new(encodings.iter().map(|line| row(line).to_vec()).collect::<Vec<_>>(), &self.device)
        };
        let (ids, mask) =
            (matrix(tokenizers::Encoding::get_ids)?, matrix(tokenizers::Encoding::get_attention_mask)?);
        let states = self.model.forward(&ids, &ids.zeros_like()?, Some(&mask))?;
        let sums = states.broadcast_mul(&mask.to_dtype(DType::F32)?.unsqueeze(2)?)?.sum(1)?;
        Ok(sums.broadcast_div(&sums.sqr()?.sum_keepdim(1)?.sqrt()?)?.to_vec2()?)
    }
}

/// Prints the lines of a text file that are nearest in meaning to a query
#[derive(Parser)]
struct Options {
    file: PathBuf,
    query: String,
    /// How many CPU ranks share the work
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// How many lines to print
    #[arg(long, default_value_t = 5)]
    top: usize,
    /// Also write every line's vector to this file, as JSON
    #[arg(long)]
    vectors: Option<PathBuf>,
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let text = std::fs::read(&options.file).with_context(|| format!("reading {}", options.file.display()))?;
    let text = String::from_utf8_lossy(&text);
    let lines: Vec<String> =
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect();

    let cluster = Cluster::start(Config::cpu(options.ranks)).await?;
    let embedder = EmbedderGroup::spawn(&cluster, hub::download(MODEL).await?).await?;
    let bar = ProgressBar::new(lines.len() as u64);
    let vectors =
        embedder.embed(lines.clone()).progress(move |done, _| bar.set_position(done as u64)).await?;

    let query = embedder.embed(vec![options.query]).await?.concat();
    let similarity = |vector: &Vec<f32>| vector.iter().zip(&query).map(|(a, b)| a * b).sum::<f32>();
    let mut scored: Vec<(f32, &String)> = vectors.iter().map(similarity).zip(&lines).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (score, line) in scored.iter().take(options.top) {
        println!("{score:.3}  {line}");
    }
    if let Some(path) = options.vectors {
        std::fs::write(path, serde_json::to_vec(&vectors)?)?;
    }
    Ok(cluster.shutdown().await?)
}

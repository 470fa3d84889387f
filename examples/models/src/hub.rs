//! Gets a model's files from Hugging Face.

use std::path::PathBuf;

use anyhow::Context as _;
use serde::{Deserialize, Serialize};

/// The chat model of the examples, as its owner and its name.
pub const SMOL_LM: (&str, &str) = ("HuggingFaceTB", "SmolLM2-135M-Instruct");

/// Where a model's files are. Ranks on other machines need them at the same paths.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Files {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    pub weights: PathBuf,
}

/// Call it in the driver, so that the ranks do not race for the cache.
pub async fn download((owner, name): (&str, &str)) -> anyhow::Result<Files> {
    let repository = hf_hub::HFClient::new()?.model(owner, name);
    let file = async |name: &str| {
        repository.download_file().filename(name).send().await.with_context(|| format!("downloading {name}"))
    };
    Ok(Files {
        config: file("config.json").await?,
        tokenizer: file("tokenizer.json").await?,
        weights: file("model.safetensors").await?,
    })
}

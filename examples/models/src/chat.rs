//! SmolLM2's chat format.

use anyhow::Context as _;
use tokenizers::Tokenizer;

use crate::hub::Files;

const SYSTEM: &str = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";

/// Turns conversations into tokens, and tokens into text.
pub struct Chat {
    tokenizer: Tokenizer,
    start: u32,
    /// The token that ends a turn.
    pub end: u32,
}

impl Chat {
    /// Reads the tokenizer.
    pub fn load(files: &Files) -> anyhow::Result<Self> {
        let mut tokenizer = Tokenizer::from_file(&files.tokenizer).map_err(anyhow::Error::from_boxed)?;
        // A message that spells out a marker stays text.
        tokenizer.set_encode_special_tokens(true);
        let marker =
            |name| tokenizer.token_to_id(name).with_context(|| format!("the tokenizer has no {name}"));
        Ok(Self { start: marker("<|im_start|>")?, end: marker("<|im_end|>")?, tokenizer })
    }

    /// Plain text as tokens.
    pub fn encode(&self, text: &str) -> anyhow::Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, false).map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }

    /// The turns, each a role and a text, up to where the assistant begins.
    pub fn prompt(&self, turns: &[(&str, &str)]) -> anyhow::Result<Vec<u32>> {
        let system = turns.first().is_none_or(|(role, _)| *role != "system").then_some(&("system", SYSTEM));
        let mut tokens = Vec::new();
        for (role, text) in system.into_iter().chain(turns) {
            tokens.extend(
                [
                    vec![self.start],
                    self.encode(&format!("{role}\n{text}"))?,
                    vec![self.end],
                    self.encode("\n")?,
                ]
                .concat(),
            );
        }
        Ok([tokens, vec![self.start], self.encode("assistant\n")?].concat())
    }

    /// Tokens as text, without markers.
    pub fn decode(&self, tokens: &[u32]) -> anyhow::Result<String> {
        self.tokenizer.decode(tokens, true).map_err(anyhow::Error::from_boxed)
    }
}

//! A Rust group proposes answers, and a Hugging Face model in Python scores them.
//!
//! It needs `rankwise`, `torch` and `transformers` in `python3`, or in the interpreter that `PYTHON_EXEC` names.

use rankwise::{Cluster, Config, Device, GroupConfig, worker};
use serde::{Deserialize, Serialize};

const QUESTIONS: [&str; 2] = ["What is the capital of France?", "How many legs does a spider have?"];
const FACTS: [&str; 6] = [
    "France is known for the quality of its cheese.",
    "The capital of Peru is Lima.",
    "Paris is the capital of France.",
    "A spider spins a web.",
    "Spiders have eight legs.",
    "Many tables have four legs.",
];

#[derive(Clone, Serialize, Deserialize)]
struct Pair {
    question: String,
    answer: String,
}

struct Retriever {
    facts: Vec<String>,
}

#[worker(group = "retriever")]
impl Retriever {
    fn new(facts: Vec<String>) -> Self {
        Self { facts }
    }

    /// Each question, with every fact that has one of its words.
    #[function(dispatch = "slice", collect = "flatten")]
    fn propose(&self, questions: Vec<String>) -> Vec<Pair> {
        let mut pairs = Vec::new();
        for question in questions {
            let has_a_word =
                |fact: &&String| question.split([' ', '?']).any(|word| word.len() > 3 && fact.contains(word));
            let answers = self.facts.iter().filter(has_a_word).cloned();
            pairs.extend(answers.map(|answer| Pair { question: question.clone(), answer }));
        }
        pairs
    }
}

#[worker(group = "reward", python = "rewards.Scorer")]
trait Scorer {
    fn new(model: String);

    #[function(dispatch = "slice", collect = "flatten", skip_empty)]
    fn score(&self, pairs: Vec<Pair>) -> Vec<f32>;
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    // Python finds rewards.py in the current folder.
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/python"))?;
    let groups = ["retriever", "reward"].map(|role| GroupConfig::new(role, Device::Cpu).ranks(2));
    let config = groups.into_iter().fold(Config::builder(), |config, group| config.group(group));
    let cluster = Cluster::start(config.build()?).await?;
    let retriever = RetrieverGroup::spawn(&cluster, FACTS.map(String::from).to_vec()).await?;
    let scorer = ScorerGroup::spawn(&cluster, "cross-encoder/ms-marco-MiniLM-L6-v2".to_owned()).await?;

    let pairs = retriever.propose(QUESTIONS.map(String::from).to_vec()).await?;
    let scores = scorer.score(pairs.clone()).await?;
    for question in QUESTIONS {
        let scored = pairs.iter().zip(&scores).filter(|(pair, _)| pair.question == question);
        if let Some((best, score)) = scored.max_by(|(_, one), (_, other)| one.total_cmp(other)) {
            println!("{question} {} ({score:.1})", best.answer);
        }
    }
    Ok(cluster.shutdown().await?)
}

//! The traits that declare the classes of declared.py, and a Rust worker to stand beside them.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt};
use rankwise::{Buffer, Context, Error, ReduceOp, Remote, Split, Stream, worker};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub x: f32,
    pub tags: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Colour {
    Red,
    Grey(u8),
    Mixed { red: f64 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mixed {
    pub point: Option<Point>,
    pub colours: Vec<Colour>,
    pub by_pair: BTreeMap<(u8, i64), u64>,
    pub pixels: Buffer<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marker;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Unusual {
    Floats(Buffer<f32>),
    Integers(Buffer<i64>),
    ByColour(BTreeMap<Shade, u8>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shade {
    pub red: u8,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
pub enum Tagged {
    Image { pixels: Buffer<u8>, scores: Vec<f32> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Split)]
pub struct Prompts {
    pub ids: Vec<u32>,
    #[whole]
    pub stop: Vec<String>,
}

/// A sum, what was gathered, and what was broadcast.
type Exchanged = (Vec<f32>, Vec<Point>, Vec<u8>);

fn offset(_world_size: usize, rank: usize, (part,): &(usize,)) -> (usize,) {
    (part + rank,)
}

fn as_text(parts: Vec<usize>) -> String {
    format!("{parts:?}")
}

#[worker(group = "python", python = "declared.Subject")]
pub trait Subject {
    fn new(start: i64);

    #[function(execute = "first")]
    fn shown(&self, value: Vec<f32>) -> String;
    #[function(execute = "first")]
    fn shown_mixed(&self, value: Mixed) -> String;
    #[function(execute = "any")]
    fn echo(&self, value: Mixed) -> Mixed;
    #[function(execute = "first")]
    fn echo_buffer(&self, value: Buffer<f32>) -> Buffer<f32>;
    #[function(execute = "first")]
    fn echo_halves(&self, value: Buffer<half::bf16>) -> Vec<half::bf16>;
    #[function(execute = "first")]
    fn echo_unusual(&self, value: (Unusual, Marker, u128, i128)) -> (Unusual, Marker, u128, i128);
    #[function(execute = "first")]
    fn echo_half(&self, value: half::f16) -> half::f16;
    #[function]
    fn overwrite(&self, numbers: Buffer<f32>) -> Buffer<f32>;

    #[function(execute = "first")]
    fn floats(&self, code: String) -> Vec<f32>;
    #[function(execute = "first")]
    fn buffer(&self, code: String) -> Buffer<f32>;
    #[function(execute = "first")]
    fn matrix(&self, code: String) -> BTreeMap<String, Vec<Vec<i64>>>;
    #[function(execute = "first")]
    fn rows(&self, code: String) -> Vec<Buffer<i32>>;
    #[function(execute = "first")]
    fn point(&self, code: String) -> Result<Point, String>;
    #[function(execute = "first")]
    fn colour(&self, code: String) -> Colour;
    #[function(execute = "first")]
    fn bytes(&self, code: String) -> Vec<u8>;
    #[function(execute = "first")]
    fn small(&self, code: String) -> ([u8; 2], half::f16);
    #[function(execute = "first")]
    fn tagged(&self, code: String) -> Tagged;
    #[function(execute = "first")]
    fn nothing(&self, code: String);
    #[cfg(any())]
    #[function]
    fn left_out(&self);

    #[function(dispatch = "slice", collect = "flatten")]
    fn lengths(&self, texts: Vec<String>, #[whole] banned: Vec<String>) -> Vec<usize>;
    #[function(dispatch = "balance", chunk = 3, collect = "flatten", retry)]
    fn doubled(&self, numbers: Buffer<i32>) -> Buffer<i32>;
    #[function(dispatch = offset, collect = as_text, output = String)]
    fn own_part(&self, part: usize) -> usize;
    #[function(dispatch = "slice", collect = "sum", skip_empty)]
    fn total(&self, numbers: Vec<i64>) -> i64;
    #[function(collect = "mean")]
    fn rank(&self) -> f64;

    #[function]
    fn add(&mut self, amount: i64) -> i64;
    #[snapshot]
    fn save(&self);
    #[restore]
    fn load(&mut self);

    #[function(execute = "first")]
    fn count_up(&self) -> impl Stream<Item = Point>;
    #[function(execute = "first")]
    fn items(&self, code: String) -> impl Stream<Item = u8>;
    #[function(execute = "first", concurrent)]
    fn spell(&self, word: String) -> impl Stream<Item = char>;
    #[function(execute = "first", concurrent = 2)]
    fn meet(&self) -> usize;

    #[function(collect = "flatten")]
    fn keep(&self, count: usize) -> Remote<Vec<f32>>;
    #[function(dispatch = "slice")]
    fn fetch(&self, numbers: Remote<Vec<f32>>) -> Vec<f32>;
    #[function(execute = "first")]
    fn keep_prompts(&self, code: String) -> Remote<Option<Prompts>>;
    #[function(execute = "first")]
    fn fetch_prompts(&self, prompts: Remote<Prompts>) -> Prompts;
    #[function(collect = "first")]
    fn exchange(&self) -> Exchanged;

    #[function(execute = "first")]
    fn interpreter(&self) -> String;
    #[function]
    fn die(&self);
}

#[derive(Default)]
pub struct Native;

#[worker(group = "rust")]
impl Native {
    #[function(collect = "flatten")]
    fn keep(ctx: &Context) -> Remote<Vec<f32>> {
        Remote::new(vec![ctx.rank() as f32; 3])
    }

    #[function(dispatch = "slice", collect = "sum")]
    fn total(numbers: Buffer<f32>) -> f32 {
        numbers.iter().sum()
    }

    #[function(execute = "first")]
    async fn use_python(subject: SubjectGroup) -> Result<(Vec<usize>, String), Error> {
        let lengths = subject.lengths(vec!["a".into(), "bb".into(), "ccc".into()], Vec::new()).await?;
        Ok((lengths, subject.spell("word".into()).await?.take(4).try_collect().await?))
    }

    #[function(collect = "flatten")]
    fn keep_prompts() -> Remote<Prompts> {
        Remote::new(Prompts { ids: vec![1, 2], stop: vec!["end".into()] })
    }

    #[function(dispatch = "slice")]
    fn fetch(numbers: Remote<Vec<f32>>) -> Result<Vec<f32>, Error> {
        numbers.fetch().wait()
    }

    #[function(collect = "first")]
    fn exchange(ctx: &Context) -> Result<Exchanged, Error> {
        let comm = ctx.comm().across("rust", "python")?;
        let (mut numbers, mut told) = (vec![10.0; 2], Vec::new());
        comm.all_reduce(&mut numbers, ReduceOp::Sum)?;
        let points = comm.all_gather_values(&Point { x: comm.rank() as f32, tags: Vec::new() })?;
        comm.broadcast_value(&mut told, 2)?;
        Ok((numbers, points, told))
    }
}

#[worker(group = "python", python = "declared.Caller")]
pub trait Caller {
    #[function(execute = "first")]
    fn use_rust(&self, native: NativeGroup, numbers: Buffer<f32>) -> f32;
}

#[worker(group = "python", python = "no_such.module.Plain")]
pub trait NoModule {}

#[worker(group = "python", python = "declared.Plane")]
pub trait NoClass {}

#[worker(group = "python", python = "declared.Plain")]
pub trait NoMethod {
    #[function]
    fn two(&self);
}

#[worker(group = "python", python = "declared.Plain")]
pub trait TooManyArguments {
    #[function]
    fn one(&self, a: u8, b: u8);
}

#[worker(group = "python", python = "declared.Plain")]
pub trait NoStream {
    #[function]
    fn many(&self) -> Vec<u8>;
}

#[worker(group = "python", python = "declared.Plain")]
pub trait NotAsync {
    #[function(concurrent)]
    fn one(&self, a: u8);
}

//! Workers with each layout of state. A checkpoint of them is kept as a test file, so their states keep their types.
#![allow(missing_docs)]

use std::path::PathBuf;
use std::time::Duration;

use rankwise::{Buffer, Context, ReduceOp, Split, worker};
use serde::{Deserialize, Serialize};

/// Each rank has a number of its own.
pub struct Counter {
    count: u64,
    ballast: Buffer<u8>,
}

#[worker]
impl Counter {
    /// The ballast makes the state so many bytes larger.
    fn new(ctx: &Context, ballast: usize) -> Self {
        let rank = ctx.rank() as u8;
        Self { count: 1000 * u64::from(rank), ballast: Buffer::build(ballast, |bytes| bytes.fill(rank)) }
    }

    #[function]
    fn add(&mut self, amount: u64) -> u64 {
        self.count += amount;
        self.count
    }

    #[function]
    fn pid(&self) -> u32 {
        std::process::id()
    }

    #[snapshot]
    fn save(&self) -> (u64, Buffer<u8>) {
        (self.count, self.ballast.clone())
    }

    #[restore]
    fn load(&mut self, (count, ballast): (u64, Buffer<u8>)) {
        assert!(ballast == self.ballast, "the ballast is another rank's");
        self.count = count;
    }
}

/// All ranks have the same weight.
pub struct Model {
    weight: u64,
}

#[worker]
impl Model {
    /// It fails on the ranks from `most_ranks` on.
    fn new(ctx: &Context, most_ranks: usize) -> Result<Self, &'static str> {
        if ctx.rank() < most_ranks { Ok(Self { weight: 0 }) } else { Err("there is no room for this rank") }
    }

    #[function]
    fn add(&mut self, amount: u64) -> u64 {
        self.weight += amount;
        self.weight
    }

    #[function(retry)]
    fn weights(&self) -> u64 {
        self.weight
    }

    /// Gives the rank that has served it, and its weight.
    #[function(execute = "any", concurrent)]
    async fn serve(&self, ctx: &Context) -> (usize, u64) {
        tokio::time::sleep(Duration::from_millis(2)).await;
        (ctx.rank(), self.weight)
    }

    #[function(dispatch = "balance", collect = "flatten", chunk = 2)]
    fn double_balanced(&self, numbers: Vec<u64>) -> Vec<u64> {
        numbers.iter().map(|number| 2 * number).collect()
    }

    /// Fails unless its ranks are as many as its context says.
    #[function(dispatch = "slice", collect = "flatten")]
    fn double(&self, ctx: &Context, numbers: Vec<u64>) -> anyhow::Result<Vec<u64>> {
        let mut ranks = [1_u64];
        ctx.comm().all_reduce(&mut ranks, ReduceOp::Sum)?;
        anyhow::ensure!(
            ranks[0] == ctx.world_size() as u64 && numbers.len() <= 60_usize.div_ceil(ctx.world_size())
        );
        Ok(numbers.iter().map(|number| 2 * number).collect())
    }

    /// The weight goes from the role `default` to `sampler`.
    #[function]
    fn share(&mut self, ctx: &Context) -> Result<(), rankwise::Error> {
        ctx.comm().across("default", "sampler")?.broadcast(std::slice::from_mut(&mut self.weight), 0)
    }

    /// In the first life, the last rank makes the file and never comes to the barrier.
    #[function(retry, collect = "first")]
    fn hang_once(&self, ctx: &Context, file: PathBuf) -> Result<usize, rankwise::Error> {
        if ctx.restart_count() == 0 && ctx.rank() + 1 == ctx.world_size() {
            std::fs::write(file, "").unwrap();
            std::thread::sleep(Duration::from_secs(3600));
        }
        ctx.comm().barrier().map(|()| ctx.restart_count())
    }

    #[snapshot(replicated)]
    fn save(&self) -> u64 {
        self.weight
    }

    #[restore]
    fn load(&mut self, weight: u64) {
        self.weight = weight;
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Split)]
pub struct Rows {
    pub ids: Vec<u64>,
    #[split(rows)]
    pub values: Buffer<f32>,
    #[whole]
    pub epoch: u32,
}

impl Rows {
    pub fn of(ids: impl Iterator<Item = u64>, epoch: u32) -> Self {
        let ids: Vec<u64> = ids.collect();
        Self { values: ids.iter().flat_map(|&id| [id as f32, -(id as f32)]).collect(), ids, epoch }
    }
}

/// Each rank has some of the rows.
pub struct Table(Rows);

#[worker]
impl Table {
    fn new() -> Self {
        Self(Rows::of(0..0, 0))
    }

    #[function(dispatch = "slice")]
    fn set(&mut self, rows: Rows) {
        self.0 = rows;
    }

    #[function(collect = "flatten")]
    fn rows(&self) -> Rows {
        self.0.clone()
    }

    #[function]
    fn sizes(&self) -> usize {
        self.0.ids.len()
    }

    #[snapshot(sharded)]
    fn save(&self) -> Rows {
        self.0.clone()
    }

    #[restore]
    fn load(&mut self, rows: Rows) {
        self.0 = rows;
    }
}

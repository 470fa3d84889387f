//! A worker with buffers, streams, concurrent functions and values that stay where they are.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{StreamExt, stream};
use rankwise::{Buffer, Context, Error, Remote, Split, Stream, worker};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::probe::Act;

/// Buffers at every depth of a value, and beside things that serde has to guess at.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[allow(missing_docs)]
pub enum Cargo {
    Number(u64),
    Bytes(Buffer<u8>),
    Floats(Buffer<f64>),
    Nested { parts: BTreeMap<String, Cargo> },
}

static LIVE: AtomicUsize = AtomicUsize::new(0);

/// Counts how many of it exist in the process that made it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tally(#[serde(skip)] bool);

impl Clone for Tally {
    fn clone(&self) -> Self {
        Self(false)
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        LIVE.fetch_sub(usize::from(self.0), Ordering::Relaxed);
    }
}

fn tally() -> Tally {
    LIVE.fetch_add(1, Ordering::Relaxed);
    Tally(true)
}

/// A batch with a flat column.
#[derive(Debug, PartialEq, Serialize, Deserialize, Split)]
#[allow(missing_docs)]
pub struct Rows {
    pub ids: Vec<u64>,
    /// Each id, [`WIDTH`] times.
    #[split(rows)]
    pub cells: Buffer<u64>,
}

/// How many cells a row has.
pub const WIDTH: usize = 1024;

impl FromIterator<u64> for Rows {
    fn from_iter<I: IntoIterator<Item = u64>>(ids: I) -> Self {
        let ids = Vec::from_iter(ids);
        Self { cells: ids.iter().flat_map(|&id| [id; WIDTH]).collect(), ids }
    }
}

/// The worker.
#[derive(Default)]
pub struct Server {
    buffers: Vec<Buffer<u8>>,
    remote: Option<Remote<Tally>>,
    produced: Cell<u64>,
    waiting: Cell<usize>,
    released: Notify,
    log: RefCell<Vec<String>>,
    descriptors: Vec<std::fs::File>,
}

#[worker]
impl Server {
    #[function(collect = "first")]
    fn echo(ctx: &Context, cargo: Cargo, act: Option<Act>) -> anyhow::Result<Cargo> {
        act.map(|act| act.perform(ctx)).transpose().map(|_| cargo)
    }

    #[function(dispatch = "slice", collect = "flatten")]
    fn scale(values: Buffer<f32>, plain: Vec<f32>, #[whole] factors: Vec<f32>) -> (Buffer<f32>, Vec<f32>) {
        (values.iter().map(|value| value * factors[factors.len() - 1]).collect(), plain)
    }

    /// Gives each buffer that it keeps as its least and greatest byte.
    #[function]
    fn keep_buffers(&mut self, more: Option<Vec<Buffer<u8>>>) -> Vec<(u8, u8)> {
        match more {
            Some(more) => self.buffers.extend(more),
            None => self.buffers.clear(),
        }
        self.buffers
            .iter()
            .map(|buffer| {
                buffer
                    .iter()
                    .step_by(97)
                    .fold((255, 0), |(least, most), &byte| (least.min(byte), most.max(byte)))
            })
            .collect()
    }

    /// Takes every descriptor that the process may have, or gives them back.
    #[function]
    fn hog_descriptors(&mut self, on: bool) {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        rustix::process::setrlimit(
            rustix::process::Resource::Nofile,
            rustix::process::Rlimit { current: Some(256), ..limit },
        )
        .unwrap();
        self.descriptors =
            (0..256).filter(|_| on).filter_map(|_| std::fs::File::open("/dev/null").ok()).collect();
    }

    /// Counts to `end`. It does `each` before every item, and `act` before the one that it names.
    #[function]
    fn count(
        &self,
        ctx: &Context,
        end: u64,
        each: Option<Act>,
        act: Option<(u64, Act)>,
    ) -> impl Stream<Item = anyhow::Result<u64>> {
        self.produced.set(0);
        stream::iter(0..end).map(move |number| {
            let due = act.iter().filter(|(at, _)| *at == number).map(|(_, act)| act);
            each.iter().chain(due).try_for_each(|act| act.perform(ctx))?;
            self.produced.set(number + 1);
            Ok(number)
        })
    }

    /// Pieces of `size` bytes without end, of which only rank 0's travel.
    #[function(collect = "first", concurrent)]
    async fn pour(&self, size: usize) -> anyhow::Result<impl Stream<Item = Vec<u8>>> {
        anyhow::ensure!(size > 0, "pieces must have a size");
        self.produced.set(0);
        Ok(stream::repeat_with(move || {
            self.produced.update(|count| count + 1);
            vec![1; size]
        }))
    }

    /// As `count`, with only rank 0's items. It does `act` before it has a stream.
    #[function(collect = "first")]
    fn count_once(ctx: &Context, end: u64, act: Act) -> anyhow::Result<impl Stream<Item = u64>> {
        act.perform(ctx).map(|()| stream::iter(0..end))
    }

    #[function(concurrent)]
    async fn weigh(&self, buffer: Buffer<u8>) -> usize {
        buffer.len()
    }

    /// Gives its rank once, and then nothing for ever.
    #[function(execute = "any", concurrent)]
    fn stall(&self, ctx: &Context) -> impl Stream<Item = usize> {
        stream::iter([ctx.rank()]).chain(stream::pending())
    }

    #[function(concurrent)]
    async fn produced(&self) -> u64 {
        self.produced.get()
    }

    /// Waits for `release`.
    #[function(concurrent = 2)]
    async fn wait(&self) {
        self.waiting.update(|count| count + 1);
        self.released.notified().await;
        self.log.borrow_mut().push("waited".into());
    }

    /// Gives how many calls it released.
    #[function(concurrent)]
    async fn release(&self) -> usize {
        self.released.notify_waiters();
        self.waiting.take()
    }

    #[function(concurrent)]
    async fn act_concurrently(&self, ctx: &Context, act: Act) -> anyhow::Result<()> {
        while matches!(act, Act::AwaitCancel) && !ctx.is_cancelled() {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        act.perform(ctx)
    }

    #[function]
    fn note(&mut self, entry: String) -> Vec<String> {
        self.log.get_mut().push(entry);
        self.log.get_mut().clone()
    }

    #[function(execute = "any")]
    fn anywhere(ctx: &Context, act: Option<Act>) -> anyhow::Result<usize> {
        act.map(|act| act.perform(ctx)).transpose().map(|_| ctx.rank())
    }

    /// The ranks of the replica that ran it, and their restart count.
    #[function(execute = "any", over = "dp", retry)]
    fn on_a_replica(ctx: &Context, act: Option<Act>) -> anyhow::Result<(Vec<usize>, usize)> {
        act.map(|act| act.perform(ctx)).transpose()?;
        Ok((ctx.comm().axis("tp").all_gather(&[ctx.rank()])?, ctx.restart_count()))
    }

    /// Each item with the rank that took it. Whoever gets the item that `act` names does that first.
    #[function(dispatch = "balance", collect = "flatten", retry)]
    fn share_out(ctx: &Context, items: Vec<u64>, act: (u64, Act)) -> anyhow::Result<Vec<(u64, usize)>> {
        items.contains(&act.0).then(|| act.1.perform(ctx)).transpose()?;
        Ok(items.into_iter().map(|item| (item, ctx.rank())).collect())
    }

    #[function(dispatch = "balance", chunk = 4)]
    fn chunk_sizes(ctx: &Context, items: Vec<u64>, act: Option<Act>) -> anyhow::Result<usize> {
        act.map(|act| act.perform(ctx)).transpose().map(|_| items.len())
    }

    #[function(dispatch = "slice", collect = "flatten")]
    fn store(ids: Vec<u64>) -> Remote<Rows> {
        Remote::new(Rows::from_iter(ids))
    }

    #[function(dispatch = "slice")]
    fn parts(ids: Vec<u64>) -> Vec<u64> {
        ids
    }

    /// The ids that each rank fetched.
    #[function(dispatch = "slice")]
    fn load(rows: Remote<Rows>) -> Result<Vec<u64>, Error> {
        let rows = rows.fetch().wait()?;
        assert!(rows == Rows::from_iter(rows.ids.clone()), "the cells are not those of the ids");
        Ok(rows.ids)
    }

    /// One piece for each id.
    #[function(dispatch = "balance", chunk = 1, collect = "flatten")]
    fn store_in_pieces(ids: Vec<u64>) -> Remote<Rows> {
        Remote::new(Rows::from_iter(ids))
    }

    /// As `load`, after `act`, and with the error wrapped.
    #[function(collect = "first")]
    fn load_after(ctx: &Context, rows: Remote<Rows>, act: Act) -> anyhow::Result<usize> {
        act.perform(ctx)?;
        Ok(rows.fetch().wait()?.ids.len())
    }

    #[function(execute = "first")]
    fn store_tallies(count: usize) -> Vec<Remote<Tally>> {
        (0..count).map(|_| Remote::whole(tally())).collect()
    }

    #[function(collect = "first")]
    fn count_remotes(remotes: Vec<Remote<Tally>>) -> usize {
        remotes.len()
    }

    #[function(dispatch = "balance", chunk = 1, collect = "flatten")]
    fn add_one_by_one(numbers: Vec<u64>, #[whole] addends: Vec<u64>) -> Vec<u64> {
        numbers.iter().map(|number| number + addends[0]).collect()
    }

    #[function(concurrent)]
    async fn nap(&self, length: std::time::Duration) {
        tokio::time::sleep(length).await;
    }

    #[function(execute = "first")]
    fn store_whole() -> Remote<Rows> {
        Remote::whole(Rows::from_iter([1]))
    }

    #[function(execute = "first")]
    fn store_tally() -> Remote<Tally> {
        Remote::whole(tally())
    }

    /// Keeps `remote` in place of the one that it gives back.
    #[function(collect = "first")]
    async fn swap_remote(&mut self, remote: Option<Remote<Tally>>) -> Result<Option<Remote<Tally>>, Error> {
        futures::future::OptionFuture::from(remote.as_ref().map(Remote::fetch_whole)).await.transpose()?;
        Ok(std::mem::replace(&mut self.remote, remote))
    }

    #[function(collect = "first")]
    fn lives(ctx: &Context) -> usize {
        ctx.restart_count()
    }

    #[function(collect = "sum")]
    fn tallies() -> usize {
        LIVE.load(Ordering::Relaxed)
    }
}

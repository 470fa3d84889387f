//! The worker that is timed.

use std::time::{Duration, Instant};

use rankwise::{Buffer, Context, Error, ReduceOp, Remote, Split, Stream, worker};
use rankwise_tests::processes::cpu_time;
use serde::{Deserialize, Serialize};

#[derive(Default)]
pub struct Subject;

#[derive(Default, Serialize, Deserialize, Split)]
pub struct Columns {
    pub values: Vec<f32>,
    pub labels: Vec<u32>,
}

/// Gives the number of items.
fn read(part: &Remote<Columns>) -> Result<usize, Error> {
    let Columns { values, labels } = part.fetch().wait()?;
    assert!(
        values.last().is_none_or(|value| *value == 1.5) && labels.first().is_none_or(|label| *label == 7)
    );
    Ok(values.len())
}

/// As [`read`].
fn fetch(part: &Remote<Vec<u8>>) -> Result<usize, Error> {
    let bytes = part.fetch().wait()?;
    assert!(bytes.iter().step_by(1 << 20).all(|byte| (1..=3).contains(byte)));
    Ok(bytes.len())
}

fn in_parts<T: Split>(whole: T, parts: usize) -> Vec<T> {
    let len = whole.item_count().unwrap().unwrap();
    whole.cut(&Vec::from_iter((0..parts).map(|part| len * (part + 1) / parts - len * part / parts))).unwrap()
}

fn take_time(items: Vec<Duration>) -> Vec<Duration> {
    // Asleep, so that four ranks can overlap on fewer cores.
    std::thread::sleep(items.iter().sum());
    items
}

#[worker]
impl Subject {
    #[function]
    fn echo(value: u64) -> u64 {
        value
    }

    #[function]
    fn echo_buffer(bytes: Buffer<u8>) -> Buffer<u8> {
        bytes
    }

    #[function]
    fn echo_vec(bytes: Vec<u8>) -> Vec<u8> {
        bytes
    }

    #[function(dispatch = "slice", collect = "flatten")]
    fn double(batch: Buffer<f32>) -> Buffer<f32> {
        batch.iter().map(|value| value * 2.0).collect()
    }

    #[function(dispatch = "slice", collect = "flatten")]
    fn double_vec(batch: Vec<f32>) -> Vec<f32> {
        batch.into_iter().map(|value| value * 2.0).collect()
    }

    #[function(dispatch = "slice", collect = "flatten")]
    fn lengths(words: Vec<String>) -> Vec<usize> {
        words.iter().map(String::len).collect()
    }

    #[function]
    fn touch(bytes: Buffer<u8>) -> u64 {
        bytes.iter().step_by(4096).copied().map(u64::from).sum()
    }

    /// The sorted microseconds of so many calls of another's `echo`.
    #[function(execute = "first")]
    async fn time_echoes(other: SubjectGroup, runs: usize) -> Vec<f64> {
        crate::timings(runs, async || assert_eq!(other.echo(7).await.unwrap(), [7])).await
    }

    /// The same for `echo_buffer`, with so many bytes.
    #[function(execute = "first")]
    async fn time_bulk(other: SubjectGroup, size: usize, runs: usize) -> Vec<f64> {
        let bytes = vec![3; size];
        let echo = async || other.echo_buffer(Buffer::from_slice(&bytes)).await.unwrap();
        assert!(echo().await[0][..] == bytes);
        crate::timings(runs, echo).await
    }

    /// The nanoseconds that one `ctx.metric` takes, in a loop over so many names.
    #[function(execute = "first")]
    fn time_metrics(ctx: &Context, names: usize) -> f64 {
        const VALUES: u32 = 2_000_000;
        let names: Vec<String> = (0..names).map(|number| format!("train/metric_{number}")).collect();
        let start = std::time::Instant::now();
        for (value, name) in (0..VALUES).zip(names.iter().cycle()) {
            ctx.metric(name, value);
        }
        start.elapsed().as_secs_f64() * 1e9 / f64::from(VALUES)
    }

    /// Waits for a call that is behind this one.
    #[function(execute = "first")]
    fn call_itself(own: SubjectGroup) -> Result<(), Error> {
        own.echo(7).wait().map(drop)
    }

    #[function]
    fn pid() -> u32 {
        std::process::id()
    }

    #[function]
    fn sleep(time: Duration) {
        std::thread::sleep(time);
    }

    /// The mean time of one all-reduce.
    #[function(collect = "first")]
    fn all_reduce(ctx: &Context, len: usize, runs: u32) -> Result<Duration, Error> {
        let (comm, mut values) = (ctx.comm(), vec![1.0_f32; len]);
        comm.all_reduce(&mut values, ReduceOp::Sum)?;
        let start = Instant::now();
        (0..runs).try_for_each(|_| comm.all_reduce(&mut values, ReduceOp::Max))?;
        let time = start.elapsed() / runs;
        assert!(values.iter().all(|&value| value == ctx.world_size() as f32));
        Ok(time)
    }

    #[function]
    fn leave_out(ctx: &Context, rank: usize) -> Result<(), Error> {
        if ctx.rank() == rank { Ok(()) } else { ctx.comm().barrier() }
    }

    #[function(dispatch = "slice", collect = "flatten")]
    fn sliced(items: Vec<Duration>) -> Vec<Duration> {
        take_time(items)
    }

    #[function(dispatch = "balance", collect = "flatten")]
    fn balanced(items: Vec<Duration>) -> Vec<Duration> {
        take_time(items)
    }

    #[function(execute = "first")]
    fn count(end: u64) -> impl Stream<Item = u64> {
        futures::stream::iter(0..end)
    }

    #[function(collect = "flatten")]
    fn keep(ctx: &Context, len: usize) -> Remote<Vec<u8>> {
        Remote::new(vec![ctx.rank() as u8 + 1; len])
    }

    #[function(dispatch = "slice", collect = "sum")]
    fn fetch_slice(part: Remote<Vec<u8>>) -> Result<usize, Error> {
        fetch(&part)
    }

    #[function(dispatch = "balance", collect = "sum")]
    fn fetch_chunk(part: Remote<Vec<u8>>) -> Result<usize, Error> {
        fetch(&part)
    }

    /// Fetches so many parts, one after another.
    #[function(execute = "first")]
    fn fetch_in_parts(whole: Remote<Vec<u8>>, parts: usize) -> Result<usize, Error> {
        in_parts(whole, parts).iter().map(fetch).sum()
    }

    #[function(collect = "flatten")]
    fn keep_columns(len: usize) -> Remote<Columns> {
        Remote::new(Columns { values: vec![1.5; len], labels: vec![7; len] })
    }

    /// Fetches so many parts, one after another.
    #[function(execute = "first")]
    fn read_in_parts(whole: Remote<Columns>, parts: usize) -> Result<usize, Error> {
        in_parts(whole, parts).iter().map(read).sum()
    }

    #[function(dispatch = "slice", collect = "sum")]
    fn read_slice(part: Remote<Columns>) -> Result<usize, Error> {
        read(&part)
    }

    #[function(dispatch = "balance", collect = "sum")]
    fn read_chunk(part: Remote<Columns>) -> Result<usize, Error> {
        read(&part)
    }

    #[function]
    fn echo_floats(values: Vec<f32>) -> Vec<f32> {
        values
    }

    #[function]
    fn echo_columns(columns: Columns) -> Columns {
        columns
    }

    /// The CPU time that this process takes for a barrier.
    #[function]
    fn cost_of_barrier(ctx: &Context) -> Result<Duration, Error> {
        let before = cpu_time(&[std::process::id()]);
        ctx.comm().barrier().map(|()| cpu_time(&[std::process::id()]) - before)
    }

    #[function(dispatch = "slice", collect = "sum")]
    fn add(bytes: Remote<Vec<u8>>) -> Result<u64, Error> {
        Ok(bytes.fetch().wait()?.into_iter().map(u64::from).sum())
    }
}

#[worker(python = "echo.Echo")]
trait Echo {
    #[function]
    fn echo(&self, value: u64) -> u64;

    #[function]
    fn echo_buffer(&self, bytes: Buffer<u8>) -> Buffer<u8>;
}

//! A worker that reports on itself and misbehaves on request.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use rankwise::{Context, ReduceOp, Stream, worker};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use crate::gpu::{Among, GpuAct};
use crate::{PATIENCE, eventually, processes};

/// Something for a rank to do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Act {
    /// Prints a line, and exits with this status.
    Exit(i32),
    /// Prints a line, and gets SIGKILL.
    Kill,
    /// Gets SIGSEGV.
    Crash,
    /// Gets SIGSTOP.
    Freeze,
    /// Panics.
    Panic,
    /// Returns an error with a cause.
    Fail,
    /// Blocks for longer than any test runs.
    Hang,
    /// Keeps a core busy.
    Spin(Duration),
    /// Sleeps.
    Sleep(Duration),
    /// Waits until the call is cancelled.
    AwaitCancel,
    /// Waits until this file exists.
    Await(PathBuf),
    /// Makes this file, with the rank's number as its extension.
    Touch(PathBuf),
    /// Prints so many MiB, with or without line ends.
    Flood(usize, bool),
    /// Starts a process that leaves its session, forks again and ignores SIGTERM, and writes its id to this file.
    Daemonize(PathBuf),
    /// Starts this shell code, and does not wait for it.
    Shell(String),
    /// Prints this text, so many times.
    Print(String, usize),
    /// Records each of these values under this name, plus the rank's number.
    Record(String, Vec<f64>),
    /// Sends this rank so many messages of 16 MiB.
    SendBulk(usize, usize),
    /// Takes so many of those from this rank.
    ReceiveBulk(usize, usize),
    /// Sums so many floats over all ranks, and checks the result.
    Reduce(usize),
    /// As `Reduce`, on integers.
    ReduceIntegers(usize),
    /// Sums so many `bf16`s whose sum depends on their order, and checks every bit.
    ReduceInOrder(usize),
    /// Gathers and broadcasts texts of this length, and checks them.
    ShareValues(usize),
    /// Enters a barrier.
    Barrier,
    /// Waits for a number from this rank.
    Receive(usize),
    /// Broadcasts from the first role's rank 0 to both roles, and checks the result.
    Across(String, String),
    /// Meets another role, does the act, and then enters a barrier with it.
    Within(String, String, Box<Act>),
    /// Asks for NCCL, over the group or over two roles.
    Nccl(Option<(String, String)>),
    /// Uses NCCL.
    Gpu(Among, GpuAct),
    /// Does the inner act, and writes its error to this file, with the rank's number as its extension.
    KeepError(PathBuf, Box<Act>),
    /// Checks every collective against a reference, with this seed and length.
    Exercise(u64, usize),
    /// Does the first act on this rank, and the second on the others.
    Except(usize, Box<Act>, Box<Act>),
    /// Does the inner act on this rank only.
    On(usize, Box<Act>),
    /// Does the inner act only at this restart count.
    InLife(usize, Box<Act>),
    /// Does the inner act on a thread of its own, and waits for that.
    InThread(Box<Act>),
    /// Does these in turn.
    All(Vec<Act>),
}

impl Act {
    /// Limits it to one rank.
    pub fn on(self, rank: usize) -> Self {
        Self::On(rank, Box::new(self))
    }

    /// Has one rank do `instead`.
    pub fn except(self, rank: usize, instead: Self) -> Self {
        Self::Except(rank, Box::new(instead), Box::new(self))
    }

    /// Follows it with `next`.
    pub fn then(self, next: Self) -> Self {
        Self::All(vec![self, next])
    }

    /// Does it.
    ///
    /// # Errors
    /// When that is the act.
    pub fn perform(&self, ctx: &Context) -> anyhow::Result<()> {
        let end_with = |signal| {
            eprintln!("last words of rank {}", ctx.rank());
            processes::signal(std::process::id(), signal);
        };
        match self {
            Self::Exit(status) => {
                print!("last words of rank {}", ctx.rank());
                std::process::exit(*status)
            }
            Self::Kill => end_with(Signal::KILL),
            // Rust's own handler swallows one that is not a stack overflow, and then steps aside.
            Self::Crash => (0..1000).for_each(|_| {
                end_with(Signal::SEGV);
                std::thread::sleep(Duration::from_millis(20));
            }),
            Self::Freeze => {
                end_with(Signal::STOP);
                // The signal may reach another thread first.
                std::thread::sleep(10 * PATIENCE);
            }
            Self::Panic => panic!("on purpose"),
            Self::Fail => {
                println!("about to fail");
                return Err(std::io::Error::other("the disk is full")).context("saving failed");
            }
            Self::Hang => std::thread::sleep(10 * PATIENCE),
            Self::Spin(length) => {
                let start = Instant::now();
                while start.elapsed() < *length {}
            }
            Self::Sleep(length) => std::thread::sleep(*length),
            Self::AwaitCancel => eventually("the call is cancelled", || ctx.is_cancelled()),
            Self::Await(path) => eventually("the file exists", || path.exists()),
            Self::Touch(path) => std::fs::write(path.with_extension(ctx.rank().to_string()), "")?,
            Self::Flood(mebibytes, line_ends) => {
                let piece = [&[b'x'; 1023][..], if *line_ends { b"\n" } else { b"x" }].concat().repeat(64);
                (0..mebibytes * 16).try_for_each(|_| std::io::stdout().write_all(&piece))?;
            }
            Self::Daemonize(path) => {
                let script = "trap '' TERM; sleep 600 & echo $! >\"$0\"";
                Command::new("setsid").args(["sh", "-c", script]).arg(path).stdin(Stdio::null()).status()?;
            }
            Self::Shell(code) => drop(Command::new("sh").args(["-c", code]).stdin(Stdio::null()).spawn()?),
            Self::Print(text, count) => {
                std::io::stdout().write_all(text.repeat(*count).as_bytes())?;
                std::io::stdout().flush()?;
            }
            Self::Record(name, values) => {
                values.iter().for_each(|value| ctx.metric(name, value + ctx.rank() as f64))
            }
            Self::SendBulk(to, count) => {
                (0..*count).try_for_each(|number| ctx.comm().send(&vec![number as u8; 16 << 20], *to))?
            }
            Self::ReceiveBulk(from, count) => {
                let mut message = vec![0_u8; 16 << 20];
                for number in 0..*count {
                    ctx.comm().recv(&mut message, *from)?;
                    assert_eq!(message[message.len() - 1], number as u8);
                }
            }
            Self::Reduce(len) => {
                let mut values = vec![1.0_f32; *len];
                ctx.comm().all_reduce(&mut values, ReduceOp::Sum)?;
                assert!(values.iter().all(|&sum| sum == ctx.world_size() as f32));
            }
            Self::ReduceIntegers(len) => ctx.comm().all_reduce(&mut vec![1_i32; *len], ReduceOp::Sum)?,
            Self::ReduceInOrder(len) => crate::reference::reduce_in_order(&ctx.comm(), *len)?,
            Self::ShareValues(len) => crate::reference::share_values(&ctx.comm(), *len)?,
            Self::Barrier => ctx.comm().barrier()?,
            Self::Receive(from) => ctx.comm().recv(&mut [0_u8], *from)?,
            Self::Across(first, second) => {
                let both = ctx.comm().across(first, second)?;
                let mut weights = vec![both.rank() + 7; 50_000];
                both.broadcast(&mut weights, 0)?;
                assert!(weights.iter().all(|&weight| weight == 7));
                assert_eq!(both.all_gather(&[both.rank()])?, Vec::from_iter(0..both.size()));
            }
            Self::Within(first, second, act) => {
                let both = ctx.comm().across(first, second)?;
                act.perform(ctx)?;
                both.barrier()?;
            }
            Self::Nccl(None) => drop(ctx.nccl()?),
            Self::Nccl(Some((first, second))) => drop(ctx.comm().across(first, second)?.nccl()?),
            Self::Gpu(among, act) => act.perform(among, ctx)?,
            Self::KeepError(path, act) => {
                if let Err(error) = act.perform(ctx) {
                    std::fs::write(path.with_extension(ctx.rank().to_string()), error.to_string())?;
                    return Err(error);
                }
            }
            Self::Exercise(seed, len) => crate::reference::exercise(&ctx.comm(), *seed, *len)?,
            Self::Except(rank, its, others) => if *rank == ctx.rank() { its } else { others }.perform(ctx)?,
            Self::On(rank, act) if *rank == ctx.rank() => act.perform(ctx)?,
            Self::InLife(life, act) if *life == ctx.restart_count() => act.perform(ctx)?,
            Self::On(..) | Self::InLife(..) => {}
            Self::InThread(act) => {
                std::thread::scope(|scope| scope.spawn(|| act.perform(ctx)).join().unwrap())?
            }
            Self::All(acts) => acts.iter().try_for_each(|act| act.perform(ctx))?,
        }
        Ok(())
    }
}

/// What a rank knows about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Facts {
    pub pid: u32,
    pub agent: u32,
    pub rank: usize,
    pub local_rank: usize,
    pub node_rank: usize,
    pub restart_count: usize,
    pub device_index: Option<usize>,
    pub seeds: (u64, u64),
    pub driver_args: Vec<String>,
    pub env: BTreeMap<String, String>,
}

/// The worker.
pub struct Probe {
    ctx: Context,
    log: Vec<u64>,
    on_drop: Option<Act>,
    on_snapshot: Option<Act>,
}

#[worker]
impl Probe {
    fn new(ctx: &Context, on_build: Option<Act>) -> anyhow::Result<Self> {
        on_build.map(|act| act.perform(ctx)).transpose()?;
        Ok(Self { ctx: ctx.clone(), log: Vec::new(), on_drop: None, on_snapshot: None })
    }

    #[function]
    fn facts(ctx: &Context) -> Facts {
        Facts {
            pid: std::process::id(),
            agent: std::os::unix::process::parent_id(),
            rank: ctx.rank(),
            local_rank: ctx.local_rank(),
            node_rank: ctx.node_rank(),
            restart_count: ctx.restart_count(),
            device_index: ctx.device_index(),
            seeds: (ctx.seed(), ctx.rank_seed()),
            driver_args: ctx.driver_args().to_vec(),
            env: std::env::vars_os()
                .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
                .collect(),
        }
    }

    #[function(collect = "first")]
    fn act(ctx: &Context, act: Act) -> anyhow::Result<()> {
        act.perform(ctx)
    }

    /// Does the first act in the context that `new` was given, and the second in the call's.
    #[function(collect = "first")]
    fn act_twice(&self, ctx: &Context, first: Act, second: Act) -> anyhow::Result<()> {
        first.perform(&self.ctx).and_then(|()| second.perform(ctx))
    }

    /// Gives an item after each act.
    #[function(collect = "first")]
    fn act_in_turn(ctx: &Context, acts: Vec<Act>) -> impl Stream<Item = anyhow::Result<()>> {
        futures::stream::iter(acts.into_iter().map(|act| act.perform(ctx)))
    }

    /// Gives the restart count of the try that succeeded.
    #[function(collect = "first", retry)]
    fn act_again(ctx: &Context, act: Act) -> anyhow::Result<usize> {
        act.perform(ctx).map(|()| ctx.restart_count())
    }

    /// Appends to the rank's log, and gives the log's length.
    #[function]
    fn note(&mut self, ctx: &Context, entry: u64, before: Option<Act>) -> anyhow::Result<usize> {
        before.map(|act| act.perform(ctx)).transpose()?;
        self.log.push(entry);
        Ok(self.log.len())
    }

    #[function]
    fn log(&self) -> Vec<u64> {
        self.log.clone()
    }

    #[function(collect = "first")]
    fn arrange(&mut self, on_drop: Option<Act>, on_snapshot: Option<Act>) {
        (self.on_drop, self.on_snapshot) = (on_drop, on_snapshot);
    }

    /// Gives a text of `len` bytes, whatever it got.
    #[function(collect = "first")]
    fn exchange(_text: String, len: usize) -> String {
        "y".repeat(len)
    }

    #[function(collect = "first")]
    fn echo(number: u64) -> u64 {
        number
    }

    #[snapshot]
    fn save(&self, ctx: &Context) -> anyhow::Result<(usize, Vec<u64>)> {
        self.on_snapshot.as_ref().map(|act| act.perform(ctx)).transpose()?;
        Ok((ctx.rank(), self.log.clone()))
    }

    #[restore]
    fn load(&mut self, ctx: &Context, (rank, log): (usize, Vec<u64>)) {
        assert_eq!(rank, ctx.rank(), "each rank gets its own state back");
        self.log = log;
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        if let Some(act) = self.on_drop.take() {
            let _ = act.perform(&self.ctx);
        }
    }
}

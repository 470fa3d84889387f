//! A worker that calls other workers.

use std::sync::Mutex;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt};
use rankwise::{Buffer, Context, Error, ErrorKind, Pending, Remote, Split, Stream, worker};
use serde::{Deserialize, Serialize};

use crate::assert_says;
use crate::drills::{cargo, until};
use crate::probe::{Act, ProbeGroup};
use crate::server::{Cargo, Rows, ServerGroup, Tally};

/// One call in a chain.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hop {
    /// Whom to call.
    pub agent: AgentGroup,
    /// All its ranks if absent.
    pub rank: Option<usize>,
}

/// What a caller does before and after it gives way.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Waiting {
    Awaits,
    Blocks,
}

/// The worker.
pub struct Agent {
    probe: Option<ProbeGroup>,
    started: Vec<Pending<Vec<()>>>,
    unread: Option<Pending<String>>,
}

#[worker]
impl Agent {
    fn new(probe: Option<ProbeGroup>) -> Result<Self, Error> {
        probe.as_ref().map(|probe| probe.echo(1).wait()).transpose()?;
        Ok(Self { probe, started: Vec::new(), unread: None })
    }

    /// Calls the first of `hops` with the rest. The last does `act`.
    #[function]
    fn pass(ctx: &Context, mut hops: Vec<Hop>, act: Act) -> anyhow::Result<()> {
        if hops.is_empty() {
            return act.perform(ctx);
        }
        let Hop { agent, rank } = hops.remove(0);
        let call = agent.pass(hops, act);
        rank.into_iter().fold(call, rankwise::Call::on_rank).wait()?;
        Ok(())
    }

    /// Rank 0 calls rank 1, which waits for it in a barrier.
    #[function]
    fn call_before_barrier(ctx: &Context, own: AgentGroup) -> Result<(), Error> {
        if ctx.rank() == 0 {
            own.pass(Vec::new(), Act::All(Vec::new())).on_rank(1).wait()?;
        }
        ctx.comm().barrier()
    }

    /// Calls itself on rank 0, so many levels deep.
    #[function(execute = "first", concurrent = 4)]
    async fn recurse(&self, own: AgentGroup, depth: usize, waiting: Waiting) -> Result<usize, Error> {
        let Some(below) = depth.checked_sub(1) else { return Ok(0) };
        let call = own.recurse(own.clone(), below, waiting);
        Ok(1 + if let Waiting::Blocks = waiting { call.wait() } else { call.await }?)
    }

    /// Starts a call of its own rank, looks at it once, and goes on for `length` without waiting for it.
    #[function(execute = "first")]
    async fn start_own(&mut self, own: AgentGroup, length: Duration) {
        let mut started = own.pass(Vec::new(), Act::All(Vec::new())).on_rank(0).start().await;
        assert!((&mut started).now_or_never().is_none());
        self.started.push(started);
        tokio::time::sleep(length).await;
    }

    #[function(execute = "first")]
    fn finish_own(&mut self) -> Result<usize, Error> {
        self.started.drain(..).map(|call| Ok(call.wait()?.len())).sum()
    }

    /// Starts a call with a result of `len` bytes.
    #[function(execute = "first")]
    async fn ask_for_text(&mut self, probe: ProbeGroup, len: usize) {
        self.unread = Some(probe.exchange(String::new(), len).start().await);
    }

    /// Gives the length of that result.
    #[function(execute = "first")]
    fn read_text(&mut self) -> Result<usize, Error> {
        Ok(self.unread.take().expect("a call").wait()?.len())
    }

    /// Makes so many calls at once, each with an argument of `len` bytes.
    #[function(execute = "first")]
    async fn send_texts(probe: ProbeGroup, count: usize, len: usize, timeout: Duration) -> Result<(), Error> {
        let calls = (0..count).map(|_| probe.exchange("x".repeat(len), 0).timeout(timeout));
        futures::future::try_join_all(calls).await.map(drop)
    }

    /// Notes `entry` with the probe that it was built with. Gives the lengths, or the kind of the error.
    #[function]
    fn note(&self, entry: u64, before: Option<Act>) -> Result<Outcome, Error> {
        Ok(Outcome(
            self.probe.as_ref().expect("a probe").note(entry, before).wait().map_err(|error| error.kind()),
        ))
    }

    /// Each rank starts `count` notes before it waits for any.
    #[function]
    async fn note_many(&self, ctx: &Context, count: u64) -> Result<(), Error> {
        let (probe, mut started) = (self.probe.as_ref().expect("a probe"), Vec::new());
        for number in 0..count {
            started.push(probe.note(ctx.rank() as u64 * count + number, None).start().await);
        }
        futures::future::try_join_all(started).await.map(drop)
    }

    /// Has the server do `act` with an argument of `size` bytes, and does `then` without waiting.
    #[function(execute = "first")]
    async fn send_and_go_on(
        ctx: &Context,
        server: ServerGroup,
        size: usize,
        then: Act,
    ) -> anyhow::Result<()> {
        let _sent = server.keep_buffers(Some(vec![vec![7; size].into()])).start().await;
        then.perform(ctx)
    }

    /// Sends `size` bytes to each rank of the server, and gets as many back.
    #[function(execute = "first")]
    fn haul(server: ServerGroup, size: usize) -> Result<(), Error> {
        let count = size / 4 * server.world_size();
        let (scaled, _) = server.scale(vec![1.0; count].into(), vec![0.0; count], vec![2.0]).wait()?;
        assert!(scaled.len() == count && scaled.iter().all(|&value| value == 2.0));
        let mut pieces = server.pour(size).wait()?;
        assert_eq!(pieces.wait_next().expect("an item")?.len(), size);
        Ok(())
    }

    /// Makes sliced calls until it is cancelled. Gives an item whenever the server has another size.
    #[function(execute = "first")]
    fn watch_size(ctx: &Context, server: ServerGroup) -> impl Stream<Item = Result<usize, Error>> {
        let mut size = 0;
        futures::stream::iter(std::iter::from_fn(move || {
            while !ctx.is_cancelled() {
                let ids = Vec::from_iter(0..12);
                let parts = match server.parts(ids.clone()).wait() {
                    Ok(parts) => parts,
                    Err(error) => return Some(Err(error)),
                };
                assert_eq!(parts.concat(), ids);
                if std::mem::replace(&mut size, parts.len()) != size {
                    return Some(Ok(size));
                }
            }
            None
        }))
    }

    #[function(execute = "first")]
    fn give_back(server: ServerGroup) -> (ServerGroup, usize) {
        (server.clone(), server.world_size())
    }

    #[function(execute = "first")]
    async fn stop_another(server: ServerGroup) -> Result<(), Error> {
        server.stop().await
    }

    /// Makes every kind of call, and panics at a wrong result. `three` has 3 ranks, and `mesh` 2 replicas of 2.
    #[function(execute = "first")]
    async fn try_every_call(three: ServerGroup, mesh: ServerGroup) -> Result<(), Error> {
        values(&three).await?;
        choices(&three, &mesh).await?;
        streams(&three).await
    }

    /// Passes references on, its own too, and gives back one that came from `server`.
    #[function(execute = "first")]
    async fn try_remotes(server: ServerGroup, given: Remote<Rows>) -> Result<Remote<Tally>, Error> {
        let ids = Vec::from_iter(0..100);
        assert_eq!(server.load(given).await?.concat(), [1, 2, 3]);
        let stored = server.store(ids.clone()).await?;
        assert!(stored.fetch().await? == Rows::from_iter(ids.clone()));
        assert_eq!(server.load(stored).await?, ids.clone().cut(&[34, 33, 33]).expect("sizes"));
        let own = Remote::new(Rows::from_iter(ids.clone()));
        assert_eq!(server.load(own).await?.concat(), ids);
        drop(server.store_tally().await?);
        server.store_tally().await
    }
}

/// A result that is no failure of the function that gives it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome(pub Result<Vec<usize>, ErrorKind>);

async fn values(server: &ServerGroup) -> Result<(), Error> {
    let mut rng = fastrand::Rng::with_seed(7);
    for sent in (0..15).map(|_| cargo(&mut rng, 2)).chain([Cargo::Bytes(vec![9; 1 << 20].into())]) {
        assert!(server.echo(sent.clone(), None).await? == sent);
    }
    for len in [0, 2, 1000, 200_001] {
        let values: Vec<f32> = (0..len).map(|at| at as f32).collect();
        let (scaled, plain) = server.scale(Buffer::from_slice(&values), values.clone(), vec![3.0]).await?;
        assert!(plain == values && scaled.iter().copied().eq(values.iter().map(|value| value * 3.0)));
    }
    assert_eq!(server.weigh(vec![1; 300_000].into()).await?, [300_000; 3]);
    let unequal = server.scale(vec![1.0].into(), Vec::new(), Vec::new()).await.unwrap_err();
    assert_eq!((unequal.kind(), unequal.function()), (ErrorKind::Argument, Some("Server::scale")));
    Ok(())
}

async fn choices(three: &ServerGroup, mesh: &ServerGroup) -> Result<(), Error> {
    assert_eq!(three.anywhere(None).on_rank(2).await?, 2);
    assert_says!(three.anywhere(None).on_rank(3).await.unwrap_err(), "there is no rank 3");
    let replicas = [mesh.on_a_replica(None).await?.0, mesh.on_a_replica(None).await?.0];
    assert!(replicas.contains(&vec![0, 1]) && replicas.contains(&vec![2, 3]), "{replicas:?}");

    let reported = std::sync::Arc::new(Mutex::new(Vec::new()));
    let report = reported.clone();
    let call = three.chunk_sizes((0..10).collect(), None);
    assert_eq!(
        call.progress(move |done, total| report.lock().unwrap().push((done, total))).await?,
        [4, 4, 2]
    );
    let reported = reported.lock().unwrap().clone();
    assert_eq!((reported.len(), reported[2]), (3, (10, 10)));
    for whole in [1, 50_000] {
        assert!(three.add_one_by_one((0..40).collect(), vec![1; whole]).await?.into_iter().eq(1..=40));
    }

    let late = three
        .anywhere(Some(Act::AwaitCancel))
        .on_rank(1)
        .timeout(Duration::from_millis(50))
        .await
        .unwrap_err();
    assert_eq!((late.kind(), late.group(), late.rank()), (ErrorKind::Timeout, Some("three"), Some(1)));
    drop(three.anywhere(Some(Act::AwaitCancel)).on_rank(0).start().await);
    three.tallies().await.map(drop)
}

async fn streams(server: &ServerGroup) -> Result<(), Error> {
    let items: Vec<(usize, u64)> = server.count(3000, None, None).await?.try_collect().await?;
    for rank in 0..3 {
        assert!(items.iter().filter(|item| item.0 == rank).map(|item| item.1).eq(0..3000));
    }
    assert_says!(server.pour(0).await.unwrap_err(), "pieces must have a size");
    for (size, window) in [(8, 1024), (1 << 20, 2)] {
        let mut pieces = server.pour(size).await?;
        until("the window is full", async || server.produced().await.unwrap()[0] >= window).await;
        for _ in 0..4 * window {
            assert_eq!(pieces.next().await.expect("an item")?.len(), size);
        }
        for _ in 0..100 {
            assert!(server.produced().await?[0] <= 7 * window + 1);
        }
        drop(pieces);
        server.note("ended".into()).await?;
    }
    let mut items: Vec<_> =
        server.count(u64::MAX, None, Some((50, Act::Fail))).on_rank(2).await?.collect().await;
    let error = items.pop().expect("an error").unwrap_err();
    assert_eq!((items.len(), error.kind(), error.rank()), (50, ErrorKind::Method, Some(2)));
    Ok(())
}

//! Checks of calls from workers, which must hold both within a machine and between hosts. Each panics if it fails.

use std::time::Duration;

use rankwise::{Cluster, Error, ErrorKind, testing};
use serde::{Deserialize, Serialize};

use crate::agent::{AgentGroup, Hop, Outcome, Waiting};
use crate::assert_says;
use crate::drills::until;
use crate::probe::{Act, ProbeGroup};
use crate::server::ServerGroup;

/// The groups that the drills need.
pub const CONFIG: &str = "device_groups:
  three: {device: CPU, ranks: 3, workers: three, max_restarts: 5}
  two: {device: CPU, ranks: 2, workers: two, max_restarts: 5}
  mesh: {device: CPU, ranks: 4, workers: mesh, mesh: {dp: 2, tp: 2}, restart: replica}";

/// One check.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum CallDrill {
    EveryCall,
    Remotes,
    Order,
    Blame,
    Restarts,
    Cancellation,
    Circles,
    Resizes,
    Bulk,
}

impl CallDrill {
    #[allow(missing_docs)]
    pub const ALL: [Self; 9] = [
        Self::EveryCall,
        Self::Remotes,
        Self::Order,
        Self::Blame,
        Self::Restarts,
        Self::Cancellation,
        Self::Circles,
        Self::Resizes,
        Self::Bulk,
    ];

    /// Runs it on a cluster made from [`CONFIG`].
    ///
    /// # Errors
    /// When a call fails that should not.
    pub async fn run(self, cluster: &Cluster) -> Result<(), Error> {
        let probe = ProbeGroup::spawn_in(cluster, "three", None).await?;
        let server = ServerGroup::spawn_in(cluster, "three").await?;
        let agent = AgentGroup::spawn_in(cluster, "two", Some(probe.clone())).await?;
        match self {
            Self::EveryCall => {
                let mesh = ServerGroup::spawn_in(cluster, "mesh").await?;
                agent.try_every_call(server.clone(), mesh.clone()).await?;
                mesh.stop().await
            }
            Self::Remotes => remotes(&agent, &server).await,
            Self::Order => order(&agent, &probe).await,
            Self::Blame => blame(cluster, &agent).await,
            Self::Restarts => restarts(&agent, &probe).await,
            Self::Cancellation => cancellation(cluster, &agent, &server).await,
            Self::Circles => circles(cluster, &agent).await,
            Self::Resizes => resizes(cluster, &agent).await,
            Self::Bulk => bulk(cluster, &agent).await,
        }?;
        agent.stop().await?;
        server.stop().await?;
        probe.stop().await
    }
}

fn hop(agent: &AgentGroup, rank: usize) -> Hop {
    Hop { agent: agent.clone(), rank: Some(rank) }
}

fn nothing() -> Act {
    Act::All(Vec::new())
}

fn blamed(error: &Error) -> (ErrorKind, Option<&str>, Option<usize>) {
    (error.kind(), error.group(), error.rank())
}

async fn remotes(agent: &AgentGroup, server: &ServerGroup) -> Result<(), Error> {
    let kept = agent.try_remotes(server.clone(), server.store(vec![1, 2, 3]).await?).await?;
    until("one value is left", async || server.tallies().await.unwrap() == 1).await;
    kept.fetch_whole().await?;
    drop(kept);
    until("it is freed", async || server.tallies().await.unwrap() == 0).await;
    Ok(())
}

async fn order(agent: &AgentGroup, probe: &ProbeGroup) -> Result<(), Error> {
    let of_workers = agent.note_many(300).start().await;
    futures::future::try_join_all((600..900).map(|entry| probe.note(entry, None))).await?;
    of_workers.await?;
    let logs = probe.log().await?;
    assert!(logs.iter().all(|log| *log == logs[0]), "the ranks differ in their order");
    for caller in 0..3 {
        assert!(
            logs[0]
                .iter()
                .copied()
                .filter(|entry| entry / 300 == caller)
                .eq(caller * 300..caller * 300 + 300)
        );
    }
    Ok(())
}

async fn blame(cluster: &Cluster, agent: &AgentGroup) -> Result<(), Error> {
    let inner = AgentGroup::spawn_in(cluster, "three", None).await?;
    let chain = |act| agent.pass(vec![hop(&inner, 0), hop(&inner, 2)], act).on_rank(1);
    let failed = chain(Act::Fail).await.unwrap_err();
    assert_eq!(blamed(&failed), (ErrorKind::Method, Some("three"), Some(2)));
    assert_says!(failed, "the disk is full", "about to fail", "failed the call on rank 1 of group `two`");
    assert_eq!(blamed(&chain(Act::Panic).await.unwrap_err()), (ErrorKind::Panic, Some("three"), Some(2)));

    let folder = tempfile::tempdir().unwrap();
    let (here, go) = (folder.path().join("here"), folder.path().join("go"));
    let mut limit = Duration::from_millis(300);
    let late = loop {
        let late =
            chain(Act::Touch(here.clone()).then(Act::Await(go.clone()))).timeout(limit).await.unwrap_err();
        // On a slow machine the limit can run out before the last call is made.
        if late.rank() == Some(2) || here.with_extension("2").exists() && limit > Duration::from_secs(5) {
            break late;
        }
        std::fs::write(&go, "").unwrap();
        inner.pass(Vec::new(), nothing()).await?;
        std::fs::remove_file(&go).unwrap();
        limit *= 2;
    };
    assert_eq!(blamed(&late), (ErrorKind::Timeout, Some("three"), Some(2)), "{late}");
    std::fs::write(&go, "").unwrap();

    let lost = agent.pass(vec![hop(&inner, 2)], Act::Kill).on_rank(0).await.unwrap_err();
    assert_eq!(blamed(&lost), (ErrorKind::WorkerLost, Some("three"), Some(2)));
    assert_says!(lost, "SIGKILL", "last words of rank 2");
    inner.stop().await
}

async fn restarts(agent: &AgentGroup, probe: &ProbeGroup) -> Result<(), Error> {
    let note = async |rank, act| Ok::<_, Error>(agent.note(1, act).on_rank(rank).await?.remove(0));
    assert_eq!(note(0, None).await?, Outcome(Ok(vec![1; 3])));
    // Each caller hears of a restart once, whatever the others have heard.
    assert_eq!(note(0, Some(Act::Kill.on(1))).await?, Outcome(Err(ErrorKind::WorkerLost)));
    assert_eq!(note(0, None).await?, Outcome(Ok(vec![1; 3])));
    assert_eq!(note(1, None).await?, Outcome(Err(ErrorKind::Restarted)));
    assert_eq!(note(1, None).await?, Outcome(Ok(vec![2; 3])));
    assert_eq!(probe.log().await.unwrap_err().kind(), ErrorKind::Restarted);

    assert_eq!(agent.pass(Vec::new(), Act::Kill.on(0)).await.unwrap_err().kind(), ErrorKind::WorkerLost);
    assert_eq!(note(0, None).await?, Outcome(Ok(vec![3; 3])));
    Ok(())
}

async fn cancellation(cluster: &Cluster, agent: &AgentGroup, server: &ServerGroup) -> Result<(), Error> {
    let inner = AgentGroup::spawn_in(cluster, "three", None).await?;
    let folder = tempfile::tempdir().unwrap();
    let exists = async |name: &str| until(name, async || folder.path().join(name).exists()).await;
    let touch = |name: &str| Act::Touch(folder.path().join(name));
    let waiting = |name: &str| {
        let act = touch(name).then(Act::AwaitCancel).then(touch(&format!("{name}-cancelled")));
        agent.pass(vec![hop(&inner, 0), hop(&inner, 1)], act).on_rank(0)
    };
    let call = waiting("dropped").start().await;
    exists("dropped.1").await;
    drop(call);
    exists("dropped-cancelled.1").await;

    let call = waiting("killed").start().await;
    exists("killed.1").await;
    testing::kill(agent, 0).await?;
    exists("killed-cancelled.1").await;
    assert_eq!(blamed(&call.await.unwrap_err()), (ErrorKind::WorkerLost, Some("two"), Some(0)));

    // The new processes' constructors call the group that is about to be busy.
    agent.pass(Vec::new(), nothing()).await?;

    // Rank 2 comes to the call only when its caller, which has the argument, is dead.
    let busy = inner.pass(Vec::new(), Act::Await(folder.path().join("go")).on(2)).start().await;
    let dead = agent.send_and_go_on(server.clone(), 1 << 20, Act::Kill).await.unwrap_err();
    assert_eq!(dead.kind(), ErrorKind::WorkerLost);
    std::fs::write(folder.path().join("go"), "").unwrap();
    busy.await?;
    assert_eq!(server.keep_buffers(Some(Vec::new())).await?, [[(7, 7)]; 3]);
    inner.stop().await
}

async fn circles(cluster: &Cluster, agent: &AgentGroup) -> Result<(), Error> {
    let other = AgentGroup::spawn_in(cluster, "three", None).await?;
    let round = agent.pass(vec![hop(&other, 2), hop(agent, 1)], nothing()).on_rank(1).await.unwrap_err();
    assert_eq!(round.kind(), ErrorKind::Deadlock);
    assert_says!(
        round,
        "`Agent::pass` on rank 1 of group `two` waits for its call of `Agent::pass` on rank 2 of group `three`",
        "`Agent::pass` on rank 2 of group `three` waits for its call of `Agent::pass` on rank 1 of group `two`",
        "`Agent::pass` on rank 1 of group `two` is behind `Agent::pass` on rank 1 of group `two`",
    );
    assert_says!(agent.call_before_barrier(agent.clone()).await.unwrap_err(), "waits in a collective for");

    assert_eq!(agent.recurse(agent.clone(), 3, Waiting::Awaits).await?, 3);
    assert_says!(
        agent.recurse(agent.clone(), 4, Waiting::Awaits).await.unwrap_err(),
        "in the queue of group `two`"
    );
    assert_says!(
        agent.recurse(agent.clone(), 1, Waiting::Blocks).await.unwrap_err(),
        "has its thread blocked by"
    );

    // Neither a long wait nor a call that nobody waits for is a circle.
    let long = Duration::from_millis(2100);
    let slow = other.pass(vec![hop(&other, 1)], Act::Sleep(long)).on_rank(0).start().await;
    agent.start_own(agent.clone(), long).await?;
    assert_eq!(agent.finish_own().await?, 1);
    slow.await?;
    other.stop().await
}

async fn resizes(cluster: &Cluster, agent: &AgentGroup) -> Result<(), Error> {
    let server = ServerGroup::spawn_in(cluster, "mesh").await?;
    let mut sizes = agent.watch_size(server.clone()).await?;
    assert_eq!(sizes.next().await.expect("an item")?, 4);
    for size in [2, 6, 4] {
        cluster.resize("mesh", size).await?;
        assert_eq!(sizes.next().await.expect("an item")?, size);
    }
    drop(sizes);
    server.stop().await
}

async fn bulk(cluster: &Cluster, agent: &AgentGroup) -> Result<(), Error> {
    let probe = ProbeGroup::spawn_in(cluster, "mesh", None).await?;
    // More than the window holds.
    agent.send_texts(probe.clone(), 5, 17 << 20, crate::PATIENCE).await?;

    testing::freeze(&probe, 3).await?;
    let late = agent.send_texts(probe.clone(), 1, 1 << 20, Duration::from_secs(3)).await.unwrap_err();
    assert_eq!(blamed(&late), (ErrorKind::Timeout, Some("mesh"), Some(3)), "{late}");
    testing::thaw(&probe, 3).await?;

    // The callee's processes have ended by the time that its caller looks.
    agent.ask_for_text(probe.clone(), 4 << 20).await?;
    probe.stop().await?;
    assert_eq!(agent.read_text().await?, 4 << 20);
    Ok(())
}

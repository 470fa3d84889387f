//! The main thread, which takes calls from the lane and runs them.

use std::io;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rankwise_proto::messages::call::{Action, ReplyKind, Request};
use rankwise_proto::messages::worker::Identity;
use rankwise_transport::lane::{Frame, LaneEnd, SpinPolicy};
use rankwise_transport::limits::{self, Shortage};
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::{CONTROL, exit_on_own_panic};
use rankwise_transport::signals::{self, UnhandledSignals};

use super::objects::Objects;
use super::{endpoint, panics};
use crate::invocation::{Executor, WorkerLane};
use crate::peers::Fabric;
use crate::registry::FindType;
use crate::scope::RankScope;
use crate::{client, nccl, timeline};

/// Serves calls until told to stop, and drops the objects. `agent` leads to the process that started this one.
///
/// # Errors
/// When the process cannot set itself up, or its lane is damaged.
pub fn serve(identity: Identity, lane: LaneEnd, agent: UnixStream, find_type: FindType) -> io::Result<()> {
    // Descendants whose parents exit stay under this process, so whatever is orphaned onto the agent
    // belongs to a worker that has ended.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    panics::record_panic_locations();
    exit_on_own_panic(None);

    let fabric = Fabric::new(identity.clone());
    let lane = WorkerLane::new(lane.open_as_worker(identity.group.max_message)?, fabric.clone());
    if identity.group.has_timeline {
        let lane = lane.clone();
        timeline::send_through(move |spans| lane.send(ReplyKind::Spans(spans), &Payload::default()));
    }

    client::of_rank::set_up(fabric.clone(), lane.clone());

    let rank = Arc::new(RankScope {
        world_size: AtomicUsize::new(identity.group.world_size),
        identity,
        fabric: Some(fabric.clone()),
        lane: Some(lane.memory.clone()),
        stopping: AtomicBool::new(false),
    });
    let endpoint = endpoint::Endpoint { rank: rank.clone(), fabric: fabric.clone(), lane: lane.clone() };
    let control = CONTROL.handle()?;
    let signals = {
        let _entered = control.enter();
        UnhandledSignals::listen(signals::ENDING.into_iter().chain(signals::OF_THE_PROGRAM))?
            .but_for_the_parent()
    };
    signals::unblock_preempting();
    control.spawn(endpoint.run(agent, signals));

    // Tasks that the user spawns keep running between calls, on this runtime's one thread.
    let build = || tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    // tokio may panic when it cannot start that thread.
    let runtime =
        std::panic::catch_unwind(build).map_err(|_| Shortage::Threads)?.map_err(limits::of_spawn)?;
    let served = {
        let _entered = runtime.enter();
        let executor = Rc::new(Executor {
            lane,
            fabric,
            runtime: runtime.handle().clone(),
            local: tokio::task::LocalSet::new(),
        });
        let mut objects = Objects::new(rank, executor.clone(), find_type);
        answer_calls(&executor, &mut objects).map(|()| executor.fabric.leave_calls())
    };
    crate::remote::bulk::await_last_fetches();
    nccl::shut_down();
    runtime.shutdown_background();
    served
}

fn answer_calls(executor: &Executor, objects: &mut Objects) -> io::Result<()> {
    let lane = &executor.lane;
    let mut spin_policy = SpinPolicy::default();
    let mut waiting = None;
    while let Some(request) =
        waiting.take().map_or_else(|| lane.next(&mut spin_policy), |request| Ok(Some(request)))?
    {
        match request.header.action {
            Action::InvokeConcurrently(_) => {
                waiting = executor.block_on(lane.attend(interleave(request, lane, objects)))??
            }
            _ => objects.run(request),
        }
    }
    Ok(())
}

/// Runs concurrent calls until none is left. Gives the exclusive request that came meanwhile, if one did.
async fn interleave(
    first: Frame<Request>,
    lane: &Arc<WorkerLane>,
    objects: &Objects,
) -> io::Result<Option<Frame<Request>>> {
    let mut running = FuturesUnordered::from_iter([objects.start(first)]);
    let mut exclusive = None;
    while !running.is_empty() {
        let arrival = lane.until(|| exclusive.is_none().then(|| lane.try_next().transpose()).flatten());
        tokio::select! {
            biased;
            request = arrival => match request.transpose()? {
                Some(request) if matches!(request.header.action, Action::InvokeConcurrently(_)) => running.push(objects.start(request)),
                Some(request) => exclusive = Some(request),
                None => return Ok(None),
            },
            _ = running.next() => {}
        }
    }
    Ok(exclusive)
}

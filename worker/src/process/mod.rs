//! The life of a worker process: user code on the main thread, the endpoint actor on another.

mod endpoint;
mod objects;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use self::objects::Objects;
use crate::background::CONTROL;
use crate::comm::fabric::Fabric;
use crate::context::Rank;
use crate::lane::{Lane, LaneEnd};
use crate::protocol::{Identity, Request};

/// Serves calls until told to stop, and drops the objects. `agent` leads to the process that started this one.
///
/// # Errors
/// When the process cannot set itself up, or its lane is damaged.
pub fn serve(identity: Identity, lane: LaneEnd, agent: UnixStream) -> io::Result<()> {
    // Descendants whose parents exit stay under this process, so whatever is orphaned onto the agent
    // belongs to a worker that has ended.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    crate::failure::record_panic_locations();

    let mut lane = lane.open_as_worker(identity.group.max_message)?;
    let fabric = Fabric::new(identity.clone());
    let rank = Arc::new(Rank {
        identity,
        fabric: Some(fabric.clone()),
        lane: Some(lane.memory().clone()),
        stopping: AtomicBool::new(false),
    });
    let abandoned = Arc::new(AtomicBool::new(false));
    let endpoint = endpoint::Endpoint {
        rank: rank.clone(),
        fabric: fabric.clone(),
        abandoned: abandoned.clone(),
        lane: lane.closer(),
    };
    CONTROL.handle()?.spawn(endpoint.run(agent));

    // Tasks that the user spawns keep running between calls, on this runtime's one thread.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let served = {
        let _entered = runtime.enter();
        answer_calls(&mut lane, &mut Objects::new(rank, fabric, &runtime), &abandoned)
    };
    runtime.shutdown_background();
    served
}

fn answer_calls(lane: &mut Lane, objects: &mut Objects<'_>, abandoned: &AtomicBool) -> io::Result<()> {
    while !abandoned.load(Ordering::Relaxed) {
        let Some(request) = lane.receive::<Request>()? else {
            if lane.await_bytes() && !lane.sleep() {
                break;
            }
            continue;
        };
        let (reply, result) = objects.run(request);
        lane.send(&reply, &result)?;
        while !lane.flush() {
            if lane.await_room() && !lane.sleep() {
                return Ok(());
            }
        }
    }
    Ok(())
}

//! What the Python extension needs beyond the public API: workers that are known only at run time, and a process that
//! belongs to an interpreter. None of it is stable.
#![allow(missing_docs, clippy::missing_errors_doc)]

use std::sync::Arc;

use futures::FutureExt;
use futures::future::join;
use rankwise_node::console::Console;
use rankwise_node::os::role::Role;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::WorkerSchema;
use rankwise_transport::payload::{CodecError, Payload};
use rankwise_worker::registry::FindType;
use rankwise_worker::remote::Piece;
use tokio::sync::mpsc;

use super::send::queue_constructors;
use super::untyped_call::UntypedCall;
use crate::api::attach::attach_as;
use crate::api::cluster::{self, Boxed, Cluster, in_background};
use crate::api::group::Group;
use crate::api::handle;
use crate::api::remote::{self, Remote};
use crate::batch::arguments::Arguments;
use crate::boot;
use crate::config::Config;
use crate::driver::hooks::Hook;
use crate::driver::raw_call::{Objects, RawCall, Receiver};

pub use super::probe::Cut;
pub use super::untyped_call::{Item, Items, Options, Replies, UntypedCall as Call};
pub use crate::batch::arguments::{Column, Unsendable};
pub use crate::batch::collect::{Answers, Averageable, Collected};
#[cfg(feature = "cli")]
pub use crate::cli::run_command;
pub use crate::driver::hooks::HookRun;
pub use crate::driver::resume::DriverState;

/// Gives the process's exit status.
pub fn serve_as(role: Role, find_type: FindType) -> i32 {
    boot::serve_as(role, find_type)
}

/// On a further node of one job on many machines, serves node 0 to its end, and gives its status.
pub fn serve_unless_node_0() -> Result<Option<i32>, Error> {
    boot::serve_unless_node_0()
}

pub fn start(config: Config, console: Console) -> Boxed<Cluster> {
    cluster::start(config, Some(console)).map(|job| Ok(Cluster { job: job? })).boxed()
}

/// Adds the groups of a config's text.
pub fn add_groups(cluster: &Cluster, text: String) -> Boxed<()> {
    let job = cluster.job.clone();
    in_background(async move { job.add_groups(|existing| Config::groups_added_to(&text, existing)).await })
}

pub fn remove_group(cluster: &Cluster, name: String) -> Boxed<()> {
    cluster::remove_group(cluster.job.clone(), name)
}

pub fn resize(cluster: &Cluster, group: String, ranks: usize) -> Boxed<()> {
    cluster::resize(cluster.job.clone(), group, ranks)
}

pub fn checkpoint(cluster: &Cluster, state: Result<Payload, CodecError>) -> Boxed<()> {
    cluster::checkpoint(cluster.job.clone(), state)
}

pub fn resume(cluster: &Cluster) -> Boxed<Option<DriverState>> {
    cluster::resume(cluster.job.clone())
}

/// The runs of an `on_restart` hook, until its objects are stopped.
pub fn hook_runs(group: &Group) -> Result<mpsc::UnboundedReceiver<HookRun>, Error> {
    let (runs, received) = mpsc::unbounded_channel();
    let start: Hook = Arc::new(move |run| _ = runs.send(run));
    group.own_spawn_for("on_restart")?.add_hook(&start);
    Ok(received)
}

pub fn publish(cluster: &Cluster, name: &str, group: &Group) -> Boxed<()> {
    cluster::publish(cluster.job.clone(), name, group)
}

pub fn attach(name: &str) -> Boxed<Group> {
    attach_as(name, None)
}

/// What stands for a handle in a value.
pub fn handle_stub(group: &Group) -> Result<Vec<u8>, String> {
    handle::stub_of(group)
}

pub fn group_in(stub: &[u8]) -> Result<Group, String> {
    handle::group_in(stub, None)
}

pub fn worker_name(group: &Group) -> String {
    group.handle_id().worker
}

/// Whether a call would be sent without waiting for the driver.
pub fn is_described(group: &Group) -> bool {
    if let Objects::Proxy(proxy) = &group.0 { proxy.is_described() } else { true }
}

/// Blocks while the driver is asked, unless the group [is described](is_described).
pub fn schema_of(group: &Group) -> Result<Arc<WorkerSchema>, Error> {
    match &group.0 {
        Objects::Own(spawn) => Ok(spawn.schema.clone()),
        Objects::Proxy(proxy) => Ok(proxy.describe().map_err(|report| *report)?.schema.clone()),
    }
}

/// Waits until all that the ranks have printed so far is shown.
pub fn show_output(cluster: &Cluster) -> Boxed<()> {
    let job = cluster.job.clone();
    in_background(async move {
        job.show_output().await;
        Ok(())
    })
}

/// Keeps the exception that is ending the program for the dashboard.
pub fn note_exception(cluster: &Cluster, text: String) {
    let Failure { kind, message, .. } = Failure::new(ErrorKind::Method, text);
    cluster.job.services().note_failure(&Report::new(kind, message));
}

/// Skips what is left of a shutdown's grace.
pub fn hurry(cluster: &Cluster) {
    cluster.job.hurry();
}

/// A shutdown with no grace.
pub fn abort(cluster: &Cluster) -> Boxed<()> {
    let job = cluster.job.clone();
    // The shutdown is polled first, and has then begun in every group.
    in_background(async move { join(job.shut_down("a rank has failed"), async { job.hurry() }).await.0 })
}

/// Encodes the arguments now. It is built in `role` if one is given, and else in its own.
pub fn spawn(
    cluster: &Cluster,
    schema: WorkerSchema,
    own_roles: &[&str],
    role: Option<&str>,
    arguments: Arguments,
) -> Result<Boxed<Group>, Error> {
    let guard = queue_constructors(cluster, schema, own_roles, role, arguments)?;
    Ok(async { Ok(Group(Objects::Own(guard.built().await?))) }.boxed())
}

/// Encodes the arguments and sends the call, now.
pub fn call(group: &Group, function: FunctionId, arguments: Arguments, options: Options) -> UntypedCall {
    let console = if let Objects::Own(spawn) = &group.0 { Some(spawn.console().clone()) } else { None };
    UntypedCall::send(RawCall::new(Receiver::Objects(group.0.clone()), function, arguments), options, console)
}

/// As [`call`], for a free function. Its object's constructor gets `definition`.
pub fn launch(
    cluster: &Cluster,
    (schema, role, definition): (WorkerSchema, String, Arguments),
    arguments: Arguments,
    options: Options,
) -> UntypedCall {
    let job = cluster.job.clone();
    let console = Some(job.services().console.clone());
    let receiver =
        Receiver::FreeFunction { job, schema: Arc::new(schema), role: role.into(), arguments: definition };
    UntypedCall::send(RawCall::new(receiver, FunctionId(0), arguments), options, console)
}

pub fn remote_of<T>(piece: Piece) -> Remote<T> {
    Remote::of(vec![piece])
}

pub fn pieces_of<T>(remote: &Remote<T>) -> &[Piece] {
    &remote.pieces
}

/// What stands for it in the argument or result that this thread is writing.
pub fn stub_of<T>(remote: &Remote<T>) -> Result<Vec<u8>, String> {
    remote::stub_of(&remote.pieces)
}

pub fn remote_in<T>(stub: &[u8]) -> Result<Remote<T>, &'static str> {
    remote::pieces_in(stub).map(Remote::of)
}

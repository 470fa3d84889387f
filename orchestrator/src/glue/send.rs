//! What the generated methods call.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::WorkerSchema;
use rankwise_worker::registry::WorkerType;

use crate::api::call::Call;
use crate::api::cluster::Cluster;
use crate::api::group::Group;
use crate::api::reading::ReplyReader;
use crate::batch::arguments::Arguments;
use crate::driver::raw_call::{Objects, Receiver};
use crate::driver::spawn::SpawnGuard;

/// A call of a worker's function.
pub fn call<T>(group: &Group, function: FunctionId, arguments: Arguments, reader: ReplyReader<T>) -> Call<T> {
    Call::new(Receiver::Objects(group.0.clone()), function, arguments, reader)
}

/// A call of a free function.
pub fn launch<T>(
    cluster: &Cluster,
    worker: &'static WorkerType,
    arguments: Arguments,
    reader: ReplyReader<T>,
) -> Call<T> {
    Call::new(free_function(cluster, worker), FunctionId(0), arguments, reader)
}

fn free_function(cluster: &Cluster, worker: &'static WorkerType) -> Receiver {
    Receiver::FreeFunction {
        job: cluster.job.clone(),
        schema: Arc::new(worker.identified()),
        role: worker.roles[0].into(),
        arguments: Arguments::none(),
    }
}

/// Builds a worker on its ranks, in `role` if one is given. It fails when a role has no group, or a rank cannot be built.
pub fn spawn<'a>(
    cluster: &'a Cluster,
    worker: &'static WorkerType,
    role: Option<&'a str>,
    arguments: Arguments,
) -> BoxFuture<'a, Result<Group, Error>> {
    build(cluster, worker.identified(), worker.roles, role, arguments)
}

/// A Python class, as a trait has declared it.
pub struct PythonType {
    /// Its functions are the trait's.
    pub schema: WorkerSchema,
    /// One or more.
    pub roles: &'static [&'static str],
}

/// As [`spawn`]. The class's declaration is the first of the arguments.
pub fn spawn_python<'a>(
    cluster: &'a Cluster,
    worker: &'static PythonType,
    role: Option<&'a str>,
    arguments: Arguments,
) -> BoxFuture<'a, Result<Group, Error>> {
    build(cluster, worker.schema.clone(), worker.roles, role, arguments)
}

fn build<'a>(
    cluster: &'a Cluster,
    schema: WorkerSchema,
    own_roles: &'static [&'static str],
    role: Option<&'a str>,
    arguments: Arguments,
) -> BoxFuture<'a, Result<Group, Error>> {
    async move {
        let guard = queue_constructors(cluster, schema, own_roles, role, arguments)?;
        Ok(Group(Objects::Own(guard.built().await?)))
    }
    .boxed()
}

/// In `role` if one is given, and else in the worker's own.
pub(super) fn queue_constructors(
    cluster: &Cluster,
    schema: WorkerSchema,
    own_roles: &[&str],
    role: Option<&str>,
    arguments: Arguments,
) -> Result<SpawnGuard, Error> {
    if role.is_some() && own_roles.len() > 1 {
        let name = &schema.name;
        let problem = format!("`{name}` has several roles, so `spawn_in` cannot choose for it; use `spawn`");
        return Err(error(ErrorKind::Config, problem));
    }
    let roles = role.as_ref().map_or(own_roles, std::slice::from_ref);
    SpawnGuard::new(&cluster.job, Arc::new(schema), roles, arguments)
}

//! What the generated methods call: from typed arguments to a submission, and from replies to a result.

use std::sync::Arc;

use rankwise_worker::codec::Decoder;
use rankwise_worker::error::Report;
use rankwise_worker::failure::Failure;
use rankwise_worker::ids::ObjectId;
use rankwise_worker::protocol::Action;
use rankwise_worker::registry::Wire;

use super::arguments::{Arguments, Dealt};
use super::collect::{Answers, Collected};
use super::spec::{Audience, FunctionSpec, WorkerSpec};
use crate::call::{Flight, Launched, Options};
use crate::calls::{Limit, Part, Purpose, Settled, Submission};
use crate::group::Transient;
use crate::supervisor::DeviceGroup;
use crate::{Call, Cluster, Error, ErrorKind, Group};

/// Each rank's share of the arguments, and its number of items if they were sliced.
type Shares = (Vec<Part>, Option<Vec<usize>>);

pub(crate) fn deal(
    group: &DeviceGroup,
    arguments: Arguments,
    ranks: std::ops::Range<usize>,
) -> Result<Shares, Box<Report>> {
    let part = |(rank, payload)| Part { rank, payload, answer: true };
    let (parts, sizes): (Vec<Part>, _) =
        match arguments.deal(ranks.len()).map_err(|fault| Report::new(ErrorKind::Argument, fault.0))? {
            Dealt::Same(payload) => (ranks.zip(std::iter::repeat(payload)).map(part).collect(), None),
            Dealt::Each { payloads, sizes } => (ranks.zip(payloads).map(part).collect(), sizes),
        };
    match parts.iter().find(|part| part.payload.size() > group.max_message) {
        Some(part) => {
            let Failure { kind, message, .. } =
                Failure::too_large("the arguments take", part.payload.size(), group.max_message);
            Err(Box::new(Report::new(kind, message).on_rank(part.rank)))
        }
        None => Ok((parts, sizes)),
    }
}

/// The typed parts of one call.
struct Typed<R, T> {
    spec: &'static FunctionSpec,
    arguments: Arguments,
    result: Wire<R>,
    collect: fn(Answers<R>) -> Collected<T>,
}

impl<R: 'static, T: 'static> Typed<R, T> {
    fn send(self, group: Arc<DeviceGroup>, object: ObjectId, options: Options) -> Result<Flight<T>, Error> {
        let Self { spec, arguments, result, collect } = self;
        let limit = options.timeout.and_then(Limit::starting_now);
        let home = group.clone();
        let blame =
            move |report: Report| Error::from(report.in_group(home.spec.name()).in_function(spec.name));
        let world_size = group.world_size();
        let ranks = match (options.rank, spec.audience) {
            (Some(rank), _) if rank >= world_size => {
                return Err(blame(Report::new(
                    ErrorKind::Argument,
                    format!("there is no rank {rank}; the last is {}", world_size - 1),
                )));
            }
            (Some(rank), _) => rank..rank + 1,
            (None, Audience::FirstRuns) => 0..1,
            (None, _) => 0..world_size,
        };
        let axis =
            spec.over.filter(|_| options.rank.is_none()).map(|name| group.spec.mesh.axis(name)).transpose();
        let axis = axis.map_err(|fault| blame(Report::new(ErrorKind::Config, fault)))?;
        let (mut parts, mut sizes) = deal(&group, arguments, axis.map_or(ranks, |axis| 0..axis.size))
            .map_err(|report| blame(*report))?;
        if let Some(sizes) = sizes.as_mut().filter(|_| spec.skip_empty) {
            // Empty parts come last.
            sizes.truncate(sizes.partition_point(|&size| size > 0).max(1));
            parts.truncate(sizes.len());
        }
        parts.iter_mut().skip(1).for_each(|part| part.answer = spec.audience == Audience::All);
        if let Some(axis) = axis {
            let share = |rank| {
                parts.get(axis.coordinate(rank)).map(|part| Part {
                    rank,
                    payload: part.payload.clone(),
                    answer: part.answer && axis.origin(rank) == 0,
                })
            };
            parts = (0..world_size).filter_map(share).collect();
        }
        let purpose = if spec.retry { Purpose::Retry } else { Purpose::Once };
        let ticket = group.queue.submit(Submission {
            object,
            action: Action::Invoke(spec.id),
            function: spec.name.into(),
            purpose,
            parts,
            limit,
        });
        let finish = move |settled: Settled| {
            let failure = |message| Report::new(ErrorKind::Method, message);
            let read = |(rank, payload)| {
                (result.take)(&mut Decoder::new(&payload)).map_err(|cause| {
                    blame(failure(format!("the result cannot be read: {cause}")).on_rank(rank))
                })
            };
            let values = settled.results.into_iter().map(read).collect::<Result<_, _>>()?;
            collect(Answers { values, sizes })
                .map_err(|cause| blame(failure(format!("the results cannot be joined: {cause}"))))
        };
        Ok(Flight { ticket, group, finish: Box::new(finish), transient: Launched::default() })
    }
}

/// A call of a worker's function.
pub fn call<R: 'static, T: Send + 'static>(
    group: &Group,
    spec: &'static FunctionSpec,
    arguments: Arguments,
    result: Wire<R>,
    collect: fn(Answers<R>) -> Collected<T>,
) -> Call<T> {
    let (home, object) = (group.home(spec.role).clone(), group.object());
    Call::new(move |options| Typed { spec, arguments, result, collect }.send(home, object, options))
}

/// A call of a free function.
pub fn launch<R: 'static, T: Send + 'static>(
    cluster: &Cluster,
    worker: &'static WorkerSpec,
    spec: &'static FunctionSpec,
    arguments: Arguments,
    result: Wire<R>,
    collect: fn(Answers<R>) -> Collected<T>,
) -> Call<T> {
    let job = cluster.job.clone();
    Call::new(move |options| {
        let transient = Transient::build(&job, worker, worker.roles, Arguments::none())?;
        let (home, object) = (transient.group().home(None).clone(), transient.group().object());
        Ok(Flight {
            transient: Launched(Some(transient)),
            ..Typed { spec, arguments, result, collect }.send(home, object, options)?
        })
    })
}

/// Builds a worker on its ranks, in `role` if one is given.
///
/// # Errors
/// When a role has no group, or a rank cannot be built.
pub async fn spawn(
    cluster: &Cluster,
    worker: &'static WorkerSpec,
    role: Option<&str>,
    arguments: Arguments,
) -> Result<Group, Error> {
    if role.is_some() && worker.roles.len() > 1 {
        let message = format!(
            "`{}` has several roles, so `spawn_in` cannot choose for it; use `spawn`",
            worker.worker.name
        );
        return Err(Report::new(ErrorKind::Config, message).into());
    }
    let roles = role.as_ref().map_or(worker.roles, std::slice::from_ref);
    Transient::build(&cluster.job, worker, roles, arguments)?.built().await
}

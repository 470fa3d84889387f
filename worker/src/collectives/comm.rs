//! [`Comm`], as users see it.

use std::fmt;

use rankwise_proto::element::{Element, ReduceOp};
use rankwise_proto::error::Error;
use rankwise_proto::messages::collective::Operation;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::team::{Session, Team};
use super::values::{self, decode, encode};
use super::{algorithms, bridge, parts};
use crate::scope::CallScope;

/// Blocking collectives on host memory, among the ranks of a group. See [`Context::comm`](crate::context::Context::comm).
///
/// Every rank must make the same collectives in the same order. If one does not, or dies, the others get an
/// [`ErrorKind::Collective`](rankwise_proto::error::ErrorKind::Collective) that names it. Results are bit-identical on all ranks and from run to run.
/// After an error, the contents of the buffer are unspecified.
///
/// ```
/// # use rankwise_proto::element::ReduceOp;
/// # use rankwise_proto::error::Error;
/// # use rankwise_worker::context::Context;
/// fn mean_loss(ctx: &Context, own: f32) -> Result<f32, Error> {
///     let mut loss = [own];
///     ctx.comm().all_reduce(&mut loss, ReduceOp::Mean)?;
///     Ok(loss[0])
/// }
///
/// assert_eq!(mean_loss(&Context::solo(), 0.5)?, 0.5);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Comm {
    pub(crate) scope: CallScope,
    /// A wrong axis is reported by each operation, so that `axis` can be chained.
    pub(crate) team: Result<Team, Error>,
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}

#[allow(clippy::missing_errors_doc)]
impl Comm {
    pub(crate) fn of_group(scope: &CallScope) -> Self {
        Self { scope: scope.clone(), team: Ok(Team::whole(scope)) }
    }

    /// This rank's number in this communicator.
    pub fn rank(&self) -> usize {
        self.team.as_ref().map_or(0, |team| team.position)
    }

    /// How many ranks it has.
    pub fn size(&self) -> usize {
        self.team.as_ref().map_or(1, |team| team.members.len())
    }

    /// The ranks of this group that differ from this one only along one axis of its `mesh`.
    #[must_use]
    pub fn axis(&self, name: &str) -> Self {
        Self { scope: self.scope.clone(), team: Team::along_axis(&self.scope, name) }
    }

    /// A communicator over the ranks of `first`, then those of `second`. This group must serve one of the two
    /// roles, and the other's ranks must ask for the same, in a call of their own. It lasts as long as both calls.
    ///
    /// ```
    /// # use rankwise_proto::error::Error;
    /// # use rankwise_worker::context::Context;
    /// /// Both groups run this. Rank 0 of the two together is the trainers' rank 0.
    /// fn share_weights(ctx: &Context, weights: &mut [f32]) -> Result<(), Error> {
    ///     ctx.comm().across("trainer", "sampler")?.broadcast(weights, 0)
    /// }
    /// ```
    pub fn across(&self, first: &str, second: &str) -> Result<Self, Error> {
        Ok(Self { scope: self.scope.clone(), team: Ok(bridge::open(&self.scope, [first, second])?) })
    }

    pub(crate) fn session(&self) -> Result<Session<'_>, Error> {
        Session::new(&self.scope, self.team.as_ref().map_err(Error::clone)?)
    }

    /// Waits until every rank is here.
    pub fn barrier(&self) -> Result<(), Error> {
        self.session()?.agree(Operation::Barrier.into())
    }

    /// Replaces `data` on every rank with the ranks' values combined, element by element and in rank order.
    pub fn all_reduce<T: Element>(&self, data: &mut [T], op: ReduceOp) -> Result<(), Error> {
        algorithms::all_reduce(&self.session()?, data, op)
    }

    /// Replaces `data` on every rank with that of `root`.
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<(), Error> {
        algorithms::broadcast(&self.session()?, data, root)
    }

    /// Every rank's `data`, in rank order. The lengths must be equal.
    pub fn all_gather<T: Element>(&self, data: &[T]) -> Result<Vec<T>, Error> {
        algorithms::all_gather(&self.session()?, data)
    }

    /// This rank's part of what [`Comm::all_reduce`] would give. The length must divide by the size.
    pub fn reduce_scatter<T: Element>(&self, data: &[T], op: ReduceOp) -> Result<Vec<T>, Error> {
        algorithms::reduce_scatter(&self.session()?, data, op)
    }

    /// Sends each rank its part of `data`, and gives the parts received, in rank order. The length must divide
    /// by the size.
    pub fn all_to_all<T: Element>(&self, data: &[T]) -> Result<Vec<T>, Error> {
        algorithms::all_to_all(&self.session()?, data)
    }

    /// Sends `data` to one rank. That keeps it until its [`Comm::recv`].
    ///
    /// It waits only while that rank has 128 MiB to take already, and is not waiting in a collective itself.
    pub fn send<T: Element>(&self, data: &[T], to: usize) -> Result<(), Error> {
        self.session()?.post(to, Operation::Transfer.of::<T>(data.len()), bytemuck::cast_slice(data))
    }

    /// Fills `data` with what that rank sent next, which must be as long.
    pub fn recv<T: Element>(&self, data: &mut [T], from: usize) -> Result<(), Error> {
        let session = self.session()?;
        let signature = Operation::Transfer.of::<T>(data.len());
        parts::copy_in(data, &session.collect(from, signature)?)
    }

    /// Replaces `value` on every rank with that of `root`.
    pub fn broadcast_value<V: Serialize + DeserializeOwned>(
        &self,
        value: &mut V,
        root: usize,
    ) -> Result<(), Error> {
        let session = self.session()?;
        let encoded = if self.rank() == root { encode(value)? } else { Vec::new() };
        let contributions = values::share(&session, Operation::BroadcastValue(root).into(), encoded, 1)?;
        if self.rank() != session.check_member(root)? {
            *value = decode(&contributions[root])?;
        }
        Ok(())
    }

    /// Every rank's `value`, in rank order.
    pub fn all_gather_values<V: Serialize + DeserializeOwned>(&self, value: &V) -> Result<Vec<V>, Error> {
        let encoded = encode(value)?;
        let all = values::share(&self.session()?, Operation::GatherValues.into(), encoded, self.size())?;
        all.iter().map(|bytes| decode(bytes)).collect()
    }
}

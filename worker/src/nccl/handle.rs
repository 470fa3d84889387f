//! [`Nccl`], as users see it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use rankwise_proto::element::Element;
use rankwise_proto::element::ReduceOp;
use rankwise_proto::env_names::SHARED_DEVICES;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::messages::peer::CommunicatorId;

use super::batch::Destination;
use super::buffers::{DeviceBuffer, DeviceBufferMut, DeviceStream};
use super::group::{Form, NcclGroup, Steps};
use super::library::Library;
use super::pool::Key;
use super::tree::Tree;
use super::{assignment, host, search};
use crate::collectives::{Comm, Team};
use crate::peers::Member;
use crate::running_call::{self, RunningCall};

/// Collectives on cudarc's device buffers. See [`Context::nccl`](crate::context::Context::nccl).
///
/// Each is ordered after the work that is already on `stream`, and returns when it is complete on all ranks, unless
/// it is [stream-ordered](Self::stream_ordered). Faults are judged as for [`Comm`], and an aborted collective is
/// always an error.
///
/// ```
/// # use rankwise_proto::element::ReduceOp;
/// # use rankwise_proto::error::Error;
/// # use rankwise_worker::context::Context;
/// use cudarc::driver::CudaSlice;
///
/// fn average(ctx: &Context, gradient: &mut CudaSlice<f32>) -> Result<(), Error> {
///     let stream = gradient.stream().clone();
///     ctx.nccl()?.all_reduce(gradient, ReduceOp::Mean, &stream)
/// }
/// ```
#[derive(Clone)]
pub struct Nccl {
    comm: Comm,
    library: &'static Library,
    is_stream_ordered: bool,
}

impl std::fmt::Debug for Nccl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Nccl").field(&self.comm).finish()
    }
}

/// NCCL itself would refuse this, without naming the groups.
fn refuse_shared_devices(comm: &Comm) -> Result<(), Error> {
    let session = comm.session()?;
    let Some(fabric) = session.fabric.filter(|_| std::env::var_os(SHARED_DEVICES).is_none()) else {
        return Ok(());
    };
    session.look_up(0..session.size())?;
    let mut users = HashMap::new();
    for peer in (0..session.size()).map(|position| session.member(position).peer) {
        let Some((group, listing)) = fabric.listing(peer) else { continue };
        let Some(device) = listing.devices.first() else { continue };
        let user = format!("rank {} of group `{group}`", peer.rank);
        if let Some(other) = users.insert((listing.node.clone(), device.clone()), user.clone()) {
            let problem = format!(
                "{other} and {user} both use {device} of node {}, and NCCL needs a GPU for each rank; \
                 give the groups different devices, or use `ctx.comm()`",
                listing.node
            );
            return Err(error(ErrorKind::Config, problem));
        }
    }
    Ok(())
}

#[allow(clippy::missing_errors_doc)]
impl Nccl {
    pub(crate) fn on(comm: Comm) -> Result<Self, Error> {
        if matches!(comm.team, Ok(Team { communicator_id: CommunicatorId::Across, .. })) {
            refuse_shared_devices(&comm)?;
        }
        let no_gpu = comm
            .scope
            .identity()
            .position
            .device_index
            .is_none()
            .then(|| "this rank has no GPU (its group needs `device: GPU`)".to_owned());
        match (no_gpu, search::library()) {
            (None, Ok(library)) => Ok(Self { comm, library, is_stream_ordered: false }),
            (no_gpu, library) => {
                let missing: Vec<String> = no_gpu.into_iter().chain(library.err()).collect();
                Err(error(ErrorKind::Config, format!("NCCL cannot be used: {}", missing.join(", and "))))
            }
        }
    }

    /// This rank's number in this communicator.
    pub fn rank(&self) -> usize {
        self.comm.rank()
    }

    /// How many ranks it has.
    pub fn size(&self) -> usize {
        self.comm.size()
    }

    /// As [`Comm::axis`].
    #[must_use]
    pub fn axis(&self, name: &str) -> Self {
        Self { comm: self.comm.axis(name), ..*self }
    }

    /// The same ranks, with operations that return once they are on the stream, like a kernel's launch. Later work on
    /// that stream sees their results. All ranks must make an operation in the same way.
    ///
    /// The first waits until all ranks have come. If one fails, a watchdog frees the streams, and the buffers hold
    /// garbage. The error then comes from a later operation, from [`Self::synchronize`], or at the latest in place of
    /// the call's result or its stream's next item.
    ///
    /// ```
    /// # use rankwise_proto::element::ReduceOp;
    /// # use rankwise_proto::error::Error;
    /// # use rankwise_worker::context::Context;
    /// use cudarc::driver::CudaSlice;
    ///
    /// fn sum_each(ctx: &Context, layers: &mut [CudaSlice<f32>]) -> Result<(), Error> {
    ///     let nccl = ctx.nccl()?.stream_ordered();
    ///     for layer in layers {
    ///         let stream = layer.stream().clone();
    ///         nccl.all_reduce(layer, ReduceOp::Sum, &stream)?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    #[must_use]
    pub fn stream_ordered(&self) -> Self {
        Self { comm: self.comm.clone(), is_stream_ordered: true, ..*self }
    }

    /// Waits until this context's stream-ordered operations, on all axes, are complete on all their ranks, which must
    /// call it too. Call it before their results leave the process other than as the call's result, as in a file.
    pub fn synchronize(&self) -> Result<(), Error> {
        assignment::synchronize(self.comm.scope.sequence())
    }

    /// Launches the operations that `add` collects as one, so that they run together: gradient buckets, or the
    /// send and the receive of a ring. Every rank must launch the group, with the same collectives in the same
    /// order, even if it has no send or receive in it.
    ///
    /// ```
    /// # use rankwise_proto::error::Error;
    /// # use rankwise_worker::context::Context;
    /// use cudarc::driver::CudaSlice;
    ///
    /// fn pass_round(ctx: &Context, own: &CudaSlice<f32>, next: &mut CudaSlice<f32>) -> Result<(), Error> {
    ///     let (nccl, size) = (ctx.nccl()?, ctx.world_size());
    ///     nccl.group(own.stream(), |group| {
    ///         group.send(own, (ctx.rank() + 1) % size)?;
    ///         group.recv(next, (ctx.rank() + size - 1) % size)
    ///     })
    /// }
    /// ```
    pub fn group<'a, S: DeviceStream>(
        &self,
        stream: &'a S,
        add: impl FnOnce(&mut NcclGroup<'a, S>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.launch(self.destination(None)?, Form::Group, stream, add)
    }

    pub(super) fn single<'a, S: DeviceStream>(
        &self,
        stream: &'a S,
        add: impl FnOnce(&mut NcclGroup<'a, S>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.launch(self.destination(None)?, Form::Single, stream, add)
    }

    fn launch<'a, S: DeviceStream>(
        &self,
        destination: Destination,
        form: Form,
        stream: &'a S,
        add: impl FnOnce(&mut NcclGroup<'a, S>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut group =
            NcclGroup { stream, steps: Steps::new(self.library, destination, stream.cuda_stream(), form) };
        add(&mut group)?;
        group.steps.launch(self.is_stream_ordered)
    }

    /// Where this was kept from `new` and a function uses it, the same ranks in that function's context. Otherwise
    /// one rank's error would pair the others' operations with those of its next call.
    pub(super) fn comm(&self) -> Cow<'_, Comm> {
        let Comm { scope, team } = &self.comm;
        if let Some(RunningCall { call, collective_scope: Some(collective_scope) }) = running_call::get()
            && scope.own_object().is_some()
            && !matches!(team, Ok(Team { communicator_id: CommunicatorId::Across, .. }))
        {
            let in_call = Comm { scope: scope.of_call(call, collective_scope), team: team.clone() };
            // The ranks of a call that runs on only some can meet others only in the object's context.
            if in_call.session().is_ok() {
                return Cow::Owned(in_call);
            }
        }
        Cow::Borrowed(&self.comm)
    }

    /// To all ranks, or to `other` alone, so that a transfer does not need the rest to make a communicator.
    fn destination(&self, other: Option<usize>) -> Result<Destination, Error> {
        let comm = self.comm();
        let session = comm.session()?;
        let own = self.rank();
        let (members, position): (Arc<[Member]>, usize) = match other {
            None => ((0..session.size()).map(|position| session.member(position)).collect(), own),
            Some(other) if session.check_member(other)? == own => {
                return Err(error(ErrorKind::Argument, "a rank cannot send to itself outside a group"));
            }
            Some(other) => (
                [own.min(other), own.max(other)].map(|position| session.member(position)).into(),
                usize::from(own > other),
            ),
        };
        let no_peers = || error(ErrorKind::Config, "a solo context has no GPU");
        let key = Key {
            members: members.iter().map(|member| member.peer).collect(),
            owner: self.comm.scope.own_object(),
        };
        let fabric = session.fabric.ok_or_else(no_peers)?.clone();
        Ok(Destination {
            tree: Tree { fabric, sequence: session.sequence, members, position },
            key,
            communicator_id: session.team.communicator_id,
        })
    }

    /// NCCL would add integers in their own width, where the mean of two `u8` of 200 is 72.
    pub(super) fn reduces_on_host(&self, is_integer: bool, op: ReduceOp) -> bool {
        op == ReduceOp::Mean && is_integer && !self.is_stream_ordered
    }

    /// As [`Comm::all_reduce`]. The order of the additions is NCCL's.
    pub fn all_reduce<T: Element, S: DeviceStream>(
        &self,
        data: &mut impl DeviceBufferMut<T, S>,
        op: ReduceOp,
        stream: &S,
    ) -> Result<(), Error> {
        if self.reduces_on_host(T::KIND.is_integer(), op) {
            let region = data.write(stream);
            let mut values = host::download::<T>(&region, stream.cuda_stream())?;
            self.comm().all_reduce(&mut values, op)?;
            return host::upload(&values, &region, stream.cuda_stream());
        }
        self.single(stream, |group| group.all_reduce(data, op))
    }

    /// As [`Comm::broadcast`].
    pub fn broadcast<T: Element, S: DeviceStream>(
        &self,
        data: &mut impl DeviceBufferMut<T, S>,
        root: usize,
        stream: &S,
    ) -> Result<(), Error> {
        self.single(stream, |group| group.broadcast(data, root))
    }

    /// As [`Comm::all_gather`], into `output`.
    pub fn all_gather<T: Element, S: DeviceStream>(
        &self,
        data: &impl DeviceBuffer<T, S>,
        output: &mut impl DeviceBufferMut<T, S>,
        stream: &S,
    ) -> Result<(), Error> {
        self.single(stream, |group| group.all_gather(data, output))
    }

    /// As [`Comm::reduce_scatter`], into `output`.
    pub fn reduce_scatter<T: Element, S: DeviceStream>(
        &self,
        data: &impl DeviceBuffer<T, S>,
        output: &mut impl DeviceBufferMut<T, S>,
        op: ReduceOp,
        stream: &S,
    ) -> Result<(), Error> {
        if self.reduces_on_host(T::KIND.is_integer(), op) {
            let values = host::download::<T>(&data.read(stream), stream.cuda_stream())?;
            let part = self.comm().reduce_scatter(&values, op)?;
            return host::upload(&part, &output.write(stream), stream.cuda_stream());
        }
        self.single(stream, |group| group.reduce_scatter(data, output, op))
    }

    /// As [`Comm::all_to_all`], into `output`.
    pub fn all_to_all<T: Element, S: DeviceStream>(
        &self,
        data: &impl DeviceBuffer<T, S>,
        output: &mut impl DeviceBufferMut<T, S>,
        stream: &S,
    ) -> Result<(), Error> {
        self.single(stream, |group| group.all_to_all(data, output))
    }

    /// Sends `data` to one rank. Unlike [`Comm::send`], it waits for that rank's [`Nccl::recv`].
    pub fn send<T: Element, S: DeviceStream>(
        &self,
        data: &impl DeviceBuffer<T, S>,
        to: usize,
        stream: &S,
    ) -> Result<(), Error> {
        let destination = self.destination(Some(to))?;
        let to = 1 - destination.tree.position;
        self.launch(destination, Form::Single, stream, |group| group.send(data, to))
    }

    /// Fills `data` with what that rank sends, which must be as long.
    pub fn recv<T: Element, S: DeviceStream>(
        &self,
        data: &mut impl DeviceBufferMut<T, S>,
        from: usize,
        stream: &S,
    ) -> Result<(), Error> {
        let destination = self.destination(Some(from))?;
        let from = 1 - destination.tree.position;
        self.launch(destination, Form::Single, stream, |group| group.recv(data, from))
    }

    /// Sends `data` to one rank, and at the same time fills `output` with what that rank sends with its own
    /// `send_recv`. Neighbours in a pipeline need it where each would wait in a [`Nccl::send`] for the other.
    pub fn send_recv<T: Element, U: Element, S: DeviceStream>(
        &self,
        data: &impl DeviceBuffer<T, S>,
        output: &mut impl DeviceBufferMut<U, S>,
        with: usize,
        stream: &S,
    ) -> Result<(), Error> {
        let destination = self.destination(Some(with))?;
        let with = 1 - destination.tree.position;
        self.launch(destination, Form::Group, stream, |group| {
            group.send(data, with)?;
            group.recv(output, with)
        })
    }
}

impl Comm {
    /// The same ranks, for collectives on their GPUs. Two that share a GPU are refused.
    pub fn nccl(&self) -> Result<Nccl, Error> {
        Nccl::on(self.clone())
    }
}

//! Collectives on device memory, through NCCL.
#![allow(unsafe_code)]

mod buffers;
mod communicator;
mod library;

use std::collections::HashMap;
use std::ffi::{c_int, c_void};

pub use self::buffers::{DeviceBuffer, DeviceBufferMut, DeviceStream};
pub use self::library::versions;
use self::library::{Api, DataType, Operator, SUCCESS};
use super::algorithms::even_part;
use super::element::Kind;
use super::fabric::Line;
use super::signature::{Operation, Signature};
use super::team::{Members, Session, Team};
use super::{Comm, Element, ReduceOp};
use crate::error::{Error, ErrorKind, error};

/// For tests: how many ranks may share each GPU. They then talk over NCCL's network transport.
pub const SHARED_DEVICES: &str = "RANKWISE_SHARED_DEVICES";

/// Collectives on cudarc's device buffers. See [`Context::nccl`](crate::context::Context::nccl).
///
/// Each is ordered after the work that is already on `stream`, and returns when it is complete on all ranks.
/// Faults are judged as for [`Comm`], and an aborted collective is always an error.
///
/// ```
/// # use rankwise_worker::{comm::ReduceOp, context::Context, error::Error};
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
    api: &'static Api,
}

impl std::fmt::Debug for Nccl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Nccl").field(&self.comm).finish()
    }
}

fn data_type<T: Element>() -> Result<DataType, Error> {
    Ok(match T::KIND {
        Kind::I8 => DataType::Int8,
        Kind::I32 => DataType::Int32,
        Kind::I64 => DataType::Int64,
        Kind::U8 => DataType::Uint8,
        Kind::U32 => DataType::Uint32,
        Kind::U64 => DataType::Uint64,
        Kind::F16 => DataType::Float16,
        Kind::Bf16 => DataType::Bfloat16,
        Kind::F32 => DataType::Float32,
        Kind::F64 => DataType::Float64,
        Kind::I16 | Kind::U16 => {
            return Err(error(ErrorKind::Argument, "NCCL cannot reduce 16-bit integers; use 32 bits"));
        }
    })
}

fn operator(op: ReduceOp) -> Operator {
    match op {
        ReduceOp::Sum => Operator::Sum,
        ReduceOp::Product => Operator::Prod,
        ReduceOp::Min => Operator::Min,
        ReduceOp::Max => Operator::Max,
        ReduceOp::Mean => Operator::Avg,
    }
}

/// What only moves data goes as bytes, whatever its type.
const BYTES: DataType = DataType::Uint8;

fn at(address: u64) -> *mut c_void {
    std::ptr::without_provenance_mut(address as usize)
}

fn require_len(found: usize, needed: usize) -> Result<(), Error> {
    let wrong = || error(ErrorKind::Argument, format!("the output has {found} elements, and needs {needed}"));
    (found == needed).then_some(()).ok_or_else(wrong)
}

/// NCCL itself would refuse this with no word of why.
fn refuse_shared_devices(comm: &Comm) -> Result<(), Error> {
    let session = comm.session()?;
    let Some(fabric) = session.fabric.filter(|_| std::env::var_os(SHARED_DEVICES).is_none()) else {
        return Ok(());
    };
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
        if matches!(comm.team, Ok(Team { line: Line::Across, .. })) {
            refuse_shared_devices(&comm)?;
        }
        let no_gpu = comm
            .context
            .device_index()
            .is_none()
            .then(|| "this rank has no GPU (its group needs `device: GPU`)".to_owned());
        match (no_gpu, Api::get()) {
            (None, Ok(api)) => Ok(Self { comm, api }),
            (no_gpu, api) => {
                let missing: Vec<String> = no_gpu.into_iter().chain(api.err()).collect();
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
        Self { comm: self.comm.axis(name), api: self.api }
    }

    /// As [`Comm::all_reduce`]. The order of the additions is NCCL's.
    pub fn all_reduce<T: Element, S: DeviceStream>(
        &self,
        data: &mut impl DeviceBufferMut<T, S>,
        op: ReduceOp,
        stream: &S,
    ) -> Result<(), Error> {
        let (session, kind) = (self.comm.session()?, data_type::<T>()?);
        data.write(stream, |data, len| {
            // SAFETY: `data` is device memory of `len` elements, borrowed until the operation has ended.
            let enqueue = |comm, on| unsafe {
                (self.api.all_reduce)(at(data), at(data), len, kind, operator(op), comm, on)
            };
            communicator::run(self.api, &session, Operation::AllReduce(op).of::<T>(len), stream, enqueue)
        })
    }

    /// As [`Comm::broadcast`].
    pub fn broadcast<T: Element, S: DeviceStream>(
        &self,
        data: &mut impl DeviceBufferMut<T, S>,
        root: usize,
        stream: &S,
    ) -> Result<(), Error> {
        let session = self.comm.session()?;
        let from = session.check_member(root)? as c_int;
        data.write(stream, |data, len| {
            // SAFETY: as in `all_reduce`.
            let enqueue = |comm, on| unsafe {
                (self.api.broadcast)(at(data), at(data), len * size_of::<T>(), BYTES, from, comm, on)
            };
            communicator::run(self.api, &session, Operation::Broadcast(root).of::<T>(len), stream, enqueue)
        })
    }

    /// As [`Comm::all_gather`], into `output`.
    pub fn all_gather<T: Element, S: DeviceStream>(
        &self,
        data: &impl DeviceBuffer<T, S>,
        output: &mut impl DeviceBufferMut<T, S>,
        stream: &S,
    ) -> Result<(), Error> {
        let session = self.comm.session()?;
        data.read(stream, |data, len| {
            output.write(stream, |output, room| {
                require_len(room, len * session.size())?;
                // SAFETY: both are device memory, borrowed until the operation has ended, and `output` has the room.
                let enqueue = |comm, on| unsafe {
                    (self.api.all_gather)(at(data), at(output), len * size_of::<T>(), BYTES, comm, on)
                };
                communicator::run(self.api, &session, Operation::AllGather.of::<T>(len), stream, enqueue)
            })
        })
    }

    /// As [`Comm::reduce_scatter`], into `output`.
    pub fn reduce_scatter<T: Element, S: DeviceStream>(
        &self,
        data: &impl DeviceBuffer<T, S>,
        output: &mut impl DeviceBufferMut<T, S>,
        op: ReduceOp,
        stream: &S,
    ) -> Result<(), Error> {
        let (session, kind) = (self.comm.session()?, data_type::<T>()?);
        data.read(stream, |data, len| {
            output.write(stream, |output, room| {
                let signature = Signature { on_device: true, ..Operation::ReduceScatter(op).of::<T>(len) };
                require_len(room, even_part(&session, signature, len)?)?;
                // SAFETY: as in `all_gather`.
                let enqueue = |comm, on| unsafe {
                    (self.api.reduce_scatter)(at(data), at(output), room, kind, operator(op), comm, on)
                };
                communicator::run(self.api, &session, signature, stream, enqueue)
            })
        })
    }

    /// As [`Comm::all_to_all`], into `output`.
    pub fn all_to_all<T: Element, S: DeviceStream>(
        &self,
        data: &impl DeviceBuffer<T, S>,
        output: &mut impl DeviceBufferMut<T, S>,
        stream: &S,
    ) -> Result<(), Error> {
        let (session, api) = (self.comm.session()?, self.api);
        data.read(stream, |data, len| {
            output.write(stream, |output, room| {
                let signature = Signature { on_device: true, ..Operation::AllToAll.of::<T>(len) };
                let part = even_part(&session, signature, len)? * size_of::<T>();
                require_len(room, len)?;
                // SAFETY: as in `all_gather`, and each offset is that of one of the equal parts.
                let enqueue = |comm, on| unsafe {
                    let mut statuses = vec![(api.group_start)()];
                    for (peer, offset) in
                        (0..session.size()).map(|peer| (peer as c_int, (peer * part) as u64))
                    {
                        statuses.push((api.send)(at(data + offset), part, BYTES, peer, comm, on));
                        statuses.push((api.recv)(at(output + offset), part, BYTES, peer, comm, on));
                    }
                    statuses.push((api.group_end)());
                    statuses.into_iter().find(|status| *status != SUCCESS).unwrap_or(SUCCESS)
                };
                communicator::run(api, &session, signature, stream, enqueue)
            })
        })
    }

    /// This rank and `other` alone, so that a transfer does not need the rest to make a communicator.
    fn pair(&self, other: usize) -> Result<Team, Error> {
        let (session, own) = (self.comm.session()?, self.rank());
        if session.check_member(other)? == own {
            return Err(error(ErrorKind::Argument, "a rank cannot send to itself"));
        }
        let members =
            Members::Listed([own.min(other), own.max(other)].map(|position| session.member(position)).into());
        Ok(Team { line: session.team.line, members, position: usize::from(own > other) })
    }

    /// Sends `data` to one rank. Unlike [`Comm::send`], it waits for that rank's [`Nccl::recv`].
    pub fn send<T: Element, S: DeviceStream>(
        &self,
        data: &impl DeviceBuffer<T, S>,
        to: usize,
        stream: &S,
    ) -> Result<(), Error> {
        let pair = self.pair(to)?;
        let (session, peer) = (Session::new(&self.comm.context, &pair)?, 1 - pair.position as c_int);
        data.read(stream, |data, len| {
            // SAFETY: as in `all_reduce`.
            let enqueue =
                |comm, on| unsafe { (self.api.send)(at(data), len * size_of::<T>(), BYTES, peer, comm, on) };
            communicator::run(
                self.api,
                &session,
                Operation::TransferFrom(pair.position).of::<T>(len),
                stream,
                enqueue,
            )
        })
    }

    /// Fills `data` with what that rank sends, which must be as long.
    pub fn recv<T: Element, S: DeviceStream>(
        &self,
        data: &mut impl DeviceBufferMut<T, S>,
        from: usize,
        stream: &S,
    ) -> Result<(), Error> {
        let pair = self.pair(from)?;
        let (session, peer) = (Session::new(&self.comm.context, &pair)?, 1 - pair.position);
        data.write(stream, |data, len| {
            // SAFETY: as in `all_reduce`.
            let enqueue = |comm, on| unsafe {
                (self.api.recv)(at(data), len * size_of::<T>(), BYTES, peer as c_int, comm, on)
            };
            communicator::run(self.api, &session, Operation::TransferFrom(peer).of::<T>(len), stream, enqueue)
        })
    }
}

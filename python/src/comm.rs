//! Collectives on Python's buffers. Each waits without the GIL.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use rankwise::{Element, Error, ReduceOp};
use rankwise_proto::element::ElementKind;
use serde_bytes::ByteBuf;

use crate::errors::raise;
use crate::fork::refuse_if_forked;
use crate::memory::{Exported, Memory};
use crate::msgpack::{from_python, kind_of, list_of, to_python};

#[derive(Clone, Copy)]
enum Collective {
    AllReduce(ReduceOp),
    Broadcast(usize),
    Recv(usize),
    Send(usize),
    AllGather,
    ReduceScatter(ReduceOp),
    AllToAll,
}

fn reduce_op(name: &str) -> PyResult<ReduceOp> {
    Ok(match name {
        "sum" => ReduceOp::Sum,
        "product" => ReduceOp::Product,
        "min" => ReduceOp::Min,
        "max" => ReduceOp::Max,
        "mean" => ReduceOp::Mean,
        _ => {
            let choices = "\"sum\", \"product\", \"min\", \"max\" and \"mean\"";
            return Err(PyValueError::new_err(format!("`op` cannot be {name:?}; the choices are {choices}")));
        }
    })
}

/// An array's bytes, and the name of its dtype.
#[derive(FromPyObject)]
struct Data<'py>(Bound<'py, PyAny>, String);

#[pyclass(frozen, module = "rankwise._native")]
pub struct Comm(pub rankwise::Comm);

impl Comm {
    fn wait<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&rankwise::Comm) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        refuse_if_forked(py)?;
        py.detach(|| work(&self.0)).map_err(|error| raise(py, &error))
    }

    /// Gives the result of a collective that does not work in place.
    fn run_on<T: Element>(
        &self,
        py: Python<'_>,
        collective: Collective,
        mut data: Exported,
    ) -> PyResult<Option<Memory>> {
        fn unaligned(_: bytemuck::PodCastError) -> PyErr {
            PyValueError::new_err("the array is not aligned for its dtype; pass a copy")
        }
        fn read<T: Element>(data: &Exported) -> PyResult<&[T]> {
            if data.bytes().is_empty() {
                Ok(&[])
            } else {
                bytemuck::try_cast_slice(data.bytes()).map_err(unaligned)
            }
        }
        fn write<T: Element>(data: &mut Exported) -> PyResult<&mut [T]> {
            match data.bytes_mut()? {
                [] => Ok(&mut []),
                bytes => bytemuck::try_cast_slice_mut(bytes).map_err(unaligned),
            }
        }
        let made = match collective {
            Collective::AllReduce(op) => {
                let data = write::<T>(&mut data)?;
                self.wait(py, |comm| comm.all_reduce(data, op).map(|()| None))
            }
            Collective::Broadcast(root) => {
                let data = write::<T>(&mut data)?;
                self.wait(py, |comm| comm.broadcast(data, root).map(|()| None))
            }
            Collective::Recv(from) => {
                let data = write::<T>(&mut data)?;
                self.wait(py, |comm| comm.recv(data, from).map(|()| None))
            }
            Collective::Send(to) => {
                let data = read::<T>(&data)?;
                self.wait(py, |comm| comm.send(data, to).map(|()| None))
            }
            Collective::AllGather => {
                let data = read::<T>(&data)?;
                self.wait(py, |comm| comm.all_gather(data).map(Some))
            }
            Collective::ReduceScatter(op) => {
                let data = read::<T>(&data)?;
                self.wait(py, |comm| comm.reduce_scatter(data, op).map(Some))
            }
            Collective::AllToAll => {
                let data = read::<T>(&data)?;
                self.wait(py, |comm| comm.all_to_all(data).map(Some))
            }
        };
        Ok(made?.map(Memory::of))
    }

    fn run(&self, collective: Collective, Data(buffer, dtype): Data<'_>) -> PyResult<Option<Memory>> {
        let run_on = match kind_of(&dtype) {
            Some(ElementKind::I8) => Self::run_on::<i8>,
            Some(ElementKind::I16) => Self::run_on::<i16>,
            Some(ElementKind::I32) => Self::run_on::<i32>,
            Some(ElementKind::I64) => Self::run_on::<i64>,
            Some(ElementKind::U8) => Self::run_on::<u8>,
            Some(ElementKind::U16) => Self::run_on::<u16>,
            Some(ElementKind::U32) => Self::run_on::<u32>,
            Some(ElementKind::U64) => Self::run_on::<u64>,
            Some(ElementKind::F16) => Self::run_on::<f16>,
            Some(ElementKind::Bf16) => Self::run_on::<bf16>,
            Some(ElementKind::F32) => Self::run_on::<f32>,
            Some(ElementKind::F64) => Self::run_on::<f64>,
            Some(ElementKind::F8E4M3) => Self::run_on::<F8E4M3>,
            Some(ElementKind::F8E5M2) => Self::run_on::<F8E5M2>,
            _ if matches!(collective, Collective::AllReduce(_) | Collective::ReduceScatter(_)) => {
                let problem =
                    format!("values of dtype {dtype} cannot be reduced; convert them to integers or floats");
                return Err(PyTypeError::new_err(problem));
            }
            // The rest only move bytes.
            _ => Self::run_on::<u8>,
        };
        run_on(self, buffer.py(), collective, Exported::new(&buffer)?)
    }
}

#[pymethods]
impl Comm {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn axis(&self, name: &str) -> Self {
        Self(self.0.axis(name))
    }

    fn across(&self, py: Python<'_>, first: &str, second: &str) -> PyResult<Self> {
        self.wait(py, |comm| comm.across(first, second)).map(Self)
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, rankwise::Comm::barrier)
    }

    fn all_reduce(&self, data: Data<'_>, op: &str) -> PyResult<()> {
        self.run(Collective::AllReduce(reduce_op(op)?), data).map(drop)
    }

    fn broadcast(&self, data: Data<'_>, root: usize) -> PyResult<()> {
        self.run(Collective::Broadcast(root), data).map(drop)
    }

    fn recv(&self, data: Data<'_>, source: usize) -> PyResult<()> {
        self.run(Collective::Recv(source), data).map(drop)
    }

    fn send(&self, data: Data<'_>, to: usize) -> PyResult<()> {
        self.run(Collective::Send(to), data).map(drop)
    }

    fn all_gather(&self, data: Data<'_>) -> PyResult<Option<Memory>> {
        self.run(Collective::AllGather, data)
    }

    fn reduce_scatter(&self, data: Data<'_>, op: &str) -> PyResult<Option<Memory>> {
        self.run(Collective::ReduceScatter(reduce_op(op)?), data)
    }

    fn all_to_all(&self, data: Data<'_>) -> PyResult<Option<Memory>> {
        self.run(Collective::AllToAll, data)
    }

    fn broadcast_bytes(&self, py: Python<'_>, bytes: &[u8], root: usize) -> PyResult<Vec<u8>> {
        let mut bytes = ByteBuf::from(bytes);
        self.wait(py, |comm| comm.broadcast_value(&mut bytes, root))?;
        Ok(bytes.into_vec())
    }

    fn broadcast_msgpack<'py>(&self, value: &Bound<'py, PyAny>, root: usize) -> PyResult<Bound<'py, PyAny>> {
        let mut sent = from_python(value)?;
        self.wait(value.py(), |comm| comm.broadcast_value(&mut sent, root))?;
        to_python(value.py(), &sent)
    }

    fn all_gather_msgpack<'py>(&self, value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let own = from_python(value)?;
        list_of(value.py(), self.wait(value.py(), |comm| comm.all_gather_values(&own))?.iter())
    }

    fn all_gather_bytes(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        let gathered = self.wait(py, |comm| comm.all_gather_values(&ByteBuf::from(bytes)))?;
        Ok(gathered.into_iter().map(ByteBuf::into_vec).collect())
    }
}

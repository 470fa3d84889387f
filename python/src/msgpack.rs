//! Python values as MessagePack, and back. Arrays, `Remote`s and handles stand in it as stubs.

use std::borrow::Borrow;

use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use rankwise_proto::element::ElementKind;
use rankwise_transport::payload::stubs::{self, Array};
use rankwise_transport::payload::{MAX_DEPTH, attachments};
use rankwise_transport::shm::Block;
use rmpv::Value;

use crate::hooks::hook;
use crate::memory::{Exported, LONG_COPY, Received, unchanged_block};

/// As numpy and PyTorch name it.
pub fn dtype_of(kind: ElementKind) -> &'static str {
    match kind {
        ElementKind::I8 => "int8",
        ElementKind::I16 => "int16",
        ElementKind::I32 => "int32",
        ElementKind::I64 => "int64",
        ElementKind::U8 => "uint8",
        ElementKind::U16 => "uint16",
        ElementKind::U32 => "uint32",
        ElementKind::U64 => "uint64",
        ElementKind::F16 => "float16",
        ElementKind::Bf16 => "bfloat16",
        ElementKind::F32 => "float32",
        ElementKind::F64 => "float64",
        ElementKind::F8E4M3 => "float8_e4m3fn",
        ElementKind::F8E5M2 => "float8_e5m2",
    }
}

pub fn kind_of(dtype: &str) -> Option<ElementKind> {
    ElementKind::ALL.into_iter().find(|kind| dtype_of(*kind) == dtype)
}

pub fn from_python(value: &Bound<'_, PyAny>) -> PyResult<Value> {
    convert(value, 0)
}

fn convert(value: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
    if depth > MAX_DEPTH {
        let problem = format!("it holds itself, or is nested more than {MAX_DEPTH} levels deep; flatten it");
        return Err(PyValueError::new_err(problem));
    }
    let member = |member: Bound<'_, PyAny>| convert(&member, depth + 1);
    if value.is_none() {
        Ok(Value::Nil)
    } else if let Ok(flag) = value.cast::<PyBool>() {
        Ok(flag.is_true().into())
    } else if value.is_instance_of::<PyInt>() {
        let integer =
            value.extract::<i64>().map(Value::from).or_else(|_| value.extract::<u64>().map(Value::from));
        let problem = "an integer in it has more than 64 bits; declare a `String`, and send it as text";
        integer.map_err(|_| PyOverflowError::new_err(problem))
    } else if let Ok(number) = value.cast::<PyFloat>() {
        Ok(number.value().into())
    } else if let Ok(text) = value.cast::<PyString>() {
        fits(text.to_str()?).map(Value::from)
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        fits(bytes.as_bytes()).map(Value::from)
    } else if let Ok(list) = value.cast::<PyList>() {
        list.iter().map(member).collect()
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        tuple.iter().map(member).collect()
    } else if let Ok(dict) = value.cast_exact::<PyDict>() {
        // Over a copy, since a member's conversion runs Python, in which another thread may change the dict.
        let entry = |(key, value)| Ok((member(key)?, member(value)?));
        dict.copy()?.iter().map(entry).collect::<PyResult<_>>().map(Value::Map)
    } else if let Some(stub) = array_stub(value)? {
        Ok(Value::Binary(stub))
    } else {
        member(hook(intern!(value.py(), "as_builtin"))?.call1((value,))?)
    }
}

/// MessagePack's lengths have 32 bits.
fn fits<T: AsRef<[u8]> + ?Sized>(bytes: &T) -> PyResult<&T> {
    let too_long = |_| PyOverflowError::new_err("a text or `bytes` in it has 4 GiB or more; send an array");
    u32::try_from(bytes.as_ref().len()).map(|_| bytes).map_err(too_long)
}

/// `None` unless it is an array whose elements a `Buffer` can have, in a call's value.
fn array_stub(value: &Bound<'_, PyAny>) -> PyResult<Option<Vec<u8>>> {
    let py = value.py();
    if !attachments::is_open() {
        return Ok(None);
    }
    let parts = hook(intern!(py, "array_parts"))?.call1((value,))?;
    let parts: Option<(Bound<'_, PyAny>, String, Vec<usize>)> = parts.extract()?;
    let Some((buffer, dtype, shape)) = parts else { return Ok(None) };
    let Some(kind) = kind_of(&dtype) else { return Ok(None) };
    let buffer = Exported::new(&buffer)?;
    let bytes = buffer.bytes();
    let is_aligned = |block: &Block| block.as_ptr().addr().is_multiple_of(kind.size());
    let block = match unchanged_block(buffer.addresses()).filter(is_aligned) {
        Some(block) => block,
        None if bytes.len() < LONG_COPY => Block::copy_of(bytes)?,
        None => py.detach(|| Block::copy_of(bytes))?,
    };
    Ok(Array::shaped(kind, block, &shape).and_then(|array| array.attach()))
}

pub fn list_of(py: Python<'_>, items: impl Iterator<Item: Borrow<Value>>) -> PyResult<Bound<'_, PyAny>> {
    items.map(|item| to_python(py, item.borrow())).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
}

pub fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Nil => Ok(py.None().into_bound(py)),
        Value::Boolean(flag) => flag.into_bound_py_any(py),
        Value::Integer(integer) => match integer.as_i64() {
            Some(integer) => integer.into_bound_py_any(py),
            None => integer.as_u64().into_bound_py_any(py),
        },
        Value::F32(number) => number.into_bound_py_any(py),
        Value::F64(number) => number.into_bound_py_any(py),
        Value::String(text) => PyString::from_bytes(py, text.as_bytes()).map(Bound::into_any),
        Value::Binary(bytes) | Value::Ext(_, bytes) => bytes_or_stub(py, bytes),
        Value::Array(items) => list_of(py, items.iter()),
        Value::Map(entries) => {
            let dict = PyDict::new(py);
            for (key, value) in entries {
                dict.set_item(key_of(py, key)?, to_python(py, value)?)?;
            }
            Ok(dict.into_any())
        }
    }
}

/// A list cannot be a key, so here it is a tuple.
fn key_of<'py>(py: Python<'py>, key: &Value) -> PyResult<Bound<'py, PyAny>> {
    if key.is_map() {
        let problem =
            "a map in it has a struct or a variant with fields as a key, which no dict can; send pairs";
        return Err(PyValueError::new_err(problem));
    }
    let Value::Array(items) = key else { return to_python(py, key) };
    let items = items.iter().map(|item| key_of(py, item)).collect::<PyResult<Vec<_>>>()?;
    PyTuple::new(py, items).map(Bound::into_any)
}

fn bytes_or_stub<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    if bytes.starts_with(&stubs::REMOTE) {
        return hook(intern!(py, "remote_from"))?.call1((bytes,));
    }
    if bytes.starts_with(&stubs::HANDLE) {
        return hook(intern!(py, "handle_from"))?.call1((bytes,));
    }
    let array = Array::from_stub(bytes).map_err(|cause| PyValueError::new_err(cause.to_string()))?;
    let Some(array) = array else { return bytes.into_bound_py_any(py) };
    let (dtype, shape, len) = (dtype_of(array.kind), array.shape(), array.block.len());
    hook(intern!(py, "array_from_parts"))?.call1((Received::new(array.block)?.part(0, len), dtype, shape))
}

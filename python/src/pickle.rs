//! Python values in payloads: a table of buffers, and then the pickle. The buffers' bytes travel in blocks.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rankwise_transport::payload::attachments;
use rankwise_transport::shm::{Block, Draft};

use crate::hooks::hook;
use crate::memory::{Exported, LONG_COPY, Received, unchanged_block};
use crate::scalars;

const PROTOCOL: u8 = 5;

/// What vector instructions and PyTorch prefer.
const ALIGNMENT: usize = 64;

/// A buffer's entry in the table: its block's index, its offset there, and its length.
type Place = [u64; 3];

/// Whether `value` is only numbers, text and shallow containers of them, for which the plain pickler is several
/// times quicker. At most `budget` values are looked at.
fn is_plain(value: &Bound<'_, PyAny>, depth: usize, budget: &mut usize) -> bool {
    *budget = budget.saturating_sub(1);
    if value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyBytes>()
        || value.is_none()
    {
        return true;
    }
    if depth == 0 || *budget == 0 {
        return false;
    }
    let mut is_plain_member = |member: Bound<'_, PyAny>| is_plain(&member, depth - 1, budget);
    if let Ok(list) = value.cast_exact::<PyList>() {
        list.iter().all(is_plain_member)
    } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
        tuple.iter().all(is_plain_member)
    } else if let Ok(dict) = value.cast_exact::<PyDict>() {
        dict.iter().all(|(key, member)| is_plain_member(key) && is_plain_member(member))
    } else {
        false
    }
}

fn attach(block: &Block) -> io::Result<u64> {
    attachments::attach_block(block).map(u64::from).ok_or_else(|| io::Error::other("it has too many buffers"))
}

/// Those that have to be copied share one block, so that many small arrays cost no more than a large one.
fn attach_all(py: Python<'_>, buffers: &[Exported]) -> io::Result<Vec<Place>> {
    let mut places = Vec::with_capacity(buffers.len());
    let mut copied = Vec::new();
    let mut size = 0_usize;
    for (position, buffer) in buffers.iter().enumerate() {
        let len = buffer.bytes().len();
        if let Some(block) = unchanged_block(buffer.addresses()) {
            places.push([attach(&block)?, 0, len as u64]);
            continue;
        }
        let offset = size.next_multiple_of(ALIGNMENT);
        places.push([0, offset as u64, len as u64]);
        copied.push((position, offset));
        size = offset + len;
    }
    if copied.is_empty() {
        return Ok(places);
    }
    let pack = || {
        let mut draft = Draft::new(size)?;
        for &(position, offset) in &copied {
            let bytes = buffers[position].bytes();
            draft.bytes_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        io::Result::Ok(draft.finish())
    };
    let index = attach(&if size < LONG_COPY { pack() } else { py.detach(pack) }?)?;
    for (position, _) in copied {
        places[position][0] = index;
    }
    Ok(places)
}

/// With `is_stored`, another run of the program will read it.
pub fn write(value: &Bound<'_, PyAny>, is_stored: bool, into: &mut Vec<u8>) -> PyResult<()> {
    let (py, start) = (value.py(), into.len());
    into.extend_from_slice(&0_u32.to_le_bytes());
    if scalars::write(value, into).is_some() {
        return Ok(());
    }
    into.truncate(start);
    let (pickle, places) = if is_plain(value, 6, &mut (1 << 20)) {
        (hook(intern!(py, "dumps"))?.call1((value, PROTOCOL))?, Vec::new())
    } else {
        let dumped = hook(intern!(py, "dump_with_buffers"))?.call1((value, is_stored))?;
        let (pickle, buffers): (Bound<'_, PyAny>, Vec<Bound<'_, PyAny>>) = dumped.extract()?;
        (pickle, attach_all(py, &buffers.iter().map(Exported::new).collect::<PyResult<Vec<_>>>()?)?)
    };
    into.extend_from_slice(&u32::try_from(places.len())?.to_le_bytes());
    into.extend(places.iter().flatten().flat_map(|number| number.to_le_bytes()));
    let pickle = pickle.cast::<PyBytes>()?.as_bytes();
    into.try_reserve(pickle.len()).map_err(io::Error::from)?;
    into.extend_from_slice(pickle);
    Ok(())
}

pub fn read<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let damaged = || PyValueError::new_err("its table of buffers is damaged");
    let (count, rest) = bytes.split_first_chunk().ok_or_else(damaged)?;
    let table_len = u32::from_le_bytes(*count) as usize * size_of::<Place>();
    let (table, pickle) = rest.split_at_checked(table_len).ok_or_else(damaged)?;
    if let Some(scalar) = scalars::read(py, pickle) {
        return Ok(scalar);
    }
    let pickle = PyBytes::new_with(py, pickle.len(), |bytes| {
        bytes.copy_from_slice(pickle);
        Ok(())
    })?;
    let loads = hook(intern!(py, "loads"))?;
    if table.is_empty() {
        return loads.call1((pickle,));
    }
    let numbers: Vec<usize> =
        table.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes) as usize).collect();
    let mut blocks = BTreeMap::new();
    let buffers = PyList::empty(py);
    for &[index, offset, len] in numbers.as_chunks().0 {
        let received = match blocks.entry(index) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let block = u32::try_from(index).ok().and_then(attachments::block).ok_or_else(damaged)?;
                unknown.insert(Received::new(block)?)
            }
        };
        buffers.append(received.part(offset, len).ok_or_else(damaged)?)?;
    }
    let keywords = PyDict::new(py);
    keywords.set_item(intern!(py, "buffers"), buffers)?;
    loads.call((pickle,), Some(&keywords))
}

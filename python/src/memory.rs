//! Bytes that Rust owns, as a writable Python buffer, and the bytes of Python's buffers.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use rankwise_transport::shm::{Block, PrivateView};

/// Other threads may run during a copy of this many bytes.
pub const LONG_COPY: usize = 1 << 20;

/// The received blocks that are mapped, by their first address. It is locked only with the GIL held.
static MAPPED: Mutex<BTreeMap<usize, Weak<Received>>> = Mutex::new(BTreeMap::new());

/// A block that has arrived, for as long as some array lies in it.
pub struct Received(PrivateView);

impl Received {
    pub fn new(block: Block) -> std::io::Result<Arc<Self>> {
        let received = Arc::new(Self(PrivateView::new(block)?));
        if received.0.is_mapped() {
            MAPPED.lock().insert(received.0.addresses().start, Arc::downgrade(&received));
        }
        Ok(received)
    }

    /// `None` if that is not within the block.
    pub fn part(self: &Arc<Self>, offset: usize, len: usize) -> Option<Memory> {
        let all = self.0.addresses();
        (offset.checked_add(len)? <= all.len()).then(|| Memory {
            address: all.start + offset,
            len,
            _owner: Box::new(self.clone()),
        })
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        if self.0.is_mapped() {
            MAPPED.lock().remove(&self.0.addresses().start);
        }
    }
}

/// The block that arrived with the bytes at `addresses`, if they are unchanged, so that they can go on uncopied.
///
/// They must be at least half of it. Whoever gets a part keeps all of it in memory.
pub fn unchanged_block(addresses: Range<usize>) -> Option<Block> {
    let received = MAPPED.lock().range(..=addresses.start).next_back()?.1.upgrade()?;
    let view = &received.0;
    if addresses.len() < view.addresses().len() / 2 { None } else { view.unwritten(addresses) }
}

/// Writable bytes, which stay for as long as this object.
#[pyclass(frozen, module = "rankwise._native")]
pub struct Memory {
    address: usize,
    len: usize,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Memory {
    pub fn of<T: bytemuck::Pod + Send + Sync>(mut elements: Vec<T>) -> Self {
        let len = size_of_val(&elements[..]);
        Self { address: elements.as_mut_ptr().expose_provenance(), len, _owner: Box::new(elements) }
    }
}

#[pymethods]
impl Memory {
    /// For a tensor, which has no buffer of its own. `owner` must keep the bytes where they are.
    #[new]
    fn new(address: usize, len: usize, owner: Py<PyAny>) -> Self {
        Self { address, len, _owner: Box::new(owner) }
    }

    unsafe fn __getbuffer__(slf: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Self { address, len, .. } = *slf.get();
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: Python passes a valid view. That takes a reference to this object, whose owner keeps the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), start, len.cast_signed(), 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}

/// The bytes of a contiguous Python buffer, which cannot be resized or freed while this lives.
pub struct Exported(PyUntypedBuffer);

impl Exported {
    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(object)?;
        if buffer.is_c_contiguous() {
            Ok(Self(buffer))
        } else {
            Err(PyBufferError::new_err("it is not contiguous"))
        }
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.0.buf_ptr().addr();
        start..start + self.0.len_bytes()
    }

    pub fn bytes(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the export keeps these bytes. As with numpy's own functions, the user must not write to an
            // array from another thread while it is being read.
            len => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), len) },
        }
    }

    pub fn bytes_mut(&mut self) -> PyResult<&mut [u8]> {
        match self.0.len_bytes() {
            _ if self.0.readonly() => Err(PyBufferError::new_err("it is read-only")),
            0 => Ok(&mut []),
            // SAFETY: as in `bytes`, and the exporter has allowed writes.
            len => Ok(unsafe { std::slice::from_raw_parts_mut(self.0.buf_ptr().cast(), len) }),
        }
    }
}

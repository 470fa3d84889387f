//! What stands in MessagePack for a worker's handle, and for an array or a `Remote`, whose substance is among the
//! value's attachments.
//!
//! Each is a byte string with an opening of its own. So a reader that knows no types can tell them from other values,
//! and an untagged enum cannot take other bytes for one.

use rankwise_proto::element::ElementKind;

use super::attachments;
use super::error::CodecError;
use crate::shm::Block;

/// The kind of its elements follows, the index of its block, and its shape if it has one.
const ARRAY: [u8; 8] = *b"\xffrw\xc1buf\0";

/// Its pieces follow.
pub const REMOTE: [u8; 8] = *b"\xffrw\xc1ref\0";

/// Its `HandleId` follows.
pub const HANDLE: [u8; 8] = *b"\xffrw\xc1hdl\0";

/// Never, unless a call's value is being read.
pub fn is_remote(bytes: &[u8]) -> bool {
    bytes.starts_with(&REMOTE) && attachments::is_open()
}

/// A `Buffer`, or an array of Python's in row-major order.
#[derive(Clone, Debug)]
pub struct Array {
    pub kind: ElementKind,
    pub block: Block,
    /// Empty if it has one axis.
    shape: Vec<usize>,
}

impl Array {
    pub fn flat(kind: ElementKind, block: Block) -> Self {
        Self { kind, block, shape: Vec::new() }
    }

    /// `None` unless the shape fills the block.
    pub fn shaped(kind: ElementKind, block: Block, shape: &[usize]) -> Option<Self> {
        let size = shape.iter().try_fold(kind.size(), |size, &length| size.checked_mul(length))?;
        let shape = if shape.len() > 1 { shape.to_vec() } else { Vec::new() };
        (size == block.len()).then_some(Self { kind, block, shape })
    }

    pub fn shape(&self) -> Vec<usize> {
        if self.shape.is_empty() { vec![self.block.len() / self.kind.size()] } else { self.shape.clone() }
    }

    /// Its stub, if a call's value is being written or read.
    pub fn attach(&self) -> Option<Vec<u8>> {
        let index = attachments::attach_block(&self.block)?;
        let mut stub = [&ARRAY[..], &[self.kind as u8], &index.to_le_bytes()].concat();
        stub.extend(self.shape.iter().flat_map(|&length| (length as u64).to_le_bytes()));
        Some(stub)
    }

    /// `None` if the bytes are no stub, as they never are unless a call's value is being read.
    ///
    /// # Errors
    /// When the stub does not fit its block.
    pub fn from_stub(bytes: &[u8]) -> Result<Option<Self>, CodecError> {
        let Some(fields) = bytes.strip_prefix(&ARRAY).filter(|_| attachments::is_open()) else {
            return Ok(None);
        };
        Self::from_fields(fields).map(Some).ok_or_else(|| CodecError::new("an array in it is damaged"))
    }

    fn from_fields(fields: &[u8]) -> Option<Self> {
        let (&[kind, index @ ..], shape) = fields.split_first_chunk::<5>()?;
        let kind = *ElementKind::ALL.get(usize::from(kind))?;
        let block = attachments::block(u32::from_le_bytes(index))?;
        let (lengths, []) = shape.as_chunks() else { return None };
        let mut shape: Vec<usize> =
            lengths.iter().map(|length| u64::from_le_bytes(*length) as usize).collect();
        if shape.is_empty() {
            shape.push(block.len() / kind.size());
        }
        Self::shaped(kind, block, &shape)
    }
}

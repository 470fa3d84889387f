//! Encoded arguments and results: values one after another, each behind its lead.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use rankwise_proto::ids::RemoteId;
use rankwise_proto::messages::relay::BundlePart;

use super::attachments::{AnyHandle, Attachments};
use super::inline::{FEW, Inline};
use crate::shm::{Block, SHARED_FROM};

/// What a block's entry in a frame takes.
const BLOCK_OVERHEAD: u64 = 8;

/// Encoded arguments, or an encoded result. Clones share everything.
#[derive(Clone, Debug, Default)]
pub struct Payload {
    pub inline: Inline,
    pub(super) attachments: Option<Arc<Attachments>>,
}

impl Payload {
    #[inline]
    pub fn new(inline: impl Into<Inline>, blocks: Vec<Block>) -> Self {
        Self {
            inline: inline.into(),
            attachments: (!blocks.is_empty())
                .then(|| Arc::new(Attachments { blocks, ..Attachments::default() })),
        }
    }

    /// The size that counts against `max_message`.
    #[inline]
    pub fn size(&self) -> u64 {
        self.inline.len() as u64
            + self.blocks().iter().map(|block| block.len() as u64 + BLOCK_OVERHEAD).sum::<u64>()
    }

    /// Whether both are clones of one payload.
    pub fn is_same(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|payload| payload.attachments.as_ref().map(Arc::as_ptr));
        own == others
            && if let Inline::Few(..) = self.inline {
                self.bytes() == other.bytes()
            } else {
                std::ptr::eq(self.bytes(), other.bytes())
            }
    }

    /// The bytes that are in no block.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.inline
    }

    /// Bytes that are no encoded values. Many go into a block, if there is memory for one.
    pub fn raw(bytes: &[u8]) -> Self {
        let block = (bytes.len() >= SHARED_FROM).then(|| Block::copy_of(bytes).ok()).flatten();
        block.map_or_else(|| bytes.to_vec().into(), |block| Self::new(Vec::new(), vec![block]))
    }

    /// What [`Self::raw`] was given.
    pub fn raw_bytes(&self) -> &[u8] {
        self.blocks().first().map_or(&self.inline, |block| block)
    }

    /// As [`Self::raw_bytes`], in a form whose parts share them.
    pub fn into_raw(self) -> Bytes {
        match self.blocks().first() {
            Some(block) => Bytes::from_owner(block.clone()),
            None => self.inline.part(0..self.inline.len()),
        }
    }

    #[inline]
    pub fn blocks(&self) -> &[Block] {
        self.attachments.as_ref().map_or(&[], |attachments| &attachments.blocks)
    }

    /// What keeps the values that it refers to alive. Handles do not travel; headers carry references in their place.
    #[inline]
    pub fn handles(&self) -> impl Iterator<Item = &AnyHandle> {
        self.attachments.iter().flat_map(|attachments| attachments.handles.values())
    }

    /// Adds a handle that this end made of a reference in the header.
    pub fn attach_handle(&mut self, id: RemoteId, handle: AnyHandle) {
        Arc::make_mut(self.attachments.get_or_insert_default()).handles.insert(id, handle);
    }

    pub fn handle(&self, id: RemoteId) -> Option<&AnyHandle> {
        self.attachments.as_ref()?.handles.get(&id)
    }

    /// Adds those of `other`.
    pub fn share_handles(&mut self, other: &Self) {
        for (&id, handle) in other.attachments.iter().flat_map(|attachments| &attachments.handles) {
            self.attach_handle(id, handle.clone());
        }
    }

    /// The same bytes, with no handles.
    pub fn without_handles(&self) -> Self {
        Self::new(self.inline.clone(), self.blocks().to_vec())
    }

    /// The bundle, and the place of each.
    pub fn bundle<'a>(payloads: impl Iterator<Item = &'a Self>) -> (Self, Vec<BundlePart>) {
        let mut payloads = payloads.peekable();
        let first = payloads.next();
        if let (Some(only), None) = (first, payloads.peek()) {
            let place =
                BundlePart { bytes: 0..only.bytes().len(), blocks: (0..only.blocks().len()).collect() };
            return (only.without_handles(), vec![place]);
        }
        let mut bytes = Vec::new();
        let mut blocks = Vec::new();
        let mut starts = HashMap::new();
        let mut indices = HashMap::new();
        let part = |payload: &Self| {
            let own = payload.bytes();
            let start = *starts.entry(std::ptr::from_ref(own)).or_insert_with(|| {
                bytes.extend_from_slice(own);
                bytes.len() - own.len()
            });
            let index = |block: &Block| {
                *indices.entry(&raw const block[..]).or_insert_with(|| {
                    blocks.push(block.clone());
                    blocks.len() - 1
                })
            };
            BundlePart {
                bytes: start..start + own.len(),
                blocks: payload.blocks().iter().map(index).collect(),
            }
        };
        let parts = first.into_iter().chain(payloads).map(part).collect();
        (Self::new(bytes, blocks), parts)
    }

    /// One payload of this bundle. `None` if the place is not within it.
    pub fn unbundle(&self, part: &BundlePart) -> Option<Self> {
        let bytes = self.bytes().get(part.bytes.clone())?;
        let inline = if bytes.len() <= FEW {
            Inline::copy_of(bytes)
        } else {
            Inline::Many(self.inline.part(part.bytes.clone()))
        };
        let blocks =
            part.blocks.iter().map(|&index| self.blocks().get(index).cloned()).collect::<Option<_>>()?;
        Some(Self::new(inline, blocks))
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Self { inline: bytes.into(), attachments: None }
    }
}

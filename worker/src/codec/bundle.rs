//! Several ranks' payloads as one, in which whatever they share is there once.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Payload;
use super::inline::Inline;

/// Where one payload is in a bundle.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    bytes: Range<usize>,
    blocks: Vec<usize>,
}

impl Payload {
    /// The bundle, and the place of each.
    pub fn bundle<'a>(payloads: impl Iterator<Item = &'a Self>) -> (Self, Vec<Place>) {
        let (mut bytes, mut blocks) = (Vec::new(), Vec::new());
        let (mut starts, mut indices) = (HashMap::new(), HashMap::new());
        let place = |payload: &Self| {
            let own = payload.bytes();
            let start = *starts.entry(std::ptr::from_ref(own)).or_insert_with(|| {
                bytes.extend_from_slice(own);
                bytes.len() - own.len()
            });
            let index = |block: &crate::buffer::Block| {
                *indices.entry(&raw const block[..]).or_insert_with(|| {
                    blocks.push(block.clone());
                    blocks.len() - 1
                })
            };
            Place { bytes: start..start + own.len(), blocks: payload.blocks().iter().map(index).collect() }
        };
        let places = payloads.map(place).collect();
        (Self::new(bytes, blocks), places)
    }

    /// One payload of this bundle. `None` if the place is not within it.
    pub fn unbundle(&self, place: &Place) -> Option<Self> {
        self.bytes().get(place.bytes.clone())?;
        let blocks =
            place.blocks.iter().map(|&index| self.blocks().get(index).cloned()).collect::<Option<_>>()?;
        Some(Self::new(Inline::Many(self.inline.part(place.bytes.clone())), blocks))
    }
}

//! A block's bytes as memory that this process may write, and in which no other process sees a write.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memmap2::MmapRaw;
use parking_lot::Mutex;

use super::block::Block;

/// Bits of an entry in /proc/self/pagemap.
const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
const OF_THE_FILE: u64 = 1 << 61;

enum Memory {
    /// Copy on write, over the block's whole segment.
    Mapped(MmapRaw),
    /// A copy, in units that are aligned for every element.
    Copied { _units: Vec<u128> },
}

/// A shared block is not copied until a page of it is written, and then only that page.
pub struct PrivateView {
    /// Its lease keeps the segment's maker from changing the pages that have not been written here.
    block: Block,
    memory: Memory,
    address: usize,
}

impl PrivateView {
    /// # Errors
    /// When the process is out of memory or of mappings.
    pub fn new(block: Block) -> io::Result<Self> {
        let (address, memory) = match block.lease() {
            Some((lease, start)) => {
                let map = lease.map_privately()?;
                (map.as_mut_ptr().expose_provenance() + start, Memory::Mapped(map))
            }
            None => {
                let units = block.len().div_ceil(size_of::<u128>());
                let mut copy =
                    bytemuck::try_zeroed_vec::<u128>(units).map_err(|()| io::ErrorKind::OutOfMemory)?;
                bytemuck::cast_slice_mut(&mut copy)[..block.len()].copy_from_slice(&block);
                (copy.as_mut_ptr().expose_provenance(), Memory::Copied { _units: copy })
            }
        };
        Ok(Self { block, memory, address })
    }

    /// Where the bytes lie, for as long as this lives.
    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.block.len()
    }

    pub fn is_mapped(&self) -> bool {
        matches!(self.memory, Memory::Mapped(_))
    }

    /// The part of the block that lies at `addresses`, if it is known that nothing has been written there.
    pub fn unwritten(&self, addresses: Range<usize>) -> Option<Block> {
        let own = self.addresses();
        let is_within = own.start <= addresses.start && addresses.end <= own.end;
        let is_unwritten =
            self.is_mapped() && is_within && has_written_page(&addresses).is_ok_and(|has| !has);
        is_unwritten.then(|| self.block.slice(addresses.start - own.start, addresses.len()))
    }
}

/// It stays open, since opening it costs more than a look. A forked child must not read its parent's.
fn pagemap() -> io::Result<Arc<File>> {
    static OPEN: Mutex<Option<(u32, Arc<File>)>> = Mutex::new(None);
    let own = std::process::id();
    let mut open = OPEN.lock();
    match &*open {
        Some((pid, file)) if *pid == own => Ok(file.clone()),
        _ => Ok(open.insert((own, Arc::new(File::open("/proc/self/pagemap")?))).1.clone()),
    }
}

/// A page that was written is the process's own, and no longer the file's.
fn has_written_page(addresses: &Range<usize>) -> io::Result<bool> {
    let page = rustix::param::page_size();
    let pages = addresses.start / page..addresses.end.div_ceil(page);
    let mut entries = vec![0_u64; pages.len()];
    let offset = (pages.start * size_of::<u64>()) as u64;
    pagemap()?.read_exact_at(bytemuck::cast_slice_mut(&mut entries), offset)?;
    Ok(entries.iter().any(|entry| entry & PRESENT_OR_SWAPPED != 0 && entry & OF_THE_FILE == 0))
}

impl Drop for PrivateView {
    fn drop(&mut self) {
        // Mapping the pages again costs nearly as much as copying them. But a written one would hide what the
        // segment holds at its next use.
        if self.unwritten(self.addresses()).is_some()
            && let Memory::Mapped(map) =
                std::mem::replace(&mut self.memory, Memory::Copied { _units: Vec::new() })
            && let Some((lease, _)) = self.block.lease()
        {
            lease.keep_private(map);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 20;

    fn bytes(view: &mut PrivateView) -> &mut [u8] {
        let addresses = view.addresses();
        // SAFETY: the view owns this memory, and is borrowed for as long as the slice.
        unsafe {
            std::slice::from_raw_parts_mut(
                std::ptr::with_exposed_provenance_mut(addresses.start),
                addresses.len(),
            )
        }
    }

    #[test]
    fn a_write_is_seen_by_nobody_else_now_or_later() {
        let block = Block::copy_of(&vec![7; LEN]).unwrap();
        let [mut written, mut other] = [(); 2].map(|()| PrivateView::new(block.clone()).unwrap());
        assert!(written.is_mapped());
        bytes(&mut written)[LEN - 1] = 9;
        assert_eq!((block[LEN - 1], bytes(&mut other)[LEN - 1]), (7, 7));

        let Range { start, end } = written.addresses();
        assert!(written.unwritten(start..end).is_none());
        assert_eq!(written.unwritten(start + 8..start + LEN / 2).unwrap().as_ptr(), block[8..].as_ptr());
        drop((other, written));
        assert_eq!(bytes(&mut PrivateView::new(block).unwrap())[LEN - 1], 7);
    }
}

//! A frame is a prefix with three lengths, a header of ours, a table of blocks, a user's bytes, and those blocks
//! that do not travel by reference.

use std::io;

use rankwise_proto::encoding;
use rankwise_proto::messages::call::MAX_HEADER;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};

use crate::payload::Payload;
use crate::runtime::BlockingThread;
use crate::shm::Draft;

/// Between pieces of a long payload, other groups' streams get a turn.
const PIECE: usize = 64 << 10;

/// Fresh shared memory takes a millisecond for each MiB, which other groups must not wait for.
pub(super) static ALLOCATING: BlockingThread = BlockingThread::new("rankwise-alloc");

/// The size from which a block is left to [`ALLOCATING`].
pub(super) const SLOW_TO_ALLOCATE: usize = 4 << 20;

/// A whole frame.
#[derive(Debug)]
pub struct Frame<H> {
    /// The framework's part.
    pub header: H,
    /// The user's part.
    pub payload: Payload,
}

/// A block's entry in the table.
#[derive(Clone, Copy)]
pub(super) struct BlockHeader {
    pub len: usize,
    pub is_by_reference: bool,
}

impl BlockHeader {
    const LEN: usize = 8;

    pub fn write(self, into: &mut Vec<u8>) {
        into.extend_from_slice(&((self.len as u64) << 1 | u64::from(self.is_by_reference)).to_le_bytes());
    }
}

/// The lengths that open a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Prefix {
    header: usize,
    pub blocks: usize,
    pub bytes: usize,
}

fn too_long() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a frame is longer than the limit")
}

impl Prefix {
    pub const LEN: usize = 16;

    /// Appends the prefix and `header`. The table is to follow.
    pub fn write<H: serde::Serialize>(
        header: &H,
        bytes: usize,
        blocks: usize,
        into: &mut Vec<u8>,
    ) -> io::Result<()> {
        let start = into.len();
        into.extend_from_slice(&[0; 4]);
        into.extend_from_slice(&u32::try_from(blocks).map_err(io::Error::other)?.to_le_bytes());
        into.extend_from_slice(&(bytes as u64).to_le_bytes());
        rmp_serde::encode::write(into, header).map_err(io::Error::other)?;
        let length = u32::try_from(into.len() - start - Self::LEN).map_err(io::Error::other)?;
        into[start..start + 4].copy_from_slice(&length.to_le_bytes());
        Ok(())
    }

    #[inline]
    pub fn read(bytes: &[u8; Self::LEN], max_payload: u64) -> io::Result<Self> {
        let [a, b, c, d, e, f, g, h, bytes @ ..] = *bytes;
        let header = u32::from_le_bytes([a, b, c, d]) as usize;
        let blocks = u32::from_le_bytes([e, f, g, h]);
        let bytes = u64::from_le_bytes(bytes);
        let fits = header as u64 <= MAX_HEADER
            && bytes.saturating_add(u64::from(blocks) * BlockHeader::LEN as u64) <= max_payload;
        usize::try_from(bytes)
            .ok()
            .filter(|_| fits)
            .map(|bytes| Self { header, blocks: blocks as usize, bytes })
            .ok_or_else(too_long)
    }

    /// The length of the header and the table.
    pub fn head(self) -> usize {
        self.header + self.blocks * BlockHeader::LEN
    }

    /// Reads the header and the table.
    pub fn parse<H: serde::de::DeserializeOwned>(self, head: &[u8]) -> io::Result<H> {
        encoding::decode_message(&head[..self.header])
    }

    pub fn table(self, head: &[u8], max_payload: u64) -> io::Result<Vec<BlockHeader>> {
        let entries = head[self.header..].as_chunks().0.iter().map(|bits| u64::from_le_bytes(*bits));
        let entries: Vec<BlockHeader> = entries
            .map(|bits| BlockHeader { len: (bits >> 1) as usize, is_by_reference: bits & 1 == 1 })
            .collect();
        let total =
            entries.iter().fold(self.bytes as u64, |total, entry| total.saturating_add(entry.len as u64));
        if total <= max_payload { Ok(entries) } else { Err(too_long()) }
    }

    /// Room for the bytes.
    fn allocate(self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.bytes).map_err(|_| io::ErrorKind::OutOfMemory)?;
        Ok(bytes)
    }
}

/// Fills `into`, which grows only as bytes arrive.
async fn read_up_to(stream: &mut (impl AsyncRead + Unpin), len: usize, into: &mut Vec<u8>) -> io::Result<()> {
    let mut rest = stream.take(len as u64);
    while into.len() < len {
        if rest.read_buf(into).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if rest.limit() > PIECE as u64 {
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}

impl<H: serde::de::DeserializeOwned> Frame<H> {
    /// Reads a frame from a stream. Its blocks go straight into shared memory, ready to be passed on.
    ///
    /// # Errors
    /// When the stream ends or holds something else.
    pub async fn read(stream: &mut (impl AsyncRead + Unpin), max_payload: u64) -> io::Result<Self> {
        let mut prefix = [0; Prefix::LEN];
        stream.read_exact(&mut prefix).await?;
        let prefix = Prefix::read(&prefix, max_payload)?;
        let mut head = Vec::new();
        let mut bytes = prefix.allocate()?;
        let mut blocks = Vec::new();
        read_up_to(stream, prefix.head(), &mut head).await?;
        read_up_to(stream, prefix.bytes, &mut bytes).await?;
        for BlockHeader { len, .. } in prefix.table(&head, max_payload)? {
            let mut draft = if len < SLOW_TO_ALLOCATE {
                Draft::new(len)?
            } else {
                ALLOCATING.run(move || Draft::new(len)).await??
            };
            for (index, piece) in draft.bytes_mut().chunks_mut(PIECE).enumerate() {
                if index > 0 {
                    tokio::task::yield_now().await;
                }
                stream.read_exact(piece).await?;
            }
            blocks.push(draft.finish());
        }
        Ok(Self { header: prefix.parse(&head)?, payload: Payload::new(bytes, blocks) })
    }
}

impl<H: serde::Serialize> Frame<H> {
    /// Writes the frame to a stream, without flushing it.
    ///
    /// # Errors
    /// When the stream fails.
    pub async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut head = Vec::with_capacity(64);
        let bytes = self.payload.bytes();
        let blocks = self.payload.blocks();
        Prefix::write(&self.header, bytes.len(), blocks.len(), &mut head)?;
        for block in blocks {
            BlockHeader { len: block.len(), is_by_reference: false }.write(&mut head);
        }
        let parts: Vec<&[u8]> =
            [&head[..], bytes].into_iter().chain(blocks.iter().map(|block| &block[..])).collect();
        for part in parts {
            for piece in part.chunks(PIECE) {
                stream.write_all(piece).await?;
                if piece.len() == PIECE {
                    tokio::task::yield_now().await;
                }
            }
        }
        Ok(())
    }
}

/// One TLS record.
pub const STREAM_BUFFER: usize = 16 << 10;

/// Writes frames until there are no more. Those that are ready together go out together.
///
/// # Errors
/// When the stream fails.
pub async fn write_frames<H: serde::Serialize>(
    stream: impl AsyncWrite + Unpin,
    frames: impl futures::Stream<Item = Frame<H>>,
) -> io::Result<()> {
    use futures::{FutureExt, StreamExt};
    let mut stream = BufWriter::with_capacity(STREAM_BUFFER, stream);
    let mut frames = std::pin::pin!(frames.fuse());
    while let Some(first) = frames.next().await {
        let mut next = Some(first);
        while let Some(frame) = next {
            frame.write(&mut stream).await?;
            next = frames.next().now_or_never().flatten();
        }
        stream.flush().await?;
    }
    Ok(())
}

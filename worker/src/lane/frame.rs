//! A frame is a prefix with two lengths, a header of ours, and a user's payload.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};

use crate::codec::Payload;

/// Between pieces of a long payload, other groups' streams get a turn.
const PIECE: usize = 64 << 10;

/// Headers hold ids and failure messages, which are cut well below this.
const MAX_HEADER: usize = 16 << 20;

/// A whole frame.
#[derive(Debug)]
pub struct Frame<H> {
    /// The framework's part.
    pub header: H,
    /// The user's part.
    pub payload: Payload,
}

/// The lengths that open a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// The header's length.
    pub header: usize,
    /// The payload's length.
    pub payload: usize,
}

impl Prefix {
    /// The encoded length.
    pub const LEN: usize = 12;

    /// The prefix and `header`, encoded into `into`, for a payload of `payload` bytes.
    ///
    /// # Errors
    /// When the header cannot be encoded.
    pub fn write<H: serde::Serialize>(header: &H, payload: usize, into: &mut Vec<u8>) -> io::Result<()> {
        let start = into.len();
        into.extend_from_slice(&[0; 4]);
        into.extend_from_slice(&(payload as u64).to_le_bytes());
        rmp_serde::encode::write(into, header).map_err(io::Error::other)?;
        let length = u32::try_from(into.len() - start - Self::LEN).map_err(io::Error::other)?;
        into[start..start + 4].copy_from_slice(&length.to_le_bytes());
        Ok(())
    }

    /// Reads a prefix.
    ///
    /// # Errors
    /// When a length is beyond its limit.
    pub fn read(bytes: &[u8; Self::LEN], max_payload: u64) -> io::Result<Self> {
        let [a, b, c, d, payload @ ..] = *bytes;
        let (header, payload) = (u32::from_le_bytes([a, b, c, d]) as usize, u64::from_le_bytes(payload));
        match usize::try_from(payload) {
            Ok(len) if header <= MAX_HEADER && payload <= max_payload => Ok(Self { header, payload: len }),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "a frame is longer than the limit")),
        }
    }

    /// Room for the payload.
    ///
    /// # Errors
    /// When there is not that much memory.
    pub fn allocate(self) -> io::Result<Vec<u8>> {
        let mut payload = Vec::new();
        payload.try_reserve_exact(self.payload).map_err(|_| io::ErrorKind::OutOfMemory)?;
        Ok(payload)
    }
}

impl<H: serde::de::DeserializeOwned> Frame<H> {
    /// Reads a frame from a stream.
    ///
    /// # Errors
    /// When the stream ends or holds something else.
    pub async fn read(stream: &mut (impl AsyncRead + Unpin), max_payload: u64) -> io::Result<Self> {
        let mut prefix = [0; Prefix::LEN];
        stream.read_exact(&mut prefix).await?;
        let prefix = Prefix::read(&prefix, max_payload)?;
        let mut header = vec![0; prefix.header];
        stream.read_exact(&mut header).await?;
        let mut payload = prefix.allocate()?;
        let mut rest = stream.take(prefix.payload as u64);
        while payload.len() < prefix.payload {
            if rest.read_buf(&mut payload).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if rest.limit() > 0 {
                tokio::task::yield_now().await;
            }
        }
        Ok(Self { header: crate::codec::decode_message(&header)?, payload: payload.into() })
    }
}

impl<H: serde::Serialize> Frame<H> {
    /// Writes the frame to a stream, without flushing it.
    ///
    /// # Errors
    /// When the stream fails.
    pub async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut head = Vec::with_capacity(64);
        Prefix::write(&self.header, self.payload.bytes().len(), &mut head)?;
        stream.write_all(&head).await?;
        for (index, piece) in self.payload.bytes().chunks(PIECE).enumerate() {
            if index > 0 {
                tokio::task::yield_now().await;
            }
            stream.write_all(piece).await?;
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

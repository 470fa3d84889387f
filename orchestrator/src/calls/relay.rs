//! The stream on which one group's calls cross to one other machine, whose agent feeds the lanes there.
//!
//! Each group has a stream of its own, so a large argument delays no heartbeat and no other group.

use std::io;

use rankwise_worker::ids::CallId;
use rankwise_worker::lane::Frame;
use rankwise_worker::protocol::{Reply, Request};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWrite, AsyncWriteExt, BufWriter};

/// From the driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Down {
    Call {
        request: Request,
        /// Each with whether its result is wanted.
        ranks: Vec<(usize, bool)>,
    },
    Cancel(CallId),
    Close,
}

/// To the driver.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Up {
    pub rank: usize,
    pub reply: Reply,
}

/// One TLS record.
pub(crate) const BUFFER: usize = 16 << 10;

/// Writes frames until there are no more. Those that are ready together go out together.
pub(crate) async fn write_frames<H: Serialize>(
    stream: impl AsyncWrite + Unpin,
    frames: impl futures::Stream<Item = Frame<H>>,
) -> io::Result<()> {
    use futures::{FutureExt, StreamExt};
    let mut stream = BufWriter::with_capacity(BUFFER, stream);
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

//! A TLS connection that any thread can read and write, without blocking and without a runtime.

use std::io::{self, BufRead, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio_rustls::{TlsStream, rustls};

use super::tcp::{self, SilenceWatch};

/// What one system call reads at most. rustls alone would read 4 KiB at a time.
const READ_SIZE: usize = 128 << 10;

/// While a thread polls, only a message of this size wakes the runtime.
const WAKE_WHILE_POLLED: u16 = 32 << 10;

struct Open(TcpStream);

impl Drop for Open {
    fn drop(&mut self) {
        tcp::hand_to_kernel(&self.0);
    }
}

#[derive(Clone)]
pub(crate) struct Socket(Arc<Open>);

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.stream().as_raw_fd()
    }
}

impl Socket {
    fn stream(&self) -> &TcpStream {
        &self.0.0
    }

    /// Waking the runtime for what another thread is about to read would only take a core from it.
    pub fn set_polled(&self, is_polled: bool) {
        tcp::wake_from(self.stream(), if is_polled { WAKE_WHILE_POLLED } else { 1 });
    }
}

pub(crate) struct PolledTls {
    socket: Socket,
    tls: rustls::Connection,
    received: Vec<u8>,
    /// The part of `received` that is not decrypted yet.
    unread: Range<usize>,
}

/// Tells a task when the socket is worth another try.
pub(crate) struct Readiness {
    socket: AsyncFd<Socket>,
    silence: Option<Box<SilenceWatch>>,
}

#[allow(unsafe_code)]
pub(super) fn split(
    stream: TlsStream<tokio::net::TcpStream>,
    silence: Option<Box<SilenceWatch>>,
) -> io::Result<(Socket, PolledTls, Readiness)> {
    let (socket, mut tls): (_, rustls::Connection) = match stream {
        TlsStream::Client(stream) => {
            let (socket, tls) = stream.into_inner();
            (socket, tls.into())
        }
        TlsStream::Server(stream) => {
            let (socket, tls) = stream.into_inner();
            (socket, tls.into())
        }
    };
    tls.set_buffer_limit(None);
    let socket = Socket(Arc::new(Open(socket.into_std()?)));
    let interest = Interest::READABLE | Interest::WRITABLE;
    // SAFETY: the `Arc` keeps the socket open, under one descriptor, for as long as it is registered.
    let registered = unsafe { AsyncFd::register_with_interest(socket.clone(), interest) }?;
    let tls = PolledTls { socket: socket.clone(), tls, received: vec![0; READ_SIZE], unread: 0..0 };
    Ok((socket, tls, Readiness { socket: registered, silence }))
}

/// `None` if it would have blocked.
fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

impl PolledTls {
    /// Reads from the socket once, unless some of the last read is left. Returns whether there is something to take.
    pub fn fill(&mut self) -> io::Result<bool> {
        if self.unread.is_empty() {
            match unless_blocked(self.socket.stream().read(&mut self.received))? {
                Some(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                len => self.unread = 0..len.unwrap_or(0),
            }
        }
        Ok(!self.unread.is_empty())
    }

    /// Gives `sink` up to `wanted` bytes of what has been read. Returns whether that was all.
    pub fn take(&mut self, mut wanted: usize, sink: &mut dyn FnMut(&[u8])) -> io::Result<bool> {
        while wanted > 0 {
            let mut reader = self.tls.reader();
            match unless_blocked(reader.fill_buf())? {
                Some([]) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Some(plain) => {
                    let len = plain.len().min(wanted);
                    sink(&plain[..len]);
                    reader.consume(len);
                    wanted -= len;
                }
                None if self.unread.is_empty() => return Ok(false),
                None => {
                    self.unread.start += self.tls.read_tls(&mut &self.received[self.unread.clone()])?;
                    let processed = self.tls.process_new_packets();
                    processed.map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))?;
                }
            }
        }
        Ok(true)
    }

    /// [`Self::flush`] sends it.
    pub fn encrypt(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.tls.writer().write_all(bytes)
    }

    /// Returns whether the socket has taken all.
    pub fn flush(&mut self) -> io::Result<bool> {
        while self.tls.wants_write() {
            if unless_blocked(self.tls.write_tls(&mut self.socket.stream()))?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Readiness {
    /// Ready once for each change. So read, and write, until that would block. It fails if the peer is cut off.
    pub fn poll(&mut self, cx: &mut Context<'_>, for_reading: bool) -> Poll<io::Result<()>> {
        let mut has_changed = false;
        if for_reading && let Poll::Ready(mut readable) = self.socket.poll_read_ready(cx)? {
            readable.clear_ready();
            has_changed = true;
        }
        if let Poll::Ready(mut writable) = self.socket.poll_write_ready(cx)? {
            writable.clear_ready();
            has_changed = true;
        }
        match &mut self.silence {
            _ if has_changed => Poll::Ready(Ok(())),
            Some(silence) => silence.poll(self.socket.get_ref().stream(), cx).map(Err),
            None => Poll::Pending,
        }
    }
}

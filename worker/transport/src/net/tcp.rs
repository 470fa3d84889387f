//! How a TCP connection gets over a short cut, and notices a long one.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::time::Sleep;

/// From linux/tcp.h, since 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// Has the kernel retransmit at least every second. With its usual back-off, a cut of 7 s silences a stream for 13.
pub(super) fn set_up(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // An older kernel refuses it, and backs off as usual.
    set_option(stream, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, 1000);
    // The kernel would now give up after 15 s. Its own limit would also end a stream whose reader is only busy.
    Ok(sockopt::set_tcp_user_timeout(stream, i32::MAX.cast_unsigned())?)
}

fn set_option(stream: impl AsFd, level: libc::c_int, name: libc::c_int, value: libc::c_int) {
    let (socket, len) = (stream.as_fd().as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the option is an int, which is read during the call.
    unsafe { libc::setsockopt(socket, level, name, (&raw const value).cast(), len) };
}

/// Fewer unread bytes than this wake nobody, though a read still gets them. Lowering it wakes for what is there.
pub(super) fn wake_from(stream: impl AsFd, bytes: u16) {
    set_option(stream, libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes.into());
}

/// Nobody watches a closed stream, so the kernel's own limit on retransmitting must hold again.
pub(super) fn hand_to_kernel(stream: impl AsFd) {
    let _ = sockopt::set_tcp_user_timeout(stream, 0);
}

fn info(stream: impl AsFd) -> libc::tcp_info {
    // SAFETY: all zeroes is a valid `tcp_info`, and the kernel writes no more than its size.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let mut len = size_of_val(&info) as libc::socklen_t;
        libc::getsockopt(
            stream.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut len,
        );
        info
    }
}

/// Notices when nothing that a stream sends gets through. A reader that is slow still answers probes.
pub(super) struct SilenceWatch {
    limit: Duration,
    /// The time without traffic after which the kernel begins to probe.
    idle: Duration,
    /// Made by the first poll, on that runtime.
    next_look: Option<Pin<Box<Sleep>>>,
    /// How often one segment had been sent again at the last look, and when that was first seen.
    retransmitting: Option<(u8, Instant)>,
    has_failed: bool,
}

impl SilenceWatch {
    pub fn new(stream: &TcpStream, limit: Duration) -> io::Result<Self> {
        let idle = (limit / 4).clamp(Duration::from_secs(1), Duration::from_secs(60));
        sockopt::set_socket_keepalive(stream, true)?;
        sockopt::set_tcp_keepidle(stream, idle)?;
        sockopt::set_tcp_keepintvl(stream, Duration::from_secs(1))?;
        Ok(Self { limit, idle, next_look: None, retransmitting: None, has_failed: false })
    }

    fn is_silent(&mut self, stream: impl AsFd) -> bool {
        let info = info(stream);
        let count = info.tcpi_retransmits;
        let since = self
            .retransmitting
            .filter(|&(before, _)| before <= count)
            .map_or_else(Instant::now, |(_, since)| since);
        self.retransmitting = (count > 0).then_some((count, since));
        let unanswered = Duration::from_millis(info.tcpi_last_ack_recv.into());
        // That silence may have begun `idle` before the fault did.
        since.elapsed() >= self.limit
            || (info.tcpi_probes > 1 && unanswered >= self.limit.saturating_add(self.idle))
    }

    /// Call it whenever the stream is pending, from one task.
    pub fn poll(&mut self, stream: &impl AsFd, cx: &mut Context<'_>) -> Poll<io::Error> {
        let period = self.idle / 4;
        // Both halves of the stream are to fail.
        while !self.has_failed {
            ready!(
                self.next_look.get_or_insert_with(|| Box::pin(tokio::time::sleep(period))).as_mut().poll(cx)
            );
            self.next_look = None;
            self.has_failed = self.is_silent(stream);
        }
        // A reset, since an orderly end would queue behind what is stuck.
        let _ = sockopt::set_socket_linger(stream, Some(Duration::ZERO));
        Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, "nothing got through within `liveness_timeout`"))
    }
}

//! Catches the signals that would end this process, for as long as the user's code has no handler of its own.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

/// These ask a job to end, whichever of its processes they reach.
pub const ENDING: [c_int; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// Only the driver knows whether its program handles these, so only there do they end a job.
pub const OF_THE_PROGRAM: [c_int; 3] = [libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2];

/// With `preemption_grace`, these are a notice, whichever of its processes they reach.
pub const PREEMPTING: [c_int; 2] = [libc::SIGTERM, libc::SIGUSR1];

/// The pipe that the handler writes to.
static CAUGHT: AtomicI32 = AtomicI32::new(-1);
/// The process that listens. A forked child inherits the handler, and nothing that would read the pipe.
static LISTENER: AtomicI32 = AtomicI32::new(0);
static IS_ENDED_BY_PARENT: AtomicBool = AtomicBool::new(false);

fn handler_of(number: c_int) -> libc::sighandler_t {
    // SAFETY: all zeroes is a valid `sigaction`, and with a null new action the call only writes to it.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &raw mut current);
        current.sa_sigaction
    }
}

/// As SIGHUP is under `nohup`.
pub fn is_ignored(number: c_int) -> bool {
    handler_of(number) == libc::SIG_IGN
}

fn own_handler() -> libc::sighandler_t {
    on_signal as *const () as libc::sighandler_t
}

extern "C" fn on_signal(number: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // A handler that replaces this one may still call it, as tokio's does.
    if handler_of(number) != own_handler() {
        return;
    }
    // SAFETY: the kernel passes a valid `info`, and each of these calls is allowed in a handler.
    unsafe {
        let errno = *libc::__errno_location();
        let is_forced = number == libc::SIGTERM
            && IS_ENDED_BY_PARENT.load(Ordering::Relaxed)
            && (*info).si_pid() == libc::getppid();
        if is_forced || libc::getpid() != LISTENER.load(Ordering::Relaxed) {
            libc::signal(number, libc::SIG_DFL);
            libc::raise(number);
        } else {
            libc::write(CAUGHT.load(Ordering::Relaxed), [number as u8].as_ptr().cast(), 1);
        }
        *libc::__errno_location() = errno;
    }
}

fn mask_preempting(how: c_int) {
    // SAFETY: all zeroes is an empty set, and the calls only read and write that and this thread's mask.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        for number in PREEMPTING {
            libc::sigaddset(&raw mut set, number);
        }
        libc::pthread_sigmask(how, &raw const set, std::ptr::null_mut());
    }
}

/// In a process that `spawn` starts, [`PREEMPTING`] signals wait for [`unblock_preempting`].
pub fn with_preempting_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    mask_preempting(libc::SIG_BLOCK);
    let spawned = spawn();
    unblock_preempting();
    spawned
}

/// For this thread, and those that it starts.
pub fn unblock_preempting() {
    mask_preempting(libc::SIG_UNBLOCK);
}

/// A process has at most one.
pub struct UnhandledSignals(Receiver);

impl UnhandledSignals {
    /// Catches those of `numbers` that are neither handled nor ignored. Call it on a runtime.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn listen(numbers: impl IntoIterator<Item = c_int>) -> io::Result<Self> {
        let (sender, receiver) = tokio::net::unix::pipe::pipe()?;
        CAUGHT.store(sender.into_nonblocking_fd()?.into_raw_fd(), Ordering::SeqCst);
        LISTENER.store(std::process::id().cast_signed(), Ordering::SeqCst);
        for number in numbers.into_iter().filter(|&number| handler_of(number) == libc::SIG_DFL) {
            // SAFETY: all zeroes is a valid `sigaction`, and the handler has the type that `SA_SIGINFO` calls for.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                action.sa_sigaction = own_handler();
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                libc::sigaction(number, &raw const action, std::ptr::null_mut());
            }
        }
        Ok(Self(receiver))
    }

    /// Lets SIGTERM from the parent end this process all the same. An agent sends it only when the grace is over.
    #[must_use]
    pub fn but_for_the_parent(self) -> Self {
        IS_ENDED_BY_PARENT.store(true, Ordering::SeqCst);
        self
    }

    /// The next signal's number. Safe to cancel.
    pub async fn next(&mut self) -> c_int {
        match self.0.read_u8().await {
            Ok(number) => number.into(),
            Err(_) => std::future::pending().await,
        }
    }
}

//! Pauses one thread of another process for as long as it takes to copy its registers and its stack.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use framehop::UnwindRegsNative;
use libc::user_regs_struct;
use rustix::process::Pid;

/// A thread that is stuck in a driver or a file system never pauses.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(1);

const MOST_BYTES: usize = 1 << 20;

/// A function may keep values this far below its stack pointer.
const RED_ZONE: u64 = 128;

pub(super) struct Sample {
    pub instruction: u64,
    pub registers: UnwindRegsNative,
    start: u64,
    stack: Vec<u8>,
}

impl Sample {
    pub fn word_at(&self, address: u64) -> Option<u64> {
        let at = usize::try_from(address.checked_sub(self.start)?).ok()?;
        Some(u64::from_ne_bytes(*self.stack.get(at..)?.first_chunk()?))
    }
}

/// The instruction pointer, the stack pointer, and what an unwinder needs.
#[cfg(target_arch = "x86_64")]
fn unpack(registers: &user_regs_struct) -> (u64, u64, UnwindRegsNative) {
    (registers.rip, registers.rsp, UnwindRegsNative::new(registers.rip, registers.rsp, registers.rbp))
}

#[cfg(target_arch = "aarch64")]
fn unpack(registers: &user_regs_struct) -> (u64, u64, UnwindRegsNative) {
    let mask = framehop::aarch64::PtrAuthMask::from_max_known_address((1 << 48) - 1);
    let for_unwinder =
        UnwindRegsNative::new_with_ptr_auth_mask(mask, registers.regs[30], registers.sp, registers.regs[29]);
    (registers.pc, registers.sp, for_unwinder)
}

/// # Safety
/// `data` must be what `request` takes.
unsafe fn ptrace(request: impl Into<i64>, thread: Pid, address: usize, data: *mut c_void) -> io::Result<()> {
    // SAFETY: the caller vouches for `data`.
    let result = unsafe {
        libc::syscall(libc::SYS_ptrace, request.into(), i64::from(thread.as_raw_pid()), address, data)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// For the requests whose data is a number.
fn order(request: impl Into<i64>, thread: Pid, number: usize) -> io::Result<()> {
    // SAFETY: these requests follow no pointer.
    unsafe { ptrace(request, thread, 0, std::ptr::without_provenance_mut(number)) }
}

/// Reads or writes them. It fails while the thread is not paused.
fn transfer(request: impl Into<i64>, thread: Pid, registers: &mut user_regs_struct) -> io::Result<()> {
    let mut vector = libc::iovec {
        iov_base: std::ptr::from_mut(registers).cast(),
        iov_len: size_of::<user_regs_struct>(),
    };
    // SAFETY: the vector describes `registers`, for which any bytes are valid.
    unsafe { ptrace(request, thread, libc::NT_PRSTATUS as usize, (&raw mut vector).cast()) }
}

/// The signal that the thread was about to take when it paused, or 0.
fn pending_signal(thread: Pid) -> usize {
    // SAFETY: all zeroes is a valid `siginfo_t`, and the request writes one.
    let info = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let _ = ptrace(libc::PTRACE_GETSIGINFO, thread, 0, (&raw mut info).cast());
        info
    };
    if info.si_code >> 8 == libc::PTRACE_EVENT_STOP { 0 } else { info.si_signo as usize }
}

/// Most system calls go on after a pause, and callers of `epoll_wait` expect EINTR. But these would fail with it on a
/// socket that has a timeout. They are made again, so that timeout begins anew.
#[cfg(target_arch = "x86_64")]
fn resume_system_call(thread: Pid, mut registers: user_regs_struct) {
    use libc::{
        SYS_accept, SYS_accept4, SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_sendmsg, SYS_sendto,
        SYS_write, SYS_writev,
    };
    const ON_SOCKETS: [i64; 10] = [
        SYS_accept,
        SYS_accept4,
        SYS_read,
        SYS_readv,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_sendmsg,
        SYS_sendto,
        SYS_write,
        SYS_writev,
    ];
    /// The kernel's word for "call it again, unless a signal's handler runs".
    const ERESTARTNOHAND: i64 = 514;
    if ON_SOCKETS.contains(&registers.orig_rax.cast_signed())
        && registers.rax.cast_signed() == -i64::from(libc::EINTR)
    {
        registers.rax = (-ERESTARTNOHAND).cast_unsigned();
        let _ = transfer(libc::PTRACE_SETREGSET, thread, &mut registers);
    }
}

fn pause_and_copy(thread: Pid, memory: &File) -> io::Result<Option<Sample>> {
    order(libc::PTRACE_SEIZE, thread, 0)?;
    order(libc::PTRACE_INTERRUPT, thread, 0)?;
    // SAFETY: it has only numbers.
    let mut registers: user_regs_struct = unsafe { std::mem::zeroed() };
    // Not `waitpid`: the agent's own wait for its children may take that news first.
    let began = Instant::now();
    while transfer(libc::PTRACE_GETREGSET, thread, &mut registers).is_err() {
        if began.elapsed() > PAUSE_TIMEOUT {
            return Ok(None);
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    let (instruction, stack_pointer, for_unwinder) = unpack(&registers);
    let (start, mut stack) = (stack_pointer.saturating_sub(RED_ZONE), vec![0; MOST_BYTES]);
    // It reads up to the end of the stack's mapping.
    let len = memory.read_at(&mut stack, start).unwrap_or(0);
    stack.truncate(len);
    #[cfg(target_arch = "x86_64")]
    resume_system_call(thread, registers);
    order(libc::PTRACE_DETACH, thread, pending_signal(thread))?;
    Ok(Some(Sample { instruction, registers: for_unwinder, start, stack }))
}

/// `memory` is that of the thread's process. `None` if the thread does not come back from the kernel.
pub(super) fn sample(thread: Pid, memory: &File) -> io::Result<Option<Sample>> {
    // Only the end of the thread that traces lets go of one that has not paused.
    std::thread::scope(|scope| {
        let tracer = std::thread::Builder::new().spawn_scoped(scope, || pause_and_copy(thread, memory))?;
        tracer.join().map_err(|_| io::Error::other("the look has panicked"))?
    })
}

//! Shared memory for buffers: made, lent, reused and given back.
//!
//! Whoever can read a segment holds the writing end of its lease, a pipe, which travels with it. So the kernel does
//! the counting: the maker sees the pipe hang up only when every holder has let go or died and none is in transit.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use crate::random;

/// Memory that nobody has used for this long goes back to the system.
const KEPT_FOR: Duration = Duration::from_secs(3);

/// From this size on, a new segment is worth more than the chance to reuse a busy one.
const LARGE: usize = 4 << 20;

/// How much memory that nobody uses is kept: an eighth of the machine's.
static MOST_IDLE: LazyLock<usize> = LazyLock::new(|| {
    let system = rustix::system::sysinfo();
    (system.totalram as usize).saturating_mul(system.mem_unit as usize) / 8
});

struct Segment {
    id: u64,
    file: OwnedFd,
    map: MmapRaw,
    /// A copy-on-write mapping that nobody uses and that has no written page.
    spare_private: Mutex<Option<MmapRaw>>,
}

impl Segment {
    fn new(id: u64, map: MmapRaw, file: OwnedFd) -> Self {
        Self { id, file, map, spare_private: Mutex::new(None) }
    }
}

static LEASES: AtomicUsize = AtomicUsize::new(0);

/// The right to read a segment. It is not written to again while this exists.
pub struct SegmentLease {
    segment: Arc<Segment>,
    lease: OwnedFd,
}

impl SegmentLease {
    fn new(segment: Arc<Segment>, lease: OwnedFd) -> Self {
        LEASES.fetch_add(1, Ordering::Relaxed);
        Self { segment, lease }
    }

    /// What another process needs for [`adopt`].
    pub fn descriptors(&self) -> (u64, [BorrowedFd<'_>; 2]) {
        (self.segment.id, [self.segment.file.as_fd(), self.lease.as_fd()])
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the file is sealed against shrinking, and its maker leaves it alone while the lease is open.
        unsafe { std::slice::from_raw_parts(self.segment.map.as_ptr(), self.segment.map.len()) }
    }

    /// A copy-on-write mapping of the whole segment.
    pub(super) fn map_privately(&self) -> io::Result<MmapRaw> {
        match self.segment.spare_private.lock().take() {
            Some(spare) => Ok(spare),
            // SAFETY: the file is sealed against shrinking, and the mapping is only handed on as a raw one.
            None => unsafe { MmapOptions::new().map_copy(&self.segment.file) }.map(MmapRaw::from),
        }
    }

    /// Keeps a mapping of [`Self::map_privately`] for the segment's next use. It must have no written page.
    pub(super) fn keep_private(&self, map: MmapRaw) {
        *self.segment.spare_private.lock() = Some(map);
    }
}

impl Drop for SegmentLease {
    fn drop(&mut self) {
        LEASES.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A segment that only this value can reach. It holds whatever its last user wrote.
pub struct BlankSegment(SegmentLease);

impl BlankSegment {
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let map = &self.0.segment.map;
        // SAFETY: the mapping is writable, the last lease has ended, and nobody else has the new one.
        unsafe { std::slice::from_raw_parts_mut(map.as_mut_ptr(), map.len()) }
    }

    pub fn into_lease(self) -> SegmentLease {
        self.0
    }
}

enum Use {
    /// With the reading end of the lease.
    Lent(OwnedFd),
    IdleSince(Instant),
}

struct Own {
    segment: Arc<Segment>,
    usage: Use,
}

impl Drop for Own {
    fn drop(&mut self) {
        // Other processes may still have it mapped for next time, which would keep the pages.
        if let Use::IdleSince(_) = self.usage {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&self.segment.file, hole, 0, self.segment.map.len() as u64);
        }
    }
}

/// Both lists have the segment that was used longest ago first.
struct Pool {
    own: Vec<Own>,
    /// Mapping a segment afresh costs nearly as much as copying it.
    foreign: Vec<(Arc<Segment>, Instant)>,
    is_swept: bool,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { own: Vec::new(), foreign: Vec::new(), is_swept: false });

/// How long each list may be. With twice as many leases, buffers take under half of the process's descriptors.
fn max_segments() -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 16).min(256) as usize
}

/// Whether this process holds so many leases that it should copy instead.
pub fn is_short_of_descriptors() -> bool {
    LEASES.load(Ordering::Relaxed) >= 2 * max_segments()
}

impl Pool {
    /// Notes the leases that have ended, and takes out what is too old or too much. Drop that outside the lock.
    fn review(&mut self, now: Instant) -> Vec<Own> {
        let watches = self
            .own
            .iter()
            .filter_map(|own| if let Use::Lent(watch) = &own.usage { Some(watch) } else { None });
        let mut polls: Vec<PollFd<'_>> =
            watches.map(|watch| PollFd::new(watch, PollFlags::empty())).collect();
        let _ = rustix::event::poll(&mut polls, Some(&Timespec::default()));
        let ended: Vec<bool> = polls.iter().map(|poll| poll.revents().contains(PollFlags::HUP)).collect();
        let lent = self.own.iter_mut().filter(|own| matches!(own.usage, Use::Lent(_)));
        for (own, has_ended) in lent.zip(ended) {
            if has_ended {
                own.usage = Use::IdleSince(now);
            }
        }

        let most = *MOST_IDLE;
        let idle = self.own.iter().filter(|own| matches!(own.usage, Use::IdleSince(_)));
        let mut total: usize = idle.map(|own| own.segment.map.len()).sum();
        let is_surplus = |own: &mut Own| {
            let goes = matches!(own.usage, Use::IdleSince(since) if total > most || now >= since + KEPT_FOR);
            total -= if goes { own.segment.map.len() } else { 0 };
            goes
        };
        self.own.extract_if(.., is_surplus).collect()
    }

    fn keep_swept(&mut self) {
        let sweep = || loop {
            std::thread::sleep(KEPT_FOR / 3);
            let mut pool = POOL.lock();
            let now = Instant::now();
            let unused: Vec<_> = pool.foreign.extract_if(.., |(_, used)| now >= *used + KEPT_FOR).collect();
            let surplus = pool.review(now);
            let goes_on = !(pool.own.is_empty() && pool.foreign.is_empty());
            pool.is_swept = goes_on;
            drop(pool);
            drop(unused);
            drop(surplus);
            if !goes_on {
                break;
            }
        };
        self.is_swept = self.is_swept
            || std::thread::Builder::new().name("rankwise-pool".to_owned()).spawn(sweep).is_ok();
    }
}

fn create(len: usize) -> io::Result<Segment> {
    // Beyond this limit the kernel would send a signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let file = rustix::fs::memfd_create("rankwise-buffer", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    // Every page now, so that a shortage is an error here and never a SIGBUS later.
    rustix::io::retry_on_intr(|| rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64))?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(Segment::new(random::random_u64()?, MmapOptions::new().populate().map_raw(&file)?, file))
}

/// A segment of at least `len` bytes, unless memory or descriptors are short.
pub fn take(len: usize) -> Option<BlankSegment> {
    // In steps of an eighth or less, so that batches of nearly one size share their segments.
    let capacity = len.checked_next_multiple_of((len.checked_next_power_of_two()? / 16).max(4096))?;
    let (watch, lease) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)
        .ok()
        .filter(|_| !is_short_of_descriptors())?;
    let mut pool = POOL.lock();
    let mut surplus = pool.review(Instant::now());
    let is_idle = |own: &Own| matches!(own.usage, Use::IdleSince(_));
    let fits =
        |own: &Own| is_idle(own) && (len..=capacity.saturating_mul(2)).contains(&own.segment.map.len());
    let segment = match pool.own.iter().rposition(fits).map(|at| pool.own.remove(at)) {
        Some(mut own) => {
            own.usage = Use::Lent(watch);
            let segment = own.segment.clone();
            pool.own.push(own);
            segment
        }
        None => {
            if pool.own.len() >= max_segments().max(1) {
                let at = pool.own.iter().position(is_idle).or((len >= LARGE).then_some(0))?;
                surplus.push(pool.own.remove(at));
            }
            let segment = Arc::new(parking_lot::MutexGuard::unlocked(&mut pool, || create(capacity)).ok()?);
            pool.own.push(Own { segment: segment.clone(), usage: Use::Lent(watch) });
            segment
        }
    };
    pool.keep_swept();
    drop(pool);
    Some(BlankSegment(SegmentLease::new(segment, lease)))
}

/// Takes up what another process's [`SegmentLease::descriptors`] gave. With `is_kept` the mapping stays for next time.
pub fn adopt(id: u64, [file, lease]: [OwnedFd; 2], is_kept: bool) -> io::Result<SegmentLease> {
    let mut pool = POOL.lock();
    if let Some(own) = pool.own.iter().find(|own| own.segment.id == id) {
        return Ok(SegmentLease::new(own.segment.clone(), lease));
    }
    let segment = match pool.foreign.iter().position(|(segment, _)| segment.id == id) {
        Some(at) => pool.foreign.remove(at).0,
        None if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) => {
            return Err(io::ErrorKind::InvalidData.into());
        }
        None => Arc::new(Segment::new(id, MmapOptions::new().map_raw_read_only(&file)?, file)),
    };
    if is_kept {
        pool.foreign.push((segment.clone(), Instant::now()));
        let excess = pool.foreign.len().saturating_sub(max_segments());
        pool.foreign.drain(..excess);
        pool.keep_swept();
    }
    Ok(SegmentLease::new(segment, lease))
}

/// Whether a buffer of this many bytes gets shared memory now.
pub fn can_share(len: usize) -> bool {
    take(len).is_some()
}

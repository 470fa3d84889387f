//! Shuts every cluster down when the driver is interrupted or exits.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_node::console::Console;
use rankwise_node::local;
use rankwise_node::os::role::own_interpreter;
use rankwise_node::os::signals::TerminationSignals;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::exit_cause;
use rankwise_proto::ids::JobId;
use rankwise_transport::limits::explained;
use rankwise_transport::runtime::CONTROL;
use rankwise_transport::signals::{ENDING, OF_THE_PROGRAM, PREEMPTING, UnhandledSignals};
use tokio::sync::{SetOnce, oneshot};

use super::failed_exit;
use super::job::Job;

static JOBS: Mutex<Vec<Weak<Job>>> = Mutex::new(Vec::new());

static CTRL_C_TAKERS: Mutex<Vec<oneshot::Sender<()>>> = Mutex::new(Vec::new());

/// The signal that is ending this process, or 0.
static INTERRUPTED: AtomicI32 = AtomicI32::new(0);

/// The process that installed the handlers, or 0. A forked child inherits them, but not the threads.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Whether a signal to this process has been taken as a notice of preemption.
static IS_PREEMPTED: AtomicBool = AtomicBool::new(false);

/// The signal of a notice whose `preemption_grace` is over, and where to say so.
static OVERDUE_NOTICE: SetOnce<(c_int, Console)> = SetOnce::const_new();

/// One that this process drives.
pub(crate) fn find_job(id: JobId) -> Option<Arc<Job>> {
    jobs().into_iter().find(|job| job.services().id == id)
}

/// Call it on the control runtime.
pub(crate) fn register(job: &Arc<Job>) {
    let mut jobs = JOBS.lock();
    jobs.retain(|job| job.strong_count() > 0);
    jobs.push(Arc::downgrade(job));
    let preemption = &job.services().preemption;
    if let Some(grace) = preemption.grace {
        tokio::spawn(end_unless_shut_down(Arc::downgrade(job), preemption.notice(), grace));
    }
}

/// For a notice that any of the job's processes has got.
async fn end_unless_shut_down(job: Weak<Job>, notice: impl Future<Output = Option<c_int>>, grace: Duration) {
    let Some(signal) = notice.await else { return };
    tokio::time::sleep(grace).await;
    if let Some(job) = job.upgrade().filter(|job| job.groups().is_ok()) {
        let _ = OVERDUE_NOTICE.set((signal, job.services().console.clone()));
    }
}

/// Passes a signal to this process on to its jobs. Returns whether it is a notice of preemption for any, and so ends
/// the process only after the grace, even if that job is shut down by then.
fn offer_as_notice(signal: c_int) -> bool {
    let mut graces = Vec::new();
    for job in jobs().iter().filter(|job| job.groups().is_ok()) {
        let preemption = &job.services().preemption;
        if preemption.note_signal(signal, "the driver") {
            graces.extend(preemption.grace.map(|grace| (grace, job.services().console.clone())));
        }
    }
    let shortest = graces.into_iter().min_by_key(|(grace, _)| *grace);
    if let Some((grace, console)) = shortest.filter(|_| !IS_PREEMPTED.swap(true, Ordering::SeqCst)) {
        tokio::spawn(async move {
            tokio::time::sleep(grace).await;
            let _ = OVERDUE_NOTICE.set((signal, console));
        });
    }
    // A scheduler's repeat must not change the status of a program that has shut its cluster down in time.
    IS_PREEMPTED.load(Ordering::SeqCst) && PREEMPTING.contains(&signal)
}

/// Waits for `next`. Gives the signal that is to end this process now, or `None` if it was a notice.
async fn ending_signal(next: impl Future<Output = c_int>) -> Option<c_int> {
    tokio::select! {
        (number, console) = OVERDUE_NOTICE.wait() => {
            console.warn("`preemption_grace` is over, and the program has not exited");
            Some(*number)
        }
        number = next => (!offer_as_notice(number)).then_some(number),
    }
}

fn jobs() -> Vec<Arc<Job>> {
    JOBS.lock().iter().filter_map(Weak::upgrade).collect()
}

async fn shut_all_down(reason: String) {
    futures::future::join_all(jobs().iter().map(|job| job.shut_down(&reason))).await;
}

fn shut_all_down_for(signal: c_int) -> impl Future<Output = ()> {
    INTERRUPTED.store(signal, Ordering::SeqCst);
    shut_all_down(format!("the driver got {}", exit_cause::signal_name(signal)))
}

/// Tells dashboards and the job's nodes the status that this process is about to exit with.
pub(crate) async fn finish(status: i32) {
    failed_exit::report(status).await;
    local::finish_job(status).await;
}

/// The interpreter keeps Ctrl-C, and any other signal for which its program has a handler.
async fn answer_in_python(mut unhandled: UnhandledSignals) {
    let number = loop {
        if let Some(number) = ending_signal(unhandled.next()).await {
            break number;
        }
    };
    shut_all_down_for(number).await;
    finish(128 + number).await;
    // `exit` would tear libraries down under Python's running threads. The signal itself would have run no handler.
    // SAFETY: it ends the process, and takes no pointer.
    unsafe { libc::_exit(128 + number) }
}

async fn answer(mut signals: TerminationSignals, mut unhandled: UnhandledSignals) {
    let number = loop {
        let next = async {
            tokio::select! {
                number = signals.next() => number,
                number = unhandled.next() => number,
            }
        };
        let Some(number) = ending_signal(next).await else { continue };
        let takers =
            if number == libc::SIGINT { std::mem::take(&mut *CTRL_C_TAKERS.lock()) } else { Vec::new() };
        if takers.into_iter().filter_map(|taker| taker.send(()).ok()).count() == 0 {
            break number;
        }
        signals.forget_ctrl_c();
    };
    // On a thread of its own, since the exit handler waits for this one.
    tokio::spawn(async move {
        shut_all_down_for(number).await;
        if std::thread::Builder::new().spawn(move || std::process::exit(128 + number)).is_err() {
            finish(128 + number).await;
            std::process::exit(128 + number);
        }
    });
    signals.second_ctrl_c().await;
    jobs().iter().for_each(|job| job.hurry());
}

extern "C" fn on_process_exit(status: c_int, _: *mut c_void) {
    let on_own_thread = || std::thread::current().name().is_some_and(|name| name.starts_with("rankwise-"));
    if OWNER.load(Ordering::SeqCst) != std::process::id()
        || std::panic::catch_unwind(on_own_thread).unwrap_or(false)
    {
        return;
    }
    // A `main` that returns the error of an interrupted call must not hide the signal.
    let outcome = move || {
        Some(INTERRUPTED.load(Ordering::SeqCst))
            .filter(|number| *number != 0)
            .map_or(status, |number| 128 + number)
    };
    let _ = CONTROL.wait(async move {
        shut_all_down("the driver exited".to_owned()).await;
        finish(outcome()).await;
    });
    if outcome() != status {
        // SAFETY: it ends the process, and takes no pointer.
        unsafe { libc::_exit(outcome()) }
    }
}

#[cfg(target_env = "gnu")]
fn hook_exit() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: the handler has the declared type, and never reads its argument.
    unsafe { on_exit(on_process_exit, std::ptr::null_mut()) };
}

/// Only glibc tells a handler the exit status.
#[cfg(not(target_env = "gnu"))]
fn hook_exit() {
    extern "C" fn handler() {
        on_process_exit(0, std::ptr::null_mut());
    }
    // SAFETY: the handler has the declared type.
    unsafe { libc::atexit(handler) };
}

/// Installs the handlers, once.
pub(crate) fn install() -> Result<(), Error> {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _only_one = INSTALLING.lock();
    if OWNER.load(Ordering::SeqCst) != 0 {
        return Ok(());
    }
    let started = CONTROL.handle().and_then(|control| {
        let _entered = control.enter();
        if own_interpreter().is_some() {
            let unhandled = UnhandledSignals::listen(ENDING.into_iter().chain(OF_THE_PROGRAM))?;
            return Ok(control.spawn(answer_in_python(unhandled)));
        }
        let signals = TerminationSignals::listen_beside_program()?;
        Ok(control.spawn(answer(signals, UnhandledSignals::listen(OF_THE_PROGRAM)?)))
    });
    started.map_err(|cause| {
        error(ErrorKind::Spawn, format!("the driver cannot start: {}", explained(&cause)))
    })?;
    OWNER.store(std::process::id(), Ordering::SeqCst);
    hook_exit();
    Ok(())
}

/// Resolves at the next Ctrl-C. See [`take_over_ctrl_c`].
#[derive(Debug)]
#[must_use = "Ctrl-C is taken over only while this is held"]
pub struct CtrlC(Option<oneshot::Receiver<()>>);

impl Future for CtrlC {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(pressed) = &mut self.0 {
            let _ = std::task::ready!(Pin::new(pressed).poll(cx));
            self.0 = None;
        }
        Poll::Ready(())
    }
}

/// Gives the next Ctrl-C to the program, so that it can save its state. The workers run on.
///
/// The Ctrl-C after that, or one that comes once the result is dropped, shuts the job down as usual.
///
/// ```no_run
/// # async fn train() {}
/// # async fn save() {}
/// # async fn example() -> Result<(), rankwise::Error> {
/// let ctrl_c = rankwise::take_over_ctrl_c()?;
/// tokio::select! {
///     () = train() => {}
///     () = ctrl_c => save().await,
/// }
/// # Ok(()) }
/// ```
///
/// # Errors
/// When the process is out of threads or descriptors.
pub fn take_over_ctrl_c() -> Result<CtrlC, Error> {
    install()?;
    let (taker, pressed) = oneshot::channel();
    let mut takers = CTRL_C_TAKERS.lock();
    takers.retain(|taker| !taker.is_closed());
    takers.push(taker);
    Ok(CtrlC(Some(pressed)))
}

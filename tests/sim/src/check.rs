//! The promises that are checked. Breaking one panics, and so ends an episode as a panic in the core does.

#[derive(Clone, Copy, Debug)]
pub enum Promise {
    /// A call goes to the ranks that its options name, and gets one outcome, which is true.
    RightOutcome,
    /// Calls go out in the order in which they were made, and no exclusive one is early.
    OneOrder,
    /// A call without `retry` runs at most once on a rank.
    AtMostOnce,
    /// A call that is said not to run has not run, and never does.
    NeverRan,
    /// A loss is recorded, and each caller is told before a later call of its own relies on the state that it took.
    LossIsTold,
    /// A restart costs a caller no call that it makes after reading of it, and a client that came later none at all.
    ToldOnce,
    /// An error for a loss names a rank that really was lost, and a stale event changes nothing.
    RealLoss,
    /// A rank gets back its objects, with its own part of the last snapshot that was kept, or of a resize's states.
    Restored,
    /// After a restore or a restart that was asked for, no call is refused for an earlier restart.
    Settled,
    /// Restarted and added ranks get no call but the hooks' until those have ended.
    HooksFirst,
    /// A call that never ends becomes a loss in bounded time, and none does before `hang_timeout`.
    Hangs,
    /// A call runs at the size that it was cut for, and neither it nor a resize fails without a reason.
    Resized,
    /// The window, the slots, each function's limit and a stream's credit are not exceeded.
    Limits,
    /// A stream's items come in order and once, and its ranks stop at one item.
    StreamItems,
    /// No call, payload, loan or object is left over.
    NoLeak,
    /// A group restarts for as long as its budget lasts, and no longer.
    Budget,
    /// No process outlives its stop, or meets its successor.
    NoProcessLeft,
    /// Ranks that serve and are stopped in order, also for a signal, get the whole grace.
    WholeGrace,
    /// A script runs on as many of the nodes that are there as it may, and restarts for a node only to gain it.
    Gathered,
    /// A device has one holder at a time, and comes back.
    Devices,
    /// An object is built only in processes of its language, and is refused only beside one of another.
    OneLanguage,
    /// Every call, stop and request ends, and deadlines fire on time.
    Ends,
    /// A caller that sleeps is woken when its call changes.
    Woken,
    /// A client's call ends with its client, and with its parent's caller: it leaves the queue, or its ranks are told.
    Cancelled,
    /// A stream that a client does not read holds up no call and no resize for more than some seconds.
    Unharmed,
    /// Calls that wait for each other in a circle get a verdict in bounded time.
    TimelyVerdict,
    /// A call that would have ended by itself gets none.
    TrueVerdict,
}

/// `check!(Promise, condition, "what is wrong if it is false")`.
macro_rules! check {
    ($promise:ident, $condition:expr, $($message:tt)+) => {
        if !$condition {
            $crate::check::violation!($promise, $($message)+)
        }
    };
}

macro_rules! violation {
    ($promise:ident, $($message:tt)+) => {
        panic!("violation of {:?}: {}", $crate::check::Promise::$promise, format_args!($($message)+))
    };
}

pub(crate) use {check, violation};

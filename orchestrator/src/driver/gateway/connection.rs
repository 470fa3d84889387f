//! The task that serves one client. All share one thread, and poll their lanes for a moment before they sleep.

use std::time::{Duration, Instant};

use rankwise_transport::lane::{Spin, SpinPolicy, Wakeups};
use tokio::time::MissedTickBehavior;

use super::session::Session;

/// A client that has the thread to itself lets the others look this often, since that costs a system call.
const LONGEST_TURN: Duration = Duration::from_micros(200);

const LONGEST_TICK: Duration = Duration::from_millis(500);

/// Until the connection or the job ends. The client's calls are then cancelled.
pub(super) async fn serve(mut session: Session, wakeups: Wakeups) {
    let mut events = session.services.clients.add(session.id, session.caller.rank());
    let (woken, is_program) = (session.woken.clone(), session.caller.rank().is_none());
    let tick = (session.services.settings.liveness_timeout / 4).clamp(Duration::from_millis(1), LONGEST_TICK);
    let mut ticks = tokio::time::interval(tick);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut spin_policy = SpinPolicy::default();
    loop {
        let Ok(is_idle) = take_turn(&mut session, &mut spin_policy).await else { return };
        tokio::select! {
            biased;
            Some(event) = events.recv() => {
                if !session.on_event(event) {
                    // A client on this machine still learns what has ended by now, as far as its lane has room.
                    let _ = session.serve_round();
                    return;
                }
            }
            _ = ticks.tick(), if is_program => session.on_tick(),
            is_open = wakeups.next() => {
                if !is_open {
                    return;
                }
            }
            () = woken.changed.notified() => {}
            () = std::future::ready(()), if !is_idle => {}
        }
    }
}

/// Serves for up to a millisecond or so. Returns whether there is nothing left to do, and the lane will notify.
async fn take_turn(session: &mut Session, spin_policy: &mut SpinPolicy) -> std::io::Result<bool> {
    let began = Instant::now();
    let (mut spin, mut last_yield, mut may_spin) = (None::<Spin>, began, false);
    session.channel.stop_listening();
    loop {
        let has_worked = session.serve_round()?;
        let now = Instant::now();
        if let Some(ended) = spin.take_if(|spin| has_worked || spin.is_over()) {
            spin_policy.end(ended, has_worked);
        }
        if has_worked && now - began > 5 * LONGEST_TURN {
            return Ok(false);
        }
        if !has_worked && std::mem::take(&mut may_spin) && session.channel.is_lane() {
            spin = spin_policy.begin(now);
        }
        match &mut spin {
            Some(spin) => _ = spin.pause(),
            None if !has_worked => return Ok(session.channel.listen(true)),
            None => may_spin = true,
        }
        if !session.is_alone() || now - last_yield > LONGEST_TURN {
            tokio::task::yield_now().await;
            last_yield = now;
        }
    }
}

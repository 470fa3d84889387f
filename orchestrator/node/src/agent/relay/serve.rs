//! A relay's task. As the driver and the ranks do, it polls for a moment before it sleeps.

use std::io;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use rankwise_proto::messages::relay::Down;
use rankwise_transport::lane::{FrameStream, SpinPolicy, StreamTask};
use rankwise_transport::net::Connection;
use tokio::sync::mpsc;

use super::event::{Event, RelaySetup};
use super::ways::Ways;

/// While so many bytes wait for the network, no reply is taken. So a slow network makes the workers wait.
const MOST_UNSENT: usize = 1 << 20;

/// How long it keeps its thread from the other relays, and from the ranks' output.
const LONGEST_TURN: Duration = Duration::from_micros(50);

struct Relay {
    driver: FrameStream<Down>,
    task: StreamTask<Down>,
    events: mpsc::Receiver<Event>,
    ways: Ways,
    last_yield: Instant,
}

/// Until the stream ends.
pub(in crate::agent) async fn serve(mut connection: Connection, setup: RelaySetup) -> io::Result<()> {
    connection.notice_silence(setup.liveness)?;
    let Connection::Remote(stream) = connection else { return Err(io::ErrorKind::InvalidInput.into()) };
    // A frame has the payloads of many ranks, and each rank holds its own to the limit.
    let (driver, task) = FrameStream::new(stream, u64::MAX)?;
    let (sender, events) = mpsc::channel(64);
    let liveness = setup.liveness;
    let ways = Ways::new(setup, driver.clone(), sender);
    let mut relay = Relay { driver, task, events, ways, last_yield: Instant::now() };
    let ended = relay.run().await;
    let _lanes = { relay }.ways.into_lanes();
    // The other end may take longer to notice a cut. Ranks that exited for a closed lane meanwhile would be blamed for it.
    if ended.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::TimedOut) {
        tokio::time::sleep(liveness.saturating_mul(2).saturating_add(Duration::from_secs(2))).await;
    }
    ended
}

impl Relay {
    async fn run(&mut self) -> io::Result<()> {
        let (mut for_calls, mut for_replies) = (SpinPolicy::default(), SpinPolicy::default());
        let mut was_busy = false;
        loop {
            let mut is_busy = self.turn().await?;
            let spin_policy = if self.ways.held.awaits_any() { &mut for_replies } else { &mut for_calls };
            if was_busy
                && !is_busy
                && self.driver.unsent_size() == 0
                && let Some(mut spin) = spin_policy.begin(Instant::now())
            {
                while !is_busy && spin.pause() {
                    is_busy = self.turn().await?;
                }
                spin_policy.end(spin, is_busy);
            }
            was_busy = is_busy;
            if !is_busy {
                self.sleep().await?;
            }
        }
    }

    fn has_room(&self) -> bool {
        self.driver.unsent_size() < MOST_UNSENT
    }

    /// Returns whether there was anything to do.
    async fn turn(&mut self) -> io::Result<bool> {
        if self.last_yield.elapsed() >= LONGEST_TURN {
            tokio::task::yield_now().await;
            self.last_yield = Instant::now();
        }
        let mut is_busy = false;
        if self.has_room() {
            if let Ok(event) = self.events.try_recv() {
                self.ways.on_event(event)?;
                is_busy = true;
            }
            is_busy |= self.ways.poll_lanes();
        }
        is_busy |= self.ways.send_due();
        is_busy |= self.task.exchange()?;
        while let Some(frame) = self.driver.receive() {
            self.ways.on_frame(frame)?;
        }
        Ok(is_busy)
    }

    async fn sleep(&mut self) -> io::Result<()> {
        let has_room = self.has_room();
        if has_room && !self.ways.settle() {
            return Ok(());
        }
        let due = self.ways.held.next_timeout().map(|due| tokio::time::sleep_until(due.into()));
        tokio::select! {
            changed = self.task.changed() => changed?,
            Some(event) = self.events.recv(), if has_room => self.ways.on_event(event)?,
            Some(()) = OptionFuture::from(due) => {}
        }
        self.last_yield = Instant::now();
        Ok(())
    }
}

//! Whether the job has had a notice of preemption.

use std::time::Duration;

use rankwise_node::console::Console;
use rankwise_proto::exit_cause::signal_name;
use rankwise_transport::signals::PREEMPTING;
use tokio::sync::watch;

#[derive(Clone)]
pub(crate) struct Preemption {
    /// The `preemption_grace` setting. Without it, no signal is a notice.
    pub grace: Option<Duration>,
    /// The first signal that was one.
    notice: watch::Sender<Option<i32>>,
    console: Console,
}

impl Preemption {
    pub fn new(grace: Option<Duration>, console: Console) -> Self {
        Self { grace, notice: watch::Sender::new(None), console }
    }

    /// For a signal that `who` got. Returns whether it is a notice, and so has no other effect.
    pub fn note_signal(&self, signal: i32, who: impl std::fmt::Display) -> bool {
        let Some(grace) = self.grace.filter(|_| PREEMPTING.contains(&signal)) else { return false };
        let is_first = self.notice.send_if_modified(|notice| {
            let is_first = notice.is_none();
            notice.get_or_insert(signal);
            is_first
        });
        if is_first {
            let (name, grace) = (signal_name(signal), humantime::format_duration(grace));
            self.console.say(format!(
                "{who} got {name}, a notice of preemption; the job has {grace} to save and exit"
            ));
        }
        true
    }

    pub fn has_notice(&self) -> bool {
        self.notice.borrow().is_some()
    }

    /// Gives the signal, or `None` once the job is gone without one.
    pub fn notice(&self) -> impl Future<Output = Option<i32>> + Send + use<> {
        let mut notice = self.notice.subscribe();
        async move { *notice.wait_for(Option::is_some).await.ok()? }
    }
}

//! A rank's link to its agent. A constructor may already run while that is being made.

use parking_lot::Mutex;
use rankwise_proto::messages::worker::FromWorker;
use rankwise_transport::link::Sender;

#[derive(Default)]
pub(super) struct AgentLink {
    sender: Option<Sender<FromWorker>>,
    /// What was sent before there was a link.
    early: Mutex<Vec<FromWorker>>,
}

impl AgentLink {
    pub fn attach(&mut self, sender: Sender<FromWorker>) {
        self.early.get_mut().drain(..).for_each(|message| sender.send(&message));
        self.sender = Some(sender);
    }

    pub fn send(&self, message: &FromWorker) {
        match &self.sender {
            Some(sender) => sender.send(message),
            None => self.early.lock().push(message.clone()),
        }
    }
}

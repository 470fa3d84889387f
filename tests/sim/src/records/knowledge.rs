//! What one caller, the driver or a client, knows of the losses of one object.

use std::collections::BTreeSet;

use rankwise_proto::ids::ObjectId;

use super::losses::LossNumber;

/// What an error says of a loss, to whoever reads it.
#[derive(Clone, Copy, Debug)]
pub struct LossNews {
    pub(super) object: ObjectId,
    pub(super) loss: LossNumber,
    /// Whether it is the one refusal that a restart may cost its reader.
    pub(super) is_refusal: bool,
}

#[derive(Default)]
pub(super) struct Knowledge {
    pub latest_loss: Option<LossNumber>,
    /// The losses for which no call of its may be refused: those that it has been refused for, or that came before it.
    pub spent: BTreeSet<LossNumber>,
}

impl Knowledge {
    pub fn learn(&mut self, news: LossNews) {
        self.latest_loss = self.latest_loss.max(Some(news.loss));
        if news.is_refusal {
            self.spent.insert(news.loss);
        }
    }
}

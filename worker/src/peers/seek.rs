//! Asking the driver where other ranks listen.

use std::time::Duration;

use parking_lot::MutexGuard;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::messages::directory::Found;
use rankwise_proto::messages::peer::{Peer, Sequence};
use rankwise_proto::messages::worker::FromWorker;

use super::fabric::Fabric;
use super::state::State;

/// Between two questions, while some of the group's ranks do not listen yet.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

impl Fabric {
    /// The driver's present word on the group that serves `role`. Its ranks are asked for anew afterwards.
    pub fn seek(&self, own: Sequence, role: &str) -> Result<Found, Error> {
        self.state.lock().listings.mark_stale(|launch| launch != self.identity.group.launch);
        self.ask_driver(own, Some(role.to_owned()), &[])
    }

    /// The answer may be that to another thread's question, and lack `ranks`.
    fn ask_driver(&self, own: Sequence, role: Option<String>, ranks: &[usize]) -> Result<Found, Error> {
        let mut state = self.state.lock();
        let mut asked = None;
        loop {
            if let Some(blame) = state.own_fault(own) {
                return Err(self.report(&blame).into());
            }
            match (asked, state.found.get(&role)) {
                (Some(asked), Some((number, found))) if *number > asked => return Ok(found.clone()),
                (None, _) => {
                    asked = Some(state.answers);
                    state.tell_agent(&FromWorker::Seek(role.clone(), ranks.to_vec()));
                }
                _ => self.changed.wait(&mut state),
            }
        }
    }

    /// Asks for those of `peers` that are not known, all at once. That saves [`Self::ready`] a question for each.
    pub fn look_up(&self, own: Sequence, peers: impl Iterator<Item = Peer>) -> Result<(), Error> {
        self.ready(own, &Vec::from_iter(peers)).map(drop)
    }

    /// The state, once `own` is known to be sound, and it is known where `peers` and this rank listen.
    pub(super) fn ready(&self, own: Sequence, peers: &[Peer]) -> Result<MutexGuard<'_, State>, Error> {
        let mut pause = Duration::from_millis(1);
        loop {
            let mut state = self.state.lock();
            if let Some(blame) = state.own_fault(own) {
                return Err(self.report(&blame).into());
            }
            let this_rank = state.own;
            let stale = || peers.iter().chain([&this_rank]).filter(|peer| state.listings.is_stale(**peer));
            let Some(&Peer { launch, .. }) = stale().next() else { return Ok(state) };
            let mut ranks =
                Vec::from_iter(stale().filter(|peer| peer.launch == launch).map(|peer| peer.rank));
            let role = state.listings.role_of(launch);
            drop(state);
            match self.ask_driver(own, role, &ranks)? {
                Found::Running(directory) if directory.launch == launch => {
                    ranks.retain(|rank| *rank >= directory.world_size);
                    self.state.lock().listings.mark_fresh(launch, &ranks);
                }
                // That group's ranks are being replaced, as a try to reach one will show.
                _ if launch != this_rank.launch => self.state.lock().listings.mark_fresh(launch, &ranks),
                Found::Unknown(problem) => return Err(error(ErrorKind::Stopped, problem)),
                _ => {
                    std::thread::sleep(pause);
                    pause = (pause * 2).min(LONGEST_PAUSE);
                }
            }
        }
    }
}

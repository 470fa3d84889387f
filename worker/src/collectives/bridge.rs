//! Pairs a call in one device group with a call in another.
//!
//! Each side first gathers its own ranks. Then the first side's rank 0 makes an offer, the second's accepts it,
//! and the first confirms. An offer whose call has ended meanwhile is passed over, so one failure does not pair
//! every later call with the wrong partner.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::ids::LaunchId;
use rankwise_proto::messages::collective::{Operation, Signature};
use rankwise_proto::messages::directory::{Directory, Found};
use rankwise_proto::messages::peer::{Channel, CommunicatorId, Peer, Sequence};
use rankwise_proto::messages::worker::FromWorker;
use rankwise_proto::rounds::{children, parent};
use serde::{Deserialize, Serialize};

use super::team::{Members, Session, Team};
use super::values::{decode, encode};
use crate::peers::{Awaited, Fabric, Member, roughly};
use crate::scope::CallScope;

/// How long to wait for the other side, before asking the driver about it again.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// A call that has timed out is cancelled first, and then the driver asks whom its ranks wait for.
const SHOWN_AFTER_CANCEL: Duration = Duration::from_millis(250);

pub(super) fn open(scope: &CallScope, roles: [&str; 2]) -> Result<Team, Error> {
    let whole = Team::whole(scope);
    let session = Session::new(scope, &whole)?;
    let refuse = |problem: String| Err(error(ErrorKind::Config, problem));
    let [first, second] = roles;
    let Some(fabric) = session.fabric else {
        return refuse("a solo context has no other group to talk to".to_owned());
    };
    let own = &scope.identity().group;
    let is_own = |role| match fabric.seek(session.sequence, role)? {
        Found::Running(directory) => Ok(directory.group == own.name),
        Found::Idle(group) => Ok(group == own.name),
        Found::Unknown(problem) => Err(error(ErrorKind::Config, problem)),
    };
    let is_first = match (is_own(first)?, is_own(second)?) {
        (true, true) => {
            return refuse(format!(
                "the roles `{first}` and `{second}` are both in group `{}`, whose calls run one at a time and so never meet; \
                 put them in two groups",
                own.name
            ));
        }
        (false, false) => {
            return refuse(format!("group `{}` serves neither `{first}` nor `{second}`", own.name));
        }
        (is_first, _) => is_first,
    };
    let signature = Signature::from(Operation::Across);
    let other_role = roles[usize::from(is_first)];
    session.agree(signature)?;
    let met = match parent(whole.position) {
        None => encode(&Meeting::new(&session, fabric, other_role, is_first).run()?)?.into(),
        Some(parent) => session.collect(parent, signature)?,
    };
    children(whole.position, session.size()).try_for_each(|child| session.post(child, signature, &met))?;
    let (launch, Side { sequence, world_size }): (LaunchId, Side) = decode(&met)?;
    let theirs = match fabric.seek(session.sequence, other_role)? {
        Found::Running(directory) if directory.launch == launch && directory.world_size >= world_size => {
            world_size
        }
        _ => {
            return Err(error(
                ErrorKind::Collective,
                format!("the ranks of `{other_role}` ended just as they were met"),
            ));
        }
    };
    let ours = (0..session.size()).map(|position| session.member(position));
    let theirs = (0..theirs).map(|rank| Member { peer: Peer { launch, rank }, sequence });
    let (position, members): (usize, Arc<[Member]>) = if is_first {
        (whole.position, ours.chain(theirs).collect())
    } else {
        (theirs.len() + whole.position, theirs.chain(ours).collect())
    };
    Ok(Team { communicator_id: CommunicatorId::Across, members: Members::Listed(members), position })
}

/// One of the two calls.
#[derive(Serialize, Deserialize)]
struct Side {
    sequence: Sequence,
    /// While its group is being resized, the directory may list more.
    world_size: usize,
}

/// The part of the two ranks 0.
struct Meeting<'a> {
    session: &'a Session<'a>,
    fabric: &'a Arc<Fabric>,
    role: &'a str,
    is_first: bool,
    /// The launch that has this side's offer. The second side's serves only to detect crossed roles.
    offered: Option<LaunchId>,
}

impl<'a> Meeting<'a> {
    fn new(session: &'a Session<'a>, fabric: &'a Arc<Fabric>, role: &'a str, is_first: bool) -> Self {
        Self { session, fabric, role, is_first, offered: None }
    }

    fn run(mut self) -> Result<(LaunchId, Side), Error> {
        let met = self.wait();
        self.fabric.show_meeting(self.session.sequence, None);
        met
    }

    fn wait(&mut self) -> Result<(LaunchId, Side), Error> {
        let own = self.session.sequence;
        let since = Instant::now();
        let mut warn_after = self.session.scope.identity().group.straggler_warning;
        loop {
            let group = match self.fabric.seek(own, self.role)? {
                Found::Running(directory) => match self.attempt(&directory)? {
                    Some(side) => return Ok((directory.launch, side)),
                    None => directory.group.clone(),
                },
                Found::Idle(group) => {
                    std::thread::sleep(LOOK_AGAIN / 5);
                    group
                }
                Found::Unknown(problem) => return Err(error(ErrorKind::Config, problem)),
            };
            self.fabric.show_meeting(own, Some((group.clone(), since)));
            let waiting = format!("has waited {} in `across` for group `{group}`", roughly(since.elapsed()));
            // Nothing has begun on the other side, so this is the one wait that a cancelled call can leave.
            if self.session.scope.is_cancelled() {
                std::thread::sleep(SHOWN_AFTER_CANCEL);
                let reason = format!("was cancelled after it {waiting}");
                return Err(self.fabric.blame(own, self.session.member(0).peer, &reason));
            }
            if since.elapsed() >= warn_after {
                warn_after *= 2;
                self.fabric.tell_agent(&FromWorker::LongWait(waiting));
            }
        }
    }

    /// The other side, if the two meet within a moment.
    fn attempt(&mut self, theirs: &Directory) -> Result<Option<Side>, Error> {
        let fabric = self.fabric;
        let own = self.session.sequence;
        let peer = Peer { launch: theirs.launch, rank: 0 };
        let own_side = encode(&Side { sequence: own, world_size: self.session.size() })?;
        let tell =
            |sequence| fabric.send(own, [(Member { peer, sequence }, &own_side[..])], Channel::Meeting, None);
        if self.offered.replace(theirs.launch) != Some(theirs.launch) {
            fabric.offer(own, peer, self.is_first)?;
        }
        if self.is_first {
            let Some(acceptance) = fabric.receive_within(own, peer, Channel::Meeting, LOOK_AGAIN) else {
                return self.unless_crossed(peer);
            };
            // The second side's offer came before its acceptance, and must not pass for a later one.
            fabric.take_offer(peer, false, Duration::ZERO);
            let side: Side = decode(acceptance.raw_bytes())?;
            return tell(side.sequence).map(|()| Some(side));
        }
        let Some(sequence) = fabric.take_offer(peer, true, LOOK_AGAIN) else {
            return self.unless_crossed(peer);
        };
        tell(sequence)?;
        let awaited = Awaited::new(own, Member { peer, sequence }, Channel::Meeting);
        fabric.try_receive(&awaited).map(|(_, confirmation)| decode(confirmation.raw_bytes())).transpose()
    }

    /// Two sides that name the roles in opposite orders would wait for each other for ever.
    fn unless_crossed(&self, peer: Peer) -> Result<Option<Side>, Error> {
        let own = self.session.sequence;
        match self.fabric.take_offer(peer, self.is_first, Duration::ZERO) {
            Some(sequence) if self.fabric.is_still_in(own, Member { peer, sequence }) => {
                Err(self.fabric.blame(own, peer, "named the two roles of `across` in the other order"))
            }
            _ => Ok(None),
        }
    }
}

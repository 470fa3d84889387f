//! Gets a stored value straight from its owner, which serves it off the user's thread.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use tokio::io::{AsyncWriteExt, Interest};

use super::{EXPORTED, Hold, Owner, RemoteId};
use crate::background::DATA;
use crate::codec::Payload;
use crate::comm::fabric::Greeting;
use crate::error::{ErrorKind, Report};
use crate::handover;
use crate::lane::{Frame, LaneEnd};
use crate::net::{Connection, NetError, write_message};

type Answer = Frame<Result<(), String>>;

fn answer(hold: Option<&Hold>, items: Option<Range<usize>>) -> Answer {
    let encoded = match hold {
        Some(Hold::Own(_, value)) => value.encode(items),
        _ => Err("it was freed".to_owned()),
    };
    match encoded {
        Ok(payload) if payload.holds().next().is_none() => Frame { header: Ok(()), payload },
        refused => Frame {
            header: Err(refused.err().unwrap_or_else(|| "it holds another `Remote`".to_owned())),
            payload: Payload::default(),
        },
    }
}

pub(crate) async fn serve(
    connection: Connection,
    id: RemoteId,
    items: Option<Range<usize>>,
) -> io::Result<()> {
    let hold = EXPORTED.lock().get(&id).map(|(hold, _)| hold.clone());
    let answer = tokio::task::spawn_blocking(move || answer(hold.as_deref(), items)).await;
    let answer =
        answer.unwrap_or_else(|panic| Frame { header: Err(panic.to_string()), payload: Payload::default() });
    let socket = match connection {
        Connection::Local(socket) => socket,
        mut stream @ Connection::Remote(_) => {
            answer.write(&mut stream).await?;
            return stream.shutdown().await;
        }
    };
    // Over a lane, so that buffers pass by reference.
    let (near, far) = LaneEnd::pair()?;
    socket.async_io(Interest::WRITABLE, || handover::send_descriptors(&socket, &far.descriptors())).await?;
    drop(far);
    let mut lane = near.open_as_caller(0)?;
    let doorbell = lane.bell().listen()?;
    lane.send(&answer.header, &answer.payload)?;
    while !lane.flush() && (!lane.await_room() || doorbell.rang().await) {}
    Ok(())
}

async fn ask(owner: &Owner, greeting: Greeting) -> Result<Answer, NetError> {
    let mut connection = owner.doorway.dial(owner.ip, &owner.token).await?;
    connection.notice_silence(owner.liveness)?;
    write_message(&mut connection, &greeting).await?;
    let Connection::Local(socket) = connection else {
        return Ok(Frame::read(&mut connection, u64::MAX).await?);
    };
    let descriptors = socket.async_io(Interest::READABLE, || handover::receive_descriptors(&socket)).await?;
    let mut lane = LaneEnd::from_descriptors(&mut descriptors.into_iter())?.open_as_worker(u64::MAX)?;
    let (doorbell, mut is_open) = (lane.bell().listen()?, true);
    loop {
        match lane.receive()? {
            Some(answer) => return Ok(answer),
            None if !lane.await_bytes() => tokio::task::yield_now().await,
            None if is_open => is_open = doorbell.rang().await,
            None => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
        }
    }
}

impl Hold {
    /// These of the value's items, or all of it. It can be awaited on any executor.
    ///
    /// # Errors
    /// When the owner is gone, or cannot send the value.
    pub async fn fetch(self: Arc<Self>, items: Option<Range<usize>>) -> Result<Payload, Box<Report>> {
        let answer = match &*self {
            Self::Own(..) => answer(Some(&self), items),
            Self::Far(claim, _) => {
                let (owner, greeting) = (claim.owner.clone(), Greeting::Fetch(claim.id, items));
                let asked = DATA
                    .run(async move { ask(&owner, greeting).await })
                    .await
                    .map_err(NetError::from)
                    .flatten();
                let Owner { group, rank, .. } = &claim.owner;
                asked.map_err(|cause| {
                    claim
                        .owner
                        .loss(format_args!("which cannot be reached ({cause})"))
                        .in_group(group)
                        .on_rank(*rank)
                })?
            }
        };
        let refused = |cause| {
            Box::new(Report::new(
                ErrorKind::Method,
                format!("the `Remote` {self:?} cannot be fetched: {cause}"),
            ))
        };
        answer.header.map(|()| answer.payload).map_err(refused)
    }
}

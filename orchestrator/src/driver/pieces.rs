//! A call's arguments, encoded for its takers and checked.

use rankwise_core::group::PerRank;
use rankwise_core::plan::Division;
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::failure::Failure;
use rankwise_proto::messages::call::MAX_REFERENCES_SIZE;
use rankwise_transport::payload::Payload;
use rankwise_worker::remote::{RemoteHandle, handles_of};

use super::device_group::DeviceGroup;
use crate::batch::arguments::{Arguments, Chunks, Encoded};

pub(super) enum Pieces {
    Takers {
        /// One for each.
        payloads: PerRank<Payload>,
        /// Of each, if they were sliced.
        item_counts: Option<Vec<usize>>,
        /// Of all, in bytes. What they share counts once.
        size: u64,
    },
    /// Two or more.
    Chunks(Chunks),
}

/// `rank_of` tells which rank a piece is for, if that is settled.
pub(super) fn encode(
    arguments: Arguments,
    division: Division,
    group: &DeviceGroup,
    rank_of: impl Fn(usize) -> Option<usize>,
) -> Result<Pieces, Box<Report>> {
    let encoded =
        arguments.encode(division).map_err(|problem| Report::new(ErrorKind::Argument, problem.0))?;
    Ok(match encoded {
        Encoded::Same(payload) => {
            let size = check([&payload], group, rank_of(0))?;
            Pieces::Takers {
                payloads: smallvec::smallvec![payload; division.takers()],
                item_counts: None,
                size,
            }
        }
        Encoded::Each { payloads, item_counts } => {
            let mut size = 0;
            for (piece, payload) in payloads.iter().enumerate() {
                size += check([payload], group, rank_of(piece))?;
            }
            Pieces::Takers { payloads: payloads.into(), item_counts, size }
        }
        Encoded::Chunks(chunks) => {
            for position in 0..chunks.item_counts.len() {
                check(chunks.parts(position), group, rank_of(position))?;
            }
            Pieces::Chunks(chunks)
        }
    })
}

/// Checks the piece that is made of `parts` against every limit that its receiver has. Gives its size.
fn check<'a>(
    parts: impl IntoIterator<Item = &'a Payload>,
    group: &DeviceGroup,
    rank: Option<usize>,
) -> Result<u64, Box<Report>> {
    let (mut size, mut references, mut references_size) = (0, 0, 0);
    for part in parts {
        size += part.full_size();
        for handle in handles_of(part) {
            references += 1;
            references_size += check_reference(&handle)?;
        }
    }
    let max_message = group.services.settings.max_message;
    let Failure { kind, message, .. } = if size > max_message {
        Failure::too_large("the arguments take", size, max_message)
    } else if references_size > MAX_REFERENCES_SIZE {
        Failure::too_many_references("the arguments have", references)
    } else {
        return Ok(size);
    };
    Err(Box::new(Report { rank, ..Report::new(kind, message) }))
}

/// Gives what it takes in a header.
fn check_reference(handle: &RemoteHandle) -> Result<u64, Box<Report>> {
    match handle {
        RemoteHandle::Far(reference, guard) if guard.is_orphaned() => {
            let owner = &reference.owner;
            Err(Box::new(owner.loss("whose process has ended").in_group(&owner.group).on_rank(owner.rank)))
        }
        RemoteHandle::Far(reference, _) => Ok(reference.encoded_size()),
        RemoteHandle::Own(..) => Err(Box::new(Report::new(
            ErrorKind::Argument,
            "a `Remote` that was made in the driver cannot be sent; make it in a worker, or pass the value",
        ))),
    }
}

//! The parts into which a collective cuts its data.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use bytes::{Buf, Bytes};
use rankwise_proto::element::{Element, ReduceOp};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::fold::Stage;

pub(super) fn out_of_step() -> Error {
    error(
        ErrorKind::Collective,
        "another rank sent a piece of the wrong size; are two threads using one communicator?",
    )
}

pub(super) fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

pub(super) fn copy_in<T: Element>(into: &mut [T], bytes: &[u8]) -> Result<(), Error> {
    if bytes.len() != size_of_val(into) {
        return Err(out_of_step());
    }
    cast_slice_mut(into).copy_from_slice(bytes);
    Ok(())
}

/// Combines `contributions` in their order. `into` stands for the one at `own`.
pub(super) fn reduce<T: Element>(
    into: &mut [T],
    (contributions, own): (&[impl AsRef<[u8]>], usize),
    op: ReduceOp,
    stage: Stage<'_>,
) -> Result<(), Error> {
    let parts = contributions.iter().enumerate().map(|(from, bytes)| (from != own).then_some(bytes.as_ref()));
    let parts = Vec::from_iter(parts);
    let are_as_long = parts.iter().flatten().all(|bytes| bytes.len() == size_of_val(into));
    if are_as_long && T::reduce(into, &parts, op, stage) { Ok(()) } else { Err(out_of_step()) }
}

/// Parts with their numbers, as one message. Empty ones are left out.
pub(super) fn pack<'a>(parts: impl Iterator<Item = (usize, &'a [u8])> + Clone) -> Vec<u8> {
    let parts = parts.filter(|(_, bytes)| !bytes.is_empty());
    let mut packed = Vec::with_capacity(parts.clone().map(|(_, bytes)| 16 + bytes.len()).sum());
    for (number, bytes) in parts {
        packed.extend_from_slice([number as u64, bytes.len() as u64].map(u64::to_le_bytes).as_flattened());
        packed.extend_from_slice(bytes);
    }
    packed
}

/// Puts each part that [`pack`] was given at its number.
pub(super) fn unpack(mut packed: Bytes, into: &mut [Bytes]) -> Result<(), Error> {
    while !packed.is_empty() {
        let mut next = || packed.try_get_u64_le().map(|number| number as usize).map_err(|_| out_of_step());
        let (number, len) = (next()?, next()?);
        let slot = into.get_mut(number).filter(|_| len <= packed.len()).ok_or_else(out_of_step)?;
        *slot = packed.split_to(len);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_parts_go_back_to_their_places_or_are_refused() {
        let packed = Bytes::from(pack([(2, &b"abc"[..]), (1, b""), (0, b"d")].into_iter()));
        let mut parts = vec![Bytes::new(); 3];
        unpack(packed.clone(), &mut parts).unwrap();
        assert_eq!(parts, ["d", "", "abc"]);
        assert!(unpack(packed.clone(), &mut parts[..2]).is_err());
        assert!([5, 18].iter().all(|len| unpack(packed.slice(..*len), &mut parts).is_err()));
    }
}

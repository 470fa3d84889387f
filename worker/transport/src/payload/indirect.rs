//! A payload that stands for a large one, which stays in the process that made it until its reader fetches it.

use rankwise_proto::ids::RemoteId;

use super::encoded::Payload;
use super::lead::INDIRECT;

/// More than any machine has, and little enough that the sizes of all ranks can be added.
const MAX_SIZE: u64 = 1 << 42;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Indirect {
    /// The stored value, whose handle is among the payload's.
    pub id: RemoteId,
    /// Of the real payload, among that value's items.
    pub position: usize,
    /// Of the real payload.
    pub size: u64,
}

impl Indirect {
    /// It has no handles yet.
    pub fn to_payload(self) -> Payload {
        let numbers = [self.id.0, self.id.1, self.position as u64, self.size].map(u64::to_le_bytes);
        [&[INDIRECT], numbers.as_flattened()].concat().into()
    }

    /// `None` for a payload of values.
    #[inline]
    pub fn of(payload: &Payload) -> Option<Self> {
        let numbers: [[u8; 8]; 4] =
            payload.bytes().strip_prefix(&[INDIRECT])?.as_chunks().0.try_into().ok()?;
        let [process, number, position, size] = numbers.map(u64::from_le_bytes);
        Some(Self { id: RemoteId(process, number), position: position as usize, size: size.min(MAX_SIZE) })
    }
}

impl Payload {
    /// As [`Self::size`], of the values that it has or stands for. Windows and limits count this.
    #[inline]
    pub fn full_size(&self) -> u64 {
        Indirect::of(self).map_or_else(|| self.size(), |indirect| indirect.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_counts_as_what_it_stands_for() {
        let indirect = Indirect { id: RemoteId(1, 2), position: 3, size: 1 << 40 };
        assert_eq!(Indirect::of(&indirect.to_payload()), Some(indirect));
        assert_eq!(indirect.to_payload().full_size(), 1 << 40);
        assert_eq!(Indirect::of(&Payload::of(&[4_u8; 20]).unwrap()), None);
    }
}

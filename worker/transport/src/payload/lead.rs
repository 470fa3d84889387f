//! What stands before each value of a payload: how it is encoded, how long it is, and how many blocks it has.
//!
//! Checkpoints hold values in this form, so every later release must read it, and each of its encodings.

use std::fmt;

use rankwise_proto::element::ElementKind;

use super::error::CodecError;

/// How a value's bytes are to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    MessagePack,
    /// With stubs for the `Vec`s of numbers in it. See [`inner_vecs`](super::inner_vecs).
    WithStubs,
    /// MessagePack that Python wrote, with no knowledge of the reader's types.
    FromPython,
    /// Python's, behind a table of its buffers.
    Pickle,
    /// One after another, as they lie in memory.
    Numbers(ElementKind),
}

/// 0 is never valid. The bytes up to `FIRST_NUMBERS` are for other formats.
const MESSAGE_PACK: u8 = 1;
const PICKLE: u8 = 2;
const FROM_PYTHON: u8 = 3;
/// No value's. It opens a payload that only says where the real one is.
pub(super) const INDIRECT: u8 = 4;
const WITH_STUBS: u8 = 5;
const FIRST_NUMBERS: u8 = 16;

impl Encoding {
    #[inline]
    fn to_byte(self) -> u8 {
        match self {
            Self::MessagePack => MESSAGE_PACK,
            Self::WithStubs => WITH_STUBS,
            Self::Pickle => PICKLE,
            Self::FromPython => FROM_PYTHON,
            Self::Numbers(kind) => FIRST_NUMBERS + kind as u8,
        }
    }

    #[inline]
    fn from_byte(byte: u8) -> Option<Self> {
        match byte {
            MESSAGE_PACK => Some(Self::MessagePack),
            WITH_STUBS => Some(Self::WithStubs),
            PICKLE => Some(Self::Pickle),
            FROM_PYTHON => Some(Self::FromPython),
            _ => ElementKind::ALL
                .get(usize::from(byte.checked_sub(FIRST_NUMBERS)?))
                .copied()
                .map(Self::Numbers),
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MessagePack | Self::WithStubs => f.write_str("MessagePack"),
            Self::Pickle => f.write_str("a pickle"),
            Self::FromPython => f.write_str("a Python value"),
            Self::Numbers(kind) => write!(f, "a `Vec` of {kind}"),
        }
    }
}

/// A byte for the encoding, 7 for the length and 4 for the blocks, little-endian.
#[derive(Clone, Copy)]
pub(super) struct Lead {
    pub encoding: Encoding,
    /// Absent for a value that is the last of its blocks. So a long value is copied once, however many ranks and
    /// chunks it goes to.
    pub inline_len: Option<usize>,
    pub blocks: u32,
}

const IN_BLOCK: u64 = u64::MAX >> 8;

impl Lead {
    pub const LEN: usize = 12;

    #[inline]
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let len = self.inline_len.map_or(IN_BLOCK, |len| len as u64);
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&(len << 8 | u64::from(self.encoding.to_byte())).to_le_bytes());
        bytes[8..].copy_from_slice(&self.blocks.to_le_bytes());
        bytes
    }

    #[inline]
    pub fn from_bytes([word @ .., a, b, c, d]: [u8; Self::LEN]) -> Result<Self, CodecError> {
        let unknown =
            || CodecError::new(format_args!("it has an encoding that is not known here ({})", word[0]));
        let len = u64::from_le_bytes(word) >> 8;
        Ok(Self {
            encoding: Encoding::from_byte(word[0]).ok_or_else(unknown)?,
            inline_len: (len != IN_BLOCK).then(|| usize::try_from(len).unwrap_or(usize::MAX)),
            blocks: u32::from_le_bytes([a, b, c, d]),
        })
    }
}

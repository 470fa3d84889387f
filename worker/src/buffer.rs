//! Arrays of numbers that pass between the processes of a machine without a copy.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Deref, RangeBounds};

use rankwise_proto::element::Element;
use rankwise_transport::payload::stubs::{self, Array};
use rankwise_transport::shm::{Block, Draft};
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An immutable array of plain numbers, for bulk arguments and results.
///
/// Anywhere inside a value, it passes between processes of one machine without a copy, and to another machine once,
/// however many ranks are there. Clones and slices are free. Like a `Vec`, making one panics if memory runs out.
///
/// ```
/// # use rankwise_worker::buffer::Buffer;
/// let pixels = Buffer::from_slice(&[1.0_f32, 2.0, 3.0]);
/// let doubled: Buffer<f32> = pixels.iter().map(|pixel| pixel * 2.0).collect();
/// assert_eq!(doubled.slice(1..)[..], [4.0, 6.0]);
///
/// let marks = Buffer::<u8>::build(3, |marks| marks[1] = 9);
/// assert_eq!(marks[..], [0, 9, 0]);
/// ```
#[derive(Clone)]
pub struct Buffer<T: Element> {
    block: Block,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    fn of(block: Block) -> Self {
        Self { block, element: PhantomData }
    }

    /// `write` finds arbitrary values.
    fn overwrite(len: usize, write: impl FnOnce(&mut [T])) -> Self {
        let draft = len.checked_mul(size_of::<T>()).and_then(|size| Draft::new(size).ok());
        let mut draft = draft.unwrap_or_else(|| panic!("there is no memory for a buffer of {len} elements"));
        write(bytemuck::cast_slice_mut(draft.bytes_mut()));
        Self::of(draft.finish())
    }

    /// A copy of `values`.
    pub fn from_slice(values: &[T]) -> Self {
        Self::overwrite(values.len(), |slots| slots.copy_from_slice(values))
    }

    /// Makes `len` zeroes, and lets `fill` change them in place.
    pub fn build(len: usize, fill: impl FnOnce(&mut [T])) -> Self {
        Self::overwrite(len, |slots| {
            bytemuck::fill_zeroes(slots);
            fill(slots);
        })
    }

    /// The parts, one after another. Neighbouring slices of one buffer are not copied.
    pub fn concat(parts: &[Self]) -> Self {
        let mut blocks = parts.iter().filter(|part| !part.is_empty()).map(|part| &part.block);
        let whole = blocks.next().and_then(|first| blocks.try_fold(first.clone(), Block::followed_by));
        whole.map(Self::of).unwrap_or_else(|| {
            Self::overwrite(parts.iter().map(|part| part.len()).sum(), |slots| {
                parts.iter().fold(0, |start, part| {
                    slots[start..][..part.len()].copy_from_slice(part);
                    start + part.len()
                });
            })
        })
    }

    /// A part that shares this buffer's memory, and so keeps all of it alive.
    ///
    /// # Panics
    /// When the range is out of bounds.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        let len = size_of_val(&self[bounds]);
        let start = self[(Bound::Unbounded, bounds.1)].len() - self[bounds].len();
        Self::of(self.block.slice(start * size_of::<T>(), len))
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.block)
    }
}

impl<T: Element> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> Default for Buffer<T> {
    fn default() -> Self {
        Self::from_slice(&[])
    }
}

impl<T: Element> From<Vec<T>> for Buffer<T> {
    fn from(values: Vec<T>) -> Self {
        Self::from_slice(&values)
    }
}

/// An iterator that knows its length is written in place.
impl<T: Element> FromIterator<T> for Buffer<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut values = values.into_iter();
        let (len, most) = values.size_hint();
        if most != Some(len) {
            return Vec::from_iter(values).into();
        }
        // A hint may be wrong either way.
        let mut written = 0;
        let mut rest = Vec::new();
        let promised = Self::overwrite(len, |slots| {
            written = slots
                .iter_mut()
                .zip(&mut values)
                .map(|(slot, value)| *slot = value)
                .fold(0, |count, ()| count + 1);
            if written == len {
                rest.extend(values);
            }
        });
        if rest.is_empty() { promised.slice(..written) } else { Self::concat(&[promised, rest.into()]) }
    }
}

impl<'a, T: Element> IntoIterator for &'a Buffer<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T: Element + PartialEq> PartialEq for Buffer<T> {
    fn eq(&self, other: &Self) -> bool {
        self[..] == other[..]
    }
}

impl<T: Element + Eq> Eq for Buffer<T> {}

impl<T: Element + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl<T: Element> Serialize for Buffer<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return serializer.collect_seq(self);
        }
        match Array::flat(T::KIND, self.block.clone()).attach() {
            Some(stub) => serializer.serialize_bytes(&stub),
            None => serializer.serialize_bytes(&self.block),
        }
    }
}

impl<'de, T: Element> Deserialize<'de> for Buffer<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // What serde buffers for `flatten` and `untagged` claims to be text, and may hold a stub all the same.
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_any(Reader(PhantomData)),
            false => deserializer.deserialize_bytes(Reader(PhantomData)),
        }
    }
}

struct Reader<T>(PhantomData<T>);

impl<'de, T: Element> Visitor<'de> for Reader<T> {
    type Value = Buffer<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a buffer of {}", std::any::type_name::<T>())
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Buffer<T>, E> {
        let block = match Array::from_stub(bytes).map_err(E::custom)? {
            Some(array) if array.kind == T::KIND => array.block,
            Some(Array { kind, .. }) => {
                let wanted = T::KIND;
                return Err(E::custom(format_args!("its elements are {kind}; convert them to {wanted}")));
            }
            None if stubs::is_remote(bytes) => {
                return Err(E::custom("it is a `Remote`; fetch it, or declare one"));
            }
            None => Block::copy_of(bytes).map_err(E::custom)?,
        };
        let block = Some(block).filter(|block| bytemuck::try_cast_slice::<u8, T>(block).is_ok());
        block.map(Buffer::of).ok_or_else(|| E::invalid_length(bytes.len(), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<Buffer<T>, A::Error> {
        std::iter::from_fn(|| values.next_element().transpose())
            .collect::<Result<Vec<T>, _>>()
            .map(Buffer::from)
    }
}

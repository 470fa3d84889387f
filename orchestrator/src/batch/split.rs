//! Batches that can be cut over ranks and joined again.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rankwise_proto::element::Element;
use rankwise_transport::payload::Numbers;
use rankwise_worker::buffer::Buffer;

/// Why a batch could not be cut or joined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SplitError(String);

impl SplitError {
    /// An error with this message.
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

impl fmt::Display for SplitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for SplitError {}

/// A batch of items, which `dispatch = "slice"` cuts and `collect = "flatten"` joins.
///
/// Joining the parts of a batch must give the batch back. For a struct of columns, derive it.
///
/// ```
/// use rankwise::Split;
///
/// let parts = vec![1, 2, 3].cut(&[2, 1])?;
/// assert_eq!(parts, [vec![1, 2], vec![3]]);
/// assert_eq!(Split::join(parts), Ok(vec![1, 2, 3]));
/// # Ok::<(), rankwise::SplitError>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a batch that can be cut",
    note = "use a `Vec`, or implement `Split`; in `#[derive(Split)]`, mark a field `#[whole]` to copy it to each part"
)]
pub trait Split: Sized {
    /// How many items there are. `None` is for a batch that is absent, and so fits beside any other.
    ///
    /// # Errors
    /// When the batch contradicts itself, as with columns of unequal length.
    fn item_count(&self) -> Result<Option<usize>, SplitError>;

    /// Cuts the batch into one contiguous part for each of `sizes`, which add up to the item count.
    ///
    /// # Errors
    /// When they do not.
    fn cut(self, sizes: &[usize]) -> Result<Vec<Self>, SplitError>;

    /// Puts one or more parts together, in order.
    ///
    /// # Errors
    /// When they do not fit together.
    fn join(parts: Vec<Self>) -> Result<Self, SplitError>;

    /// Whether some field, at any depth, is `#[whole]`.
    #[doc(hidden)]
    fn __has_whole_field(&self) -> bool {
        false
    }

    /// A copy of these items, if the type is known to allow one. They are within the batch.
    #[doc(hidden)]
    fn __copy_part(&self, _items: Range<usize>) -> Option<Self> {
        None
    }
}

pub(crate) fn check_sizes(len: usize, sizes: &[usize]) -> Result<(), SplitError> {
    let total = sizes.iter().fold(0_usize, |total, size| total.saturating_add(*size));
    if total == len {
        Ok(())
    } else {
        Err(SplitError(format!("{len} items cannot be cut into parts of {total} in all")))
    }
}

impl<T> Split for Vec<T> {
    fn item_count(&self) -> Result<Option<usize>, SplitError> {
        Ok(Some(self.len()))
    }

    fn cut(mut self, sizes: &[usize]) -> Result<Vec<Self>, SplitError> {
        check_sizes(self.len(), sizes)?;
        // From the back, so that each item moves at most once and the first part not at all.
        let Some((_, later)) = sizes.split_first() else { return Ok(Vec::new()) };
        let mut parts = Vec::with_capacity(sizes.len());
        for size in later.iter().rev() {
            parts.push(self.split_off(self.len() - size));
        }
        parts.push(self);
        parts.reverse();
        Ok(parts)
    }

    fn join(parts: Vec<Self>) -> Result<Self, SplitError> {
        let total: usize = parts.iter().map(Vec::len).sum();
        let mut parts = parts.into_iter();
        let mut whole = parts.next().unwrap_or_default();
        whole.reserve_exact(total - whole.len());
        parts.for_each(|mut part| whole.append(&mut part));
        Ok(whole)
    }

    fn __copy_part(&self, items: Range<usize>) -> Option<Self> {
        Numbers::behind(&self)?.part(items)?.to_vec()
    }
}

impl<T: Element> Split for Buffer<T> {
    fn item_count(&self) -> Result<Option<usize>, SplitError> {
        Ok(Some(self.len()))
    }

    fn cut(self, sizes: &[usize]) -> Result<Vec<Self>, SplitError> {
        check_sizes(self.len(), sizes)?;
        Ok(ranges(sizes).map(|range| self.slice(range)).collect())
    }

    fn join(parts: Vec<Self>) -> Result<Self, SplitError> {
        Ok(Self::concat(&parts))
    }

    fn __copy_part(&self, items: Range<usize>) -> Option<Self> {
        self.get(items.clone()).map(|_| self.slice(items))
    }
}

/// Where parts of these sizes lie.
pub(crate) fn ranges(sizes: &[usize]) -> impl Iterator<Item = Range<usize>> {
    sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end))
}

/// Implements `Split` by way of another type that has it.
macro_rules! split_as {
    ($([$($bounds:tt)*] $outer:ty => $inner:ty, $count:expr, $open:expr $(, $has_whole:expr)?;)*) => {$(
        impl<$($bounds)*> Split for $outer {
            fn item_count(&self) -> Result<Option<usize>, SplitError> {
                let count: fn(&Self) -> _ = $count;
                count(self)
            }

            fn cut(self, sizes: &[usize]) -> Result<Vec<Self>, SplitError> {
                let open: fn(Self) -> $inner = $open;
                Ok(open(self).cut(sizes)?.into_iter().map(Self::from).collect())
            }

            fn join(parts: Vec<Self>) -> Result<Self, SplitError> {
                let open: fn(Self) -> $inner = $open;
                <$inner as Split>::join(parts.into_iter().map(open).collect()).map(Self::from)
            }

            $(fn __has_whole_field(&self) -> bool {
                $has_whole(self)
            })?
        }
    )*};
}

// This list can never grow for foreign types: an argument that goes whole today would be cut tomorrow.
split_as! {
    [T] VecDeque<T> => Vec<T>, |items| Ok(Some(items.len())), Vec::from;
    [T] Box<[T]> => Vec<T>, |items| Ok(Some(items.len())), Vec::from;
    [T: Clone] Arc<[T]> => Vec<T>, |items| Ok(Some(items.len())), |items| items.to_vec();
    [T: Split] Box<T> => T, |batch| T::item_count(batch), |batch| *batch, T::__has_whole_field;
    [T: Split + Clone] Arc<T> => T, |batch| T::item_count(batch), Arc::unwrap_or_clone, T::__has_whole_field;
}

impl<T: Split> Split for Option<T> {
    fn item_count(&self) -> Result<Option<usize>, SplitError> {
        self.as_ref().map_or(Ok(None), T::item_count)
    }

    fn cut(self, sizes: &[usize]) -> Result<Vec<Self>, SplitError> {
        match self {
            Some(batch) => Ok(batch.cut(sizes)?.into_iter().map(Some).collect()),
            None => Ok(sizes.iter().map(|_| None).collect()),
        }
    }

    fn join(parts: Vec<Self>) -> Result<Self, SplitError> {
        if parts.iter().all(Option::is_none) {
            return Ok(None);
        }
        // Leaving the absent parts out would shift the items against those of other columns.
        let mixed =
            || SplitError::new("some parts are `None` and others are not; return an empty batch instead");
        T::join(parts.into_iter().collect::<Option<_>>().ok_or_else(mixed)?).map(Some)
    }

    fn __has_whole_field(&self) -> bool {
        self.as_ref().is_some_and(T::__has_whole_field)
    }

    fn __copy_part(&self, items: Range<usize>) -> Option<Self> {
        self.as_ref().map_or(Some(None), |batch| batch.__copy_part(items).map(Some))
    }
}

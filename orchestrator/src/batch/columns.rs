//! Columns that must agree on their number of items: a call's arguments, or the fields of a `#[derive(Split)]`.

use std::ops::Range;
use std::vec::IntoIter;

use rankwise_proto::schema::Name;

use super::split::{Split, SplitError};

/// What one column says about the number of items.
pub enum Measure {
    /// Nothing.
    Any,
    /// It is this.
    Items(Name, usize),
    /// It divides this.
    Values(Name, usize),
}

fn blame(name: &str) -> impl Fn(SplitError) -> SplitError {
    move |cause| SplitError::new(format!("`{name}`: {cause}"))
}

impl Measure {
    pub(super) fn items<T: Split>(name: Name, column: &T) -> Result<Self, SplitError> {
        Ok(column.item_count().map_err(blame(&name))?.map_or(Self::Any, |count| Self::Items(name, count)))
    }
}

/// The number of items on which the columns agree.
///
/// # Errors
/// When they do not.
pub fn common_count(measures: impl AsRef<[Measure]>) -> Result<Option<usize>, SplitError> {
    let measures = measures.as_ref();
    let first = measures.iter().find_map(|measure| {
        if let Measure::Items(name, count) = measure { Some((name, *count)) } else { None }
    });
    for measure in measures {
        let fault = match (measure, first) {
            (Measure::Items(name, len), Some((first, count))) if *len != count => {
                format!("`{first}` has {count} items, but `{name}` has {len}")
            }
            (Measure::Values(name, len), Some((_, count))) if !len.is_multiple_of(count) => {
                format!("`{name}` has {len} values, which is not a whole number for each of {count} items")
            }
            (Measure::Values(name, 1..), None) => {
                format!("`{name}` has values, but no column tells the number of items")
            }
            _ => continue,
        };
        return Err(SplitError::new(fault));
    }
    Ok(first.map(|(_, count)| count))
}

/// Cuts, and holds a user's own `Split` to its word.
pub(crate) fn cut_exactly<T: Split>(name: &str, column: T, sizes: &[usize]) -> Result<Vec<T>, SplitError> {
    let parts = column.cut(sizes).map_err(blame(name))?;
    if parts.len() == sizes.len() { Ok(parts) } else { Err(miscut(name, parts.len(), sizes.len())) }
}

fn miscut(name: &str, made: usize, wanted: usize) -> SplitError {
    SplitError::new(format!("`{name}` was cut into {made} parts, not {wanted}"))
}

/// How one field of a derived `Split` is treated. The bound on its type is asked for once, in the constructor.
pub struct Field<T> {
    name: &'static str,
    measure: fn(&'static str, &T) -> Result<Measure, SplitError>,
    cut: Cutter<T>,
    join: fn(Vec<T>) -> Result<T, SplitError>,
    has_whole: fn(&T) -> bool,
    /// It is also given the number of items in all.
    copy_part: fn(&T, Range<usize>, usize) -> Option<T>,
}

type Cutter<T> = fn(&str, T, &[usize]) -> Result<Vec<T>, SplitError>;

impl Field<()> {
    /// One value for each item.
    pub fn column<T: Split>(name: &'static str) -> Field<T> {
        Field {
            name,
            measure: |name, column| Measure::items(name.into(), column),
            cut: cut_exactly,
            copy_part: |column, items, _| column.__copy_part(items),
            join: T::join,
            has_whole: T::__has_whole_field,
        }
    }

    /// Several values for each item.
    pub fn rows<T: Split>(name: &'static str) -> Field<T> {
        Field {
            name,
            measure: |name, column| {
                Ok(Measure::Values(name.into(), column.item_count().map_err(blame(name))?.unwrap_or(0)))
            },
            copy_part: |column, items, count| {
                let width = column.item_count().ok()?.unwrap_or(0).checked_div(count).unwrap_or(0);
                column.__copy_part(items.start * width..items.end * width)
            },
            cut: |name, column, sizes| {
                let width = column.item_count()?.unwrap_or(0).checked_div(sizes.iter().sum()).unwrap_or(0);
                cut_exactly(name, column, &sizes.iter().map(|size| size * width).collect::<Vec<_>>())
            },
            join: T::join,
            has_whole: T::__has_whole_field,
        }
    }

    /// Copied to each part, and joined from the first.
    pub fn whole<T: Clone>(name: &'static str) -> Field<T> {
        Field {
            name,
            measure: |_, _| Ok(Measure::Any),
            has_whole: |_| true,
            copy_part: |value, _, _| Some(value.clone()),
            cut: |_, value, sizes| Ok(vec![value; sizes.len()]),
            join: |parts| {
                parts.into_iter().next().ok_or_else(|| SplitError::new("there are no parts to join"))
            },
        }
    }
}

#[allow(clippy::missing_errors_doc)]
impl<T> Field<T> {
    /// Whether it is `#[whole]`, or has such a field.
    pub fn has_whole(&self, column: &T) -> bool {
        (self.has_whole)(column)
    }

    /// A copy of some of `count` items, if its type allows one.
    pub fn copy_part(self, column: &T, items: Range<usize>, count: usize) -> Option<T> {
        (self.copy_part)(column, items, count)
    }

    /// See [`Split::item_count`].
    pub fn measure(self, value: &T) -> Result<Measure, SplitError> {
        (self.measure)(self.name, value)
    }

    /// See [`Split::cut`].
    pub fn cut(self, value: T, sizes: &[usize]) -> Result<IntoIter<T>, SplitError> {
        (self.cut)(self.name, value, sizes).map(Vec::into_iter)
    }

    /// See [`Split::join`].
    pub fn join(self, parts: Vec<T>) -> Result<T, SplitError> {
        (self.join)(parts).map_err(blame(self.name))
    }
}

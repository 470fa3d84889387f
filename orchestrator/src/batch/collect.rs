//! The `collect` modes.
#![allow(clippy::missing_errors_doc)]

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash};

use super::split::{Split, SplitError};

/// The results of the ranks that answered, in rank order. There is at least one.
pub struct Answers<R> {
    /// One from each.
    pub values: Vec<R>,
    /// How many items each of them was given, if the call was sliced.
    pub sizes: Option<Vec<usize>>,
}

/// A joined result, or why there is none.
pub type Collected<T> = Result<T, SplitError>;

fn nothing() -> SplitError {
    SplitError::new("no rank answered")
}

/// `collect = "none"`.
pub fn all<R>(answers: Answers<R>) -> Collected<Vec<R>> {
    Ok(answers.values)
}

/// `collect = "first"`, and functions that run on one rank.
pub fn first<R>(answers: Answers<R>) -> Collected<R> {
    answers.values.into_iter().next().ok_or_else(nothing)
}

/// `collect = path::to::function`.
pub fn custom<R, T>(answers: Answers<R>, join: fn(Vec<R>) -> T) -> Collected<T> {
    Ok(join(answers.values))
}

/// What `collect = "flatten"` can join.
#[diagnostic::on_unimplemented(
    message = "`collect = \"flatten\"` cannot join `{Self}`",
    note = "return a `Vec`, a type with `#[derive(Split)]` or a tuple of those, or use another `collect`"
)]
pub trait Flatten: Sized {
    /// Joins the parts. `idle` says which ranks had no items.
    fn flatten(parts: Vec<Self>, idle: &[bool]) -> Collected<Self>;
}

#[diagnostic::do_not_recommend]
impl<T: Split> Flatten for T {
    fn flatten(mut parts: Vec<Self>, idle: &[bool]) -> Collected<Self> {
        // A rank that got nothing and returned nothing has no say, so it may return `None` beside others' `Some`.
        let has_say = |at: usize, part: &T| {
            at == 0 || idle.get(at) != Some(&true) || !matches!(part.item_count(), Ok(None | Some(0)))
        };
        for at in (0..parts.len()).rev() {
            if !has_say(at, &parts[at]) {
                parts.remove(at);
            }
        }
        T::join(parts)
    }
}

/// `collect = "flatten"`.
pub fn flatten<R: Flatten>(Answers { values, sizes }: Answers<R>) -> Collected<R> {
    R::flatten(values, &which_are_empty(sizes))
}

fn which_are_empty(sizes: Option<Vec<usize>>) -> Vec<bool> {
    sizes.into_iter().flatten().map(|size| size == 0).collect()
}

/// What `collect = "sum"` can add.
#[diagnostic::on_unimplemented(
    message = "`collect = \"sum\"` cannot add `{Self}`",
    note = "return numbers, or a `Vec`, array, tuple or map of them, or implement `std::iter::Sum`"
)]
pub trait Summable: Sized {
    /// Adds `other`, element by element.
    fn add(&mut self, other: Self) -> Collected<()>;
}

pub(crate) fn sum<R: Summable>(answers: Answers<R>) -> Collected<R> {
    let mut values = answers.values.into_iter();
    let mut total = values.next().ok_or_else(nothing)?;
    values.try_for_each(|value| total.add(value))?;
    Ok(total)
}

/// What `collect = "mean"` can average.
#[diagnostic::on_unimplemented(
    message = "`collect = \"mean\"` cannot average `{Self}`",
    note = "return `f32` or `f64`, or a `Vec`, array, tuple or map of them"
)]
pub trait Averageable: Sized {
    /// The weighted mean of one or more values.
    fn average(values: &[&Self], weights: &[f64]) -> Collected<Self>;
}

/// `collect = "mean"`. If no rank had an item, all weigh the same.
pub fn mean<R: Averageable>(Answers { values, sizes }: Answers<R>) -> Collected<R> {
    let sizes =
        sizes.filter(|sizes| sizes.iter().any(|&size| size > 0)).unwrap_or_else(|| vec![1; values.len()]);
    // An empty part's mean is often NaN, which no weight of 0 would cancel.
    let (values, weights): (Vec<&R>, Vec<f64>) = values
        .iter()
        .zip(sizes)
        .filter(|(_, size)| *size > 0)
        .map(|(value, size)| (value, size as f64))
        .unzip();
    R::average(&values, &weights)
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl Summable for $type {
            fn add(&mut self, other: Self) -> Collected<()> {
                let overflow = || SplitError::new(concat!("the sum overflows `", stringify!($type), "`; return a wider type"));
                self.checked_add(other).map(|sum| *self = sum).ok_or_else(overflow)
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);

macro_rules! floats {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl Summable for $type {
            fn add(&mut self, other: Self) -> Collected<()> {
                *self += other;
                Ok(())
            }
        }

        #[diagnostic::do_not_recommend]
        impl Averageable for $type {
            fn average(values: &[&Self], weights: &[f64]) -> Collected<Self> {
                let total: f64 = values.iter().zip(weights).map(|(&&value, weight)| f64::from(value) * weight).sum();
                Ok((total / weights.iter().sum::<f64>()) as Self)
            }
        }
    )*};
}

floats!(f32, f64);

fn same_length(left: usize, right: usize) -> Collected<()> {
    let unequal = || SplitError::new(format!("one rank returned {left} values and another {right}"));
    (left == right).then_some(()).ok_or_else(unequal)
}

fn average_each<T: Averageable>(values: &[&impl AsRef<[T]>], weights: &[f64]) -> Collected<Vec<T>> {
    let len = values.first().ok_or_else(nothing)?.as_ref().len();
    values.iter().try_for_each(|value| same_length(len, value.as_ref().len()))?;
    (0..len)
        .map(|at| T::average(&values.iter().map(|value| &value.as_ref()[at]).collect::<Vec<_>>(), weights))
        .collect()
}

#[diagnostic::do_not_recommend]
impl<T: Summable> Summable for Vec<T> {
    fn add(&mut self, other: Self) -> Collected<()> {
        same_length(self.len(), other.len())?;
        self.iter_mut().zip(other).try_for_each(|(total, value)| total.add(value))
    }
}

#[diagnostic::do_not_recommend]
impl<T: Summable, const N: usize> Summable for [T; N] {
    fn add(&mut self, other: Self) -> Collected<()> {
        self.iter_mut().zip(other).try_for_each(|(total, value)| total.add(value))
    }
}

#[diagnostic::do_not_recommend]
impl<T: Averageable> Averageable for Vec<T> {
    fn average(values: &[&Self], weights: &[f64]) -> Collected<Self> {
        average_each(values, weights)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Averageable, const N: usize> Averageable for [T; N] {
    fn average(values: &[&Self], weights: &[f64]) -> Collected<Self> {
        average_each(values, weights)?.try_into().map_err(|_| nothing())
    }
}

/// A key counts only on the ranks that have it.
macro_rules! maps {
    ($(impl[$($parameters:tt)*] $type:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Summable, $($parameters)*> Summable for $type {
            fn add(&mut self, other: Self) -> Collected<()> {
                for (key, value) in other {
                    match self.get_mut(&key) {
                        Some(total) => total.add(value)?,
                        None => _ = self.insert(key, value),
                    }
                }
                Ok(())
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Averageable, $($parameters)*> Averageable for $type
        where
            K: Clone,
        {
            fn average(maps: &[&Self], weights: &[f64]) -> Collected<Self> {
                let mut means = Self::default();
                for key in maps.iter().flat_map(|map| map.keys()) {
                    if !means.contains_key(key) {
                        let present = maps.iter().zip(weights).filter_map(|(map, weight)| Some((map.get(key)?, weight)));
                        let (values, weights): (Vec<&T>, Vec<f64>) = present.unzip();
                        means.insert(key.clone(), T::average(&values, &weights)?);
                    }
                }
                Ok(means)
            }
        }
    )*};
}

maps! {
    impl[K: Ord] BTreeMap<K, T>;
    impl[K: Eq + Hash, S: BuildHasher + Default] HashMap<K, T, S>;
}

macro_rules! tuples {
    ($(($($member:ident $at:tt),*))*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($member: Flatten),*> Flatten for ($($member,)*) {
            fn flatten(parts: Vec<Self>, idle: &[bool]) -> Collected<Self> {
                let columns: ($(Vec<$member>,)*) = parts.into_iter().collect();
                Ok(($($member::flatten(columns.$at, idle)?,)*))
            }
        }

        #[diagnostic::do_not_recommend]
        impl<$($member: Summable),*> Summable for ($($member,)*) {
            fn add(&mut self, other: Self) -> Collected<()> {
                $(self.$at.add(other.$at)?;)*
                Ok(())
            }
        }

        #[diagnostic::do_not_recommend]
        impl<$($member: Averageable),*> Averageable for ($($member,)*) {
            fn average(values: &[&Self], weights: &[f64]) -> Collected<Self> {
                Ok(($($member::average(&values.iter().map(|value| &value.$at).collect::<Vec<_>>(), weights)?,)*))
            }
        }
    )*};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

//! The numbers that collectives work on.

use std::fmt;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::fold::{Stage, fold};

/// How the ranks' values are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum. Integers wrap around.
    Sum,
    /// Their product. Integers wrap around.
    Product,
    /// The least. On the CPU, a NaN on any rank gives NaN.
    Min,
    /// The greatest. On the CPU, a NaN on any rank gives NaN.
    Max,
    /// Their sum over the number of ranks. Integers round towards zero.
    Mean,
}

/// A type of [`Element`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum ElementKind {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
    F8E4M3,
    F8E5M2,
}

impl ElementKind {
    /// In the order of their discriminants.
    pub const ALL: [Self; 14] = [
        Self::I8,
        Self::I16,
        Self::I32,
        Self::I64,
        Self::U8,
        Self::U16,
        Self::U32,
        Self::U64,
        Self::F16,
        Self::Bf16,
        Self::F32,
        Self::F64,
        Self::F8E4M3,
        Self::F8E5M2,
    ];

    /// In bytes.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    pub fn is_integer(self) -> bool {
        !matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64 | Self::F8E4M3 | Self::F8E5M2)
    }
}

impl fmt::Display for ElementKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Closed to other crates, so that it can grow.
pub trait Sealed: bytemuck::Pod + Send + Sync + Serialize + serde::de::DeserializeOwned {
    /// Which type this is.
    #[doc(hidden)]
    const KIND: ElementKind;
    /// Combines `parts`, each the bytes of as many elements as `into` has, in their order. `None` is `into` itself.
    /// Returns false if what the stage carries on from has another length.
    #[doc(hidden)]
    fn reduce(into: &mut [Self], parts: &[Option<&[u8]>], op: ReduceOp, stage: Stage<'_>) -> bool;
}

/// A number that collectives and buffers can carry: an integer of up to 64 bits, `f32`, `f64`, the `half` crate's
/// `f16` or `bf16`, or the `float8` crate's `F8E4M3` or `F8E5M2`.
pub trait Element: Sealed {}

macro_rules! integers {
    ($($type:ty => $kind:ident),*) => {$(
        impl Element for $type {}

        impl Sealed for $type {
            const KIND: ElementKind = ElementKind::$kind;

            fn reduce(into: &mut [Self], parts: &[Option<&[u8]>], op: ReduceOp, stage: Stage<'_>) -> bool {
                let ranks = stage.ranks;
                let same = std::convert::identity;
                match op {
                    ReduceOp::Sum => fold(into, parts, stage, same, Self::wrapping_add, same),
                    ReduceOp::Product => fold(into, parts, stage, same, Self::wrapping_mul, same),
                    ReduceOp::Min => fold(into, parts, stage, same, Self::min, same),
                    ReduceOp::Max => fold(into, parts, stage, same, Self::max, same),
                    ReduceOp::Mean => fold(into, parts, stage, |value| value as i128, |a, b| a + b, |sum| (sum / ranks as i128) as Self),
                }
            }
        }
    )*};
}

integers!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);

#[cfg(target_pointer_width = "64")]
integers!(isize => I64, usize => U64);

macro_rules! floats {
    ($($type:ty => $kind:ident in $wide:ty, $narrow:expr;)*) => {$(
        impl Element for $type {}

        impl Sealed for $type {
            const KIND: ElementKind = ElementKind::$kind;

            fn reduce(into: &mut [Self], parts: &[Option<&[u8]>], op: ReduceOp, stage: Stage<'_>) -> bool {
                let ranks = stage.ranks;
                let widen = |value: Self| <$wide>::from(value);
                match op {
                    ReduceOp::Sum => fold(into, parts, stage, widen, |a, b| a + b, $narrow),
                    ReduceOp::Product => fold(into, parts, stage, widen, |a, b| a * b, $narrow),
                    ReduceOp::Min => fold(into, parts, stage, widen, |a, b| if b < a || b.is_nan() { b } else { a }, $narrow),
                    ReduceOp::Max => fold(into, parts, stage, widen, |a, b| if b > a || b.is_nan() { b } else { a }, $narrow),
                    ReduceOp::Mean => fold(into, parts, stage, widen, |a, b| a + b, |sum| $narrow(sum / ranks as $wide)),
                }
            }
        }
    )*};
}

// The narrow types are rounded once, at the end.
floats! {
    F8E4M3 => F8E4M3 in f32, F8E4M3::from_f32;
    F8E5M2 => F8E5M2 in f32, F8E5M2::from_f32;
    f16 => F16 in f32, f16::from_f32;
    bf16 => Bf16 in f32, bf16::from_f32;
    f32 => F32 in f32, std::convert::identity;
    f64 => F64 in f64, std::convert::identity;
}

#[cfg(test)]
mod tests {
    use bytemuck::cast_slice;

    use super::*;

    fn check<T: Element>(value: impl Fn(usize) -> T) {
        let ranks: Vec<Vec<T>> =
            (0..5).map(|rank| (0..515).map(|at| value(rank * 977 + at)).collect()).collect();
        let parts: Vec<_> = ranks.iter().map(|values| Some(cast_slice(values))).collect();
        for op in [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Mean] {
            let (mut whole, mut staged) = (ranks[0].clone(), ranks[0].clone());
            let (mut first, mut second) = (Vec::new(), Vec::new());
            assert!(T::reduce(&mut whole, &parts, op, Stage::only(5)));
            assert!(T::reduce(&mut staged, &[None], op, Stage { after: Some(&mut first), ..Stage::only(5) }));
            assert!(T::reduce(
                &mut staged,
                &parts[1..3],
                op,
                Stage { ranks: 5, before: Some(&first), after: Some(&mut second) }
            ));
            assert!(!T::reduce(
                &mut staged,
                &parts[3..],
                op,
                Stage { before: Some(&second[1..]), ..Stage::only(5) }
            ));
            assert!(T::reduce(
                &mut staged,
                &parts[3..],
                op,
                Stage { before: Some(&second), ..Stage::only(5) }
            ));
            assert_eq!(cast_slice::<T, u8>(&staged), cast_slice::<T, u8>(&whole));
        }
    }

    #[test]
    fn stages_give_the_bits_that_one_go_gives() {
        check(|seed| (seed as f32).sin());
        check(|seed| bf16::from_f32((seed as f32).sin()));
        check(|seed| (seed * 89) as i8);
    }
}

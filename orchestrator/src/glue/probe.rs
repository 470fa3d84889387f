//! Decides by type whether an argument is cut, and how a result is summed.
//!
//! Each choice is a method on several traits, implemented at different depths of reference. A call through
//! enough `&` finds the first that applies, which works because the glue has no generics.

use std::marker::PhantomData;
use std::sync::Arc;

use rankwise_proto::schema::Name;
use rankwise_worker::value::ValueCodec;

use crate::batch::arguments::{Column, CutColumn, CutsSomething, WholeColumn};
use crate::batch::collect::{self, Answers, Collected, Summable};
use crate::batch::split::Split;

/// Stands for `T`.
pub struct Probe<T>(PhantomData<T>);

impl<T> Probe<T> {
    /// The only value.
    pub const NEW: Self = Self(PhantomData);
}

/// An argument that is cut.
#[derive(Clone, Copy)]
pub struct Cut;

/// An argument that goes to every rank.
#[derive(Clone, Copy)]
pub struct Whole;

impl Cut {
    /// Whether any argument so far is cut.
    pub fn or<Tag>(self, _: Tag) -> Self {
        self
    }

    /// Takes the argument.
    pub fn column<T: Split + Send + 'static>(
        self,
        name: impl Into<Name>,
        codec: ValueCodec<T>,
        value: T,
    ) -> Box<dyn Column> {
        Box::new(CutColumn { name: name.into(), codec, value })
    }
}

impl Whole {
    /// Whether any argument so far is cut.
    pub fn or<Tag>(self, next: Tag) -> Tag {
        next
    }

    /// Takes the argument.
    pub fn column<T: Send + 'static>(
        self,
        name: impl Into<Name>,
        codec: ValueCodec<T>,
        value: T,
    ) -> Box<dyn Column> {
        Box::new(WholeColumn { name: name.into(), codec, value })
    }
}

#[diagnostic::do_not_recommend]
impl CutsSomething for Cut {}

/// The first choice: the type is a batch.
pub trait IsBatch {
    /// Says that the argument is cut.
    fn tag(&self) -> Cut {
        Cut
    }
}

impl<T: Split> IsBatch for &&Probe<T> {}

/// An `Arc` of items that are not `Clone` cannot be cut. It must not go whole in silence either.
pub trait SharedBatch {}

impl<T> SharedBatch for Arc<[T]> {}

impl<T: Split> SharedBatch for Arc<T> {}

impl<T: SharedBatch> SharedBatch for Option<T> {}

impl<T: SharedBatch> SharedBatch for Box<T> {}

/// The second choice, which leads to the error that `Split` is missing.
pub trait IsSharedBatch {
    /// Says that the argument is cut.
    fn tag(&self) -> Cut {
        Cut
    }
}

impl<T: SharedBatch> IsSharedBatch for &Probe<T> {}

/// The last choice: any other type.
pub trait IsPlain {
    /// Says that the argument goes whole.
    fn tag(&self) -> Whole {
        Whole
    }
}

impl<T> IsPlain for Probe<T> {}

/// Sums with the type's own `Sum`.
pub struct OwnSum;

impl OwnSum {
    /// The collector.
    pub fn of<R: std::iter::Sum>(self) -> fn(Answers<R>) -> Collected<R> {
        |answers| Ok(answers.values.into_iter().sum())
    }
}

/// Sums numbers, and containers of them element by element.
pub struct CheckedSum;

impl CheckedSum {
    /// The collector.
    pub fn of<R: Summable>(self) -> fn(Answers<R>) -> Collected<R> {
        collect::sum
    }
}

/// The first choice: numbers, whose overflow we can report.
pub trait IsNumeric {
    /// Says how the results are added.
    fn adder(&self) -> CheckedSum {
        CheckedSum
    }
}

impl<T: Summable> IsNumeric for &&Probe<T> {}

/// The second choice.
pub trait HasOwnSum {
    /// Says how the results are added.
    fn adder(&self) -> OwnSum {
        OwnSum
    }
}

impl<T: std::iter::Sum> HasOwnSum for &Probe<T> {}

/// The last choice, which leads to the error that the type cannot be summed.
pub trait HasNoSum {
    /// Says how the results are added.
    fn adder(&self) -> CheckedSum {
        CheckedSum
    }
}

impl<T> HasNoSum for Probe<T> {}

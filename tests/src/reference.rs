//! Every collective beside a plain reference. Inputs follow from a seed, so each rank can work out all the others'.

use std::fmt::Debug;

use fastrand::Rng;
use half::{bf16, f16};
use rankwise::{Comm, Element, Error, ReduceOp};

const OPS: [ReduceOp; 5] = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max, ReduceOp::Mean];

trait Number: Element + PartialEq + Debug + Default {
    fn draw(rng: &mut Rng) -> Self;
    /// In rank order. Results are compared exactly, so this also shows that no bit depends on the rank or the run.
    fn reduce_plainly(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self;
}

macro_rules! integers {
    ($($type:ident),*) => {$(
        impl Number for $type {
            fn draw(rng: &mut Rng) -> Self {
                rng.$type(..)
            }

            fn reduce_plainly(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self {
                let count = values.len() as i128;
                match op {
                    ReduceOp::Sum => values.fold(0, Self::wrapping_add),
                    ReduceOp::Product => values.fold(1, Self::wrapping_mul),
                    ReduceOp::Min => values.min().unwrap(),
                    ReduceOp::Max => values.max().unwrap(),
                    _ => (values.map(i128::from).sum::<i128>() / count) as Self,
                }
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($type:ty, $wide:ident, $narrow:expr;)*) => {$(
        impl Number for $type {
            fn draw(rng: &mut Rng) -> Self {
                $narrow(rng.$wide() * 4.0 - 2.0)
            }

            fn reduce_plainly(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self {
                let (count, values) = (values.len() as $wide, values.map($wide::from));
                $narrow(match op {
                    ReduceOp::Sum => values.sum(),
                    ReduceOp::Product => values.product(),
                    ReduceOp::Min => values.fold($wide::INFINITY, $wide::min),
                    ReduceOp::Max => values.fold($wide::NEG_INFINITY, $wide::max),
                    _ => values.sum::<$wide>() / count,
                })
            }
        }
    )*};
}
floats! {
    f16, f32, f16::from_f32;
    bf16, f32, bf16::from_f32;
    f32, f32, f32::from;
    f64, f64, f64::from;
}

fn on_numbers<T: Number>(comm: &Comm, rng: &mut Rng, len: usize) -> Result<(), Error> {
    let (own, size) = (comm.rank(), comm.size());
    let (op, root, part) = (OPS[rng.usize(..OPS.len())], rng.usize(..size), len / size);
    let inputs: Vec<Vec<T>> = (0..size).map(|_| (0..len).map(|_| T::draw(rng)).collect()).collect();
    let reduced: Vec<T> =
        (0..len).map(|at| T::reduce_plainly(inputs.iter().map(|input| input[at]), op)).collect();
    let (input, own_part) = (&inputs[own], own * part..(own + 1) * part);

    let mut data = input.clone();
    comm.all_reduce(&mut data, op)?;
    assert!(data == reduced, "all_reduce {op:?}");
    assert!(
        comm.reduce_scatter(&input[..part * size], op)? == reduced[own_part.clone()],
        "reduce_scatter {op:?}"
    );
    data.clone_from(input);
    comm.broadcast(&mut data, root)?;
    assert!(data == inputs[root], "broadcast");
    assert!(comm.all_gather(input)? == inputs.concat(), "all_gather");
    let dealt: Vec<T> = inputs.iter().flat_map(|input| &input[own_part.clone()]).copied().collect();
    assert!(comm.all_to_all(&input[..part * size])? == dealt, "all_to_all");
    if size > 1 {
        let before = (own + size - 1) % size;
        comm.send(input, (own + 1) % size)?;
        comm.recv(&mut data, before)?;
        assert!(data == inputs[before], "send and recv");
    }
    Ok(())
}

/// Runs each collective once. The seed picks the type, the operation and the root.
///
/// # Errors
/// When a collective fails. A wrong result panics.
pub fn exercise(comm: &Comm, seed: u64, len: usize) -> Result<(), Error> {
    macro_rules! of_types {
        ($($type:ty),*) => { [$(on_numbers::<$type> as fn(&Comm, &mut Rng, usize) -> Result<(), Error>),*] };
    }
    let checks = of_types!(i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64);
    checks[seed as usize % checks.len()](comm, &mut Rng::with_seed(seed), len)?;
    comm.barrier()?;
    let (text, root) = (|rank: usize| "é".repeat(rank * len % 1000), seed as usize % comm.size());
    let mut value = text(comm.rank());
    assert_eq!(comm.all_gather_values(&value)?, Vec::from_iter((0..comm.size()).map(text)));
    comm.broadcast_value(&mut value, root)?;
    assert_eq!(value, text(root));
    Ok(())
}

/// One large all-reduce, for which [`exercise`] would take long.
///
/// # Errors
/// When it fails. A wrong result panics.
pub fn reduce_in_order(comm: &Comm, len: usize) -> Result<(), Error> {
    const PERIOD: usize = 1009;
    let value = |rank: usize, at: usize| bf16::from_f32(((rank * PERIOD + at) as f32).tan().powi(5));
    let repeated = |period: Vec<bf16>| period.repeat(len.div_ceil(PERIOD))[..len].to_vec();
    let mean = |at| bf16::reduce_plainly((0..comm.size()).map(|rank| value(rank, at)), ReduceOp::Mean);
    let mut data = repeated((0..PERIOD).map(|at| value(comm.rank(), at)).collect());
    comm.all_reduce(&mut data, ReduceOp::Mean)?;
    assert!(data == repeated((0..PERIOD).map(mean).collect()));
    Ok(())
}

/// Values that may be too large for a collective's first round.
///
/// # Errors
/// When a collective fails. A wrong result panics.
pub fn share_values(comm: &Comm, len: usize) -> Result<(), Error> {
    let text = |rank: usize| char::from(b'0' + rank as u8 % 64).to_string().repeat(len);
    assert!(comm.all_gather_values(&text(comm.rank()))?.into_iter().eq((0..comm.size()).map(text)));
    let mut value = text(comm.rank()).repeat(60);
    comm.broadcast_value(&mut value, comm.size() - 1)?;
    assert!(value == text(comm.size() - 1).repeat(60));
    Ok(())
}

/// Seeds and lengths for one group: every type, lengths from 0, and some that take several rounds.
pub fn cases(ranks: usize) -> Vec<(u64, usize)> {
    let mut rng = Rng::with_seed(ranks as u64);
    let len = |case: u64| match case {
        0..12 => case as usize,
        12..46 => rng.usize(..1500),
        _ => rng.usize(20_000..70_000),
    };
    (ranks as u64 * 100..).zip((0..48).map(len)).collect()
}

//! Combines the ranks' values in rank order, in one go or in stages that give the same bits.

use bytemuck::{Pod, cast_slice};

/// How many elements are folded at a time. They stay in the nearest cache.
const RUN: usize = 512;

/// Some of the ranks of a reduction. Totals pass between stages unrounded, in the type that is folded in.
pub struct Stage<'a> {
    /// Of the whole reduction.
    pub ranks: usize,
    /// The totals of the ranks before these, if there are any.
    pub before: Option<&'a [u8]>,
    /// Gets the totals, unless these are the last ranks. The result is then left unwritten.
    pub after: Option<&'a mut Vec<u8>>,
}

impl Stage<'_> {
    pub fn only(ranks: usize) -> Self {
        Self { ranks, before: None, after: None }
    }
}

#[inline(always)]
fn values<T: Pod>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

/// Folds in the type `W`. Each operation gets a loop of its own, which vectorises.
#[inline]
#[allow(unsafe_code)]
pub(crate) fn fold<T: Pod, W: Pod>(
    into: &mut [T],
    parts: &[Option<&[u8]>],
    stage: Stage<'_>,
    widen: impl Fn(T) -> W,
    combine: impl Fn(W, W) -> W,
    narrow: impl Fn(W) -> T,
) -> bool {
    if stage.before.is_some_and(|totals| totals.len() != into.len() * size_of::<W>()) {
        return false;
    }
    #[cfg(target_arch = "x86_64")]
    if into.len() >= RUN && is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T: Pod, W: Pod>(
            into: &mut [T],
            parts: &[Option<&[u8]>],
            stage: Stage<'_>,
            steps: (impl Fn(T) -> W, impl Fn(W, W) -> W, impl Fn(W) -> T),
        ) {
            fold_runs(into, parts, stage, steps);
        }
        // SAFETY: the processor has it.
        unsafe { with_avx2(into, parts, stage, (widen, combine, narrow)) };
        return true;
    }
    fold_runs(into, parts, stage, (widen, combine, narrow));
    true
}

#[inline(always)]
fn fold_runs<T: Pod, W: Pod>(
    into: &mut [T],
    parts: &[Option<&[u8]>],
    Stage { before, mut after, .. }: Stage<'_>,
    (widen, combine, narrow): (impl Fn(T) -> W, impl Fn(W, W) -> W, impl Fn(W) -> T),
) {
    let mut totals = [W::zeroed(); RUN];
    for (index, run) in into.chunks_mut(RUN).enumerate() {
        let (start, totals) = (index * RUN, &mut totals[..run.len()]);
        let mut parts =
            parts.iter().map(|part| part.map_or(cast_slice(run), |part| &part[start * size_of::<T>()..]));
        if let Some(before) = before {
            for (total, value) in totals.iter_mut().zip(values(&before[start * size_of::<W>()..])) {
                *total = value;
            }
        } else if let Some(first) = parts.next() {
            // Two at once, so that both are on their way from memory together.
            if let Some(second) = parts.next() {
                for (total, (one, other)) in totals.iter_mut().zip(values(first).zip(values(second))) {
                    *total = combine(widen(one), widen(other));
                }
            } else {
                for (total, value) in totals.iter_mut().zip(values(first)) {
                    *total = widen(value);
                }
            }
        }
        for part in parts {
            for (total, value) in totals.iter_mut().zip(values(part)) {
                *total = combine(*total, widen(value));
            }
        }
        if let Some(after) = &mut after {
            after.extend_from_slice(cast_slice(totals));
        } else {
            for (slot, total) in run.iter_mut().zip(totals) {
                *slot = narrow(*total);
            }
        }
    }
}

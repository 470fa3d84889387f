//! A batch that stays on its worker, and whose readers each want some of its items.
//!
//! Of columns of numbers, a part is copied. Any other batch need not be `Clone`, so only cutting gives one. It is left
//! in those parts, since other readers will want theirs, and cutting the whole again for each would cost its size
//! every time.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;
use rankwise_transport::payload::{Encoder, Numbers, Payload};
use rankwise_worker::remote::Stored;
use rankwise_worker::value::Value;

use super::split::{Split, SplitError};

/// The most that one part is cut into at a time.
const MOST_PARTS: usize = 256;

pub(crate) struct StoredBatch<T> {
    /// By their first items. Absent after a `Split` that failed.
    parts: Mutex<Option<BTreeMap<usize, T>>>,
    len: usize,
    number_size: Option<usize>,
}

impl<T: Value + Split> StoredBatch<T> {
    pub fn new(batch: T, len: usize) -> Self {
        let number_size = Numbers::of(&batch).map(|numbers| numbers.kind.size());
        Self { parts: Mutex::new(Some(BTreeMap::from([(0, batch)]))), len, number_size }
    }

    /// Makes a part begin at `at`. Other readers are likely to want as many items as this one, which is `step`.
    fn cut_at(&self, parts: &mut BTreeMap<usize, T>, at: usize, step: usize) -> Result<(), SplitError> {
        if at == self.len || parts.contains_key(&at) {
            return Ok(());
        }
        let start = parts.range(..at).next_back().map_or(0, |(start, _)| *start);
        let end = parts.range(at..).next().map_or(self.len, |(start, _)| *start);
        let part = parts.remove(&start).ok_or_else(miscut)?;
        // Each part would have a copy of that field.
        let step =
            if part.__has_whole_field() { self.len } else { step.max((end - start).div_ceil(MOST_PARTS)) };
        let cuts = (start + (at - start) % step..end).step_by(step).filter(|cut| *cut > start);
        let starts = Vec::from_iter([start].into_iter().chain(cuts));
        let ends = starts.iter().skip(1).chain([&end]);
        // The first part of a `Vec` keeps the memory of the whole, so that one is empty and is dropped.
        let sizes =
            Vec::from_iter([0].into_iter().chain(starts.iter().zip(ends).map(|(start, end)| end - start)));
        let made = Some(part.cut(&sizes)?).filter(|made| made.len() == sizes.len()).ok_or_else(miscut)?;
        parts.extend(starts.into_iter().zip(made.into_iter().skip(1)));
        Ok(())
    }

    /// Makes one part of `items`, which are not none.
    fn isolate(&self, parts: &mut BTreeMap<usize, T>, items: &Range<usize>) -> Result<(), SplitError> {
        self.cut_at(parts, items.start, items.len())?;
        self.cut_at(parts, items.end, items.len())?;
        if parts.range(items.clone()).nth(1).is_some() {
            let joined =
                T::join(parts.extract_if(items.clone(), |_, _| true).map(|(_, part)| part).collect())?;
            parts.insert(items.start, joined);
        }
        Ok(())
    }

    /// A batch of no items, which has the shape of this one.
    fn empty(&self, parts: &mut BTreeMap<usize, T>) -> Result<T, SplitError> {
        let (start, last) = parts.pop_last().ok_or_else(miscut)?;
        let [last, empty] = last.cut(&[self.len - start, 0])?.try_into().map_err(|_| miscut())?;
        parts.insert(start, last);
        Ok(empty)
    }
}

fn miscut() -> SplitError {
    SplitError::new("it was cut into another number of parts than was asked for")
}

impl<T: Value + Split> Stored for StoredBatch<T> {
    fn encode(&self, items: Option<Range<usize>>) -> Result<Payload, String> {
        let items = Some(items.unwrap_or(0..self.len))
            .filter(|items| items.start <= items.end && items.end <= self.len);
        let (items, mut slot) = (items.ok_or("it has no such items")?, self.parts.lock());
        if let Some(whole) = slot.as_ref().filter(|parts| parts.len() == 1).and_then(|parts| parts.get(&0)) {
            if let Some(numbers) = Numbers::of(whole).and_then(|numbers| numbers.part(items.clone())) {
                let mut encoder = Encoder::default();
                return encoder
                    .put_numbers(numbers)
                    .map(|()| encoder.finish())
                    .map_err(|cause| cause.to_string());
            }
            if let Some(part) = (items.len() < self.len).then(|| whole.__copy_part(items.clone())).flatten() {
                return Payload::of(&part).map_err(|cause| cause.to_string());
            }
        }
        let mut parts = slot.take().ok_or("an earlier try to cut it failed")?;
        let empty = match items.is_empty() {
            true => (self.len > 0).then(|| self.empty(&mut parts)).transpose(),
            false => self.isolate(&mut parts, &items).map(|()| None),
        };
        let empty = empty.map_err(|cause| cause.to_string())?;
        // Back in its place first, since the user's `Serialize` may panic.
        let parts = slot.insert(parts);
        let part = empty.as_ref().or(parts.get(&items.start)).ok_or("it has no such items")?;
        let encoded = Payload::of(part).map_err(|cause| cause.to_string());
        if parts.len() > 1 && part.__has_whole_field() {
            let whole = T::join(slot.take().into_iter().flat_map(BTreeMap::into_values).collect());
            *slot = Some(BTreeMap::from([(0, whole.map_err(|cause| cause.to_string())?)]));
        }
        encoded
    }

    fn number_size(&self) -> Option<usize> {
        self.number_size
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use serde::{Deserialize, Serialize};

    use super::*;

    #[test]
    fn any_run_of_readers_gets_its_items() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in [0, 1, 7, 1000] {
            let numbers = Vec::from_iter(0..len as u32);
            let words = Vec::from_iter(numbers.iter().map(u32::to_string));
            let (of_numbers, of_words) =
                (StoredBatch::new(numbers.clone(), len), StoredBatch::new(words.clone(), len));
            for _ in 0..200 {
                let (start, most) = (rng.usize(..=len), [2, 50, len][rng.usize(..3)]);
                let items = start..len.min(start + rng.usize(..=most));
                assert_eq!(
                    of_numbers.encode(Some(items.clone())).unwrap().value(),
                    Ok(numbers[items.clone()].to_vec())
                );
                assert_eq!(of_words.encode(Some(items.clone())).unwrap().value(), Ok(words[items].to_vec()));
            }
            assert!(of_words.encode(Some(0..len + 1)).is_err());
            assert_eq!(of_words.encode(None).unwrap().value(), Ok(words));
        }
    }

    #[test]
    fn a_part_of_columns_of_numbers_is_copied_and_is_what_a_cut_gives() {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, crate::Split)]
        struct Columns {
            ids: Vec<u32>,
            #[split(rows)]
            pixels: crate::Buffer<u8>,
            absent: Option<Vec<String>>,
            #[whole]
            name: String,
        }
        let batch =
            Columns { ids: vec![1, 2, 3, 4], pixels: (0..12).collect(), absent: None, name: "n".to_owned() };
        for (start, len) in [(0, 0), (0, 1), (1, 2), (4, 0)] {
            let cut = batch.clone().cut(&[start, len, 4 - start - len]).unwrap().swap_remove(1);
            assert_eq!(batch.__copy_part(start..start + len).as_ref(), Some(&cut));
            assert_eq!(
                StoredBatch::new(batch.clone(), 4).encode(Some(start..start + len)).unwrap().value(),
                Ok(cut)
            );
        }
        let uncopied = Columns { absent: Some(vec![String::new(); 4]), ..batch };
        let stored = StoredBatch::new(uncopied.clone(), 4);
        assert_eq!(stored.encode(Some(1..3)).unwrap().value::<Columns>().unwrap().ids, [2, 3]);
        assert_eq!(stored.parts.lock().as_ref().map(BTreeMap::len), Some(1));
        assert_eq!(stored.encode(None).unwrap().value(), Ok(uncopied));
    }

    #[test]
    fn many_readers_move_each_item_only_a_few_times() {
        static MOVED: AtomicUsize = AtomicUsize::new(0);
        #[derive(Serialize, Deserialize)]
        struct Counted(usize);
        impl Split for Counted {
            fn item_count(&self) -> Result<Option<usize>, SplitError> {
                Ok(Some(self.0))
            }
            fn cut(self, sizes: &[usize]) -> Result<Vec<Self>, SplitError> {
                MOVED.fetch_add(self.0, Ordering::Relaxed);
                Ok(sizes.iter().copied().map(Self).collect())
            }
            fn join(parts: Vec<Self>) -> Result<Self, SplitError> {
                let len = parts.iter().map(|part| part.0).sum();
                MOVED.fetch_add(len, Ordering::Relaxed);
                Ok(Self(len))
            }
        }
        let (len, stored) = (10_007, StoredBatch::new(Counted(10_007), 10_007));
        for reader in 0..64 {
            let items = len * reader / 64..len * (reader + 1) / 64;
            assert_eq!(
                stored.encode(Some(items.clone())).unwrap().value::<Counted>().unwrap().0,
                items.len()
            );
        }
        assert!(MOVED.load(Ordering::Relaxed) <= 4 * len);
    }
}

//! A plain `Vec` of numbers travels as its bytes, where serde would take it element by element.

use std::any::{Any, TypeId};

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use rankwise_proto::element::ElementKind::{self, Bf16, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};

use super::error::CodecError;
use super::lead::Encoding;
use crate::shm::{Block, SHARED_FROM};

const USIZE: ElementKind = if usize::BITS == 64 { ElementKind::U64 } else { ElementKind::U32 };
const ISIZE: ElementKind = if isize::BITS == 64 { ElementKind::I64 } else { ElementKind::I32 };

macro_rules! for_each_number {
    ($apply:ident) => {{
        $apply!(u8 U8, f32 F32, u32 U32, i64 I64, f64 F64, i32 I32, u64 U64, usize USIZE, i8 I8, u16 U16, i16 I16,
            isize ISIZE, f16 F16, bf16 Bf16)
    }};
}

/// The elements of such a `Vec`, or some of them.
#[derive(Clone, Copy)]
pub struct Numbers<'a> {
    pub kind: ElementKind,
    pub bytes: &'a [u8],
}

impl<'a> Numbers<'a> {
    /// Whether `T` is such a `Vec`. The compiler works it out, and drops the code for the other case.
    #[inline]
    pub fn are<T: Any>() -> bool {
        let own = TypeId::of::<T>();
        macro_rules! compare {
            ($($type:ident $kind:ident),*) => { $(own == const { TypeId::of::<Vec<$type>>() })||* };
        }
        for_each_number!(compare)
    }

    /// `None` if the value is no such `Vec`. Like [`Self::fill`] it is not generic, or a user's crate would compile
    /// it for every kind.
    pub fn of(value: &'a dyn Any) -> Option<Self> {
        macro_rules! look {
            ($($type:ident $kind:ident),*) => {{$(
                if let Some(values) = value.downcast_ref::<Vec<$type>>() {
                    return Some(Self { kind: $kind, bytes: bytemuck::cast_slice(values) });
                }
            )*}};
        }
        for_each_number!(look);
        None
    }

    /// Fails unless `T` is a `Vec` of this kind.
    pub fn read<T: Any>(self) -> Result<T, CodecError> {
        let mut value: Option<T> = None;
        self.fill(&mut value, std::any::type_name::<T>())?;
        Ok(value.expect("it should have been filled"))
    }

    /// Copies them into `slot`, an `Option` of the type `name`. Fails unless that is a `Vec` of this kind.
    pub fn fill(self, slot: &mut dyn Any, name: &str) -> Result<(), CodecError> {
        if !self.bytes.len().is_multiple_of(self.kind.size()) {
            return Err(CodecError::new("it ends inside a number"));
        }
        macro_rules! fill {
            ($($type:ident $kind:ident),*) => {{$(
                if self.kind == $kind && let Some(slot) = slot.downcast_mut::<Option<Vec<$type>>>() {
                    *slot = Some(copy(self.bytes));
                    return Ok(());
                }
            )*}};
        }
        for_each_number!(fill);
        Err(self.mismatch(name))
    }

    /// One by one, for a reader that knows no types.
    pub fn values(self) -> impl ExactSizeIterator<Item = rmpv::Value> + 'a {
        use bytemuck::pod_read_unaligned as read;
        self.bytes.chunks_exact(self.kind.size()).map(move |bytes| match self.kind {
            ElementKind::I8 => read::<i8>(bytes).into(),
            ElementKind::I16 => read::<i16>(bytes).into(),
            ElementKind::I32 => read::<i32>(bytes).into(),
            ElementKind::I64 => read::<i64>(bytes).into(),
            ElementKind::U8 => read::<u8>(bytes).into(),
            ElementKind::U16 => read::<u16>(bytes).into(),
            ElementKind::U32 => read::<u32>(bytes).into(),
            ElementKind::U64 => read::<u64>(bytes).into(),
            ElementKind::F16 => read::<f16>(bytes).to_f32().into(),
            ElementKind::Bf16 => read::<bf16>(bytes).to_f32().into(),
            ElementKind::F32 => read::<f32>(bytes).into(),
            ElementKind::F64 => read::<f64>(bytes).into(),
            ElementKind::F8E4M3 => read::<F8E4M3>(bytes).to_f32().into(),
            ElementKind::F8E5M2 => read::<F8E5M2>(bytes).to_f32().into(),
        })
    }

    fn mismatch(self, wanted: &str) -> CodecError {
        CodecError::new(format_args!("it was sent as {}, and is no `{wanted}`", Encoding::Numbers(self.kind)))
    }
}

/// Takes the elements out of `value`, if it is such a `Vec` and large.
pub(super) fn take_large(value: &mut dyn Any) -> Option<(ElementKind, Block)> {
    let kind = Numbers::of(value).filter(|numbers| numbers.bytes.len() >= SHARED_FROM)?.kind;
    macro_rules! take {
        ($($type:ident $kind:ident),*) => {{$(
            if let Some(values) = value.downcast_mut::<Vec<$type>>() {
                return Some((kind, Block::adopt(std::mem::take(values))));
            }
        )*}};
    }
    for_each_number!(take);
    None
}

fn copy<T: bytemuck::Pod>(bytes: &[u8]) -> Vec<T> {
    let mut values = Vec::with_capacity(bytes.len() / size_of::<T>());
    prefer_huge_pages(values.spare_capacity_mut());
    match bytemuck::try_cast_slice(bytes) {
        Ok(aligned) => values.extend_from_slice(aligned),
        Err(_) => values.extend(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>)),
    }
    values
}

/// Faulting fresh memory in by small pages takes several times as long as the copy.
#[allow(unsafe_code)]
fn prefer_huge_pages<T>(room: &mut [T]) {
    const HUGE: usize = 2 << 20;
    let start = room.as_mut_ptr().cast::<u8>();
    let size = size_of_val(room);
    let skipped = start.align_offset(HUGE);
    if size >= 2 * HUGE && skipped < HUGE {
        let len = (size - skipped) / HUGE * HUGE;
        // SAFETY: the range lies within `room`, and this advice changes no contents.
        let _ =
            unsafe { rustix::mm::madvise(start.add(skipped).cast(), len, rustix::mm::Advice::LinuxHugepage) };
    }
}

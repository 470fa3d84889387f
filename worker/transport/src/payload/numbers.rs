//! A plain `Vec` of numbers travels as its bytes, where serde would take it element by element.

use std::any::{Any, TypeId};
use std::ops::Range;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use rankwise_proto::element::ElementKind::{self, Bf16, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
use rustix::mm::Advice;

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
        Self::have_type(TypeId::of::<T>())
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

    /// `None` unless it has those.
    pub fn part(self, items: Range<usize>) -> Option<Self> {
        let size = self.kind.size();
        Some(Self {
            bytes: self.bytes.get(items.start.checked_mul(size)?..items.end.checked_mul(size)?)?,
            ..self
        })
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

    /// Appends them to `values`, which gets room for `total` in all. Fails unless that is a `Vec` of this kind.
    pub fn append_to(self, values: &mut dyn Any, total: usize) -> Result<(), CodecError> {
        macro_rules! append {
            ($($type:ident $kind:ident),*) => {{$(
                if self.kind == $kind && let Some(values) = values.downcast_mut::<Vec<$type>>() {
                    values.try_reserve_exact(total.saturating_sub(values.len())).map_err(CodecError::new)?;
                    append(values, self.bytes);
                    return Ok(());
                }
            )*}};
        }
        for_each_number!(append);
        Err(CodecError::new(format_args!(
            "a part of it is {}, and others are not",
            Encoding::Numbers(self.kind)
        )))
    }

    fn mismatch(self, wanted: &str) -> CodecError {
        CodecError::new(format_args!("it was sent as {}, and is no `{wanted}`", Encoding::Numbers(self.kind)))
    }
}

/// As serde has them. It takes an `f16` or a `bf16` for its bits.
fn in_serde(kind: ElementKind) -> ElementKind {
    if matches!(kind, F16 | Bf16) { U16 } else { kind }
}

/// For serde, whose types may borrow, and so are not `Any`. Each has a part that is not generic, as above.
#[allow(unsafe_code)]
impl<'a> Numbers<'a> {
    /// `None` unless `I` is a reference to such a `Vec`.
    #[inline]
    pub fn behind<I>(reference: &'a I) -> Option<Self> {
        /// `reference` points to a value of the type `id`.
        #[inline]
        unsafe fn look<'a>(id: TypeId, reference: *const ()) -> Option<Numbers<'a>> {
            macro_rules! look {
                ($($type:ident $kind:ident),*) => {{$(
                    if id == const { TypeId::of::<&Vec<$type>>() } {
                        // SAFETY: that is its type, and the `Vec` outlives the reference to it.
                        let values = unsafe { *reference.cast::<&Vec<$type>>() };
                        return Some(Numbers { kind: in_serde($kind), bytes: bytemuck::cast_slice(values) });
                    }
                )*}};
            }
            for_each_number!(look);
            None
        }
        // SAFETY: the id is that of `I`.
        unsafe { look(typeid::of::<I>(), std::ptr::from_ref(reference).cast()) }
    }

    /// Whether `id` is that of such a `Vec`.
    #[inline(always)]
    pub(super) fn have_type(id: TypeId) -> bool {
        macro_rules! compare {
            ($($type:ident $kind:ident),*) => { $(id == const { TypeId::of::<Vec<$type>>() })||* };
        }
        for_each_number!(compare)
    }

    /// `None` unless `T` is a `Vec` of what serde takes for this kind.
    #[inline]
    pub fn to_vec<T>(self) -> Option<T> {
        /// `slot` points to an `Option` of the type `id`.
        unsafe fn fill(numbers: Numbers<'_>, id: TypeId, slot: *mut ()) {
            macro_rules! fill {
                ($($type:ident $kind:ident),*) => {{$(
                    if id == const { TypeId::of::<Vec<$type>>() } && numbers.kind == in_serde($kind) {
                        // SAFETY: that is its type, which has no lifetimes.
                        unsafe { *slot.cast::<Option<Vec<$type>>>() = Some(copy(numbers.bytes)) };
                    }
                )*}};
            }
            for_each_number!(fill);
        }
        let mut slot: Option<T> = None;
        // SAFETY: the id is that of `T`.
        unsafe { fill(self, typeid::of::<T>(), (&raw mut slot).cast()) };
        slot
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
    append(&mut values, bytes);
    values
}

fn append<T: bytemuck::Pod>(values: &mut Vec<T>, bytes: &[u8]) {
    prepare_pages(values.spare_capacity_mut());
    match bytemuck::try_cast_slice(bytes) {
        Ok(aligned) => values.extend_from_slice(aligned),
        Err(_) => values.extend(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>)),
    }
}

/// Faulting fresh memory in page by page takes several times as long as the copy. So a large room gets huge pages, and
/// a smaller one all its pages at once.
#[allow(unsafe_code)]
fn prepare_pages<T>(room: &mut [T]) {
    const HUGE: usize = 2 << 20;
    let size = size_of_val(room);
    if size < 128 << 10 {
        return;
    }
    let page = if size < 2 * HUGE { rustix::param::page_size() } else { HUGE };
    let skipped = room.as_ptr().cast::<u8>().align_offset(page).min(size - page);
    let (start, len) = (room.as_mut_ptr().wrapping_byte_add(skipped), (size - skipped) / page * page);
    let mut is_present = 0;
    // SAFETY: the pages lie within `room`, neither advice changes their contents, and one page has one byte of answer.
    unsafe {
        if page == HUGE {
            let _ = rustix::mm::madvise(start.cast(), len, Advice::LinuxHugepage);
        } else if libc::mincore(start.byte_add(len - page).cast(), 1, &raw mut is_present) == 0
            && is_present & 1 == 0
        {
            let _ = rustix::mm::madvise(start.cast(), len, Advice::LinuxPopulateWrite);
        }
    }
}

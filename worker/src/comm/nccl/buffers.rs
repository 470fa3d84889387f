//! Device memory and streams, behind traits of our own, so that a later cudarc can be added beside this one.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, sys};

/// What [`DeviceStream`] does.
pub trait Stream {
    /// Makes the stream's context current on this thread, and gives its handle.
    fn enter(&self) -> Result<*mut c_void, String>;

    /// Whether all its work is done.
    fn is_idle(&self) -> Result<bool, String>;
}

/// A stream that NCCL can run on: cudarc 0.19's `CudaStream`, or an `Arc` of one.
pub trait DeviceStream: Stream {}

impl DeviceStream for CudaStream {}
impl<S: DeviceStream> DeviceStream for Arc<S> {}

impl Stream for CudaStream {
    fn enter(&self) -> Result<*mut c_void, String> {
        self.context().bind_to_thread().map(|()| self.cu_stream().cast()).map_err(|cause| cause.to_string())
    }

    fn is_idle(&self) -> Result<bool, String> {
        // SAFETY: the handle is valid while `self` is.
        match unsafe { sys::cuStreamQuery(self.cu_stream()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.result().map(|()| true).map_err(|cause| cause.to_string()),
        }
    }
}

impl<S: Stream> Stream for Arc<S> {
    fn enter(&self) -> Result<*mut c_void, String> {
        S::enter(self)
    }

    fn is_idle(&self) -> Result<bool, String> {
        S::is_idle(self)
    }
}

/// What [`DeviceBuffer`] does.
pub trait Readable<T, S> {
    /// Runs `work` with the buffer's address and length, once the stream is ordered after earlier writes to it.
    fn read<R>(&self, stream: &S, work: impl FnOnce(u64, usize) -> R) -> R;
}

/// What [`DeviceBufferMut`] does.
pub trait Writable<T, S> {
    /// As [`Readable::read`], and after earlier reads too.
    fn write<R>(&mut self, stream: &S, work: impl FnOnce(u64, usize) -> R) -> R;
}

/// Device memory that NCCL can read on a stream of type `S`: cudarc's `CudaSlice`, `CudaView` or `CudaViewMut`.
pub trait DeviceBuffer<T, S>: Readable<T, S> {}

/// Device memory that NCCL can write on a stream of type `S`: cudarc's `CudaSlice` or `CudaViewMut`.
pub trait DeviceBufferMut<T, S>: Writable<T, S> {}

macro_rules! buffers {
    ($public:ident, $sealed:ident, $method:ident, $pointer:ident, $this:ty, $($type:ty),*) => {$(
        impl<T, S: std::borrow::Borrow<CudaStream>> $public<T, S> for $type {}
        impl<T, S: std::borrow::Borrow<CudaStream>> $sealed<T, S> for $type {
            fn $method<R>(self: $this, stream: &S, work: impl FnOnce(u64, usize) -> R) -> R {
                let len = self.len();
                let (address, _recorded_on_drop) = self.$pointer(stream.borrow());
                work(address, len)
            }
        }
    )*};
}
buffers!(DeviceBuffer, Readable, read, device_ptr, &Self, CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
buffers!(DeviceBufferMut, Writable, write, device_ptr_mut, &mut Self, CudaSlice<T>, CudaViewMut<'_, T>);

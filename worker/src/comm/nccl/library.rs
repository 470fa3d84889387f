//! Finds CUDA and NCCL at run time, so that one binary serves machines with and without them.
//!
//! NCCL's functions are looked up here and not by cudarc, which never tries `libnccl.so.2`, the only name in
//! NVIDIA's wheels and runtime package, and which panics when a library is missing.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;

const FILE: &str = "libnccl.so.2";

/// The first release whose communicators can be made without blocking, with the [`Settings`] below.
const OLDEST: c_int = 21800;

/// `ncclResult_t`, as a number, since a later NCCL may add values.
pub(super) type Status = c_int;
pub(super) const SUCCESS: Status = 0;
pub(super) const IN_PROGRESS: Status = 7;

/// `ncclComm_t`.
pub(super) type Handle = *mut c_void;

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct UniqueId(pub [u8; 128]);

/// `ncclDataType_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) enum DataType {
    Int8 = 0,
    Uint8 = 1,
    Int32 = 2,
    Uint32 = 3,
    Int64 = 4,
    Uint64 = 5,
    Float16 = 6,
    Float32 = 7,
    Float64 = 8,
    Bfloat16 = 9,
}

/// `ncclRedOp_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) enum Operator {
    Sum = 0,
    Prod = 1,
    Max = 2,
    Min = 3,
    Avg = 4,
}

/// `ncclConfig_t` as of 2.18. Later releases go by its size and version.
#[repr(C)]
pub(super) struct Settings {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    tuning: [c_int; 3],
    network: *const c_char,
    split_share: c_int,
    /// Padding in 2.18, which some later releases read whatever the version says.
    traffic_class: c_int,
}

impl Settings {
    /// With this no NCCL call blocks, so the thread that waits can also abort.
    pub fn non_blocking() -> Self {
        let (size, unset) = (size_of::<Self>(), c_int::MIN);
        Self {
            size,
            magic: 0xcafe_beef,
            version: OLDEST as u32,
            blocking: 0,
            tuning: [unset; 3],
            network: std::ptr::null(),
            split_share: unset,
            traffic_class: unset,
        }
    }
}

type Stream = *mut c_void;
type Source = *const c_void;
type Target = *mut c_void;

macro_rules! functions {
    ($($field:ident = $symbol:literal ($($parameter:ty),*) -> $result:ty;)*) => {
        pub(super) struct Api {
            $(pub $field: unsafe extern "C" fn($($parameter),*) -> $result,)*
            _library: Library,
        }

        impl Api {
            fn bind(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of nccl.h, and the library stays loaded beside the pointers.
                unsafe { Ok(Self { $($field: *library.get($symbol)?,)* _library: library }) }
            }
        }
    };
}

functions! {
    version = "ncclGetVersion"(*mut c_int) -> Status;
    error_text = "ncclGetErrorString"(Status) -> *const c_char;
    last_error = "ncclGetLastError"(Handle) -> *const c_char;
    unique_id = "ncclGetUniqueId"(*mut UniqueId) -> Status;
    init = "ncclCommInitRankConfig"(*mut Handle, c_int, UniqueId, c_int, *mut Settings) -> Status;
    state = "ncclCommGetAsyncError"(Handle, *mut Status) -> Status;
    abort = "ncclCommAbort"(Handle) -> Status;
    group_start = "ncclGroupStart"() -> Status;
    group_end = "ncclGroupEnd"() -> Status;
    all_reduce = "ncclAllReduce"(Source, Target, usize, DataType, Operator, Handle, Stream) -> Status;
    reduce_scatter = "ncclReduceScatter"(Source, Target, usize, DataType, Operator, Handle, Stream) -> Status;
    broadcast = "ncclBroadcast"(Source, Target, usize, DataType, c_int, Handle, Stream) -> Status;
    all_gather = "ncclAllGather"(Source, Target, usize, DataType, Handle, Stream) -> Status;
    send = "ncclSend"(Source, usize, DataType, c_int, Handle, Stream) -> Status;
    recv = "ncclRecv"(Target, usize, DataType, c_int, Handle, Stream) -> Status;
}

impl Api {
    /// # Errors
    /// Names everything that is missing.
    pub fn get() -> Result<&'static Self, String> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        let load = || match (driver(), find()) {
            (Ok(_), Ok((api, _))) => Ok(api),
            (driver, api) => {
                Err(driver.err().into_iter().chain(api.err()).collect::<Vec<_>>().join(", and "))
            }
        };
        API.get_or_init(load).as_ref().map_err(String::clone)
    }

    pub fn describe(&self, status: Status) -> String {
        // SAFETY: both return a static string for any argument, and the second ignores its own.
        let texts = unsafe {
            [(self.error_text)(status), (self.last_error)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        texts.join(" ").trim().to_owned()
    }
}

fn open(path: PathBuf) -> Result<Library, libloading::Error> {
    // SAFETY: NVIDIA's libraries have no initialisers with preconditions.
    unsafe { Library::new(path) }
}

/// Where pip and conda put it, in each environment that the variables point to.
fn in_python_environments(variable: impl Fn(&str) -> Option<std::ffi::OsString>) -> Vec<PathBuf> {
    let on_path = std::env::split_paths(&variable("PATH").unwrap_or_default())
        .filter_map(|bin| Some(bin.parent()?.to_owned()))
        .collect::<Vec<_>>();
    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(|name| variable(name).map(PathBuf::from))
        .chain(on_path);
    let candidates = prefixes.map(|prefix| prefix.join("lib")).flat_map(|lib| {
        let entries = std::fs::read_dir(&lib).into_iter().flatten().flatten();
        let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
        pythons
            .flat_map(|python| {
                ["site-packages", "dist-packages"]
                    .map(|packages| python.path().join(packages).join("nvidia/nccl/lib"))
            })
            .chain([lib])
    });
    candidates.map(|folder| folder.join(FILE)).filter(|path| path.exists()).collect()
}

fn driver() -> Result<Library, String> {
    open("libcuda.so.1".into()).map_err(|_| "NVIDIA's driver (libcuda.so.1) is not installed".to_owned())
}

/// The CUDA version that the driver supports and NCCL's version, or why each is missing. It makes no CUDA context.
pub fn versions() -> [Result<String, String>; 2] {
    let cuda = driver().map(|driver| {
        let mut version: c_int = 0;
        // SAFETY: the type is that of cuda.h, and it only writes the number.
        let _ = unsafe {
            driver
                .get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion")
                .map(|get| get(&raw mut version))
        };
        format!("{}.{}", version / 1000, version % 1000 / 10)
    });
    [
        cuda,
        find().map(|(_, version)| format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)),
    ]
}

/// With its version.
fn find() -> Result<(Api, c_int), String> {
    let library = match std::env::var_os("RANKWISE_NCCL_LIBRARY") {
        Some(path) => open(path.clone().into()).map_err(|_| format!("RANKWISE_NCCL_LIBRARY is {}, which cannot be loaded", path.display()))?,
        None => [FILE.into()].into_iter().chain(in_python_environments(|name| std::env::var_os(name))).find_map(|path| open(path).ok()).ok_or(format!(
            "NCCL ({FILE}) was not found; run `pip install nvidia-nccl-cu12` in an active environment, or set RANKWISE_NCCL_LIBRARY"
        ))?,
    };
    let outdated =
        || "the NCCL that was found is older than 2.18; set RANKWISE_NCCL_LIBRARY to a newer one".to_owned();
    let (api, mut version) = (Api::bind(library).map_err(|_| outdated())?, 0);
    // SAFETY: it only writes the number.
    unsafe { (api.version)(&raw mut version) };
    if version < OLDEST { Err(outdated()) } else { Ok((api, version)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wheel_is_found_through_the_python_on_the_path() {
        let prefix = tempfile::tempdir().unwrap();
        let file = prefix.path().join("lib/python3.12/site-packages/nvidia/nccl/lib").join(FILE);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(&file, "").unwrap();
        assert_eq!(
            in_python_environments(|name| (name == "PATH").then(|| prefix.path().join("bin").into())),
            [file]
        );
    }
}

//! The driver's entry points, found once, and its results as errors.
//!
//! cudarc has the types. Its own functions are not called: they panic on a missing symbol, return
//! an enum that lacks the codes of newer drivers, and depend on the features that the user gave it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use allfold_shaders::cuda::OLDEST_DRIVER;
use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUexternalMemory, CUfunction, CUmodule,
    CUresult, CUstream,
};
use libloading::Library;

use crate::{Error, ErrorKind, Result};

/// What a call of the driver returned.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
struct Code(u32);

/// A call's code, and its name for messages.
#[derive(Clone, Copy)]
#[must_use]
pub(super) struct Status(Code, &'static str);

macro_rules! entry_points {
    ($($(#[$is_checked:meta])? $name:ident($($argument:ident: $type:ty),*);)*) => {
        #[expect(non_snake_case, reason = "the driver's names")]
        struct Table {
            $($name: unsafe extern "C" fn($($type),*) -> Code,)*
        }

        impl Table {
            fn find() -> Result<Self, String> {
                // SAFETY: cudarc's own declarations vouch for each type, just below.
                unsafe { Ok(Self { $($name: symbol(stringify!($name))?,)* }) }
            }
        }

        $(
            $(#[$is_checked])?
            const _: unsafe fn($($type),*) -> CUresult = sys::$name;

            #[expect(non_snake_case, reason = "the driver's name")]
            #[allow(
                clippy::allow_attributes,
                clippy::too_many_arguments,
                dead_code,
                reason = "the driver's arguments; only Unix imports descriptors"
            )]
            pub(super) unsafe fn $name($($argument: $type),*) -> Status {
                let table = TABLE.get().expect("nothing is called before `load` has succeeded");
                // SAFETY: the caller keeps the rules of the driver's manual.
                Status(unsafe { (table.$name)($($argument),*) }, stringify!($name))
            }
        )*
    };
}

entry_points! {
    cuInit(flags: c_uint);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, bytes: c_int, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut sys::CUuuid, device: CUdevice);
    cuDeviceGetPCIBusId(address: *mut c_char, bytes: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, which: sys::CUdevice_attribute, device: CUdevice);
    cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuThreadExchangeStreamCaptureMode(mode: *mut sys::CUstreamCaptureMode);
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    cuCtxDisablePeerAccess(peer: CUcontext);
    cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuStreamIsCapturing(stream: CUstream, status: *mut sys::CUstreamCaptureStatus);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    // Every driver has it, but cudarc declares it only below CUDA 13.
    #[cfg(false)]
    cuEventElapsedTime(ms: *mut f32, start: CUevent, end: CUevent);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemAllocAsync(address: *mut CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);
    cuMemsetD8Async(address: CUdeviceptr, value: u8, bytes: usize, stream: CUstream);
    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyPeerAsync(
        to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext,
        bytes: usize, stream: CUstream
    );
    cuMemHostAlloc(data: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(data: *mut c_void);
    cuMemHostRegister_v2(data: *mut c_void, bytes: usize, flags: c_uint);
    cuMemHostUnregister(data: *mut c_void);
    cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, data: *mut c_void, flags: c_uint);
    cuPointerGetAttribute(value: *mut c_void, which: sys::CUpointer_attribute, at: CUdeviceptr);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleUnload(module: CUmodule);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuImportExternalMemory(
        memory: *mut CUexternalMemory, handle: *const sys::CUDA_EXTERNAL_MEMORY_HANDLE_DESC
    );
    cuExternalMemoryGetMappedBuffer(
        address: *mut CUdeviceptr, memory: CUexternalMemory,
        range: *const sys::CUDA_EXTERNAL_MEMORY_BUFFER_DESC
    );
    cuDestroyExternalMemory(memory: CUexternalMemory);
}

/// The name without a version is the toolkit's stub, if it is there at all.
const LIBRARY_NAME: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};

static LIBRARY: OnceLock<Library> = OnceLock::new();
static TABLE: OnceLock<Table> = OnceLock::new();

/// Loads and initialises the driver, once. Gives its CUDA version, or why it is of no use.
pub(super) fn load() -> Result<&'static str, &'static str> {
    static OUTCOME: OnceLock<Result<String, String>> = OnceLock::new();
    let outcome = OUTCOME.get_or_init(initialise).as_ref();
    outcome.map(String::as_str).map_err(String::as_str)
}

fn initialise() -> Result<String, String> {
    // SAFETY: the library is NVIDIA's driver, which is made to be loaded at any time.
    let library = unsafe { Library::new(LIBRARY_NAME) };
    let library = library.map_err(|why| format!("NVIDIA's driver was not found ({why})"))?;
    LIBRARY.get_or_init(|| library);
    let mut version = 0;
    // SAFETY: this is the function's type, and it may be called before `cuInit`.
    let code = unsafe {
        symbol::<unsafe extern "C" fn(*mut c_int) -> Code>("cuDriverGetVersion")?(&mut version)
    };
    let described = |error: Error| error.to_string();
    (Status(code, "cuDriverGetVersion").ok()).map_err(described)?;
    let spell = |version| format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    if version < OLDEST_DRIVER {
        return Err(format!(
            "NVIDIA's driver is for {}, and allfold needs one for {} or later",
            spell(version),
            spell(OLDEST_DRIVER)
        ));
    }
    let table = Table::find()?;
    TABLE.get_or_init(|| table);
    // SAFETY: it takes no pointer.
    let status = unsafe { cuInit(0) };
    if status.is(CUresult::CUDA_ERROR_NO_DEVICE) {
        return Err(NO_CARD.to_owned());
    }
    status.ok().map(|()| spell(version)).map_err(described)
}

pub(super) const NO_CARD: &str = "NVIDIA's driver finds no card";

/// # Safety
/// `F` is the type of the driver's function `name`.
unsafe fn symbol<F: Copy>(name: &str) -> Result<F, String> {
    let library = LIBRARY.get().expect("the library is loaded first");
    // SAFETY: as the caller promises. The library is never unloaded.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    (found.map(|function| *function)).map_err(|_| format!("NVIDIA's driver lacks {name}"))
}

impl Status {
    pub(super) fn is(self, result: CUresult) -> bool {
        self.0 == Code(result as u32)
    }

    pub(super) fn ok(self) -> Result<()> {
        let kind = match self {
            _ if self.is(CUresult::CUDA_SUCCESS) => return Ok(()),
            _ if self.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Device,
        };
        let Self(Code(code), call) = self;
        let name = self.text("cuGetErrorName");
        let mut message = format!("{call} returned {}", name.unwrap_or(code.to_string()));
        if let Some(meaning) = self.text("cuGetErrorString") {
            message += &format!(" ({meaning})");
        }
        Err(Error::new(kind, message))
    }

    /// The answer of a query: whether the work is complete.
    pub(super) fn is_ready(self) -> Result<bool> {
        match self.is(CUresult::CUDA_ERROR_NOT_READY) {
            true => Ok(false),
            false => self.ok().map(|()| true),
        }
    }

    fn text(self, function: &str) -> Option<String> {
        type Describe = unsafe extern "C" fn(Code, *mut *const c_char) -> Code;
        let mut text = std::ptr::null();
        // SAFETY: both functions have this type, and give a static string or else null.
        unsafe {
            symbol::<Describe>(function).ok()?(self.0, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }
}

/// A handle of the driver's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Raw<T>(pub(super) T);

// SAFETY: the driver API is thread safe, and none of its handles belongs to a thread.
unsafe impl<T> Send for Raw<*mut T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Raw<*mut T> {}

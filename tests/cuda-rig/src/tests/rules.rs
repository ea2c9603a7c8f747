//! Each rule is broken once, and the stand-in must say so.

use allfold_plan::{DType, Op};
use allfold_shaders::cuda::FoldParameters;
use cudarc::driver::sys::{CUDA_EXTERNAL_MEMORY_HANDLE_DESC, CUexternalMemoryHandleType};

use super::*;
use crate::calls::{imports::*, pointers::*};
use crate::control::*;
use crate::shapes;

const PORTABLE: u32 = 1;
const DEVICE_MAP: u32 = 2;

/// The kernel that copies f32, with its parameter.
pub(super) fn copying(from: u64, to: u64, units: u64) -> (Entry, FoldParameters) {
    let kernel = shapes::whole(DType::F32, Op::Sum, 1);
    (
        Entry::fold(&kernel),
        FoldParameters::new(&kernel, &[from], &[], to, units),
    )
}

pub(super) fn copy_by_kernel(from: u64, to: u64, units: u64, stream: CUstream) {
    let (entry, parameters) = copying(from, to, units);
    launch(entry, parameters, 1, stream);
}

/// As on a card, the kernel must leave an error in its context.
#[track_caller]
fn assert_kernel_faults(from: u64, units: u64, text: &str) {
    let stream = stream();
    copy_by_kernel(from, upload(&[0; 1024], 0), units, stream);
    assert_caught(text);
    assert_eq!(
        status!(cuStreamSynchronize(stream)),
        CUDA_ERROR_ILLEGAL_ADDRESS
    );
    set("lost=no");
}

#[test]
fn a_call_needs_the_right_context() {
    on_cards("", |[first, second]| {
        let (own_stream, memory, mut out) = (stream(), upload(&[0; 16], 0), 0);
        let (entry, parameters) = copying(memory, memory, 1);
        let (function, shape) = (function(entry), [1, BLOCK_THREADS]);
        assert_eq!(new!(cuCtxPopCurrent_v2()), first);
        assert_eq!(
            status!(cuMemAlloc_v2(&mut out, 4)),
            CUDA_ERROR_INVALID_CONTEXT
        );
        assert_caught("cuMemAlloc_v2: no context is current");

        ok!(cuCtxPushCurrent_v2(second));
        assert_ne!(
            launch_as(function, parameters, shape, own_stream),
            CUDA_SUCCESS
        );
        assert_caught("the stream is of card 0, and the current context of card 1");
        assert_ne!(
            launch_as(function, parameters, shape, stream()),
            CUDA_SUCCESS
        );
        assert_caught("the module is of card 0");
        status!(cuEventRecord(event_on(stream()), own_stream));
        assert_caught("the event is of card 1, and the stream of card 0");

        ok!(cuDevicePrimaryCtxRelease_v2(1));
        assert_eq!(
            status!(cuMemAlloc_v2(&mut out, 4)),
            CUDA_ERROR_CONTEXT_IS_DESTROYED
        );
        assert_caught("the context of card 1 has been released");
    });
}

#[test]
fn the_last_release_destroys_what_the_context_owns_and_counts_it_as_a_leak() {
    on_cards("", |_| {
        let (live, memory, stream) = (count("live memory"), upload(&[0; 16], 0), stream());
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        new!(cuDevicePrimaryCtxRetain(0));
        assert_eq!(count("live memory"), live + 1);
        status!(cuMemFree_v2(memory));
        assert_caught("has been freed");
        status!(cuStreamQuery(stream));
        assert_caught("is no Stream, or has been destroyed");
    });
}

#[test]
fn a_copy_stays_within_memory_that_the_driver_knows() {
    on_cards("", |[_, second]| {
        let (stream, memory, mut host) = (stream(), upload(&[0; 64], 0), [0_u8; 64]);
        let (pointer, address) = (host.as_mut_ptr().cast(), host.as_mut_ptr() as u64);
        status!(cuMemcpyAsync(memory + 33, memory, 32, stream));
        assert_caught("32 bytes from byte 33 go beyond the 64 bytes");
        status!(cuMemcpyAsync(memory + 31, memory, 32, stream));
        assert_caught("overlap");
        status!(cuMemsetD32Async(memory + 2, 0, 1, stream));
        assert_caught("misaligned");
        status!(cuMemcpyAsync(address, memory, 64, stream));
        assert_caught("not registered");

        ok!(cuMemHostRegister_v2(pointer, 64, 0));
        let again = status!(cuMemHostRegister_v2((address + 63) as _, 1, PORTABLE));
        assert_eq!(again, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        ok!(cuMemcpyAsync(address, memory, 64, stream));
        ok!(cuStreamSynchronize(stream));
        ok!(cuCtxSetCurrent(second));
        status!(cuMemcpyAsync(
            upload(&[0; 64], 0),
            address,
            64,
            super::stream()
        ));
        assert_caught("not portable");
        status!(cuMemFreeHost(pointer));
        assert_caught("not the call that frees");
        ok!(cuMemHostUnregister(pointer));
    });
}

#[test]
fn a_kernel_stays_within_aligned_memory_that_its_card_can_reach() {
    on_cards("", |[first, second]| {
        let mut host = vec![0_u128; 4];
        let (memory, pointer) = (upload(&[0; 60], 0), host.as_mut_ptr().cast());
        assert_kernel_faults(memory, 4, "16 bytes is out of bounds, at byte 48");
        assert_kernel_faults(memory + 2, 1, "16 bytes is misaligned");
        ok!(cuMemFree_v2(memory));
        assert_kernel_faults(memory, 1, "has been freed");

        assert_kernel_faults(pointer as u64, 1, "not registered");
        ok!(cuMemHostRegister_v2(pointer, 64, PORTABLE | DEVICE_MAP));
        assert_kernel_faults(
            pointer as u64,
            1,
            "not by an address from cuMemHostGetDevicePointer",
        );

        ok!(cuCtxSetCurrent(second));
        let (peer, pooled) = (upload(&[1; 16], 0), new!(cuMemAllocAsync(16, stream())));
        ok!(cuCtxSetCurrent(first));
        assert_kernel_faults(peer, 1, "no peer access");
        ok!(cuCtxEnablePeerAccess(second, 0));
        assert_kernel_faults(pooled, 1, "no peer access to the 16 bytes of pool memory");

        let stream = stream();
        copy_by_kernel(
            peer,
            new!(cuMemHostGetDevicePointer_v2(pointer, 0)),
            1,
            stream,
        );
        ok!(cuStreamSynchronize(stream));
        ok!(cuMemHostUnregister(pointer));
        assert_eq!(host, [u128::from_le_bytes([1; 16]), 0, 0, 0]);
    });
}

#[test]
fn peer_access_outlasts_the_kernels_that_use_it() {
    on_cards("", |[first, second]| {
        ok!(cuCtxSetCurrent(second));
        let peers = upload(&[1; 16], 0);
        ok!(cuCtxSetCurrent(first));
        let (own, stream) = (upload(&[0; 16], 0), stream());
        ok!(cuCtxEnablePeerAccess(second, 0));
        copy_by_kernel(peers, own, 1, stream);
        ok!(cuStreamSynchronize(stream));
        ok!(cuCtxDisablePeerAccess(second));

        ok!(cuCtxEnablePeerAccess(second, 0));
        copy_by_kernel(peers, own, 1, stream);
        settle();
        status!(cuCtxDisablePeerAccess(second));
        assert_caught("nothing has waited for it");
    });
}

#[test]
fn a_launch_keeps_to_its_limits() {
    on_cards("", |_| {
        let memory = upload(&[0; 16], 0);
        let (entry, parameters) = copying(memory, memory, 1);
        for (shape, text) in [
            ([0, 256], "grid"),
            ([1 << 31, 256], "grid"),
            ([1, 512], "block"),
        ] {
            let status = launch_as(function(entry), parameters, shape, stream());
            assert_eq!(status, CUDA_ERROR_INVALID_VALUE);
            assert_caught(text);
        }
    });
}

#[test]
fn freeing_what_queued_work_uses_is_caught_whichever_happens_first() {
    on_cards("", |_| {
        let (stream, memory) = (stream(), upload(&[0; 16], 0));
        ok!(cuMemsetD8Async(memory, 1, 16, stream));
        settle();
        status!(cuMemFree_v2(memory));
        assert_caught("without waiting while cuMemsetD8Async");

        let memory = upload(&[0; 16], 0);
        ok!(allfold_cuda_rig_stall(stream, 1));
        ok!(cuMemsetD8Async(memory, 1, 16, stream));
        ok!(cuMemFree_v2(memory));
        allfold_cuda_rig_release(1);
        assert_caught("which has been freed");
    });
}

#[test]
fn pool_memory_lives_between_its_two_operations() {
    on_cards("", |_| {
        let [first, second] = [stream(), stream()];
        let memory = new!(cuMemAllocAsync(16, first));
        ok!(cuMemsetD8Async(memory, 1, 16, second));
        assert_caught("a race");

        let memory = new!(cuMemAllocAsync(16, first));
        ok!(cuMemsetD8Async(memory, 1, 16, first));
        ok!(cuStreamWaitEvent(second, event_on(first), 0));
        ok!(cuMemFreeAsync(memory, second));
        status!(cuMemsetD8Async(memory, 1, 16, first));
        assert_caught("has been freed");
    });
}

#[test]
fn a_host_function_may_not_call_the_driver() {
    unsafe extern "C" fn function(_: *mut c_void) {
        cuCtxSynchronize();
    }
    on_cards("", |_| {
        ok!(cuLaunchHostFunc(stream(), Some(function), null_mut()));
        assert_caught("cuCtxSynchronize: it is called from a host function");
    });
}

#[test]
fn only_an_export_of_the_same_card_imports() {
    on_cards("", |_| {
        // SAFETY: any bytes make a description, once it has a type.
        let description = unsafe {
            let mut description =
                std::mem::MaybeUninit::<CUDA_EXTERNAL_MEMORY_HANDLE_DESC>::zeroed();
            let kind = CUexternalMemoryHandleType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD;
            (&raw mut (*description.as_mut_ptr()).type_).write(kind);
            description.assume_init()
        };
        status!(cuImportExternalMemory(&mut null_mut(), &description));
        assert_caught("descriptor 0 is no export of the Vulkan device with the UUID of card 0");
    });
}

#[test]
fn device_memory_is_not_the_hosts_and_starts_dirty() {
    on_cards("", |_| {
        let memory = new!(cuMemAlloc_v2(16));
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        for line in maps.lines() {
            let mut ends = line
                .split(['-', ' '])
                .map(|end| u64::from_str_radix(end, 16).unwrap());
            assert!(
                !(ends.next().unwrap()..ends.next().unwrap()).contains(&memory),
                "{line}"
            );
        }
        assert_eq!(download(memory, 16, stream()), [0xa5; 16]);
    });
}

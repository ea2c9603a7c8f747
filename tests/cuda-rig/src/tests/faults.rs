//! The faults that settings inject. None of them is a violation.

use std::fs::File;
use std::os::fd::FromRawFd;

use memmap2::MmapRaw;

use super::rules::{copy_by_kernel, copying};
use super::*;
use crate::control::*;

#[test]
fn the_driver_can_be_old_or_broken() {
    on_cards("", |_| {
        let ptx = copying(0, 0, 1).0.ptx();
        for (settings, error) in [
            ("driver=11080", CUDA_ERROR_UNSUPPORTED_PTX_VERSION),
            ("driver=13000 capability=37", CUDA_ERROR_INVALID_PTX),
            ("capability=120 kernels=refused", CUDA_ERROR_INVALID_PTX),
            ("kernels=exact", CUDA_SUCCESS),
        ] {
            set(settings);
            assert_eq!(
                status!(cuModuleLoadData(&mut null_mut(), ptx.as_ptr().cast())),
                error
            );
        }
        assert_eq!(new!(cuDriverGetVersion()), 13000);
        set("init-error=803");
        assert_eq!(status!(cuInit(0)), CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
        assert!(MACHINE.set("2.lost=yes").is_err() && MACHINE.set("lost=maybe").is_err());
    });
}

#[test]
fn an_allocation_fails_when_it_is_due_or_too_large() {
    on_cards("fail-allocation=2 memory-mb=1", |_| {
        let statuses = [4, 4, 4, 2 << 20].map(|bytes| status!(cuMemAlloc_v2(&mut 0, bytes)));
        assert_eq!(
            statuses,
            [[CUDA_SUCCESS, CUDA_ERROR_OUT_OF_MEMORY]; 2].as_flattened()
        );
    });
}

#[test]
fn an_operation_that_is_refused_does_not_run_and_leaves_no_error() {
    on_cards("", |_| {
        let (stream, memory) = (stream(), upload(&[0; 2], 0));
        set("fail-operation=1");
        let statuses = [0, 1].map(|at| status!(cuMemsetD8Async(memory + at, 7, 1, stream)));
        assert_eq!(statuses, [CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS]);
        assert_eq!(download(memory, 2, stream), [0, 7]);
    });
}

#[test]
fn a_context_error_sticks_skips_host_functions_and_spares_other_cards() {
    unsafe extern "C" fn function(_: *mut c_void) {
        MACHINE.report("a host function ran".to_owned());
    }
    on_cards("", |[_, second]| {
        let (stream, memory) = (stream(), upload(&[0; 4], 0));
        set("0.lose-at-operation=2");
        ok!(allfold_cuda_rig_stall(stream, 3));
        ok!(cuMemsetD8Async(memory, 1, 4, stream));
        ok!(cuMemsetD8Async(memory, 2, 4, stream));
        ok!(cuLaunchHostFunc(stream, Some(function), null_mut()));
        let end = event_on(stream);
        allfold_cuda_rig_release(3);
        let statuses = [
            status!(cuEventSynchronize(end)),
            status!(cuEventQuery(end)),
            status!(cuMemFree_v2(memory)),
        ];
        assert_eq!(statuses, [CUDA_ERROR_ILLEGAL_ADDRESS; 3]);

        ok!(cuCtxPushCurrent_v2(second));
        assert_eq!(download(upload(&[5; 4], 0), 4, null_mut()), [5; 4]);
        new!(cuCtxPopCurrent_v2());
        settle();
        set("lost=no");
        assert_eq!(download(memory, 4, stream), [1; 4]);
    });
}

#[test]
fn peer_copies_go_wrong_only_with_peer_access() {
    on_cards("peer=refused", |[first, second]| {
        assert_eq!(new!(cuDeviceCanAccessPeer(0, 1)), 0);
        assert_eq!(
            status!(cuCtxEnablePeerAccess(second, 0)),
            CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
        );
        let (stream, to) = (stream(), upload(&[0; 4], 0));
        ok!(cuCtxSetCurrent(second));
        let from = upload(&[1; 4], 0);
        ok!(cuCtxSetCurrent(first));
        let copied = |settings| {
            set(settings);
            ok!(cuMemcpyPeerAsync(to, first, from, second, 4, stream));
            download(to, 4, stream)
        };
        assert_eq!(copied("peer=corrupt"), [1; 4]);
        ok!(cuCtxEnablePeerAccess(second, 0));
        assert_eq!(copied("peer=corrupt"), [1, 1, 0x11, 1]);
        assert_eq!(copied("peer=zeros"), [0; 4]);
        assert_eq!(copied("peer=works"), [1; 4]);
    });
}

#[test]
fn registered_pages_and_kernels_can_be_silently_wrong() {
    on_cards("host-import=refused", |_| {
        let (stream, memory, mut host) = (stream(), upload(&[2; 16], 0), [1_u8; 16]);
        let pointer = host.as_mut_ptr().cast();
        assert_ne!(status!(cuMemHostRegister_v2(pointer, 16, 0)), CUDA_SUCCESS);
        set("host-import=zeros kernels=wrong");
        ok!(cuMemHostRegister_v2(pointer, 16, 0));
        ok!(cuMemcpyAsync(memory, pointer as u64, 16, stream));
        copy_by_kernel(memory, memory, 1, stream);
        assert_eq!(download(memory, 16, stream), 1_u128.to_le_bytes());
        ok!(cuMemHostUnregister(pointer));
    });
}

#[test]
fn shared_pages_are_registered_unless_the_card_refuses_them() {
    on_cards("", |_| {
        unsafe extern "C" {
            fn memfd_create(name: *const std::ffi::c_char, flags: u32) -> i32;
        }
        // SAFETY: the name is a C string, and the descriptor is new.
        let file = unsafe { File::from_raw_fd(memfd_create(c"pages".as_ptr(), 0)) };
        file.set_len(4096).unwrap();
        let [here, elsewhere] = [(); 2].map(|()| MmapRaw::map_raw(&file).unwrap());
        let (shared, mut private) = (here.as_mut_ptr().cast(), [0_u8; 16]);
        let (stream, memory) = (stream(), upload(&[7; 16], 0));
        ok!(cuMemHostRegister_v2(shared, 4096, 0));
        ok!(cuMemcpyAsync(shared as u64, memory, 16, stream));
        ok!(cuStreamSynchronize(stream));
        // SAFETY: the page is mapped, and the copy has ended.
        assert_eq!(unsafe { *elsewhere.as_ptr().cast::<[u8; 16]>() }, [7; 16]);
        ok!(cuMemHostUnregister(shared));

        set("shared-pages=refused");
        let status = status!(cuMemHostRegister_v2(shared, 4096, 0));
        assert_eq!(status, CUDA_ERROR_INVALID_VALUE);
        ok!(cuMemHostRegister_v2(private.as_mut_ptr().cast(), 16, 0));
        ok!(cuMemHostUnregister(private.as_mut_ptr().cast()));
    });
}

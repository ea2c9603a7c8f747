//! Allocating, registering and freeing memory.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use parking_lot::Mutex;

use crate::abi::{Result, calls, fail_if, give, require, violation};
use crate::backing::Backing;
use crate::context::current;
use crate::machine::Card;
use crate::memory::{self, Allocation, Kind, Pages};
use crate::order::HOST;
use crate::settings::Sharing;
use crate::stream::Stream;

const PORTABLE: u32 = 1;
const DEVICE_MAP: u32 = 2;
const WRITE_COMBINED: u32 = 4;

fn allocate(card: &'static Card, kind: Kind, bytes: usize) -> Result<Arc<Allocation>> {
    let (bytes, on_host) = (bytes as u64, kind == Kind::Pinned);
    card.allocate(if on_host { 0 } else { bytes })?;
    let pages = Pages::dirty(bytes)?;
    let host_address = on_host.then_some(pages.data);
    Ok(Allocation::new(card, kind, pages, bytes, host_address))
}

/// The allocation that starts at `address`, and is of a kind that the call frees.
fn to_free(address: u64, is_right_kind: impl Fn(Kind) -> bool) -> Result<Arc<Allocation>> {
    current()?;
    let memory::Region { allocation, bytes } = memory::region(address, 0)?;
    require!(
        bytes.start == 0,
        "{address:#x} is not the start of {allocation}"
    );
    require!(
        is_right_kind(allocation.kind),
        "this is not the call that frees {allocation}"
    );
    allocation.card.alive().map(|()| allocation)
}

fn free(allocation: &Allocation) -> Result {
    if allocation.kind != Kind::Pooled {
        allocation.card.may_synchronize()?;
    }
    let clock = HOST.lock().clone();
    allocation.free(&clock)
}

calls!(
    fn cuMemAlloc_v2(out: *mut CUdeviceptr, bytes: usize) {
        let card = current()?;
        require!(bytes > 0, "the size is 0");
        give(out, allocate(card, Kind::Device, bytes)?.address)
    }

    fn cuMemFree_v2(address: CUdeviceptr) {
        if address == 0 {
            return current().map(drop);
        }
        let is_on_card = |kind| matches!(kind, Kind::Device | Kind::Pooled | Kind::Imported);
        free(&*to_free(address, is_on_card)?)
    }

    fn cuMemAllocAsync(out: *mut CUdeviceptr, bytes: usize, stream: CUstream) {
        let stream = Stream::of(stream)?;
        fail_if(stream.card.settings().lacks_pools, CUDA_ERROR_NOT_SUPPORTED)?;
        if bytes == 0 {
            return give(out, 0);
        }
        let region = allocate(stream.card, Kind::Pooled, bytes)?.whole();
        let address = region.allocation.address;
        // As a write, it races with any use that does not follow it.
        stream.push("cuMemAllocAsync", move |turn| region.touch(turn, true));
        give(out, address)
    }

    fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream) {
        let stream = Stream::of(stream)?;
        fail_if(stream.card.settings().lacks_pools, CUDA_ERROR_NOT_SUPPORTED)?;
        if address != 0 {
            let allocation = to_free(address, |kind| matches!(kind, Kind::Device | Kind::Pooled))?;
            allocation.give_back();
            stream.push("cuMemFreeAsync", move |turn| allocation.free(&turn.clock));
        }
        Ok(())
    }

    /// With unified addresses, all such memory is portable and mapped.
    fn cuMemHostAlloc(out: *mut *mut c_void, bytes: usize, flags: u32) {
        require!(
            flags & !(PORTABLE | DEVICE_MAP | WRITE_COMBINED) == 0,
            "{flags:#x} are no flags of it"
        );
        let card = current()?;
        require!(bytes > 0, "the size is 0");
        give(
            out,
            allocate(card, Kind::Pinned, bytes)?.address as *mut c_void,
        )
    }

    fn cuMemFreeHost(pointer: *mut c_void) {
        free(&*to_free(pointer as u64, |kind| kind == Kind::Pinned)?)
    }

    fn cuMemHostRegister_v2(pointer: *mut c_void, bytes: usize, flags: u32) {
        static REGISTERING: Mutex<()> = Mutex::new(());
        let (card, data, bytes) = (current()?, pointer as u64, bytes as u64);
        require!(data != 0 && bytes > 0, "the range is null or empty");
        require!(
            flags & !(PORTABLE | DEVICE_MAP) == 0,
            "the stand-in lacks the flags {flags:#x}"
        );
        let sharing = card.settings().host_import;
        fail_if(sharing == Sharing::Refused, CUDA_ERROR_OPERATING_SYSTEM)?;
        let is_unfit = card.settings().refuses_shared_pages
            && Backing::of(data..data + bytes) != Backing::Anonymous;
        fail_if(is_unfit, CUDA_ERROR_INVALID_VALUE)?;
        let _lock = REGISTERING.lock();
        let is_known = memory::last_before(data + bytes, data).is_some();
        fail_if(is_known, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)?;
        card.allocate(0)?;
        let pages = match sharing {
            Sharing::Works => Pages { data, _owner: None },
            _ => Pages::zeroed(bytes)?,
        };
        let kind = Kind::Registered {
            is_portable: flags & PORTABLE != 0,
            is_mapped: flags & DEVICE_MAP != 0,
        };
        Allocation::new(card, kind, pages, bytes, Some(data));
        card.add("registered pages", 1);
        Ok(())
    }

    fn cuMemHostUnregister(pointer: *mut c_void) {
        current()?;
        if memory::find(pointer as u64).is_none() {
            let text = memory::unknown(pointer as u64);
            return Err(violation(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, text));
        }
        free(&*to_free(pointer as u64, |kind| {
            matches!(kind, Kind::Registered { .. })
        })?)
    }
);

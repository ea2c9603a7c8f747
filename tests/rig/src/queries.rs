//! Timestamps, from a clock that each card has to itself.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ash::vk::{
    self, AllocationCallbacks, CommandBuffer, Handle, QueryPool, QueryResultFlags as Flags,
};
use parking_lot::Mutex;

use crate::abi::{array, hooks, status};
use crate::device::Device;
use crate::machine::{Card, unique};
use crate::memory::Region;
use crate::record::{Command, record};

pub(crate) struct Queries(Mutex<Vec<Option<u64>>>);

#[derive(Clone)]
pub(crate) struct QueryCommand {
    pool: Arc<Queries>,
    queries: Range<usize>,
    pub(crate) action: Action,
}

#[derive(Clone)]
pub(crate) enum Action {
    Reset,
    Stamp,
    Copy {
        to: Region,
        stride_bytes: u64,
        flags: Flags,
    },
}

unsafe fn host_ns(clock: libc::clockid_t) -> u64 {
    let mut now: libc::timespec = std::mem::zeroed();
    libc::clock_gettime(clock, &mut now);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// A card's clock is far from the host's and from the other cards'.
unsafe fn card_ns(card: &Card) -> u64 {
    let ahead_ns = (card.index as u64 + 1) * 1_000_003_000_000;
    let mask = u64::MAX >> (64 - card.settings.lock().timestamp_bits());
    (host_ns(libc::CLOCK_MONOTONIC) + ahead_ns) & mask
}

impl Queries {
    /// Writes the results that there are, and says whether that was all.
    unsafe fn copy(
        &self,
        queries: Range<usize>,
        to: *mut u8,
        stride_bytes: u64,
        flags: Flags,
    ) -> bool {
        let put = |at: *mut u8, index: usize, value: u64| match flags.contains(Flags::TYPE_64) {
            true => at.cast::<u64>().add(index).write_unaligned(value),
            false => at.cast::<u32>().add(index).write_unaligned(value as u32),
        };
        let results = &self.0.lock()[queries];
        for (index, result) in results.iter().enumerate() {
            let at = to.add(index * stride_bytes as usize);
            if let Some(value) = *result {
                put(at, 0, value);
            }
            if flags.contains(Flags::WITH_AVAILABILITY) {
                put(at, 1, result.is_some().into());
            }
        }
        results.iter().all(Option::is_some)
    }

    unsafe fn read(
        &self,
        device: &Device,
        queries: Range<usize>,
        to: *mut u8,
        stride_bytes: u64,
        flags: Flags,
    ) -> vk::Result {
        status(|| {
            while !self.copy(queries.clone(), to, stride_bytes, flags) {
                device.alive()?;
                if !flags.contains(Flags::WAIT) {
                    return Err(vk::Result::NOT_READY);
                }
                std::thread::sleep(Duration::from_micros(100));
            }
            Ok(())
        })
    }
}

impl QueryCommand {
    pub(crate) unsafe fn run(&self, device: &Device) {
        let queries = self.queries.clone();
        match &self.action {
            Action::Reset => self.pool.0.lock()[queries].fill(None),
            Action::Stamp => self.pool.0.lock()[queries].fill(Some(card_ns(&device.card))),
            Action::Copy {
                to,
                stride_bytes,
                flags,
            } => {
                let _ = self
                    .pool
                    .read(device, queries, to.data(), *stride_bytes, *flags);
            }
        }
    }
}

hooks! {
    PFN_vkCreateQueryPool => create_pool,
    PFN_vkDestroyQueryPool => destroy_pool,
    PFN_vkResetQueryPool => reset_pool,
    PFN_vkGetQueryPoolResults => get_results,
    PFN_vkCmdResetQueryPool => record_reset,
    PFN_vkCmdWriteTimestamp => record_stamp,
    PFN_vkCmdWriteTimestamp2 => record_stamp,
    PFN_vkCmdCopyQueryPoolResults => record_copy,
    PFN_vkGetCalibratedTimestampsKHR => calibrate,
}

fn range(first: u32, count: u32) -> Range<usize> {
    first as usize..(first + count) as usize
}

unsafe extern "system" fn create_pool(
    device: vk::Device,
    info: *const vk::QueryPoolCreateInfo<'_>,
    _: *const AllocationCallbacks<'_>,
    out: *mut QueryPool,
) -> vk::Result {
    let device = Device::of(device);
    status(|| {
        device.card.allocate()?;
        let queries = Queries(Mutex::new(vec![None; (*info).query_count as usize]));
        *out = QueryPool::from_raw(unique());
        device
            .objects
            .lock()
            .queries
            .insert(*out, Arc::new(queries));
        device.card.add("live objects", 1);
        Ok(())
    })
}

unsafe extern "system" fn destroy_pool(
    device: vk::Device,
    pool: QueryPool,
    _: *const AllocationCallbacks<'_>,
) {
    let device = Device::of(device);
    device.destroyed(device.objects.lock().queries.remove(&pool));
}

unsafe extern "system" fn reset_pool(device: vk::Device, pool: QueryPool, first: u32, count: u32) {
    Device::of(device).objects.lock().queries[&pool].0.lock()[range(first, count)].fill(None);
}

unsafe extern "system" fn get_results(
    device: vk::Device,
    pool: QueryPool,
    first: u32,
    count: u32,
    _: usize,
    out: *mut c_void,
    stride_bytes: u64,
    flags: Flags,
) -> vk::Result {
    let device = Device::of(device);
    let pool = device.objects.lock().queries[&pool].clone();
    pool.read(
        &device,
        range(first, count),
        out.cast(),
        stride_bytes,
        flags,
    )
}

unsafe fn record_query(
    handle: CommandBuffer,
    pool: QueryPool,
    queries: Range<usize>,
    action: Action,
) {
    record(handle, |objects| {
        let pool = objects.queries[&pool].clone();
        Command::Query(QueryCommand {
            pool,
            queries,
            action,
        })
    });
}

unsafe extern "system" fn record_reset(
    handle: CommandBuffer,
    pool: QueryPool,
    first: u32,
    count: u32,
) {
    record_query(handle, pool, range(first, count), Action::Reset);
}

unsafe extern "system" fn record_stamp<Stage>(
    handle: CommandBuffer,
    _: Stage,
    pool: QueryPool,
    query: u32,
) {
    record_query(handle, pool, range(query, 1), Action::Stamp);
}

unsafe extern "system" fn record_copy(
    handle: CommandBuffer,
    pool: QueryPool,
    first: u32,
    count: u32,
    buffer: vk::Buffer,
    offset_bytes: u64,
    stride_bytes: u64,
    flags: Flags,
) {
    let bytes = stride_bytes * u64::from(count);
    let to = Device::of(handle)
        .objects
        .lock()
        .region(buffer, offset_bytes, bytes);
    record_query(
        handle,
        pool,
        range(first, count),
        Action::Copy {
            to,
            stride_bytes,
            flags,
        },
    );
}

unsafe extern "system" fn calibrate(
    device: vk::Device,
    count: u32,
    infos: *const vk::CalibratedTimestampInfoKHR<'_>,
    out: *mut u64,
    deviation_ns: *mut u64,
) -> vk::Result {
    let (device, start_ns) = (Device::of(device), host_ns(libc::CLOCK_MONOTONIC));
    for (index, info) in array(infos, count).iter().enumerate() {
        *out.add(index) = match info.time_domain {
            vk::TimeDomainKHR::DEVICE => card_ns(&device.card),
            vk::TimeDomainKHR::CLOCK_MONOTONIC_RAW => host_ns(libc::CLOCK_MONOTONIC_RAW),
            _ => host_ns(libc::CLOCK_MONOTONIC),
        };
    }
    *deviation_ns = host_ns(libc::CLOCK_MONOTONIC) - start_ns + 1;
    vk::Result::SUCCESS
}

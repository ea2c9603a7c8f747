//! Timestamp queries, in sets that are created as their slots come into use.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use allfold_plan::SlotKind;

use super::memory::{self, Buffers};
use super::{Gpu, encoder, guarded};
use crate::Result;
use crate::device::backend::{
    Block, Command, Device, Role, STAMP_SLOTS, Span, Stopwatch, transfer,
};

/// What a device needs for its spans to be timed on the device.
pub(crate) const FEATURES: wgpu::Features =
    wgpu::Features::TIMESTAMP_QUERY.union(wgpu::Features::TIMESTAMP_QUERY_INSIDE_ENCODERS);

const SET_SLOTS: u32 = wgpu::QUERY_SET_MAX_QUERIES;

#[derive(Default)]
pub(super) struct QuerySets([OnceLock<wgpu::QuerySet>; (STAMP_SLOTS / SET_SLOTS) as usize]);

impl Gpu {
    /// Records a timestamp into `slot`, for when all earlier work has finished.
    pub(crate) fn stamp(&self, encoder: &mut wgpu::CommandEncoder, slot: u32) {
        if let Some(lanes) = &self.copy_lanes {
            lanes.forget_stamp(slot);
        }
        encoder.write_timestamp(self.query_set(slot), slot % SET_SLOTS);
    }

    fn query_set(&self, slot: u32) -> &wgpu::QuerySet {
        self.queries.0[(slot / SET_SLOTS) as usize].get_or_init(|| {
            self.lane
                .device
                .create_query_set(&wgpu::QuerySetDescriptor {
                    label: Some("allfold timestamps"),
                    ty: wgpu::QueryType::Timestamp,
                    count: SET_SLOTS,
                })
        })
    }

    pub(super) fn describe_stopwatch(&self) -> Option<Stopwatch> {
        let period_ns = self.lane.queue.get_timestamp_period();
        (self.lane.device.features().contains(FEATURES)).then(|| Stopwatch {
            valid_bits: self
                .vulkan
                .as_ref()
                .map_or(64, |vulkan| vulkan.timestamp_bits(period_ns)),
            period_ns: period_ns.into(),
        })
    }

    pub(super) fn resolve_stamps(&self, slots: Range<u32>, timeout: Duration) -> Result<Vec<u64>> {
        let device = &self.lane.device;
        let mut ticks = vec![0u64; slots.len()];
        let mut start = slots.start;
        while start < slots.end {
            let (first, count) = (
                start % SET_SLOTS,
                (slots.end - start).min(SET_SLOTS - start % SET_SLOTS),
            );
            let role = Role::Slot(SlotKind::Scratch);
            let (buffer, commands) = guarded(device, || {
                let buffer = device.create_buffer(&wgpu::BufferDescriptor {
                    usage: wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC,
                    ..memory::descriptor(u64::from(count * wgpu::QUERY_SIZE), role)
                });
                let mut encoder = encoder(device, "allfold timestamps");
                encoder.resolve_query_set(self.query_set(start), first..first + count, &buffer, 0);
                (buffer, encoder.finish())
            })?;
            self.lane.submit([commands])?;
            let block: Block = std::sync::Arc::new(Buffers::new(smallvec::smallvec![buffer], role));
            let piece = &mut ticks[(start - slots.start) as usize..][..count as usize];
            transfer::read(
                self,
                Span::start(&block),
                bytemuck::cast_slice_mut(piece),
                timeout,
            )?;
            start += count;
        }
        Ok(ticks)
    }

    pub(super) fn sample_clock(
        &self,
        slot: u32,
        timeout: Duration,
    ) -> Result<(u64, Range<Instant>)> {
        let period_ns = self.lane.queue.get_timestamp_period();
        let before = Instant::now();
        if let Some(ticks) = self
            .vulkan
            .as_ref()
            .and_then(|vulkan| vulkan.device_time(period_ns))
        {
            return Ok((ticks?, before..Instant::now()));
        }
        (self as &dyn Device).wait(self.submit(&[Command::Stamp(slot)])?, timeout)?;
        let window = before..Instant::now();
        Ok((self.resolve_stamps(slot..slot + 1, timeout)?[0], window))
    }
}

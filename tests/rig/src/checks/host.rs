//! A queue's writes to host memory need a barrier to `HOST_READ` before the queue signals. A
//! semaphore or fence makes them available to the device, but not to the host.

use ash::vk::{AccessFlags2 as Access, PipelineStageFlags2 as Stage};

use crate::memory::Region;
use crate::record::Barrier;

/// Every flag by which a barrier can name a kind of write.
#[derive(Clone, Copy)]
pub(crate) struct Writer(Stage, Access);

impl Writer {
    pub(crate) const COPY: Self =
        Self::new([Stage::COPY, Stage::TRANSFER], [Access::TRANSFER_WRITE; 2]);
    pub(crate) const CLEAR: Self =
        Self::new([Stage::CLEAR, Stage::TRANSFER], [Access::TRANSFER_WRITE; 2]);
    pub(crate) const KERNEL: Self = Self::new(
        [Stage::COMPUTE_SHADER; 2],
        [Access::SHADER_STORAGE_WRITE, Access::SHADER_WRITE],
    );

    const fn new([a, b]: [Stage; 2], [c, d]: [Access; 2]) -> Self {
        Self(
            Stage::from_raw(a.as_raw() | b.as_raw() | Stage::ALL_COMMANDS.as_raw()),
            Access::from_raw(c.as_raw() | d.as_raw() | Access::MEMORY_WRITE.as_raw()),
        )
    }
}

struct Write {
    region: Region,
    writer: Writer,
    /// Once a barrier has made it available, the stages by which a later barrier chains to that.
    available_to: Stage,
}

/// The writes of one queue that the host can't see yet.
#[derive(Default)]
pub(crate) struct HostWrites(Vec<Write>);

impl HostWrites {
    pub(crate) fn write(&mut self, region: &Region, writer: Writer) {
        if region.on_host {
            self.0.push(Write {
                region: region.clone(),
                writer,
                available_to: Stage::NONE,
            });
        }
    }

    pub(crate) fn barrier(&mut self, barrier: &Barrier) {
        let ([from, to], [from_access, to_access]) = (barrier.stages, barrier.accesses);
        // `ALL_COMMANDS` does not include the host. An ownership transfer ignores one access mask.
        let reaches_host = to.contains(Stage::HOST)
            && to_access.intersects(Access::HOST_READ | Access::MEMORY_READ)
            && barrier.families[0] == barrier.families[1];
        let (first, last) = (Stage::TOP_OF_PIPE, Stage::BOTTOM_OF_PIPE);
        let widen = |stages: Stage, all: Stage, none: Stage| match stages
            .intersects(all | Stage::ALL_COMMANDS)
        {
            true => !Stage::HOST,
            false => stages & !none,
        };
        self.0.retain_mut(|write| {
            let written = &write.region.addresses;
            let covers = barrier.region.as_ref().is_none_or(|region| {
                region.addresses.start <= written.start && written.end <= region.addresses.end
            });
            let Writer(stage, access) = write.writer;
            let is_available = (covers && from.intersects(stage) && from_access.intersects(access))
                || widen(from, last, first).intersects(write.available_to);
            if is_available {
                write.available_to |= widen(to, first, last);
            }
            !(is_available && covers && reaches_host)
        });
    }

    pub(crate) fn at_signal(&mut self) -> impl Iterator<Item = String> {
        self.0.drain(..).map(|Write { region, .. }| {
            format!("a queue wrote {region} in host memory, and signals with no barrier from that write to HOST_READ")
        })
    }
}

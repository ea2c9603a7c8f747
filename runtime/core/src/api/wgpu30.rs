//! Everything that names wgpu 30: your own devices, buffers and kernels beside allfold's.
//!
//! ```
//! use allfold::wgpu30::{RankExt, wgpu};
//! use allfold::{Group, Op};
//!
//! let group = Group::builder().ranks(2).build()?;
//! # if group.ranks()[0].device().is_err() { return Ok(()); }
//! let sums = group.run(|rank| {
//!     let plain = rank.device()?.create_buffer(&wgpu::BufferDescriptor {
//!         label: None,
//!         size: 16,
//!         usage: wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST,
//!         mapped_at_creation: false,
//!     });
//!     rank.queue()?.write_buffer(&plain, 0, &[1; 16]);
//!     let x = rank.wrap::<u8>(&plain, 3..6)?;
//!     rank.all_reduce(&x, Op::Sum)?; // sees the write, with no submit and no wait
//!     x.to_vec()
//! })?;
//! assert_eq!(sums, [[2; 3]; 2]);
//! # Ok::<(), allfold::Error>(())
//! ```

use std::any::Any;
use std::borrow::Borrow;
use std::ffi::CStr;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use allfold_trace::write::{Lane, Site};
pub use wgpu;

use crate::api::buffer::byte_range;
use crate::device::backend::UserCommands;
use crate::device::backend::wgpu30::memory::Buffers;
use crate::device::backend::wgpu30::{Gpu, Recorded, adapters, guarded, vulkan};
use crate::memory::member::Member;
use crate::memory::storage::View;
use crate::{Buffer, Builder, Element, Error, Group, Op, Rank, Report, Result};

mod sealed {
    pub trait Sealed {}
    impl Sealed for crate::Builder {}
    impl Sealed for crate::Group {}
    impl Sealed for crate::Rank {}
    impl<T: crate::Element> Sealed for crate::Buffer<T> {}
}

/// The Vulkan device extensions that allfold uses, for a framework that opens devices
/// itself. Enable those that the adapter has; without them an adopted device stages its data.
pub fn vulkan_extensions() -> &'static [&'static CStr] {
    vulkan::EXTENSIONS
}

/// As `Adapter::request_device`, with the [extensions](vulkan_extensions) for the fast links. On
/// Vulkan, the device's submits also wait while wgpu resizes or drops a surface.
pub fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
) -> Result<(wgpu::Device, wgpu::Queue)> {
    adapters::open(adapter, descriptor, false).map(|(device, queue, _)| (device, queue))
}

/// wgpu's options on a [`Builder`].
pub trait BuilderExt: sealed::Sealed {
    /// The instance that all devices of the group come from. The default is one that all groups of
    /// the process share.
    #[must_use]
    fn instance(self, instance: wgpu::Instance) -> Self;

    /// Says how to open each adapter. The default asks for its best limits, and of the optional
    /// features only for `SHADER_INT64`, where there is that.
    #[must_use]
    fn descriptor(
        self,
        describe: impl Fn(&wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> + Send + Sync + 'static,
    ) -> Self;

    /// Makes an existing device the next rank, with the best link that its extensions allow. Its
    /// error and loss handlers stay as they are. It needs the [`instance`](Self::instance) too.
    ///
    /// Adopted ranks come first, and are the only ones unless [`Builder::devices`] or
    /// [`Builder::ranks`] asks for more.
    ///
    /// ```
    /// use allfold::wgpu30::{self, BuilderExt, RankExt, wgpu};
    ///
    /// let instance = wgpu::Instance::default();
    /// let mut builder = allfold::Group::builder().instance(instance.clone());
    /// let adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    /// # if adapters.is_empty() { return Ok(()); }
    /// let mut devices = Vec::new();
    /// for adapter in &adapters {
    ///     let (device, queue) = wgpu30::open(adapter, &wgpu::DeviceDescriptor::default())?;
    ///     builder = builder.adopt(device.clone(), queue);
    ///     devices.push(device);
    /// }
    /// let group = builder.build()?;
    /// assert_eq!(group.ranks()[0].device()?, &devices[0]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    #[must_use]
    fn adopt(self, device: wgpu::Device, queue: wgpu::Queue) -> Self;

    /// As [`adopt`](Self::adopt), for a framework that holds recorded work back. `flush` must
    /// submit that work; it runs on the calling thread at each collective, kernel and transfer of
    /// the rank. If it fails, that is [`Invalid`](crate::ErrorKind::Invalid): a collective on every
    /// rank, and a kernel or transfer in this process.
    #[must_use]
    fn adopt_with_flush(
        self,
        device: wgpu::Device,
        queue: wgpu::Queue,
        flush: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Self;
}

impl BuilderExt for Builder {
    fn instance(mut self, instance: wgpu::Instance) -> Self {
        self.wgpu.instance = Some(instance);
        self
    }

    fn descriptor(
        mut self,
        describe: impl Fn(&wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> + Send + Sync + 'static,
    ) -> Self {
        self.wgpu.describe = Some(Arc::new(describe));
        self
    }

    fn adopt(mut self, device: wgpu::Device, queue: wgpu::Queue) -> Self {
        self.wgpu.adopted.push((device, queue, None));
        self
    }

    fn adopt_with_flush(
        mut self,
        device: wgpu::Device,
        queue: wgpu::Queue,
        flush: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.wgpu
            .adopted
            .push((device, queue, Some(Arc::new(flush))));
        self
    }
}

/// wgpu's side of a [`Group`].
pub trait GroupExt: sealed::Sealed {
    /// The instance that its devices come from.
    fn instance(&self) -> &wgpu::Instance;

    /// [`RankExt::submit_and_all_reduce`] on every rank, from one thread. `commands` has a list for
    /// each of [`Group::ranks`]; with any other number of lists, none is submitted.
    fn submit_and_all_reduce<T: Element>(
        &self,
        commands: impl IntoIterator<Item = impl IntoIterator<Item = wgpu::CommandBuffer>>,
        buffer: &[impl Borrow<Buffer<T>>],
        op: Op,
    ) -> Result<Report>;
}

impl GroupExt for Group {
    fn instance(&self) -> &wgpu::Instance {
        self.ranks()[0].handle.builder.wgpu.instance()
    }

    fn submit_and_all_reduce<T: Element>(
        &self,
        commands: impl IntoIterator<Item = impl IntoIterator<Item = wgpu::CommandBuffer>>,
        buffer: &[impl Borrow<Buffer<T>>],
        op: Op,
    ) -> Result<Report> {
        let lists = Vec::from_iter(commands.into_iter().map(user_commands));
        self.all_reduce_after(&lists, buffer, op)
    }
}

fn user_commands(
    commands: impl IntoIterator<Item = wgpu::CommandBuffer>,
) -> Option<Arc<dyn UserCommands>> {
    Recorded::new(commands).map(|recorded| Arc::new(recorded) as _)
}

/// wgpu's side of a [`Rank`]. Each method fails on a rank that is not a wgpu device.
pub trait RankExt: sealed::Sealed {
    /// Its device.
    fn device(&self) -> Result<&wgpu::Device>;

    /// Its queue, which collectives are ordered with.
    fn queue(&self) -> Result<&wgpu::Queue>;

    /// A range of elements of your own buffer, for collectives. Bytes outside it keep their values.
    ///
    /// It is [`Invalid`](crate::ErrorKind::Invalid) unless the buffer is this device's, is unmapped,
    /// has `COPY_SRC | COPY_DST`, and contains the range rounded out to 4 bytes. With `STORAGE`
    /// too, kernels can save a copy.
    fn wrap<T: Element>(
        &self,
        buffer: &wgpu::Buffer,
        elements: impl RangeBounds<usize>,
    ) -> Result<Buffer<T>>;

    /// As a submit of `commands` and then [`Rank::all_reduce`], but the two share one submit. That
    /// is for small calls that the next kernel waits for, as in decoding a token.
    ///
    /// The commands are held back until every rank has made the call, with or without commands of
    /// its own, but for 10 ms at most. In a sub-group, across processes or behind a running call
    /// they go out at once, in a submit of their own. They follow the work of the rank's flush
    /// hook, and are submitted even if the call fails. If wgpu refuses them, that is a
    /// [`Device`](crate::ErrorKind::Device) error, which ends the group. A rank that is not a wgpu
    /// device can make the call with none.
    ///
    /// ```
    /// use allfold::wgpu30::{BufferExt, RankExt};
    ///
    /// let group = allfold::Group::builder().ranks(2).build()?;
    /// # if group.ranks()[0].device().is_err() { return Ok(()); }
    /// let sums = group.run(|rank| {
    ///     let x = rank.upload(&[1u32; 2])?;
    ///     let mut encoder = rank.device()?.create_command_encoder(&Default::default());
    ///     encoder.clear_buffer(x.parts()?[0].0, 0, Some(4)); // your kernels go here
    ///     rank.submit_and_all_reduce([encoder.finish()], &x, allfold::Op::Sum)?;
    ///     x.to_vec()
    /// })?;
    /// assert_eq!(sums, [[0, 2]; 2]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    fn submit_and_all_reduce<T: Element>(
        &self,
        commands: impl IntoIterator<Item = wgpu::CommandBuffer>,
        buffer: &Buffer<T>,
        op: Op,
    ) -> Result<Report>;

    /// Shows the passes that `record` adds to `encoder` as one span of compute in the trace, once
    /// the encoder has been submitted. It only calls `record` unless the group is
    /// [traced](Builder::trace).
    ///
    /// A device that you open needs `TIMESTAMP_QUERY | TIMESTAMP_QUERY_INSIDE_ENCODERS` for this
    /// and for allfold's own steps, or its spans are timed from the host.
    fn device_scope<T>(
        &self,
        name: &str,
        encoder: &mut wgpu::CommandEncoder,
        record: impl FnOnce(&mut wgpu::CommandEncoder) -> T,
    ) -> Result<T>;
}

impl RankExt for Rank {
    fn device(&self) -> Result<&wgpu::Device> {
        gpu(self.member()).map(|gpu| &gpu.lane.device)
    }

    fn queue(&self) -> Result<&wgpu::Queue> {
        gpu(self.member()).map(|gpu| &gpu.lane.queue)
    }

    fn wrap<T: Element>(
        &self,
        buffer: &wgpu::Buffer,
        elements: impl RangeBounds<usize>,
    ) -> Result<Buffer<T>> {
        let (gpu, member) = (gpu(self.member())?, self.member());
        let len = usize::try_from(buffer.size() / T::DTYPE.bytes()).unwrap_or(usize::MAX);
        let view = byte_range::<T>(&elements, len).and_then(|bytes| {
            let block = Buffers::plain(gpu, buffer, bytes.clone())?;
            Ok(View::of_block(member, block, bytes))
        });
        view.map(Buffer::new).map_err(|error| member.blame(error))
    }

    fn submit_and_all_reduce<T: Element>(
        &self,
        commands: impl IntoIterator<Item = wgpu::CommandBuffer>,
        buffer: &Buffer<T>,
        op: Op,
    ) -> Result<Report> {
        self.all_reduce_after(user_commands(commands), buffer, op)
    }

    fn device_scope<T>(
        &self,
        name: &str,
        encoder: &mut wgpu::CommandEncoder,
        record: impl FnOnce(&mut wgpu::CommandEncoder) -> T,
    ) -> Result<T> {
        let (member, gpu) = (self.member(), gpu(self.member())?);
        let scope = member.scope(name, Site::DeviceScope(Lane::Queue(member.rank)));
        let (stamps, end) = (scope.stamps(), scope.deferred());
        let stamp = |encoder: &mut _, index: usize| match stamps {
            Some(slots) => guarded(&gpu.lane.device, || gpu.stamp(encoder, slots[index])),
            None => Ok(()),
        };
        stamp(encoder, 0)?;
        let recorded = record(encoder);
        stamp(encoder, 1)?;
        if let Some(end) = end {
            encoder.on_submitted_work_done(end);
        }
        Ok(recorded)
    }
}

/// wgpu's side of a [`Buffer`]. Each method fails on a rank that is not a wgpu device.
///
/// allfold's own buffers have the usages `STORAGE | COPY_SRC | COPY_DST`.
pub trait BufferExt: sealed::Sealed {
    /// The elements as a binding, rounded up to 4 bytes. This fails unless they lie in one part,
    /// start at an offset that the device can bind, and fit its largest binding.
    fn binding(&self) -> Result<wgpu::BindingResource<'_>>;

    /// The buffers that hold the elements, in order, each with its range in bytes. There are
    /// several only above the device's largest buffer; all but the last have one power-of-two size.
    fn parts(&self) -> Result<Vec<(&wgpu::Buffer, Range<u64>)>>;
}

impl<T: Element> BufferExt for Buffer<T> {
    fn binding(&self) -> Result<wgpu::BindingResource<'_>> {
        let limits = gpu(&self.view.storage.member)?.lane.device.limits();
        let alignment = u64::from(limits.min_storage_buffer_offset_alignment);
        let bytes = self
            .view
            .bytes
            .next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT);
        let why = match &self.parts()?[..] {
            [] => "it is empty".to_owned(),
            [_, _, ..] => "it lies in several wgpu buffers; bind its `parts`".to_owned(),
            [(_, range)] if !range.start.is_multiple_of(alignment) => {
                format!(
                    "it starts at byte {}, not at a multiple of {alignment}",
                    range.start
                )
            }
            _ if bytes > limits.max_storage_buffer_binding_size => {
                format!(
                    "the device binds at most {} bytes",
                    limits.max_storage_buffer_binding_size
                )
            }
            &[(buffer, ref range)] => {
                let (offset, size) = (range.start, wgpu::BufferSize::new(bytes));
                return Ok(wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer,
                    offset,
                    size,
                }));
            }
        };
        Err(Error::invalid(format_args!(
            "{self:?} is not one binding: {why}"
        )))
    }

    fn parts(&self) -> Result<Vec<(&wgpu::Buffer, Range<u64>)>> {
        gpu(&self.view.storage.member)?;
        let blocks = self.view.storage.block.iter();
        Ok(blocks
            .flat_map(|block| Buffers::of(block).ranges(self.view.range()))
            .collect())
    }
}

pub(crate) fn gpu(member: &Member) -> Result<&Gpu> {
    let device = member
        .device
        .as_deref()
        .and_then(|device| (device as &dyn Any).downcast_ref());
    device.ok_or_else(|| member.blame(Error::invalid("it is not a wgpu device")))
}

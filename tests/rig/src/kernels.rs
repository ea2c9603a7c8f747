//! Follows shaders and descriptors, to know which bytes each dispatch reads and writes.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::sync::Arc;

use ash::vk::{self, AllocationCallbacks, CommandBuffer, DescriptorType};

use crate::abi::{array, hooks, status};
use crate::device::Device;
use crate::memory::Region;
use crate::record::{Command, record};

/// What a shader does with one binding.
#[derive(Clone, Copy, Default)]
struct Use {
    set: u32,
    binding: u32,
    reads: bool,
    writes: bool,
}

/// A set's buffers, by binding and array element, and whether their offsets are dynamic.
type Set = BTreeMap<(u32, u32), (vk::DescriptorBufferInfo, bool)>;

/// Entries for dead handles stay until the handle is reused, as it soon is.
#[derive(Default)]
pub(crate) struct Kernels {
    modules: HashMap<vk::ShaderModule, Arc<[Use]>>,
    pipelines: HashMap<vk::Pipeline, Arc<[Use]>>,
    sets: HashMap<vk::DescriptorSet, Set>,
}

/// The state of a command buffer that a dispatch needs.
#[derive(Clone, Default)]
pub(crate) struct Bindings {
    pub(crate) pipeline: vk::Pipeline,
    /// By set number, with their dynamic offsets.
    pub(crate) sets: BTreeMap<u32, (vk::PipelineLayout, vk::DescriptorSet, Vec<u32>)>,
    /// Words, by offset.
    pub(crate) constants: BTreeMap<u32, (vk::PipelineLayout, vk::ShaderStageFlags, [u8; 4])>,
}

#[derive(Clone)]
pub(crate) struct Dispatch {
    pub(crate) bindings: Bindings,
    pub(crate) workgroups: [u32; 3],
    pub(crate) reads: Vec<Region>,
    pub(crate) writes: Vec<Region>,
}

/// Traces each load and store in SPIR-V to its variable. Declarations would not do: WGSL has no
/// write-only buffer, and overwriting another queue's data needs no ownership.
fn uses(code: &[u32]) -> Arc<[Use]> {
    const LOAD: u32 = 61;
    const STORE: u32 = 62;
    const ACCESS_CHAIN: u32 = 65;
    const IN_BOUNDS_ACCESS_CHAIN: u32 = 66;
    const DECORATE: u32 = 71;
    const ATOMIC_LOAD: u32 = 227;
    const ATOMIC_STORE: u32 = 228;
    const ATOMIC_EXCHANGE: u32 = 229;
    const ATOMIC_XOR: u32 = 242;
    const BINDING: u32 = 33;
    const DESCRIPTOR_SET: u32 = 34;
    let (mut variables, mut roots) = (HashMap::<u32, Use>::new(), HashMap::new());
    let mut rest = &code[5..];
    while let Some(first) = rest.first() {
        let operands;
        (operands, rest) = rest[1..].split_at((first >> 16) as usize - 1);
        let root = |pointer| roots.get(&pointer).copied().unwrap_or(pointer);
        let mut access = |pointer, reads, writes| {
            if let Some(variable) = variables.get_mut(&root(pointer)) {
                variable.reads |= reads;
                variable.writes |= writes;
            }
        };
        match (first & 0xffff, operands) {
            (LOAD | ATOMIC_LOAD, &[_, _, pointer, ..]) => access(pointer, true, false),
            (STORE | ATOMIC_STORE, &[pointer, ..]) => access(pointer, false, true),
            (ATOMIC_EXCHANGE..=ATOMIC_XOR, &[_, _, pointer, ..]) => access(pointer, true, true),
            (ACCESS_CHAIN | IN_BOUNDS_ACCESS_CHAIN, &[_, id, base, ..]) => {
                roots.insert(id, root(base));
            }
            (DECORATE, &[id, BINDING, binding]) => {
                variables.entry(id).or_default().binding = binding
            }
            (DECORATE, &[id, DESCRIPTOR_SET, set]) => variables.entry(id).or_default().set = set,
            _ => {}
        }
    }
    variables.into_values().collect()
}

hooks! {
    PFN_vkCreateShaderModule => create_module,
    PFN_vkCreateComputePipelines => create_pipelines,
    PFN_vkAllocateDescriptorSets => allocate_sets,
    PFN_vkUpdateDescriptorSets => update_sets,
    PFN_vkCmdBindPipeline => bind_pipeline,
    PFN_vkCmdBindDescriptorSets => bind_sets,
    PFN_vkCmdPushConstants => push_constants,
    PFN_vkCmdDispatch => dispatch,
}

unsafe extern "system" fn create_module(
    device: vk::Device,
    info: *const vk::ShaderModuleCreateInfo<'_>,
    allocator: *const AllocationCallbacks<'_>,
    out: *mut vk::ShaderModule,
) -> vk::Result {
    let (device, info) = (Device::of(device), &*info);
    status(|| {
        *out = device
            .below
            .create_shader_module(info, allocator.as_ref())?;
        let uses = uses(array(info.p_code, info.code_size as u32 / 4));
        device.objects.lock().kernels.modules.insert(*out, uses);
        Ok(())
    })
}

unsafe extern "system" fn create_pipelines(
    device: vk::Device,
    cache: vk::PipelineCache,
    count: u32,
    infos: *const vk::ComputePipelineCreateInfo<'_>,
    allocator: *const AllocationCallbacks<'_>,
    out: *mut vk::Pipeline,
) -> vk::Result {
    let known = Device::of(device);
    let create = known.below.fp_v1_0().create_compute_pipelines;
    let result = create(device, cache, count, infos, allocator, out);
    let kernels = &mut known.objects.lock().kernels;
    for (info, &pipeline) in array(infos, count).iter().zip(array(out, count)) {
        kernels
            .pipelines
            .insert(pipeline, kernels.modules[&info.stage.module].clone());
    }
    result
}

unsafe extern "system" fn allocate_sets(
    device: vk::Device,
    info: *const vk::DescriptorSetAllocateInfo<'_>,
    out: *mut vk::DescriptorSet,
) -> vk::Result {
    let device = Device::of(device);
    status(|| {
        for (index, set) in device
            .below
            .allocate_descriptor_sets(&*info)?
            .into_iter()
            .enumerate()
        {
            device
                .objects
                .lock()
                .kernels
                .sets
                .insert(set, BTreeMap::new());
            *out.add(index) = set;
        }
        Ok(())
    })
}

unsafe extern "system" fn update_sets(
    device: vk::Device,
    write_count: u32,
    writes: *const vk::WriteDescriptorSet<'_>,
    copy_count: u32,
    copies: *const vk::CopyDescriptorSet<'_>,
) {
    let (device, writes) = (Device::of(device), array(writes, write_count));
    device
        .below
        .update_descriptor_sets(writes, array(copies, copy_count));
    if copy_count > 0 {
        device.report("the rig does not follow copies of descriptors");
    }
    let sets = &mut device.objects.lock().kernels.sets;
    for write in writes {
        let is_dynamic = match write.descriptor_type {
            DescriptorType::STORAGE_BUFFER | DescriptorType::UNIFORM_BUFFER => false,
            DescriptorType::STORAGE_BUFFER_DYNAMIC | DescriptorType::UNIFORM_BUFFER_DYNAMIC => true,
            _ => continue,
        };
        let set = sets.entry(write.dst_set).or_default();
        for (element, &info) in
            (write.dst_array_element..).zip(array(write.p_buffer_info, write.descriptor_count))
        {
            set.insert((write.dst_binding, element), (info, is_dynamic));
        }
    }
}

unsafe extern "system" fn bind_pipeline(
    handle: CommandBuffer,
    _: vk::PipelineBindPoint,
    pipeline: vk::Pipeline,
) {
    Device::of(handle)
        .objects
        .lock()
        .recording(handle)
        .bindings
        .pipeline = pipeline;
}

unsafe extern "system" fn bind_sets(
    handle: CommandBuffer,
    _: vk::PipelineBindPoint,
    layout: vk::PipelineLayout,
    first: u32,
    count: u32,
    sets: *const vk::DescriptorSet,
    offset_count: u32,
    offsets: *const u32,
) {
    let device = Device::of(handle);
    let mut objects = device.objects.lock();
    let mut offsets = array(offsets, offset_count).iter().copied();
    for (number, &set) in (first..).zip(array(sets, count)) {
        let dynamic = objects.kernels.sets[&set]
            .values()
            .filter(|(_, is_dynamic)| *is_dynamic)
            .count();
        let bound = (layout, set, offsets.by_ref().take(dynamic).collect());
        objects
            .recording(handle)
            .bindings
            .sets
            .insert(number, bound);
    }
}

unsafe extern "system" fn push_constants(
    handle: CommandBuffer,
    layout: vk::PipelineLayout,
    stages: vk::ShaderStageFlags,
    offset_bytes: u32,
    bytes: u32,
    data: *const c_void,
) {
    let device = Device::of(handle);
    let words = array(data.cast::<[u8; 4]>(), bytes / 4)
        .iter()
        .map(|&word| (layout, stages, word));
    let mut objects = device.objects.lock();
    objects
        .recording(handle)
        .bindings
        .constants
        .extend((offset_bytes..).step_by(4).zip(words));
}

unsafe extern "system" fn dispatch(handle: CommandBuffer, x: u32, y: u32, z: u32) {
    record(handle, |objects| {
        let mut bindings = objects.recordings[&handle].bindings.clone();
        let uses = &objects.kernels.pipelines[&bindings.pipeline];
        // A set that is left over from another pipeline may not fit this one's layout.
        bindings
            .sets
            .retain(|&number, _| uses.iter().any(|used| used.set == number));
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        for (&number, (_, set, offsets)) in &bindings.sets {
            let mut offsets = offsets.iter();
            for (&(binding, _), &(info, is_dynamic)) in &objects.kernels.sets[set] {
                let moved = is_dynamic
                    .then(|| offsets.next())
                    .flatten()
                    .map_or(0, |&by| by.into());
                for used in uses
                    .iter()
                    .filter(|used| (used.set, used.binding) == (number, binding))
                {
                    let region = || objects.region(info.buffer, info.offset + moved, info.range);
                    reads.extend(used.reads.then(region));
                    writes.extend(used.writes.then(region));
                }
            }
        }
        Command::Dispatch(Dispatch {
            workgroups: [x, y, z],
            bindings,
            reads,
            writes,
        })
    });
}

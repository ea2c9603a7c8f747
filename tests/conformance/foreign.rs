//! wgpu objects that are not the rank's own. Their handles are numbers within an instance, so one
//! of another instance can pass for one of the group's.

use std::sync::{Arc, mpsc};

use allfold::ErrorKind::{Config, Invalid};
use allfold::wgpu30::{BuilderExt, RankExt, wgpu};
use allfold::{Builder, Group, Op, Result};
use wgpu::BufferUsages as Usage;

use crate::harness::Driver::*;
use crate::harness::buffers::expect_all;
use crate::harness::gpu::{self, COPYABLE};
use crate::harness::{expect_error, needs_wgpu, on};

/// A device on the adapter of `builder`, from an instance that has made nothing else.
fn stranger(builder: &Builder) -> Result<(wgpu::Instance, wgpu::Device, wgpu::Queue)> {
    let wanted = gpu::adapter(builder)?.get_info();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wanted.backend.into(),
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let all = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    let adapter = all.iter().find(|it| it.get_info().name == wanted.name);
    let (device, queue) = allfold::wgpu30::open(adapter.unwrap(), &Default::default())?;
    Ok((instance, device, queue))
}

#[test]
fn d2_a_buffer_of_another_instance_is_refused_though_one_of_the_devices_has_its_number() {
    if needs_wgpu() {
        return;
    }
    on(&[Lavapipe], |builder| {
        let (instance, device, queue) = stranger(&builder)?;
        let (errors, heard) = mpsc::channel();
        device.on_uncaptured_error(Arc::new(move |e| drop(errors.send(e.to_string()))));
        let group = Group::builder().instance(instance).adopt(device, queue);
        let group = group.build()?;
        let rank = &group.ranks()[0];
        let many = |device| Vec::from_iter((0..64).map(|_| gpu::buffer(device, 16, COPYABLE)));
        let (own, (_instance, other, _queue)) = (many(rank.device()?), stranger(&builder)?);
        let foreign = many(&other);
        let twin = foreign.iter().find(|buffer| own.contains(buffer)).unwrap();
        // With wgpu's default handler, which panics, and then with one of the program's.
        for _ in 0..2 {
            let words = ["rank 0", "another wgpu::Instance"];
            expect_error(rank.wrap::<u32>(twin, ..), Invalid, &words);
            other.on_uncaptured_error(Arc::new(drop));
        }
        for buffer in &foreign {
            expect_error(rank.wrap::<u32>(buffer, ..), Invalid, &["rank's device"]);
        }
        let x = rank.wrap::<u32>(&own[0], ..)?;
        x.write(&[7; 4])?;
        rank.all_reduce(&x, Op::Sum)?;
        assert_eq!(Vec::from_iter(heard.try_iter()), [""; 0]);
        expect_all(&[x], &[7; 4])
    });
}

#[test]
fn a_buffer_of_a_lost_device_is_not_taken_for_another_instances() {
    if needs_wgpu() {
        return;
    }
    on(&[Lavapipe], |builder| {
        let group = builder.build()?;
        let (rank, device) = (&group.ranks()[0], group.ranks()[0].device()?);
        let plain = gpu::buffer(device, 16, COPYABLE);
        device.destroy();
        expect_error(rank.wrap::<u32>(&plain, ..), Invalid, &["device was lost"]);
        Ok(())
    });
}

#[test]
fn d2_the_queue_of_another_device_is_refused_on_any_api() {
    on(&[Gl], |builder| {
        let adapter = gpu::adapter(&builder)?;
        let open = || allfold::wgpu30::open(&adapter, &Default::default());
        let ((device, queue), (_other, other_queue)) = (open()?, open()?);
        let result = builder.clone().adopt(device.clone(), other_queue).build();
        expect_error(result, Config, &["queue", "another device"]);
        builder.adopt(device, queue).build()?.barrier().map(drop)
    });
}

#[test]
fn wrap_refuses_a_buffer_whose_map_is_pending_or_partial_and_leaves_the_map_alone() {
    if needs_wgpu() {
        return;
    }
    on(&[Lavapipe], |builder| {
        let builder = builder.descriptor(|_| wgpu::DeviceDescriptor {
            required_features: wgpu::Features::MAPPABLE_PRIMARY_BUFFERS,
            ..Default::default()
        });
        let group = builder.build()?;
        let (rank, device) = (&group.ranks()[0], group.ranks()[0].device()?);
        let plain = gpu::buffer(device, 32, COPYABLE | Usage::MAP_READ);
        // Otherwise wgpu zeroes it on the queue, with no barrier to the host, which the rig reports.
        plain.map_async(wgpu::MapMode::Read, .., |it| it.unwrap());
        device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        plain.unmap();
        let (sender, mapped) = mpsc::channel();
        plain.map_async(wgpu::MapMode::Read, 16.., move |it| {
            sender.send(it).unwrap()
        });
        expect_error(rank.wrap::<u32>(&plain, ..), Invalid, &["mapped"]);
        device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        mapped.recv().unwrap().unwrap();
        expect_error(rank.wrap::<u32>(&plain, ..), Invalid, &["mapped"]);
        assert_eq!(*plain.get_mapped_range(16..).unwrap(), [0; 16]);
        plain.unmap();
        expect_all(&[rank.wrap::<u32>(&plain, ..)?], &[0; 8])
    });
}

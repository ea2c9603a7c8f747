//! Planted mistakes that the rig must catch, each beside the right way, which it must pass.

use std::panic::catch_unwind;

use allfold::wgpu30::{RankExt, wgpu};
use ash::vk::{AccessFlags as Access, PipelineStageFlags as Stage};
use ash::vk::{QUEUE_FAMILY_EXTERNAL as EXTERNAL, QUEUE_FAMILY_FOREIGN_EXT as FOREIGN};

use super::raw::Step::{Barrier, Copy, Fill, PartToHost, Pass};
use super::raw::{BYTES, COMPUTE, Card, GENERAL, Pages, Source, TO_HOST, TRANSFER};
use crate::harness::rig::{Rig, on_rig};
use crate::harness::{gpu, layer};

pub(super) const NO_BARRIER: Option<&str> = Some("no barrier from that write to HOST_READ");
pub(super) const NO_RELEASE: Option<&str> = Some("never released");
pub(super) const NO_ACQUIRE: Option<&str> = Some("no matching acquire");

#[track_caller]
pub(super) fn expect(rig: &Rig, violation: Option<&str>, case: usize) {
    let found = rig.take_violations();
    let is_right = match violation {
        Some(words) => found.len() == 1 && found[0].contains(words),
        None => found.is_empty(),
    };
    assert!(
        is_right,
        "case {case}: {violation:?} was due, not {found:#?}"
    );
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_write_to_host_memory_needs_a_barrier_to_the_host() {
    on_rig("nvidia", |rig, _| {
        let mut pages = Box::new(Pages([0; _]));
        let card = Card::open(rig, 0);
        let (transfer, write, read) = (
            Stage::TRANSFER,
            Access::TRANSFER_WRITE,
            Access::TRANSFER_READ,
        );
        let to_host = |stage, access| Barrier(stage, access, Stage::HOST, Access::HOST_READ);
        for source in [Source::Cached, Source::Pages(&raw mut *pages)] {
            let host = card.buffer(source);
            let fill = Fill(host, 7);
            let cases = [
                (vec![fill, TO_HOST], None),
                (vec![fill, PartToHost(host, BYTES)], None),
                (
                    vec![
                        fill,
                        Barrier(transfer, write, transfer, read),
                        to_host(transfer, read),
                    ],
                    None,
                ),
                (vec![fill], NO_BARRIER),
                (vec![Copy(card.buffer(Source::Local), host)], NO_BARRIER),
                (vec![TO_HOST, fill], NO_BARRIER),
                (vec![fill, PartToHost(host, BYTES - 4)], NO_BARRIER),
                (vec![fill, to_host(transfer, read)], NO_BARRIER),
                (
                    vec![fill, to_host(Stage::BOTTOM_OF_PIPE, Access::NONE)],
                    NO_BARRIER,
                ),
                (
                    vec![
                        fill,
                        Barrier(transfer, write, Stage::ALL_COMMANDS, Access::MEMORY_READ),
                    ],
                    NO_BARRIER,
                ),
            ];
            for (case, (steps, violation)) in cases.into_iter().enumerate() {
                card.run(TRANSFER, &[], &steps);
                expect(rig, violation, case);
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_kernels_write_needs_that_barrier_and_its_read_does_not() {
    const COPY_ONE: &str = "
        @group(0) @binding(0) var<storage, read_write> input: array<u32>;
        @group(0) @binding(1) var<storage, read_write> output: array<u32>;
        @compute @workgroup_size(1) fn main() { output[0] = input[0]; }";
    on_rig("radv", |rig, builder| {
        let builder =
            allfold::wgpu30::BuilderExt::descriptor(builder, |_| wgpu::DeviceDescriptor {
                required_features: wgpu::Features::MAPPABLE_PRIMARY_BUFFERS,
                ..Default::default()
            });
        let group = builder.build()?;
        let (device, queue) = (group.ranks()[0].device()?, group.ranks()[0].queue()?);
        let kernel = gpu::compile(device, COPY_ONE);
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::MAP_READ;
        // Mapped at creation, so that wgpu has no zeros of its own to write.
        let host = wgpu::BufferDescriptor {
            label: Some("on the host"),
            size: 256,
            usage: usage | wgpu::BufferUsages::MAP_WRITE,
            mapped_at_creation: true,
        };
        let (host, local) = (
            device.create_buffer(&host),
            gpu::buffer(device, 256, wgpu::BufferUsages::STORAGE),
        );
        host.unmap();
        let cases = [
            ([&host, &local], None),
            ([&local, &host], Some("0..256 of buffer \"on the host\"")),
        ];
        for (case, (buffers, violation)) in cases.into_iter().enumerate() {
            queue.submit([gpu::dispatch(
                device,
                &kernel,
                &buffers.map(|b| b.as_entire_binding()),
                1,
            )]);
            group.barrier()?;
            expect(rig, violation, case);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn an_exclusive_buffer_passes_between_families_by_release_and_acquire() {
    on_rig("nvidia", |rig, _| {
        let card = Card::open(rig, 0);
        let cases = [
            (Source::Local, Some(TRANSFER), true, None),
            (Source::Concurrent, None, false, None),
            (Source::Local, None, false, NO_RELEASE),
            (Source::Local, Some(TRANSFER), false, NO_ACQUIRE),
            (Source::Local, Some(COMPUTE), false, NO_ACQUIRE),
        ];
        for (case, (source, released_to, acquires, violation)) in cases.into_iter().enumerate() {
            let buffer = card.buffer(source);
            let mut steps = vec![Fill(buffer, 7)];
            steps.extend(released_to.map(|to| Pass(buffer, GENERAL, to)));
            let written = card.submit(GENERAL, &[], &steps);
            let acquire = Vec::from_iter(acquires.then_some(Pass(buffer, GENERAL, TRANSFER)));
            assert_eq!(card.fetch(TRANSFER, &[written], &acquire, buffer), 7);
            expect(rig, violation, case);
        }
        // Overwriting takes the buffer over.
        let buffer = card.buffer(Source::Local);
        let written = card.submit(GENERAL, &[], &[Fill(buffer, 7)]);
        let overwritten = card.submit(TRANSFER, &[written], &[Fill(buffer, 8)]);
        assert_eq!(card.fetch(TRANSFER, &[overwritten], &[], buffer), 8);
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn memory_passes_between_devices_as_external_and_between_cards_as_foreign() {
    on_rig("nvidia,radv", |rig, _| {
        let cases = [
            (0, Some(EXTERNAL), Some(EXTERNAL), None),
            (1, Some(FOREIGN), Some(FOREIGN), None),
            (0, None, Some(EXTERNAL), NO_RELEASE),
            (0, Some(EXTERNAL), None, NO_ACQUIRE),
            (1, None, None, NO_RELEASE),
            (1, Some(EXTERNAL), Some(FOREIGN), NO_ACQUIRE),
            (1, Some(FOREIGN), Some(EXTERNAL), NO_ACQUIRE),
        ];
        for (case, (reader, release, acquire, violation)) in cases.into_iter().enumerate() {
            let mut pages = Box::new(Pages([0; _]));
            let cards = [0, reader].map(|card| Card::open(rig, card));
            let [given, taken] = cards
                .each_ref()
                .map(|card| card.buffer(Source::Pages(&raw mut *pages)));
            let mut steps = vec![Fill(given, 7), TO_HOST];
            steps.extend(release.map(|to| Pass(given, TRANSFER, to)));
            cards[0].run(TRANSFER, &[], &steps);
            let acquire = Vec::from_iter(acquire.map(|from| Pass(taken, from, GENERAL)));
            assert_eq!(cards[1].fetch(GENERAL, &[], &acquire, taken), 7);
            expect(rig, violation, case);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn the_validation_layer_sees_a_missing_wait_between_the_rigs_queues() {
    on_rig("nvidia", |rig, _| {
        let card = Card::open(rig, 0);
        for has_wait in [true, false] {
            let buffer = card.buffer(Source::Concurrent);
            let messages = layer::messages_of(|| {
                let written = card.submit(COMPUTE, &[], &[Fill(buffer, 7)]);
                card.fetch(TRANSFER, &[written][..usize::from(has_wait)], &[], buffer);
            });
            let is_race = |text: &String| text.contains("SYNC-HAZARD");
            assert_eq!(messages.iter().any(is_race), !has_wait, "{messages:#?}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_violation_fails_its_test_unless_the_checks_are_off() {
    let plant = |machine| {
        on_rig(machine, |rig, _| {
            let card = Card::open(rig, 0);
            card.run(GENERAL, &[], &[Fill(card.buffer(Source::Cached), 7)]);
            Ok(())
        });
    };
    plant("intel checks=off");
    let panic = catch_unwind(|| plant("intel")).unwrap_err();
    assert!(
        panic
            .downcast_ref::<String>()
            .unwrap()
            .contains("the rig found 1 violations")
    );
}

//! What the rig's cards are, what they share, and their faults.
#![expect(unsafe_code, reason = "drives the rig with no wgpu in between")]

use std::collections::HashSet;
use std::os::fd::{FromRawFd, OwnedFd};

use ash::vk::{self, QUEUE_FAMILY_EXTERNAL as EXTERNAL, QueueFlags};

use super::raw::Step::{Fill, Pass};
use super::raw::{Card, GENERAL, Pages, Source, TO_HOST, TRANSFER, physical};
use crate::harness::layer;
use crate::harness::rig::on_rig;

pub(super) const REFUSED: vk::Result = vk::Result::ERROR_INVALID_EXTERNAL_HANDLE;

#[test]
#[ignore = "needs tests/rig/run"]
fn each_card_has_its_own_identity_and_its_profiles_families() {
    on_rig("nvidia,nvidia,radv,intel", |rig, _| {
        let (mut devices, mut drivers, mut families) = (HashSet::new(), Vec::new(), Vec::new());
        for card in 0..rig.cards {
            let (instance, physical) = physical(rig, card);
            let mut ids = vk::PhysicalDeviceIDProperties::default();
            let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
            // SAFETY: `physical` belongs to `instance`.
            let offered = unsafe {
                instance.get_physical_device_properties2(physical, &mut chain);
                instance.get_physical_device_queue_family_properties(physical)
            };
            assert!(devices.insert(ids.device_uuid));
            drivers.push(ids.driver_uuid);
            families.push(Vec::from_iter(offered.iter().map(|f| f.queue_flags)));
        }
        assert!(drivers[0] == drivers[1] && drivers[1] != drivers[2]);
        let transfer = QueueFlags::TRANSFER;
        let compute = transfer | QueueFlags::COMPUTE;
        let general = compute | QueueFlags::GRAPHICS;
        assert_eq!(families[1], [general, transfer, compute]);
        assert_eq!(families[2], [general, compute]);
        assert_eq!(families[3], [general]);
        Ok(())
    });
}

/// Below the rig, the validation layer would see only lavapipe's memory, which can all be mapped.
#[test]
#[ignore = "needs tests/rig/run"]
fn local_memory_cannot_be_mapped_and_the_validation_layer_above_says_so() {
    on_rig("nvidia", |rig, _| {
        let card = Card::open(rig, 0);
        let local = card.buffer(Source::Local);
        let messages = layer::messages_of(|| assert!(card.read(local).is_err()));
        let is_it = |text: &String| text.contains("VUID-vkMapMemory-memory-00682");
        assert!(messages.iter().any(is_it), "{messages:#?}");
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn memory_and_timelines_import_into_the_same_card_only() {
    on_rig("nvidia,nvidia", |rig, _| {
        let [giver, taker, twin] = [0, 0, 1].map(|card| Card::open(rig, card));
        let (exported, written) = (giver.buffer(Source::Exportable), giver.point());
        let timeline_fd = giver.export_point(written);
        let import = |card: &Card| card.import_point(timeline_fd);
        let memory_fd = giver.export(exported);
        let _expected = layer::messages_of(|| {
            assert_eq!(twin.try_buffer(Source::Fd(memory_fd)).err(), Some(REFUSED));
            assert_eq!(import(&twin), Err(REFUSED));
        });
        let (imported, arrived) = (taker.buffer(Source::Fd(memory_fd)), import(&taker).unwrap());

        let waiting = taker.submit(TRANSFER, &[arrived], &[]);
        assert_eq!(
            taker.wait_for(waiting, 20_000_000),
            Err(vk::Result::TIMEOUT)
        );
        giver.run(
            GENERAL,
            &[],
            &[Fill(exported, 7), Pass(exported, GENERAL, EXTERNAL)],
        );
        giver.signal(written);
        assert_eq!(
            taker.fetch(
                TRANSFER,
                &[],
                &[Pass(imported, EXTERNAL, TRANSFER)],
                imported
            ),
            7
        );
        for name in [
            "exported memory",
            "imported memory",
            "exported timelines",
            "imported timelines",
        ] {
            assert_eq!([rig.count(0, name), rig.count(1, name)], [1, 0], "{name}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn imports_work_or_are_refused_or_reach_no_one() {
    on_rig("intel", |rig, _| {
        for (setting, expected) in [
            ("works", Ok(7)),
            ("refused", Err(REFUSED)),
            ("zeros", Ok(0)),
        ] {
            rig.set(&format!("host-import={setting} opaque-fd={setting}"));
            let mut pages = Box::new(Pages([7; _]));
            let [giver, taker] = [0, 0].map(|card| Card::open(rig, card));
            let imported = taker.try_buffer(Source::Pages(&raw mut *pages));
            assert_eq!(
                imported.map(|buffer| taker.fetch(GENERAL, &[], &[], buffer)),
                expected
            );

            let exported = giver.buffer(Source::Exportable);
            giver.run(
                GENERAL,
                &[],
                &[Fill(exported, 7), Pass(exported, GENERAL, EXTERNAL)],
            );
            let fd = giver.export(exported);
            // SAFETY: a failed import leaves the descriptor ours.
            let imported = taker
                .try_buffer(Source::Fd(fd))
                .inspect_err(|_| drop(unsafe { OwnedFd::from_raw_fd(fd) }));
            let fetch =
                |buffer| taker.fetch(GENERAL, &[], &[Pass(buffer, EXTERNAL, GENERAL)], buffer);
            assert_eq!(imported.map(fetch), expected);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn only_the_chosen_allocation_fails_and_the_rest_count_as_live() {
    on_rig("radv", |rig, _| {
        let card = Card::open(rig, 0);
        // Each buffer is two allocations: its memory, and itself.
        rig.set("fail-allocation=3");
        let errors = [(); 3].map(|()| card.try_buffer(Source::Local).err());
        assert_eq!(
            errors,
            [None, Some(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY), None]
        );
        assert_eq!(rig.count(0, "failed allocations"), 1);
        assert_eq!(rig.count(0, "live bytes"), 2 * super::raw::BYTES);
        assert_eq!(
            rig.leaks(),
            [
                "1 live devices on card 0",
                "2 live memory on card 0",
                "2 live objects on card 0"
            ]
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_lost_card_drops_its_work_and_fails_its_waits_while_the_others_go_on() {
    on_rig("nvidia,radv 0.lose-at-batch=2", |rig, _| {
        let [card, sibling, other] = [0, 0, 1].map(|card| Card::open(rig, card));
        let (host, never) = (card.buffer(Source::Cached), sibling.point());
        card.run(TRANSFER, &[], &[Fill(host, 1), TO_HOST]);
        let dropped = card.submit(TRANSFER, &[], &[Fill(host, 2), TO_HOST]);
        assert_eq!(card.wait(dropped), Err(vk::Result::ERROR_DEVICE_LOST));
        assert_eq!(sibling.wait(never), Err(vk::Result::ERROR_DEVICE_LOST));
        assert_eq!(card.read(host), Ok(1));
        other.run(GENERAL, &[], &[]);
        Ok(())
    });
}

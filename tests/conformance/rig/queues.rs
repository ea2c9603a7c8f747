//! The rig's queues: their independence, their pace and their clocks.
#![expect(unsafe_code, reason = "drives the rig with no wgpu in between")]

use std::time::{Duration, Instant};

use ash::vk;

use super::raw::Step::{Copy, Fill, Stamp};
use super::raw::{BYTES, COMPUTE, Card, GENERAL, Source, TO_HOST, TRANSFER};
use crate::harness::rig::on_rig;

#[test]
#[ignore = "needs tests/rig/run"]
fn a_queue_that_waits_holds_up_no_other() {
    on_rig("nvidia", |rig, _| {
        let card = Card::open(rig, 0);
        let (local, host) = (card.buffer(Source::Concurrent), card.buffer(Source::Cached));
        let gate = card.point();
        let filled = card.submit(COMPUTE, &[gate], &[Fill(local, 7)]);
        let copied = card.submit(TRANSFER, &[filled], &[Copy(local, host), TO_HOST]);
        card.run(GENERAL, &[], &[]);
        assert_eq!(card.wait_for(copied, 20_000_000), Err(vk::Result::TIMEOUT));
        let batches = || {
            ["general", "compute", "transfer"].map(|name| rig.count(0, &format!("{name} batches")))
        };
        assert_eq!((batches(), card.read(host)), ([1, 0, 0], Ok(0)));
        card.signal(gate);
        card.wait(copied).unwrap();
        assert_eq!((batches(), card.read(host)), ([1, 1, 1], Ok(7)));
        let bytes = ["general bytes", "transfer bytes", "bus bytes"].map(|name| rig.count(0, name));
        assert_eq!(bytes, [0, BYTES, BYTES]);
        Ok(())
    });
}

fn timestamps(card: &Card, count: u32) -> (vk::QueryPool, impl Fn() -> Vec<u64>) {
    let info = vk::QueryPoolCreateInfo::default()
        .query_type(vk::QueryType::TIMESTAMP)
        .query_count(count);
    // SAFETY: the pool is this device's, and lives as long.
    unsafe {
        let pool = card.device.create_query_pool(&info, None).unwrap();
        card.at_drop(move |device| device.destroy_query_pool(pool, None));
        card.device.reset_query_pool(pool, 0, count);
        let read = move || {
            let mut stamps = vec![0; count as usize];
            let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
            card.device
                .get_query_pool_results(pool, 0, &mut stamps, flags)
                .unwrap();
            stamps
        };
        (pool, read)
    }
}

#[test]
#[ignore = "needs tests/rig/run"]
fn with_delays_either_of_two_queues_can_be_first() {
    on_rig("nvidia delay-us=40000 seed=1", |rig, _| {
        let card = Card::open(rig, 0);
        let mut lead_ns = Vec::new();
        for _ in 0..16 {
            let ((pool, read), gate) = (timestamps(&card, 2), card.point());
            card.submit(COMPUTE, &[gate], &[Stamp(pool, 0)]);
            card.submit(TRANSFER, &[gate], &[Stamp(pool, 1)]);
            card.signal(gate);
            let stamps = read();
            lead_ns.push(stamps[1].wrapping_sub(stamps[0]) as i64);
        }
        let far_ns = 10_000_000;
        assert!(
            lead_ns.iter().any(|&ns| ns > far_ns) && lead_ns.iter().any(|&ns| ns < -far_ns),
            "{lead_ns:?}"
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn the_bus_paces_copies_and_queues_share_each_direction() {
    on_rig("nvidia bus-mb-per-s=1", |rig, _| {
        let (card, each) = (Card::open(rig, 0), Duration::from_micros(BYTES));
        let (pool, read) = timestamps(&card, 2);
        let upload = || Copy(card.buffer(Source::Cached), card.buffer(Source::Local));
        let (first, second, start) = (upload(), upload(), Instant::now());
        let done = card.submit(TRANSFER, &[], &[Stamp(pool, 0), first, Stamp(pool, 1)]);
        card.run(COMPUTE, &[], &[second]);
        card.wait(done).unwrap();
        assert!(start.elapsed() >= 2 * each);
        assert!(Duration::from_nanos(read()[1] - read()[0]) >= each);
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn timestamps_have_their_valid_bits_and_agree_with_calibration() {
    on_rig("intel,intel 0.timestamp-bits=36", |rig, _| {
        for (index, bits) in [(0, 36), (1, 64)] {
            let (instance, physical) = super::raw::physical(rig, index);
            // SAFETY: `physical` belongs to `instance`.
            let families =
                unsafe { instance.get_physical_device_queue_family_properties(physical) };
            assert_eq!(families[0].timestamp_valid_bits, bits);
            let card = Card::open(rig, index);
            let clock = ash::ext::calibrated_timestamps::Device::new(&instance, &card.device);
            let domain = [
                vk::CalibratedTimestampInfoEXT::default().time_domain(vk::TimeDomainEXT::DEVICE)
            ];
            let now = || {
                // SAFETY: the device has the extension.
                unsafe { clock.get_calibrated_timestamps(&domain) }
                    .unwrap()
                    .0[0]
            };
            let ((pool, read), before) = (timestamps(&card, 1), now());
            card.run(GENERAL, &[], &[Stamp(pool, 0)]);
            let (stamp, after, mask) = (read()[0], now(), u64::MAX >> (64 - bits));
            assert_eq!(stamp >> 36 == 0, bits == 36);
            assert!(stamp.wrapping_sub(before) & mask <= after.wrapping_sub(before) & mask);
        }
        Ok(())
    });
}

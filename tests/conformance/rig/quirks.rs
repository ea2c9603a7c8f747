//! What real drivers can't bear: calls from two threads at once, imported pages, full heaps and
//! long submits.

use std::time::{Duration, Instant};

use allfold::wgpu30::{RankExt, wgpu};
use allfold::{Builder, Engine, ErrorKind, Op, Rank, Result};

use crate::harness::buffers::{expect_all, upload};
use crate::harness::expect_error;
use crate::harness::rig::{Rig, on_rig};

const MIB: usize = 1 << 20;

#[expect(unsafe_code, reason = "the rig has no surfaces")]
fn resize_a_window(device: &wgpu::Device) {
    // SAFETY: this is the call that wgpu makes to configure or drop a surface, through the same
    // table of functions, and with no lock of its own.
    unsafe {
        let hal = device.as_hal::<wgpu::hal::api::Vulkan>().unwrap();
        hal.raw_device().device_wait_idle().unwrap();
    }
}

/// Calls `work` on rank 0 for as long as a started call with many copies is pending.
fn beside_a_call(rig: &Rig, builder: Builder, work: impl Fn(&Rank) -> Result<()>) -> Result<()> {
    let group = builder.engine(Engine::Host).chunk_bytes(MIB / 16).build()?;
    let buffers = upload(&group, |rank| vec![rank as u32 + 1; MIB / 2])?;
    let copied = || rig.count(0, "transfer bytes") + rig.count(0, "compute bytes");
    let before = copied();
    rig.set("0.dwell-us=1000");
    let call = group.start().all_reduce(&buffers, Op::Sum)?;
    while !call.is_done() {
        work(&group.ranks()[0])?;
    }
    call.wait()?;
    rig.set("dwell-us=0");
    // The call kept its copy queues.
    assert_eq!(copied() - before, 4 * MIB as u64);
    expect_all(&buffers, &vec![3; MIB / 2])
}

#[test]
#[ignore = "needs tests/rig/run"]
fn h7_the_user_may_submit_while_a_copy_queue_does() {
    on_rig("nvidia,nvidia", |rig, builder| {
        beside_a_call(rig, builder, |rank| {
            rank.queue()?.submit([]);
            Ok(())
        })
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn h7_a_window_may_be_resized_while_a_call_is_pending() {
    for machine in ["nvidia,nvidia", "radv,radv"] {
        on_rig(machine, |rig, builder| {
            beside_a_call(rig, builder, |rank| rank.device().map(resize_a_window))
        });
    }
}

#[test]
#[ignore = "needs tests/rig/run"]
fn h7_a_queue_may_be_dropped_while_a_window_is() {
    on_rig("intel", |rig, builder| {
        let group = builder.build()?;
        let rank = &group.ranks()[0];
        let (device, queue) = (rank.device()?.clone(), rank.queue()?.clone());
        drop(group);
        rig.set("dwell-us=300000");
        std::thread::scope(|scope| {
            scope.spawn(|| resize_a_window(&device));
            std::thread::sleep(Duration::from_millis(100));
            drop(queue);
        });
        rig.set("dwell-us=0");
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r1_buffers_are_imported_pages_on_an_integrated_gpu_but_not_on_amds() {
    on_rig("radv,intel kind=integrated", |rig, builder| {
        let group = builder.build()?;
        let buffers = upload(&group, |_| vec![1u8; 4 * MIB])?;
        let imported = [0, 1].map(|card| rig.count(card, "live imported bytes") as usize / MIB);
        assert_eq!(imported, [0, 4]);
        group.all_reduce(&buffers, Op::Sum)?;
        expect_all(&buffers, &vec![2; 4 * MIB])
    });
}

/// Calls `meanwhile` until card 0 has given its large slots back.
fn until_given_back(rig: &Rig, meanwhile: impl Fn() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    while rig.count(0, "live imported bytes") >= MIB as u64 / 2 {
        assert!(start.elapsed() < Duration::from_secs(40), "they are kept");
        std::thread::sleep(Duration::from_millis(20));
        meanwhile()?;
    }
    Ok(())
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r1_idle_slots_are_given_back_unless_calls_keep_returning_for_them() {
    on_rig("radv,nvidia", |rig, builder| {
        let group = builder.engine(Engine::Host).build()?;
        let buffers = upload(&group, |_| vec![1u8; 4 * MIB])?;
        let sum = || group.all_reduce(&buffers, Op::Sum);
        sum()?;
        until_given_back(rig, || Ok(()))?;
        // The other card keeps the slots that are its alone.
        assert!(rig.count(1, "live imported bytes") >= MIB as u64);
        // That pause was over a second, so the next must be over two.
        sum()?;
        let imports = rig.count(0, "imported pages");
        std::thread::sleep(Duration::from_millis(1200));
        sum()?;
        assert_eq!(rig.count(0, "imported pages"), imports);
        expect_all(&buffers, &vec![8; 4 * MIB])
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r1_small_calls_do_not_keep_large_slots() {
    on_rig("radv,radv", |rig, builder| {
        let group = builder.engine(Engine::Host).build()?;
        group.all_reduce(&upload(&group, |_| vec![1u8; 4 * MIB])?, Op::Sum)?;
        let small = upload(&group, |rank| vec![rank as u8; 16])?;
        until_given_back(rig, || group.all_reduce(&small, Op::Max).map(drop))?;
        expect_all(&small, &[1; 16])
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r2_a_full_card_is_out_of_memory_and_not_lost() {
    for card in ["radv", "nvidia"] {
        on_rig(&format!("{card},intel 0.memory-mb=192"), |_, builder| {
            let group = builder.engine(Engine::Host).build()?;
            let buffers = upload(&group, |_| vec![1u8; MIB])?;
            let (rank, mut ballast) = (&group.ranks()[0], Vec::new());
            let refusal = loop {
                match rank.zeros::<u8>(65 * MIB) {
                    Ok(buffer) => ballast.push(buffer),
                    refusal => break refusal,
                }
            };
            expect_error(refusal, ErrorKind::OutOfMemory, &["rank 0", "bytes"]);
            assert_eq!(ballast.len(), 2, "on {card}");
            group.all_reduce(&buffers, Op::Sum)?;
            ballast.pop();
            rank.zeros::<u8>(65 * MIB)?;
            expect_all(&buffers, &vec![2; MIB])
        });
    }
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r5_a_kernel_with_a_loop_takes_several_submits() {
    const WGSL: &str = "
        @group(0) @binding(0) var<storage, read_write> seen: array<u32>;
        fn each(x: u32, times: u32) -> u32 {
            let index = global_index().x;
            if index % 65536u == 0u { seen[index / 65536u] = 1u; }
            var sum = x;
            if times > 0u { for (var i = 0u; i < times; i++) { sum += index; } }
            return sum;
        }";
    for (kind, most) in [("discrete", 1usize << 20), ("integrated", 1 << 17)] {
        let machine = format!("radv kind={kind} watchdog-workgroups={}", most / 64);
        on_rig(&machine, |_, builder| {
            let (group, len) = (builder.ranks(1).build()?, 2 * most + 5);
            let x = group.shard(&vec![1u32; len])?;
            // A table that can't be bound where it lies is written back after the last piece.
            let marks = len.div_ceil(65536);
            let seen = [group.ranks()[0].zeros::<u32>(marks + 1)?.slice(1..)?];
            group.kernel(WGSL)?.run((&x, 3u32, &seen[..]))?;
            assert!((0..).zip(x.to_vec()?).all(|(i, x)| x == 1 + 3 * i));
            expect_all(&seen, &vec![1; marks])
        });
    }
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r5_no_submit_of_allfolds_own_grows_with_the_buffer() {
    on_rig("nvidia watchdog-mb=128", |rig, builder| {
        let group = builder.build()?;
        let (rank, len) = (&group.ranks()[0], 130 * MIB);
        let (x, y) = (rank.zeros::<u8>(len)?, rank.zeros::<u8>(len)?);
        x.slice(len - 1..)?.write(&[7])?;
        rank.all_reduce_into(&x, &y, Op::Sum)?;
        expect_all(&[y.slice(len - 2..)?], &[0, 7])?;
        // A kernel with no loop is cut only where it must be, but each piece is a submit.
        rig.set("watchdog-workgroups=65535");
        let ones = group.shard(&vec![0u32; 5 << 20])?;
        group
            .kernel("fn each(x: u32) -> u32 { return x + 1u; }")?
            .run((&ones,))?;
        assert!(ones.to_vec()?.iter().all(|&x| x == 1));
        Ok(())
    });
}

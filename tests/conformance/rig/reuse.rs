//! Transfers and sharded arrays keep their memory between calls, and not too much of it.

use allfold::wgpu30::RankExt;
use allfold::{Engine, Group, Result};

use crate::harness::gpu;
use crate::harness::rig::{Rig, on_rig};

const MIB: usize = 1 << 20;

/// Fails if `work` makes any object of the driver's, once it has run before.
#[track_caller]
fn repeats_for_free(rig: &Rig, group: &Group, work: impl Fn() -> Result<()>) -> Result<()> {
    let allocations = |times| {
        let before = rig.count(0, "allocations");
        (0..times).try_for_each(|_| work().and_then(|()| group.synchronize()))?;
        Ok(rig.count(0, "allocations") - before)
    };
    allocations(1)?;
    assert_eq!(allocations(3)?, 0);
    Ok(())
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r6_a_repeated_transfer_allocates_nothing() {
    on_rig("radv delay-us=300", |rig, builder| {
        let group = builder.build()?;
        for len in [5, 70_001, 5 * MIB, 13 * MIB + 3] {
            let x = group.ranks()[0].zeros::<u8>(len + 1)?.slice(1..)?;
            let data = Vec::from_iter((0..len).map(|i| (i % 251) as u8));
            repeats_for_free(rig, &group, || {
                x.write(&data)?;
                // A long write waits for the buffers that the last one left busy.
                if len > 8 * MIB {
                    x.write(&data)?;
                }
                x.to_vec().map(|found| assert!(found == data))
            })?;
        }
        assert_eq!(rig.count(0, "live imported bytes"), 0);
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r6_a_repeated_reduction_or_kernel_allocates_nothing() {
    const LEN: usize = 3 * MIB + 5;
    for engine in [Engine::Device, Engine::Host] {
        on_rig("nvidia", |rig, builder| {
            let group = builder.engine(engine).build()?;
            let rank = &group.ranks()[0];
            // Kernels can't bind this one, so it passes through scratch.
            let plain = gpu::buffer(rank.device()?, 4 * LEN as u64, gpu::COPYABLE);
            let (own, plain) = (rank.zeros::<u32>(LEN)?, rank.wrap::<u32>(&plain, ..)?);
            let fill = group.kernel("fn each(x: u32, value: u32) -> u32 { return value; }")?;
            for shard in [own, plain] {
                let x = group.join(&[shard])?;
                repeats_for_free(rig, &group, || {
                    fill.run((&x, 3u32))?;
                    assert_eq!([x.sum()?, x.dot(&x)?], [3, 9].map(|n| n * LEN as u32));
                    Ok(())
                })?;
            }
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r6_writes_of_many_sizes_behind_a_busy_queue_neither_mix_nor_pile_up() {
    on_rig("intel", |rig, builder| {
        let group = builder.build()?;
        let rank = &group.ranks()[0];
        let buffers = (0..32).map(|n| rank.zeros::<u8>((1 + n % 4) * MIB));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let before = rig.count(0, "live bytes");
        rig.set("delay-us=20000");
        for (value, x) in (1..).zip(&buffers) {
            x.write(&vec![value; x.len()])?;
        }
        rig.set("delay-us=0");
        for (value, x) in (1..).zip(&buffers) {
            assert!(x.to_vec()? == vec![value; x.len()]);
        }
        // 80 MiB went each way. The rest is room in the allocator's blocks.
        let kept_mib = (rig.count(0, "live bytes") - before) as usize / MIB;
        assert!(kept_mib <= 24, "{kept_mib} MiB");
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r6_threads_share_the_kept_memory_without_meeting_in_it() {
    on_rig("nvidia delay-us=200", |_, builder| {
        let group = builder.build()?;
        let work = |thread: u32| {
            let x = group.shard(&[0u32; 40_000])?;
            for value in (0..20).map(|round| 100 * thread + round) {
                x.shards()[0].write(&[value; 40_000])?;
                assert_eq!(x.sum()?, 40_000 * value);
                assert!(x.to_vec()? == [value; 40_000]);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let threads = [1, 2, 3, 4].map(|thread| scope.spawn(move || work(thread)));
            threads.into_iter().try_for_each(|it| it.join().unwrap())
        })
    });
}

//! Transfers and reductions keep their memory between calls.

use super::stand_in::{Stall, count, on_stand_in};

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn r6_a_repeated_transfer_or_reduction_allocates_nothing() {
    on_stand_in(&["1", "1 pools=off"], |_, builder| {
        let group = builder.build()?;
        let data = vec![3u32; (9 << 18) + 5];
        let (x, mut counts) = (group.shard(&data)?, Vec::new());
        let head = group.join(&[x.shards()[0].slice(..50_000)?])?;
        for _ in 0..4 {
            x.shards()[0].write(&data)?;
            assert_eq!(head.sum()?, 150_000);
            assert!(x.to_vec()? == data);
            counts.push(count(0, "allocations"));
        }
        assert_eq!(counts[1..], [counts[0]; 3]);
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn small_writes_behind_a_kernel_reuse_their_memory_after_a_large_one() {
    on_stand_in(&["1"], |_, builder| {
        let group = builder.build()?;
        let rank = &group.ranks()[0];
        let (x, mut counts) = (rank.upload(&vec![3u8; 9 << 20])?, Vec::new());
        for _ in 0..3 {
            let stall = Stall::new(rank)?;
            (0..3).try_for_each(|n| x.slice(n * 100..(n + 1) * 100)?.write(&[7; 100]))?;
            drop(stall);
            rank.synchronize()?;
            counts.push(count(0, "allocations"));
        }
        assert_eq!(counts, [counts[0]; 3]);
        Ok(())
    });
}

//! What allfold does when a card's links, memory or the card itself fail.

use std::time::Duration;

use allfold::wgpu30::{BuilderExt, wgpu};
use allfold::{Builder, Engine, ErrorKind, Group, Link, Op, Result};

use crate::harness::buffers::{expect_all, upload};
use crate::harness::case::Case;
use crate::harness::expect_error;
use crate::harness::rig::{Rig, on_rig};

/// Well beyond any wait here, so that a timeout means a missed failure.
const TIMEOUT: Duration = Duration::from_secs(20);

/// Ranks 0 and 1 share card 0. Each broken link must give way to the next, with its reason.
fn falls_back(fault: &str, reason: &str) {
    for (settings, a, b, broken, link) in [
        ("0.opaque-fd", 0, 1, Link::OpaqueFd, Link::HostImport),
        ("1.host-import", 0, 2, Link::HostImport, Link::Staged),
    ] {
        on_rig(&format!("nvidia,radv {settings}={fault}"), |_, builder| {
            let group = builder.clone().devices("0,0,1").build()?;
            let found = group.link(a, b).unwrap();
            assert_eq!(found.link(), link);
            assert!(
                found
                    .reason()
                    .contains(&format!("rank {b} its probe failed"))
                    && found.reason().contains(reason),
                "{found:?}"
            );
            Case::all_reduce(&group, 10_000).check::<f32>(&group)?;
            let forced = builder.devices(format!("0,{}", b - 1)).link(broken);
            let error = forced.build().unwrap_err();
            assert!(
                error.kind() == ErrorKind::Config && error.to_string().contains(reason),
                "{error:?}"
            );
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs tests/rig/run"]
fn f7_a_link_that_delivers_zeros_is_caught_at_start() {
    falls_back("zeros", "did not arrive intact");
}

#[test]
#[ignore = "needs tests/rig/run"]
fn refused_imports_fall_back() {
    falls_back("refused", "INVALID_EXTERNAL_HANDLE");
}

fn lose_a_card(builder: Builder, rig: &Rig, batch: usize, from_ranks: bool) -> Result<()> {
    let builder = builder.timeout(TIMEOUT).chunk_bytes(1024);
    let group = builder.build()?;
    let buffers = upload(&group, |rank| vec![rank as f32; 16 << 10])?;
    group.all_reduce(&buffers, Op::Max)?;
    group.synchronize()?;
    rig.set(&format!("1.lose-at-batch={batch}"));
    let errors = match from_ranks {
        true => group.run(|rank| {
            Ok(rank
                .all_reduce(&buffers[rank.index()], Op::Max)
                .unwrap_err())
        })?,
        false => vec![group.all_reduce(&buffers, Op::Max).unwrap_err()],
    };
    for error in errors.into_iter().chain([group.barrier().unwrap_err()]) {
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::Device && text.contains("rank 1") && text.contains("lost"),
            "at batch {batch}: {error:?}"
        );
    }
    let error = buffers[1].to_vec().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device, "{error}");
    // The old group still holds its devices while the new one works.
    let survivors = builder.clone().devices("0,2").build()?;
    Case::all_reduce(&survivors, 3000).check::<f32>(&survivors)?;
    let error = builder.devices("0,1,2").build().unwrap_err();
    assert!(error.to_string().contains("Rig card 1"), "{error:?}");
    Ok(())
}

#[test]
#[ignore = "needs tests/rig/run"]
fn f2_a_card_lost_mid_collective_is_named_and_the_survivors_make_a_new_group() {
    for (link, engine) in [
        (Link::HostImport, Engine::Host),
        (Link::HostImport, Engine::Device),
        (Link::Staged, Engine::Host),
    ] {
        for (batch, from_ranks) in [(1, false), (2, true), (9, false)] {
            on_rig("nvidia,radv,intel delay-us=100", |rig, builder| {
                lose_a_card(builder.link(link).engine(engine), rig, batch, from_ranks)
            });
        }
    }
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_card_lost_in_its_last_download_fails_the_call_though_its_waits_succeed() {
    on_rig("nvidia,nvidia loss=quiet", |rig, builder| {
        let group = builder.timeout(TIMEOUT).chunk_bytes(1 << 20).build()?;
        let buffers = upload(&group, |rank| vec![rank as u8 + 1; 1 << 20])?;
        group.broadcast(&buffers, 0)?;
        group.synchronize()?;
        // The marker runs, and the download is dropped once the host sleeps on it.
        rig.set("0.delay-us=20000 0.lose-at-batch=2");
        expect_error(
            group.broadcast(&buffers, 0),
            ErrorKind::Device,
            &["rank 0", "lost"],
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_card_lost_at_any_point_of_start_up_fails_the_build() {
    for batch in 1.. {
        let mut is_past_the_end = false;
        on_rig(
            &format!("nvidia,radv 1.lose-at-batch={batch}"),
            |rig, builder| {
                match builder.timeout(TIMEOUT).devices("0,1,1").build() {
                    Err(error) => assert!(
                        error.kind() == ErrorKind::Device && error.to_string().contains("lost"),
                        "at batch {batch}: {error:?}"
                    ),
                    Ok(group) => {
                        rig.set("lose-at-batch=0");
                        group.barrier()?;
                        is_past_the_end = true;
                    }
                }
                Ok(())
            },
        );
        if is_past_the_end {
            return assert!(batch > 4);
        }
    }
}

/// Fails card 0's first allocation in `attempt`, then its second, and so on to the last. `attempt`
/// gets the function that starts the count, and says whether it met an error.
fn fail_each_allocation(
    rig: &Rig,
    mut attempt: impl FnMut(&dyn Fn()) -> Result<bool>,
) -> Result<()> {
    let mut errors = 0;
    for nth in 1.. {
        let before = std::cell::Cell::new(0);
        let outcome = attempt(&|| {
            before.set(rig.count(0, "failed allocations"));
            rig.set(&format!("0.fail-allocation={nth}"));
        });
        errors += usize::from(
            outcome.unwrap_or_else(|error| panic!("after allocation {nth} failed: {error:?}")),
        );
        assert_eq!(rig.leaks(), [""; 0], "after allocation {nth} failed");
        if rig.count(0, "failed allocations") == before.get() {
            break;
        }
    }
    assert!(errors > 0);
    Ok(())
}

/// Whether it ran out of memory. Any other error is returned.
fn ran_out<T>(result: &Result<T>) -> Result<bool> {
    match result {
        Ok(_) => Ok(false),
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(true),
        Err(error) => Err(error.clone()),
    }
}

fn works(group: &Group) -> Result<()> {
    Case::all_reduce(group, 100).check::<u32>(group).map(drop)
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_failure_at_each_allocation_of_start_up_is_clean() {
    on_rig("nvidia", |rig, builder| {
        let builder = builder.timeout(TIMEOUT).engine(Engine::Host);
        rig.set("fail-allocation=1");
        assert!(ran_out(&builder.clone().devices("0").build())?);
        // wgpu 30 leaks a semaphore when it fails halfway through opening a device, and destroys
        // one twice when its first submit fails. So the count starts after that.
        let adapters = pollster::block_on(rig.instance.enumerate_adapters(wgpu::Backends::VULKAN));
        fail_each_allocation(rig, |start| {
            let mut builder = builder.clone();
            for _ in 0..2 {
                let (device, queue) = allfold::wgpu30::open(&adapters[0], &Default::default())?;
                queue.submit([]);
                builder = builder.adopt(device, queue);
            }
            start();
            let built = builder.build();
            rig.set("fail-allocation=0");
            // A link whose probe got no memory gives way to the next.
            built.iter().try_for_each(works)?;
            ran_out(&built)
        })
    });
}

fn fail_each_allocation_of_a_collective(machine: &str, link: Link, engine: Engine) {
    on_rig(machine, |rig, builder| {
        let builder = builder.timeout(TIMEOUT).link(link).engine(engine).ranks(2);
        fail_each_allocation(rig, |start| {
            let group = builder.build()?;
            let buffers = upload(&group, |rank| vec![rank as u8 + 1; 1001])?;
            // This takes the upload's staging block, or the call would free that and try again.
            rig.set("0.fail-allocation=1");
            let _large = group.ranks()[0].zeros::<u8>(65 << 20)?;
            start();
            let result = group.all_reduce(&buffers, Op::Sum);
            rig.set("fail-allocation=0");
            if ran_out(&result)? {
                expect_all(&buffers[..1], &[1; 1001])?;
                expect_all(&buffers[1..], &[2; 1001])?;
                group.all_reduce(&buffers, Op::Sum)?;
            }
            expect_all(&buffers, &[3; 1001])?;
            ran_out(&result)
        })
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_slot_gets_the_memory_that_transfers_have_kept() {
    on_rig("radv", |rig, builder| {
        let group = builder.link(Link::OpaqueFd).ranks(2).build()?;
        let buffers = upload(&group, |_| vec![1u32; 1000])?;
        // The first call proves its kernels, and the second needs only larger slots.
        group.all_reduce(&buffers, Op::Sum)?;
        let buffers = upload(&group, |_| vec![1u32; 10_000])?;
        rig.set("fail-allocation=1");
        group.all_reduce(&buffers, Op::Sum)?;
        assert_eq!(rig.count(0, "failed allocations"), 1);
        expect_all(&buffers, &[2; 10_000])
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_failure_at_each_allocation_of_a_collective_over_host_import_is_clean() {
    fail_each_allocation_of_a_collective("nvidia,radv", Link::HostImport, Engine::Host);
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_failure_at_each_allocation_of_a_collective_over_staged_is_clean() {
    fail_each_allocation_of_a_collective("intel,radv", Link::Staged, Engine::Host);
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_failure_at_each_allocation_of_a_collective_over_opaque_fd_is_clean() {
    fail_each_allocation_of_a_collective("radv", Link::OpaqueFd, Engine::Device);
}

/// A copy of partial words allocates its bounce buffers when it first runs.
#[test]
#[ignore = "needs tests/rig/run"]
fn a_failed_allocation_among_the_steps_does_not_promise_a_usable_group() {
    on_rig("nvidia,radv", |rig, builder| {
        let (builder, mut endings) = (builder.timeout(TIMEOUT).engine(Engine::Host), 0);
        fail_each_allocation(rig, |start| {
            let group = builder.build()?;
            let whole = upload(&group, |_| vec![1u8; 1004])?;
            let ragged = [whole[0].slice(1..1002)?, whole[1].slice(1..1002)?];
            start();
            let result = group.all_reduce(&ragged, Op::Sum);
            rig.set("fail-allocation=0");
            match &result {
                Err(error) if error.kind() == ErrorKind::Device => {
                    assert!(error.to_string().contains("rank 0"), "{error}");
                    assert!(group.barrier().is_err());
                    endings += 1;
                }
                _ => ran_out(&result).and_then(|_| works(&group))?,
            }
            Ok(result.is_err())
        })?;
        assert!(endings > 0);
        Ok(())
    });
}

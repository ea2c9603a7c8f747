//! Links that pass their probe, and fail later.

use allfold::{Engine, ErrorKind, Link, Op};

use crate::harness::buffers::{expect_all, upload};
use crate::harness::case::{Case, Collective};
use crate::harness::expect_error;
use crate::harness::layer::with_warnings;
use crate::harness::rig::on_rig;

const LEN: usize = 100_000;

#[test]
#[ignore = "needs tests/rig/run"]
fn r3_a_call_whose_import_fails_takes_the_next_link_and_says_so() {
    use {Engine::*, Link::*};
    for (machine, engine, fault, before, after) in [
        ("nvidia,radv", Host, "1.host-import", HostImport, Staged),
        ("nvidia,radv", Device, "host-import", HostImport, Staged),
        // These buffers are host pages, which were imported in time. Their barrier to the host
        // comes only before a read, and the rig wants one at each signal.
        (
            "intel,intel kind=integrated checks=off",
            Device,
            "1.host-import",
            HostImport,
            Staged,
        ),
        ("nvidia", Device, "opaque-fd", OpaqueFd, HostImport),
    ] {
        on_rig(machine, |rig, builder| {
            let group = builder.ranks(2).engine(engine).build()?;
            let buffers = upload(&group, |rank| vec![rank as u32 + 1; LEN])?;
            assert_eq!(group.link(0, 1).unwrap().link(), before);
            rig.set(&format!("{fault}=refused"));
            let (report, warnings) = with_warnings(|| group.all_reduce(&buffers, Op::Sum));
            assert_eq!(report?.links(), [after], "on {machine}");
            expect_all(&buffers, &vec![3; LEN])?;
            let now = group.link(0, 1).unwrap();
            assert_eq!(now.link(), after);
            for text in [now.reason(), &warnings[0]] {
                assert!(text.contains("INVALID_EXTERNAL_HANDLE"), "{text}");
            }
            for collective in Collective::ALL {
                Case::new(collective, &[700, 900]).check::<f32>(&group)?;
            }
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_link_that_was_asked_for_does_not_give_way() {
    on_rig("nvidia,radv", |rig, builder| {
        let group = builder.link(Link::HostImport).build()?;
        let buffers = upload(&group, |_| vec![1u32; LEN])?;
        rig.set("1.host-import=refused");
        let result = group.all_reduce(&buffers, Op::Sum);
        expect_error(result, ErrorKind::Device, &["rank 1", "could not import"]);
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_link_is_kept_when_the_next_has_no_memory_either() {
    on_rig("radv,radv", |rig, builder| {
        let group = builder.engine(Engine::Host).build()?;
        let buffers = upload(&group, |_| vec![1u32; LEN])?;
        rig.set("1.memory-mb=60");
        let result = group.all_reduce(&buffers, Op::Sum);
        expect_error(result, ErrorKind::OutOfMemory, &["rank 1"]);
        rig.set("1.memory-mb=8192");
        let report = group.all_reduce(&buffers, Op::Sum)?;
        assert_eq!(report.links(), [Link::HostImport]);
        assert_eq!(group.link(0, 1).unwrap().link(), Link::HostImport);
        expect_all(&buffers, &vec![2; LEN])
    });
}

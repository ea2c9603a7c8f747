//! What a group measures when it is built. A process remembers each set of cards, so every test here
//! has a number of cards of its own.

use allfold::wgpu30::BuilderExt;
use allfold::{Builder, ErrorKind, Group, internal};

use crate::harness::case::Case;
use crate::harness::rig::{Rig, on_rig};

/// Unlike the builder of other tests, this one measures.
fn measuring(rig: &Rig) -> Builder {
    Group::builder().instance(rig.instance.clone())
}

/// The bytes per nanosecond that the group expects of each rank's bus.
fn buses(group: &Group) -> Vec<f64> {
    let cards = internal::machine(group).hardware.cards;
    Vec::from_iter(cards.iter().flatten().map(|card| card.bus_bytes_per_ns))
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_narrow_bus_is_found_once_for_all_ranks_and_groups_on_its_card() {
    on_rig("radv,nvidia,intel bus-mb-per-s=300", |rig, builder| {
        let typical = buses(&builder.ranks(4).build()?);
        // On a busy machine a build may give up measuring, and the next tries again.
        let builds = (0..20).map(|_| buses(&measuring(rig).ranks(4).build().unwrap()));
        let found = { builds }.find(|found| *found != typical).unwrap();
        assert!(found.iter().all(|&bus| bus <= 2.0 * 0.3), "{found:?}");
        assert_eq!(found[0], found[3]);

        let before = rig.count(0, "bus bytes");
        let group = measuring(rig).build()?;
        assert!(rig.count(0, "bus bytes") - before < 256 << 10);
        assert_eq!(buses(&group), found[..3]);
        Case::all_reduce(&group, 300_000).check::<f32>(&group)?;
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_card_that_is_too_busy_to_measure_counts_as_a_typical_one() {
    on_rig("nvidia bus-mb-per-s=1", |rig, builder| {
        let group = measuring(rig).ranks(2).build()?;
        assert_eq!(buses(&group), buses(&builder.ranks(2).build()?));
        Case::all_reduce(&group, 1000).check::<f32>(&group)?;
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_card_lost_while_it_is_measured_fails_the_build() {
    on_rig("intel,intel,intel,intel", |rig, builder| {
        let group = builder.build()?;
        let of_probes = rig.count(0, "general batches");
        drop(group);
        rig.set(&format!("0.lose-at-batch={}", of_probes + 1));
        let error = measuring(rig).build().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Device && error.to_string().contains("rank 0"),
            "{error:?}"
        );
        Ok(())
    });
}

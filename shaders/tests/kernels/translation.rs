//! The kernels need no optional capability, and translate for Metal and Direct3D on any platform.

use std::collections::HashSet;

use allfold_shaders::{Access, REALIGN_SOURCE, Words, fold_source, lines_source, tree_source};
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::shapes;

fn translate(source: &str) {
    let module = naga::front::wgsl::parse_str(source)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::empty())
        .validate(&module)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));

    let (_, metal) =
        msl::write_string(&module, &info, &Default::default(), &Default::default()).unwrap();
    assert!(matches!(metal.entry_point_names[..], [Ok(_)]));

    let (options, pipeline) = Default::default();
    let direct3d = hlsl::Writer::new(String::new(), &options, &pipeline)
        .write(&module, &info, None)
        .unwrap();
    assert!(matches!(direct3d.entry_point_names[..], [Ok(_)]));
}

#[test]
fn kernels_translate_to_msl_and_hlsl() {
    translate(REALIGN_SOURCE);
    for kernel in shapes::steps() {
        translate(&fold_source(&kernel, Words::Narrow));
    }
}

#[test]
fn kernels_on_lines_translate_to_msl_and_hlsl() {
    for kernel in crate::lines::kernels() {
        translate(&lines_source(&kernel, Words::Narrow));
    }
}

#[test]
fn tree_kernels_translate_to_msl_and_hlsl() {
    let kernels = shapes::aggregates().map(|aggregate| aggregate.kernel(true));
    let kernels: HashSet<_> = kernels.flat_map(|kernel| [kernel, kernel.next()]).collect();
    for kernel in kernels {
        for access in [Access::Coalesced, Access::Sequential] {
            translate(&tree_source(&kernel, Words::Narrow, access));
        }
    }
}

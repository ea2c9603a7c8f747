//! The flags of nccl-tests that ask for something that allfold lacks.
//!
//! Scripts often spell out a flag's default, so each takes the 0 that turns it off.

use clap::Arg;

const DEVICE_API: &str = "allfold has no API for collectives within a kernel";
const EACH_ITERATION: &str =
    "allfold bench has no columns for single iterations; --trace records each";

/// The short name, the long one, and why it is refused.
#[rustfmt::skip]
const FLAGS: [(char, &str, &str); 13] = [
    ('p', "parallel_init", "allfold has no initialisation by thread; one call builds all ranks"),
    ('y', "stream_null", "allfold bench has no null stream; each rank has a queue of its own"),
    ('G', "cudagraph", "allfold's calls can't be captured in a CUDA graph"),
    ('C', "report_cputime", "allfold has no CPU time apart from the call's, in which the host takes part"),
    ('S', "report_timestamps", "allfold bench has no column of timestamps; --trace records when calls ran"),
    ('M', "memory_report", "allfold bench has no memory report"),
    ('R', "local_register", "allfold registers no buffers; --buffers chooses who allocates them"),
    ('x', "cta_policy", "allfold has no CTA policy; --engine chooses where arithmetic runs"),
    ('D', "device_implementation", DEVICE_API),
    ('V', "device_cta_count", DEVICE_API),
    ('H', "host_rma_implementation", "allfold has no one-sided remote memory access"),
    ('I', "per_iter_timing", EACH_ITERATION),
    ('K', "per_iter_skip", EACH_ITERATION),
];

pub(super) fn flags() -> [Arg; FLAGS.len()] {
    FLAGS.map(|(short, long, lack)| {
        let only_zero = move |text: &str| if text == "0" { Ok(()) } else { Err(lack) };
        let flag = Arg::new(long).short(short).long(long).value_name("N");
        flag.value_parser(only_zero).hide(true)
    })
}

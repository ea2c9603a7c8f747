//! Sizes in bytes, as people type them.

use super::error::{Result, usage};

/// More sizes than this are a mistyped step.
const MAX_SIZES: usize = 100_000;

// nccl-tests' flags. Each command has defaults of its own, and states them after its help.
#[derive(Debug, clap::Args)]
pub(crate) struct SizeOptions {
    /// The first size
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = parse)]
    minbytes: Option<u64>,
    /// The last size
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parse)]
    maxbytes: Option<u64>,
    /// The factor between sizes
    #[arg(short = 'f', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    stepfactor: Option<u64>,
    /// The step between sizes, where there is no factor above 1
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = parse)]
    stepbytes: Option<u64>,
}

/// Reads `4096`, `4K`, `1.5M` or `2GiB`. As in nccl-tests, every unit is a power of 1024.
fn parse(text: &str) -> Result<u64, String> {
    let refuse = || format!("{text:?} is no size; write it like 4096, 4K, 64M or 1G");
    let unit_at = text.find(char::is_alphabetic).unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_at);
    let shift = match &*unit.trim().to_lowercase() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err(refuse()),
    };
    let number: f64 = number.trim().parse().map_err(|_| refuse())?;
    match number * (1u64 << shift) as f64 {
        bytes if bytes < 0.0 => Err(refuse()),
        // Below this an f64 holds every size exactly, and sums of sizes can't overflow.
        bytes if bytes > (1u64 << 48) as f64 => Err(format!("{text} is above 256 TiB")),
        bytes => Ok(bytes as u64),
    }
}

impl SizeOptions {
    /// The sizes that the flags give, with the command's usual ends and factor where they are silent.
    pub(crate) fn series(
        &self,
        [usual_first, usual_last]: [u64; 2],
        usual_factor: u64,
    ) -> Result<Vec<u64>> {
        let (first, last) = (self.minbytes, self.maxbytes);
        let first = first.unwrap_or(usual_first.min(last.unwrap_or(u64::MAX)));
        let last = last.unwrap_or(first.max(usual_last));
        if first > last {
            return Err(usage!("-b is {first} bytes, above the {last} of -e"));
        }
        let next = |&size: &u64| match (self.stepfactor, self.stepbytes) {
            (None | Some(1), Some(step)) => size.checked_add(step),
            (Some(1), None) => size.checked_add(1 << 20),
            (factor, _) => Some(size.checked_mul(factor.unwrap_or(usual_factor))?.max(1)),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = sizes.take(MAX_SIZES + 1).collect();
        match sizes.len() {
            _ if first == last => Ok(vec![first]),
            ..=MAX_SIZES => Ok(sizes),
            _ => Err(usage!("-i is too small: it gives over {MAX_SIZES} sizes")),
        }
    }
}

/// A size in its largest unit: `12 B`, `4 KiB`, `86.7 MiB`.
pub(crate) fn text(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{} {unit}", number.trim_end_matches(".0"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_powers_of_1024_in_any_spelling() {
        let sizes = ["8", "4k", "1.5M", "64 MiB", "2GB"].map(|text| parse(text).unwrap());
        assert_eq!(sizes, [8, 4096, 3 << 19, 64 << 20, 2 << 30]);
        for text in ["", "M", "-1", "4X", "nan", "inf", "1e3", "999T"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

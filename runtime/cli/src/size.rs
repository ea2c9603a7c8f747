//! Sizes in bytes, as people type them.

/// Reads `4096`, `4K`, `1.5M` or `2GiB`. As in nccl-tests, every unit is a power of 1024.
pub(crate) fn parse(text: &str) -> Result<u64, String> {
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

//! Numbers and names as the app words them.

use std::borrow::Cow;

/// `1,234,567`.
pub(crate) fn count(number: u64) -> String {
    let mut text = number.to_string();
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// `1 rank`, `8 ranks`.
pub(crate) fn counted(number: usize, noun: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", count(number as u64))
}

/// `62%`. Only nothing is 0% and only everything is 100%.
pub(crate) fn percent(part: i64, whole: i64) -> String {
    match part as f64 * 100.0 / whole.max(1) as f64 {
        share if part > 0 && share < 1.0 => "<1%".to_owned(),
        share if part < whole && share > 99.0 => ">99%".to_owned(),
        share => format!("{share:.0}%"),
    }
}

/// A point in time, with the digits that tell it from one `step_ns` later. `largest_ns` picks the
/// unit, so that the labels of a ruler share one.
pub(crate) fn instant(ns: i64, step_ns: i64, largest_ns: i64) -> String {
    let power = (largest_ns.max(1).ilog10() / 3).min(3);
    let unit = ["ns", "µs", "ms", "s"][power as usize];
    let decimals = (power * 3).saturating_sub(step_ns.max(1).ilog10());
    let (whole, rest) = (
        ns.max(0) / 1000_i64.pow(power),
        ns.max(0) % 1000_i64.pow(power),
    );
    let fraction = rest / 10_i64.pow(power * 3 - decimals);
    match decimals as usize {
        0 => format!("{whole} {unit}"),
        width => format!("{whole}.{fraction:0width$} {unit}"),
    }
}

/// At most `chars` characters of a name, without the return type that C++ kernels begin with.
pub(crate) fn shortened(name: &str, chars: usize) -> Cow<'_, str> {
    let name = name.strip_prefix("void ").unwrap_or(name);
    let mut rest = name.char_indices().skip(chars.saturating_sub(1));
    match (rest.next(), rest.next()) {
        (Some((end, _)), Some(_)) => format!("{}…", &name[..end]).into(),
        _ => name.into(),
    }
}

/// With a capital first letter, unless it begins with a name from a program.
pub(crate) fn sentence(text: &str) -> String {
    let mut first_word = text.chars().take_while(|&it| it != ' ');
    if first_word.any(|it| it == '_') {
        return text.to_owned();
    }
    let mut chars = text.chars();
    let first = chars.next().into_iter().flat_map(char::to_uppercase);
    first.chain(chars).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_as_people_write_them() {
        assert_eq!(
            [999, 1000, 1234567].map(count),
            ["999", "1,000", "1,234,567"]
        );
        let shares = [0, 1, 620, 999, 1000].map(|part| percent(part, 1000));
        assert_eq!(shares, ["0%", "<1%", "62%", ">99%", "100%"]);
        assert_eq!(instant(20_000_000, 5_000_000, 90_000_000), "20 ms");
        assert_eq!(instant(3_000_000_200, 200, 3_000_001_000), "3.0000002 s");
    }

    #[test]
    fn names_are_cut_between_characters() {
        assert_eq!(shortened("void µµµµµ", 4), "µµµ…");
        assert_eq!(shortened("µµµµ", 4), "µµµµ");
    }
}

//! The meaning of JSON's strings and numbers.

/// A string without its quotes, and any other value as it is.
pub(super) fn unquoted(value: &[u8]) -> &[u8] {
    match value {
        [b'"', inner @ .., b'"'] => inner,
        _ => value,
    }
}

/// Resolves escapes. Control characters become spaces, since names end up on terminals.
pub(super) fn text(escaped: &[u8]) -> String {
    let source = String::from_utf8_lossy(escaped);
    let mut characters = source.chars();
    let mut units = Vec::with_capacity(source.len());
    while let Some(character) = characters.next() {
        let character = match (character == '\\').then(|| characters.next()).flatten() {
            None => character,
            Some('b' | 'f' | 'n' | 'r' | 't') => ' ',
            Some('u') => {
                let digits: String = characters.by_ref().take(4).collect();
                units.push(u16::from_str_radix(&digits, 16).unwrap_or(0xfffd));
                continue;
            }
            Some(other) => other,
        };
        units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
    }
    let text = String::from_utf16_lossy(&units);
    text.replace(char::is_control, " ")
}

/// Plain digits that fit.
#[inline]
pub(super) fn unsigned(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() || digits.len() > 19 {
        return std::str::from_utf8(digits).ok()?.parse().ok();
    }
    digits.iter().try_fold(0, |value, byte| {
        (byte.is_ascii_digit()).then(|| value * 10 + u64::from(byte - b'0'))
    })
}

/// Microseconds as the nearest whole nanoseconds. An f64 would lose the last digits of a Unix time.
pub(super) fn nanoseconds(microseconds: &[u8]) -> Option<i64> {
    let (sign, number) = match unquoted(microseconds) {
        [b'-', number @ ..] => (-1, number),
        number => (1, number),
    };
    if let [whole @ .., b'.', _, _, _] = number
        && let Some(fraction) = unsigned(&number[whole.len() + 1..])
    {
        let ns = unsigned(whole)?.checked_mul(1000)?.checked_add(fraction)?;
        return Some(sign * i64::try_from(ns).ok()?);
    }
    let (mantissa, exponent) = match number.iter().position(|b| matches!(b, b'e' | b'E')) {
        Some(at) => {
            let exponent = std::str::from_utf8(&number[at + 1..]).ok()?;
            (&number[..at], exponent.parse::<i16>().ok()?)
        }
        None => (number, 0),
    };
    let mut parts = mantissa.splitn(2, |&b| b == b'.');
    let (whole, fraction) = (parts.next()?, parts.next().unwrap_or_default());
    if whole.is_empty() {
        return None;
    }
    // How many digits stand before the point once the unit is nanoseconds.
    let mut wanted = whole.len() as i64 + i64::from(exponent) + 3;
    let mut ns = 0_i64;
    for &byte in whole.iter().chain(fraction) {
        let digit = i64::from(char::from(byte).to_digit(10)?);
        match wanted {
            1.. => ns = ns.checked_mul(10)?.checked_add(digit)?,
            0 => ns = ns.checked_add(i64::from(digit >= 5))?,
            _ => {}
        }
        wanted -= 1;
    }
    if wanted > 0 && ns != 0 {
        ns = ns.checked_mul(10_i64.checked_pow(wanted as u32)?)?;
    }
    Some(sign * ns)
}

//! Renames what our own WGSL declares, so that two copies of it, or a user's source, fit one module.

use std::collections::HashSet;

/// The text in pieces, each of which is a word or all that lies between two.
fn pieces(text: &str) -> impl Iterator<Item = &str> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let pieces = text
        .as_bytes()
        .chunk_by(move |a, b| is_word(a) == is_word(b));
    pieces.map(|piece| str::from_utf8(piece).expect("a cut has an ASCII character beside it"))
}

fn code(text: &str) -> impl Iterator<Item = &str> {
    text.lines()
        .filter(|line| !line.trim_start().starts_with("//"))
}

/// The names that `text` declares at the start of a line, but for those that are already ours alone.
pub(super) fn declared(text: &str) -> HashSet<&str> {
    fn name(line: &str) -> Option<&str> {
        let (keyword, rest) = line.split_once(' ')?;
        match keyword {
            "fn" | "const" | "alias" | "struct" | "var<private>" => pieces(rest).next(),
            "@group(0)" => pieces(rest.split_once("> ")?.1).next(),
            _ => None,
        }
    }
    let names = code(text).filter_map(name);
    names.filter(|name| !name.starts_with("allfold_")).collect()
}

/// The words before an opening parenthesis, other than attributes.
pub(super) fn called(text: &str) -> impl Iterator<Item = &str> {
    let before_parentheses = code(text).flat_map(|line| line.rsplit('(').skip(1));
    before_parentheses.filter_map(|before| {
        let word = pieces(before).last()?;
        (!before[..before.len() - word.len()].ends_with('@')).then_some(word)
    })
}

pub(super) fn prefixed(text: &str, prefix: &str, names: &HashSet<&str>) -> String {
    let renamed = |piece| [if names.contains(piece) { prefix } else { "" }, piece];
    pieces(text).flat_map(renamed).collect()
}

//! Text from files and users, made safe to print.

use std::fmt::Display;

/// `text` as one line that can't steer a terminal or reorder what it shows.
///
/// The escapes are JSON's, like `\n` and `\u001b`, so a line of JSON keeps its meaning.
pub fn escaped(text: impl Display) -> String {
    let mut safe = String::new();
    for character in text.to_string().chars() {
        // The line and paragraph separators, and the marks that change the direction of text.
        let rearranges = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match character {
            '\n' => safe += "\\n",
            _ if character.is_control() || rearranges => {
                safe += &format!("\\u{:04x}", u32::from(character));
            }
            _ => safe.push(character),
        }
    }
    safe
}

//! What a user can say about a trace.

use std::str::FromStr;

use regex_lite::Regex;

/// How to read a run.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The kernels that are communication, beside those whose names are known.
    pub communication: Option<Pattern>,
}

/// A regular expression that may match anywhere in a name.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl Pattern {
    /// As the user wrote it.
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    pub(super) fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match Regex::new(text) {
            Ok(regex) if regex.is_match("") => Err("the pattern matches every name".into()),
            Ok(regex) => Ok(Self(regex)),
            Err(error) => Err(format!("not a regular expression: {error}")),
        }
    }
}

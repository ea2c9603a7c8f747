//! What really ran, over any number of calls.

use std::fmt;

use allfold::{Link, Report};
use serde::ser::SerializeMap;

/// In JSON it is the keys `links`, `engine` and `algorithm`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ran(Vec<Report>);

impl Ran {
    pub(crate) fn add(&mut self, report: Report) {
        if !self.0.contains(&report) {
            self.0.push(report);
        }
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|&report| self.add(report));
    }

    pub(crate) fn links(&self) -> Vec<String> {
        let links = distinct(self.0.iter().flat_map(Report::links));
        links.iter().map(Link::to_string).collect()
    }

    /// `None` if nothing was folded.
    pub(crate) fn engine(&self) -> Option<String> {
        one_or_mixed(self.0.iter().flat_map(Report::engines))
    }

    /// `None` if nothing was folded.
    pub(crate) fn algorithm(&self) -> Option<String> {
        one_or_mixed(self.0.iter().filter_map(Report::algorithm))
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let links = Some(self.links().join(" and ")).filter(|links| !links.is_empty());
        let parts = [
            self.engine().map(|engine| format!("{engine} engine")),
            self.algorithm()
                .map(|algorithm| format!("{algorithm} algorithm")),
            Some(links.map_or("no link".to_owned(), |links| format!("over {links}"))),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

impl serde::Serialize for Ran {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(3))?;
        map.serialize_entry("links", &self.links())?;
        map.serialize_entry("engine", &self.engine())?;
        map.serialize_entry("algorithm", &self.algorithm())?;
        map.end()
    }
}

fn distinct<T: PartialEq>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for value in values {
        if !seen.contains(&value) {
            seen.push(value);
        }
    }
    seen
}

fn one_or_mixed<T: PartialEq + ToString>(values: impl Iterator<Item = T>) -> Option<String> {
    match &distinct(values)[..] {
        [] => None,
        [one] => Some(one.to_string()),
        _ => Some("mixed".to_owned()),
    }
}

//! The TOML of a machine description, version 1. `docs/machines.md` says what each key means.

use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use crate::pcie::Link;

const VERSION: i64 = 1;

/// What is wrong, and at which bytes of the text.
pub(super) struct Mistake(pub(super) Range<usize>, pub(super) String);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Description {
    #[serde(rename = "version")]
    _version: i64,
    pub(super) host: Host,
    #[serde(default, rename = "uplink")]
    pub(super) uplinks: Vec<Spanned<Uplink>>,
    #[serde(rename = "card")]
    pub(super) cards: Spanned<Vec<Spanned<Card>>>,
    pub(super) cluster: Option<Cluster>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [host] table")]
pub(super) struct Host {
    pub(super) cores: Count,
    pub(super) memory_gb_per_s: Amount,
    pub(super) core_gb_per_s: Option<Amount>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[uplink]] table")]
pub(super) struct Uplink {
    pub(super) name: Spanned<String>,
    pub(super) pcie: Option<Pcie>,
    pub(super) gb_per_s: Option<Amount>,
    pub(super) behind: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[card]] table")]
pub(super) struct Card {
    pub(super) count: Option<Spanned<Count>>,
    pub(super) pcie: Option<Pcie>,
    pub(super) gb_per_s: Option<Amount>,
    pub(super) behind: Option<Spanned<String>>,
    pub(super) memory_gb_per_s: Option<Amount>,
    pub(super) copy_queues: Option<bool>,
    pub(super) host_import: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [cluster] table")]
pub(super) struct Cluster {
    pub(super) hosts: Spanned<Count>,
    pub(super) gbit_per_s: Amount,
    pub(super) latency_us: Amount,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Pcie(pub(super) Link);

/// A speed or a time.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct Amount(pub(super) f64);

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct Count(pub(super) usize);

pub(super) fn parse(text: &str) -> Result<Description, Mistake> {
    #[derive(Deserialize)]
    struct Head {
        version: Option<Spanned<toml::Value>>,
    }
    // Another version's keys would only be called unknown.
    let Head { version } = toml::from_str(text)?;
    match version {
        Some(version) if version.get_ref().as_integer() == Some(VERSION) => {
            Ok(toml::from_str(text)?)
        }
        Some(other) => Err(Mistake(
            other.span(),
            format!("this allfold reads only `version = {VERSION}`"),
        )),
        None => Err(Mistake(
            0..0,
            format!("a description starts with `version = {VERSION}`"),
        )),
    }
}

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        // To TOML, a list of tables is a sequence and one table a map.
        let message = match error.message() {
            "invalid type: map, expected a sequence" => "this takes double brackets, like [[card]]",
            message => message,
        };
        Self(error.span().unwrap_or(0..0), message.to_owned())
    }
}

impl TryFrom<String> for Pcie {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map(Self)
    }
}

impl TryFrom<toml::Value> for Amount {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let number = (value.as_float()).or(value.as_integer().map(|whole| whole as f64));
        let number = number.filter(|number| (0.001..=100_000.0).contains(number));
        (number.map(Self)).ok_or("expected a number from 0.001 to 100000, with no quotes or unit")
    }
}

impl TryFrom<toml::Value> for Count {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let number = value.as_integer().filter(|it| (1..=1024).contains(it));
        (number.map(|number| Self(number as usize)))
            .ok_or("expected a whole number from 1 to 1024, with no quotes")
    }
}

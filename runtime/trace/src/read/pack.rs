//! Packs names and arguments as [`Args`] stores them.

use foldhash::HashMap;

use super::event::Member;
use super::scalar::{text, unquoted, unsigned};
use crate::model::Role;
use crate::model::args::{Args, Field, Key, Shape, Storage, pack, pack_bytes};

#[derive(Debug, Default)]
pub(super) struct Packer {
    pub(super) args: Args,
    /// By their text in the file.
    strings: HashMap<Box<[u8]>, u32>,
    /// By signature: each key, how its value is stored, and the values that are text.
    shapes: HashMap<Box<[u8]>, u32>,
    signature: Vec<u8>,
    values: Vec<u8>,
    storages: Vec<Storage>,
    list: Vec<u8>,
}

impl Packer {
    pub(super) fn string(&mut self, escaped: &[u8]) -> u32 {
        if let Some(&index) = self.strings.get(escaped) {
            return index;
        }
        let index = self.args.strings.len() as u32;
        self.args.strings.push(text(escaped).into());
        self.strings.insert(escaped.into(), index);
        index
    }

    /// Stores a span's arguments and returns their record.
    pub(super) fn record(&mut self, role: Role, members: &[Member<'_>]) -> u32 {
        self.signature.clear();
        self.signature.push(role as u8);
        self.values.clear();
        self.storages.clear();
        for &(key, value) in members {
            pack_bytes(key, &mut self.signature);
            let (tag, storage) = if let Some(number) = number(key, value) {
                pack(number, &mut self.values);
                (0, Storage::Number)
            } else if matches!(key, b"after" | b"missing") && self.pack_list(value).is_some() {
                pack_bytes(&self.list, &mut self.values);
                (1, Storage::Numbers)
            } else if matches!(value, [b'0'..=b'9' | b'-', ..]) {
                pack_bytes(value, &mut self.values);
                (2, Storage::Word)
            } else {
                (3, Storage::Text(0))
            };
            self.signature.push(tag);
            if let Storage::Text(_) = storage {
                pack_bytes(value, &mut self.signature);
            }
            self.storages.push(storage);
        }
        let known = self.shapes.get(&self.signature[..]).copied();
        let shape = known.unwrap_or_else(|| self.add_shape(role, members));
        let record = self.args.records.len() as u32;
        pack(shape.into(), &mut self.args.records);
        self.args.records.extend_from_slice(&self.values);
        record
    }

    fn pack_list(&mut self, value: &[u8]) -> Option<()> {
        self.list.clear();
        let items = value.strip_prefix(b"[")?.strip_suffix(b"]")?;
        for item in items.split(|&byte| byte == b',') {
            pack(unsigned(item.trim_ascii())?, &mut self.list);
        }
        Some(())
    }

    #[cold]
    fn add_shape(&mut self, role: Role, members: &[Member<'_>]) -> u32 {
        let field = |(index, &(key, value)): (usize, &Member<'_>)| Field {
            key: Key::named(key),
            name: self.string(key),
            storage: match self.storages[index] {
                Storage::Text(_) => Storage::Text(self.string(unquoted(value))),
                storage => storage,
            },
        };
        let fields = members.iter().enumerate().map(field).collect();
        let shape = self.args.shapes.len() as u32;
        self.args.shapes.push(Shape { role, fields });
        self.shapes.insert(self.signature[..].into(), shape);
        shape
    }
}

/// JAX puts its numbers in quotes. As text, each would make a shape of its own.
fn number(key: &[u8], value: &[u8]) -> Option<u64> {
    match value {
        [b'"', b'1'..=b'9', ..] if matches!(Key::named(key), Key::Other | Key::Correlation) => {
            unsigned(unquoted(value))
        }
        _ => unsigned(value),
    }
}

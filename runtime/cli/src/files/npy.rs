//! The header of a `.npy` file: a magic string, a version, and a Python dictionary as text.

use std::io::Read;

use allfold_plan::DType;

use super::error::Cause;
use super::format::{Header, HeaderReader, Layout};
use super::tensor::{label, shape_text};
use super::{ElementType, Tensor};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// Far above any plain array's header, so that a wide structured type still gets its own error.
const MAX_HEADER_BYTES: usize = 1 << 24;
/// NumPy's own limit.
const MAX_AXES: usize = 64;
/// NumPy starts the data at a multiple of this, so that the file can be mapped.
const ALIGNMENT_BYTES: usize = 64;

pub(super) fn read_layout(mut header: HeaderReader<impl Read>) -> Result<Layout, Cause> {
    let prefix_bytes = match header.bytes(MAGIC.len() + 2)?[MAGIC.len()..] {
        [1, 0] => 2,
        [2 | 3, 0] => 4,
        ref version => {
            return Err(Cause::Header(format!(
                ".npy version {}.{} is not one of 1.0, 2.0 and 3.0",
                version[0], version[1]
            )));
        }
    };
    // Version 3 differs from 2 in encoding alone, and every header that we accept is ASCII.
    let text = header.text(prefix_bytes, MAX_HEADER_BYTES)?;
    let (descr, fortran_order, shape) = Parser { rest: &text }.dictionary()?;
    let (element_type, big_endian) = parse_descr(descr)?;
    let tensor = Tensor {
        name: None,
        element_type,
        shape,
    };
    tensor.check_size()?;
    Ok(Layout {
        offsets_bytes: vec![header.position_bytes()],
        size_bytes: header.position_bytes() + tensor.size_bytes(),
        tensors: vec![tensor],
        metadata: None,
        big_endian,
        fortran_order,
    })
}

/// Version 1.0, little-endian, C order.
pub(super) fn header(tensors: &[Tensor]) -> Result<Header, Cause> {
    let [tensor] = tensors else {
        return Err(Cause::Unwritable(format!("{} arrays", tensors.len())));
    };
    let descr = descr(&tensor.element_type)
        .ok_or_else(|| Cause::Unwritable(tensor.element_type.to_string()))?;
    if tensor.shape.len() > MAX_AXES {
        return Err(Cause::Unwritable(format!("{} axes", tensor.shape.len())));
    }
    let shape = shape_text(&tensor.shape);
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}");

    let prefix_bytes = MAGIC.len() + 4;
    let data_offset = (prefix_bytes + text.len() + 1).next_multiple_of(ALIGNMENT_BYTES);
    let length = u16::try_from(data_offset - prefix_bytes).expect("64 axes take under 2 KiB");
    let mut bytes = [MAGIC, &[1, 0], &length.to_le_bytes(), text.as_bytes()].concat();
    bytes.resize(data_offset - 1, b' ');
    bytes.push(b'\n');
    Ok(Header {
        bytes,
        offsets_bytes: vec![data_offset as u64],
        size_bytes: data_offset as u64 + tensor.size_bytes(),
    })
}

fn descr(element_type: &ElementType) -> Option<String> {
    let kind = match element_type {
        ElementType::Opaque { name, .. } => return Some(name.clone()),
        ElementType::Number(DType::Bf16 | DType::F8E4M3) => return None,
        // As ml_dtypes writes it.
        ElementType::Number(DType::F8E5M2) => return Some("<f1".to_owned()),
        ElementType::Number(number) => &number.name()[..1],
        ElementType::Bool => "b",
        ElementType::Complex(_) => "c",
    };
    Some(match element_type.bits() / 8 {
        1 => format!("|{kind}1"),
        bytes => format!("<{kind}{bytes}"),
    })
}

/// The type, and whether it is big-endian. An opaque type keeps its byte order in its name.
fn parse_descr(text: &[u8]) -> Result<(ElementType, bool), Cause> {
    let (big_endian, code) = match text {
        [b'<', code @ ..] => (false, code),
        [b'>', code @ ..] => (true, code),
        [b'|' | b'=', code @ ..] | code => (cfg!(target_endian = "big"), code),
    };
    let code = if code == b"?" { b"b1" } else { code };
    let known = (DType::ALL.map(ElementType::Number).into_iter())
        .chain([DType::F32, DType::F64].map(ElementType::Complex))
        .chain([ElementType::Bool])
        .find(|known| descr(known).is_some_and(|descr| descr.as_bytes()[1..] == *code));
    if let Some(element_type) = known {
        return Ok((element_type, big_endian));
    }
    let name = excerpt(text);
    match opaque_bytes(code).filter(|_| name.as_bytes() == text) {
        Some(bytes) => Ok((
            ElementType::Opaque {
                name,
                bits: 8 * bytes,
            },
            false,
        )),
        None if code.starts_with(b"O") => Err(unsupported(format!("'{name}' (object)"))),
        None => Err(unsupported(format!("'{name}' (unknown)"))),
    }
}

/// The size of a string, a date, a duration, raw bytes or a long double.
fn opaque_bytes(code: &[u8]) -> Option<u64> {
    let count = |digits: &[u8]| str::from_utf8(digits).ok()?.parse::<u32>().ok();
    let bytes = match code {
        [b'M' | b'm', b'8'] => 8,
        [b'M' | b'm', b'8', b'[', unit @ .., b']']
            if unit.iter().all(u8::is_ascii_alphanumeric) =>
        {
            8
        }
        [b'U', characters @ ..] => count(characters)?.checked_mul(4)?,
        [b'S' | b'V', bytes @ ..] => count(bytes)?,
        b"f12" | b"f16" | b"c24" | b"c32" => count(&code[1..])?,
        _ => return None,
    };
    (bytes > 0).then_some(bytes.into())
}

fn unsupported(found: String) -> Cause {
    Cause::UnsupportedType {
        tensor: label(None),
        found,
    }
}

/// The start of some header text, safe to print.
fn excerpt(text: &[u8]) -> String {
    let text = text.trim_ascii();
    let printable = |&byte: &u8| match byte {
        b' '..=b'~' => char::from(byte),
        _ => '?',
    };
    let start: String = text.iter().take(40).map(printable).collect();
    if start.len() < text.len() {
        start + "..."
    } else {
        start
    }
}

/// Reads the one Python literal that describes a plain array. It does not recurse, so no header
/// can exhaust the stack.
struct Parser<'a> {
    rest: &'a [u8],
}

impl<'a> Parser<'a> {
    fn dictionary(mut self) -> Result<(&'a [u8], bool, Vec<u64>), Cause> {
        let (mut descr, mut fortran_order, mut shape) = (None, None, None);
        self.expect("{")?;
        while !self.eat("}") {
            let key = self.string()?;
            self.expect(":")?;
            match key {
                b"descr" => descr = Some(self.descr()?),
                b"fortran_order" => fortran_order = Some(self.boolean()?),
                b"shape" => shape = Some(self.shape()?),
                _ => return Err(Cause::Header(format!("unknown key '{}'", excerpt(key)))),
            }
            if !self.eat(",") {
                self.expect("}")?;
                break;
            }
        }
        if !self.rest.trim_ascii().is_empty() {
            return Err(self.expected("the end"));
        }
        let missing = |key| Cause::Header(format!("it has no '{key}'"));
        Ok((
            descr.ok_or_else(|| missing("descr"))?,
            fortran_order.ok_or_else(|| missing("fortran_order"))?,
            shape.ok_or_else(|| missing("shape"))?,
        ))
    }

    fn descr(&mut self) -> Result<&'a [u8], Cause> {
        let start = self.rest;
        if self.eat("[") || self.eat("(") {
            let end = start.iter().position(|&byte| byte == b']');
            let fields = end.map_or(start, |end| &start[..=end]);
            return Err(unsupported(format!("{} (structured)", excerpt(fields))));
        }
        self.string()
    }

    fn boolean(&mut self) -> Result<bool, Cause> {
        if self.eat("True") {
            Ok(true)
        } else if self.eat("False") {
            Ok(false)
        } else {
            Err(self.expected("True or False"))
        }
    }

    fn shape(&mut self) -> Result<Vec<u64>, Cause> {
        let mut shape = Vec::new();
        self.expect("(")?;
        while !self.eat(")") {
            if shape.len() == MAX_AXES {
                return Err(Cause::Header(format!(
                    "the shape has more than {MAX_AXES} axes"
                )));
            }
            shape.push(self.length()?);
            if !self.eat(",") {
                self.expect(")")?;
                break;
            }
        }
        Ok(shape)
    }

    fn length(&mut self) -> Result<u64, Cause> {
        let count = self
            .rest
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        let (digits, rest) = self.rest.split_at(count);
        let length = str::from_utf8(digits)
            .ok()
            .and_then(|digits| digits.parse().ok())
            .ok_or_else(|| self.expected("an axis length from 0 to 2^64-1"))?;
        self.rest = rest;
        // Python 2 marks long integers.
        self.eat("L");
        Ok(length)
    }

    fn string(&mut self) -> Result<&'a [u8], Cause> {
        // Python 2 marks Unicode strings.
        self.eat("u");
        if let [quote @ (b'\'' | b'"'), rest @ ..] = self.rest
            && let Some(end) = rest.iter().position(|byte| byte == quote)
        {
            self.rest = &rest[end + 1..];
            return Ok(&rest[..end]);
        }
        Err(self.expected("a string"))
    }

    /// Skips white space, and then `token` if it comes next.
    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_ascii_start();
        let rest = self.rest.strip_prefix(token.as_bytes());
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn expect(&mut self, token: &str) -> Result<(), Cause> {
        if self.eat(token) {
            Ok(())
        } else {
            Err(self.expected(&format!("`{token}`")))
        }
    }

    fn expected(&self, what: &str) -> Cause {
        Cause::Header(match excerpt(self.rest).as_str() {
            "" => format!("expected {what}, found the end"),
            found => format!("expected {what}, found `{found}`"),
        })
    }
}

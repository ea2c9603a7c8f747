//! The JSON files that users bring.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::Error;
use super::error::Cause;

/// Several times the index of the largest models, and far less than an array passed by mistake.
const MAX_BYTES: u64 = 100 << 20;

/// `expected` says in errors what the file should be.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, expected: &str) -> Result<T, Error> {
    let unexpected = |why: String| Cause::Json {
        expected: expected.to_owned(),
        why,
    };
    let read = || {
        let mut bytes = Vec::new();
        (File::open(path)?.take(MAX_BYTES + 1)).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            return Err(unexpected(format!("it is larger than {limit} MiB")));
        }
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        serde_json::from_str(&text).map_err(|error| unexpected(error.to_string()))
    };
    read().map_err(|cause| cause.in_file(path))
}

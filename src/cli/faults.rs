//! Faults as the command takes them: several, and from files.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Failure;
use crate::model::injection::Injections;

/// The faults go into one variable, and the kernel lets that have little more.
const LONGEST: u64 = 120_000;

/// The faults of all `values`, each of which holds specs or is `@FILE`. `source` names them in errors.
pub fn gather<'a>(
    source: &str,
    values: impl IntoIterator<Item = &'a OsStr>,
) -> Result<Injections, Failure> {
    let mut all = Injections::default();
    for value in values {
        let more = match (value.as_bytes().strip_prefix(b"@"), value.to_str()) {
            (Some(path), _) => read(Path::new(OsStr::from_bytes(path))),
            (None, Some(text)) => text.parse().map_err(|bad| format!("has {bad}")),
            (None, None) => Err(format!("is {value:?}: it must be UTF-8")),
        };
        let more = more.map_err(|why| Failure::Option(format!("{source} {why}")))?;
        all.0.extend(more.0);
    }
    Ok(all)
}

fn read(path: &Path) -> Result<Injections, String> {
    let mut bytes = Vec::new();
    let len = File::open(path).and_then(|file| file.take(LONGEST + 1).read_to_end(&mut bytes));
    if len.map_err(|error| format!("cannot read {path:?}: {error}"))? as u64 > LONGEST {
        return Err(format!("file {path:?} has more than {LONGEST} bytes"));
    }
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let mut all = Injections::default();
    for (line, number) in text.lines().zip(1..) {
        let more = line.parse::<Injections>();
        let more = more.map_err(|bad| format!("file {path:?}, line {number}, has {bad}"))?;
        all.0.extend(more.0);
    }
    match all.0.is_empty() {
        true => Err(format!("file {path:?} has no fault in it")),
        false => Ok(all),
    }
}

//! Reads fault specs from the command line and from `@FILE` arguments.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Failure;
use softverbs_model::injection::{BadSpec, Injections};
use softverbs_model::text_file::{self, FileError};

/// The version of the fault file format, which is also assumed for a file that names none.
const VERSION: u64 = 1;
/// The faults go into one environment variable, and Linux limits each to 128 KiB (`MAX_ARG_STRLEN`).
const LONGEST: u64 = 120_000;

/// The faults of all `values`, each of which holds specs or is `@FILE`. `source` names them in errors.
pub fn gather<'a>(
    source: &str,
    values: impl IntoIterator<Item = &'a OsStr>,
) -> Result<Injections, Failure> {
    let mut all = Injections::default();
    for value in values {
        let more = match (value.as_bytes().strip_prefix(b"@"), value.to_str()) {
            (Some(path), _) => {
                let path = Path::new(OsStr::from_bytes(path));
                read(path).map_err(|why| format!("file {path:?}: {why}"))
            }
            (None, Some(text)) => text.parse().map_err(|bad| format!("has {bad}")),
            (None, None) => Err(format!("is {value:?}: it must be UTF-8")),
        };
        let more = more.map_err(|why| Failure::Input(format!("{source} {why}")))?;
        all.0.extend(more.0);
    }
    Ok(all)
}

fn read(path: &Path) -> Result<Injections, FileError> {
    let mut all = Injections::default();
    for (number, line) in text_file::lines(&text_file::read(path, LONGEST)?) {
        let more = specs(Injections::without_comment(line));
        all.0
            .extend(more.map_err(|why| FileError::at(number, why))?.0);
    }
    match all.0.is_empty() {
        true => Err("it has no fault in it".to_owned().into()),
        false => Ok(all),
    }
}

fn specs(line: &str) -> Result<Injections, String> {
    if text_file::is_version(line, VERSION)? {
        return Ok(Injections::default());
    }
    text_file::check_encoding(line)?;
    line.parse().map_err(|bad: BadSpec| bad.to_string())
}

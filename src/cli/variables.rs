//! The `SOFTVERBS_` variables that mean nothing, which would otherwise be ignored in silence.

use std::env;

use super::options::DeviceOptions;
use crate::check::options::{ABORT, ALLOW, CHECK, DENY, REPORT, SUPPRESSIONS};
use crate::device::injector::job;
use crate::model::spelling::hint_after;

const PREFIX: &str = "SOFTVERBS_";
/// Of those that we set for our own use.
const INTERNAL: &str = "SOFTVERBS_INTERNAL_";

fn known() -> impl Iterator<Item = &'static str> {
    let others = [
        ABORT,
        ALLOW,
        CHECK,
        DENY,
        REPORT,
        SUPPRESSIONS,
        job::VARIABLE,
    ];
    DeviceOptions::names_of_variables().chain(others)
}

/// A line for each.
pub fn unknown() -> Vec<String> {
    let names = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    names.filter_map(|name| complaint(&name)).collect()
}

fn complaint(name: &str) -> Option<String> {
    let is_known = name.starts_with(INTERNAL) || known().any(|known| known == name);
    let upper = name.to_ascii_uppercase();
    let typed = upper.strip_prefix(PREFIX).filter(|_| !is_known)?;
    let words = known().filter_map(|known| known.strip_prefix(PREFIX));
    let hint = hint_after(PREFIX, typed, words);
    Some(format!("the variable {name:?} is ignored{hint}"))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    /// The constants in the source that name a variable.
    fn declared(directory: &Path) -> Vec<String> {
        let of_file = |path: &Path| -> Vec<String> {
            let text = fs::read_to_string(path).unwrap();
            let values = text
                .split(": &str = \"")
                .filter_map(|rest| rest.split('"').next());
            let names = values.filter(|value| value.starts_with(PREFIX) && *value != PREFIX);
            names.map(String::from).collect()
        };
        let paths = fs::read_dir(directory)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        paths
            .flat_map(|path| {
                if path.is_dir() {
                    declared(&path)
                } else {
                    of_file(&path)
                }
            })
            .collect()
    }

    #[test]
    fn every_variable_that_is_read_is_known() {
        let declared = declared(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
        assert!(declared.len() >= known().count(), "{declared:?}");
        for name in declared {
            assert_eq!(complaint(&name), None);
        }
    }
}

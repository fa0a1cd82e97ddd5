//! The `SOFTVERBS_` variables, which carry the flags to the library.

use std::env;
use std::ffi::OsString;

use super::Failure;
use super::options::DeviceOptions;
use softverbs_model::spelling::hint_after;
use softverbs_observe::check;

const PREFIX: &str = "SOFTVERBS_";
/// The prefix of the variables that softverbs sets for its own use.
const INTERNAL: &str = "SOFTVERBS_INTERNAL_";

/// Names with their values, in the order in which they were first set.
#[derive(Default)]
pub struct Variables(Vec<(&'static str, OsString)>);

impl Variables {
    pub fn get(&self, name: &str) -> Option<OsString> {
        let found = self.0.iter().find(|(other, _)| *other == name);
        found.map(|(_, value)| value.clone())
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|(name, _)| *name)
    }

    pub fn set(&mut self, name: &'static str, value: impl Into<OsString>) {
        match self.0.iter_mut().find(|(other, _)| *other == name) {
            Some((_, old)) => *old = value.into(),
            None => self.0.push((name, value.into())),
        }
    }
}

impl IntoIterator for Variables {
    type Item = (&'static str, OsString);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// The flag that sets a variable, without its dashes.
pub fn flag(variable: &str) -> String {
    let name = variable.trim_start_matches(PREFIX);
    name.to_ascii_lowercase().replace('_', "-")
}

/// Replaces the variable in the library's error message with the flag, if the user typed the flag.
pub fn refuse(message: String, was_flag: impl FnOnce(&str) -> bool) -> Failure {
    Failure::Input(match message.split_once(' ') {
        Some((name, rest)) if was_flag(name) => format!("--{} {rest}", flag(name)),
        _ => message,
    })
}

fn known() -> impl Iterator<Item = &'static str> {
    DeviceOptions::names_of_variables().chain(check::options::VARIABLES)
}

/// A warning for each unknown `SOFTVERBS_` variable, which would otherwise be silently ignored.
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
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let sources = [
            "src",
            "crates/model",
            "crates/observe",
            "crates/device",
            "crates/capi",
        ];
        let declared = sources.map(|source| declared(&root.join(source))).concat();
        assert!(declared.len() >= known().count(), "{declared:?}");
        for name in declared {
            assert_eq!(complaint(&name), None);
        }
    }
}

//! Finds a profile by its name or path, and loads it on top of the profiles that it extends.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::Deserialize;
use toml::de::{DeString, DeTable, DeValue, ValueDeserializer};
use toml::{Spanned, Value};

use super::Profile;
use super::format::{self, VERSION};
use crate::spelling::hint;
use crate::text_file::{self, FileError};

macro_rules! built_in {
    ($($name:literal),*) => {
        [("default", "# The figures are softverbs' own.\nversion = 1\n"), $(($name, include_str!(concat!("built_in/", $name, ".toml")))),*]
    };
}

/// The name and the text of each built-in profile.
pub const BUILT_IN: [(&str, &str); 7] = built_in![
    "mthca-memfull",
    "mthca-memfull-late",
    "mthca-memfree",
    "mlx4",
    "mlx5",
    "rxe"
];

const TOP_KEYS: [&str; 3] = ["version", "extends", "description"];
const LONGEST_FILE: u64 = 1 << 20;
const LONGEST_CHAIN: usize = 16;

/// Loads a built-in profile by its name, or a file by its path.
impl FromStr for Profile {
    type Err = FileError;

    fn from_str(name_or_path: &str) -> Result<Self, FileError> {
        find(name_or_path, &[])
    }
}

impl Profile {
    /// Whether the argument is the path of a file, rather than the name of a built-in profile.
    pub fn is_path(name_or_path: &str) -> bool {
        name_or_path.contains(['/', '.'])
    }

    /// Loads a profile from text. A relative path in `extends` starts at the working directory.
    pub fn from_toml(text: &str) -> Result<Self, FileError> {
        ProfileFile::parse(text)?.read(&[])
    }
}

/// Loads the profile `name`. `chain` lists the files that extend it, with the nearest last.
fn find(name: &str, chain: &[PathBuf]) -> Result<Profile, FileError> {
    if Profile::is_path(name) {
        let beside = chain.last().and_then(|file| file.parent());
        return open(&beside.unwrap_or(Path::new("")).join(name), chain);
    }
    let names = BUILT_IN.map(|(name, _)| name);
    match BUILT_IN.iter().find(|(known, _)| *known == name) {
        Some((_, text)) => ProfileFile::parse(text)?.read(&[]),
        None => Err(FileError::from(format!(
            "it must be one of {}, or a path with a '/' or a '.' in it{}",
            names.join(", "),
            hint(name, names),
        ))),
    }
}

fn open(path: &Path, chain: &[PathBuf]) -> Result<Profile, FileError> {
    let text = text_file::read(path, LONGEST_FILE)?;
    // A pipe has no canonical path.
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    if chain.contains(&path) {
        return Err("the profiles extend each other in a circle"
            .to_owned()
            .into());
    } else if chain.len() == LONGEST_CHAIN {
        return Err(format!("more than {LONGEST_CHAIN} files extend each other").into());
    }
    ProfileFile::parse(&text)?.read(&[chain, &[path]].concat())
}

fn line_of(text: &str, offset: usize) -> usize {
    let before = text.bytes().take(offset);
    1 + before.filter(|byte| *byte == b'\n').count()
}

/// The text of a profile, and its parsed TOML with the position of each key and value.
struct ProfileFile<'a> {
    text: &'a str,
    top: DeTable<'a>,
}

type FileKey<'a> = Spanned<DeString<'a>>;
type FileValue<'a> = Spanned<DeValue<'a>>;

fn deserialize<'a, T: Deserialize<'a>>(value: &FileValue<'a>) -> Option<T> {
    T::deserialize(ValueDeserializer::from(value.clone())).ok()
}

impl<'a> ProfileFile<'a> {
    fn parse(text: &'a str) -> Result<Self, FileError> {
        let top = DeTable::parse(text).map_err(|error| {
            let line = error.span().map(|span| line_of(text, span.start));
            let cause = match text.contains("hca_id:") {
                true => {
                    "this is not TOML; `softverbs profile import` reads the output of ibv_devinfo"
                        .into()
                }
                false => error.message().into(),
            };
            FileError { line, cause }
        })?;
        Ok(Self {
            text,
            top: top.into_inner(),
        })
    }

    fn read(&self, chain: &[PathBuf]) -> Result<Profile, FileError> {
        self.check_version()?;
        let base = match self.top.get("extends") {
            Some(base) => {
                let name = base.get_ref().as_str();
                let name = name
                    .ok_or_else(|| self.bad_value("extends", base, "it must be text in quotes"))?;
                find(name, chain).map_err(|why| self.bad_value("extends", base, why))?
            }
            None => Profile::default(),
        };
        let mut profile = self.overlay(&base)?;
        self.fit_max_sge(&mut profile)?;
        Ok(profile)
    }

    /// Checks the version before anything else, because a newer file may have unknown keys.
    fn check_version(&self) -> Result<(), FileError> {
        let missing = format!("the file must begin with `version = {VERSION}`");
        let value = self
            .top
            .get("version")
            .ok_or_else(|| self.at(0..0, missing))?;
        text_file::check_version(deserialize(value), VERSION)
            .map_err(|why| self.bad_value("version", value, why))
    }

    /// Serializes `base`, replaces the values that this file sets, and deserializes the result.
    fn overlay(&self, base: &Profile) -> Result<Profile, FileError> {
        let mut merged = format::to_value(base);
        for (name, value) in &self.top {
            let table = &**name.get_ref();
            if merged.get(table).is_some_and(Value::is_table) {
                let not_a_table = || self.at(name.span(), format!("[{table}] must be a table"));
                for (key, value) in value.get_ref().as_table().ok_or_else(not_a_table)? {
                    self.set(&mut merged, Some(table), key, value)?;
                }
            } else if !matches!(table, "version" | "extends") {
                self.set(&mut merged, None, name, value)?;
            }
        }
        Profile::deserialize(merged).map_err(|error| error.message().to_owned().into())
    }

    /// Makes sure that a QP with `max_sge` SGEs can be created. If a file sets the largest WQE size
    /// but not `max_sge`, then `max_sge` becomes as many as fit.
    fn fit_max_sge(&self, profile: &mut Profile) -> Result<(), FileError> {
        let given = |table, key| self.top.get(table)?.get_ref().get(key);
        let (size, most) = (profile.wqe.max_size, profile.wqe.max_sges());
        let sges = &mut profile.limits.max_sge;
        match (given("limits", "max_sge"), given("entry", "max_size")) {
            _ if most == 0 => Err(self.at(
                self.top.get("entry").map_or(0..0, Spanned::span),
                format!("an entry of {size} bytes has no room for a list behind its headers"),
            )),
            (Some(value), _) if *sges > most => Err(self.bad_value(
                "max_sge",
                value,
                format!("an entry of {size} bytes holds only {most}; raise max_size in [entry]"),
            )),
            (None, Some(_)) => {
                *sges = most;
                Ok(())
            }
            _ => {
                *sges = most.min(*sges);
                Ok(())
            }
        }
    }

    /// Checks one value of this file, and stores it in `merged`.
    fn set(
        &self,
        merged: &mut Value,
        table: Option<&str>,
        key: &FileKey<'_>,
        value: &FileValue<'_>,
    ) -> Result<(), FileError> {
        let name = &**key.get_ref();
        let old = match table {
            Some(table) => merged[table].get_mut(name),
            None => merged.get_mut(name),
        };
        let Some(old) = old else {
            return Err(self.at(key.span(), unknown_key(merged, table, name)));
        };
        *old = format::check(table.unwrap_or_default(), name, old, deserialize(value))
            .map_err(|why| self.bad_value(name, value, why))?;
        // Only a string's own type can validate it. Doing that now gives the error this line.
        if old.is_str() {
            Profile::deserialize(merged.clone())
                .map_err(|error| self.bad_value(name, value, error.message()))?;
        }
        Ok(())
    }

    fn bad_value(&self, key: &str, value: &FileValue<'_>, why: impl Display) -> FileError {
        let written = match value.get_ref() {
            DeValue::String(text) => format!("{text:?}"),
            DeValue::Table(_) => "a table".into(),
            DeValue::Array(_) => "an array".into(),
            _ => self.text[value.span()].into(),
        };
        self.at(value.span(), format!("{key} is {written}: {why}"))
    }

    fn at(&self, span: Range<usize>, cause: String) -> FileError {
        FileError::at(line_of(self.text, span.start), cause)
    }
}

/// Says which table a misplaced key belongs in, or suggests the spelling of a key of `table`.
fn unknown_key(profile: &Value, table: Option<&str>, key: &str) -> String {
    let tables = || format::tables(profile);
    let siblings: Vec<_> = match tables().find(|(name, _)| Some(*name) == table) {
        Some((_, keys)) => keys.keys().map(String::as_str).collect(),
        None => (TOP_KEYS.into_iter().chain(tables().map(|(name, _)| name))).collect(),
    };
    match tables().find(|(_, keys)| keys.contains_key(key)) {
        Some((home, _)) => format!("{key} belongs in [{home}]"),
        None if TOP_KEYS.contains(&key) => format!("{key} belongs above the first table"),
        None => format!("{key:?} is not known{}", hint(key, siblings)),
    }
}

//! What serde's derives do not say about the profile format: the valid values of each key, and how
//! a profile is printed. Each error message here completes "KEY is VALUE: ".

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use toml::Value;

use super::Profile;
use crate::{QpType, text_file};

pub const VERSION: u64 = 1;

/// The largest limit that the `int` members of `struct ibv_device_attr` can report.
const INT_MAX: i64 = i32::MAX as i64;
/// The longest string that fits `fw_ver` in that structure.
const MAX_LABEL_LEN: usize = 63;

fn valid_range(table: &str, key: &str) -> RangeInclusive<i64> {
    match key {
        "vendor_id" | "pci_vendor_id" => 0..=0xff_ffff,
        _ if matches!(table, "device" | "advertised") => 0..=u32::MAX.into(),
        "max_msg_sz" => 1..=1 << 31,
        "max_qp" | "max_qp_wr" | "max_sge" | "max_cq" | "max_cqe" => 1..=INT_MAX,
        "max_mr" | "max_pd" | "num_comp_vectors" => 1..=INT_MAX,
        "min_size" | "max_size" => 16..=4096,
        "gid_tbl_len" | "step" | "inline_segment" => 0..=4096,
        "connected_header" | "datagram_header" | "xrc_header" | "inline_header" => 0..=1024,
        _ => 0..=INT_MAX,
    }
}

/// Checks that `new` has the same type as the key's `old` value, and is in the key's range.
pub fn check(table: &str, key: &str, old: &Value, new: Option<Value>) -> Result<Value, String> {
    let number = new.as_ref().and_then(Value::as_integer).unwrap_or(-1);
    let text = new.as_ref().and_then(Value::as_str);
    let one_of = |all: &[i64]| (all.contains(&number), format!("one of {all:?}"));
    let (is_valid, expected) = match (old, key) {
        (Value::Boolean(_), _) => (
            matches!(new, Some(Value::Boolean(_))),
            "true or false".into(),
        ),
        (_, "fw_ver" | "board_id") if text.is_some_and(|text| text.len() > MAX_LABEL_LEN) => {
            return Err(format!("it must have at most {MAX_LABEL_LEN} bytes"));
        }
        (Value::String(_), _) => (text.is_some(), "text in quotes".into()),
        (_, "max_mtu") => one_of(&[256, 512, 1024, 2048, 4096]),
        (_, "active_width") => one_of(&[1, 2, 4, 8, 12]),
        (_, "max_mr_size") => (
            number >= 0,
            "a number of bytes below 2^63, or 0 for any".into(),
        ),
        _ => {
            let (min, max) = valid_range(table, key).into_inner();
            let expected = format!("a whole number from {min} to {max}");
            ((min..=max).contains(&number), expected)
        }
    };
    text_file::check_encoding(text.unwrap_or_default())?;
    (new.filter(|_| is_valid)).ok_or_else(|| format!("it must be {expected}"))
}

/// For `#[serde(with)]`: a value that is stored as a string, through `Display` and `FromStr`.
pub mod text {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};
    use std::{fmt::Display, str::FromStr};

    pub fn serialize<S: Serializer>(value: &impl Display, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(value)
    }

    pub fn deserialize<'de, T: FromStr<Err: Display>, D: Deserializer<'de>>(
        input: D,
    ) -> Result<T, D::Error> {
        String::deserialize(input)?.parse().map_err(Error::custom)
    }
}

/// Quotes a TOML string. A JSON string is also one unless it has a DEL, which no profile has.
pub fn quoted(text: impl Display) -> impl Display {
    serde_json::Value::from(text.to_string())
}

pub fn to_value(profile: &Profile) -> Value {
    Value::try_from(profile).expect("every value of a profile fits TOML")
}

/// Formats a value as `ibv_devinfo` does, with ids and flags in hexadecimal.
fn spell(table: &str, key: &str, value: &Value) -> String {
    let is_hex = table == "advertised" || matches!(key, "vendor_id" | "pci_vendor_id" | "hw_ver");
    match value {
        Value::Integer(number) if is_hex => format!("{number:#x}"),
        _ => serde_json::json!(value).to_string(),
    }
}

/// Prints a file that sets every key, and so extends nothing.
impl Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "version = {VERSION}")?;
        writeln!(f, "description = {}", quoted(&self.description))?;
        let mut reported = self.clone();
        reported.limits = self.limits.clamped();
        reported.limits.max_sge = self.reported_sges();
        let reported = to_value(&reported);
        for (table, keys) in tables(&to_value(self)) {
            writeln!(f, "\n[{table}]")?;
            for (key, value) in keys {
                write!(f, "{key} = {}", spell(table, key, value))?;
                let reported = &reported[table][key];
                if reported != value {
                    write!(f, " # the device reports {}", spell(table, key, reported))?;
                }
                writeln!(f)?;
            }
            if table == "entry" {
                let [connected, datagram] =
                    [QpType::Rc, QpType::Ud].map(|qp_type| self.wqe.max_inline(qp_type));
                writeln!(
                    f,
                    "# So max_inline_data is at most {connected} on RC and UC, and {datagram} on UD."
                )?;
            }
        }
        Ok(())
    }
}

/// The tables of a serialized profile, with their names.
pub fn tables(profile: &Value) -> impl Iterator<Item = (&str, &toml::Table)> {
    let entries = profile.as_table().into_iter().flatten();
    entries.filter_map(|(name, value)| Some((name.as_str(), value.as_table()?)))
}

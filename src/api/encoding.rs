//! The text and serde encodings of the values that peers exchange. Both are the hexadecimal form of
//! the value's bytes.

use super::{Error, Result};

pub fn from_hex<const N: usize>(attribute: &'static str, text: &str) -> Result<[u8; N]> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let (pairs, rest) = text.trim().as_bytes().as_chunks();
    let bytes = pairs
        .iter()
        .map(|[high, low]| Some((digit(*high)? << 4 | digit(*low)?) as u8));
    let bytes = bytes
        .collect::<Option<Vec<u8>>>()
        .filter(|_| rest.is_empty());
    let bytes = bytes.ok_or(Error::invalid(
        attribute,
        "is not pairs of hexadecimal digits",
    ))?;
    exactly(attribute, &bytes)
}

pub fn exactly<const N: usize>(attribute: &'static str, bytes: &[u8]) -> Result<[u8; N]> {
    bytes
        .try_into()
        .map_err(|_| Error::invalid(attribute, "has the wrong length"))
}

/// Implements `Display`, `FromStr` and the serde traits for a type that has `ENCODED_LEN`,
/// `to_bytes` and `from_bytes`.
macro_rules! text_forms {
    ($type:ty, $name:literal) => {
        /// Shows the value's bytes in hexadecimal, which `parse` reads back.
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.to_bytes()
                    .iter()
                    .try_for_each(|byte| write!(f, "{byte:02x}"))
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::api::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                Self::from_bytes(&$crate::api::encoding::from_hex::<{ Self::ENCODED_LEN }>(
                    $name, text,
                )?)
            }
        }

        /// Serializes the value as the string that `Display` shows.
        #[cfg(feature = "serde")]
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(super) use text_forms;

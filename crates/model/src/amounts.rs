//! The settings that are numbers with a range or a unit.

use std::str::FromStr;

/// How many devices a process has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceCount(u8);

impl DeviceCount {
    pub fn get(self) -> usize {
        self.0.into()
    }
}

impl Default for DeviceCount {
    fn default() -> Self {
        Self(1)
    }
}

impl FromStr for DeviceCount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let count = text.parse().ok().filter(|count| (1..=16).contains(count));
        count.map(Self).ok_or("it must be a number from 1 to 16")
    }
}

/// The UDP port that packets are sent from and to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpPort(u16);

impl UdpPort {
    pub fn get(self) -> u16 {
        self.0
    }
}

/// The port that IANA has assigned to RoCEv2.
impl Default for UdpPort {
    fn default() -> Self {
        Self(4791)
    }
}

impl FromStr for UdpPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let port = text.parse().ok().filter(|port| *port != 0);
        port.map(Self).ok_or("it must be a number from 1 to 65535")
    }
}

/// The most bytes that a process may lock, if there is a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LockLimit(pub Option<u64>);

/// As for `ulimit`, every unit is a power of 1024.
impl FromStr for LockLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        if text == "unlimited" {
            return Ok(Self(None));
        }
        parse_bytes(&text)
            .map(|bytes| Self(Some(bytes)))
            .ok_or("it must be a whole number of bytes, such as 65536, 64K or 8M, or unlimited")
    }
}

/// Reads a size such as `65536`, `64K` or `8 MiB`. As for `ulimit`, every unit is a power of 1024.
pub fn parse_bytes(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let shift = match &text[number.len()..] {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        "t" | "tb" | "tib" => Some(40),
        _ => None,
    };
    let number = number.trim_end().parse::<u64>().ok();
    number
        .zip(shift)
        .and_then(|(number, shift)| number.checked_mul(1 << shift))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_limit_has_binary_units() {
        let bytes = |text: &str| text.parse::<LockLimit>().map(|limit| limit.0);
        assert_eq!(bytes("65536"), Ok(Some(65536)));
        assert_eq!(bytes("64k"), Ok(Some(65536)));
        assert_eq!(bytes("8 MiB"), Ok(Some(8 << 20)));
        assert_eq!(bytes("unlimited"), Ok(None));
        for text in ["-1", "1.5G", "M", "8 Mbit", "99999999999T", "8é"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }
}

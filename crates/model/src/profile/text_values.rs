//! The values of a profile that are written as text.

use std::fmt;
use std::str::FromStr;

/// One line of text without control characters, which is safe in sysfs and on a terminal.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Label(String);

impl Label {
    pub(super) fn of(text: &'static str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Label {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.contains(char::is_control) {
            false => Ok(Self(text.into())),
            true => Err("it must be one line, with no control characters"),
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// The speed of one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Speed {
    name: &'static str,
    /// The code that `ibv_query_port` reports in `active_speed`.
    pub code: u8,
    /// The lane's data rate, in units of 100 Mb/s.
    pub rate: u32,
}

impl Speed {
    pub const EDR: Self = Self::new("EDR", 32, 250);
    pub const ALL: [Self; 8] = [
        Self::new("SDR", 1, 25),
        Self::new("DDR", 2, 50),
        Self::new("QDR", 4, 100),
        Self::new("FDR10", 8, 100),
        Self::new("FDR", 16, 140),
        Self::EDR,
        Self::new("HDR", 64, 500),
        Self::new("NDR", 128, 1000),
    ];

    const fn new(name: &'static str, code: u8, rate: u32) -> Self {
        Self { name, code, rate }
    }
}

impl FromStr for Speed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = Self::ALL.into_iter();
        all.find(|speed| speed.name.eq_ignore_ascii_case(text))
            .ok_or("it must be SDR, DDR, QDR, FDR10, FDR, EDR, HDR or NDR")
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

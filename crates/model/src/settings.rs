//! The device's settings. The command's options and the library's environment variables are parsed
//! by the same code.

use std::ffi::OsString;
use std::fmt;
use std::str::FromStr;

use super::amounts::{DeviceCount, LockLimit, UdpPort};
use super::injection::{BadSpec, Injections};
use super::spelling::hint;
use super::{Error, LinkLayer, Profile, Result, Seed};

pub const PROFILE: &str = "SOFTVERBS_PROFILE";
pub const DEVICES: &str = "SOFTVERBS_DEVICES";
pub const MEMLOCK: &str = "SOFTVERBS_MEMLOCK";
pub const NETDEV: &str = "SOFTVERBS_NETDEV";
pub const LINK_LAYER: &str = "SOFTVERBS_LINK_LAYER";
pub const DEVICE_NAME: &str = "SOFTVERBS_DEVICE_NAME";
pub const FABRIC: &str = "SOFTVERBS_FABRIC";
pub const LOG: &str = "SOFTVERBS_LOG";
pub const LINK: &str = "SOFTVERBS_LINK";
pub const UDP_PORT: &str = "SOFTVERBS_UDP_PORT";
pub const PCAP: &str = "SOFTVERBS_PCAP";
pub const FAULT: &str = "SOFTVERBS_FAULT";
pub const MAP_MEMORY: &str = "SOFTVERBS_MAP_MEMORY";
pub const SHAKE: &str = "SOFTVERBS_SHAKE";
pub const SEED: &str = "SOFTVERBS_SEED";
/// Only the command reads this. It preloads another library, which passes calls to the system's.
pub const SYSTEM: &str = "SOFTVERBS_SYSTEM";
/// Lets the test suite show that the fast path changes no result.
pub const NO_FAST_PATH: &str = "SOFTVERBS_INTERNAL_NO_FAST_PATH";

/// The settings of one device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The network interface. By default the best one is chosen.
    pub netdev: Option<String>,
    /// The profile, with any overrides of its device name and link layer applied.
    pub profile: Profile,
    /// How many such devices the process has.
    pub devices: DeviceCount,
    pub memlock: LockLimit,
    /// Only processes with the same fabric reach each other.
    pub fabric: String,
    pub log: LogLevel,
    pub link: LinkChoice,
    pub udp_port: UdpPort,
    /// The file that packets are appended to. `%p` stands for the process id.
    pub pcap: Option<String>,
    /// The faults that are armed at start-up.
    pub faults: Injections,
    /// Whether registered pages are moved to shared memory that peers can map.
    pub maps_memory: bool,
    /// Whether the device randomizes what the verbs leave unspecified. See [`crate::shake`].
    pub shakes: bool,
    /// Whether every request takes the slow path, and none is staged.
    pub has_no_fast_path: bool,
    /// The random seed. If none is given and [`Settings::is_random`], the command picks one.
    pub seed: Seed,
}

impl Settings {
    /// Reads the variables through `lookup`. An empty variable counts as unset.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let mut profile: Profile = variable(&lookup, PROFILE)?.unwrap_or_default();
        let (name, link_layer) = (
            variable(&lookup, DEVICE_NAME)?,
            variable(&lookup, LINK_LAYER)?,
        );
        profile.identity.name = name.unwrap_or(profile.identity.name);
        profile.port.link_layer = link_layer.unwrap_or(profile.port.link_layer);
        let settings = Self {
            netdev: variable(&lookup, NETDEV)?,
            profile,
            devices: variable(&lookup, DEVICES)?.unwrap_or_default(),
            memlock: variable(&lookup, MEMLOCK)?.unwrap_or_default(),
            fabric: variable(&lookup, FABRIC)?.unwrap_or_default(),
            log: variable(&lookup, LOG)?.unwrap_or_default(),
            link: variable(&lookup, LINK)?.unwrap_or_default(),
            udp_port: variable(&lookup, UDP_PORT)?.unwrap_or_default(),
            pcap: variable(&lookup, PCAP)?,
            faults: (variable::<String>(&lookup, FAULT)?
                .unwrap_or_default()
                .parse())
            .map_err(refuse_fault)?,
            maps_memory: switch(&lookup, MAP_MEMORY)?,
            shakes: switch(&lookup, SHAKE)?,
            has_no_fast_path: switch(&lookup, NO_FAST_PATH)?,
            seed: variable(&lookup, SEED)?.unwrap_or_default(),
        };
        if (settings.link, settings.profile.port.link_layer)
            == (LinkChoice::Udp, LinkLayer::InfiniBand)
        {
            return Err(Error::Setting(format!(
                "{LINK} is \"udp\": an InfiniBand port has no IP address to send from"
            )));
        }
        let names = settings.device_names()?;
        let names: Vec<_> = names.iter().map(DeviceName::as_str).collect();
        (settings.faults.check(&settings, &names)).map_err(refuse_fault)?;
        Ok(settings)
    }

    /// The names of the devices, made by counting up the number at the end of the first.
    pub fn device_names(&self) -> Result<Vec<DeviceName>> {
        let first = &self.profile.identity.name;
        let stem = first.0.trim_end_matches(|c: char| c.is_ascii_digit());
        let (digits, width) = (&first.0[stem.len()..], first.0.len() - stem.len());
        let later = (1..self.devices.get()).map(|place| {
            let number = digits.parse::<u64>().map_or(0, u128::from) + place as u128;
            format!("{stem}{number:0width$}").parse().map_err(|_| {
                let count = self.devices.get();
                Error::Setting(format!(
                    "{DEVICES} is {count}: {first} is too long to be numbered"
                ))
            })
        });
        [Ok(first.clone())].into_iter().chain(later).collect()
    }

    /// Whether any behaviour depends on the seed.
    pub fn is_random(&self) -> bool {
        self.shakes || self.faults.0.iter().any(|fault| fault.is_random())
    }
}

fn refuse_fault(bad: BadSpec) -> Error {
    Error::Setting(format!("{FAULT} has {bad}"))
}

fn variable<T>(lookup: &impl Fn(&str) -> Option<OsString>, name: &str) -> Result<Option<T>>
where
    T: FromStr<Err: fmt::Display>,
{
    let Some(value) = lookup(name).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let refuse = |why: &dyn fmt::Display| Error::Setting(format!("{name} is {value:?}: {why}"));
    let text = value.to_str().ok_or_else(|| refuse(&"it must be UTF-8"))?;
    text.parse().map(Some).map_err(|why| refuse(&why))
}

/// Whether the variable `name` turns something on.
pub fn switch(lookup: &impl Fn(&str) -> Option<OsString>, name: &str) -> Result<bool> {
    Ok(variable(lookup, name)?.is_some_and(|Switch(is_on)| is_on))
}

/// A boolean setting. It also accepts YAML's words for yes and no, which CI jobs tend to use.
struct Switch(bool);

impl FromStr for Switch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(Self(true)),
            "0" | "false" | "no" | "off" => Ok(Self(false)),
            _ => Err("it must be 0 or 1"),
        }
    }
}

/// How much the library logs on stderr.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogLevel {
    Off,
    /// The first failure of each kind.
    #[default]
    Warn,
    /// Every failure, and each peer and transition.
    Debug,
}

/// How peers are reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkChoice {
    /// Shared memory where that is possible, and otherwise UDP.
    #[default]
    Auto,
    Shm,
    Udp,
}

/// Implements `FromStr` and `Display` for a setting whose values are keywords.
macro_rules! words {
    ($type:ty, $rule:literal, $($word:literal => $variant:ident),*) => {
        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)*
                    _ => Err(format!("{}{}", $rule, hint(text, [$($word),*]))),
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $word,)*
                })
            }
        }
    };
}

words!(LogLevel, "it must be off, warn or debug", "off" => Off, "warn" => Warn, "debug" => Debug);
words!(LinkChoice, "it must be auto, shm or udp", "auto" => Auto, "shm" => Shm, "udp" => Udp);
words!(LinkLayer, "it must be ethernet or infiniband", "ethernet" => Ethernet, "infiniband" => InfiniBand);

/// A name that fits `struct ibv_device` and is a plain file name in sysfs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceName(String);

impl DeviceName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for DeviceName {
    fn default() -> Self {
        Self("softverbs0".into())
    }
}

impl FromStr for DeviceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
        if (1..64).contains(&text.len()) && text.chars().all(is_plain) && !text.starts_with('.') {
            Ok(Self(text.into()))
        } else {
            Err("it must be 1 to 63 letters, digits, '_', '-' or '.', and not begin with '.'")
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::from_variables(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn an_empty_variable_is_unset() {
        assert_eq!(with(DEVICE_NAME, ""), Ok(Settings::default()));
    }

    #[test]
    fn a_switch_takes_the_usual_words() {
        let shakes = |value| with(SHAKE, value).ok().map(|settings| settings.shakes);
        assert_eq!(["1", "True", "yes", "ON"].map(shakes), [Some(true); 4]);
        assert_eq!(["0", "false", "No", "off"].map(shakes), [Some(false); 4]);
        assert_eq!(["2", "maybe"].map(shakes), [None; 2]);
    }

    #[test]
    fn a_bad_value_is_named_and_stays_text() {
        assert_eq!(
            with(LOG, "\x1b[2J").unwrap_err().to_string(),
            r#"SOFTVERBS_LOG is "\u{1b}[2J": it must be off, warn or debug"#
        );
    }

    #[test]
    fn later_devices_count_up_from_the_first() {
        for (first, second) in [("mlx5_9", "mlx5_10"), ("hca", "hca1"), ("ib007", "ib008")] {
            let mut settings = with(DEVICE_NAME, first).unwrap();
            settings.devices = "2".parse().unwrap();
            let names = settings.device_names().unwrap();
            assert_eq!([names[0].as_str(), names[1].as_str()], [first, second]);
        }
    }

    #[test]
    fn a_device_name_cannot_be_a_path() {
        for name in ["..", "a/b", &"x".repeat(64)] {
            assert!(with(DEVICE_NAME, name).is_err(), "{name}");
        }
    }
}

//! Writes the profile of a device that `ibv_devinfo -v` has described.
//!
//! What that does not show, such as entry sizes and quirks, comes from the built-in profile of the
//! same driver.

use std::fmt::Display;

use super::devinfo::{self, Device, Fact, Facts};
use softverbs_model::profile::{Profile, Speed, quoted};
use softverbs_model::spelling::hint;
use softverbs_model::text_file::FileError;

/// The limits that have the same name in both, and that every version prints.
const LIMITS: [&str; 17] = [
    "max_qp",
    "max_qp_wr",
    "max_sge_rd",
    "max_cq",
    "max_cqe",
    "max_mr",
    "max_pd",
    "max_qp_rd_atom",
    "max_qp_init_rd_atom",
    "max_mw",
    "max_mcast_grp",
    "max_mcast_qp_attach",
    "max_total_mcast_qp_attach",
    "max_ah",
    "max_srq",
    "max_srq_wr",
    "max_srq_sge",
];

/// Features, with their bits in `device_cap_flags`. Older versions do not name them all.
const CAPABILITIES: [(&str, u64); 4] = [
    ("srq_resize", 1 << 13),
    ("xrc", 1 << 20),
    ("invalidation", 1 << 21),
    ("type_2_windows", 1 << 24),
];
/// The bit of `device_cap_flags` for windows of either type.
const WINDOWS: u64 = 1 << 17 | 1 << 24;

/// The names that are printed under `general_odp_caps`, and under each transport's, from bit 0 up.
const GENERAL_PAGING: &[&str] = &["ODP_SUPPORT", "ODP_SUPPORT_IMPLICIT"];
const TRANSPORT_PAGING: &[&str] = &[
    "SUPPORT_SEND",
    "SUPPORT_RECV",
    "SUPPORT_WRITE",
    "SUPPORT_READ",
    "SUPPORT_ATOMIC",
    "SUPPORT_SRQ",
    "SUPPORT_FLUSH",
    "SUPPORT_ATOMIC_WRITE",
];

/// Amazon's, as its EFA adapters report it.
const EFA_VENDOR: u64 = 0x1d0f;

pub struct Imported {
    pub file: String,
    /// Choices that were made for the user.
    pub notes: Vec<String>,
}

pub fn import(text: &str, wanted: Option<&str>) -> Result<Imported, FileError> {
    let devices = devinfo::devices(text);
    let mut import = Import {
        device: choose(&devices, wanted)?,
        lines: Vec::new(),
        notes: Vec::new(),
    };
    let name = &import.device.name.value;
    if wanted.is_none() && devices.iter().any(|other| other.name.value != *name) {
        let names = names(&devices);
        let note = format!("the text has {names:?}; this is {name:?}, and --device takes another");
        import.notes.push(note);
    }
    import.write()?;
    let file: String = (import.lines.iter().flat_map(|(text, _)| [text, "\n"])).collect();
    // Whatever is printed can be loaded. A mistake is given the line of the paste that it came from.
    Profile::from_toml(&file).map_err(|FileError { line, cause }| FileError {
        line: line.and_then(|line| import.lines.get(line - 1)?.1),
        cause,
    })?;
    let notes = import.notes;
    Ok(Imported { file, notes })
}

fn names(devices: &[Device]) -> Vec<&str> {
    devices.iter().map(|device| &*device.name.value).collect()
}

fn choose<'a>(devices: &'a [Device], wanted: Option<&str>) -> Result<&'a Device, FileError> {
    let is_wanted = |device: &&Device| wanted.is_none_or(|name| device.name.value == name);
    // A report may have the short output before the long one.
    let lacks = |device: &&Device| {
        let is_short = device.facts.get("max_qp").is_none();
        (is_short, device.active_port().is_none())
    };
    let chosen = devices.iter().filter(is_wanted).min_by_key(lacks);
    chosen.ok_or_else(|| match wanted.filter(|_| !devices.is_empty()) {
        Some(name) => {
            let (names, hint) = (names(devices), hint(name, names(devices)));
            format!("there is no device {name:?}, only {names:?}{hint}").into()
        }
        None => "no line has \"hca_id:\", so this is not the output of ibv_devinfo -v"
            .to_owned()
            .into(),
    })
}

/// The built-in profile of the adapter's driver. Resellers change the vendor, but not the part.
fn base(name: &str, vendor: u64, part: u64, firmware: &str) -> &'static str {
    let version: Vec<u64> = firmware.split('.').flat_map(str::parse).collect();
    // The first releases with the SRQ limit event are assumed.
    let is_late = (vec![3, 4]..vec![4]).contains(&version) || version >= vec![4, 7, 400];
    let is_mellanox = vendor == 0x02c9;
    match part {
        25208 if version >= vec![5] => "mthca-memfree",
        23108 | 25208 if is_late => "mthca-memfull-late",
        23108 | 25208 => "mthca-memfull",
        24204 | 25204 | 25218 => "mthca-memfree",
        _ if name.starts_with("mlx4") => "mlx4",
        _ if name.starts_with("mlx5") => "mlx5",
        4098..=4112 | 25408..=26488 if is_mellanox => "mlx4",
        _ if is_mellanox => "mlx5",
        _ if name.starts_with("rxe") || vendor == 0xff_ffff => "rxe",
        _ => "default",
    }
}

struct Import<'a> {
    device: &'a Device,
    /// Each line of the profile, with the line of the paste that it comes from.
    lines: Vec<(String, Option<usize>)>,
    notes: Vec<String>,
}

fn refuse(fact: &Fact, why: &str) -> FileError {
    FileError::at(
        fact.line,
        format!("{} is {:?}: {why}", fact.key, fact.value),
    )
}

fn number(fact: &Fact) -> Result<u64, FileError> {
    let why = || refuse(fact, "it must be a number");
    fact.number().ok_or_else(why)
}

/// Refuses an adapter that is neither InfiniBand nor RoCE. Old versions print no transport.
fn check_transport(device: &Device) -> Result<(), FileError> {
    let vendor = device.facts.get("vendor_id").and_then(Fact::number);
    let transport = device.facts.get("transport");
    let (line, kind) = match transport {
        _ if vendor == Some(EFA_VENDOR) => (
            device.name.line,
            "an AWS EFA adapter, which has SRD in place of RC".into(),
        ),
        Some(fact) if fact.value.starts_with("iWARP") => {
            (fact.line, "an iWARP adapter, which runs over TCP".into())
        }
        Some(fact) if !fact.value.starts_with("InfiniBand") && fact.code() != Some(0) => (
            fact.line,
            format!("an adapter with the transport {:?}", fact.value),
        ),
        _ => return Ok(()),
    };
    let name = &device.name.value;
    let cause = format!("{name:?} is {kind}; softverbs can stand in only for InfiniBand and RoCE");
    Err(FileError::at(line, cause))
}

impl<'a> Import<'a> {
    fn write(&mut self) -> Result<(), FileError> {
        let device = self.device;
        let name = &device.name.value;
        check_transport(device)?;
        let [vendor, part, firmware] =
            ["vendor_id", "vendor_part_id", "fw_ver"].map(|key| self.need(key));
        let (vendor, part, firmware) = (vendor?, part?, firmware?);
        let base = base(name, number(vendor)?, number(part)?, &firmware.value);
        if base == "default" {
            self.notes.push(format!(
                "no built-in profile has the driver of {name:?}: its inline limit and quirks are the default's"
            ));
        }
        self.plain("# From `ibv_devinfo -v`. What that does not show is taken from the profile that this extends.");
        self.plain("version = 1");
        self.plain(format_args!("extends = {}", quoted(base)));
        self.put(
            "description",
            quoted(format!("{name}, imported")),
            &device.name,
        );

        self.plain("\n[device]");
        self.put("name", quoted(name), &device.name);
        self.put("vendor_id", format_args!("{:#x}", number(vendor)?), vendor);
        self.put("vendor_part_id", number(part)?, part);
        let hardware = self.need("hw_ver")?;
        self.put("hw_ver", format_args!("{:#x}", number(hardware)?), hardware);
        self.put("fw_ver", quoted(&firmware.value), firmware);
        match device.facts.get("board_id") {
            Some(board) => self.put("board_id", quoted(&board.value), board),
            None => self.plain("board_id = \"\""),
        }
        self.port()?;
        self.limits()?;
        self.list(base)?;
        self.features(base)?;
        self.advertised()
    }

    fn port(&mut self) -> Result<(), FileError> {
        let device = self.device;
        let Some(port) = device.active_port().or(device.ports.first()) else {
            return Err(self.lacks("port"));
        };
        self.plain("\n[port]");
        // Versions from before RoCE do not print it.
        match port.get("link_layer") {
            Some(fact) if ["IB", "Unspecified"].contains(&&*fact.value) => {
                self.put("link_layer", quoted("infiniband"), fact)
            }
            Some(fact) => self.put("link_layer", quoted(fact.value.to_lowercase()), fact),
            None => self.plain("link_layer = \"infiniband\""),
        }
        // Nor do older ones print the types of GIDs.
        let typed = |gid_type| port.0.iter().find(|fact| fact.value.ends_with(gid_type));
        if let Some(fact) = typed("RoCE v1").or(typed("RoCE v2")) {
            self.put("roce_v1", typed("RoCE v1").is_some(), fact);
        }
        for key in ["gid_tbl_len", "max_mtu", "max_msg_sz"] {
            let fact = port.get(key).ok_or_else(|| self.lacks(key))?;
            self.put(key, number(fact)?, fact);
        }
        self.rate(port);
        Ok(())
    }

    /// A port that is down may have none, and a new adapter one that is not known here.
    fn rate(&mut self, port: &Facts) {
        let is_width = |fact: &&Fact| matches!(fact.number(), Some(1 | 2 | 4 | 8 | 12));
        let width = port.get("active_width").filter(is_width);
        let speed = port.get("active_speed").and_then(|fact| {
            let is_it = |speed: &Speed| fact.code() == Some(speed.code.into());
            Some((Speed::ALL.into_iter().find(is_it)?, fact))
        });
        if let Some((width, (speed, fact))) = width.zip(speed) {
            self.put("active_width", width.number().unwrap_or(0), width);
            self.put("active_speed", quoted(speed), fact);
        } else {
            let note = "the port's width or speed is missing or not known, and is left out";
            self.notes.push(note.into());
        }
    }

    fn limits(&mut self) -> Result<(), FileError> {
        let facts = &self.device.facts;
        self.plain("\n[limits]");
        let fact = self.need("max_mr_size")?;
        self.put(
            "max_mr_size",
            i64::try_from(number(fact)?).unwrap_or(0),
            fact,
        );
        for key in LIMITS {
            match facts.get(key) {
                // These two are printed only where there are SRQs.
                None if key.starts_with("max_srq_") && number(self.need("max_srq")?)? == 0 => {}
                Some(fact)
                    if key == "max_mw"
                        && number(self.need("device_cap_flags")?)? & WINDOWS == 0 =>
                {
                    self.put(key, 0, fact)
                }
                _ => {
                    let fact = self.need(key)?;
                    self.put(key, number(fact)?, fact);
                }
            }
        }
        match facts.get("maximum available device memory") {
            Some(fact) => self.put("max_dm_size", number(fact)?, fact),
            None => self.plain("max_dm_size = 0"),
        }
        if let Some(fact) = facts.get("num_comp_vectors") {
            self.put("num_comp_vectors", number(fact)?, fact);
        }
        Ok(())
    }

    /// Ends `[limits]` with `max_sge`. If that does not fit the entry of `base`, either the driver is
    /// an old mthca, which overstated it, or the entry is larger.
    fn list(&mut self, base: &str) -> Result<(), FileError> {
        let (fact, entry) = (self.need("max_sge")?, base.parse::<Profile>()?.wqe);
        let sges = u32::try_from(number(fact)?).unwrap_or(u32::MAX);
        if base.starts_with("mthca") && sges == entry.max_sges_ignoring_headers() {
            self.plain("\n[quirks]");
            self.put("overstated_max_sge", true, fact);
            return Ok(());
        }
        self.put("max_sge", sges, fact);
        if sges > entry.max_sges() {
            self.plain("\n[entry]");
            let size = entry.size_for_sges(sges);
            self.put(
                "max_size",
                format_args!("{size} # assumed, to hold max_sge"),
                fact,
            );
        }
        Ok(())
    }

    fn features(&mut self, base: &str) -> Result<(), FileError> {
        let facts = &self.device.facts;
        self.plain("\n[features]");
        let atomics = self.need("atomic_cap")?;
        self.put(
            "atomics",
            !atomics.value.starts_with("ATOMIC_NONE"),
            atomics,
        );
        let flags = self.need("device_cap_flags")?;
        for (key, bits) in CAPABILITIES {
            self.put(key, number(flags)? & bits != 0, flags);
        }
        let has = |keys: [&str; 2]| keys.iter().any(|key| facts.get(key).is_some());
        let paging = has(["ODP_SUPPORT", "ODP_SUPPORT_IMPLICIT"]);
        self.plain(format_args!("on_demand_paging = {paging}"));
        let timestamps = has(["completion timestamp_mask", "hca_core_clock"]);
        self.plain(format_args!("timestamps = {timestamps}"));
        if base == "default" {
            self.plain("# The output does not show these, and the driver is not known.");
            // Timestamps are read through the extended calls.
            self.plain(format_args!("extended_polling = {timestamps}"));
            for key in [
                "extended_posting",
                "parent_domains",
                "null_regions",
                "flush",
                "atomic_write",
            ] {
                self.plain(format_args!("{key} = false"));
            }
        }
        Ok(())
    }

    /// Keeps the device from reporting a flag that the adapter did not.
    fn advertised(&mut self) -> Result<(), FileError> {
        let facts = &self.device.facts;
        self.plain("\n[advertised]");
        let flags = self.need("device_cap_flags")?;
        let low = number(flags)? as u32;
        self.put("device_cap_flags", format_args!("{low:#x}"), flags);
        let general = facts.flags("general_odp_caps", GENERAL_PAGING);
        if general != 0 {
            self.plain(format_args!("general_odp_caps = {general:#x}"));
            for key in ["rc_odp_caps", "uc_odp_caps", "ud_odp_caps", "xrc_odp_caps"] {
                let mask = facts.flags(key, TRANSPORT_PAGING);
                self.plain(format_args!("{key} = {mask:#x}"));
            }
        }
        Ok(())
    }

    fn need(&self, key: &str) -> Result<&'a Fact, FileError> {
        self.device.facts.get(key).ok_or_else(|| self.lacks(key))
    }

    fn lacks(&self, key: &str) -> FileError {
        let Fact { line, value, .. } = &self.device.name;
        let help = "it takes the whole output of ibv_devinfo -v, with the -v";
        FileError::at(*line, format!("{value:?} has no {key}: {help}"))
    }

    fn put(&mut self, key: &str, value: impl Display, from: &Fact) {
        self.lines
            .push((format!("{key} = {value}"), Some(from.line)));
    }

    fn plain(&mut self, text: impl Display) {
        let text = text.to_string();
        self.lines
            .extend(text.split('\n').map(|line| (line.into(), None)));
    }
}

//! Writes the profile of a device that `ibv_devinfo -v` has described.
//!
//! What that does not show, such as WQE sizes and quirks, comes from the built-in profile of the
//! same driver.

use std::fmt::Display;

use super::devinfo::{self, Device, Field, Fields};
use softverbs_model::profile::{Profile, Speed, quoted};
use softverbs_model::spelling::hint;
use softverbs_model::text_file::FileError;

/// The limits that every version of `ibv_devinfo` prints, under the same name as in a profile.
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

/// Amazon's vendor id, as its EFA adapters report it.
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
    // Check that the profile loads. An error names the line of the input that the value came from.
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
        let is_short = device.fields.get("max_qp").is_none();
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
    /// Each line of the profile, with the line of the input that it comes from.
    lines: Vec<(String, Option<usize>)>,
    notes: Vec<String>,
}

fn refuse(field: &Field, why: &str) -> FileError {
    FileError::at(
        field.line,
        format!("{} is {:?}: {why}", field.key, field.value),
    )
}

fn number(field: &Field) -> Result<u64, FileError> {
    let why = || refuse(field, "it must be a number");
    field.number().ok_or_else(why)
}

/// Refuses an adapter that is neither InfiniBand nor RoCE. Old versions print no transport.
fn check_transport(device: &Device) -> Result<(), FileError> {
    let vendor = device.fields.get("vendor_id").and_then(Field::number);
    let transport = device.fields.get("transport");
    let (line, kind) = match transport {
        _ if vendor == Some(EFA_VENDOR) => (
            device.name.line,
            "an AWS EFA adapter, which has SRD in place of RC".into(),
        ),
        Some(field) if field.value.starts_with("iWARP") => {
            (field.line, "an iWARP adapter, which runs over TCP".into())
        }
        Some(field) if !field.value.starts_with("InfiniBand") && field.code() != Some(0) => (
            field.line,
            format!("an adapter with the transport {:?}", field.value),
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
            ["vendor_id", "vendor_part_id", "fw_ver"].map(|key| self.required(key));
        let (vendor, part, firmware) = (vendor?, part?, firmware?);
        let base = base(name, number(vendor)?, number(part)?, &firmware.value);
        if base == "default" {
            self.notes.push(format!(
                "no built-in profile has the driver of {name:?}: its inline limit and quirks are the default's"
            ));
        }
        self.put_text("# From `ibv_devinfo -v`. What that does not show is taken from the profile that this extends.");
        self.put_text("version = 1");
        self.put_text(format_args!("extends = {}", quoted(base)));
        self.put(
            "description",
            quoted(format!("{name}, imported")),
            &device.name,
        );

        self.put_text("\n[device]");
        self.put("name", quoted(name), &device.name);
        self.put("vendor_id", format_args!("{:#x}", number(vendor)?), vendor);
        self.put("vendor_part_id", number(part)?, part);
        let hardware = self.required("hw_ver")?;
        self.put("hw_ver", format_args!("{:#x}", number(hardware)?), hardware);
        self.put("fw_ver", quoted(&firmware.value), firmware);
        match device.fields.get("board_id") {
            Some(board) => self.put("board_id", quoted(&board.value), board),
            None => self.put_text("board_id = \"\""),
        }
        self.port()?;
        self.limits()?;
        self.max_sge(base)?;
        self.features(base)?;
        self.advertised()
    }

    fn port(&mut self) -> Result<(), FileError> {
        let device = self.device;
        let Some(port) = device.active_port().or(device.ports.first()) else {
            return Err(self.lacks("port"));
        };
        self.put_text("\n[port]");
        // Versions from before RoCE do not print it.
        match port.get("link_layer") {
            Some(field) if ["IB", "Unspecified"].contains(&&*field.value) => {
                self.put("link_layer", quoted("infiniband"), field)
            }
            Some(field) => self.put("link_layer", quoted(field.value.to_lowercase()), field),
            None => self.put_text("link_layer = \"infiniband\""),
        }
        // Nor do older ones print the types of GIDs.
        let typed = |gid_type| port.0.iter().find(|field| field.value.ends_with(gid_type));
        if let Some(field) = typed("RoCE v1").or(typed("RoCE v2")) {
            self.put("roce_v1", typed("RoCE v1").is_some(), field);
        }
        for key in ["gid_tbl_len", "max_mtu", "max_msg_sz"] {
            let field = port.get(key).ok_or_else(|| self.lacks(key))?;
            self.put(key, number(field)?, field);
        }
        self.rate(port);
        Ok(())
    }

    /// Writes the width and speed. A port that is down may have none, and a new adapter an unknown one.
    fn rate(&mut self, port: &Fields) {
        let is_width = |field: &&Field| matches!(field.number(), Some(1 | 2 | 4 | 8 | 12));
        let width = port.get("active_width").filter(is_width);
        let speed = port.get("active_speed").and_then(|field| {
            let is_it = |speed: &Speed| field.code() == Some(speed.code.into());
            Some((Speed::ALL.into_iter().find(is_it)?, field))
        });
        if let Some((width, (speed, field))) = width.zip(speed) {
            self.put("active_width", width.number().unwrap_or(0), width);
            self.put("active_speed", quoted(speed), field);
        } else {
            let note = "the port's width or speed is missing or not known, and is left out";
            self.notes.push(note.into());
        }
    }

    fn limits(&mut self) -> Result<(), FileError> {
        let fields = &self.device.fields;
        self.put_text("\n[limits]");
        let field = self.required("max_mr_size")?;
        self.put(
            "max_mr_size",
            i64::try_from(number(field)?).unwrap_or(0),
            field,
        );
        for key in LIMITS {
            match fields.get(key) {
                // These two are printed only where there are SRQs.
                None if key.starts_with("max_srq_") && number(self.required("max_srq")?)? == 0 => {}
                Some(field)
                    if key == "max_mw"
                        && number(self.required("device_cap_flags")?)? & WINDOWS == 0 =>
                {
                    self.put(key, 0, field)
                }
                _ => {
                    let field = self.required(key)?;
                    self.put(key, number(field)?, field);
                }
            }
        }
        match fields.get("maximum available device memory") {
            Some(field) => self.put("max_dm_size", number(field)?, field),
            None => self.put_text("max_dm_size = 0"),
        }
        if let Some(field) = fields.get("num_comp_vectors") {
            self.put("num_comp_vectors", number(field)?, field);
        }
        Ok(())
    }

    /// Ends `[limits]` with `max_sge`. If that does not fit the WQE of `base`, either the driver is
    /// an old mthca, which overstated it, or the WQE is larger.
    fn max_sge(&mut self, base: &str) -> Result<(), FileError> {
        let (field, entry) = (self.required("max_sge")?, base.parse::<Profile>()?.wqe);
        let sges = u32::try_from(number(field)?).unwrap_or(u32::MAX);
        if base.starts_with("mthca") && sges == entry.max_sges_ignoring_headers() {
            self.put_text("\n[quirks]");
            self.put("overstated_max_sge", true, field);
            return Ok(());
        }
        self.put("max_sge", sges, field);
        if sges > entry.max_sges() {
            self.put_text("\n[entry]");
            let size = entry.size_for_sges(sges);
            self.put(
                "max_size",
                format_args!("{size} # assumed, to hold max_sge"),
                field,
            );
        }
        Ok(())
    }

    fn features(&mut self, base: &str) -> Result<(), FileError> {
        let fields = &self.device.fields;
        self.put_text("\n[features]");
        let atomics = self.required("atomic_cap")?;
        self.put(
            "atomics",
            !atomics.value.starts_with("ATOMIC_NONE"),
            atomics,
        );
        let flags = self.required("device_cap_flags")?;
        for (key, bits) in CAPABILITIES {
            self.put(key, number(flags)? & bits != 0, flags);
        }
        let has = |keys: [&str; 2]| keys.iter().any(|key| fields.get(key).is_some());
        let paging = has(["ODP_SUPPORT", "ODP_SUPPORT_IMPLICIT"]);
        self.put_text(format_args!("on_demand_paging = {paging}"));
        let timestamps = has(["completion timestamp_mask", "hca_core_clock"]);
        self.put_text(format_args!("timestamps = {timestamps}"));
        if base == "default" {
            self.put_text("# The output does not show these, and the driver is not known.");
            // Timestamps are read through the extended calls.
            self.put_text(format_args!("extended_polling = {timestamps}"));
            for key in [
                "extended_posting",
                "parent_domains",
                "null_regions",
                "flush",
                "atomic_write",
            ] {
                self.put_text(format_args!("{key} = false"));
            }
        }
        Ok(())
    }

    /// Keeps the device from reporting a flag that the adapter did not.
    fn advertised(&mut self) -> Result<(), FileError> {
        let fields = &self.device.fields;
        self.put_text("\n[advertised]");
        let flags = self.required("device_cap_flags")?;
        let low = number(flags)? as u32;
        self.put("device_cap_flags", format_args!("{low:#x}"), flags);
        let general = fields.flags("general_odp_caps", GENERAL_PAGING);
        if general != 0 {
            self.put_text(format_args!("general_odp_caps = {general:#x}"));
            for key in ["rc_odp_caps", "uc_odp_caps", "ud_odp_caps", "xrc_odp_caps"] {
                let mask = fields.flags(key, TRANSPORT_PAGING);
                self.put_text(format_args!("{key} = {mask:#x}"));
            }
        }
        Ok(())
    }

    fn required(&self, key: &str) -> Result<&'a Field, FileError> {
        self.device.fields.get(key).ok_or_else(|| self.lacks(key))
    }

    fn lacks(&self, key: &str) -> FileError {
        let Field { line, value, .. } = &self.device.name;
        let help = "it takes the whole output of ibv_devinfo -v, with the -v";
        FileError::at(*line, format!("{value:?} has no {key}: {help}"))
    }

    fn put(&mut self, key: &str, value: impl Display, from: &Field) {
        self.lines
            .push((format!("{key} = {value}"), Some(from.line)));
    }

    fn put_text(&mut self, text: impl Display) {
        let text = text.to_string();
        self.lines
            .extend(text.split('\n').map(|line| (line.into(), None)));
    }
}

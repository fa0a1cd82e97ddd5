//! The keys of a profile's file, and how each is read and written.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::str::FromStr;

use toml::de::DeValue;

use super::{Label, Profile};
use crate::{QpType, text_file};

pub const VERSION: u64 = 1;

/// The largest count that the verbs can report.
const MOST: u32 = i32::MAX as u32;
const ENTRY_SIZES: RangeInclusive<u32> = 16..=4096;
/// What fits `fw_ver`.
const LABEL_LEN: usize = 63;

/// A member of a profile, with the values that it can take.
pub enum Field<'a> {
    Count(&'a mut u32, RangeInclusive<u32>),
    /// As `Count`, and written in hexadecimal.
    Id(&'a mut u32, u32),
    Choice(&'a mut u32, &'static [u32]),
    Bytes(&'a mut u64),
    Flag(&'a mut bool),
    Short(&'a mut Label),
    Word(&'a mut dyn Word),
}

/// A value that is written as a string.
pub trait Word: Display {
    fn set(&mut self, text: &str) -> Result<(), String>;
}

impl<T: Display + FromStr<Err: Into<String>>> Word for T {
    fn set(&mut self, text: &str) -> Result<(), String> {
        text.parse().map(|value| *self = value).map_err(Into::into)
    }
}

/// A table's name, and its keys.
pub type Table<'a> = (&'static str, Vec<(&'static str, Field<'a>)>);

/// Keys that `ibv_devinfo -v` prints too have the names that they have there.
#[rustfmt::skip]
pub fn tables(profile: &mut Profile) -> [Table<'_>; 7] {
    use Field::*;
    let Profile { identity, port, limits, wqe, features, quirks, advertised, .. } = profile;
    [
        ("device", vec![
            ("name", Word(&mut identity.name)),
            ("vendor_id", Id(&mut identity.vendor_id, 0xff_ffff)),
            ("vendor_part_id", Count(&mut identity.vendor_part_id, 0..=u32::MAX)),
            ("hw_ver", Id(&mut identity.hw_ver, u32::MAX)),
            ("fw_ver", Short(&mut identity.fw_ver)),
            ("board_id", Short(&mut identity.board_id)),
            ("pci_vendor_id", Id(&mut identity.pci_vendor_id, 0xff_ffff)),
        ]),
        ("port", vec![
            ("link_layer", Word(&mut port.link_layer)),
            ("roce_v1", Flag(&mut port.roce_v1)),
            ("gid_tbl_len", Count(&mut port.gid_tbl_len, 0..=4096)),
            ("max_mtu", Choice(&mut port.max_mtu, &[256, 512, 1024, 2048, 4096])),
            ("max_msg_sz", Count(&mut port.max_msg_sz, 1..=1 << 31)),
            ("active_width", Choice(&mut port.lanes, &[1, 2, 4, 8, 12])),
            ("active_speed", Word(&mut port.speed)),
        ]),
        ("limits", vec![
            ("max_mr_size", Bytes(&mut limits.max_mr_size)),
            ("max_qp", Count(&mut limits.max_qp, 1..=MOST)),
            ("max_qp_wr", Count(&mut limits.max_qp_wr, 1..=MOST)),
            ("max_sge", Count(&mut limits.max_sge, 1..=MOST)),
            ("max_sge_rd", Count(&mut limits.max_sge_rd, 0..=MOST)),
            ("max_cq", Count(&mut limits.max_cq, 1..=MOST)),
            ("max_cqe", Count(&mut limits.max_cqe, 1..=MOST)),
            ("max_mr", Count(&mut limits.max_mr, 1..=MOST)),
            ("max_pd", Count(&mut limits.max_pd, 1..=MOST)),
            ("max_qp_rd_atom", Count(&mut limits.max_qp_rd_atom, 0..=MOST)),
            ("max_qp_init_rd_atom", Count(&mut limits.max_qp_init_rd_atom, 0..=MOST)),
            ("max_mw", Count(&mut limits.max_mw, 0..=MOST)),
            ("max_mcast_grp", Count(&mut limits.max_mcast_grp, 0..=MOST)),
            ("max_mcast_qp_attach", Count(&mut limits.max_mcast_qp_attach, 0..=MOST)),
            ("max_total_mcast_qp_attach", Count(&mut limits.max_total_mcast_qp_attach, 0..=MOST)),
            ("max_ah", Count(&mut limits.max_ah, 0..=MOST)),
            ("max_srq", Count(&mut limits.max_srq, 0..=MOST)),
            ("max_srq_wr", Count(&mut limits.max_srq_wr, 0..=MOST)),
            ("max_srq_sge", Count(&mut limits.max_srq_sge, 0..=MOST)),
            ("max_dm_size", Count(&mut limits.max_dm_size, 0..=MOST)),
            ("num_comp_vectors", Count(&mut limits.num_comp_vectors, 1..=MOST)),
        ]),
        ("entry", vec![
            ("min_size", Count(&mut wqe.min_size, ENTRY_SIZES)),
            ("max_size", Count(&mut wqe.max_size, ENTRY_SIZES)),
            ("step", Count(&mut wqe.step, 0..=4096)),
            ("connected_header", Count(&mut wqe.connected_header, 0..=1024)),
            ("datagram_header", Count(&mut wqe.datagram_header, 0..=1024)),
            ("xrc_header", Count(&mut wqe.xrc_header, 0..=1024)),
            ("header_follows_operations", Flag(&mut wqe.header_follows_operations)),
            ("inline_header", Count(&mut wqe.inline_header, 0..=1024)),
            ("inline_segment", Count(&mut wqe.inline_segment, 0..=4096)),
            ("round_up_queues", Flag(&mut wqe.round_up_queues)),
            ("max_queue_size", Count(&mut wqe.max_queue_size, 0..=MOST)),
        ]),
        ("features", vec![
            ("atomics", Flag(&mut features.atomics)),
            ("xrc", Flag(&mut features.xrc)),
            ("invalidation", Flag(&mut features.invalidation)),
            ("type_2_windows", Flag(&mut features.type_2_windows)),
            ("srq_resize", Flag(&mut features.srq_resize)),
            ("on_demand_paging", Flag(&mut features.on_demand_paging)),
            ("extended_posting", Flag(&mut features.extended_posting)),
            ("extended_polling", Flag(&mut features.extended_polling)),
            ("timestamps", Flag(&mut features.timestamps)),
            ("parent_domains", Flag(&mut features.parent_domains)),
            ("null_regions", Flag(&mut features.null_regions)),
            ("flush", Flag(&mut features.flush)),
            ("atomic_write", Flag(&mut features.atomic_write)),
        ]),
        ("quirks", vec![
            ("lkey_equals_rkey", Flag(&mut quirks.lkey_equals_rkey)),
            ("needs_fork_init", Flag(&mut quirks.needs_fork_init)),
            ("no_srq_limit_event", Flag(&mut quirks.no_srq_limit_event)),
            ("overstated_max_sge", Flag(&mut quirks.overstated_max_sge)),
            ("event_on_arming", Flag(&mut quirks.event_on_arming)),
            ("checks_ud_opcodes", Flag(&mut quirks.checks_ud_opcodes)),
        ]),
        ("advertised", vec![
            ("device_cap_flags", Id(&mut advertised.device_cap_flags, u32::MAX)),
            ("general_odp_caps", Id(&mut advertised.general_odp_caps, u32::MAX)),
            ("rc_odp_caps", Id(&mut advertised.rc_odp_caps, u32::MAX)),
            ("uc_odp_caps", Id(&mut advertised.uc_odp_caps, u32::MAX)),
            ("ud_odp_caps", Id(&mut advertised.ud_odp_caps, u32::MAX)),
            ("xrc_odp_caps", Id(&mut advertised.xrc_odp_caps, u32::MAX)),
        ]),
    ]
}

pub fn whole_number(value: &DeValue<'_>) -> Option<u64> {
    let integer = value.as_integer()?;
    let number = i64::from_str_radix(integer.as_str(), integer.radix());
    number.ok()?.try_into().ok()
}

impl Field<'_> {
    /// Takes `value`, or says what it must be.
    pub fn read(self, value: &DeValue<'_>) -> Result<(), String> {
        let number = whole_number(value);
        let small = number.and_then(|number| u32::try_from(number).ok());
        match self {
            Self::Count(field, range) => {
                let (min, max) = (range.start(), range.end());
                *field = small
                    .filter(|number| range.contains(number))
                    .ok_or_else(|| format!("it must be a whole number from {min} to {max}"))?;
            }
            Self::Id(field, max) => Self::Count(field, 0..=max).read(value)?,
            Self::Choice(field, choices) => {
                *field = small
                    .filter(|number| choices.contains(number))
                    .ok_or_else(|| format!("it must be one of {choices:?}"))?;
            }
            Self::Bytes(field) => {
                *field = number.ok_or("it must be a number of bytes below 2^63, or 0 for any")?;
            }
            Self::Flag(field) => *field = value.as_bool().ok_or("it must be true or false")?,
            Self::Short(_) if value.as_str().is_some_and(|text| text.len() > LABEL_LEN) => {
                return Err(format!("it must have at most {LABEL_LEN} bytes"));
            }
            Self::Short(field) => Self::Word(field).read(value)?,
            Self::Word(field) => {
                let text = value.as_str().ok_or("it must be text in quotes")?;
                text_file::check_encoding(text)?;
                field.set(text)?;
            }
        }
        Ok(())
    }
}

impl Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(number, _) | Self::Choice(number, _) => number.fmt(f),
            Self::Id(number, _) => write!(f, "{number:#x}"),
            Self::Bytes(number) => number.fmt(f),
            Self::Flag(flag) => flag.fmt(f),
            Self::Short(label) => quoted(label).fmt(f),
            Self::Word(word) => quoted(word).fmt(f),
        }
    }
}

/// A string of TOML. Every string of JSON is one, but for those with a DEL, which no word has.
pub fn quoted(word: impl Display) -> impl Display {
    serde_json::Value::from(word.to_string())
}

/// The file that gives every key, and so extends nothing.
impl Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "version = {VERSION}")?;
        writeln!(f, "description = {}", quoted(&self.description))?;
        let (mut own, mut reported) = (self.clone(), self.clone());
        reported.limits = self.limits.clamped();
        reported.limits.max_sge = self.reported_sges();
        for ((table, keys), (_, reported)) in tables(&mut own).iter().zip(tables(&mut reported)) {
            writeln!(f, "\n[{table}]")?;
            for ((key, field), (_, reported)) in keys.iter().zip(reported) {
                write!(f, "{key} = {field}")?;
                if field.to_string() != reported.to_string() {
                    write!(f, " # the device reports {reported}")?;
                }
                writeln!(f)?;
            }
            if *table == "entry" {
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

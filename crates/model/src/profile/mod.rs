//! Profiles. A profile describes the adapter that a device imitates: its ids, port, limits,
//! features and quirks.
//!
//! The structures here also define the file format: each is a TOML table, and each field a key. A
//! key that `ibv_devinfo -v` prints has the same name as there. The profiles in `built_in` are
//! ordinary files in that format.

mod file;
mod format;
mod text_values;
mod wqe;

pub use text_values::{Label, Speed};
pub use wqe::{WidestOperation, WqeLayout};
pub use {file::BUILT_IN, format::quoted};

use serde::{Deserialize, Serialize};

use super::settings::DeviceName;
use super::{Capacities, Error, ImmOrInv, Limits, LinkLayer, Operation, QpType, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    #[serde(with = "format::text")]
    pub description: Label,
    #[serde(rename = "device")]
    pub identity: DeviceIdentity,
    pub port: PortProfile,
    /// The limits of the real adapter. The device lowers them with [`Limits::clamped`].
    pub limits: Limits,
    #[serde(rename = "entry")]
    pub wqe: WqeLayout,
    pub features: Features,
    pub quirks: Quirks,
    pub advertised: Advertised,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceIdentity {
    #[serde(with = "format::text")]
    pub name: DeviceName,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
    #[serde(with = "format::text")]
    pub fw_ver: Label,
    #[serde(with = "format::text")]
    pub board_id: Label,
    pub pci_vendor_id: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortProfile {
    #[serde(with = "format::text")]
    pub link_layer: LinkLayer,
    /// Whether each address of an Ethernet port has a RoCE v1 GID before its v2 one.
    pub roce_v1: bool,
    /// With 0, the table is one entry longer than the port needs.
    pub gid_tbl_len: u32,
    pub max_mtu: u32,
    pub max_msg_sz: u32,
    #[serde(rename = "active_width")]
    pub lanes: u32,
    #[serde(rename = "active_speed", with = "format::text")]
    pub speed: Speed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features {
    pub atomics: bool,
    pub xrc: bool,
    /// Local invalidation, and sends that invalidate.
    pub invalidation: bool,
    pub type_2_windows: bool,
    pub srq_resize: bool,
    pub on_demand_paging: bool,
    pub extended_posting: bool,
    pub extended_polling: bool,
    pub timestamps: bool,
    pub parent_domains: bool,
    pub null_regions: bool,
    pub flush: bool,
    pub atomic_write: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quirks {
    pub lkey_equals_rkey: bool,
    pub needs_fork_init: bool,
    pub no_srq_limit_event: bool,
    pub overstated_max_sge: bool,
    pub event_on_arming: bool,
    pub checks_ud_opcodes: bool,
}

/// Masks for the capability flags. The device reports a flag only if it has the feature and the
/// mask includes the flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advertised {
    pub device_cap_flags: u32,
    pub general_odp_caps: u32,
    pub rc_odp_caps: u32,
    pub uc_odp_caps: u32,
    pub ud_odp_caps: u32,
    pub xrc_odp_caps: u32,
}

impl Advertised {
    const ALL: Self = Self {
        device_cap_flags: u32::MAX,
        general_odp_caps: u32::MAX,
        rc_odp_caps: u32::MAX,
        uc_odp_caps: u32::MAX,
        ud_odp_caps: u32::MAX,
        xrc_odp_caps: u32::MAX,
    };
}

impl PortProfile {
    /// The `active_width` code for each number of lanes.
    const WIDTHS: [(u32, u8); 5] = [(1, 1), (2, 16), (4, 2), (8, 4), (12, 8)];

    pub const DEFAULT: Self = Self {
        link_layer: LinkLayer::Ethernet,
        roce_v1: false,
        gid_tbl_len: 0,
        max_mtu: 4096,
        max_msg_sz: 1 << 31,
        lanes: 4,
        speed: Speed::EDR,
    };

    pub fn active_width(&self) -> u8 {
        let found = Self::WIDTHS.iter().find(|(lanes, _)| *lanes == self.lanes);
        found.map_or(0, |(_, width)| *width)
    }

    /// The port's data rate, in units of 100 Mb/s.
    pub fn rate(&self) -> u32 {
        self.lanes * self.speed.rate
    }
}

/// The default profile, which has every feature and no quirk.
impl Default for Profile {
    fn default() -> Self {
        // A locally administered OUI, so that no client enables its code for a specific vendor.
        const VENDOR: u32 = 0x02_5356;
        Self {
            description: Label::of("softverbs itself: every feature, and no quirk"),
            identity: DeviceIdentity {
                name: DeviceName::default(),
                vendor_id: VENDOR,
                vendor_part_id: 1,
                hw_ver: 0,
                fw_ver: Label::of(env!("CARGO_PKG_VERSION")),
                board_id: Label::of("softverbs"),
                pci_vendor_id: VENDOR,
            },
            port: PortProfile::DEFAULT,
            limits: Limits::DEFAULT,
            wqe: WqeLayout::DEFAULT,
            features: Features {
                atomics: true,
                xrc: true,
                invalidation: true,
                type_2_windows: true,
                srq_resize: true,
                on_demand_paging: true,
                extended_posting: true,
                extended_polling: true,
                timestamps: true,
                parent_domains: true,
                null_regions: true,
                flush: true,
                atomic_write: true,
            },
            quirks: Quirks::default(),
            advertised: Advertised::ALL,
        }
    }
}

/// Fails with `EOPNOTSUPP` if the profile lacks a feature.
#[macro_export]
macro_rules! require {
    ($has:expr, $what:literal) => {
        match $has {
            true => Ok(()),
            false => Err($crate::Error::Unsupported(concat!(
                $what,
                ", under this profile,"
            ))),
        }
    };
}
pub use require;

impl Profile {
    /// The `max_sge` that the device reports.
    pub fn reported_sges(&self) -> u32 {
        let sges = self.limits.clamped().max_sge;
        match self.quirks.overstated_max_sge {
            true => self.wqe.max_sges_ignoring_headers().max(sges + 1),
            false => sges,
        }
    }

    /// The capacities that a QP gets when it asks for `wanted`.
    pub fn grant(
        &self,
        qp_type: QpType,
        widest: WidestOperation,
        wanted: Capacities,
    ) -> Result<Capacities> {
        let (limits, wqe) = (self.limits.clamped(), self.wqe.for_operations(widest));
        Error::check_range("max_send_wr", wanted.sends, 0, limits.max_qp_wr)?;
        Error::check_range("max_recv_wr", wanted.receives, 0, limits.max_qp_wr)?;
        Error::check_range("max_send_sge", wanted.send_sges, 0, limits.max_sge)?;
        // Accept a rounded-up value, because programs create a QP from what the last was granted.
        let longest = wqe.granted_receive_sges(limits.max_sge);
        Error::check_range("max_recv_sge", wanted.receive_sges, 0, longest)?;
        let wanted = Capacities {
            send_sges: wanted.send_sges.max(1),
            receive_sges: wanted.receive_sges.max(wanted.receives.min(1)),
            ..wanted
        };
        wqe.grant(qp_type, wanted, limits.max_qp_wr)
    }

    /// Rejects an operation with `sges` SGEs that the adapter does not support. For a plain send or
    /// a write, this compiles to nothing.
    #[inline(always)]
    pub fn check_operation(&self, operation: &Operation, sges: usize) -> Result<()> {
        let features = &self.features;
        match operation {
            Operation::Send(ImmOrInv::Invalidate(_)) | Operation::LocalInvalidate(_) => {
                require!(features.invalidation, "invalidating a key")
            }
            Operation::Send(_) | Operation::Write { .. } | Operation::Bind(_) => Ok(()),
            Operation::Read { .. } => match self.limits.max_sge_rd {
                0 => Ok(()),
                most => Error::check_range("num_sge of a read", sges as i64, 0, most),
            },
            Operation::Atomic { .. } => require!(features.atomics, "an atomic operation"),
            Operation::AtomicWrite { .. } => require!(features.atomic_write, "an atomic write"),
            Operation::Flush { .. } => require!(features.flush, "a flush"),
        }
    }
}

#[cfg(test)]
mod tests;

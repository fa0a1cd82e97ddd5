//! Which adapter a device is: its ids, its port, its limits, its features and its quirks.
//!
//! [`keys`] is the file format, [`mod@file`] finds and reads files, and [`entry`] derives a QP's
//! capacities. The profiles in `built_in` are files like any other.

mod entry;
mod file;
mod keys;
mod words;

pub use entry::{WidestOperation, WqeLayout};
pub use words::{Label, Speed};
pub use {file::BUILT_IN, keys::quoted};

use super::settings::DeviceName;
use super::{Capacities, Error, ImmOrInv, Limits, LinkLayer, Operation, QpType, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub description: Label,
    pub identity: DeviceIdentity,
    pub port: PortProfile,
    /// The adapter's own. A device has those of [`Limits::held`].
    pub limits: Limits,
    pub entry: WqeLayout,
    pub features: Features,
    pub quirks: Quirks,
    pub advertised: Advertised,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceIdentity {
    pub name: DeviceName,
    pub vendor: u32,
    pub part: u32,
    pub hardware: u32,
    pub firmware: Label,
    pub board: Label,
    pub pci_vendor: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortProfile {
    pub link_layer: LinkLayer,
    /// Whether each address of an Ethernet port has a RoCE v1 GID before its v2 one.
    pub has_roce_v1: bool,
    /// 0 leaves one entry empty.
    pub gid_table_len: u32,
    pub max_mtu: u32,
    pub lanes: u32,
    pub speed: Speed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quirks {
    pub lkey_equals_rkey: bool,
    pub needs_fork_init: bool,
    pub no_srq_limit_event: bool,
    pub overstated_max_sge: bool,
    pub event_on_arming: bool,
    pub checks_ud_opcodes: bool,
}

/// Masks for the flags that the device reports. It reports a flag if it has the feature, and the
/// mask has the flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Advertised {
    pub device: u32,
    pub general_paging: u32,
    pub rc_paging: u32,
    pub uc_paging: u32,
    pub ud_paging: u32,
    pub xrc_paging: u32,
}

impl Advertised {
    const ALL: Self = Self {
        device: u32::MAX,
        general_paging: u32::MAX,
        rc_paging: u32::MAX,
        uc_paging: u32::MAX,
        ud_paging: u32::MAX,
        xrc_paging: u32::MAX,
    };
}

impl PortProfile {
    /// Each number of lanes, with its `active_width`.
    const WIDTHS: [(u32, u8); 5] = [(1, 1), (2, 16), (4, 2), (8, 4), (12, 8)];

    pub const DEFAULT: Self = Self {
        link_layer: LinkLayer::Ethernet,
        has_roce_v1: false,
        gid_table_len: 0,
        max_mtu: 4096,
        lanes: 4,
        speed: Speed::EDR,
    };

    pub fn active_width(&self) -> u8 {
        let found = Self::WIDTHS.iter().find(|(lanes, _)| *lanes == self.lanes);
        found.map_or(0, |(_, width)| *width)
    }

    /// In units of 100 Mb/s.
    pub fn rate(&self) -> u32 {
        self.lanes * self.speed.rate
    }
}

/// The device of softverbs itself, which has every feature and no quirk.
impl Default for Profile {
    fn default() -> Self {
        // A locally administered OUI, which no client takes for a vendor that it has special code for.
        const VENDOR: u32 = 0x02_5356;
        Self {
            description: Label::of("softverbs itself: every feature, and no quirk"),
            identity: DeviceIdentity {
                name: DeviceName::default(),
                vendor: VENDOR,
                part: 1,
                hardware: 0,
                firmware: Label::of(env!("CARGO_PKG_VERSION")),
                board: Label::of("softverbs"),
                pci_vendor: VENDOR,
            },
            port: PortProfile::DEFAULT,
            limits: Limits::DEFAULT,
            entry: WqeLayout::DEFAULT,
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

/// Refuses a feature that the profile lacks.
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
        let sges = self.limits.held().sges;
        match self.quirks.overstated_max_sge {
            true => self.entry.sges_without_addresses().max(sges + 1),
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
        let (limits, entry) = (self.limits.held(), self.entry.for_operations(widest));
        Error::check_range("max_send_wr", wanted.sends, 0, limits.qp_depth)?;
        Error::check_range("max_recv_wr", wanted.receives, 0, limits.qp_depth)?;
        Error::check_range("max_send_sge", wanted.send_sges, 0, limits.sges)?;
        // Programs make their next QP from what the last was granted.
        let longest = entry.receive_list(limits.sges);
        Error::check_range("max_recv_sge", wanted.receive_sges, 0, longest)?;
        let wanted = Capacities {
            send_sges: wanted.send_sges.max(1),
            receive_sges: wanted.receive_sges.max(wanted.receives.min(1)),
            ..wanted
        };
        entry.grant(qp_type, wanted, limits.qp_depth)
    }

    /// Refuses a request, with a list of `sges` pieces, that the adapter cannot carry out. Where the
    /// operation is a plain send or a write, this compiles to nothing.
    #[inline(always)]
    pub fn admit(&self, operation: &Operation, sges: usize) -> Result<()> {
        let features = &self.features;
        match operation {
            Operation::Send(ImmOrInv::Invalidate(_)) | Operation::LocalInvalidate(_) => {
                require!(features.invalidation, "invalidating a key")
            }
            Operation::Send(_) | Operation::Write { .. } | Operation::Bind(_) => Ok(()),
            Operation::Read { .. } => match self.limits.read_sges {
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

//! Queue pair types, states and attributes.

use std::fmt;

use super::{Access, AddressVector, Mtu, Psn, Qpn};

numbered! {
    /// The transport service of a QP.
    pub enum QpType {
        Rc = 2 => "RC",
        Uc = 3 => "UC",
        Ud = 4 => "UD",
        XrcSend = 9 => "XRC send",
        XrcReceive = 10 => "XRC receive",
    }
}

impl QpType {
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }
}

numbered! {
    /// The state of a QP.
    pub enum QpState {
        Reset = 0 => "RESET",
        Init = 1 => "INIT",
        Rtr = 2 => "RTR",
        Rts = 3 => "RTS",
        Sqd = 4 => "SQD",
        Sqe = 5 => "SQE",
        Error = 6 => "ERR",
    }
}

impl QpState {
    /// Whether a QP in this state serves incoming requests.
    pub fn responds(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }
}

/// The sizes of a QP's queues, as in `struct ibv_qp_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacities {
    pub sends: u32,
    pub receives: u32,
    pub send_sges: u32,
    pub receive_sges: u32,
    pub inline: u32,
}

bitflags::bitflags! {
    /// The `attr_mask` of `ibv_modify_qp`: which attributes the call sets.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct AttributeMask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

impl fmt::Display for AttributeMask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_flags(f, "IBV_QP_", self)
    }
}

/// Writes flags by their C names, joined with `|`.
pub(super) fn write_flags<F>(f: &mut fmt::Formatter<'_>, prefix: &str, flags: &F) -> fmt::Result
where
    F: bitflags::Flags<Bits = u32>,
{
    let mut parts: Vec<_> = flags
        .iter_names()
        .map(|(name, _)| format!("{prefix}{name}"))
        .collect();
    let unknown = flags.bits() & !F::all().bits();
    if unknown != 0 {
        parts.push(format!("{unknown:#x}"));
    }
    f.write_str(&parts.join(" | "))
}

/// The attributes that `ibv_modify_qp` sets, apart from the state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpAttributes {
    pub notify_drained: bool,
    pub access: Access,
    pub pkey_index: u16,
    pub port: u8,
    pub qkey: u32,
    pub address: AddressVector,
    pub path_mtu: Mtu,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub rq_psn: Psn,
    pub max_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub sq_psn: Psn,
    pub max_dest_rd_atomic: u8,
    pub dest_qpn: Qpn,
}

impl QpAttributes {
    /// Copies the attributes that `mask` selects from `given`.
    pub fn update(&mut self, given: &Self, mask: AttributeMask) {
        macro_rules! take {
            ($($flag:ident => $field:ident),*) => {
                $(if mask.contains(AttributeMask::$flag) {
                    self.$field = given.$field;
                })*
            };
        }
        take!(
            EN_SQD_ASYNC_NOTIFY => notify_drained, ACCESS_FLAGS => access,
            PKEY_INDEX => pkey_index, PORT => port, QKEY => qkey, AV => address,
            PATH_MTU => path_mtu, TIMEOUT => timeout, RETRY_CNT => retry_count,
            RNR_RETRY => rnr_retry, RQ_PSN => rq_psn, MAX_QP_RD_ATOMIC => max_rd_atomic,
            MIN_RNR_TIMER => min_rnr_timer, SQ_PSN => sq_psn,
            MAX_DEST_RD_ATOMIC => max_dest_rd_atomic, DEST_QPN => dest_qpn
        );
    }
}

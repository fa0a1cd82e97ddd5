//! The connection parameters that two queue pairs exchange.

use std::net::Ipv6Addr;

use super::QpInner;
use crate::api::encoding::{exactly, text_forms};
use crate::api::port::{mtu_bytes, mtu_code};
use crate::api::transport::Transport;
use crate::api::{Error, LinkLayer, Result};
use softverbs_abi::*;

const NAME: &str = "the endpoint";
/// The version of the encoding. It changes only if an older reader would misread the bytes, so
/// bytes that are 0 today can gain a meaning without it.
const VERSION: u8 = 1;

/// The address of a [`QueuePair`](crate::QueuePair), and what a peer must agree with it on.
///
/// Pass it to the peer in any way: as [bytes](Endpoint::to_bytes), as text with `to_string` and
/// `parse`, or with the `serde` feature in a format of your own. Every later release can read these
/// encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    number: u32,
    psn: u32,
    lid: u16,
    gid: Ipv6Addr,
    /// `transport`, `mtu` and `qkey` are 0 if they are unknown.
    transport: u8,
    mtu: u8,
    read_depth: u8,
    qkey: u32,
}

impl Endpoint {
    /// The length of [`Endpoint::to_bytes`].
    pub const ENCODED_LEN: usize = 48;

    /// Builds the endpoint of a peer that does not use this crate, from the values that C programs
    /// exchange.
    ///
    /// The peer is assumed to have our MTU and Q_Key, and to serve one read at a time. Only the low
    /// 24 bits of `number` and `psn` count.
    pub const fn new(number: u32, psn: u32, lid: u16, gid: Ipv6Addr) -> Self {
        Self {
            number: number & 0xff_ffff,
            psn: psn & 0xff_ffff,
            lid,
            gid,
            transport: 0,
            mtu: 0,
            read_depth: 1,
            qkey: 0,
        }
    }

    pub(super) fn of<T: Transport>(qp: &QpInner) -> Result<Self> {
        Ok(Self {
            transport: T::TYPE as u8,
            mtu: mtu_code(qp.options.mtu.unwrap_or(qp.port.mtu))? as u8,
            read_depth: qp.options.read_depth.unwrap_or(0),
            qkey: qp.options.qkey,
            ..Self::new(qp.number, qp.psn, qp.port.lid, qp.gid()?.1)
        })
    }

    /// The queue pair's number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The PSN of the first packet that the queue pair sends.
    pub fn psn(&self) -> u32 {
        self.psn
    }

    /// The LID of the queue pair's port, or 0 on Ethernet.
    pub fn lid(&self) -> u16 {
        self.lid
    }

    /// The queue pair's source GID.
    pub fn gid(&self) -> Ipv6Addr {
        self.gid
    }

    /// Encodes the endpoint. The encoding is the same on every machine.
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..4].copy_from_slice(&[VERSION, self.transport, self.mtu, self.read_depth]);
        bytes[4..8].copy_from_slice(&self.number.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.psn.to_be_bytes());
        bytes[12..16].copy_from_slice(&self.qkey.to_be_bytes());
        bytes[16..32].copy_from_slice(&self.gid.octets());
        bytes[32..34].copy_from_slice(&self.lid.to_be_bytes());
        bytes
    }

    /// Reads what [`Endpoint::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes: [u8; Self::ENCODED_LEN] = exactly(NAME, bytes)?;
        let word = |at: usize| exactly(NAME, &bytes[at..at + 4]).map(u32::from_be_bytes);
        let [version, transport, mtu, read_depth, ..] = bytes;
        if version != VERSION {
            return Err(Error::invalid(NAME, "is not one, or is of a later version"));
        }
        let (number, psn) = (word(4)?, word(8)?);
        if (number | psn) >> 24 != 0 || mtu > 5 {
            return Err(Error::invalid(NAME, "is damaged"));
        }
        Ok(Self {
            number,
            psn,
            lid: u16::from_be_bytes([bytes[32], bytes[33]]),
            gid: exactly::<16>(NAME, &bytes[16..32])?.into(),
            transport,
            mtu,
            read_depth,
            qkey: word(12)?,
        })
    }

    /// Returns the address vector that leads from `qp` to this endpoint.
    pub(super) fn path_from<T: Transport>(&self, qp: &QpInner) -> Result<ibv_ah_attr> {
        if ![0, T::TYPE].contains(&self.transport.into()) {
            return Err(Error::invalid(NAME, "is of another transport"));
        }
        let ((index, own), is_ethernet) = (qp.gid()?, qp.port.link_layer == LinkLayer::Ethernet);
        if is_ethernet && (self.lid != 0 || self.gid.is_unspecified()) {
            return Err(Error::invalid(
                NAME,
                "is on InfiniBand, and this port on Ethernet",
            ));
        }
        if is_ethernet && own.to_ipv4_mapped().is_some() != self.gid.to_ipv4_mapped().is_some() {
            return Err(Error::invalid(
                "gid_index",
                "names a GID of another IP version than the peer's",
            ));
        }
        if !is_ethernet && self.lid == 0 {
            return Err(Error::invalid(
                NAME,
                "has no LID, and this port is on InfiniBand",
            ));
        }
        let is_other_subnet =
            !self.gid.is_unspecified() && self.gid.octets()[..8] != own.octets()[..8];
        Ok(ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid {
                    raw: self.gid.octets(),
                },
                flow_label: 0,
                sgid_index: index,
                hop_limit: 64,
                traffic_class: qp.options.traffic_class,
            },
            dlid: self.lid,
            sl: qp.options.service_level,
            is_global: (qp.port.needs_gid || is_other_subnet).into(),
            port_num: qp.port.number,
            ..Zero::ZERO
        })
    }

    /// Returns the smaller of this endpoint's MTU and that of `qp`, as an `enum ibv_mtu`.
    pub(super) fn mtu_with(&self, qp: &QpInner) -> Result<u32> {
        let own = qp.options.mtu.unwrap_or(qp.port.mtu);
        mtu_code(match self.mtu {
            0 => own,
            code => own.min(mtu_bytes(code.into())),
        })
    }

    pub(super) fn read_depth(&self) -> u8 {
        self.read_depth
    }

    pub(super) fn qkey(&self) -> Option<u32> {
        (self.transport != 0).then_some(self.qkey)
    }
}

text_forms!(Endpoint, "the endpoint");

#[cfg(test)]
mod tests {
    use super::*;

    /// Programs that were built with different releases exchange this text.
    #[test]
    fn the_text_never_changes() {
        let text = "0102031000123456006543211111111100000000000000000000ffffc0000201\
                    00070000000000000000000000000000";
        let gid = "::ffff:192.0.2.1".parse().unwrap();
        let endpoint = Endpoint {
            transport: 2,
            mtu: 3,
            read_depth: 16,
            qkey: 0x1111_1111,
            ..Endpoint::new(0x12_3456, 0x65_4321, 7, gid)
        };
        assert_eq!(
            (endpoint.to_string(), text.parse()),
            (text.into(), Ok(endpoint))
        );
    }
}

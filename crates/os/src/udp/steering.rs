//! Deciding which process a datagram is for. The rule exists twice: as a BPF program for the kernel,
//! and in [`Addressee::of`] for a process that has received another's datagram.

use std::collections::BTreeMap;

use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_OR, BPF_RET};
use libc::{BPF_MISC, BPF_MOD, BPF_RSH, BPF_TAX, BPF_TXA, BPF_W, sock_filter};
use rustix::io::Result;

use super::Socket;
use softverbs_model::{Qpn, QpnBlock};

/// Offsets in the UDP payload. A management datagram (MAD) follows the 12-byte BTH and the 8-byte DETH,
/// and has a 24-byte header. See chapters 9, 12 and 13 of the InfiniBand specification.
const DESTINATION_QP: u32 = 4;
const PSN: u32 = 8;
const MAD_ATTRIBUTE: u32 = 20 + 16;
const FIRST_ID: u32 = 20 + 24;
const SECOND_ID: u32 = FIRST_ID + 4;
const SERVICE_LOW: u32 = FIRST_ID + 12;

/// The attribute ids of the CM messages that do not carry the receiver's communication id second.
const REQ: u32 = 0x10;
const SIDR_REQ: u32 = 0x17;
const SIDR_REP: u32 = 0x18;

const LOW_24: u32 = 0xff_ffff;
const QP_BLOCK_SHIFT: u32 = QpnBlock::SIZE.ilog2();
/// A communication id begins with its owner's block number, as a QP number does.
const ID_BLOCK_SHIFT: u32 = QP_BLOCK_SHIFT + 8;

const SERVICE_TAG: u32 = 1 << 24;
const QP_TAG: u32 = 2 << 24;

/// A destination whose datagrams a process can claim: a block of QP numbers, one QP, or a CM service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Addressee(pub(super) u32);

impl Addressee {
    /// The QPs and the connections of a block.
    pub fn block(block: QpnBlock) -> Self {
        Self(block.0.into())
    }

    /// One QP, whatever its block.
    pub fn qp(qpn: Qpn) -> Self {
        Self(QP_TAG | qpn.get())
    }

    /// The requests for a service id.
    pub fn service(id: u64) -> Self {
        Self(SERVICE_TAG | id as u32 & LOW_24)
    }

    /// The addressees that could match a datagram, the more specific one first.
    pub fn of(datagram: &[u8]) -> Option<[Self; 2]> {
        let word = |at: u32| {
            Some(u32::from_be_bytes(
                *datagram.get(at as usize..)?.first_chunk()?,
            ))
        };
        let qpn = Qpn::new(word(DESTINATION_QP)?);
        if qpn.get() != 1 {
            return Some([Self::qp(qpn), Self::block(qpn.block())]);
        }
        Some(
            [match word(MAD_ATTRIBUTE)? >> 16 {
                REQ | SIDR_REQ => Self::service(word(SERVICE_LOW)?.into()),
                SIDR_REP => Self(word(FIRST_ID)? >> ID_BLOCK_SHIFT),
                _ => Self(word(SECOND_ID)? >> ID_BLOCK_SHIFT),
            }; 2],
        )
    }
}

/// A datagram that the BPF program steers to the socket at `index`, if there is one. It cannot be
/// mistaken for traffic: RoCE has no QP 0, and opcode 0xff is manufacturer-specific.
pub fn probe(index: u32, member: u64) -> Vec<u8> {
    let bth = [0xff00_ffff, 0, index].map(u32::to_be_bytes);
    [bth.as_flattened(), &member.to_be_bytes()].concat()
}

/// The index and the member of a [`probe`].
pub fn parse_probe(datagram: &[u8]) -> Option<(u32, u64)> {
    let rest = datagram.strip_prefix(&[0xff, 0, 0xff, 0xff, 0, 0, 0, 0])?;
    let (index, member) = rest.split_first_chunk()?;
    let member = member.try_into().ok()?;
    Some((u32::from_be_bytes(*index), u64::from_be_bytes(member)))
}

/// Attaches a BPF program that steers datagrams among all sockets on this port. `table` has the socket
/// index for each addressee.
///
/// An unclaimed management datagram needs a rejection. It goes to one of the `members` at random, so
/// that a retry can reach a member that is not stopped. Other unclaimed packets need no answer, and all
/// go to the socket at index `default`, which keeps them in order.
pub fn install(
    socket: &Socket,
    table: &BTreeMap<Addressee, u32>,
    default: u32,
    members: u32,
) -> Result<()> {
    let op = |code: u32, k| sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    };
    let load = |at| op(BPF_LD | BPF_W | BPF_ABS, at);
    let alu = |operation, k| op(BPF_ALU | operation, k);
    let skip = |count: usize| op(BPF_JMP, count as u32);
    // Runs the next `count` instructions only if the accumulator is `k`.
    let when = |k, count| sock_filter {
        jf: count,
        ..op(BPF_JMP | BPF_JEQ, k)
    };
    // A BPF program has at most 4,096 instructions. Claims that do not fit are served by forwarding.
    let look_up = |qps: bool| -> Vec<_> {
        (table.iter())
            .filter(|(addressee, _)| (addressee.0 >= QP_TAG) == qps)
            .take(if qps { 256 } else { 768 })
            .flat_map(|(addressee, index)| [when(addressee.0, 1), op(BPF_RET, *index)])
            .collect()
    };

    // `for_qp` and `for_mad` each leave an addressee in the accumulator.
    let mut for_qp = vec![op(BPF_MISC | BPF_TAX, 0), alu(BPF_OR, QP_TAG)];
    for_qp.extend(look_up(true));
    for_qp.extend([op(BPF_MISC | BPF_TXA, 0), alu(BPF_RSH, QP_BLOCK_SHIFT)]);
    let for_mad = [
        op(BPF_LD | BPF_H | BPF_ABS, MAD_ATTRIBUTE),
        when(SIDR_REQ, 1),
        skip(1),
        when(REQ, 4),
        load(SERVICE_LOW),
        alu(BPF_AND, LOW_24),
        alu(BPF_OR, SERVICE_TAG),
        skip(5),
        when(SIDR_REP, 2),
        load(FIRST_ID),
        skip(1),
        load(SECOND_ID),
        alu(BPF_RSH, ID_BLOCK_SHIFT),
        skip(for_qp.len()),
    ];
    let mut program = vec![
        load(DESTINATION_QP),
        alu(BPF_AND, LOW_24),
        when(0, 2),
        load(PSN),
        op(BPF_RET | BPF_A, 0),
        when(1, for_mad.len() as u8),
    ];
    program.extend(for_mad);
    program.extend(for_qp);
    program.extend(look_up(false));
    program.extend([
        load(DESTINATION_QP),
        alu(BPF_AND, LOW_24),
        when(1, 3),
        load((libc::SKF_AD_OFF + libc::SKF_AD_RANDOM) as u32),
        alu(BPF_MOD, members.max(1)),
        op(BPF_RET | BPF_A, 0),
        op(BPF_RET, default),
    ]);

    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    socket.set(libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
}

//! Parses a [`Packet`] from bytes.

use super::opcode::*;
use super::{
    Aeth, AtomicEth, Feth, ICRC_LEN, Nak, Packet, PacketHeader, PacketOp, Position, Reth, Syndrome,
    TransportService,
};
use softverbs_model::{Access, Atomic, ImmOrInv, Key, Psn, Qpn, RemoteAddress};

/// Why a datagram is not a valid packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("it is shorter than its headers and padding")]
    Short,
    #[error("its length is not a multiple of four")]
    Unaligned,
    #[error("its transport version is {0}")]
    Version(u8),
    #[error("its opcode {0:#04x} belongs to no service that we have")]
    Service(u8),
    #[error("its acknowledgement syndrome {0:#04x} is reserved")]
    Syndrome(u8),
}

impl<'a> Packet<'a> {
    /// Parses a UDP payload. The ICRC at its end is not checked here.
    pub fn parse(datagram: &'a [u8]) -> Result<Self, Malformed> {
        let (bytes, _) = datagram
            .split_last_chunk::<ICRC_LEN>()
            .ok_or(Malformed::Short)?;
        let mut reader = Reader(bytes);
        let [opcode, flags] = reader.take()?;
        let pkey = u16::from_be_bytes(reader.take()?);
        let (_congestion, destination) = reader.tagged()?;
        let (ack_request, psn) = reader.tagged()?;
        if !datagram.len().is_multiple_of(4) {
            return Err(Malformed::Unaligned);
        }
        if flags & 0x0f != 0 {
            return Err(Malformed::Version(flags & 0x0f));
        }

        let code = opcode & !SERVICE;
        let service = reader.service(opcode)?;
        let operation = match (service, code) {
            _ if opcode == CNP => PacketOp::Congestion,
            (TransportService::Rc | TransportService::Xrc { .. }, _)
            | (TransportService::Uc, SEND_FIRST..=WRITE_ONLY_IMMEDIATE)
            | (TransportService::Ud { .. }, SEND_ONLY | SEND_ONLY_IMMEDIATE) => {
                reader.operation(code)?
            }
            _ => PacketOp::Reserved(code),
        };
        let padding = usize::from(flags >> 4 & 3);
        let length = reader.0.len().checked_sub(padding);
        Ok(Self {
            header: PacketHeader {
                service,
                operation,
                destination: Qpn::new(destination),
                psn: Psn::new(psn),
                pkey,
                solicited: flags & 0x80 != 0,
                ack_request: ack_request & 0x80 != 0,
            },
            payload: &reader.0[..length.ok_or(Malformed::Short)?],
        })
    }
}

/// The bytes that are still to be read.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(Malformed::Short)?;
        self.0 = rest;
        Ok(*head)
    }

    fn u32(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Result<u64, Malformed> {
        self.take().map(u64::from_be_bytes)
    }

    /// The verbs keep immediate data in network byte order.
    fn immediate(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_ne_bytes)
    }

    fn key(&mut self) -> Result<Key, Malformed> {
        self.u32().map(Key)
    }

    /// Reads a byte and the 24-bit number that follows it.
    fn tagged(&mut self) -> Result<(u8, u32), Malformed> {
        let word = self.u32()?;
        Ok(((word >> 24) as u8, word & 0xff_ffff))
    }

    fn service(&mut self, opcode: u8) -> Result<TransportService, Malformed> {
        Ok(match (opcode & SERVICE, opcode & !SERVICE) {
            _ if opcode == CNP => TransportService::Rc,
            (RC, _) => TransportService::Rc,
            (UC, _) => TransportService::Uc,
            (UD, _) => TransportService::Ud {
                qkey: self.u32()?,
                source: Qpn::new(self.tagged()?.1),
            },
            (XRC, RESPONSE_FIRST..=ATOMIC_ACK) => TransportService::Xrc { srq: 0 },
            (XRC, _) => TransportService::Xrc {
                srq: self.tagged()?.1,
            },
            _ => return Err(Malformed::Service(opcode)),
        })
    }

    fn operation(&mut self, code: u8) -> Result<PacketOp, Malformed> {
        use Position::{First, Last, Middle, Only};
        match code {
            SEND_FIRST => Ok(send(First, ImmOrInv::None)),
            SEND_MIDDLE => Ok(send(Middle, ImmOrInv::None)),
            SEND_LAST => Ok(send(Last, ImmOrInv::None)),
            SEND_ONLY => Ok(send(Only, ImmOrInv::None)),
            SEND_LAST_IMMEDIATE => Ok(send(Last, ImmOrInv::Immediate(self.immediate()?))),
            SEND_ONLY_IMMEDIATE => Ok(send(Only, ImmOrInv::Immediate(self.immediate()?))),
            SEND_LAST_INVALIDATE => Ok(send(Last, ImmOrInv::Invalidate(self.key()?))),
            SEND_ONLY_INVALIDATE => Ok(send(Only, ImmOrInv::Invalidate(self.key()?))),
            WRITE_FIRST => self.write(First, false),
            WRITE_MIDDLE => self.write(Middle, false),
            WRITE_LAST => self.write(Last, false),
            WRITE_ONLY => self.write(Only, false),
            WRITE_LAST_IMMEDIATE => self.write(Last, true),
            WRITE_ONLY_IMMEDIATE => self.write(Only, true),
            READ => self.reth().map(PacketOp::Read),
            COMPARE_SWAP | FETCH_ADD => self.atomic(code).map(PacketOp::Atomic),
            ATOMIC_WRITE => self.reth().map(PacketOp::AtomicWrite),
            FLUSH => Ok(PacketOp::Flush(self.feth()?, self.reth()?)),
            RESPONSE_FIRST => self.response(First),
            RESPONSE_MIDDLE => self.response(Middle),
            RESPONSE_LAST => self.response(Last),
            RESPONSE_ONLY => self.response(Only),
            ACK => self.aeth().map(PacketOp::Ack),
            ATOMIC_ACK => Ok(PacketOp::AtomicAck {
                aeth: self.aeth()?,
                original: self.u64()?,
            }),
            _ => Ok(PacketOp::Reserved(code)),
        }
    }

    fn write(&mut self, position: Position, immediate: bool) -> Result<PacketOp, Malformed> {
        Ok(PacketOp::Write {
            target: position.is_first().then(|| self.reth()).transpose()?,
            last: position.is_last(),
            immediate: immediate.then(|| self.immediate()).transpose()?,
        })
    }

    fn response(&mut self, position: Position) -> Result<PacketOp, Malformed> {
        let aeth = (position != Position::Middle).then(|| self.aeth());
        Ok(PacketOp::ReadResponse {
            position,
            aeth: aeth.transpose()?,
        })
    }

    fn reth(&mut self) -> Result<Reth, Malformed> {
        Ok(Reth {
            address: self.u64()?,
            key: self.key()?,
            length: self.u32()?,
        })
    }

    fn feth(&mut self) -> Result<Feth, Malformed> {
        let bits = self.u32()?;
        Ok(Feth {
            placement: Access::from_bits_retain((bits & 3) << Feth::PLACEMENT_SHIFT),
            whole_region: bits & Feth::WHOLE_REGION != 0,
        })
    }

    fn atomic(&mut self, code: u8) -> Result<AtomicEth, Malformed> {
        let word = RemoteAddress {
            address: self.u64()?,
            rkey: self.key()?,
        };
        let (swap, compare) = (self.u64()?, self.u64()?);
        let operation = match code {
            FETCH_ADD => Atomic::FetchAdd(swap),
            _ => Atomic::CompareSwap { compare, swap },
        };
        Ok(AtomicEth { word, operation })
    }

    fn aeth(&mut self) -> Result<Aeth, Malformed> {
        let (byte, msn) = self.tagged()?;
        let syndrome = match (byte >> 5 & 3, byte & 0x1f) {
            (0, credits) => Syndrome::Ack { credits },
            (1, timer) => Syndrome::ReceiverNotReady { timer },
            (3, 0) => Syndrome::OutOfSequence,
            (3, 1) => Syndrome::Fatal(Nak::InvalidRequest),
            (3, 2) => Syndrome::Fatal(Nak::RemoteAccess),
            (3, 3) => Syndrome::Fatal(Nak::RemoteOperation),
            _ => return Err(Malformed::Syndrome(byte)),
        };
        Ok(Aeth { syndrome, msn })
    }
}

fn send(position: Position, imm_or_inv: ImmOrInv) -> PacketOp {
    PacketOp::Send {
        first: position.is_first(),
        last: position.is_last(),
        imm_or_inv,
    }
}

//! Management datagrams: the 256 bytes that carry one connection manager message to QP 1.

use super::bits::{Cursor, Layout};
use super::message::{
    CmRep, CmReq, CommId, Confirmation, Disconnect, Ids, Mra, Reject, RejectReason, SidrRep,
    SidrReq, SidrStatus, Subject,
};

/// Base version 1, the connection management class in its version 2, and the method Send.
const PREAMBLE: [u8; 4] = [1, 7, 2, 3];

/// Declares [`CmMessage`] from the table of attribute ids.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident($body:ty) = $attribute:literal,)*) => {
        /// The CM message in a management datagram.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum CmMessage {
            $($(#[$doc])* $name($body),)*
        }

        impl CmMessage {
            fn blank(attribute: u16) -> Option<Self> {
                match attribute {
                    $($attribute => Some(Self::$name(Default::default())),)*
                    _ => None,
                }
            }

            fn parts(&mut self) -> (u16, &mut dyn Layout) {
                match self {
                    $(Self::$name(body) => ($attribute, body),)*
                }
            }
        }
    };
}

messages! {
    Req(CmReq) = 0x10,
    Mra(Mra) = 0x11,
    Rej(Reject) = 0x12,
    Rep(CmRep) = 0x13,
    Rtu(Confirmation) = 0x14,
    Dreq(Disconnect) = 0x15,
    Drep(Confirmation) = 0x16,
    SidrReq(SidrReq) = 0x17,
    SidrRep(SidrRep) = 0x18,
}

impl CmMessage {
    /// The sender's and the receiver's communication ids. The receiver's is zero in a request, and
    /// in the REJ that withdraws one.
    pub fn ids(&self) -> Ids {
        let unknown = CommId::default();
        match self {
            Self::Req(CmReq { local_id, .. })
            | Self::SidrReq(SidrReq {
                request_id: local_id,
                ..
            }) => Ids {
                local: *local_id,
                remote: unknown,
            },
            Self::SidrRep(reply) => Ids {
                local: unknown,
                remote: reply.request_id,
            },
            Self::Mra(Mra { ids, .. })
            | Self::Rej(Reject { ids, .. })
            | Self::Rep(CmRep { ids, .. })
            | Self::Rtu(Confirmation { ids, .. })
            | Self::Dreq(Disconnect { ids, .. })
            | Self::Drep(Confirmation { ids, .. }) => *ids,
        }
    }
}

/// Why some bytes are not a connection manager's message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MadError {
    #[error("a management datagram has 256 bytes, not {0}")]
    Length(usize),
    #[error("version, class and method {0:02x?} are not the connection manager's")]
    Class([u8; 4]),
    #[error("connection manager message {0:#x} is not supported")]
    Attribute(u16),
}

/// A CM message with the fields of its MAD header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    /// The transaction id, which is chosen by the end that starts an exchange and echoed in
    /// answers.
    pub transaction: u64,
    /// The attribute modifier. In a REQ, REP or SIDR_REP it holds the vendor's ECE options.
    pub modifier: u32,
    pub message: CmMessage,
}

#[derive(Default)]
struct Header {
    preamble: [u8; 4],
    transaction: u64,
    attribute: u16,
    modifier: u32,
}

impl Layout for Header {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        cursor.bytes(&mut self.preamble);
        cursor.skip(32);
        cursor.field(&mut self.transaction, 64);
        cursor.field(&mut self.attribute, 16);
        cursor.skip(16);
        cursor.field(&mut self.modifier, 32);
    }
}

impl Mad {
    /// The length of every management datagram.
    pub const SIZE: usize = 256;

    /// Reads the payload of a packet to QP 1.
    pub fn parse(bytes: &[u8]) -> Result<Self, MadError> {
        if bytes.len() != Self::SIZE {
            return Err(MadError::Length(bytes.len()));
        }
        let mut cursor = Cursor::reading(bytes);
        let mut header = Header::default();
        header.fields(&mut cursor);
        let Header {
            preamble,
            transaction,
            attribute,
            modifier,
        } = header;
        if preamble != PREAMBLE {
            return Err(MadError::Class(preamble));
        }
        let mut message = CmMessage::blank(attribute).ok_or(MadError::Attribute(attribute))?;
        message.parts().1.fields(&mut cursor);
        Ok(Self {
            transaction,
            modifier,
            message,
        })
    }

    /// The payload of a packet to QP 1.
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let Self {
            transaction,
            modifier,
            mut message,
        } = self.clone();
        let (attribute, body) = message.parts();
        let mut bytes = [0; Self::SIZE];
        let mut cursor = Cursor::writing(&mut bytes);
        Header {
            preamble: PREAMBLE,
            transaction,
            attribute,
            modifier,
        }
        .fields(&mut cursor);
        body.fields(&mut cursor);
        debug_assert_eq!(cursor.position(), Self::SIZE * 8);
        bytes
    }

    /// A probe, which asks whether the process with this GUID and the connection `ids` still
    /// exists.
    ///
    /// The probe is an MRA for a LAP, a message that we never send. Linux drops an MRA that it is
    /// not waiting for, in every connection state (`cm_mra_handler`).
    pub(super) fn probe(ids: Ids, guid: u64) -> Self {
        let mra = Mra {
            ids,
            subject: Subject::Other,
            ..Default::default()
        };
        Self {
            transaction: guid,
            modifier: 0,
            message: CmMessage::Mra(mra),
        }
    }

    /// If this is a probe, the GUID that it asks about. A process that knows that nobody on its
    /// host has that GUID answers with the [rejection](Self::rejection).
    pub fn probes_for(&self) -> Option<u64> {
        matches!(&self.message, CmMessage::Mra(mra) if mra.subject == Subject::Other)
            .then_some(self.transaction)
    }

    /// If this is the rejection of a probe, the GUID of the process that is gone.
    pub(super) fn reports_gone(&self) -> Option<u64> {
        matches!(&self.message, CmMessage::Rej(reject)
            if (reject.subject, reject.reason) == (Subject::Other, RejectReason::INVALID_COMM_ID))
        .then_some(self.transaction)
    }

    /// The answer, if one is due, to a message for an unknown service or connection.
    pub fn rejection(&self) -> Option<Self> {
        let ids = self.message.ids().reversed();
        let reject = |subject, reason| {
            CmMessage::Rej(Reject {
                ids,
                subject,
                reason,
                ..Default::default()
            })
        };
        let message = match &self.message {
            CmMessage::Req(_) => reject(Subject::Request, RejectReason::INVALID_SERVICE_ID),
            CmMessage::Rep(_) => reject(Subject::Reply, RejectReason::INVALID_COMM_ID),
            CmMessage::Dreq(_) => CmMessage::Drep(Confirmation {
                ids,
                ..Default::default()
            }),
            CmMessage::SidrReq(lookup) => CmMessage::SidrRep(SidrRep {
                request_id: lookup.request_id,
                status: SidrStatus::UNSUPPORTED,
                service: lookup.service,
                ..Default::default()
            }),
            CmMessage::Mra(_) if self.probes_for().is_some() => {
                reject(Subject::Other, RejectReason::INVALID_COMM_ID)
            }
            CmMessage::Mra(_)
            | CmMessage::Rej(_)
            | CmMessage::Rtu(_)
            | CmMessage::Drep(_)
            | CmMessage::SidrRep(_) => return None,
        };
        Some(Self {
            transaction: self.transaction,
            modifier: 0,
            message,
        })
    }
}

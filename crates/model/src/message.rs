//! What a message tells its receiver beside its bytes, and the CQE that follows from that.

use super::{Completion, CompletionFlags, CompletionOpcode, ImmOrInv, Qpn};

/// The fields of a message's headers that reach the receiver's CQE.
#[derive(Clone, Copy, Debug)]
pub struct MessageInfo {
    pub imm_or_inv: ImmOrInv,
    pub is_solicited: bool,
    pub service_level: u8,
    /// The QP that sent a datagram. A connected QP's message has 0.
    pub source: Qpn,
    /// Whether a datagram's bytes begin with a valid GRH.
    pub has_grh: bool,
}

impl MessageInfo {
    /// The CQE of a receive that this message has filled, without its `wr_id` and its QP number.
    #[inline(always)]
    pub fn completion(&self, opcode: CompletionOpcode, len: u32) -> Completion {
        let (mut flags, immediate) = match self.imm_or_inv {
            ImmOrInv::None => (CompletionFlags::empty(), 0),
            ImmOrInv::Immediate(immediate) => (CompletionFlags::IMMEDIATE, immediate),
            ImmOrInv::Invalidate(key) => (CompletionFlags::INVALIDATED, key.0),
        };
        flags.set(CompletionFlags::GRH, self.has_grh);
        Completion {
            opcode,
            flags,
            len,
            immediate,
            service_level: self.service_level & 0xf,
            source: self.source,
            ..Completion::default()
        }
    }
}

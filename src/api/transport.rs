//! The three transports of a [`QueuePair`](crate::QueuePair), as types. A request that a transport
//! does not support does not compile.

use std::fmt;

use softverbs_abi::{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};

/// Reliable connection: one peer, every operation, and nothing is lost.
#[derive(Clone, Copy, Debug)]
pub enum Rc {}

/// Unreliable connection: one peer, sends and writes, and a message may be lost.
#[derive(Clone, Copy, Debug)]
pub enum Uc {}

/// Unreliable datagram: any peer, sends of one packet, and a message may be lost.
#[derive(Clone, Copy, Debug)]
pub enum Ud {}

/// [`Rc`], [`Uc`] or [`Ud`].
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Transport: QpType + Copy + fmt::Debug + Send + Sync + Unpin + 'static {}

/// [`Rc`] or [`Uc`].
pub trait Connected: Transport {}

pub(super) trait QpType {
    /// The transport's `enum ibv_qp_type`.
    const TYPE: u32;
    const IS_RELIABLE: bool = Self::TYPE == IBV_QPT_RC;
    const IS_DATAGRAM: bool = Self::TYPE == IBV_QPT_UD;
}

impl QpType for Rc {
    const TYPE: u32 = IBV_QPT_RC;
}

impl QpType for Uc {
    const TYPE: u32 = IBV_QPT_UC;
}

impl QpType for Ud {
    const TYPE: u32 = IBV_QPT_UD;
}

impl Transport for Rc {}
impl Transport for Uc {}
impl Transport for Ud {}
impl Connected for Rc {}
impl Connected for Uc {}

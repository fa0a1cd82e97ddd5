//! The `send_ops_flags` of `ibv_create_qp_ex`, by which a program names the `ibv_wr_*` operations
//! that it will use.

use softverbs_abi::*;
use softverbs_model::profile::WidestOperation;
use softverbs_model::{
    Access, Atomic, Bind, ImmOrInv, Key, Operation, Profile, QpType, RemoteAddress,
};

/// Each flag, with an operation of its kind that the model can be asked about. The operands do not matter.
#[rustfmt::skip]
const OPERATIONS: [(u64, Operation); 12] = {
    use Operation as Op;
    let (key, access) = (Key(0), Access::empty());
    let at = RemoteAddress { address: 0, rkey: key };
    let compare_swap = Atomic::CompareSwap { compare: 0, swap: 0 };
    [
        (IBV_QP_EX_WITH_SEND, Op::Send(ImmOrInv::None)),
        (IBV_QP_EX_WITH_SEND_WITH_IMM, Op::Send(ImmOrInv::Immediate(0))),
        (IBV_QP_EX_WITH_SEND_WITH_INV, Op::Send(ImmOrInv::Invalidate(key))),
        (IBV_QP_EX_WITH_RDMA_WRITE, Op::Write { to: at, immediate: None }),
        (IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, Op::Write { to: at, immediate: Some(0) }),
        (IBV_QP_EX_WITH_RDMA_READ, Op::Read { from: at }),
        (IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, Op::Atomic { at, atomic: compare_swap }),
        (IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, Op::Atomic { at, atomic: Atomic::FetchAdd(0) }),
        (IBV_QP_EX_WITH_ATOMIC_WRITE, Op::AtomicWrite { to: at, bytes: [0; 8] }),
        (IBV_QP_EX_WITH_FLUSH, Op::Flush { at, len: None, placement: access }),
        (IBV_QP_EX_WITH_BIND_MW, Op::Bind(Bind { key, region: key, address: 0, len: 0, access })),
        (IBV_QP_EX_WITH_LOCAL_INV, Op::LocalInvalidate(key)),
    ]
};

/// The flags that a QP of this type may have on an adapter with this profile.
pub fn supported(qp_type: QpType, profile: &Profile) -> u64 {
    // `ibv_wr_bind_mw` binds only windows of type 2.
    let can_bind = profile.features.type_2_windows && profile.limits.max_mw > 0;
    let supported = OPERATIONS.iter().filter(|(_, operation)| {
        operation.is_possible_on(qp_type)
            && profile.check_operation(operation, 0).is_ok()
            && (can_bind || !matches!(operation, Operation::Bind(_)))
    });
    supported.fold(0, |all, (flag, _)| all | flag)
}

/// The widest of the operations that `send_ops_flags` names.
pub fn widest(flags: u64) -> WidestOperation {
    let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_SEND_WITH_INV;
    let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    if flags & (IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV) != 0 {
        WidestOperation::Bind
    } else if flags & atomics != 0 {
        WidestOperation::Atomic
    } else if flags & !sends != 0 {
        WidestOperation::Rdma
    } else {
        WidestOperation::Send
    }
}

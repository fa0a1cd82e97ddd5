//! The names of enum values. Scripts match on them, so they are spelled as in rdma-core.

use std::ffi::{CStr, c_char};

use crate::soft::entry::exported;
use crate::support::convention::OrZero;
use softverbs_observe::events::cm_event_name;

const UNKNOWN: &CStr = c"unknown";

const NODE_TYPES: &[&CStr] = &[
    UNKNOWN,
    c"InfiniBand channel adapter",
    c"InfiniBand switch",
    c"InfiniBand router",
    c"iWARP NIC",
    c"usNIC",
    c"usNIC UDP",
    c"unspecified",
];

const PORT_STATES: &[&CStr] = &[
    c"no state change (NOP)",
    c"down",
    c"init",
    c"armed",
    c"active",
    c"active defer",
];

const ASYNC_EVENTS: &[&CStr] = &[
    c"CQ error",
    c"local work queue catastrophic error",
    c"invalid request local work queue error",
    c"local access violation work queue error",
    c"communication established",
    c"send queue drained",
    c"path migrated",
    c"path migration request error",
    c"local catastrophic error",
    c"port active",
    c"port error",
    c"LID change",
    c"P_Key change",
    c"SM change",
    c"SRQ catastrophic error",
    c"SRQ limit reached",
    c"last WQE reached",
    c"client reregistration",
    c"GID table change",
    c"WQ fatal",
    c"Device link speed change",
];

const COMPLETION_STATUSES: &[&CStr] = &[
    c"success",
    c"local length error",
    c"local QP operation error",
    c"local EE context operation error",
    c"local protection error",
    c"Work Request Flushed Error",
    c"memory management operation error",
    c"bad response error",
    c"local access error",
    c"remote invalid request error",
    c"remote access error",
    c"remote operation error",
    c"transport retry counter exceeded",
    c"RNR retry counter exceeded",
    c"local RDD violation error",
    c"remote invalid RD request",
    c"aborted error",
    c"invalid EE context number",
    c"invalid EE context state",
    c"fatal error",
    c"response timeout error",
    c"general error",
    c"TM error",
    c"TM software rendezvous",
];

const OPCODES: &[&CStr] = &[
    c"rdma-write",
    c"rdma-write-with-imm",
    c"send",
    c"send-with-imm",
    c"rdma-read",
    c"atomic-cmp-and-swp",
    c"atomic-fetch-and-add",
    c"local-inv",
    c"bind-mw",
    c"send-with-inv",
    c"tso",
    c"driver1",
    UNKNOWN,
    UNKNOWN,
    c"flush",
    c"atomic-write",
];

fn name(names: &[&'static CStr], value: u32, otherwise: &'static CStr) -> *const c_char {
    names.get(value as usize).unwrap_or(&otherwise).as_ptr()
}

exported!(
    fn ibv_node_type_str(node_type: u32) -> OrZero<*const c_char> {
        Ok(name(NODE_TYPES, node_type, UNKNOWN))
    }

    fn ibv_port_state_str(state: u32) -> OrZero<*const c_char> {
        Ok(name(PORT_STATES, state, UNKNOWN))
    }

    fn ibv_event_type_str(event: u32) -> OrZero<*const c_char> {
        Ok(name(ASYNC_EVENTS, event, UNKNOWN))
    }

    fn ibv_wc_status_str(status: u32) -> OrZero<*const c_char> {
        Ok(name(COMPLETION_STATUSES, status, UNKNOWN))
    }

    fn ibv_wr_opcode_str(opcode: u32) -> OrZero<*const c_char> {
        Ok(name(OPCODES, opcode, UNKNOWN))
    }

    fn rdma_event_str(event: u32) -> OrZero<*const c_char> {
        Ok(cm_event_name(event).as_ptr())
    }
);

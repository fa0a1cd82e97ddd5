//! Has the C compiler compare every size, offset and constant with the headers. Set `CPATH` to compare with
//! the headers of another rdma-core.

use std::collections::HashSet;
use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::*;
use softverbs_model::{
    Access, AttributeMask, CompletionFlags, CompletionOpcode, EventKind, Key, Mtu, QpState, QpType,
    SendFlags, Status,
};

/// The layout that Rust has given one C type.
pub struct Layout {
    /// The type's name, or the path to it from a type that has one.
    pub place: &'static str,
    pub size: usize,
    pub align: usize,
    /// Each member's name, offset and size.
    pub members: &'static [(&'static str, usize, usize)],
}

const SGE: Layout = Layout {
    place: "ibv_sge",
    size: size_of::<ibv_sge>(),
    align: align_of::<ibv_sge>(),
    members: &[
        ("addr", offset_of!(ibv_sge, addr), 8),
        ("length", offset_of!(ibv_sge, length), 4),
        ("lkey", offset_of!(ibv_sge, lkey), size_of::<Key>()),
    ],
};

const HEADERS: &str = "
#include <infiniband/verbs.h>
#include <rdma/ib_user_sa.h>
#include <rdma/rdma_cma.h>
";

/// Names that came after rdma-core 44. They are checked if the headers have them.
const NEWER: &str = "
    active_speed_ex IBV_ODP_SUPPORT_FLUSH IBV_ODP_SUPPORT_ATOMIC_WRITE
    IBV_EVENT_DEVICE_SPEED_CHANGE free_buf alloc_buf dm_export_dmabuf_fd reg_mr_ex dealloc_dmah
    alloc_dmah ibv_mr_init_attr IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC
    IBV_REG_MR_MASK_IOVA IBV_REG_MR_MASK_ADDR IBV_REG_MR_MASK_FD IBV_REG_MR_MASK_FD_OFFSET
    IBV_REG_MR_MASK_DMAH IBV_REG_MR_MASK_BUF IBV_WC_FLUSH IBV_QP_EX_WITH_FLUSH
    IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS IBV_QUERY_QP_DATA_IN_ORDER_DEVICE_ONLY
    IBV_QUERY_QP_DATA_IN_ORDER_WHOLE_MSG IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES wr_flush
    IBV_WR_FLUSH IBV_FLUSH_GLOBAL IBV_FLUSH_PERSISTENT IBV_FLUSH_RANGE IBV_FLUSH_MR
    RDMA_CM_EVENT_ADDRINFO_RESOLVED RDMA_CM_EVENT_ADDRINFO_ERROR RDMA_CM_EVENT_USER
    RDMA_CM_EVENT_INTERNAL RAI_SA RAI_DNS
    IBV_ACCESS_FLUSH_GLOBAL IBV_ACCESS_FLUSH_PERSISTENT
";

/// Runs the C compiler on [`HEADERS`] and `source`, and returns what it prints.
fn cc(flags: &[&str], source: &str) -> String {
    let mut cc = Command::new("cc")
        .args(flags)
        .args(["-xc", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("a C compiler");
    write!(cc.stdin.take().unwrap(), "{HEADERS}{source}").unwrap();
    let output = cc.wait_with_output().unwrap();
    assert!(output.status.success(), "the C compiler disagrees");
    String::from_utf8(output.stdout).unwrap()
}

/// Those of [`NEWER`] that the headers lack.
fn unknown_names() -> HashSet<&'static str> {
    let text = cc(&["-E", "-dD"], "");
    let words: HashSet<_> = text
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .collect();
    let mut unknown: HashSet<_> = NEWER
        .split_whitespace()
        .filter(|name| !words.contains(name))
        .collect();
    if unknown.contains("RDMA_CM_EVENT_USER") {
        unknown.insert("arg"); // That event's parameter: too common a word to look for.
    }
    unknown
}

fn assert_in_c(claims: impl IntoIterator<Item = String>) {
    let asserts = claims
        .into_iter()
        .map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
    cc(&["-fsyntax-only"], &asserts.collect::<String>());
}

impl Layout {
    fn c_type(&self) -> String {
        match self.place.split_once('.') {
            Some((outer, path)) => format!("__typeof__(((struct {outer} *)0)->{path})"),
            None if self.place == "ibv_gid" => "union ibv_gid".to_owned(),
            None => format!("struct {}", self.place),
        }
    }

    fn claims(&self, unknown: &HashSet<&str>) -> Vec<String> {
        let (ty, size) = (self.c_type(), self.size);
        let mut claims = vec![format!("_Alignof({ty}) == {}", self.align)];
        let whole = self
            .members
            .iter()
            .all(|(name, ..)| !unknown.contains(name));
        claims.push(format!(
            "sizeof({ty}) {} {size}",
            if whole { "==" } else { "<=" }
        ));
        if self.place == "rdma_addr.src_storage" {
            return claims; // Its members are libc's types, under names of our own.
        }
        for &(name, offset, len) in self.members.iter().filter(|m| !unknown.contains(m.0)) {
            let name = name.trim_end_matches('_');
            claims.push(format!("sizeof((({ty} *)0)->{name}) == {len}"));
            claims.push(match self.place {
                "verbs_context" => {
                    format!("sizeof({ty}) - offsetof({ty}, {name}) == {}", size - offset)
                }
                _ => format!("offsetof({ty}, {name}) == {offset}"),
            });
        }
        claims
    }
}

#[test]
fn layouts_are_those_of_the_headers() {
    let unknown = unknown_names();
    let layouts = [
        cm::LAYOUTS,
        context::LAYOUTS,
        cq::LAYOUTS,
        device::LAYOUTS,
        kern::LAYOUTS,
        memory::LAYOUTS,
        qp::LAYOUTS,
        sa::LAYOUTS,
        work::LAYOUTS,
        &[SGE],
    ];
    let known = layouts
        .into_iter()
        .flatten()
        .filter(|layout| !unknown.contains(layout.place));
    assert_in_c(known.flat_map(|layout| layout.claims(&unknown)));
}

#[test]
fn constants_are_those_of_the_headers() {
    let unknown = unknown_names();
    let constants = [
        cm::CONSTANTS,
        cq::CONSTANTS,
        device::CONSTANTS,
        memory::CONSTANTS,
        qp::CONSTANTS,
        sa::CONSTANTS,
        work::CONSTANTS,
    ];
    let known = constants
        .into_iter()
        .flatten()
        .filter(|(name, _)| !unknown.contains(name));
    assert_in_c(known.map(|(name, value)| format!("{name} == {value}")));
}

fn flags<F: bitflags::Flags<Bits: Into<u32>>>(prefix: &str) -> Vec<(String, u32)> {
    let flags = F::FLAGS.iter();
    flags
        .map(|flag| {
            (
                format!("{prefix}{}", flag.name()),
                flag.value().bits().into(),
            )
        })
        .collect()
}

/// The values of an enum that displays as its C name, less a prefix.
fn values<E: TryFrom<u32> + ToString>(prefix: &str) -> Vec<(String, u32)> {
    let name = |value| Some(format!("{prefix}{}", E::try_from(value).ok()?.to_string()));
    (0..256)
        .filter_map(|value| Some((name(value)?, value)))
        .collect()
}

#[test]
fn the_model_numbers_things_as_the_headers_do() {
    let unknown = unknown_names();
    let named = [
        flags::<Access>("IBV_ACCESS_"),
        flags::<AttributeMask>("IBV_QP_"),
        flags::<SendFlags>("IBV_SEND_"),
        values::<EventKind>(""),
        values::<Mtu>("IBV_MTU_"),
        values::<QpState>("IBV_QPS_"),
        values::<Status>(""),
    ];
    let known = named
        .into_iter()
        .flatten()
        .filter(|(name, _)| !unknown.contains(&**name));
    assert_in_c(known.map(|(name, value)| format!("{name} == {value}")));

    use {CompletionFlags as Flags, CompletionOpcode::*, QpType::*};
    assert_eq!(
        [Rc, Uc, Ud, XrcSend, XrcReceive].map(|kind| kind as u32),
        [
            IBV_QPT_RC,
            IBV_QPT_UC,
            IBV_QPT_UD,
            IBV_QPT_XRC_SEND,
            IBV_QPT_XRC_RECV
        ]
    );
    assert_eq!(
        [Flags::GRH, Flags::IMMEDIATE, Flags::INVALIDATED].map(|flag| u32::from(flag.bits())),
        [IBV_WC_GRH, IBV_WC_WITH_IMM, IBV_WC_WITH_INV]
    );
    for (opcode, value) in [
        (Send, IBV_WC_SEND),
        (Write, IBV_WC_RDMA_WRITE),
        (Read, IBV_WC_RDMA_READ),
        (CompareSwap, IBV_WC_COMP_SWAP),
        (FetchAdd, IBV_WC_FETCH_ADD),
        (Bind, IBV_WC_BIND_MW),
        (LocalInvalidate, IBV_WC_LOCAL_INV),
        (Flush, IBV_WC_FLUSH),
        (AtomicWrite, IBV_WC_ATOMIC_WRITE),
        (Receive, IBV_WC_RECV),
        (ReceiveWrite, IBV_WC_RECV_RDMA_WITH_IMM),
    ] {
        assert_eq!(opcode as u32, value, "{opcode}");
    }
}

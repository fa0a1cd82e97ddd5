//! The adapters that processes have open under `--system`, in the terms of our own device.
//!
//! Only the program's calls are known of them. So a request counts as waiting until the program has polled
//! its completion, and a peer is found only if it runs on this host under `--system` too.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use softverbs_device::live::{Counters, Device, Obstacle, Qp, Receives, Remark, Wait, Way};
use softverbs_model::{CompletionOpcode, Gid, Psn, QpType, Qpn, Status};
use softverbs_observe::status::{self, DeviceStatus, QpStatus, StatusPage};
use softverbs_os::clock;
use softverbs_os::identity::ProcessTag;
use softverbs_os::mapped_file::MappedFile;
use softverbs_os::procfs::ProcThread;

/// One adapter, as one process uses it.
pub struct OpenAdapter {
    pub task: ProcThread,
    device: DeviceStatus,
    qps: BTreeMap<u32, QpStatus>,
}

pub fn adapters_of(pid: u32) -> Vec<OpenAdapter> {
    let Some(task) = ProcThread::main(pid) else {
        return Vec::new();
    };
    let files = task.memfds(status::FILE_NAME).into_iter().flatten();
    let pages = files.filter_map(|file| MappedFile::<StatusPage>::attach(&file).ok());
    let adapters = pages.map(|page| OpenAdapter {
        task: task.clone(),
        device: page.device(),
        qps: page.qps().map(|qp| (qp.qpn, qp)).collect(),
    });
    adapters
        .filter(|adapter| adapter.device.contexts > 0)
        .collect()
}

impl OpenAdapter {
    /// Its device, and for each QP whose peer is among `all`, the index of the peer's adapter there.
    pub fn read(&self, all: &[Self]) -> (Device, HashMap<Qpn, usize>) {
        let (mut qps, mut peers, mut counters) = (Vec::new(), HashMap::new(), Counters::default());
        for qp in self.qps.values() {
            let peer =
                (all.iter().enumerate()).find_map(|(index, it)| Some((index, it.peer_of(qp)?)));
            peers.extend(peer.map(|(index, _)| (Qpn::new(qp.qpn), index)));
            qps.extend(read_qp(qp, peer.map(|(_, peer)| peer)));
            counters.sent_bytes += qp.sent[0];
            counters.sent_packets += qp.sent[1];
            counters.received_bytes += qp.received[0];
            counters.received_packets += qp.received[1];
        }
        let device = Device {
            holder: ProcessTag(0),
            name: self.device.name(),
            fabric: String::new(),
            blocked: None,
            cm_ids: Vec::new(),
            counters,
            qps,
            cqs: BTreeMap::new(),
            atomic_holders: Vec::new(),
        };
        (device, peers)
    }

    /// The QP of this adapter that `qp` is connected to.
    fn peer_of(&self, qp: &QpStatus) -> Option<&QpStatus> {
        let is_addressed = match peer_gid(qp) {
            Some(gid) => self.device.gids.contains(&gid.0),
            None => {
                (self.device.lids.iter()).any(|lid| *lid != 0 && u32::from(*lid) == qp.peer_lid)
            }
        };
        self.qps.get(&qp.peer).filter(|_| is_addressed)
    }
}

fn peer_gid(qp: &QpStatus) -> Option<Gid> {
    (qp.peer_gid != [0; 16]).then_some(Gid(qp.peer_gid))
}

fn read_qp(qp: &QpStatus, peer: Option<&QpStatus>) -> Option<Qp> {
    let age = |time| Duration::from_nanos(clock().saturating_sub(time));
    let qp_type = QpType::try_from(qp.qp_type).ok()?;
    let peer = peer.filter(|peer| peer.peer == qp.qpn && qp_type == QpType::Rc);
    let lacks_receive =
        peer.is_some_and(|it| it.receive_capacity > 0 && qp.messages > it.receives_posted);
    let waiting = qp.outstanding.saturating_sub(qp.unsignaled);
    let wait = CompletionOpcode::try_from(qp.oldest_opcode)
        .ok()
        .map(|opcode| Wait {
            obstacle: if lacks_receive {
                Obstacle::NoReceive
            } else {
                Obstacle::Unacknowledged
            },
            absence: None,
            age: age(qp.oldest_time),
            id: qp.oldest_id,
            opcode,
            psn: Psn::new(qp.sq_psn),
        });
    let taken = qp.receives_polled.max(peer.map_or(0, |peer| peer.messages));
    let failure = Status::try_from(qp.error)
        .ok()
        .filter(|status| *status != Status::Success);
    Some(Qp {
        qpn: Qpn::new(qp.qpn),
        qp_type,
        state: qp.state.try_into().ok()?,
        way: Way::Adapter,
        peer: (qp.peer != 0).then(|| Qpn::new(qp.peer)),
        peer_gid: peer_gid(qp),
        expected_psn: Psn::new(qp.rq_psn),
        send_cq: None,
        send_capacity: qp.send_capacity,
        posted: qp.posted,
        used: qp.outstanding,
        waiting,
        unsignaled: qp.unsignaled,
        wait: wait.filter(|_| waiting > 0),
        receives: (qp.receive_capacity > 0).then(|| Receives {
            available: qp.receives_posted.saturating_sub(taken) as u32,
            capacity: qp.receive_capacity,
            srq: None,
            cq: None,
        }),
        sent: qp.sent,
        received: qp.received,
        retransmissions: 0,
        error: failure.map(|status| Remark {
            text: format!("a request completed with {status}"),
            age: age(qp.error_time),
        }),
        holders: Vec::new(),
    })
}

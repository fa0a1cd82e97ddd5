//! The running device of one process: its arena, its thread, and what its peers ask of it.

pub mod context;
pub mod meter;
pub mod waiting;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use softverbs_model::{Limits, Profile, Qpn, QpnBlock, Result};
use softverbs_os::arena::Arena;
use softverbs_os::heap::Heap;
use softverbs_os::identity::{ProcessIdentity, ProcessTag};
use softverbs_os::log::Log;
use softverbs_os::memory::{AddressSpace, MemoryGrant};
use softverbs_os::sharing::PageFile;
use softverbs_os::socket::Files;
use softverbs_os::{fence, rseq};

use self::meter::Meter;
use crate::adapter::Adapter;
use crate::arena::dma::Ticket;
use crate::arena::key_table::KeyTable;
use crate::arena::{Header, ProcessView, VERSION};
use crate::driver::repair::Repairs;
use crate::link::datagram::Inbox;
use crate::link::multicast::Multicast;
use crate::link::shm::atomics::HostAtomics;
use crate::link::shm::{self, Assisting, Attend, Fabric, Message, Peer, Service};
use crate::link::udp::Wire;
use crate::memory::keys::KeyPool;
use crate::memory::window::Windows;
use crate::qp::Qp;
use crate::queues::cq::Cq;
use crate::queues::srq::Srq;
use crate::queues::staging;
use crate::runtime::engine::{Engine, Task};
use crate::runtime::life::Quota;
use crate::runtime::table::{ContextTable, Table};
use crate::xrc::Domains;

pub struct Device {
    pub adapter: Arc<Adapter>,
    pub engine: Engine,
    pub fabric: Arc<Fabric>,
    pub meter: Arc<Meter>,
    /// Takes the connection manager's messages.
    pub service: OnceLock<Weak<dyn Service>>,
    pub(crate) identity: ProcessIdentity,
    pub(crate) door: MemoryGrant,
    pub(crate) arena: Arc<Arena>,
    pub(crate) heap: Arc<Heap>,
    pub(crate) qps: ContextTable<Qp>,
    pub(crate) srqs: Table<Srq>,
    pub(crate) xrc_srqs: ContextTable<Srq>,
    pub(crate) cqs: Table<Cq>,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) keys: KeyPool,
    pub(crate) key_table: Arc<KeyTable>,
    pub(crate) windows: Windows,
    pub(crate) multicast: Multicast,
    pub(crate) domains: Domains,
    pub(crate) quotas: Quotas,
    pub(crate) wire: Wire,
    last_pd: AtomicU32,
    own: Arc<Peer>,
    pub(crate) repairs: Mutex<Repairs>,
    pub(crate) pages: Arc<PageFile>,
    pub(crate) host_atomics: HostAtomics,
    pub(crate) assisting: Assisting,
    pub(crate) staging: Arc<shm::staging::Timer>,
    pub(crate) this: Weak<Self>,
}

#[derive(Debug)]
pub(crate) struct Quotas {
    pub pds: Quota,
    pub regions: Quota,
    pub windows: Quota,
    pub address_handles: Quota,
    pub device_memory: Quota,
    pub staging: Quota,
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Device")
            .field("block", &self.block())
            .finish_non_exhaustive()
    }
}

impl Device {
    pub(crate) fn start(adapter: Arc<Adapter>) -> Result<Arc<Self>> {
        let wire = Wire::new(&adapter.settings)?;
        let (block, listener) = shm::claim_block()?;
        let (identity, door, arena) = (
            ProcessIdentity::new(block)?,
            MemoryGrant::open()?,
            Arc::new(Arena::create()?),
        );
        arena.header::<Header>().version.store(VERSION, Release);
        let about = &arena.header::<Header>().about;
        about.publish(identity.tag(), adapter.name(), &adapter.settings.fabric);
        let pages = Arc::new(PageFile::create()?);
        fence::prepare();
        rseq::prepare();
        let engine = Engine::start(Arc::clone(&arena))?;
        let meter = Meter::start(&engine, Arc::clone(&arena), &adapter)?;
        let limits = adapter.limits;
        let device = Arc::new_cyclic(|this: &Weak<Self>| {
            let key_table = Arc::new(KeyTable::new(Arc::clone(&adapter)));
            let own = Peer::own(
                this.clone(),
                Arc::clone(&arena),
                Arc::clone(&pages),
                Some(Arc::clone(&key_table)),
                identity.tag(),
            );
            Self {
                fabric: Fabric::new(this.clone(), &adapter.settings.fabric, Arc::clone(&own)),
                heap: Heap::new::<Header>(Arc::clone(&arena)),
                service: OnceLock::new(),
                qps: ContextTable::new("QPs", limits.max_qp),
                srqs: Table::new("SRQs", limits.max_srq),
                xrc_srqs: ContextTable::new("SRQs", limits.max_srq),
                cqs: Table::new("CQs", limits.max_cq),
                inbox: Inbox::new(this.clone()),
                keys: KeyPool::default(),
                key_table,
                windows: Windows::default(),
                multicast: Multicast::default(),
                domains: Domains::default(),
                quotas: Quotas {
                    pds: Quota::new("PDs", limits.max_pd),
                    regions: Quota::new("regions", limits.max_mr),
                    windows: Quota::new("windows", limits.max_mw),
                    address_handles: Quota::new("address handles", limits.ah_limit()),
                    device_memory: Quota::new("bytes of device memory", limits.max_dm_size),
                    staging: Quota::new("staging connections", staging::MOST_CONNECTIONS),
                },
                last_pd: AtomicU32::new(0),
                repairs: Mutex::default(),
                pages,
                host_atomics: HostAtomics::default(),
                assisting: Assisting::default(),
                staging: shm::staging::Timer::new(this.clone()),
                this: this.clone(),
                adapter,
                engine,
                meter,
                identity,
                door,
                arena,
                own,
                wire,
            }
        });
        device.announce_link()?;
        device.fabric.listen(&device, listener)?;
        device.adapter.note_start(&device)?;
        Ok(device)
    }

    pub(crate) fn shut_down(&self) {
        self.engine.stop();
        self.adapter.note_stop(self);
        self.meter.stop();
        self.fabric.leave();
        self.wire.close(self);
    }

    /// The block that this process's QP numbers come from.
    #[inline]
    pub fn block(&self) -> QpnBlock {
        self.identity.tag().block()
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.adapter.limits
    }

    #[inline]
    pub fn profile(&self) -> &Profile {
        self.adapter.profile()
    }

    pub fn log(&self) -> &Log {
        &self.adapter.log
    }

    pub(crate) fn new_pd_number(&self) -> u32 {
        self.last_pd.fetch_add(1, Relaxed).wrapping_add(1)
    }

    /// This process, as its own responder.
    #[inline]
    pub(crate) fn host(&self) -> ProcessView<'_> {
        ProcessView {
            keys: Some(&self.key_table),
            ..ProcessView::new(
                &self.arena,
                &AddressSpace::Own,
                Some(&self.own),
                &self.identity,
            )
        }
    }

    /// Acts on a peer's message, on the engine's thread.
    pub(crate) fn receive(&self, from: &Arc<Peer>, message: Message, files: Files) {
        match message {
            Message::Attend(Attend::Qp(index)) => self.qps.with(index, |qp| qp.run()),
            Message::Attend(Attend::Srq(index)) => self.srqs.with(index, |srq| srq.attend()),
            Message::Attend(Attend::Cq(index)) => self.cqs.with(index, |cq| cq.attend()),
            Message::Attend(Attend::CqEvent(index)) => self.cqs.with(index, |cq| cq.ring_channel()),
            Message::Attend(Attend::Recount(index)) => self.cqs.with(index, |cq| {
                _ = cq.channel().inspect(|channel| channel.recount())
            }),
            Message::Attend(Attend::Stalled) => self.note_stall(),
            Message::Attend(Attend::Revoke(ticket)) => {
                self.host()
                    .dma_use(Ticket(ticket))
                    .inspect(|it| _ = it.ends(&self.host()));
            }
            Message::Attend(Attend::Store) => self.assist_peers(),
            Message::GrantWanted if self.xrc_connects(from.block()) && from.settle_on_memory() => {
                from.grant()
            }
            Message::Staging {
                index,
                from: qpn,
                mtu,
            } => {
                let ring = files.into_iter().next();
                self.qps.with(index, |qp| {
                    qp.accept_staging(from, Qpn::new(qpn), mtu, ring)
                });
            }
            Message::Note { kind, text } => self.log().warn(kind, text),
            Message::Stale(touch) => self.key_table.report(touch),
            Message::Datagram(carried) => self.inbox.add(self, from, carried),
            Message::Domain { index, id } => {
                if let Some(arena) = files
                    .into_iter()
                    .next()
                    .and_then(|file| self.domains.attach(id, file))
                {
                    self.qps.with(index, |qp| qp.set_domain(arena));
                }
            }
            Message::TargetNews { qpn, news } => self.domains.report(Qpn::new(qpn), news),
            Message::Service(bytes) => self.with_service(|service| service.receive(from, &bytes)),
            Message::XrcServer { index, target } => {
                self.follow_xrc_server(from, index, Qpn::new(target));
            }
            Message::Hello(_)
            | Message::Unshared { .. }
            | Message::Withheld
            | Message::Packets { .. }
            | Message::Grant { .. }
            | Message::GrantWanted
            | Message::OtherFabric
            | Message::DatagramTaken => {}
        }
    }

    fn with_service(&self, call: impl FnOnce(&dyn Service)) {
        if let Some(service) = self.service.get().and_then(Weak::upgrade) {
            call(&*service);
        }
    }

    pub(crate) fn peer_gone(&self, peer: &Arc<Peer>, holder: Option<ProcessTag>) {
        self.log().debug(format_args!(
            "the process with QPs from {} is gone",
            peer.block().qpn(0)
        ));
        self.with_service(|service| service.peer_gone(peer));
        self.note_departure(holder);
    }
}

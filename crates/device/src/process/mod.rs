//! What one process has of an open device, whatever its objects and its peers: the arena, the engine,
//! and the contexts.

pub mod context;
pub mod link_hooks;
pub mod meter;
pub mod reclaim;
mod waiting;

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use softverbs_model::{Limits, Profile, QpnBlock, Result};
use softverbs_os::arena::Arena;
use softverbs_os::heap::Heap;
use softverbs_os::identity::ProcessIdentity;
use softverbs_os::log::Log;
use softverbs_os::memory::{AddressSpace, MemoryGrant};
use softverbs_os::sharing::PageFile;
use softverbs_os::{fence, rseq};

use self::link_hooks::LinkHooks;
use self::meter::Meter;
use self::reclaim::RetiredQueues;
use crate::adapter::Adapter;
use crate::arena::key_table::KeyTable;
use crate::arena::owner::ArenaOwner;
use crate::arena::{Header, ProcessView, VERSION};
use crate::fault::Injector;
use crate::runtime::engine::Engine;

/// The state that all the contexts and objects of one adapter share in one process.
pub struct Device {
    pub adapter: Arc<Adapter>,
    pub faults: Arc<Injector>,
    pub meter: Arc<Meter>,
    pub(crate) engine: Engine,
    pub(crate) identity: ProcessIdentity,
    /// The descriptors that let a connected peer reach this process's memory.
    pub(crate) memory_grant: MemoryGrant,
    pub(crate) arena: Arc<Arena>,
    pub(crate) heap: Arc<Heap>,
    pub(crate) pages: Arc<PageFile>,
    pub(crate) key_table: Arc<KeyTable>,
    pub(crate) link_hooks: LinkHooks,
    /// This process as the owner of its arena. The links set it before the device is shared.
    pub(crate) owner: Option<Arc<dyn ArenaOwner>>,
    retired_queues: RetiredQueues,
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Device")
            .field("block", &self.block())
            .finish_non_exhaustive()
    }
}

impl Device {
    /// Creates the arena and starts the engine, for a process that has claimed `block`.
    pub(crate) fn start(faults: &Arc<Injector>, block: QpnBlock) -> Result<Self> {
        let adapter = Arc::clone(&faults.adapter);
        let identity = ProcessIdentity::new(block)?;
        let memory_grant = MemoryGrant::open()?;
        let arena = Arc::new(Arena::create()?);
        let header = arena.header::<Header>();
        header.version.store(VERSION, Release);
        header
            .about
            .publish(identity.tag(), adapter.name(), &adapter.settings.fabric);
        let pages = Arc::new(PageFile::create()?);
        fence::prepare();
        rseq::prepare();
        let engine = Engine::start(Arc::clone(&arena))?;
        Ok(Self {
            meter: Meter::start(&engine, Arc::clone(&arena), &adapter)?,
            heap: Heap::new::<Header>(Arc::clone(&arena)),
            faults: Arc::clone(faults),
            key_table: Arc::new(KeyTable::new(memory_grant.proc_mem())),
            link_hooks: LinkHooks::default(),
            owner: None,
            retired_queues: RetiredQueues::default(),
            adapter,
            engine,
            identity,
            memory_grant,
            arena,
            pages,
        })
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

    /// This process's own arena and memory, as its threads see them.
    #[inline]
    pub(crate) fn view(&self) -> ProcessView<'_> {
        ProcessView {
            keys: Some(&self.key_table),
            ..ProcessView::new(
                &self.arena,
                &AddressSpace::Own,
                self.owner.as_deref(),
                &self.identity,
            )
        }
    }
}

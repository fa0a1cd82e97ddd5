//! XRC domains.
//!
//! A domain's target QPs belong to no one process: they last while anyone has them open. So a domain
//! has a block of QP numbers and an arena of its own, and each process that opens it holds both. They
//! find each other by a socket named after the domain's file, on which any of them answers.

mod target;
mod wired;

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use rustix::io::Errno;
use softverbs_model::{Error, Qpn, QpnBlock, Result};
use softverbs_os::arena::Arena;
use softverbs_os::socket::{self, LocalConnection, LocalListener, SocketName};
use softverbs_os::wait::Backoff;
use softverbs_os::{Doing, Fd, lock, random};

use crate::arena::qp_context::PendingEvents;
use crate::arena::{Header, VERSION};
use crate::link::xrc_target::connects;
use crate::link::xrc_target::reassembly::ReassemblyBuffer;
use crate::link::{Links, shm};
use crate::process::context::Context;
use crate::qp::Qp;
use crate::queues::srq::Srq;
use crate::runtime::engine::{Alarm, Task, Watched};
use crate::runtime::life::Life;
use crate::runtime::table::ContextTable;

pub use target::Target;

/// Whether opening the domain of a file may create it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    Existing,
    Either,
    New,
}

/// One opening of a domain.
#[derive(Debug)]
pub struct Xrcd {
    pub context: Arc<Context>,
    pub(crate) life: Life,
    domains: Arc<Domains>,
    domain: Arc<Domain>,
}

#[derive(Debug)]
struct Domain {
    /// A random number, with the block in its low bits.
    id: u64,
    arena: Arc<Arena>,
    /// Holds the unfinished sends that its QPs are receiving from the wire.
    reassembly: Arc<ReassemblyBuffer>,
    /// Keeps the block claimed.
    claim: LocalListener,
    rendezvous: Mutex<Option<Rendezvous>>,
    /// Keeps the file's inode number from being used again.
    _file: Option<Fd>,
}

/// The socket on which a domain is asked for.
#[derive(Debug)]
struct Rendezvous {
    listener: Watched<LocalListener>,
    /// The user who opened the domain.
    user: u32,
    links: Weak<Links>,
    domain: Weak<Domain>,
    alarm: Alarm,
}

/// What a device knows of domains.
#[derive(Debug)]
pub(crate) struct Domains {
    links: Arc<Links>,
    qps: Arc<ContextTable<Qp>>,
    /// The arenas of the domains that it has open or sends to, by id.
    arenas: Mutex<HashMap<u64, Weak<Arena>>>,
    targets: Mutex<Vec<Weak<Target>>>,
    servers: Arc<wired::TargetServers>,
}

impl Domains {
    pub fn new(links: &Arc<Links>, qps: &Arc<ContextTable<Qp>>) -> Self {
        Self {
            links: Arc::clone(links),
            qps: Arc::clone(qps),
            arenas: Mutex::default(),
            targets: Mutex::default(),
            servers: wired::TargetServers::new(),
        }
    }

    /// Whether a domain that has one of `srqs` is connected to the process that has `block`.
    pub fn connect_to(&self, srqs: &[Arc<Srq>], block: QpnBlock) -> bool {
        let ids = BTreeSet::from_iter(srqs.iter().filter_map(|srq| srq.domain()));
        let arena = |id| lock(&self.arenas).get(id)?.upgrade();
        ids.iter()
            .filter_map(arena)
            .any(|arena| connects(&arena, block))
    }

    /// Maps a domain's arena, unless that has been done.
    pub fn attach(&self, id: u64, file: Fd) -> Option<Arc<Arena>> {
        let mut arenas = lock(&self.arenas);
        arenas.retain(|_, arena| arena.strong_count() > 0);
        let arena = arenas
            .get(&id)
            .and_then(Weak::upgrade)
            .or_else(|| Arena::attach(file).ok().map(Arc::new))?;
        arenas.insert(id, Arc::downgrade(&arena));
        Some(arena)
    }

    fn handles(&self, qpn: Qpn) -> Vec<Arc<Target>> {
        let mut targets: Vec<_> = lock(&self.targets)
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        targets.retain(|target| target.qpn == qpn);
        targets
    }

    /// Moves the target QPs that lead to `block` to packets, because its process has refused our arena.
    pub fn choose_links_again(&self, block: QpnBlock) {
        let targets = Vec::from_iter(lock(&self.targets).iter().filter_map(Weak::upgrade));
        for target in targets {
            if target.query().attributes.dest_qpn.block() == block {
                self.links.device.engine.soon(Arc::downgrade(&target) as _);
            }
        }
    }

    /// Raises a target QP's events on each of our handles to it. Its route or openers may be new too.
    pub fn report(&self, qpn: Qpn, news: u32) {
        for target in self.handles(qpn) {
            target.follow_route();
            PendingEvents(news)
                .kinds()
                .for_each(|kind| target.context.events.raise(kind, &target.source));
        }
    }
}

impl Xrcd {
    /// Opens the domain of `file`. Without a file it makes one that no other process can open.
    pub(crate) fn open(
        domains: &Arc<Domains>,
        context: &Arc<Context>,
        file: Option<BorrowedFd<'_>>,
        opening: Opening,
    ) -> Result<Arc<Self>> {
        let domain = match file {
            Some(file) => Domain::of_file(domains, file, opening)?,
            None if opening == Opening::Existing => {
                return Err(Error::Invalid("an XRC domain without a file needs O_CREAT"));
            }
            None => Domain::create(None)?,
        };
        lock(&domains.arenas).insert(domain.id, Arc::downgrade(&domain.arena));
        Ok(Arc::new(Self {
            context: Arc::clone(context),
            life: Life::new("XRC domain", Vec::new()),
            domains: Arc::clone(domains),
            domain,
        }))
    }

    pub(super) fn id(&self) -> u64 {
        self.domain.id
    }

    pub fn close(&self) -> Result<()> {
        self.life.end()?;
        // The engine may hold the domain a little longer, but nobody may find it through us now.
        lock(&self.domain.rendezvous).take();
        Ok(())
    }
}

impl Domain {
    fn block(&self) -> QpnBlock {
        QpnBlock(self.id as u16)
    }

    fn create(file: Option<Fd>) -> Result<Arc<Self>> {
        let (block, claim) = shm::claim_block()?;
        let arena = Arc::new(Arena::create()?);
        arena.header::<Header>().version.store(VERSION, Release);
        let id = random() << 16 | u64::from(block.0);
        Ok(Arc::new(Self {
            id,
            arena,
            reassembly: Arc::new(ReassemblyBuffer::create()?),
            claim,
            rendezvous: Mutex::default(),
            _file: file,
        }))
    }

    fn of_file(domains: &Domains, file: BorrowedFd<'_>, opening: Opening) -> Result<Arc<Self>> {
        let links = &domains.links;
        let keep = || Fd::duplicate_of(file).doing("use the XRC domain's file");
        let inode = rustix::fs::fstat(file).doing("use the XRC domain's file")?;
        let name = links.fabric.name(format_args!(
            "{}/xrc{VERSION}/{:x}/{:x}",
            socket::user(),
            inode.st_dev,
            inode.st_ino
        ));
        let mut backoff = Backoff::default();
        loop {
            let found = match LocalConnection::to(&name) {
                Ok(_) if opening == Opening::New => {
                    return Err(Error::Invalid(
                        "the file has an XRC domain, and O_EXCL was given",
                    ));
                }
                Ok(holder) => Self::ask(domains, &holder, keep()?)?,
                Err(Errno::CONNREFUSED) if opening == Opening::Existing => {
                    return Err(Error::Os {
                        doing: "open an XRC domain that does not exist, without O_CREAT",
                        errno: libc::EAGAIN,
                    });
                }
                Err(Errno::CONNREFUSED) => Self::found(&name, keep()?)?,
                Err(errno) => return Err(errno).doing("find the XRC domain"),
            };
            if let Some((domain, listener)) = found {
                let watched = links
                    .device
                    .engine
                    .watch(listener, Arc::downgrade(&domain) as _)?;
                *lock(&domain.rendezvous) = Some(Rendezvous {
                    listener: watched,
                    user: socket::user(),
                    links: Arc::downgrade(links),
                    domain: Arc::downgrade(&domain),
                    alarm: Alarm::default(),
                });
                links.device.engine.soon(Arc::downgrade(&domain) as _);
                return Ok(domain);
            }
            backoff.sleep();
        }
    }

    /// Creates the domain of a file, unless another process has just done so.
    fn found(name: &SocketName, file: Fd) -> Result<Option<(Arc<Self>, LocalListener)>> {
        match LocalListener::bind(name) {
            Err(Errno::ADDRINUSE) => Ok(None),
            listener => Ok(Some((
                Self::create(Some(file))?,
                listener.doing("name the XRC domain")?,
            ))),
        }
    }

    /// Gets the domain from one of its holders, unless they have all just gone.
    fn ask(
        domains: &Domains,
        holder: &LocalConnection,
        file: Fd,
    ) -> Result<Option<(Arc<Self>, LocalListener)>> {
        holder.wait();
        let mut id = [0; 8];
        let files = match holder.receive(&mut id) {
            Err(Errno::PIPE | Errno::AGAIN) => return Ok(None),
            received => received.doing("join the XRC domain")?.1,
        };
        let id = u64::from_ne_bytes(id);
        let joined = files
            .into_inner()
            .ok()
            .and_then(|[arena, reassembly, claim, rendezvous]| {
                let arena = domains.attach(id, arena)?;
                Some((
                    Arc::new(Self {
                        id,
                        arena,
                        reassembly: Arc::new(ReassemblyBuffer(reassembly)),
                        claim: LocalListener(claim),
                        rendezvous: Mutex::default(),
                        _file: Some(file),
                    }),
                    LocalListener(rendezvous),
                ))
            });
        joined
            .ok_or(Errno::NOMEM)
            .doing("map the XRC domain")
            .map(Some)
    }
}

/// Hands the domain to those who ask for it.
impl Task for Domain {
    fn run(&self) {
        let mut rendezvous = lock(&self.rendezvous);
        // After a `setuid` the domain is not for our new user, and we may not give it to the old one.
        rendezvous.take_if(|it| it.user != socket::user());
        let Some(Rendezvous {
            listener,
            links,
            domain,
            alarm,
            ..
        }) = &mut *rendezvous
        else {
            return;
        };
        alarm.rang();
        let files = [
            self.arena.file().as_fd(),
            self.reassembly.0.as_fd(),
            self.claim.as_fd(),
            listener.as_fd(),
        ];
        while let Some(accepted) = listener.accept().transpose() {
            let Ok(asker) = accepted else {
                let again = Instant::now() + shm::ACCEPT_AGAIN;
                links
                    .upgrade()
                    .inspect(|links| alarm.set(&links.device.engine, again, domain.clone()));
                return;
            };
            let _ = asker.send(&self.id.to_ne_bytes(), &files);
        }
    }
}

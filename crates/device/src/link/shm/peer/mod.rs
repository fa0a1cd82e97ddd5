//! One other process: the socket to it, its arena, and its memory.
//!
//! Two processes may connect to each other at once. Then the connection made by the lower block is kept,
//! and what came on the other is read first, so that messages stay in order.
//!
//! An [unshared](super::sharing) peer may be another user's process. It is sent no descriptor, and only
//! datagrams and the messages of the connection manager and of XRC are taken from it.

mod grant;

use std::collections::{HashMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use softverbs_model::{DropReason, Qpn, QpnBlock};
use softverbs_os::arena::Arena;
use softverbs_os::credentials::Credentials;
use softverbs_os::identity::{ProcessIdentity, ProcessTag};
use softverbs_os::memory::AddressSpace;
use softverbs_os::sharing::PageFile;
use softverbs_os::socket::{self, Files, LocalConnection, SocketName};
use softverbs_os::wait::Backoff;
use softverbs_os::{Fd, lock, log};

use self::grant::Grants;
use super::message::{Hello, MAX_LEN, Message};
use super::split_copy::SplitRecord;
use crate::arena::key_table::KeyTable;
use crate::arena::{Header, ProcessView, VERSION};
use crate::link::Links;
use crate::process::Device;
use crate::runtime::engine::{Alarm, Task, Watched};

/// How long a datagram waits for a silent peer's arena before it goes on the socket.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(50);
/// How many datagrams may wait for a stopped peer. Further ones are dropped.
pub const MAX_DATAGRAMS: u32 = 4096;
/// How many datagrams of the greatest length fit in a socket buffer of Linux's default size.
const DATAGRAM_WINDOW: u32 = 16;
/// How many messages may wait for an unshared peer that does not read them. Further ones are dropped.
const MAX_UNSENT: usize = 4 * MAX_DATAGRAMS as usize;
/// How many messages of an unshared peer are read before the engine does other work.
const MESSAGES_AT_ONCE: usize = 64;

/// Whether a peer's responder can be run.
#[derive(Clone, Copy, Debug)]
pub enum PeerState<'a> {
    Here(ProcessView<'a>),
    /// It has not sent its arena yet.
    Awaited,
    /// It shares no memory with this process.
    Unshared,
    /// It has died, or cannot be used for the reason given.
    Gone(Option<&'static str>),
}

impl<'a> PeerState<'a> {
    /// The process that has `qpn`, or why a request for it gets no answer.
    #[inline]
    pub fn view_of(self, qpn: Qpn) -> Result<ProcessView<'a>, DropReason> {
        match self {
            Self::Here(view) => Ok(view),
            Self::Awaited | Self::Unshared => Err(DropReason::Silent(qpn)),
            Self::Gone(None) => Err(DropReason::NoProcess(qpn)),
            Self::Gone(Some(why)) => Err(DropReason::UnusablePeer(qpn, why)),
        }
    }
}

#[derive(Debug)]
pub struct Peer {
    this: Weak<Self>,
    links: Weak<Links>,
    block: QpnBlock,
    access: OnceLock<Arc<PeerAccess>>,
    gone: OnceLock<Option<&'static str>>,
    /// It is set under the lock of `state`, and only before any request has gone through memory.
    is_unshared: AtomicBool,
    /// Datagrams on the socket that it has not taken yet.
    datagrams: AtomicU32,
    /// One more than its engine's count of answered doorbells, when that engine last failed to make a
    /// store for us.
    pub(super) unanswered: AtomicU32,
    pub(super) splits: Mutex<SplitRecord>,
    state: Mutex<State>,
}

/// What a peer has sent so that we can run its responder.
#[derive(Debug)]
pub struct PeerAccess {
    pub arena: Arc<Arena>,
    /// Its page file, which comes with its grant.
    pub pages: OnceLock<Arc<PageFile>>,
    memory: AddressSpace,
    keys: Option<Arc<KeyTable>>,
    holder: ProcessTag,
}

/// The descriptor that a message comes with.
#[derive(Debug)]
pub enum PassedFd {
    Arena(Arc<Arena>),
    File(Fd),
}

#[derive(Debug)]
struct State {
    connection: Option<Watched<Arc<LocalConnection>>>,
    /// The connection that the peer made, if both connected at once and ours was kept.
    crossed: Option<Watched<Arc<LocalConnection>>>,
    /// Whether we made `connection`, and the hello that answers ours is still to come.
    awaits_hello: bool,
    /// The messages that the socket has not taken yet. For this process itself, those that the engine has
    /// not.
    outbox: VecDeque<(Message, Option<PassedFd>)>,
    /// Whether a QP or an XRC domain relies on the choice between memory and packets.
    is_settled: bool,
    grants: Grants,
    backoff: Backoff,
    alarm: Alarm,
    /// The tasks to run when the peer next says something or is gone. The key is a task's address, so that
    /// each runs once.
    waiters: HashMap<usize, Weak<dyn Task>>,
    last_heard: Instant,
}

impl Peer {
    pub(super) fn new(links: Weak<Links>, block: QpnBlock) -> Arc<Self> {
        let state = State {
            connection: None,
            crossed: None,
            awaits_hello: false,
            outbox: VecDeque::new(),
            is_settled: false,
            grants: Grants::default(),
            backoff: Backoff::default(),
            alarm: Alarm::default(),
            waiters: HashMap::new(),
            last_heard: Instant::now(),
        };
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            links,
            block,
            access: OnceLock::new(),
            gone: OnceLock::new(),
            is_unshared: false.into(),
            datagrams: 0.into(),
            unanswered: 0.into(),
            splits: Mutex::default(),
            state: Mutex::new(state),
        })
    }

    /// This process as its own peer.
    pub fn own(links: Weak<Links>, device: &Device) -> Arc<Self> {
        let peer = Self::new(links, device.block());
        peer.access.get_or_init(|| {
            Arc::new(PeerAccess {
                arena: Arc::clone(&device.arena),
                pages: Arc::clone(&device.pages).into(),
                memory: AddressSpace::Own,
                keys: Some(Arc::clone(&device.key_table)),
                holder: device.identity.tag(),
            })
        });
        peer
    }

    #[inline]
    pub fn block(&self) -> QpnBlock {
        self.block
    }

    /// This process's links, while its device runs.
    pub fn links(&self) -> Option<Arc<Links>> {
        self.links.upgrade()
    }

    /// Returns whether connected QPs reach it through memory. The first call decides: a process that has
    /// changed its user since we met gets no further descriptor.
    pub fn settle_on_memory(&self) -> bool {
        let state = &mut *lock(&self.state);
        if !std::mem::replace(&mut state.is_settled, true)
            && !self.is_unshared()
            && (state.connection.as_ref()).is_some_and(|it| it.credentials().are_outdated())
            && let Some(links) = self.links()
        {
            self.is_unshared.store(true, SeqCst);
            state.outbox.push_back((Message::Withheld, None));
            self.flush(&links, state);
        }
        !self.is_unshared()
    }

    /// Whether a copy to its memory is worth trying.
    #[inline]
    pub fn is_reachable(&self) -> bool {
        self.access
            .get()
            .is_some_and(|access| access.memory.is_reachable())
    }

    pub fn is_reached_by_pid(&self) -> bool {
        let memory = self.access.get().map(|access| &access.memory);
        matches!(memory, Some(AddressSpace::Other(process)) if process.is_reached_by_pid())
    }

    pub fn pid(&self) -> Option<i32> {
        lock(&self.state)
            .connection
            .as_ref()
            .map(|connection| connection.pid())
            .filter(|pid| *pid != 0)
    }

    /// Whether it connected or listened as the user that this process now is.
    pub(super) fn is_of_this_user(&self) -> bool {
        let state = lock(&self.state);
        (state.connection.as_ref()).is_some_and(|it| it.credentials().were_of(socket::user()))
    }

    /// `me` is the acting process.
    #[inline]
    pub fn state_for<'a>(&'a self, me: &'a ProcessIdentity) -> PeerState<'a> {
        match (self.gone.get(), self.access.get()) {
            (Some(why), _) => PeerState::Gone(*why),
            (None, Some(access)) if access.has_died() => PeerState::Gone(None),
            (None, _) if self.is_unshared() => PeerState::Unshared,
            (None, None) => PeerState::Awaited,
            (None, Some(access)) => PeerState::Here(access.view(self, me)),
        }
    }

    /// Whether it has been settled that the two processes share no memory.
    #[inline]
    pub fn is_unshared(&self) -> bool {
        self.is_unshared.load(SeqCst)
    }

    /// Whether it has been offered our arena, and has not answered.
    pub(super) fn is_awaited(&self) -> bool {
        self.access.get().is_none() && !self.is_unshared()
    }

    pub fn access(&self) -> Option<&Arc<PeerAccess>> {
        self.access.get()
    }

    /// Whether the engine knows it to be gone. Its liveness futex may show that sooner.
    #[inline(always)]
    pub fn has_left(&self) -> bool {
        self.gone.get().is_some()
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.has_left() || self.access.get().is_some_and(|access| access.has_died())
    }

    pub(super) fn has_hung_up(&self) -> bool {
        lock(&self.state)
            .connection
            .as_ref()
            .is_some_and(|connection| connection.has_hung_up())
    }

    /// Runs `task` when the peer next says something or is gone, or at once if `has_answered`.
    pub fn when_heard(&self, task: Weak<dyn Task>, has_answered: impl FnOnce() -> bool) {
        let mut state = lock(&self.state);
        if self.gone.get().is_some() || has_answered() {
            self.links
                .upgrade()
                .inspect(|links| links.device.engine.soon(task));
        } else {
            state.waiters.insert(task.as_ptr().addr(), task);
        }
    }

    /// Whether datagrams that went on the socket could still be overtaken.
    #[inline]
    pub fn has_datagrams(&self) -> bool {
        self.datagrams.load(Relaxed) != 0
    }

    /// Whether a datagram should wait until an unshared peer has taken earlier ones. One that seems to
    /// be stopped is not waited for.
    pub fn is_congested(&self) -> bool {
        self.datagrams.load(Relaxed) >= DATAGRAM_WINDOW && Instant::now() < self.answer_deadline()
    }

    /// Until when it is worth waiting for an answer.
    pub fn answer_deadline(&self) -> Instant {
        lock(&self.state).last_heard + ANSWER_TIMEOUT
    }

    /// Sends in order, and never blocks. A message to a dead peer is lost.
    pub fn send(&self, message: Message) {
        self.send_with(message, None);
    }

    /// As [`Peer::send`], with a descriptor.
    pub fn send_with(&self, message: Message, passed_fd: Option<PassedFd>) {
        let Some(links) = self.links.upgrade() else {
            return;
        };
        let state = &mut *lock(&self.state);
        if self.is_unshared() && state.outbox.len() >= MAX_UNSENT {
            return;
        }
        if let Message::Datagram(_) = message {
            if self.datagrams.load(Relaxed) >= MAX_DATAGRAMS {
                return;
            }
            if self.datagrams.fetch_add(1, Relaxed) == 0 && !self.is_awaited() {
                state.last_heard = Instant::now();
            }
        }
        if self.gone.get().is_none() {
            state.outbox.push_back((message, passed_fd));
            self.flush(&links, state);
        }
    }

    fn flush(&self, links: &Links, state: &mut State) {
        let Some(connection) = &state.connection else {
            return state
                .alarm
                .set(&links.device.engine, Instant::now(), self.this.clone());
        };
        while let Some((message, passed_fd)) = state.outbox.front() {
            let files = match (message, passed_fd) {
                _ if self.is_unshared() => Vec::new(),
                (Message::Hello(_), _) => vec![links.device.arena.file()],
                (Message::Grant { .. }, _) => [links.device.pages.file()]
                    .into_iter()
                    .chain(links.device.memory_grant.files())
                    .collect(),
                (_, Some(PassedFd::Arena(arena))) => vec![arena.file()],
                (_, Some(PassedFd::File(file))) => vec![file],
                (_, None) => Vec::new(),
            };
            let files: Vec<_> = files.into_iter().map(AsFd::as_fd).collect();
            match connection.send(&message.encode(), &files) {
                Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS | Errno::NOMEM) => {
                    return state.alarm.set(
                        &links.device.engine,
                        Instant::now() + state.backoff.next_pause(),
                        self.this.clone(),
                    );
                }
                // After any other error the hang-up follows.
                _ => state.outbox.pop_front(),
            };
            state.backoff = Backoff::default();
        }
    }

    /// Connects, and sends our arena if `offers` says so of the callee. On failure the peer is gone.
    pub(super) fn call(
        &self,
        links: &Links,
        name: &SocketName,
        offers: impl FnOnce(Credentials) -> bool,
    ) -> bool {
        // The engine may read the connection as soon as it watches it, so the choice comes first.
        let watch = |connection: LocalConnection| {
            let is_unshared = !offers(connection.credentials());
            self.is_unshared.store(is_unshared, SeqCst);
            links
                .device
                .engine
                .watch(Arc::new(connection), self.this.clone())
        };
        let why = match LocalConnection::to_any_user(name).map(watch) {
            Ok(Ok(connection)) => {
                let state = &mut *lock(&self.state);
                state.awaits_hello = true;
                self.open(links, state, connection);
                return true;
            }
            Err(Errno::CONNREFUSED) => None,
            _ => Some(CANNOT_BE_CALLED),
        };
        self.gone.get_or_init(|| why);
        false
    }

    /// Takes a call that began with `hello`.
    pub(super) fn answer(
        &self,
        links: &Links,
        connection: Watched<Arc<LocalConnection>>,
        hello: Hello,
        files: Files,
    ) {
        let state = &mut *lock(&self.state);
        connection.hand_to(self.this.clone());
        self.greeted(links, state, connection.pid(), hello, files);
        if state.connection.is_some() && links.device.block() < self.block {
            state.crossed = Some(connection);
        } else {
            state.awaits_hello = false;
            self.open(links, state, connection);
        }
        // More may have come with the hello.
        links.device.engine.soon(self.this.clone());
    }

    /// Takes a call, and tells the caller that we share nothing with it.
    pub(super) fn answer_unshared(&self, links: &Links, connection: Watched<Arc<LocalConnection>>) {
        let state = &mut *lock(&self.state);
        self.is_unshared.store(true, SeqCst);
        connection.hand_to(self.this.clone());
        self.open(links, state, connection);
        links.device.engine.soon(self.this.clone());
    }

    fn open(&self, links: &Links, state: &mut State, connection: Watched<Arc<LocalConnection>>) {
        state.connection = Some(connection);
        let greeting = links.fabric.greeting(links, self.is_unshared());
        state.outbox.push_front((greeting, None));
        self.flush(links, state);
    }

    fn greeted(&self, links: &Links, state: &mut State, pid: i32, hello: Hello, files: Files) {
        if self.is_awaited() {
            match files.into_iter().next().map(Arena::attach) {
                Some(Ok(arena)) if arena.header::<Header>().version.load(Relaxed) == VERSION => {
                    let memory = AddressSpace::of_peer(pid, hello.guard);
                    self.access.get_or_init(|| {
                        Arc::new(PeerAccess {
                            arena: Arc::new(arena),
                            pages: OnceLock::new(),
                            memory,
                            keys: None,
                            holder: ProcessTag(hello.holder),
                        })
                    });
                    links.device.log().debug(format_args!(
                        "met process {pid}, which has QPs from {}",
                        self.block.qpn(0)
                    ));
                }
                Some(Err(error)) => {
                    links.device.log().warn(log::kind(error.dedup_key()), error);
                    self.gone.get_or_init(|| Some("cannot be mapped"));
                }
                _ => drop(self.gone.set(Some(OTHER_VERSION))),
            }
        }
        state.heard(links);
    }

    /// Closes the socket, and tells those who wait.
    pub(super) fn hang_up(&self) {
        self.gone.get_or_init(|| None);
        let state = &mut *lock(&self.state);
        (state.connection, state.crossed) = (None, None);
        state.outbox.clear();
        self.links.upgrade().inspect(|links| state.heard(links));
    }

    /// The next message for the device. An unshared peer's messages each take one from `budget`.
    fn next(&self, links: &Links, budget: &mut usize) -> Option<(Message, Files)> {
        let buffer = &mut [0; MAX_LEN];
        loop {
            if *budget == 0 {
                links.device.engine.soon(self.this.clone());
                return None;
            }
            *budget -= usize::from(self.is_unshared());
            let mut state = lock(&self.state);
            if self.block == links.device.block() {
                return state
                    .outbox
                    .pop_front()
                    .map(|(message, _)| (message, Files::new()));
            }
            let crossed = state.crossed.as_ref().map(|crossed| read(crossed, buffer));
            let received = match crossed {
                Some(Err(Errno::AGAIN)) | None => read(state.connection.as_ref()?, buffer),
                Some(Err(_)) => {
                    state.crossed = None;
                    continue;
                }
                Some(message) => message,
            };
            let why = match received {
                Ok((Some(Message::Hello(_) | Message::Grant { .. }), _)) if self.is_unshared() => {
                    continue;
                }
                Ok((Some(refusal @ (Message::Unshared { .. } | Message::Withheld)), _)) => {
                    let has_refused =
                        self.is_awaited() || refusal == Message::Withheld && !self.is_unshared();
                    self.is_unshared.fetch_or(has_refused, SeqCst);
                    state.awaits_hello = false;
                    state.heard(links);
                    drop(state);
                    if has_refused {
                        links.with_handler(|handler| handler.stop_sharing_with(self.block));
                    }
                    continue;
                }
                Ok((Some(Message::Hello(hello)), files)) => {
                    let pid = state.connection.as_ref()?.pid();
                    state.awaits_hello = false;
                    self.greeted(links, &mut state, pid, hello, files);
                    drop(state);
                    // If our calls crossed, its own is complete by now, and must be read first.
                    links.fabric.run_admission();
                    continue;
                }
                Ok((Some(Message::Grant { shares_pages }), files)) => {
                    self.granted(links, &mut state, shares_pages, files);
                    continue;
                }
                Ok((Some(Message::DatagramTaken), _)) => {
                    let _ = self
                        .datagrams
                        .fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
                    state.heard(links);
                    continue;
                }
                Ok((Some(Message::OtherFabric), _)) => {
                    Some("is on another fabric (SOFTVERBS_FABRIC)")
                }
                Ok((Some(message), files)) => {
                    state.is_settled |= matches!(message, Message::Domain { .. });
                    return Some((message, files));
                }
                Ok((None, _)) => Some(OTHER_VERSION),
                Err(Errno::AGAIN) => return None,
                // The peer's own connection has brought the descriptors that this hello repeats.
                Err(Errno::MFILE) if state.awaits_hello && self.access.get().is_some() => {
                    state.awaits_hello = false;
                    continue;
                }
                Err(Errno::MFILE) => Some("cannot be mapped: this process is out of descriptors"),
                Err(_) => None,
            };
            self.gone.get_or_init(|| why);
            return None;
        }
    }
}

pub const CANNOT_BE_CALLED: &str = "cannot be called: this process is out of descriptors or memory";
const OTHER_VERSION: &str = "runs another version of softverbs";

fn read(
    connection: &LocalConnection,
    buffer: &mut [u8],
) -> Result<(Option<Message>, Files), Errno> {
    let (bytes, files) = connection.receive_even_without_files(buffer)?;
    match (Message::decode(bytes), files) {
        (message, Some(files)) => Ok((message, files)),
        // A grant can be asked for again, and a QP works without a staging ring.
        (message @ Some(Message::Grant { .. } | Message::Staging(_)), None) => {
            Ok((message, Files::new()))
        }
        (_, None) => Err(Errno::MFILE),
    }
}

impl PeerAccess {
    #[inline(always)]
    pub fn view<'a>(&'a self, owner: &'a Peer, me: &'a ProcessIdentity) -> ProcessView<'a> {
        ProcessView {
            keys: self.keys.as_deref(),
            ..ProcessView::new(&self.arena, &self.memory, Some(owner), me)
        }
    }

    /// Its memory, if it is the process `tag` and not another that has had the same block.
    pub(super) fn memory_of(&self, tag: ProcessTag) -> Option<&AddressSpace> {
        (self.holder == tag).then_some(&self.memory)
    }

    #[inline]
    fn has_died(&self) -> bool {
        self.arena.header::<Header>().liveness.is_dead()
    }
}

impl State {
    fn heard(&mut self, links: &Links) {
        self.last_heard = Instant::now();
        self.waiters
            .drain()
            .for_each(|(_, task)| links.device.engine.soon(task));
    }
}

impl Task for Peer {
    fn run(&self) {
        let (Some(links), Some(this)) = (self.links.upgrade(), self.this.upgrade()) else {
            return;
        };
        lock(&self.state).alarm.rang();
        let mut budget = MESSAGES_AT_ONCE;
        while let Some((message, files)) = self.next(&links, &mut budget) {
            match self.is_unshared() {
                true => links.receive_unshared(&this, message),
                false => links.with_handler(|handler| handler.receive(&this, message, files)),
            }
        }
        let mut state = lock(&self.state);
        if state.connection.is_none() {
            return;
        }
        if self.gone.get().is_none() {
            self.queue_grant_request(&links, &mut state);
            return self.flush(&links, &mut state);
        }
        drop(state);
        self.hang_up();
        links.fabric.forget(&this);
        if self.is_unshared() {
            links.read_local_packets();
            links.forget_dead_xrc_servers();
        }
        links.peer_gone(&this, self.access.get().map(|access| access.holder));
    }
}

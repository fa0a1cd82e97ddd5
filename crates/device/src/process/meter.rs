//! The port's counters, summed over the processes of a host and fabric, past and present.
//!
//! The first reader creates a counter file. A process adds what it has carried since its last report when
//! a reader calls it, and when it ends. So the data path does nothing for this, the sums never go back,
//! and no file is made for a program that nobody watches.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use softverbs_model::Result;
use softverbs_os::arena::Arena;
use softverbs_os::counter_file::{COUNTER_COUNT, CounterFile, CounterValues, network_id};
use softverbs_os::socket::{self, LocalConnection, LocalListener, SocketName};
use softverbs_os::{Doing, lock, random, runtime_dir, stable_hash};

use crate::adapter::Adapter;
use crate::arena::counters::Counters;
use crate::runtime::engine::{Engine, Task, Watched};

/// How long a reader waits for answers. A stopped process is counted once it runs again.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

/// The processes that share a port: those of one user, network namespace and fabric, at one
/// place in their list of devices.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Scope(u64);

impl Scope {
    pub fn of(adapter: &Adapter) -> Self {
        let (user, network) = (socket::user(), network_id());
        let (place, fabric) = (adapter.place, &adapter.settings.fabric);
        Self(stable_hash(format!("{user}/{network}/{place}/{fabric}")))
    }

    fn counter_file_in(self, place: &Path) -> PathBuf {
        place.join(format!("counters-{:016x}", self.0))
    }

    /// What the socket names of its meters begin with.
    fn prefix(self) -> String {
        format!("meter/{:016x}/", self.0)
    }

    /// Gives the totals to `show`. Readers take turns, so that none shows older ones than the last.
    ///
    /// `place` is the runtime directory.
    pub fn read<T>(self, place: &Path, show: impl FnOnce(Counters) -> T) -> rustix::io::Result<T> {
        let counter_file = CounterFile::create(&self.counter_file_in(place))?;
        let prefix = self.prefix();
        let call =
            |meter: &String| LocalConnection::to(&SocketName::new(format_args!("{prefix}{meter}")));
        let calls: Vec<_> = SocketName::all_under(&prefix)
            .iter()
            .flat_map(call)
            .collect();
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        calls.iter().for_each(|call| call.wait_until(deadline));

        counter_file.lock_readers()?;
        let sums = counter_file.with_values(|sums| sums.each_ref().map(|sum| sum.load(Relaxed)))?;
        Ok(show(zerocopy::transmute!(sums)))
    }
}

/// Reports one process's traffic to the counter file.
#[derive(Debug)]
pub struct Meter {
    scope: Scope,
    arena: Arc<Arena>,
    /// How much of its traffic is in the counter file.
    reported: CounterValues,
    listener: Mutex<Option<Watched<LocalListener>>>,
}

impl Meter {
    pub(crate) fn start(
        engine: &Engine,
        arena: Arc<Arena>,
        adapter: &Adapter,
    ) -> Result<Arc<Self>> {
        let scope = Scope::of(adapter);
        let name = SocketName::new(format_args!("{}{:x}", scope.prefix(), random()));
        let listener = LocalListener::bind(&name).doing("listen on a socket")?;
        let meter = Arc::new(Self {
            scope,
            arena,
            reported: CounterValues::default(),
            listener: Mutex::default(),
        });
        let mut watched = lock(&meter.listener);
        *watched = Some(engine.watch(listener, Arc::downgrade(&meter) as _)?);
        drop(watched);
        Ok(meter)
    }

    /// Brings the counter file up to date, if there is one.
    pub fn enter(&self) {
        let own = Counters::of(&self.arena);
        if own == Counters::default() {
            return;
        }
        let own: [u64; COUNTER_COUNT] = zerocopy::transmute!(own);
        let add = |sums: &CounterValues| {
            for ((sum, reported), own) in sums.iter().zip(&self.reported).zip(own) {
                sum.fetch_add(
                    own.saturating_sub(reported.fetch_max(own, Relaxed)),
                    Relaxed,
                );
            }
        };
        let mut places = runtime_dir::places().filter(|place| runtime_dir::check(place).is_ok());
        if let Some(counter_file) =
            places.find_map(|place| CounterFile::find(&self.scope.counter_file_in(&place)).ok())
        {
            // If this fails, the next report makes up for it.
            let _ = counter_file.with_values(add);
        }
    }

    pub(crate) fn stop(&self) {
        self.enter();
        lock(&self.listener).take();
    }
}

/// A reader connects to ask for a report. Closing the connection tells it that the report has been made.
impl Task for Meter {
    fn run(&self) {
        while let Some(Ok(Some(_call))) = lock(&self.listener)
            .as_ref()
            .map(|listener| listener.accept())
        {
            self.enter();
        }
    }
}

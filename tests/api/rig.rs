//! A device for one test.
//!
//! It is a checked `TestDevice`, with the variables in `API_TEST_VARIABLES`. If `API_TEST_ADDRESS` is
//! set, it is the system's device instead, which has that address.

use std::env;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use softverbs::testing::TestDevice;
use softverbs::transport::{Connected, Rc};
use softverbs::*;

pub const ADDRESS: &str = "API_TEST_ADDRESS";
pub const VARIABLES: &str = "API_TEST_VARIABLES";
pub const LACKS: &str = "API_TEST_LACKS";

/// The timeout of a wait for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// The timeout of a wait for something that must not happen.
pub const MOMENT: Duration = Duration::from_millis(20);

pub struct Rig {
    pub pd: ProtectionDomain,
    pub device: Device,
    pub own: Option<TestDevice>,
}

/// One end of a connection.
pub struct End<T: Connected = Rc> {
    pub qp: QueuePair<T>,
    pub cq: CompletionQueue,
}

impl Rig {
    pub fn new() -> Self {
        if env::var_os(ADDRESS).is_some() {
            return Self::with(Device::system().unwrap(), None);
        }
        let variables = env::var(VARIABLES).unwrap_or_default();
        let variables = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let builder = variables.fold(TestDevice::builder().checked(), |builder, (name, value)| {
            builder.variable(name, value)
        });
        Self::on(builder.build().unwrap())
    }

    pub fn on(own: TestDevice) -> Self {
        Self::with(Device::clone(&own), Some(own))
    }

    fn with(device: Device, own: Option<TestDevice>) -> Self {
        let pd = device.protection_domain().unwrap();
        Self { pd, device, own }
    }

    pub fn cq(&self) -> CompletionQueue {
        self.device.completion_queue().unwrap()
    }

    pub fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.pd.buffer(bytes.len().max(1)).unwrap();
        buffer.extend_from_slice(bytes).unwrap();
        buffer
    }

    pub fn room(&self, capacity: usize) -> Buffer {
        self.pd.buffer(capacity).unwrap()
    }

    pub fn pair(&self) -> [End; 2] {
        self.pair_of(QueuePair::rc)
    }

    pub fn pair_of<T: Connected>(
        &self,
        builder: impl Fn(&ProtectionDomain, &CompletionQueue) -> QueuePairBuilder<T>,
    ) -> [End<T>; 2] {
        let [mut a, mut b] = [self.cq(), self.cq()].map(|cq| End {
            qp: builder(&self.pd, &cq).build().unwrap(),
            cq,
        });
        connect(&mut a.qp, &mut b.qp);
        [a, b]
    }

    pub fn end(&self) -> End {
        let cq = self.cq();
        let qp = QueuePair::rc(&self.pd, &cq).build().unwrap();
        End { qp, cq }
    }

    pub fn listen(&self) -> (Listener, SocketAddr) {
        let ip: IpAddr = env::var(ADDRESS)
            .as_deref()
            .unwrap_or("127.0.0.1")
            .parse()
            .unwrap();
        let listener = Listener::bind(&self.pd, (ip, 0)).unwrap();
        let address = listener.local_addr();
        (listener, address)
    }

    /// A client and its server, whose calls time out rather than hang.
    pub fn connections(&self, options: &ConnectionOptions) -> [Connection; 2] {
        let ((listener, address), options) = (self.listen(), options.clone().timeout(PATIENCE));
        std::thread::scope(|scope| {
            let client = scope.spawn(|| options.connect(&self.pd, address).unwrap());
            let request = listener.next_request(PATIENCE).unwrap();
            let server = options.accept(&self.pd, request).unwrap();
            [client.join().unwrap(), server]
        })
    }

    /// The test has made a mistake on purpose. A checker must have found that, and no other error.
    #[track_caller]
    pub fn forgive(&self, rule: &str) {
        let Some(own) = &self.own else { return };
        // Over the wire a requester hears only a status, which says no more than this.
        let rule = if lacks("causes") { "bad-key" } else { rule };
        let mut findings = Vec::new();
        crate::common::wait_until(rule, || {
            findings.extend(own.take_findings());
            findings.iter().any(|finding| finding.rule() == rule)
        });
        findings.retain(|finding| finding.is_error() && finding.rule() != rule);
        assert!(findings.is_empty(), "{findings:?}");
    }
}

pub fn connect<T: Connected>(a: &mut QueuePair<T>, b: &mut QueuePair<T>) {
    a.connect(&b.endpoint().unwrap()).unwrap();
    b.connect(&a.endpoint().unwrap()).unwrap();
}

impl<T: Connected> End<T> {
    /// The next completion, which must be a success.
    #[track_caller]
    pub fn done(&mut self) -> Completion {
        self.next().into_result().unwrap()
    }

    #[track_caller]
    pub fn next(&mut self) -> Completion {
        self.cq.wait(PATIENCE).unwrap()
    }

    #[track_caller]
    pub fn run(&mut self, request: Request<'_, T>) -> Completion {
        self.qp.post(request).unwrap();
        self.next()
    }
}

pub fn is_readable(cq: &CompletionQueue, within: Duration) -> bool {
    let within = within.try_into().unwrap();
    rustix::event::poll(&mut [PollFd::new(cq, PollFlags::IN)], Some(&within)).unwrap() == 1
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

pub fn contents(region: &SharedRegion) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes);
    bytes
}

/// The attribute that an error blames.
#[track_caller]
pub fn blamed<T: std::fmt::Debug>(result: Result<T, impl Into<Error>>) -> &'static str {
    match result.map_err(Into::into) {
        Err(Error::Limit { attribute, .. } | Error::Invalid { attribute, .. }) => attribute,
        other => panic!("nothing is blamed: {other:?}"),
    }
}

/// Whether the device is known to refuse a feature: `API_TEST_LACKS` lists those.
pub fn lacks(feature: &str) -> bool {
    env::var(LACKS).is_ok_and(|features| features.contains(feature))
}

/// Polls a future once.
#[cfg(feature = "tokio")]
pub fn poll_once<F: Future>(future: std::pin::Pin<&mut F>) -> std::task::Poll<F::Output> {
    future.poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
}

/// Polls a future once, and drops it.
#[cfg(feature = "tokio")]
pub fn cancelled<F: Future>(future: F) -> std::task::Poll<F::Output> {
    poll_once(std::pin::pin!(tokio::task::coop::unconstrained(future)))
}

/// Awaits a call that must succeed.
#[cfg(feature = "tokio")]
pub async fn soon<T, E: std::fmt::Debug>(future: impl Future<Output = Result<T, E>>) -> T {
    ends(future).await.unwrap()
}

/// Awaits a future that must not hang.
#[cfg(feature = "tokio")]
pub async fn ends<F: Future>(future: F) -> F::Output {
    // The timer is asked first, so that its wake-up cannot stand in for one that was lost.
    tokio::select! {
        biased;
        () = tokio::time::sleep(PATIENCE) => panic!("the future hangs"),
        output = future => output,
    }
}

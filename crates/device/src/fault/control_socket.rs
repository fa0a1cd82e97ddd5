//! The socket on which a running device takes the orders of `softverbs inject`, from its own user only.
//!
//! An order is one message on a new connection. The answer is [`DONE`], or the reason for a refusal.

use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use softverbs_model::injection::Injection;
use softverbs_model::{QpnBlock, Result};
use softverbs_os::socket::{LocalConnection, LocalListener, SocketName};
use softverbs_os::{Doing, lock};

use super::{FaultTarget, Injector};
use crate::runtime::engine::{Task, Watched};

/// An order's first byte. A spec follows the first two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Only says whether the fault would be refused.
    Vet = 1,
    Arm,
    Clear,
}

pub const DONE: &str = "done";

pub fn name(block: QpnBlock) -> SocketName {
    SocketName::new(format_args!("faults/{}", block.0))
}

#[derive(Debug)]
pub(super) struct ControlSocket {
    this: Weak<Self>,
    injector: Weak<Injector>,
    device: Weak<dyn FaultTarget>,
    listener: Mutex<Option<Watched<LocalListener>>>,
    /// The connections whose order has not arrived yet.
    calls: Mutex<Vec<Watched<LocalConnection>>>,
}

impl ControlSocket {
    pub fn open(injector: Weak<Injector>, device: &Arc<dyn FaultTarget>) -> Result<Arc<Self>> {
        let control_socket = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            injector,
            device: Arc::downgrade(device),
            listener: Mutex::default(),
            calls: Mutex::default(),
        });
        let listener = match LocalListener::bind(&name(device.view().me.tag().block())) {
            // The block's last owner is in the middle of dying. All but `inject` works without.
            Err(Errno::ADDRINUSE) => return Ok(control_socket),
            bound => bound.doing("listen on a socket")?,
        };
        let mut watched = lock(&control_socket.listener);
        *watched = Some(
            device
                .engine()
                .watch(listener, control_socket.this.clone())?,
        );
        drop(watched);
        Ok(control_socket)
    }
}

fn execute_order(injector: &Injector, order: u8, spec: &[u8]) -> String {
    let fault = String::from_utf8_lossy(spec).parse();
    let outcome = match order {
        _ if order == Order::Clear as u8 => {
            injector.disarm(|_| true);
            Ok(())
        }
        _ if order == Order::Vet as u8 => fault.and_then(|fault| injector.vet(&fault)),
        _ if order == Order::Arm as u8 => {
            fault.and_then(|fault| Injector::arm_on([injector], &fault).map(drop))
        }
        _ => return "an order that this process's softverbs does not know".into(),
    };
    outcome.map_or_else(|refusal| refusal.to_string(), |()| DONE.into())
}

impl Task for ControlSocket {
    fn run(&self) {
        let (Some(injector), Some(device)) = (self.injector.upgrade(), self.device.upgrade())
        else {
            return;
        };
        let calls = &mut *lock(&self.calls);
        let next = || lock(&self.listener).as_ref()?.accept().ok()?;
        let watch = |call| device.engine().watch(call, self.this.clone()).ok();
        calls.extend(std::iter::from_fn(next).filter_map(watch));
        calls.retain(
            |call| match call.receive(&mut [0; 1 + Injection::MAX_LEN]) {
                Err(Errno::AGAIN) => true,
                // A command that has given up on a stopped process has told its user that nothing was
                // done.
                Ok(([order, spec @ ..], _)) if !call.has_hung_up() => {
                    let _ = call.send(execute_order(&injector, *order, spec).as_bytes(), &[]);
                    false
                }
                _ => false,
            },
        );
    }
}

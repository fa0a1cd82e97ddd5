//! The steps of a connection's calls. None waits: a step that cannot go on gives nothing, and is
//! tried again after the next completion. All that is in flight is here, so a call can stop anywhere.

use std::collections::VecDeque;

use crate::api::{Buffer, Completion, CompletionQueue, Error, Operation, ProtectionDomain};
use crate::api::{QueuePair, RemoteRegion, Request, Result, Status};

pub struct Queues {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
    pub max_message: usize,
    /// For requests. The others are in flight, or in `fetched`.
    spares: Vec<Buffer>,
    in_flight: usize,
    messages: VecDeque<Buffer>,
    /// The pieces of the latest read that have come.
    fetched: VecDeque<Buffer>,
    /// The id of that read's requests.
    latest_read: u64,
    /// The first thing that went wrong.
    failure: Option<Error>,
    /// A receive has failed, so no message will follow those that are here.
    is_dry: bool,
    has_lost_request: bool,
}

/// A read in progress.
pub struct Read {
    from: RemoteRegion,
    asked: usize,
    copied: usize,
}

impl Queues {
    pub fn new(pd: &ProtectionDomain, depth: u32, max_message: usize) -> Result<Self> {
        let cq = CompletionQueue::builder(pd.device())
            .depth(2 * depth)
            .build()?;
        let mut qp = QueuePair::rc(pd, &cq)
            .send_depth(depth)
            .receive_depth(depth)
            .build()?;
        let pool = pd.pool(2 * depth as usize, max_message)?;
        qp.post_receives(pool.drain().take(depth as usize))?;
        Ok(Self {
            qp,
            cq,
            max_message,
            spares: pool.drain().collect(),
            in_flight: 0,
            messages: VecDeque::with_capacity(depth as usize),
            fetched: VecDeque::with_capacity(depth as usize),
            latest_read: 0,
            failure: None,
            is_dry: false,
            has_lost_request: false,
        })
    }

    pub fn catch_up(&mut self) -> Result<()> {
        while let Some(completion) = self.cq.poll()? {
            self.absorb(completion);
        }
        Ok(())
    }

    pub fn absorb(&mut self, completion: Completion) {
        let (operation, status, id) =
            (completion.operation(), completion.status(), completion.id());
        // The cause may come after the flushes of the other queue.
        if status != Status::Success && (self.failure.is_none() || status != Status::Flushed) {
            self.failure = Some(match status {
                Status::Flushed if self.has_hung_up() => Error::Disconnected,
                _ => Error::Failed { operation, status },
            });
        }
        let buffer = completion.into_buffer().expect("all our work has one");
        match (operation, status) {
            (Operation::Receive | Operation::ReceiveWrite, Status::Success) => {
                self.messages.push_back(buffer);
            }
            (Operation::Receive, _) => self.is_dry = true,
            (Operation::Read, Status::Success) if id == self.latest_read => {
                self.in_flight -= 1;
                self.fetched.push_back(buffer);
            }
            _ => {
                self.in_flight -= 1;
                self.has_lost_request |= status != Status::Success;
                self.spares.push(buffer);
            }
        }
    }

    fn has_hung_up(&self) -> bool {
        self.qp
            .cm_connection()
            .is_ok_and(|cm_connection| cm_connection.has_ended())
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Posts what `request` makes of a spare buffer that holds `bytes`. Says whether there was one.
    fn post(
        &mut self,
        bytes: &[u8],
        request: impl FnOnce(Buffer) -> Request<'static>,
    ) -> Result<bool> {
        self.check()?;
        let Some(mut buffer) = self.spares.pop() else {
            return Ok(false);
        };
        buffer.set_len(bytes.len());
        buffer.copy_from_slice(bytes);
        if let Err(refused) = self.qp.post(request(buffer)) {
            let error = refused.error().clone();
            self.spares.extend(refused.into_buffers());
            return Err(error);
        }
        self.in_flight += 1;
        Ok(true)
    }

    /// Lets go of a read that was cancelled.
    fn forget_read(&mut self) {
        self.latest_read += 1;
        self.spares.extend(self.fetched.drain(..));
    }

    pub fn send(&mut self, message: &[u8]) -> Result<Option<()>> {
        Error::check("max_message", message.len(), self.max_message)?;
        self.forget_read();
        Ok(self.post(message, Request::send)?.then_some(()))
    }

    /// Gives the length of a message, or nothing at the end.
    pub fn receive(&mut self, room: &mut [u8]) -> Result<Option<Option<usize>>> {
        // Some drivers do not flush a receive that is posted after the end.
        if self.messages.is_empty() && self.has_hung_up() {
            self.catch_up()?;
            self.failure.get_or_insert(Error::Disconnected);
            self.is_dry = true;
        }
        let Some(len) = self.messages.front().map(|message| message.len()) else {
            return match &self.failure {
                Some(Error::Disconnected) if self.is_dry => Ok(Some(None)),
                Some(failure) if self.is_dry => Err(failure.clone()),
                _ => Ok(None),
            };
        };
        Error::check("the length of the message", len, room.len())?;
        let message = self.messages.pop_front().expect("it was just seen");
        room[..len].copy_from_slice(&message);
        if let Err(refused) = self.qp.post_receive(message) {
            // This message is good. The next call finds the connection flushed.
            self.failure.get_or_insert(refused.into());
            self.is_dry |= self.qp.disconnect().is_err() || self.messages.is_empty();
        }
        Ok(Some(Some(len)))
    }

    pub fn write(
        &mut self,
        to: RemoteRegion,
        bytes: &[u8],
        written: &mut usize,
    ) -> Result<Option<()>> {
        Error::check("the length of the write", bytes.len(), to.len())?;
        self.forget_read();
        for piece in bytes[*written..].chunks(self.max_message) {
            let to = to.slice(*written as u64..)?;
            if !self.post(piece, |buffer| Request::write(buffer, to))? {
                return Ok(None);
            }
            *written += piece.len();
        }
        Ok(Some(()))
    }

    pub fn begin_read(&mut self, from: RemoteRegion, len: usize) -> Result<Read> {
        Error::check("the length of the read", len, from.len())?;
        self.forget_read();
        Ok(Read {
            from,
            asked: 0,
            copied: 0,
        })
    }

    pub fn read(&mut self, read: &mut Read, into: &mut [u8]) -> Result<Option<()>> {
        while let Some(piece) = self.fetched.pop_front() {
            into[read.copied..][..piece.len()].copy_from_slice(&piece);
            read.copied += piece.len();
            self.spares.push(piece);
        }
        if read.copied == into.len() {
            return Ok(Some(()));
        }
        if self.has_lost_request {
            self.check()?;
        }
        while read.asked < into.len() {
            let end = into.len().min(read.asked + self.max_message);
            let (from, id) = (
                read.from.slice(read.asked as u64..end as u64)?,
                self.latest_read,
            );
            if !self.post(&[], |buffer| Request::read(buffer, from).id(id))? {
                break;
            }
            read.asked = end;
        }
        Ok(None)
    }

    pub fn flush(&mut self) -> Result<Option<()>> {
        if self.has_lost_request {
            self.check()?;
        }
        Ok((self.in_flight == 0).then_some(()))
    }
}

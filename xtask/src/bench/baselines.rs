//! Lower bounds: the time that the machine itself takes to move a message, with no protocol.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use std::{io, ptr, thread};

use anyhow::{Context, Result, ensure};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{read, write};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::cores::{Core, Cores};
use super::quantile;

#[derive(Clone, Copy, PartialEq)]
pub enum Baseline {
    /// A store on one core, until a load on another sees it.
    CacheLine,
    Memcpy,
    /// One call, into a process that sleeps.
    ProcessVmWritev,
    /// A write to an eventfd, until the process that sleeps on it runs on the other core.
    Eventfd,
}

impl Baseline {
    pub fn name(self) -> &'static str {
        match self {
            Self::CacheLine => "one cache line",
            Self::Memcpy => "`memcpy`",
            Self::ProcessVmWritev => "`process_vm_writev`",
            Self::Eventfd => "eventfd ping-pong",
        }
    }

    /// Seconds for one message.
    pub fn measure(self, size: usize, iterations: usize, cores: Cores) -> Result<f64> {
        // The measurement runs in its own thread, so that this one stays unpinned.
        let measure = move || {
            cores.client.pin_this_thread()?;
            match self {
                Self::CacheLine => cache_line(iterations, cores.server),
                Self::Memcpy => memcpy(size, iterations),
                Self::ProcessVmWritev => process_vm_writev(size, iterations),
                Self::Eventfd => eventfd_ping_pong(iterations, cores.server),
            }
        };
        thread::spawn(measure).join().expect("no panic")
    }
}

/// The seconds per operation. It is the median of several batches, which leaves out the cold start and any preemption.
fn time(iterations: usize, mut operation: impl FnMut() -> Result<()>) -> Result<f64> {
    const BATCHES: usize = 20;
    let count = iterations.div_ceil(BATCHES);
    let mut batches = Vec::new();
    for _ in 0..BATCHES {
        let start = Instant::now();
        (0..count).try_for_each(|_| operation())?;
        batches.push(start.elapsed().as_secs_f64() / count as f64);
    }
    quantile(batches, 0.5).context("no batches")
}

/// Two threads count in turns on one word: ours writes the odd numbers.
fn cache_line(iterations: usize, other: Core) -> Result<f64> {
    const STOP: u64 = u64::MAX;
    #[repr(align(128))]
    struct Line(AtomicU64);
    let line = &Line(AtomicU64::new(0));

    thread::scope(|scope| {
        let echo = scope.spawn(move || {
            let pinned = other.pin_this_thread();
            loop {
                match line.0.load(Ordering::Acquire) {
                    STOP => return pinned,
                    count if count % 2 == 1 => line.0.store(count + 1, Ordering::Release),
                    _ => {}
                }
            }
        });
        let mut count = 0;
        let round_trip = time(iterations, || {
            line.0.store(count + 1, Ordering::Release);
            count += 2;
            // No `spin_loop`: its pause would be measured too.
            while line.0.load(Ordering::Acquire) != count {}
            Ok(())
        });
        line.0.store(STOP, Ordering::Release);
        echo.join().expect("no panic")?;
        Ok(round_trip? / 2.0)
    })
}

/// Splits `storage` into a source and a destination that begin on pages, as perftest's do.
fn buffers(storage: &mut Vec<u8>, size: usize) -> (&[u8], &mut [u8]) {
    const PAGE: usize = 4096;
    let stride = size.next_multiple_of(PAGE);
    storage.resize(PAGE + 2 * stride, 1);
    let start = storage.as_ptr().align_offset(PAGE);
    let (source, destination) = storage[start..].split_at_mut(stride);
    (&source[..size], &mut destination[..size])
}

fn memcpy(size: usize, iterations: usize) -> Result<f64> {
    let mut storage = Vec::new();
    let (source, destination) = buffers(&mut storage, size);
    time(iterations, || {
        black_box(&mut *destination).copy_from_slice(black_box(source));
        Ok(())
    })
}

fn process_vm_writev(size: usize, iterations: usize) -> Result<f64> {
    let mut storage = Vec::new();
    let (source, destination) = buffers(&mut storage, size);
    let [local, remote] = [source, destination].map(|buffer| libc::iovec {
        iov_base: buffer.as_ptr().cast_mut().cast(),
        iov_len: size,
    });

    let child = ForkedChild::repeating(|| _ = rustix::event::poll(&mut [], None))?;
    time(iterations, || {
        // SAFETY: `local` covers `source`, and `remote` the child's unused copy of `destination`.
        let written = unsafe { libc::process_vm_writev(child.0, &local, 1, &remote, 1, 0) };
        ensure!(
            written == size as isize,
            "process_vm_writev: {}",
            io::Error::last_os_error()
        );
        Ok(())
    })
}

fn eventfd_ping_pong(iterations: usize, other: Core) -> Result<f64> {
    const ONE: [u8; 8] = 1u64.to_ne_bytes();
    let new = || eventfd(0, EventfdFlags::CLOEXEC);
    let (ping, pong) = (new()?, new()?);
    let _echo = ForkedChild::repeating(|| {
        let _ = other.pin_this_thread();
        while read(&ping, &mut [0; 8]).and(write(&pong, &ONE)).is_ok() {}
    })?;
    let round_trip = time(iterations, || {
        write(&ping, &ONE)?;
        read(&pong, &mut [0; 8])?;
        Ok(())
    });
    Ok(round_trip? / 2.0)
}

/// A forked process, which is killed when this is dropped.
struct ForkedChild(libc::pid_t);

impl ForkedChild {
    /// `system_calls` must neither allocate nor lock.
    fn repeating(system_calls: impl Fn()) -> Result<Self> {
        // SAFETY: the child makes only system calls.
        let child = unsafe { libc::fork() };
        ensure!(child >= 0, "fork: {}", io::Error::last_os_error());
        if child == 0 {
            let _ = set_parent_process_death_signal(Some(Signal::KILL));
            loop {
                system_calls();
            }
        }
        Ok(Self(child))
    }
}

impl Drop for ForkedChild {
    fn drop(&mut self) {
        // SAFETY: the child is ours and unreaped, and `waitpid` accepts a null status.
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            libc::waitpid(self.0, ptr::null_mut(), 0);
        }
    }
}

//! One end of a probe's transfer: connects to the other end and swaps verified messages with it.

use super::probe::{Answer, Task, refusal};
use crate::measure::payload::{Area, Payload};
use crate::transport::{Config, Visitor};
use fabbench_doctor::{ProbeError, ProbeOutput, ProbePort, ProbeStatus};
use fabbench_fabric::psm2::set_environment;
use fabbench_fabric::{
    Burst, Description, Error, ErrorKind, Lent, Mailbox, Messaging, Received, Result, send_mail,
    verbs,
};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// For transports that state none: the largest that any fabric has, which is Omni-Path's.
const LARGEST_MTU: usize = 10 << 10;
/// A longer `--timeout` is for slow hosts: no message of one packet or two is under way this long.
const LONGEST_FLIGHT: Duration = Duration::from_secs(10);

pub fn run(port: &ProbePort, task: &Task) -> Answer {
    let (config, mut failed_bytes) = (Config::for_probe(port, task.key), None);
    let mut reached = None;
    let result = set_environment(&config.environment(0, 1, 2)).and_then(|()| {
        let mailbox = &mut SocketMailbox::inherit(task)?;
        if let (Config::Rc(config), Some(_)) = (&config, &port.all_ports) {
            let peer = 1 - mailbox.side;
            let pairs = verbs::reachable_ports(config, mailbox, peer)?.into_iter();
            // Both ends give the same list, since either's result may be the one that is kept.
            let pairs = pairs.map(|(own, far)| if peer == 1 { [own, far] } else { [far, own] });
            let names = pairs.map(|ends| ends.map(|end| (end.device, end.number)));
            if reached.insert(Vec::from_iter(names)).is_empty() {
                return Err(Error::new(ErrorKind::Connect, "a test message arrived on no port"));
            }
        }
        config.dispatch(Transfer { mailbox, failed_bytes: &mut failed_bytes })
    });
    match result {
        Ok(output) => (
            ProbeStatus::Succeeded(ProbeOutput { reached: reached.unwrap_or_default(), ..output }),
            false,
        ),
        Err(error) => {
            let status =
                ProbeStatus::Failed(ProbeError { failed_bytes, reached, ..refusal(&error) });
            (status, error.kind() == ErrorKind::Cancelled)
        }
    }
}

/// A message each way.
struct Swap {
    outgoing: Lent,
    incoming: Lent,
    received: Received,
}

impl Swap {
    fn prepare(transport: &mut impl Messaging, bytes: usize, side: usize) -> Result<Self> {
        let mut buffer = |payload: Payload| {
            let mut buffer = transport.allocate(bytes)?;
            payload.fill(&mut Area::Own(&mut buffer), 0..bytes).map(|()| buffer.lend())
        };
        let outgoing = buffer(Payload::new(bytes as u64, side))?;
        let incoming = buffer(Payload::new(bytes as u64, 1 - side).poison())?;
        Ok(Self { received: transport.recv(0, &incoming, Burst::of(bytes))?, outgoing, incoming })
    }

    fn complete(
        mut self,
        transport: &mut impl Messaging,
        side: usize,
        time_limit: Duration,
    ) -> Result<()> {
        let (bytes, deadline) = (self.outgoing.len(), Instant::now() + time_limit);
        let sent = transport.send(0, &self.outgoing, Burst::of(bytes))?;
        transport.wait_sent(sent, deadline)?;
        transport.wait_received(self.received, deadline)?;
        Payload::new(bytes as u64, 1 - side)
            .check(&Area::Own(self.incoming.borrow_back()?), 0..bytes)
    }
}

struct Transfer<'a> {
    mailbox: &'a mut SocketMailbox,
    /// The size of the message that failed, if one did.
    failed_bytes: &'a mut Option<usize>,
}

impl Visitor for Transfer<'_> {
    type Output = ProbeOutput;

    fn messaging<T: Messaging>(self, config: &T::Config) -> Result<ProbeOutput> {
        let Self { mailbox, failed_bytes } = self;
        let side = mailbox.side;
        let transport = &mut T::connect(config, mailbox, &[1 - side])?;
        let description = transport.describe();
        let mtu = description.mtu.unwrap_or(LARGEST_MTU);
        for bytes in [1, mtu, mtu + 1] {
            let swap = Swap::prepare(transport, bytes, side)?;
            mailbox.barrier(transport)?;
            let result = swap.complete(transport, side, LONGEST_FLIGHT.min(mailbox.timeout / 3));
            result.inspect_err(|_| *failed_bytes = Some(bytes))?;
        }
        mailbox.barrier(transport)?;
        Ok(ProbeOutput { detail: detail(&description, mtu), ..ProbeOutput::default() })
    }
}

fn detail(description: &Description, mtu: usize) -> String {
    let at = if description.mtu.is_some() { format!(" at MTU {mtu}") } else { String::new() };
    format!("connected{at}, and 1, {mtu} and {} B arrived intact", mtu + 1)
}

/// The way to the other end: lines of JSON on the socket that is standard input.
struct SocketMailbox {
    socket: BufReader<UnixStream>,
    line: Vec<u8>,
    side: usize,
    timeout: Duration,
}

fn gone<T>(_: T) -> Error {
    Error::new(ErrorKind::Cancelled, "the other end gave up")
}

impl SocketMailbox {
    fn inherit(task: &Task) -> Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().map_err(gone)?);
        Ok(Self {
            socket: BufReader::new(socket),
            line: Vec::new(),
            side: task.side % 2,
            timeout: task.timeout,
        })
    }

    /// Waits for the other end, which may need this one to keep its link moving.
    fn barrier(&mut self, transport: &mut impl Messaging) -> Result<()> {
        let (peer, deadline) = (1 - self.side, Instant::now() + self.patience());
        send_mail(self, peer, &())?;
        while self.take(peer, Duration::from_millis(1))?.is_none() {
            transport.progress()?;
            if Instant::now() > deadline {
                return Err(gone(()));
            }
        }
        Ok(())
    }
}

impl Mailbox for SocketMailbox {
    fn rank(&self) -> usize {
        self.side
    }

    fn patience(&self) -> Duration {
        // Short of the child's deadline, so that the step that failed is still reported.
        self.timeout * 2 / 3
    }

    fn post(&mut self, _: usize, text: String) -> Result<()> {
        let line = serde_json::to_string(&text).map_err(gone)? + "\n";
        self.socket.get_mut().write_all(line.as_bytes()).map_err(gone)
    }

    fn take(&mut self, _: usize, wait: Duration) -> Result<Option<String>> {
        self.socket
            .get_ref()
            .set_read_timeout(Some(wait.max(Duration::from_micros(1))))
            .map_err(gone)?;
        match self.socket.read_until(b'\n', &mut self.line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            _ => serde_json::from_slice(&std::mem::take(&mut self.line)).map(Some).map_err(gone),
        }
    }
}

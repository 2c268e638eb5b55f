//! One end of a probe's transfer: connects to the other end and swaps verified messages with it.

use super::probe::{Task, refusal};
use crate::measure::payload::{Area, Payload};
use fabbench_doctor::{ProbeError, ProbeOutput, ProbePort};
use fabbench_fabric::{
    Burst, Description, Error, ErrorKind, Lent, Mailbox, Messaging, Received, Result, ofi, psm2,
    send_mail, verbs,
};
use fabbench_inventory::Interface;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// The error of an end that failed only because the other did.
pub const PEER_GONE: &str = "the other end gave up";
/// For transports that state none: the largest that any fabric has, which is Omni-Path's.
const LARGEST_MTU: usize = 10 << 10;
/// A longer `--timeout` is for slow hosts: no message of one packet or two is under way this long.
const LONGEST_FLIGHT: Duration = Duration::from_secs(10);

pub fn run(port: &ProbePort, task: &Task) -> Result<ProbeOutput, ProbeError> {
    let plain = |error| refusal(&error);
    let letters = &mut Letters::inherit(task).map_err(plain)?;
    match port.interface {
        Interface::Verbs => {
            let (device, gid_index, pkey) = (Some(port.device.clone()), port.gid_index, port.pkey);
            let config = verbs::Config {
                device,
                port: Some(port.port),
                gid_index,
                pkey,
                ..Default::default()
            };
            swap::<verbs::RcTransport>(&config, letters)
        }
        Interface::Psm2 => {
            let config = psm2::Config {
                job_key: task.key,
                devices: psm2::Devices::Adapter,
                unit: port.unit,
                port: None,
            };
            psm2::set_environment(&config.environment(0, 1)).map_err(plain)?;
            swap::<psm2::Psm2>(&config, letters)
        }
        Interface::Ofi => {
            let domain = Some(port.device.clone());
            let config = ofi::Config {
                domain,
                refuse_sockets: true,
                job_key: Some(task.key),
                ..Default::default()
            };
            ofi::set_environment(&config.environment(0, 1, 2)).map_err(plain)?;
            swap::<ofi::Ofi>(&config, letters)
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
        patience: Duration,
    ) -> Result<()> {
        let (bytes, deadline) = (self.outgoing.len(), Instant::now() + patience);
        let sent = transport.send(0, &self.outgoing, Burst::of(bytes))?;
        transport.wait_sent(sent, deadline)?;
        transport.wait_received(self.received, deadline)?;
        Payload::new(bytes as u64, 1 - side)
            .check(&Area::Own(self.incoming.borrow_back()?), 0..bytes)
    }
}

fn swap<T: Messaging>(
    config: &T::Config,
    letters: &mut Letters,
) -> Result<ProbeOutput, ProbeError> {
    let plain = |error| refusal(&error);
    let (side, peer) = (letters.side, [1 - letters.side]);
    let transport = &mut T::connect(config, letters, &peer).map_err(plain)?;
    let description = transport.describe();
    let mtu = description.mtu.unwrap_or(LARGEST_MTU);
    for bytes in [1, mtu, mtu + 1] {
        let swap = Swap::prepare(transport, bytes, side).map_err(plain)?;
        letters.meet(transport).map_err(plain)?;
        let outcome = swap.complete(transport, side, LONGEST_FLIGHT.min(letters.timeout / 3));
        outcome.map_err(|error| ProbeError { failed_bytes: Some(bytes), ..refusal(&error) })?;
    }
    letters.meet(transport).map_err(plain)?;
    Ok(ProbeOutput { detail: detail(&description, mtu), ..ProbeOutput::default() })
}

fn detail(description: &Description, mtu: usize) -> String {
    let at = if description.mtu.is_some() { format!(" at MTU {mtu}") } else { String::new() };
    format!("connected{at}, and 1, {mtu} and {} B arrived intact", mtu + 1)
}

/// The way to the other end: lines of JSON on the socket that is standard input.
struct Letters {
    socket: BufReader<UnixStream>,
    line: Vec<u8>,
    side: usize,
    timeout: Duration,
}

fn gone<T>(_: T) -> Error {
    Error::new(ErrorKind::Connect, PEER_GONE)
}

impl Letters {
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
    fn meet(&mut self, transport: &mut impl Messaging) -> Result<()> {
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

impl Mailbox for Letters {
    fn rank(&self) -> usize {
        self.side
    }

    fn patience(&self) -> Duration {
        // Short of the child's deadline, so that the step that failed is still reported.
        self.timeout * 2 / 3
    }

    fn post(&mut self, _: usize, letter: String) -> Result<()> {
        let line = serde_json::to_string(&letter).map_err(gone)? + "\n";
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

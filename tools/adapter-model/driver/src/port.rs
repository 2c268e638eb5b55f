//! A port: its state across processes, its pace, and the faults that strike its requests.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use fabbench_model_spec::{CUT_FILE, Device, Fault, Kind, Link, Port};

use crate::process::{configured, now, process, record};
use crate::shared::{Shared, record};

/// The cable of a port, under the port's id.
#[derive(Clone, Copy, Default)]
pub struct Wire {
    pulled: bool,
    bytes_per_second: Option<u64>,
    delay_ns: u64,
    /// When each [`Direction`] is next idle.
    idle_at: [u64; 2],
    /// What has passed in each [`Direction`], with headers.
    bytes: [u64; 2],
    symbol_errors: u16,
}
record!(Wire, ());

#[derive(Clone, Copy)]
pub enum Direction {
    Out,
    In,
}

/// What the port's faults do to one request.
#[derive(Clone, Copy, Default)]
pub struct Damage {
    pub lost: bool,
    pub flipped: bool,
    pub emptied: bool,
}

/// One of this process's ports.
pub struct LocalPort {
    pub spec: &'static Port,
    wire: Arc<Shared<Wire>>,
    sysfs: Option<PathBuf>,
    requests: u64,
}

impl LocalPort {
    pub fn attach(device: &Device, number: u8, spec: &'static Port) -> io::Result<Self> {
        let fresh = Wire {
            pulled: spec.link != Link::Active,
            bytes_per_second: spec.bytes_per_second,
            delay_ns: spec.delay.as_nanos() as u64,
            ..Wire::default()
        };
        let sysfs =
            process().host.sysfs(device).map(|folder| folder.join(format!("ports/{number}")));
        Ok(Self { spec, wire: Shared::find_or_create(spec.id, fresh, 0)?, sysfs, requests: 0 })
    }

    pub fn link(&self) -> Link {
        if self.spec.link == Link::Active && self.wire.get().pulled {
            Link::Down
        } else {
            self.spec.link
        }
    }

    /// Counts a request, and applies the port's faults to it.
    pub fn damage(&mut self, length: u64, datagram: bool) -> Damage {
        self.requests += 1;
        let mut damage = Damage::default();
        for fault in self
            .spec
            .faults
            .iter()
            .filter(|fault| strikes(**fault, self.requests, length, datagram))
        {
            record(Kind::FaultInjected, format_args!("{fault:?} on port {}", self.spec.id));
            match fault {
                Fault::FlipByte { .. } => damage.flipped = true,
                Fault::DropData => damage.emptied = true,
                Fault::PortDown { .. } => self.pull_cable(),
                Fault::SymbolErrors { .. } => self.count_symbol_error(),
                _ => damage.lost = true,
            }
        }
        damage
    }

    fn pull_cable(&self) {
        self.wire.lock().pulled = true;
        for (file, text) in Link::Down.sysfs_states() {
            self.publish(file, text);
        }
        self.publish("counters/link_downed", "1");
    }

    fn count_symbol_error(&self) {
        let mut wire = self.wire.lock();
        // The counter has 16 bits and sticks at its maximum.
        wire.symbol_errors = wire.symbol_errors.saturating_add(1);
        self.publish("counters/symbol_error", &wire.symbol_errors.to_string());
    }

    /// Replaces a sysfs file in one step, so that no reader finds it empty.
    fn publish(&self, file: &str, text: &str) {
        let Some(folder) = &self.sysfs else { return };
        let draft = process().folder.join(format!("draft-{}", process().pid));
        let written = fs::write(&draft, format!("{text}\n"))
            .and_then(|()| fs::rename(&draft, folder.join(file)));
        if let Err(error) = written {
            eprintln!("adapter model: cannot write {file} in {}: {error}", folder.display());
        }
    }
}

/// Whether a fault strikes the `nth` request, counting from 1.
fn strikes(fault: Fault, nth: u64, length: u64, datagram: bool) -> bool {
    match fault {
        Fault::RefuseTransition(_) | Fault::Miscount { .. } => false,
        Fault::RetryExceeded { after } => nth > after,
        Fault::LostOnceCut => process().folder.join(CUT_FILE).exists(),
        Fault::PortDown { after } => nth - 1 == after,
        Fault::FailAbove { bytes } => length > bytes,
        Fault::LoseDatagrams { every } => datagram && nth.is_multiple_of(every),
        Fault::FlipByte { every, min_bytes } => {
            nth.is_multiple_of(every) && length >= min_bytes.max(1)
        }
        Fault::DropData => true,
        Fault::SymbolErrors { every } => (nth - 1).is_multiple_of(every),
    }
}

/// Adds a wire that belongs to no port, for [`book`].
pub fn add_wire(id: u32, bytes_per_second: Option<u64>) -> io::Result<()> {
    Shared::find_or_create(id, Wire { bytes_per_second, ..Wire::default() }, 0).map(drop)
}

/// Whether the port with this id carries traffic, or `None` if no process has opened it.
pub fn is_up(id: u32) -> Option<bool> {
    Shared::<Wire>::find(id).map(|wire| !wire.get().pulled)
}

/// What a port's data counter holds now, in words of four bytes, if `path` names one.
pub fn data_counter(path: &Path) -> Option<u64> {
    let files =
        [("counters/port_xmit_data", Direction::Out), ("counters/port_rcv_data", Direction::In)];
    let (file, direction) = files.into_iter().find(|(file, _)| path.ends_with(file))?;
    let host = &configured().ok().filter(|process| process.host.moves_data)?.host;
    let port = host.devices.iter().find_map(|device| {
        let folder = host.sysfs(device)?;
        let is_named =
            |(number, _): &(u8, _)| folder.join(format!("ports/{number}/{file}")) == path;
        (1..).zip(&device.ports).find(is_named)
    });
    let (_, port) = port?;
    let percent = port.faults.iter().find_map(|fault| match fault {
        Fault::Miscount { percent } => Some(*percent),
        _ => None,
    });
    let bytes = Shared::<Wire>::find(port.id)?.get().bytes[direction as usize];
    Some(bytes * percent.unwrap_or(100) / 100 / 4)
}

/// A payload with the headers of its packets. The MTU is a power of two.
#[inline]
pub fn bytes_on_wire(length: u64, mtu: u64) -> u64 {
    const HEADER_BYTES: u64 = 30;
    length + HEADER_BYTES * (1 + (length.saturating_sub(1) >> mtu.trailing_zeros()))
}

/// Books a port's time for some bytes. Gives when the last byte passes, or zero if the port has no
/// limit, and the port's delay.
pub fn book(id: u32, direction: Direction, bytes: u64) -> (u64, u64) {
    let Some(wire) = Shared::<Wire>::find(id) else { return (0, 0) };
    let mut wire = wire.lock();
    wire.bytes[direction as usize] += bytes;
    let (delay, Some(rate)) = (wire.delay_ns, wire.bytes_per_second) else {
        return (0, wire.delay_ns);
    };
    let idle_at = &mut wire.idle_at[direction as usize];
    *idle_at = now().max(*idle_at) + bytes * 1_000_000_000 / rate.max(1);
    (*idle_at, delay)
}

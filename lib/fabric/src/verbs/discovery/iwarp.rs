//! iWARP has no datagrams of its own. But it runs on its interface's IP addresses, so the kernel's
//! UDP between those proves the way.

use super::probe::{COPIES, Probe};
use crate::mailbox::new_token;
use crate::verbs::rc::cm::addresses_of;
use crate::verbs::{Endpoint, Gid, Port};
use crate::{Error, ErrorKind};
use std::io;
use std::net::{IpAddr, UdpSocket};

/// Puts the port's IP addresses in place of its GID, which holds only a MAC address.
pub(super) fn set_addresses(port: &mut Port) {
    let gid = |(index, ip)| {
        let address = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Gid { index, address, roce_v2: false }
    };
    port.gids = (0..=u8::MAX).zip(addresses_of(port)).map(gid).collect();
}

/// A socket on each address of a port, all with one port number.
pub(super) struct Sockets {
    sockets: Vec<UdpSocket>,
    pub(super) endpoint: Endpoint,
}

impl Sockets {
    pub(super) fn open(port: &Port) -> Option<Self> {
        let (mut sockets, mut number) = (Vec::new(), 0);
        for gid in &port.gids {
            let socket = UdpSocket::bind((gid.ip(), number)).ok()?;
            socket.set_nonblocking(true).ok()?;
            number = socket.local_addr().ok()?.port();
            sockets.push(socket);
        }
        let [a, b, c, d, ..] = new_token().ok()?;
        let secret = u32::from_le_bytes([a, b, c, d]);
        let endpoint = Endpoint { number: number.into(), secret, reads: 0, atomics: false };
        (!sockets.is_empty()).then_some(Self { sockets, endpoint })
    }

    /// Shows `sink` the numbers of the probes that have arrived with this end's secret.
    pub(super) fn receive(&self, mut sink: impl FnMut(u32)) {
        // A bounded number, so that other traffic cannot keep the caller from its deadline.
        const MOST: usize = 4096;
        for socket in &self.sockets {
            let mut words = [[0; 4]; 2];
            for _ in 0..MOST {
                let Ok(len) = socket.recv(words.as_flattened_mut()) else { break };
                let [secret, number] = words.map(u32::from_le_bytes);
                if len == size_of_val(&words) && secret == self.endpoint.secret {
                    sink(number);
                }
            }
        }
    }
}

/// Sends the probes, and returns the first error.
pub(super) fn send_all(probes: &[Probe]) -> Option<Error> {
    let errors = probes.iter().map(|probe| send(probe).err());
    let error = errors.fold(None, Option::or)?;
    Some(Error::os(ErrorKind::Connect, "cannot send a UDP datagram", error))
}

fn send(Probe { path, to, number }: &Probe) -> io::Result<()> {
    let Some((own, far)) = path.gids else { return Ok(()) };
    let socket = UdpSocket::bind((own.ip(), 0))?;
    let words = [to.secret, *number].map(u32::to_le_bytes);
    let send = |_| socket.send_to(words.as_flattened(), (far.ip(), to.number as u16)).map(drop);
    (0..COPIES).try_for_each(send)
}

//! Finds a route to each peer and proves who is at its end.
//!
//! Hosts have addresses that lead nowhere, or somewhere else: a container bridge has the same one on
//! every host. So the higher rank tries each address of the lower, and both show a token.

use super::Config;
use super::names::{look_up, resolve};
use crate::interface::{line_rate, number};
use crate::mailbox::{Token, new_token, partners};
use crate::transport::poll_until;
use crate::{Description, Error, ErrorKind, Mailbox, Result, allgather, exchange};
use if_addrs::Interface;
use std::collections::{BTreeSet, VecDeque};
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};

/// Unproven connections kept at once, beyond those expected. The oldest makes way.
const SPARE_PENDING: usize = 64;
const ROUTES: &str = "Check routes and firewalls between the hosts, or name the interface to use";

struct Offer {
    host_name: Option<String>,
    addresses: Vec<SocketAddr>,
    token: Token,
}

impl Offer {
    /// The host's name, where there is a choice of addresses for it to make.
    fn deciding_name(&self) -> Option<&str> {
        let routes = self.addresses.iter().filter(|address| !address.ip().is_loopback());
        self.host_name.as_deref().filter(|_| routes.count() > 1)
    }
}

/// Returns a stream per link, and what the first one runs on.
pub(super) fn connect(
    config: &Config,
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
) -> Result<(Vec<TcpStream>, Description)> {
    connect_through(config, list_interfaces()?, mailbox, peers)
}

/// The first of the interfaces `names` that leads to other hosts, found by connecting through them.
///
/// Every peer must make the same call. The answer is `None` where there is nothing to choose.
pub(crate) fn find_interface(
    names: &[String],
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
) -> Result<Option<String>> {
    let place = |interface: &Interface| names.iter().position(|name| *name == interface.name);
    let mut interfaces = if names.is_empty() { Vec::new() } else { list_interfaces()? };
    interfaces.retain(|interface| place(interface).is_some() && !interface.is_loopback());
    interfaces.sort_by_key(place);
    let has_choice = interfaces.iter().any(|interface| interface.name != interfaces[0].name);
    let own = (BTreeSet::from_iter(interfaces.iter().map(Interface::ip)), has_choice);
    let peers = Vec::from_iter(BTreeSet::from_iter(peers.iter().copied()));
    let is_in_doubt = |(theirs, they_have_choice): &(BTreeSet<IpAddr>, bool)| {
        let is_other_host = *theirs != own.0;
        is_other_host
            && !theirs.is_empty()
            && !own.0.is_empty()
            && (has_choice || *they_have_choice)
    };
    let hosts = allgather(mailbox, &peers, &own)?;
    let in_doubt = peers.iter().zip(&hosts).filter(|(_, host)| is_in_doubt(host));
    let partners = partners(mailbox, &Vec::from_iter(in_doubt.map(|(&peer, _)| peer)))?;
    if partners.is_empty() {
        return Ok(None);
    }
    Ok(connect_through(&Config::default(), interfaces, mailbox, &partners)?.1.device)
}

fn list_interfaces() -> Result<Vec<Interface>> {
    if_addrs::get_if_addrs()
        .map_err(|error| Error::os(ErrorKind::Unavailable, "cannot list network interfaces", error))
}

fn connect_through(
    config: &Config,
    interfaces: Vec<Interface>,
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
) -> Result<(Vec<TcpStream>, Description)> {
    let listeners = listen(config, &interfaces)?;
    let addresses: Vec<_> =
        listeners.iter().filter_map(|listener| listener.local_addr().ok()).collect();
    let tokens = peers.iter().map(|_| new_token()).collect::<Result<Vec<_>>>()?;
    let hosts = allgather(mailbox, peers, &(config.host_name.clone(), addresses))?;
    let far_tokens = exchange(mailbox, peers, |link| tokens[link])?;
    let offer = |((host_name, addresses), token)| Offer { host_name, addresses, token };
    let offers: Vec<_> = hosts.into_iter().zip(far_tokens).map(offer).collect();

    let (rank, timeout) = (mailbox.rank(), mailbox.patience());
    let lower = peers.iter().zip(&offers).filter(|(peer, _)| **peer < rank);
    let names: BTreeSet<_> = lower.filter_map(|(_, offer)| offer.deciding_name()).collect();
    let resolved = resolve(&names, timeout / 4, look_up);

    let mut streams = Vec::new();
    for ((&peer, offer), token) in peers.iter().zip(&offers).zip(&tokens) {
        let named = offer.deciding_name().and_then(|name| resolved.get(name));
        let named = named.map_or(&[][..], Vec::as_slice);
        let connected =
            (peer < rank).then(|| connect_to_peer(peer, offer, named, token, &interfaces, timeout));
        streams.push(connected.transpose()?);
    }
    accept_links(&listeners, &offers, &tokens, &mut streams, Instant::now() + timeout)?;
    let streams: Vec<_> = streams.into_iter().flatten().collect();
    let mut description = describe(streams.first(), &interfaces);
    if let Some(late) = names.iter().find(|name| !resolved.contains_key(**name)) {
        description.notes.push(format!(
            "The name {late} did not resolve in time, so it had no part in the choice of network; \
             name the interface with --device."
        ));
    }
    Ok((streams, description))
}

fn listen(config: &Config, interfaces: &[Interface]) -> Result<Vec<TcpListener>> {
    let wanted = |interface: &&Interface| match &config.interface {
        Some(name) => interface.name == *name,
        None => !interface.is_loopback(),
    };
    let bind = |interface: &Interface| {
        let listener = TcpListener::bind((interface.ip(), 0))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    // An address that is still tentative cannot be bound; the others serve.
    let listeners: Vec<_> =
        interfaces.iter().filter(wanted).filter_map(|interface| bind(interface).ok()).collect();
    if listeners.is_empty() {
        let mut names: Vec<_> =
            interfaces.iter().map(|interface| interface.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        let which = config.interface.as_deref().unwrap_or("any network interface");
        return Err(Error::new(ErrorKind::Unavailable, format_args!("cannot listen on {which}"))
            .advise(format_args!("Interfaces with an address: {}", names.join(", "))));
    }
    Ok(listeners)
}

/// `named` are the addresses that the peer's name resolves to.
fn connect_to_peer(
    peer: usize,
    offer: &Offer,
    named: &[IpAddr],
    own: &Token,
    interfaces: &[Interface],
    timeout: Duration,
) -> Result<TcpStream> {
    let mut addresses = offer.addresses.clone();
    addresses.sort_by_key(|address| {
        let also_ours = interfaces.iter().any(|interface| interface.ip() == address.ip());
        (also_ours, !named.contains(&address.ip()), address.is_ipv6())
    });
    // Half the timeout in all, so that this side's reasons come before the other side's time-out.
    let each = timeout / (2 * addresses.len().max(1) as u32);
    let mut failures = Vec::new();
    for address in addresses {
        match connect_to_address(address, offer, own, each, timeout) {
            Ok(stream) => return Ok(stream),
            Err(error) => failures.push(format!("{address}: {error}")),
        }
    }
    Err(Error::new(
        ErrorKind::Connect,
        format_args!("cannot reach rank {peer} by TCP ({})", failures.join("; ")),
    )
    .advise(ROUTES))
}

fn connect_to_address(
    address: SocketAddr,
    offer: &Offer,
    own: &Token,
    to_connect: Duration,
    to_answer: Duration,
) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&address, to_connect)?;
    stream.set_read_timeout(Some(to_answer))?;
    stream.write_all(own)?;
    let mut shown = Token::default();
    stream.read_exact(&mut shown)?;
    if shown == offer.token {
        Ok(stream)
    } else {
        Err(io::Error::other("another program answered"))
    }
}

/// Accepts connections until every link has its stream. Other connections are dropped and delay nothing.
fn accept_links(
    listeners: &[TcpListener],
    offers: &[Offer],
    tokens: &[Token],
    streams: &mut [Option<TcpStream>],
    deadline: Instant,
) -> Result<()> {
    let mut unproven = VecDeque::new();
    let mut out_of_files = false;
    let accepted_all = poll_until(deadline, "a peer's TCP connection", || {
        let mut note =
            |error: &io::Error| out_of_files |= error.raw_os_error() == Some(libc::EMFILE);
        let accepted =
            listeners.iter().filter_map(|listener| listener.accept().inspect_err(&mut note).ok());
        unproven.extend(
            accepted
                .map(|(stream, _)| stream)
                .filter(|stream| stream.set_nonblocking(true).is_ok()),
        );
        for _ in 0..unproven.len() {
            let Some(mut stream) = unproven.pop_front() else { break };
            let mut shown = Token::default();
            if stream.peek(&mut shown).unwrap_or(0) < shown.len() {
                unproven.push_back(stream);
            } else if let Some(link) = offers.iter().position(|offer| offer.token == shown)
                && stream
                    .read_exact(&mut shown)
                    .and_then(|()| stream.write_all(&tokens[link]))
                    .is_ok()
            {
                streams[link].get_or_insert(stream);
            }
        }
        unproven.drain(..unproven.len().saturating_sub(offers.len() + SPARE_PENDING));
        Ok(streams.iter().all(Option::is_some))
    });
    accepted_all.map_err(|error| {
        error.advise(if out_of_files { "Raise the open-file limit (ulimit -n)" } else { ROUTES })
    })
}

fn describe(stream: Option<&TcpStream>, interfaces: &[Interface]) -> Description {
    let mut description =
        Description { max_message: isize::MAX as usize, ..Description::default() };
    let address = stream.and_then(|stream| stream.local_addr().ok()).map(|address| address.ip());
    if let Some(interface) = interfaces.iter().find(|interface| Some(interface.ip()) == address) {
        let folder = Path::new("/sys/class/net").join(&interface.name);
        description.device = Some(interface.name.clone());
        description.mtu = number(&folder, "mtu").map(|mtu| mtu as usize);
        description.line_rate = line_rate(&folder);
        description.settings.insert("address".into(), interface.ip().to_string());
    }
    description
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unproven_connections_and_wrong_addresses_neither_join_nor_delay_a_link() {
        let interfaces = if_addrs::get_if_addrs().unwrap();
        let listeners = listen(&Config::loopback(), &interfaces).unwrap();
        let address = listeners[0].local_addr().unwrap();
        let _silent = TcpStream::connect(address).unwrap();
        let mut garbage = TcpStream::connect(address).unwrap();
        garbage.write_all(&[7; 16]).unwrap();
        let other_program = TcpListener::bind("127.0.0.1:0").unwrap();

        let (low, high, timeout) = ([1; 16], [2; 16], Duration::from_secs(30));
        let offer = |addresses, token| Offer { host_name: None, addresses, token };
        let lower = offer(vec![other_program.local_addr().unwrap(), address], low);
        let mut streams = [None];
        std::thread::scope(|scope| {
            scope.spawn(|| other_program.accept().unwrap().0.write_all(&[9; 16]));
            let connected = scope
                .spawn(|| connect_to_peer(0, &lower, &[], &high, &interfaces, timeout).unwrap());
            accept_links(
                &listeners,
                &[offer(vec![], high)],
                &[low],
                &mut streams,
                Instant::now() + timeout,
            )
            .unwrap();
            let accepted = streams[0].as_ref().unwrap().peer_addr().unwrap();
            assert_eq!(accepted, connected.join().unwrap().local_addr().unwrap());
        });
        assert!(
            !matches!(garbage.read(&mut [0; 16]), Ok(1..)),
            "an unproven connection was shown a token"
        );
    }
}

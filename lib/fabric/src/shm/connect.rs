//! Passes arenas between ranks as file descriptors.
//!
//! An abstract Unix socket works across PID, mount and user namespaces, where `/proc/PID/fd` does
//! not, and it leaves no file. Descriptors are only ever pushed, to an address that came by mail.

use super::arena::{Arena, PeerArena};
use crate::mailbox::{Token, new_token};
use crate::transport::poll_until;
use crate::{Error, ErrorKind, Mailbox, Result, allgather};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, recvmsg, sendmsg_addr,
};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, VecDeque};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Instant;

#[derive(Clone, Serialize, Deserialize)]
struct Offer {
    socket: Token,
    /// Proves the sender of a descriptor, since any local process can write to the socket.
    password: Token,
    links: usize,
}

/// What comes with a descriptor: the receiver's password, then the sender's rank and link number.
type Header = [Token; 3];

/// Returns the peer's arena for each link. `file` is that of `own`.
pub(super) fn exchange_arenas(
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
    own: &Arena,
    file: &OwnedFd,
) -> Result<Vec<PeerArena>> {
    let name = new_token()?;
    let socket = SocketAddr::from_abstract_name(name)
        .and_then(|address| UnixDatagram::bind_addr(&address))
        .map_err(|error| Error::os(ErrorKind::Connect, "cannot open a Unix socket", error))?;
    let (rank, password) = (mailbox.rank(), new_token()?);
    let offers = allgather(mailbox, peers, &Offer { socket: name, password, links: peers.len() })?;

    // Several links to one peer are paired in order, which the socket keeps.
    let mut awaited = HashMap::<usize, VecDeque<usize>>::new();
    (0..).zip(peers).for_each(|(link, &peer)| awaited.entry(peer).or_default().push_back(link));
    // Each rank starts above itself, so that no rank's queue fills first for everyone.
    let mut unsent = Vec::from_iter(0..peers.len());
    unsent.sort_by_key(|&link| peers[link].wrapping_sub(rank));
    let mut unsent = unsent.into_iter().peekable();
    let mut arenas: Vec<Option<PeerArena>> = peers.iter().map(|_| None).collect();
    poll_until(Instant::now() + mailbox.patience(), "sharing memory with local peers", || {
        while let Some(&link) = unsent.peek() {
            let [from, from_link] = [rank, link].map(|number| (number as u128).to_ne_bytes());
            let header = [offers[link].password, from, from_link];
            if !send_file(&socket, &offers[link], &header, file, peers[link])? {
                break;
            }
            unsent.next();
        }
        while let Some(([shown, from, from_link], file)) = receive_file(&socket)? {
            let [peer, far_link] = [from, from_link].map(|it| u128::from_ne_bytes(it) as usize);
            if let Some(file) = file.filter(|_| shown == password)
                && let Some(link) = awaited.get_mut(&peer).and_then(VecDeque::pop_front)
            {
                let links = offers[link].links;
                arenas[link] = Some(PeerArena::map(&file, far_link, links, own.has_few_links())?);
            }
        }
        Ok(unsent.peek().is_none() && arenas.iter().all(Option::is_some))
    })?;
    Ok(arenas.into_iter().flatten().collect())
}

/// Returns false if the peer's queue is full for now.
fn send_file(
    socket: &UnixDatagram,
    offer: &Offer,
    header: &Header,
    file: &OwnedFd,
    peer: usize,
) -> Result<bool> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let files = [file.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&files));
    let header = [IoSlice::new(header.as_flattened())];
    match SocketAddrUnix::new_abstract_name(&offer.socket).and_then(|address| {
        sendmsg_addr(socket, &address, &header, &mut control, SendFlags::DONTWAIT)
    }) {
        Ok(_) => Ok(true),
        Err(Errno::AGAIN | Errno::TOOMANYREFS) => Ok(false),
        Err(errno) => Err(Error::os(
            ErrorKind::Connect,
            format_args!("cannot share memory with rank {peer}"),
            errno,
        )
        .advise("Shared memory needs both ranks on one host and in one network namespace")),
    }
}

fn receive_file(socket: &UnixDatagram) -> Result<Option<(Header, Option<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut header = Header::default();
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    match recvmsg(socket, &mut [IoSliceMut::new(header.as_flattened_mut())], &mut control, flags) {
        Ok(_) => {}
        Err(Errno::AGAIN) => return Ok(None),
        Err(errno) => {
            return Err(Error::os(
                ErrorKind::Connect,
                "cannot receive a peer's shared memory",
                errno,
            ));
        }
    }
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok(Some((header, file)))
}

//! Passes arenas between ranks as file descriptors.
//!
//! An abstract Unix socket works across PID, mount and user namespaces, where `/proc/PID/fd` does
//! not, and it leaves no file. Descriptors are only ever pushed, to an address that came by mail.

use super::arena::map_peer;
use crate::mailbox::{Token, new_token};
use crate::memory::Mapping;
use crate::transport::poll_until;
use crate::{Error, ErrorKind, Mailbox, Result, exchange};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, recvmsg, sendmsg_addr,
};
use serde::{Deserialize, Serialize};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Instant;

#[derive(Serialize, Deserialize)]
struct Offer {
    socket: Token,
    /// Proves the sender of a descriptor, since any local process can write to the socket.
    password: Token,
    link: usize,
}

/// Returns, for each link, the peer's arena and the link's number there.
pub(super) fn swap_arenas(
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
    own: &OwnedFd,
) -> Result<Vec<(Mapping, usize)>> {
    let name = new_token()?;
    let socket = SocketAddr::from_abstract_name(name)
        .and_then(|address| UnixDatagram::bind_addr(&address))
        .map_err(|error| Error::os(ErrorKind::Connect, "cannot open a Unix socket", error))?;
    let passwords = peers.iter().map(|_| new_token()).collect::<Result<Vec<_>>>()?;
    let offers =
        exchange(mailbox, peers, |link| Offer { socket: name, password: passwords[link], link })?;

    let mut arenas: Vec<Option<Mapping>> = peers.iter().map(|_| None).collect();
    let mut given = 0;
    poll_until(Instant::now() + mailbox.patience(), "sharing memory with local peers", || {
        while given < offers.len() && give(&socket, &offers[given], own, peers[given])? {
            given += 1;
        }
        while let Some((password, file)) = accept(&socket)? {
            if let (Some(link), Some(file)) =
                (passwords.iter().position(|own| *own == password), file)
            {
                arenas[link] = Some(map_peer(&file)?);
            }
        }
        Ok(given == offers.len() && arenas.iter().all(Option::is_some))
    })?;
    Ok(arenas.into_iter().flatten().zip(offers.iter().map(|offer| offer.link)).collect())
}

/// Returns false if the peer's queue is full for now.
fn give(socket: &UnixDatagram, offer: &Offer, file: &OwnedFd, peer: usize) -> Result<bool> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let files = [file.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&files));
    let password = [IoSlice::new(&offer.password)];
    match SocketAddrUnix::new_abstract_name(&offer.socket).and_then(|address| {
        sendmsg_addr(socket, &address, &password, &mut control, SendFlags::DONTWAIT)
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

fn accept(socket: &UnixDatagram) -> Result<Option<(Token, Option<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut password = Token::default();
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    match recvmsg(socket, &mut [IoSliceMut::new(&mut password)], &mut control, flags) {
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
    Ok(Some((password, file)))
}

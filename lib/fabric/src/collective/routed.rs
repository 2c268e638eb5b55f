//! One transport for ranks on this host, and another for the rest.

use crate::{
    Buffer, Burst, Description, Lent, Mailbox, Messaging, Received, Result, Sent, Transport,
};

/// Settings for [`Routed`].
#[derive(Clone, Debug)]
pub struct Config<Local, Remote> {
    /// For links within this host.
    pub local: Local,
    /// For the other links.
    pub remote: Remote,
    /// The ranks to reach by the local transport. Each of them must list this rank in turn.
    pub neighbours: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Route {
    Local(usize),
    Remote(usize),
}

/// Sends each link's messages by `Local` or by `Remote`.
///
/// `Local` allocates the buffers and `Remote` registers them, so one buffer serves both uncopied.
pub struct Routed<Local, Remote> {
    /// Absent if no link is local.
    local: Option<Local>,
    remote: Remote,
    routes: Vec<Route>,
}

/// Runs `$body` with the transport that serves a link, the link's number there, and a closure that
/// moves the other transport along.
macro_rules! on_route {
    ($self:ident, $link:expr, |$transport:ident, $inner:ident, $move_other:pat_param| $body:expr) => {
        match (
            *$self.routes.get($link).ok_or_else(|| crate::Error::no_link($link))?,
            &mut $self.local,
        ) {
            (Route::Local($inner), Some($transport)) => {
                let $move_other = || $self.remote.progress();
                $body
            }
            (Route::Local($inner) | Route::Remote($inner), local) => {
                let $transport = &mut $self.remote;
                let $move_other = || local.as_mut().map_or(Ok(()), Transport::progress);
                $body
            }
        }
    };
}

impl<Local: Transport, Remote: Transport> Transport for Routed<Local, Remote> {
    type Config = Config<Local::Config, Remote::Config>;

    fn connect(config: &Self::Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let (mut near, mut far) = (Vec::new(), Vec::new());
        let route = |peer: &usize| {
            let (list, route): (_, fn(_) -> _) = match config.neighbours.contains(peer) {
                true => (&mut near, Route::Local),
                false => (&mut far, Route::Remote),
            };
            list.push(*peer);
            route(list.len() - 1)
        };
        let routes = peers.iter().map(route).collect();
        // The fabric comes last, since some need polling from the moment that they are up.
        let local = (!near.is_empty()).then(|| Local::connect(&config.local, mailbox, &near));
        let local = local.transpose()?;
        Ok(Self { local, remote: Remote::connect(&config.remote, mailbox, &far)?, routes })
    }

    fn describe(&self) -> Description {
        self.remote.describe()
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        let Some(local) = &mut self.local else { return self.remote.allocate(len) };
        let mut buffer = local.allocate(len)?;
        self.remote.register(&mut buffer)?;
        Ok(buffer)
    }

    fn register(&mut self, buffer: &mut Buffer) -> Result<()> {
        self.local.as_mut().map_or(Ok(()), |local| local.register(buffer))?;
        self.remote.register(buffer)
    }

    #[inline]
    fn progress(&mut self) -> Result<()> {
        self.local.as_mut().map_or(Ok(()), Local::progress)?;
        self.remote.progress()
    }

    #[inline]
    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        on_route!(self, sent.link, |transport, link, mut move_other| {
            Ok(transport.poll_sent(Sent { link, ..sent })? || move_other().map(|()| false)?)
        })
    }
}

// SAFETY: each report is that of the transport which carries the link.
unsafe impl<Local: Messaging, Remote: Messaging> Messaging for Routed<Local, Remote> {
    #[inline]
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        let sent = on_route!(self, link, |transport, at, _| transport.send(at, buffer, burst))?;
        Ok(Sent { link, ..sent })
    }

    #[inline]
    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        let received = on_route!(self, link, |transport, at, _| transport.recv(at, buffer, burst))?;
        Ok(Received { link, ..received })
    }

    #[inline]
    fn poll_received(&mut self, received: Received) -> Result<bool> {
        on_route!(self, received.link, |transport, link, mut move_other| {
            let received = Received { link, ..received };
            Ok(transport.poll_received(received)? || move_other().map(|()| false)?)
        })
    }
}

//! TCP sockets, polled without blocking.
//!
//! Messages have no header, so figures are those of bare sockets, and a receive of the wrong length
//! goes unnoticed. An empty message travels as one byte.

mod connect;
mod link;
mod names;

pub(crate) use connect::find_interface;

use crate::{
    Buffer, Burst, Description, Error, Lent, Mailbox, Messaging, Received, Result, Sent, Transport,
};
use link::{Link, MOST_PER_CALL};
use serde::{Deserialize, Serialize};

/// Settings for [`Tcp`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// The network interface to listen on. By default, all but loopback.
    pub interface: Option<String>,
    /// A name for this host. Peers try the addresses that it resolves to first.
    pub host_name: Option<String>,
    /// The most messages of a burst in one system call, up to 64.
    pub batch: usize,
}

impl Config {
    /// For ranks that all share a host.
    pub fn loopback() -> Self {
        Self { interface: Some("lo".into()), ..Self::default() }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self { interface: None, host_name: None, batch: MOST_PER_CALL }
    }
}

/// The TCP transport.
pub struct Tcp {
    links: Vec<Link>,
    description: Description,
}

impl Tcp {
    #[inline]
    fn link(&mut self, link: usize) -> Result<&mut Link> {
        self.links.get_mut(link).ok_or_else(|| Error::no_link(link))
    }
}

impl Transport for Tcp {
    type Config = Config;

    fn connect(config: &Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let (streams, mut description) = connect::connect(config, mailbox, peers)?;
        let batch = config.batch.clamp(1, MOST_PER_CALL);
        description.settings.insert("batch".into(), batch.to_string());
        if batch < config.batch {
            description.notes.push(format!("TCP hands over at most {batch} messages in a call."));
        }
        let links =
            streams.into_iter().zip(peers).map(|(stream, &peer)| Link::new(stream, peer, batch));
        Ok(Self { links: links.collect::<Result<_>>()?, description })
    }

    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn register(&mut self, _: &mut Buffer) -> Result<()> {
        Ok(())
    }

    fn progress(&mut self) -> Result<()> {
        self.links.iter_mut().try_for_each(|link| link.write().and_then(|()| link.read()))
    }

    #[inline]
    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        if self.link(sent.link)?.outgoing.done < sent.count {
            self.progress()?;
        }
        Ok(self.link(sent.link)?.outgoing.done >= sent.count)
    }
}

// SAFETY: the kernel uses a message's bytes only during the calls that come before its count.
unsafe impl Messaging for Tcp {
    #[inline]
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        let count = self.link(link)?.outgoing.backlog.push(buffer, burst)?;
        self.link(link)?.write()?;
        Ok(Sent { link, count })
    }

    #[inline]
    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        Ok(Received { link, count: self.link(link)?.incoming.backlog.push(buffer, burst)? })
    }

    #[inline]
    fn poll_received(&mut self, received: Received) -> Result<bool> {
        if self.link(received.link)?.incoming.done < received.count {
            self.progress()?;
        }
        Ok(self.link(received.link)?.incoming.done >= received.count)
    }
}

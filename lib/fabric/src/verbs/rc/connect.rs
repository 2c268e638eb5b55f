//! Brings RC links up.

use super::credits::{self, Credits};
use super::{EXPOSING_PORTS, Link, RcTransport, ReceiveBacklog, cm};
use crate::verbs::adapter::Adapter;
use crate::verbs::adapters::Adapters;
use crate::verbs::config::refuse_any;
use crate::verbs::handle::unsupported;
use crate::verbs::send_backlog::{ReadyPair, SendBacklog};
use crate::verbs::state::{Reliable, Reset};
use crate::verbs::{Config, Endpoint, Network, QueueOptions, QueuePair, SharedReceiveQueue};
use crate::{Error, ErrorKind, Exposed, Mailbox, Remote, Result, barrier, exchange};
use serde::{Deserialize, Serialize};

/// A link's queue pairs, the last being for credits if the link has them.
struct Parts {
    pairs: Vec<QueuePair<Reliable, Reset>>,
    shared: Option<SharedReceiveQueue>,
    credit_counter: Option<Exposed>,
}

#[derive(Serialize, Deserialize)]
struct Offer {
    endpoints: Vec<Endpoint>,
    credit_counter: Option<Remote>,
    shared: bool,
    rdma_cm: bool,
    /// The place of the link's port among its rank's.
    port: usize,
}

/// A queue pair, and whom to connect it to.
pub(super) struct Unconnected {
    pub(super) pair: QueuePair<Reliable, Reset>,
    pub(super) rank: usize,
    pub(super) peer: Endpoint,
    /// The place of the peer's port among its rank's.
    pub(super) far_port: usize,
}

pub(super) fn connect(
    config: &Config,
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
) -> Result<RcTransport> {
    config.check()?;
    let mut adapters = Adapters::open::<Reliable>(config, mailbox, peers)?;
    for adapter in adapters.iter_mut() {
        check(adapter)?;
        adapter.options.exact_lengths = true;
    }
    if adapters.iter().any(|adapter| adapter.config.rdma_cm != adapters.first.config.rdma_cm) {
        return Err(unsupported("some peers of this rank need iWARP, and others cannot use it")
            .advise("Name devices of one kind with --device"));
    }
    let parts =
        peers.iter().enumerate().map(|(link, &peer)| Parts::new(adapters.to(peer), link, peer));
    let mut parts = parts.collect::<Result<Vec<_>>>()?;
    let offers = exchange(mailbox, peers, |link| parts[link].offer(adapters.to(peers[link])))?;

    let mut unconnected = Vec::new();
    for ((parts, offer), &rank) in parts.iter_mut().zip(&offers).zip(peers) {
        unconnected.extend(parts.pair_with(offer, rank, adapters.to(rank))?);
    }
    let (connected, connections) = if adapters.first.config.rdma_cm {
        cm::connect(&mut adapters, mailbox, unconnected).map(|(pairs, ids)| (pairs, Some(ids)))?
    } else {
        let connected = unconnected.into_iter().map(|one| one.connect(&mut adapters));
        (connected.collect::<Result<_>>()?, None)
    };

    let mut connected = connected.into_iter();
    let links = parts.into_iter().zip(offers).zip(peers).map(|((parts, offer), &peer)| {
        let pairs = connected.by_ref().take(offer.endpoints.len()).collect();
        parts.into_link(pairs, &offer, adapters.to(peer))
    });
    let links = links.collect::<Result<Vec<_>>>()?;
    record(&mut adapters.first, &links);
    barrier(mailbox, peers)?;
    Ok(RcTransport {
        links,
        busy: Vec::with_capacity(peers.len()),
        adapters,
        _connections: connections,
    })
}

fn check(adapter: &Adapter) -> Result<()> {
    let config = &adapter.config;
    if config.rdma_cm {
        config.check_for_rdma_cm()?;
    }
    if config.credits {
        refuse_any("iWARP's credits", &[("a send depth of 1", adapter.options.send_depth < 2)])?;
    }
    if adapter.port.network == Network::Iwarp {
        // There a complete send may not have arrived, so such messages could not be kept in order.
        let racing = config.shared_receive_queue && config.queue_pairs > Some(1);
        let options = [
            ("several queue pairs on a shared receive queue", racing),
            ("a path MTU", config.mtu.is_some()),
        ];
        refuse_any("iWARP", &options)?;
    }
    Ok(())
}

fn record(adapter: &mut Adapter, links: &[Link]) {
    let Config { queue_pairs, shared_receive_queue, rdma_cm, credits, .. } = adapter.config;
    adapter.record("queue_pairs", queue_pairs.unwrap_or(1));
    adapter.record("shared_receive_queue", shared_receive_queue);
    adapter.record("rdma_cm", rdma_cm);
    adapter.record("credits", credits);
    if !rdma_cm {
        adapter.record("ack_timeout", adapter.domain.device.provider().ack_timeout());
    }
    let pairs = links.iter().flat_map(|link| &link.pairs);
    let reads = pairs.map(ReadyPair::outstanding_reads).min().unwrap_or(0);
    adapter.record("outstanding_reads", reads);
    adapter.description.max_reads = Some(u64::from(reads) * queue_pairs.unwrap_or(1) as u64);
    if shared_receive_queue && queue_pairs > Some(1) {
        let note = "To keep their order in a shared receive queue, only identical messages use several queue pairs at once.";
        adapter.description.notes.push(note.into());
    }
}

impl Parts {
    fn new(adapter: &mut Adapter, link: usize, peer: usize) -> Result<Self> {
        let options = adapter.options_for(link, peer);
        let shared = adapter.config.shared_receive_queue;
        let shared = shared
            .then(|| SharedReceiveQueue::new(&adapter.domain, &mut adapter.completions, &options))
            .transpose()?;
        let numbers = 0..adapter.config.queue_pairs.unwrap_or(1);
        let mut pairs = numbers
            .map(|_| adapter.queue_pair(&options, shared.as_ref()))
            .collect::<Result<Vec<_>>>()?;
        let credit_counter =
            adapter.config.credits.then(|| credits::credit_counter(&adapter.domain)).transpose()?;
        if credit_counter.is_some() {
            let least = QueueOptions { send_depth: 1, receive_depth: 1, ..options };
            pairs.push(adapter.queue_pair(&least, None)?);
        }
        Ok(Self { pairs, shared, credit_counter })
    }

    fn offer(&self, adapter: &Adapter) -> Offer {
        Offer {
            endpoints: self.pairs.iter().map(QueuePair::endpoint).collect(),
            credit_counter: self.credit_counter.as_ref().map(Exposed::remote),
            shared: self.shared.is_some(),
            rdma_cm: adapter.config.rdma_cm,
            port: adapter.domain.place,
        }
    }

    fn pair_with(
        &mut self,
        offer: &Offer,
        rank: usize,
        adapter: &Adapter,
    ) -> Result<Vec<Unconnected>> {
        let shape =
            |offer: &Offer| (offer.endpoints.len(), offer.credit_counter.is_some(), offer.rdma_cm);
        if shape(offer) != shape(&self.offer(adapter)) {
            let cause =
                format!("rank {rank} differs in its queue pairs, credits or use of rdma_cm");
            return Err(
                Error::new(ErrorKind::Connect, cause).advise("Give every rank the same settings")
            );
        }
        let pair_up = |(pair, &peer): (QueuePair<Reliable, Reset>, &Endpoint)| {
            let most = pair.outstanding_reads().min(peer.reads);
            let reads = adapter.config.outstanding_reads.unwrap_or(most);
            if reads > most {
                let cause = format!(
                    "{reads} outstanding reads are more than this device and rank {rank}'s allow"
                );
                return Err(unsupported(cause).advise(format_args!("Use at most {most}")));
            }
            Ok(Unconnected { pair, rank, peer: Endpoint { reads, ..peer }, far_port: offer.port })
        };
        self.pairs.drain(..).zip(&offer.endpoints).map(pair_up).collect()
    }

    fn into_link(
        self,
        mut pairs: Vec<ReadyPair<Reliable>>,
        offer: &Offer,
        adapter: &Adapter,
    ) -> Result<Link> {
        let credits =
            self.credit_counter.zip(offer.credit_counter).and_then(|(incoming, remote)| {
                Some(Credits::new(&adapter.domain, pairs.pop()?, incoming, remote).map(Box::new))
            });
        let credits = credits.transpose()?;
        let sends = SendBacklog::new(
            pairs.len(),
            adapter.options.send_depth,
            offer.shared,
            credits.is_some(),
        );
        let receives = ReceiveBacklog::new(self.shared, adapter.receive_depth);
        let key_shift = u32::BITS * (offer.port % EXPOSING_PORTS) as u32;
        Ok(Link { pairs, sends, receives, credits, key_shift, is_busy: false })
    }
}

impl Unconnected {
    fn connect(self, adapters: &mut Adapters) -> Result<ReadyPair<Reliable>> {
        let path = &adapters.to(self.rank).paths[&self.rank];
        self.pair.init(path)?.ready_to_receive(path, self.peer)?.ready_to_send()
    }
}

//! What both transports do before they make queue pairs: open a port, and size its queues.

use super::create::deepest_queue;
use super::discovery::Route;
use super::handle::unsupported;
use super::state::{Kind, Reset};
use super::{
    CompletionQueue, Config, Device, MemoryOptions, Network, Path, Port, ProtectionDomain,
    QueueOptions, QueuePair, SharedReceiveQueue,
};
use crate::gpu::Gpu;
use crate::{Buffer, Description, MemoryKind, Result};
use fabbench_sys::verbs::{ibv_odp_transport_cap_bits as Paging, ibv_qp_type};
use std::collections::BTreeMap;

/// Receive slots beyond the promised depth, so that a reply need not wait for a repost.
const SPARE_RECEIVES: usize = 16;
/// ConnectX reports twice this, but grants that only to requests with almost no inline data.
const DEEPEST_DEFAULT: usize = 1 << 14;

/// An open port, with a path to each peer that it serves.
pub(super) struct Adapter {
    pub(super) completions: CompletionQueue,
    pub(super) domain: ProtectionDomain,
    pub(super) port: Port,
    pub(super) paths: BTreeMap<usize, Path>,
    pub(super) options: QueueOptions,
    /// The receives that a link promises to keep posted.
    pub(super) receive_depth: usize,
    pub(super) memory: MemoryOptions,
    pub(super) config: Config,
    pub(super) description: Description,
}

impl Adapter {
    /// `place` is its place among the rank's ports, and `peers` has the peer of each link.
    pub(super) fn open<K: Kind>(
        config: &Config,
        Route { port, paths }: Route,
        place: usize,
        peers: &[usize],
    ) -> Result<Self> {
        let links = peers.iter().filter(|peer| paths.contains_key(peer)).count();
        let device = Device::open(&port.device)?;
        if config.on_demand_paging {
            check_paging(&device, K::TYPE, config)?;
        }
        let iwarp = port.network == Network::Iwarp;
        let config = Config {
            rdma_cm: config.rdma_cm || iwarp,
            credits: config.credits || iwarp,
            relaxed_ordering: config.relaxed_ordering
                || !config.strict_ordering && device.suits_relaxed_ordering(),
            ..config.clone()
        };
        let queue_pairs = links * config.queue_pairs.unwrap_or(1);
        // A link's credits travel on a queue pair of their own, with one slot each way.
        let for_credits = if config.credits { 2 * links } else { 0 };
        let entries = (device.attributes().max_cqe.max(0) as usize).saturating_sub(for_credits);
        // On RC, a two-way stream's receives must run as far again ahead of its sends.
        let receives_per_send = if K::TYPE == ibv_qp_type::IBV_QPT_RC { 2 } else { 1 };
        let (mut deepest, entries) = (deepest_queue(&device), entries / queue_pairs.max(1));
        if config.shared_receive_queue && device.attributes().max_srq_wr > 0 {
            deepest = deepest.min(device.attributes().max_srq_wr as usize);
        }
        let (options, receive_depth) = size_queues(&config, receives_per_send, deepest, entries);
        let capacity = queue_pairs * (options.send_depth + options.receive_depth) + for_credits;
        let create =
            if config.events { CompletionQueue::with_events } else { CompletionQueue::new };
        let mut completions = create(&device, capacity)?;
        completions.watch_port(port.number);
        let per_link = config.queue_pairs.unwrap_or(1);
        let receives = receive_depth * if config.shared_receive_queue { 1 } else { per_link };
        let max_in_flight = (options.send_depth * per_link).min(receives / receives_per_send);
        let description = Description {
            device: Some(port.device.clone()),
            port: Some(port.number),
            firmware: device.firmware(),
            line_rate: port.line_rate,
            mtu: paths.values().map(|path| path.mtu).min(),
            max_message: paths
                .values()
                .map(|path| path.max_message)
                .min()
                .unwrap_or(port.max_message),
            max_in_flight: Some(max_in_flight as u64),
            ..Description::default()
        };
        let Config { on_demand_paging, relaxed_ordering, .. } = config;
        let memory = MemoryOptions { on_demand_paging, relaxed_ordering };
        let mut domain = ProtectionDomain::for_port(&device, place)?;
        if let Some(gpu) = config.gpu {
            domain = domain.with_gpu(&Gpu::open(gpu)?, config.gpu_registration)?;
        }
        let mut adapter = Self {
            completions,
            domain,
            port,
            paths,
            options,
            receive_depth,
            memory,
            config,
            description,
        };
        adapter.record_settings();
        adapter.record_path();
        if let Some((gpu, way)) = adapter.domain.gpu() {
            gpu.describe(way, &mut adapter.description);
        }
        Ok(adapter)
    }

    /// The options for a queue of `link`, which leads to `peer`.
    pub(super) fn options_for(&self, link: usize, peer: usize) -> QueueOptions {
        let label = format!("the link from {} to rank {peer}", self.port);
        QueueOptions { tag: link, label, ..self.options.clone() }
    }

    pub(super) fn queue_pair<K: Kind>(
        &mut self,
        options: &QueueOptions,
        shared: Option<&SharedReceiveQueue>,
    ) -> Result<QueuePair<K, Reset>> {
        let pair = loop {
            let send_depth = options.send_depth.min(self.options.send_depth);
            let options =
                QueueOptions { inline: self.options.inline, send_depth, ..options.clone() };
            match QueuePair::new(&self.domain, &mut self.completions, shared, &options) {
                Err(_) if self.halve_send_depth() => {}
                pair => break pair?,
            }
        };
        // Later queue pairs need not search for the inline size again.
        self.options.inline = Some(pair.inline());
        self.record("inline", pair.inline());
        // The queue pair for credits is shallower than those for data.
        if options.send_depth >= self.options.send_depth {
            self.record("signal_every", pair.signal_every());
        }
        self.record("posting", if pair.posts_extended() { "ibv_wr" } else { "ibv_post_send" });
        Ok(pair)
    }

    /// A device may refuse a depth within its reported limit, so a deepened queue accepts less.
    fn halve_send_depth(&mut self) -> bool {
        let QueueOptions { send_depth, batch, signal_every, .. } = self.options;
        let (half, usual) = (send_depth / 2, QueueOptions::default().send_depth);
        if self.config.send_depth.is_some() || half < usual.max(batch).max(signal_every) {
            return false;
        }
        self.options.send_depth = half;
        let sends = half * self.config.queue_pairs.unwrap_or(1);
        self.description.max_in_flight = self.description.max_in_flight.min(Some(sends as u64));
        self.record("send_depth", half);
        true
    }

    pub(super) fn map(&self, len: usize) -> Result<Buffer> {
        let kind = if self.config.huge_pages { MemoryKind::HugePages } else { MemoryKind::Host };
        Buffer::with_kind(kind, len)
    }

    pub(super) fn record(&mut self, name: &str, value: impl ToString) {
        self.description.settings.insert(name.into(), value.to_string());
    }

    fn record_settings(&mut self) {
        self.record("network", self.port.network);
        self.record("software_device", self.port.software);
        self.record("batch", self.options.batch);
        self.record("signal_every", self.options.signal_every);
        self.record("send_depth", self.options.send_depth);
        self.record("receive_depth", self.receive_depth);
        self.record("completions", if self.config.events { "events" } else { "polling" });
        self.record("huge_pages", self.config.huge_pages);
        self.record("on_demand_paging", self.config.on_demand_paging);
        self.record("relaxed_ordering", self.config.relaxed_ordering);
        if !self.config.relaxed_ordering && !self.config.strict_ordering {
            let note =
                "Relaxed ordering is off: this CPU is slow with it, or rdma-core is too old.";
            self.description.notes.push(note.into());
        }
    }

    /// Records the path to the first peer, passing over any that have this port's own GID.
    fn record_path(&mut self) {
        let loops_back = |path: &&Path| path.gids.is_some_and(|(own, far)| own.ip() == far.ip());
        let Some(path) = self.paths.values().min_by_key(loops_back).cloned() else { return };
        self.record("traffic_class", path.traffic_class);
        if path.flow_label != 0 {
            self.record("flow_label", path.flow_label);
        }
        if self.config.mtu.is_none() && path.mtu < self.port.mtu {
            let note =
                format!("The MTU is the peer's {}, below this port's {}.", path.mtu, self.port.mtu);
            self.description.notes.push(note);
        }
        if self.config.rdma_cm {
            return;
        }
        self.record("pkey", format_args!("{:#06x}", path.pkey.1));
        self.record("service_level", path.service_level);
        if self.port.network == Network::InfiniBand {
            self.record("lid", self.port.lid);
        }
        let Some((mine, theirs)) = path.gids else { return };
        let gid = self.port.describe_gid(&mine);
        if self.config.gid_index.is_none() {
            self.description.notes.push(match self.port.network {
                Network::InfiniBand => {
                    format!("GID {gid} is used, as the path needs a global route header.")
                }
                _ => format!(
                    "GID {gid} best matches the peer's {} in family, scope and RoCE version.",
                    theirs.ip()
                ),
            });
        }
        self.record("gid", gid);
    }
}

/// Whether a device that can page these operations, for RC and for UD, can page all that are used.
fn can_page((rc, ud): (u32, u32), kind: ibv_qp_type, shared_receives: bool) -> bool {
    let send = Paging::IBV_ODP_SUPPORT_SEND.0;
    let receive = if shared_receives {
        Paging::IBV_ODP_SUPPORT_SRQ_RECV
    } else {
        Paging::IBV_ODP_SUPPORT_RECV
    };
    let all = send | receive.0 | Paging::IBV_ODP_SUPPORT_WRITE.0 | Paging::IBV_ODP_SUPPORT_READ.0;
    let (has, needs) = if kind == ibv_qp_type::IBV_QPT_RC { (rc, all) } else { (ud, send) };
    has & needs == needs
}

fn check_paging(device: &Device, kind: ibv_qp_type, config: &Config) -> Result<()> {
    if can_page(device.paging_capabilities(), kind, config.shared_receive_queue) {
        return Ok(());
    }
    Err(unsupported(format_args!("{} lacks on-demand paging", device.name()))
        .advise("Leave that option out"))
}

/// The queues' shape and the promised receive depth, for a device whose queues reach `deepest`
/// and which has `entries` completions for each queue pair. Only defaults shrink to fit.
fn size_queues(
    config: &Config,
    receives_per_send: usize,
    deepest: usize,
    entries: usize,
) -> (QueueOptions, usize) {
    let (usual, in_flight) = (QueueOptions::default(), config.in_flight.unwrap_or(0));
    let asked = config.batch.max(config.signal_every).unwrap_or(1);
    let wanted = usual.send_depth.max(2 * asked).max(in_flight.min(DEEPEST_DEFAULT));
    let send_depth = config.send_depth.unwrap_or(wanted.min(deepest).min(entries / 4).max(asked));
    let most = deepest.min(entries.saturating_sub(send_depth));
    let wanted = usual.receive_depth.min(most.saturating_sub(SPARE_RECEIVES));
    let fitting = wanted.max(in_flight.saturating_mul(receives_per_send)).min(most).max(1);
    let promised = config.receive_depth.unwrap_or(fitting);
    // Half a queue at most, so that one half can be refilled while the other is sent.
    let half = send_depth.div_ceil(2);
    let batch = config.batch.unwrap_or(usual.batch.min(half));
    let whole_batches = (usual.signal_every.min(half) / batch).max(1) * batch;
    let options = QueueOptions {
        send_depth,
        receive_depth: (promised + SPARE_RECEIVES).min(most).max(promised),
        batch,
        signal_every: config.signal_every.unwrap_or(whole_batches),
        inline: config.inline,
        classic_posting: config.classic_posting,
        ..usual
    };
    (options, promised)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(config: Config, entries: usize) -> [usize; 5] {
        let (options, promised) = size_queues(&config, 2, 16384, entries);
        [options.send_depth, options.batch, options.signal_every, promised, options.receive_depth]
    }

    #[test]
    fn paging_into_a_shared_queue_is_a_capability_of_its_own() {
        let rc = |has, shared| can_page((has, 0), ibv_qp_type::IBV_QPT_RC, shared);
        let without = !Paging::IBV_ODP_SUPPORT_SRQ_RECV.0;
        assert_eq!([rc(without, false), rc(without, true), rc(!0, true)], [true, false, true]);
    }

    #[test]
    fn defaults_follow_what_is_set_and_shrink_to_fit() {
        let default = Config::default;
        assert_eq!(shape(default(), 1 << 20), [128, 64, 64, 512, 528]);
        let holding = |messages| shape(Config { in_flight: Some(messages), ..default() }, 1 << 20);
        assert_eq!(holding(2000), [2000, 64, 64, 4000, 4016]);
        assert_eq!(holding(usize::MAX), [16384, 64, 64, 16384, 16384]);
        assert_eq!(shape(default(), 100), [25, 13, 13, 59, 75]);
        assert_eq!(shape(Config { batch: Some(24), ..default() }, 1 << 20)[..3], [128, 24, 48]);
        assert_eq!(shape(Config { batch: Some(200), ..default() }, 1 << 20)[..3], [400, 200, 200]);
        assert_eq!(shape(Config { send_depth: Some(1), ..default() }, 1 << 20)[..3], [1, 1, 1]);
        assert_eq!(shape(Config { receive_depth: Some(900), ..default() }, 100)[3..], [900, 900]);
    }
}

//! Creating a queue pair with the most that its provider grants.

use super::device::extended_verb;
use super::domain::refused;
use super::gpu::WithoutScatter;
use super::handle::{Handle, invalid, unsupported};
use super::post::{Batching, Poster};
use super::slots::{MAX_DEPTH, Role};
use super::{CompletionQueue, Device, ProtectionDomain, SharedReceiveQueue};
use crate::Result;
use fabbench_sys::verbs::{ibv_qp_create_send_ops_flags as Operations, *};
use std::ptr::null_mut;
use std::rc::Rc;

/// The shape of a queue pair.
#[derive(Clone, Debug)]
pub struct QueueOptions {
    /// The slots of the send queue.
    pub send_depth: usize,
    /// The slots of the receive queue.
    pub receive_depth: usize,
    /// The most requests in one call of the provider.
    pub batch: usize,
    /// A burst asks for a completion this often, and at its end.
    pub signal_every: usize,
    /// Messages up to this size are copied into the request. By default 220, or less
    /// where the device or its vendor has a lower limit.
    pub inline: Option<u32>,
    /// Posts through `ibv_post_send` even on ConnectX and soft-RoCE, where `ibv_wr_*` is used.
    pub classic_posting: bool,
    /// Fails a receive that a shorter message completes. Both ends need it: under `ibv_post_send`
    /// it also sends an empty message as one byte, which an empty receive then accepts.
    pub exact_lengths: bool,
    /// Comes back in each [`Completion`](super::Completion).
    pub tag: usize,
    /// Names the queue in errors.
    pub label: String,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self {
            send_depth: 128,
            receive_depth: 512,
            batch: 64,
            signal_every: 64,
            inline: None,
            classic_posting: false,
            exact_lengths: false,
            tag: 0,
            label: "a queue pair".into(),
        }
    }
}

impl QueueOptions {
    pub(super) fn depth(&self, role: Role) -> usize {
        if role == Role::Send { self.send_depth } else { self.receive_depth }
    }

    fn check(&self, device: &Device) -> Result<()> {
        let deepest = deepest_queue(device);
        for (name, value) in [
            ("send depth", self.send_depth),
            ("receive depth", self.receive_depth),
            ("batch", self.batch),
            ("signalling interval", self.signal_every),
        ] {
            if !(1..=deepest).contains(&value) {
                let device = device.name();
                return Err(unsupported(format_args!("a {name} of {value} is beyond {device}"))
                    .advise(format_args!("Use 1 to {deepest}")));
            }
        }
        Ok(())
    }
}

pub(super) fn deepest_queue(device: &Device) -> usize {
    MAX_DEPTH.min(device.attributes().max_qp_wr.max(0) as usize)
}

/// What a queue pair is made from.
pub(super) struct Parts<'a> {
    pub(super) kind: ibv_qp_type,
    pub(super) domain: &'a ProtectionDomain,
    pub(super) completions: &'a CompletionQueue,
    pub(super) shared: Option<&'a SharedReceiveQueue>,
    pub(super) options: &'a QueueOptions,
}

impl Parts<'_> {
    pub(super) fn create(&self) -> Result<(Handle<ibv_qp>, Poster)> {
        let (device, options) = (&self.domain.device, self.options);
        let mismatched = self.shared.is_some_and(|shared| {
            !Rc::ptr_eq(&shared.completions, &self.completions.handle)
                || shared.domain.raw() != self.domain.raw()
        });
        if mismatched || !device.is(&self.completions.device) {
            return Err(invalid("a queue pair's domain and queues must be made for each other"));
        }
        options.check(device)?;
        if self.domain.gpu().is_some() {
            super::config::refuse_any("GPU memory", &[("inline data", options.inline > Some(0))])?;
            return self.with_inline(0);
        }
        let Some(inline) = options.inline else { return self.with_most_inline() };
        self.with_inline(inline).or_else(|_| {
            let works = self.with_most_inline()?.1.batching.inline;
            let name = device.name();
            Err(unsupported(format_args!("{name} refuses an inline size of {inline}"))
                .advise(format_args!("It accepts {works}")))
        })
    }

    fn with_most_inline(&self) -> Result<(Handle<ibv_qp>, Poster)> {
        let mut sizes = self.domain.device.provider().inline_sizes();
        let first = self.with_inline(sizes.next().unwrap_or(0));
        sizes.fold(first, |made, less| made.or_else(|_| self.with_inline(less)))
    }

    fn with_inline(&self, inline: u32) -> Result<(Handle<ibv_qp>, Poster)> {
        let (device, options) = (&self.domain.device, self.options);
        let own_receives = u32::from(self.shared.is_none());
        let mut wanted = ibv_qp_init_attr {
            send_cq: self.completions.handle.raw(),
            recv_cq: self.completions.handle.raw(),
            srq: self.shared.map_or(null_mut(), |shared| shared.handle.raw()),
            cap: ibv_qp_cap {
                max_send_wr: options.send_depth as u32,
                max_recv_wr: options.receive_depth as u32 * own_receives,
                max_send_sge: 1,
                max_recv_sge: own_receives,
                max_inline_data: inline,
            },
            qp_type: self.kind,
            ..Default::default()
        };
        let signal_every = match device.provider().must_signal_every_request() {
            true => 1,
            false => options.signal_every.min(options.send_depth) as u64,
        };
        let batching = |granted: ibv_qp_cap| Batching {
            batch: options.batch.min(options.send_depth) as u64,
            signal_every,
            inline: inline.min(granted.max_inline_data),
        };
        let for_gpu = self.domain.gpu().map_or(Ok(None), |_| WithoutScatter::of(device))?;
        if let Some((handle, extended, granted)) = self.extended(&wanted, for_gpu) {
            return Ok((handle, Poster::extended(extended, batching(granted))));
        }
        let post_send = device.operation("ibv_post_send", |ops| ops.post_send)?;
        let asked = wanted.cap;
        // SAFETY: the domain and queues are live, and the new queue pair keeps them so.
        let handle = unsafe {
            self.own(match for_gpu {
                Some(mlx5) => mlx5.create(device, &mut self.with_domain(&wanted)),
                None => (device.verbs().ibv_create_qp)(self.domain.raw(), &mut wanted),
            })
        };
        let handle = handle.map_err(|error| {
            refused(device, format_args!("ibv_create_qp with {asked:?}"), error)
        })?;
        let poster = Poster::classic(handle.raw(), post_send, batching(wanted.cap));
        Ok((handle, poster))
    }

    /// A queue pair for `ibv_wr_*`, if the provider makes one that can be trusted.
    fn extended(
        &self,
        plain: &ibv_qp_init_attr,
        for_gpu: Option<WithoutScatter>,
    ) -> Option<(Handle<ibv_qp>, *mut ibv_qp_ex, ibv_qp_cap)> {
        let device = &self.domain.device;
        let wanted = !self.options.classic_posting && device.provider().builds_lists_of_requests();
        let create = extended_verb!(device, create_qp_ex).filter(|_| wanted)?;
        let extend = device.verbs().ibv_qp_to_qp_ex?;
        let mut wanted = self.with_domain(plain);
        wanted.comp_mask |= ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS.0;
        wanted.send_ops_flags = self.operations().0.into();
        // SAFETY: the domain and queues are live, and the new queue pair keeps them so.
        unsafe {
            let raw = match for_gpu {
                Some(mlx5) => mlx5.create(device, &mut wanted),
                None => create(device.raw(), &mut wanted),
            };
            let handle = self.own(raw).ok()?;
            let extended = extend(handle.raw());
            (!extended.is_null()).then_some((handle, extended, wanted.cap))
        }
    }

    fn with_domain(&self, plain: &ibv_qp_init_attr) -> ibv_qp_init_attr_ex {
        ibv_qp_init_attr_ex {
            send_cq: plain.send_cq,
            recv_cq: plain.recv_cq,
            srq: plain.srq,
            cap: plain.cap,
            qp_type: plain.qp_type,
            comp_mask: ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0,
            pd: self.domain.raw(),
            ..Default::default()
        }
    }

    fn operations(&self) -> Operations {
        let plain = Operations::IBV_QP_EX_WITH_SEND
            | Operations::IBV_QP_EX_WITH_RDMA_WRITE
            | Operations::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
            | Operations::IBV_QP_EX_WITH_RDMA_READ;
        let atomics = Operations::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
            | Operations::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP;
        match self.kind {
            ibv_qp_type::IBV_QPT_UD => Operations::IBV_QP_EX_WITH_SEND_WITH_IMM,
            _ if self.domain.device.has_atomics() => plain | atomics,
            _ => plain,
        }
    }

    /// # Safety
    /// `raw` must be null, or a new queue pair made from these parts.
    unsafe fn own(&self, raw: *mut ibv_qp) -> std::io::Result<Handle<ibv_qp>> {
        let shared = self.shared.map(|shared| shared.handle.clone());
        let parents = (shared, self.completions.handle.clone(), self.domain.clone());
        // SAFETY: the caller's promise.
        unsafe { Handle::new(raw, self.domain.device.verbs().ibv_destroy_qp, parents) }
    }
}

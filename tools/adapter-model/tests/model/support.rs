//! The thinnest wrapper over the verbs that lets a test break any rule. It frees nothing by itself.

use std::io::Error;
use std::ptr::{self, null_mut};
use std::time::{Duration, Instant};

use fabbench_model::Host;
pub use fabbench_sys::verbs::{
    ibv_event_type as Event, ibv_qp_attr_mask as Mask, ibv_qp_state as State,
    ibv_wc_status as Status, ibv_wr_opcode as Opcode, *,
};

pub const ALL_ACCESS: u32 = 0b1111;
pub const LOCAL_WRITE: u32 = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
pub const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;
pub const BUFFER: usize = 1 << 22;
const DEADLINE: Duration = Duration::from_secs(30);

/// Calls a function of the library.
macro_rules! call {
    ($verb:ident($($argument:expr),*)) => {{
        let verbs = $crate::support::Verbs::load().unwrap();
        $crate::support::Call::with(verbs.$verb, ($($argument,)*))
    }};
}
pub(crate) use call;

/// Lets [`call`] evaluate its arguments outside the `unsafe` block.
pub trait Call<Arguments, Output> {
    fn with(self, arguments: Arguments) -> Output;
}

macro_rules! callable {
    ($($name:ident: $type:ident),*) => {
        impl<$($type,)* R> Call<($($type,)*), R> for unsafe extern "C" fn($($type),*) -> R {
            fn with(self, ($($name,)*): ($($type,)*)) -> R {
                // SAFETY: the tests pass only live handles and valid structs, whatever rule they break.
                unsafe { self($($name),*) }
            }
        }
    };
}
callable!(a: A);
callable!(a: A, b: B);
callable!(a: A, b: B, c: C);
callable!(a: A, b: B, c: C, d: D);
callable!(a: A, b: B, c: C, d: D, e: E);

/// Reads through a pointer that the library returned.
#[track_caller]
pub fn at<'a, T>(pointer: *mut T) -> &'a T {
    // SAFETY: the tests use only objects that they have not destroyed.
    unsafe { pointer.as_ref() }
        .unwrap_or_else(|| panic!("creation failed: {}", Error::last_os_error()))
}

/// The `errno` of a creation that failed.
#[track_caller]
pub fn refusal<T>(pointer: *mut T) -> i32 {
    assert!(pointer.is_null());
    Error::last_os_error().raw_os_error().unwrap()
}

pub fn two_rails() -> Host {
    Host::new("a").rails(2)
}

/// Everything about one side that a test may want to get wrong.
#[derive(Clone, Copy)]
pub struct Setup {
    pub rail: usize,
    pub cq_entries: i32,
    pub shared_receives: bool,
    pub init: ibv_qp_init_attr,
    pub attr: ibv_qp_attr,
}

impl Setup {
    pub fn rc(rail: usize) -> Self {
        let cap = ibv_qp_cap {
            max_send_wr: 8,
            max_recv_wr: 8,
            max_send_sge: 2,
            max_recv_sge: 2,
            max_inline_data: 64,
        };
        let attr = ibv_qp_attr {
            port_num: 1,
            qp_access_flags: ALL_ACCESS,
            qkey: 7,
            path_mtu: ibv_mtu::IBV_MTU_4096,
            max_rd_atomic: 16,
            max_dest_rd_atomic: 16,
            min_rnr_timer: 12,
            timeout: 8,
            retry_cnt: 2,
            rnr_retry: 7,
            ah_attr: ibv_ah_attr { port_num: 1, ..Default::default() },
            ..Default::default()
        };
        let init = ibv_qp_init_attr { cap, qp_type: ibv_qp_type::IBV_QPT_RC, ..Default::default() };
        Self { rail, cq_entries: 64, shared_receives: false, init, attr }
    }

    pub fn ud(rail: usize) -> Self {
        Self::rc(rail).with(|setup| setup.init.qp_type = ibv_qp_type::IBV_QPT_UD)
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}

/// What one side tells the other.
#[derive(Clone, Copy)]
pub struct Peer {
    pub lid: u16,
    pub qp_num: u32,
    pub address: u64,
    pub rkey: u32,
}

pub struct Side {
    pub setup: Setup,
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub channel: *mut ibv_comp_channel,
    pub cq: *mut ibv_cq,
    pub qp: *mut ibv_qp,
    pub mr: *mut ibv_mr,
}

pub fn connected(a: Setup, b: Setup) -> (Side, Side) {
    let (mut a, mut b) = (Side::open(a), Side::open(b));
    a.connect(b.peer());
    b.connect(a.peer());
    (a, b)
}

/// Connects two sides through the GIDs in these slots.
pub fn connected_by_gids(a: Setup, b: Setup, slots: [u8; 2]) -> (Side, Side) {
    let (mut a, mut b) = (Side::open(a), Side::open(b));
    (a.setup.attr.ah_attr, b.setup.attr.ah_attr) =
        (b.address_of_gid(slots[1]), a.address_of_gid(slots[0]));
    [a.setup.attr.ah_attr.grh.sgid_index, b.setup.attr.ah_attr.grh.sgid_index] = slots;
    a.connect(b.peer());
    b.connect(a.peer());
    (a, b)
}

pub fn rc_pair() -> (Side, Side) {
    connected(Setup::rc(0), Setup::rc(1))
}

pub fn ud_pair() -> (Side, Side) {
    connected(Setup::ud(0), Setup::ud(1))
}

impl Side {
    pub fn open(mut setup: Setup) -> Self {
        let (list, name) =
            (call!(ibv_get_device_list(null_mut())), format!("model{}\0", setup.rail));
        let is_named = |device: &*mut ibv_device| {
            at(*device).name.map(|letter| letter as u8).starts_with(name.as_bytes())
        };
        let device = (0..).map(|index| *at(list.wrapping_add(index))).find(is_named).unwrap();
        let context = call!(ibv_open_device(device));
        let pd = call!(ibv_alloc_pd(context));
        // A host that moves no data has no channels, which leaves this null.
        let channel = call!(ibv_create_comp_channel(context));
        let cq = call!(ibv_create_cq(context, setup.cq_entries, null_mut(), channel, 0));
        if setup.shared_receives {
            let attr = ibv_srq_attr { max_wr: 8, max_sge: 1, srq_limit: 0 };
            setup.init.srq = call!(ibv_create_srq(
                pd,
                &mut ibv_srq_init_attr { attr, srq_context: null_mut() } as _
            ));
        }
        (setup.init.send_cq, setup.init.recv_cq) = (cq, cq);
        let qp = call!(ibv_create_qp(pd, &raw mut setup.init));
        let buffer = vec![0u64; BUFFER / 8].leak().as_mut_ptr();
        let mr = call!(ibv_reg_mr(pd, buffer.cast(), BUFFER, ALL_ACCESS as i32));
        Self { setup, context, pd, channel, cq, qp, mr }
    }

    /// Registers the same buffer again.
    pub fn register(&self, access: u32) -> *mut ibv_mr {
        let (register, start) =
            (Verbs::load().unwrap().ibv_reg_mr_iova2.unwrap(), at(self.mr).addr);
        register.with((self.pd, start, BUFFER, start as u64, access))
    }

    pub fn port(&self) -> ibv_port_attr {
        let mut port = ibv_port_attr::default();
        assert_eq!(call!(ibv_query_port(self.context, 1, &raw mut port)), 0);
        port
    }

    /// An address of this side's port, with a GRH.
    pub fn global_address(&self) -> ibv_ah_attr {
        self.address_of_gid(0)
    }

    /// An address of the GID in this slot, from the same slot of the sender's port.
    pub fn address_of_gid(&self, slot: u8) -> ibv_ah_attr {
        let mut address =
            ibv_ah_attr { dlid: self.port().lid, port_num: 1, is_global: 1, ..Default::default() };
        assert_eq!(
            call!(ibv_query_gid(self.context, 1, slot.into(), &raw mut address.grh.dgid)),
            0
        );
        address.grh.sgid_index = slot;
        address
    }

    pub fn peer(&self) -> Peer {
        let mr = at(self.mr);
        Peer {
            lid: self.port().lid,
            qp_num: at(self.qp).qp_num,
            address: mr.addr as u64,
            rkey: mr.rkey,
        }
    }

    /// The mask that the man page requires on the way to this state.
    pub fn mask(&self, state: State) -> u32 {
        let connected = self.setup.init.qp_type == ibv_qp_type::IBV_QPT_RC;
        let path =
            Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        let retries = Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY | Mask::IBV_QP_TIMEOUT;
        let further = match (state, connected) {
            (State::IBV_QPS_INIT, true) => {
                Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS
            }
            (State::IBV_QPS_INIT, false) => {
                Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY
            }
            (State::IBV_QPS_RTR, true) => {
                path | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER
            }
            (State::IBV_QPS_RTS, true) => {
                Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC | retries
            }
            (State::IBV_QPS_RTS, false) => Mask::IBV_QP_SQ_PSN,
            _ => Mask(0),
        };
        (further | Mask::IBV_QP_STATE).0
    }

    pub fn modify(&self, qp_state: State, mask: u32) -> i32 {
        call!(ibv_modify_qp(
            self.qp,
            &mut ibv_qp_attr { qp_state, ..self.setup.attr } as _,
            mask as i32
        ))
    }

    pub fn step(&self, state: State) -> i32 {
        self.modify(state, self.mask(state))
    }

    /// Goes from RESET towards RTS, and gives the step that was refused, with its `errno`.
    pub fn bring_up(&self) -> Option<(State, i32)> {
        let steps = [State::IBV_QPS_INIT, State::IBV_QPS_RTR, State::IBV_QPS_RTS];
        steps.into_iter().map(|state| (state, self.step(state))).find(|&(_, errno)| errno != 0)
    }

    #[track_caller]
    pub fn connect(&mut self, peer: Peer) {
        (self.setup.attr.ah_attr.dlid, self.setup.attr.dest_qp_num) = (peer.lid, peer.qp_num);
        assert_eq!(self.bring_up(), None);
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= BUFFER);
        // SAFETY: the range is inside the buffer, which is never freed.
        unsafe { ptr::copy(bytes.as_ptr(), at(self.mr).addr.cast::<u8>().add(offset), bytes.len()) }
    }

    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        assert!(offset + length <= BUFFER);
        // SAFETY: as for `write`. The read is volatile, since the adapter may be writing.
        (offset..offset + length)
            .map(|i| unsafe { at(self.mr).addr.cast::<u8>().add(i).read_volatile() })
            .collect()
    }

    pub fn sge(&self, offset: u64, length: u32) -> ibv_sge {
        ibv_sge { addr: at(self.mr).addr as u64 + offset, length, lkey: at(self.mr).lkey }
    }

    /// A signalled request for the start of both buffers.
    pub fn work(&self, opcode: Opcode, length: u32, peer: Peer) -> Work {
        let mut wr = ibv_send_wr {
            opcode,
            send_flags: ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        if self.setup.init.qp_type == ibv_qp_type::IBV_QPT_UD {
            let mut address = ibv_ah_attr { dlid: peer.lid, ..self.setup.attr.ah_attr };
            wr.wr.ud.ah = call!(ibv_create_ah(self.pd, &raw mut address));
            (wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey) = (peer.qp_num, self.setup.attr.qkey);
        } else if [Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, Opcode::IBV_WR_ATOMIC_CMP_AND_SWP]
            .contains(&opcode)
        {
            (wr.wr.atomic.remote_addr, wr.wr.atomic.rkey) = (peer.address, peer.rkey);
        } else {
            (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = (peer.address, peer.rkey);
        }
        Work { qp: self.qp, wr, list: Vec::from_iter((length > 0).then(|| self.sge(0, length))) }
    }

    /// Posts such a request and waits for its status.
    pub fn run(&self, opcode: Opcode, length: u32, peer: Peer) -> Status {
        self.work(opcode, length, peer).run()
    }

    pub fn receive(&self, length: u32) -> i32 {
        self.receive_into(0, &mut [self.sge(0, length)])
    }

    pub fn receive_into(&self, wr_id: u64, list: &mut [ibv_sge]) -> i32 {
        let mut wr = ibv_recv_wr {
            wr_id,
            next: null_mut(),
            sg_list: list.as_mut_ptr(),
            num_sge: list.len() as i32,
        };
        let (ops, srq, mut bad) = (at(self.context).ops, self.setup.init.srq, null_mut());
        if srq.is_null() {
            ops.post_recv.unwrap().with((self.qp, &raw mut wr, &raw mut bad))
        } else {
            ops.post_srq_recv.unwrap().with((srq, &raw mut wr, &raw mut bad))
        }
    }

    pub fn poll(&self) -> (i32, ibv_wc) {
        poll(self.cq)
    }

    pub fn wait(&self) -> ibv_wc {
        wait(self.cq)
    }

    pub fn arm(&self, solicited_only: bool) {
        assert_eq!(
            at(self.context).ops.req_notify_cq.unwrap().with((self.cq, solicited_only.into())),
            0
        );
    }

    /// Waits for a completion event, and leaves it unacknowledged.
    pub fn completion_event(&self) {
        assert!(readable(at(self.channel).fd, DEADLINE));
        let (mut cq, mut user) = (null_mut(), null_mut());
        assert_eq!(call!(ibv_get_cq_event(self.channel, &raw mut cq, &raw mut user)), 0);
        assert_eq!(cq, self.cq);
    }

    /// Waits for an asynchronous event, and acknowledges it.
    pub fn event(&self) -> Event {
        assert!(readable(at(self.context).async_fd, DEADLINE));
        let mut event = ibv_async_event::default();
        assert_eq!(call!(ibv_get_async_event(self.context, &raw mut event)), 0);
        call!(ibv_ack_async_event(&raw mut event));
        event.event_type
    }
}

pub fn readable(fd: i32, within: Duration) -> bool {
    let mut watched = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry, as the count says.
    unsafe { libc::poll(&raw mut watched, 1, within.as_millis() as i32) == 1 }
}

fn poll(cq: *mut ibv_cq) -> (i32, ibv_wc) {
    let mut wc = ibv_wc::default();
    (at(at(cq).context).ops.poll_cq.unwrap().with((cq, 1, &raw mut wc)), wc)
}

fn wait(cq: *mut ibv_cq) -> ibv_wc {
    let start = Instant::now();
    loop {
        if let (1, wc) = poll(cq) {
            return wc;
        }
        assert!(start.elapsed() < DEADLINE, "no completion");
    }
}

pub struct Work {
    qp: *mut ibv_qp,
    pub wr: ibv_send_wr,
    pub list: Vec<ibv_sge>,
}

impl Work {
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn unsignalled(self) -> Self {
        self.with(|work| work.wr.send_flags = 0)
    }

    pub fn post(&mut self) -> i32 {
        (self.wr.sg_list, self.wr.num_sge) = (self.list.as_mut_ptr(), self.list.len() as i32);
        let mut bad = null_mut();
        let errno = at(at(self.qp).context).ops.post_send.unwrap().with((
            self.qp,
            &raw mut self.wr,
            &raw mut bad,
        ));
        assert_eq!(bad, if errno == 0 { null_mut() } else { &raw mut self.wr });
        errno
    }

    #[track_caller]
    pub fn run(&mut self) -> Status {
        assert_eq!(self.post(), 0);
        wait(at(self.qp).send_cq).status
    }
}

pub const SEND: Opcode = Opcode::IBV_WR_SEND;
pub const WRITE: Opcode = Opcode::IBV_WR_RDMA_WRITE;
pub const READ: Opcode = Opcode::IBV_WR_RDMA_READ;
pub const FETCH_ADD: Opcode = Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD;
pub const SUCCESS: Status = Status::IBV_WC_SUCCESS;
pub const RETRY_EXCEEDED: Status = Status::IBV_WC_RETRY_EXC_ERR;

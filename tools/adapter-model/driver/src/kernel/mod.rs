//! The kernel driver: answers the commands that libibverbs sends to a device's file.

mod abi;
mod device;
mod ioctl;
mod memory;
mod queues;

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;

use fabbench_model_spec::Device;
use fabbench_sys::verbs::ibv_event_type;
pub use ioctl::ioctl;

use crate::adapter::{adapter, release};
use crate::events;
use crate::process::{Errno, UNSUPPORTED, configured};
use crate::shared::next_id;

/// An open device.
#[derive(Clone, Copy)]
struct Context {
    id: u32,
    device: &'static Device,
}

impl Context {
    fn with_id(id: u32) -> Self {
        Self { id, device: adapter().contexts[&id] }
    }
}

/// Opens the host's device with this index, and gives the new context's id.
pub fn open(number: usize) -> Result<u32, Errno> {
    let process = configured().inspect_err(|why| eprintln!("adapter model: {why}"));
    let device = process.ok().and_then(|process| process.host.devices.get(number));
    let (device, id) = (device.ok_or(Errno(libc::ENOENT))?, next_id()?);
    adapter().open(id, device)?;
    Ok(id)
}

/// Waits for an event. It is the address of the program's object, or a port, and then its type.
pub fn next_event(pipe: c_int) -> Result<[u64; 2], Errno> {
    loop {
        // SAFETY: the program is reading from the descriptor, so it is open.
        let (kind, object) = events::receive(unsafe { BorrowedFd::borrow_raw(pipe) })?;
        if kind == ibv_event_type::IBV_EVENT_PORT_ERR.0 {
            return Ok([object.into(), kind.into()]);
        } else if let Some(address) = adapter().hand_out_event(object) {
            return Ok([address, kind.into()]);
        }
    }
}

/// Carries out one command of the `write` interface.
///
/// # Safety
/// `command` is what libibverbs wrote, on behalf of libmlx5.
pub unsafe fn write(context: u32, command: *const c_void) -> Result<(), Errno> {
    let (context, header) = (Context::with_id(context), command.cast::<abi::Header>());
    // SAFETY: each command's number says what follows its header, and how large its reply is. The
    // addresses in it are those of libmlx5's objects and rings.
    unsafe {
        let (abi::Header { command, out_words, .. }, body) =
            (header.read_unaligned(), header.add(1));
        // In a command that has a reply, the arguments follow the reply's address.
        let arguments = body.cast::<u64>().add(usize::from(out_words > 0));
        let reply = Reply { address: body.cast(), bytes: usize::from(out_words) * 4 };
        macro_rules! arguments {
            () => {
                &std::ptr::read_unaligned(arguments.cast())
            };
        }
        let handle = || arguments.cast::<u32>().read_unaligned();
        match command {
            QUERY_DEVICE => reply.set(device::describe(context.device)),
            QUERY_PORT => reply.set(device::describe_port(context.device, arguments!())?),
            ALLOC_PD => reply.set(memory::create_domain()?),
            DEALLOC_PD => drop(release(handle(), "a protection domain")?),
            CREATE_AH => reply.set(memory::create_address(context, arguments!())?),
            DESTROY_AH => memory::destroy_address(handle())?,
            REG_MR => reply.set(memory::register(arguments!())?),
            DEREG_MR => memory::deregister(handle())?,
            CREATE_COMP_CHANNEL => reply.set(queues::create_channel()?),
            CREATE_CQ => reply.set(queues::create_completion_queue(context, arguments!())?),
            DESTROY_CQ => reply.set(queues::destroy_completion_queue(handle())?),
            CREATE_QP => reply.set(queues::create_pair(context, arguments!())?),
            QUERY_QP => reply.set(queues::query_pair(handle())?),
            MODIFY_QP => queues::modify_pair(arguments!())?,
            DESTROY_QP => reply.set(queues::destroy_pair(handle())?),
            CREATE_SRQ => reply.set(queues::create_shared_queue(context, arguments!())?),
            MODIFY_SRQ => queues::modify_shared_queue(arguments!())?,
            DESTROY_SRQ => reply.set(queues::destroy_shared_queue(handle())?),
            _ => return Err(UNSUPPORTED),
        }
    }
    Ok(())
}

const QUERY_DEVICE: u32 = 1;
const QUERY_PORT: u32 = 2;
const ALLOC_PD: u32 = 3;
const DEALLOC_PD: u32 = 4;
const CREATE_AH: u32 = 5;
const DESTROY_AH: u32 = 8;
const REG_MR: u32 = 9;
const DEREG_MR: u32 = 13;
const CREATE_COMP_CHANNEL: u32 = 17;
const CREATE_CQ: u32 = 18;
const DESTROY_CQ: u32 = 20;
const CREATE_QP: u32 = 24;
const QUERY_QP: u32 = 25;
const MODIFY_QP: u32 = 26;
const DESTROY_QP: u32 = 27;
const CREATE_SRQ: u32 = 32;
const MODIFY_SRQ: u32 = 33;
const DESTROY_SRQ: u32 = 35;

/// Where a command wants its reply.
struct Reply {
    /// Where the reply's address is.
    address: *const u64,
    bytes: usize,
}

impl Reply {
    /// Writes as much of `value` as fits, and zeros after it.
    ///
    /// # Safety
    /// The command has a reply.
    unsafe fn set<T>(&self, value: T) {
        // SAFETY: as the caller says.
        unsafe { self.set_all(&[value]) }
    }

    /// # Safety
    /// As for [`Reply::set`].
    unsafe fn set_all<T>(&self, values: &[T]) {
        // SAFETY: libibverbs gave the address and the size.
        unsafe {
            let place =
                std::ptr::with_exposed_provenance_mut::<u8>(self.address.read_unaligned() as usize);
            place.write_bytes(0, self.bytes);
            place.copy_from_nonoverlapping(
                values.as_ptr().cast(),
                size_of_val(values).min(self.bytes),
            );
        }
    }
}

//! The few methods of the `ioctl` interface that have no equal among the `write` commands.
//! For any other method, libibverbs falls back to `write`. The numbers are those of
//! `<rdma/ib_user_ioctl_cmds.h>` and `<rdma/mlx5_user_ioctl_cmds.h>`.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::slice;

use super::abi::{IoctlAttribute, IoctlHeader};
use super::{Context, Reply, device, memory};
use crate::dma::Span;
use crate::events;
use crate::process::{Errno, INVALID};
use crate::region::Region;
use crate::syscalls::File;

// Each is an object and a method.
const GET_CONTEXT: (u16, u16) = (0, 3);
const QUERY_GID_TABLE: (u16, u16) = (0, 5);
const QUERY_GID_ENTRY: (u16, u16) = (0, 6);
const REGISTER_DMA_BUF: (u16, u16) = (7, 4);
const OPEN_ASYNC_EVENTS: (u16, u16) = (0x10, 0);
const FIRMWARE_COMMAND: (u16, u16) = (0x1000, 0x1000);
const FIRMWARE_QUERY: (u16, u16) = (0x1001, 0x1003);

/// Without this, libibverbs drops the flag for relaxed ordering.
const OPTIONAL_ACCESS_FLAGS: u64 = 1;
/// The bit that promises ordered data, in the firmware's capabilities and in a queue pair's context.
const DEVICE_IN_ORDER_BIT: usize = 0xe2;
const PAIR_IN_ORDER_BIT: usize = 0x11a;

struct Attributes<'a>(&'a mut [IoctlAttribute]);

impl Attributes<'_> {
    fn get(&mut self, id: u16) -> Result<&mut IoctlAttribute, Errno> {
        self.0.iter_mut().find(|attribute| attribute.attr_id == id).ok_or(INVALID)
    }

    fn reply(&mut self, id: u16) -> Result<Reply, Errno> {
        let attribute = self.get(id)?;
        Ok(Reply { address: &raw const attribute.data, bytes: attribute.len.into() })
    }
}

/// A reply from the firmware in which only one bit is set.
fn only_bit(bit: usize) -> [u8; 64] {
    std::array::from_fn(|byte| if byte == bit / 8 { 0x80 >> (bit % 8) } else { 0 })
}

/// # Safety
/// `command` is what libibverbs passed to `ioctl`.
pub unsafe fn ioctl(context: u32, command: *mut c_void) -> Result<(), Errno> {
    let (Context { id, device }, header) =
        (Context::with_id(context), command.cast::<IoctlHeader>());
    // SAFETY: the attributes follow the header. The method says which of them are replies.
    unsafe {
        let IoctlHeader { object_id, method_id, num_attrs, .. } = *header;
        let mut attributes =
            Attributes(slice::from_raw_parts_mut(header.add(1).cast(), num_attrs.into()));
        match (object_id, method_id) {
            GET_CONTEXT => {
                let [vectors, core_support, driver_reply] = [0, 1, 0x1001];
                attributes.reply(vectors)?.set(1u32);
                attributes.reply(core_support)?.set(OPTIONAL_ACCESS_FLAGS);
                attributes.reply(driver_reply)?.set(device::describe_context(device));
            }
            OPEN_ASYNC_EVENTS => {
                attributes.get(0)?.data =
                    File::AsyncEvents(id).assign(events::create_pipe(id)?)? as u64;
            }
            QUERY_GID_ENTRY => {
                let [port, index, entry] = [0, 1, 3];
                let (port, index) = (attributes.get(port)?.data, attributes.get(index)?.data);
                attributes.reply(entry)?.set(device::gid_entry(
                    device,
                    port as u8,
                    index as usize,
                )?);
            }
            QUERY_GID_TABLE => {
                let [entries, count] = [2, 3];
                let (table, reply) = (device::gid_entries(device), attributes.reply(entries)?);
                if size_of_val(&table[..]) > reply.bytes {
                    return Err(INVALID);
                }
                reply.set_all(&table);
                attributes.reply(count)?.set(table.len() as u64);
            }
            REGISTER_DMA_BUF if device.dma_buf => {
                let mut value = |id| attributes.get(id).map(|attribute| attribute.data);
                let (domain, memory) =
                    (value(1)? as u32, Span { address: value(2)?, length: value(3)? });
                let (iova, file, access) = (value(4)?, value(5)? as i32, value(6)? as u32);
                if file < 0 {
                    return Err(Errno(libc::EBADF));
                }
                let region = Region { domain, memory, iova, access, gpu_wire: None };
                let [handle, local_key, remote_key] =
                    memory::register_dma_buf(region, BorrowedFd::borrow_raw(file))?;
                attributes.get(0)?.data = handle.into();
                attributes.reply(7)?.set(local_key);
                attributes.reply(8)?.set(remote_key);
            }
            FIRMWARE_COMMAND if device.writes_in_order => {
                attributes.reply(0x1001)?.set(only_bit(DEVICE_IN_ORDER_BIT))
            }
            FIRMWARE_QUERY if device.writes_in_order => {
                attributes.reply(0x1002)?.set(only_bit(PAIR_IN_ORDER_BIT))
            }
            _ => return Err(Errno(libc::EPROTONOSUPPORT)),
        }
    }
    Ok(())
}

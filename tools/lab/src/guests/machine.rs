//! One QEMU process.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::{Driver, Kernel};
use crate::locked;
use crate::process::{Tethered, poll, read_log};

pub(super) const QEMU: &str = "/usr/bin/qemu-system-x86_64";
/// The fabric and the management network.
const NETWORKS: [usize; 2] = [0, 1];

/// Where one guest stands among the others.
pub(super) struct Spec<'a> {
    pub(super) name: &'a str,
    /// From 1; the last byte of its addresses.
    pub(super) number: usize,
    pub(super) guests: usize,
    pub(super) kernel: Kernel,
    pub(super) driver: Driver,
    pub(super) cpus: usize,
    pub(super) scratch: &'a Path,
    pub(super) out: &'a Path,
}

impl Spec<'_> {
    fn arguments(&self) -> Result<Vec<String>> {
        let Self { name, number, driver, cpus, .. } = self;
        let kernel = self.kernel.fetch()?;
        // Unless there is room for a second CPU, QEMU makes no barrier of a locked instruction.
        // Virtio needs those against QEMU's own thread, or a queue may miss a wake-up.
        let options = format!(
            "-nodefaults -display none -no-reboot -accel tcg -cpu max -smp {cpus},maxcpus=2 -m 2048 \
             -serial file:{name}.console -chardev stdio,id=jobs,signal=off \
             -device virtio-serial-pci -device virtserialport,chardev=jobs,nr=1 {}",
            NETWORKS.map(|network| self.network(network)).join(" ")
        );
        // On a busy machine the clock watchdog gives up the TSC and patches the scheduler's code.
        // QEMU before 8.1 may then run the half-patched code on the other CPU, which panics.
        let boot = format!(
            "console=ttyS0 quiet panic=-1 mitigations=off net.ifnames=0 no_timer_check \
             tsc=nowatchdog nr_cpus={cpus} cryptomgr.notests lab_name={name} lab_number={number} \
             lab_driver={driver}"
        );
        let read_only = "readonly=on,multidevs=remap";
        let with_spaces = [
            ("-kernel", kernel.join("vmlinuz").display().to_string()),
            ("-initrd", kernel.join("initrd").display().to_string()),
            ("-append", boot),
            ("-virtfs", share("system", Path::new("/"), read_only)),
            ("-virtfs", share("live", Path::new("/"), read_only)),
            ("-virtfs", share("lab", self.scratch, "multidevs=remap")),
            ("-virtfs", share("out", self.out, "multidevs=remap")),
        ];
        let pairs = with_spaces.into_iter().flat_map(|(flag, value)| [flag.to_owned(), value]);
        Ok(options.split_whitespace().map(str::to_owned).chain(pairs).collect())
    }

    /// The first guest's QEMU holds each network's hub; the others reach it by a Unix socket.
    fn network(&self, network: usize) -> String {
        let cable = |guest: usize, id: &str, server: &str| {
            let path = socket(network, guest);
            format!("-netdev stream,id={id},server={server},addr.type=unix,addr.path={path}")
        };
        let hub_port = |guest| {
            let id = format!("cable{network}-{guest}");
            let cable = cable(guest, &id, "on");
            format!(" {cable} -netdev hubport,id=port-{id},hubid={network},netdev={id}")
        };
        let backend = match (self.guests, self.number) {
            (1, _) => return String::new(),
            (guests, 1) => {
                let ports: String = (2..=guests).map(hub_port).collect();
                format!("-netdev hubport,id=net{network},hubid={network}{ports}")
            }
            (_, number) => cable(number, &format!("net{network}"), "off"),
        };
        let mac = format!("52:54:00:00:{network:02x}:{:02x}", self.number);
        // With event indexes, one missed wake-up would silence the link for good.
        let card = "virtio-net-pci,event_idx=off,romfile=";
        format!("{backend} -device {card},netdev=net{network},mac={mac}")
    }
}

fn socket(network: usize, guest: usize) -> String {
    format!("net{network}-{guest}.socket")
}

fn share(tag: &str, path: &Path, options: &str) -> String {
    let path = path.display().to_string().replace(',', ",,");
    format!("local,path={path},mount_tag={tag},security_model=none,{options}")
}

pub(super) struct Machine {
    pub(super) name: String,
    scratch: PathBuf,
    qemu: Mutex<Tethered>,
}

impl Machine {
    /// Starts QEMU, and returns once later guests can plug into it.
    pub(super) fn start(spec: &Spec, deadline: Duration) -> Result<Self> {
        let arguments = spec.arguments()?;
        let log = File::create(spec.scratch.join(format!("{}.qemu", spec.name)))?;
        let qemu = Tethered::spawn(QEMU, |qemu| {
            qemu.args(arguments).current_dir(spec.scratch);
            qemu.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(log)
        })?;
        let machine =
            Self { name: spec.name.to_owned(), scratch: spec.scratch.into(), qemu: qemu.into() };
        if spec.number == 1 {
            for guest in 2..=spec.guests {
                for network in NETWORKS {
                    machine.await_file(&socket(network, guest), deadline)?;
                }
            }
        }
        Ok(machine)
    }

    pub(super) fn await_boot(&self, deadline: Duration) -> Result<()> {
        self.await_file(&format!("{}.ready", self.name), deadline)
    }

    fn await_file(&self, file: &str, deadline: Duration) -> Result<()> {
        let path = self.scratch.join(file);
        self.await_answer(deadline, || path.exists().then_some(()))?.with_context(|| {
            format!("guest {} did not boot within {deadline:?}\n{}", self.name, self.console())
        })
    }

    /// Asks `probe` until it answers or the deadline passes, failing at once if the guest dies.
    pub(super) fn await_answer<T>(
        &self,
        deadline: Duration,
        probe: impl Fn() -> Option<T>,
    ) -> Result<Option<T>> {
        poll(deadline, || match (probe(), locked(&self.qemu).child.try_wait()?) {
            (None, Some(status)) => {
                bail!("guest {} stopped ({status})\n{}", self.name, self.console())
            }
            (answer, _) => Ok(answer),
        })
    }

    /// Sends one line to the guest's agent.
    pub(super) fn tell(&self, line: &str) -> Result<()> {
        let mut qemu = locked(&self.qemu);
        let port = qemu.child.stdin.as_mut().context("QEMU has no standard input")?;
        let sent = port.write_all(format!("{line}\n").as_bytes());
        sent.with_context(|| format!("guest {} has stopped\n{}", self.name, self.console()))
    }

    pub(super) fn console(&self) -> String {
        let log = |kind| read_log(self.scratch.join(format!("{}.{kind}", self.name)));
        format!("--- console of {}\n{}{}{}", self.name, log("qemu"), log("console"), log("sshd"))
    }
}

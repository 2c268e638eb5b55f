use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use fabbench_mockhost::Tree;
use fabbench_model_spec::{
    CUT_FILE, EVENTS_FILE, FABRIC_VARIABLE, Gid, GidType, HOST_VARIABLE, Host, LinkLayer, Port,
};
use shell_words::quote;
use tempfile::TempDir;

use crate::{Report, tree};

const LIBRARY_LINK: &str = "driver.so";
/// Where a host with GPUs has its stand-ins for NVIDIA's libraries.
const GPU_LIBRARIES: &str = "opt/gpu";

/// One of the model's shared libraries, which Cargo builds with this crate, in the running program's profile.
fn library(name: &str) -> PathBuf {
    let program = env::current_exe().expect("the running program has a path");
    let file = format!("deps/libfabbench_model_{name}.so");
    let mut places = program.ancestors().map(|folder| folder.join(&file));
    places.find(|place| place.exists()).expect("the program runs from Cargo's target folder")
}

/// Hosts and their networks, in a temporary folder that goes when this is dropped. A test that is killed leaves it.
#[derive(Debug)]
pub struct Fabric {
    folder: TempDir,
    nodes: Vec<Node>,
    /// Each network's name, and how many ports it has.
    networks: Vec<(String, u16)>,
}

/// A host that has joined a [`Fabric`].
#[derive(Clone, Debug)]
pub struct Node {
    /// The host, with its addresses assigned. Change a clone's faults to give them to one process alone.
    pub host: Host,
    fabric: PathBuf,
}

impl Default for Fabric {
    fn default() -> Self {
        Self::new()
    }
}

impl Fabric {
    /// A fabric with no hosts.
    pub fn new() -> Self {
        Self::new_in(&env::temp_dir())
    }

    /// A fabric whose folder is in `parent`. For timings, choose one in memory, such as `/dev/shm`.
    pub fn new_in(parent: &Path) -> Self {
        let folder =
            TempDir::with_prefix_in("fabbench-model-", parent).expect("a temporary folder");
        // LD_PRELOAD cannot hold a path with a space, which Cargo's target folder may have.
        symlink(library("driver"), folder.path().join(LIBRARY_LINK))
            .expect("a link to the library");
        fs::write(folder.path().join(EVENTS_FILE), "").expect("an empty event file");
        Self { folder, nodes: Vec::new(), networks: Vec::new() }
    }

    /// Gives the host's ports the next addresses in their networks, and writes its made-up file tree.
    pub fn add(&mut self, mut host: Host) -> Node {
        assert!(
            self.nodes.iter().all(|node| node.host.name != host.name),
            "two hosts named {}",
            host.name
        );
        host.ports_mut().for_each(|port| self.assign_addresses(port));
        let root = self.folder.path().join("hosts").join(&host.name);
        host.root = Some(root.clone());
        tree::write(&root, &host);
        if !host.gpus.is_empty() {
            for (name, file) in [("cuda", "libcuda.so.1"), ("nccl", "libnccl.so.2")] {
                let link = Tree(root.clone()).place(&format!("{GPU_LIBRARIES}/{file}"));
                symlink(library(name), link).expect("a link to the library");
            }
        }
        let node = Node { host, fabric: self.folder.path().to_owned() };
        self.nodes.push(node.clone());
        node
    }

    fn assign_addresses(&mut self, port: &mut Port) {
        let known = self.networks.iter().position(|(name, _)| *name == port.network);
        let network = known.unwrap_or_else(|| {
            self.networks.push((port.network.clone(), 0));
            self.networks.len() - 1
        });
        self.networks[network].1 += 1;
        let number = self.networks[network].1;
        port.id = (network as u32) << 16 | u32::from(number);
        port.lid = if port.link_layer == LinkLayer::Infiniband { number } else { 0 };
        if port.gids.is_empty() {
            port.gids = usual_gids(port);
        }
    }

    /// A stand-in for ssh, for `--ssh`. Given `HOST COMMAND`, it runs the command on this machine
    /// with [`Node::env`] of any host added so far.
    pub fn ssh(&self) -> String {
        let mut script = String::from("#!/bin/sh\ncase $1 in\n");
        for node in &self.nodes {
            let exports =
                node.env().into_iter().map(|(name, value)| format!(" {name}={}", quote(&value)));
            script +=
                &format!("{}) export{} ;;\n", quote(&node.host.name), exports.collect::<String>());
        }
        script += "*) echo \"ssh: Could not resolve hostname $1\" >&2; exit 255 ;;\nesac\n";
        script += "shift\nexec sh -c \"$*\"\n";
        let path = self.folder.path().join("ssh");
        fs::write(&path, script).expect("the ssh script");
        // Run directly, the script is "busy" while another test's child has inherited it open.
        shell_words::join(["sh", &path.to_string_lossy()])
    }

    /// Sets off [`Fault::LostOnceCut`](crate::Fault::LostOnceCut) on the hosts that have it.
    pub fn cut(&self) {
        fs::write(self.folder.path().join(CUT_FILE), "").expect("an empty file");
    }

    /// What has happened so far, in every process.
    pub fn report(&self) -> Report {
        Report::read(&self.folder.path().join(EVENTS_FILE))
    }
}

/// On RoCE, the empty slots between the addresses are what a changed IP address leaves behind.
fn usual_gids(port: &Port) -> Vec<Option<Gid>> {
    let link_local = Ipv6Addr::from(0xfe80 << 112 | u128::from(port.guid()));
    let ipv4 = Ipv4Addr::from(10 << 24 | port.id).to_ipv6_mapped();
    let both = |address| [GidType::RoceV1, GidType::RoceV2].map(|kind| Some(Gid { address, kind }));
    match port.link_layer {
        LinkLayer::Infiniband => {
            vec![Some(Gid { address: link_local, kind: GidType::Infiniband }), None]
        }
        LinkLayer::Ethernet => [both(link_local), [None; 2], both(ipv4), [None; 2]].concat(),
    }
}

impl Node {
    /// The environment in which libibverbs finds this host's devices, and fabbench reads [`Node::root`].
    pub fn env(&self) -> Vec<(&'static str, String)> {
        let text = |path: &Path| path.display().to_string();
        let mut variables = vec![
            ("LD_PRELOAD", text(&self.fabric.join(LIBRARY_LINK))),
            ("SYSFS_PATH", text(&self.root().join("sys"))),
            (FABRIC_VARIABLE, text(&self.fabric)),
            (HOST_VARIABLE, serde_json::to_string(&self.host).expect("a host is plain data")),
            ("FABBENCH_ROOT", text(self.root())),
        ];
        if !self.host.gpus.is_empty() {
            let own = self.root().join(GPU_LIBRARIES);
            let rest = env::var("LD_LIBRARY_PATH").map_or(String::new(), |rest| format!(":{rest}"));
            variables.push(("LD_LIBRARY_PATH", text(&own) + &rest));
        }
        variables
    }

    /// The folder that holds this host's made-up `sys`, `dev` and `proc`.
    pub fn root(&self) -> &Path {
        self.host.root.as_deref().expect("set when the host was added")
    }
}

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use fabbench_model_spec::{CUT_FILE, EVENTS_FILE, FABRIC_VARIABLE, HOST_VARIABLE, Host};
use shell_words::quote;
use tempfile::TempDir;

use crate::{Report, tree};

const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

/// The model's shared library, which Cargo builds with this crate, in the running program's profile.
fn library() -> PathBuf {
    let program = env::current_exe().expect("the running program has a path");
    let mut places =
        program.ancestors().map(|folder| folder.join("deps/libfabbench_model_ibverbs.so"));
    places.find(|place| place.exists()).expect("the program runs from Cargo's target folder")
}

/// One subnet, in a temporary folder that goes when this is dropped. A test that is killed leaves it.
#[derive(Debug)]
pub struct Fabric {
    folder: TempDir,
    nodes: Vec<Node>,
    last_lid: u16,
}

/// A host that has joined a [`Fabric`].
#[derive(Clone, Debug)]
pub struct Node {
    /// The host, with its LIDs assigned. Change a clone's faults to give them to one process alone.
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
        let folder = TempDir::with_prefix("fabbench-model-").expect("a temporary folder");
        fs::create_dir(folder.path().join("lib")).expect("a folder for the library");
        symlink(library(), folder.path().join("lib/libibverbs.so.1"))
            .expect("a link to the library");
        fs::write(folder.path().join(EVENTS_FILE), "").expect("an empty event file");
        Self { folder, nodes: Vec::new(), last_lid: 0 }
    }

    /// Gives the host's ports the next LIDs, counting from 1, and writes its made-up file tree.
    pub fn add(&mut self, mut host: Host) -> Node {
        assert!(
            self.nodes.iter().all(|node| node.host.name != host.name),
            "two hosts named {}",
            host.name
        );
        for port in host.ports_mut() {
            self.last_lid += 1;
            port.lid = self.last_lid;
        }
        let root = self.folder.path().join("hosts").join(&host.name);
        host.root = Some(root.clone());
        tree::write(&root, &host);
        let node = Node { host, fabric: self.folder.path().to_owned() };
        self.nodes.push(node.clone());
        node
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

impl Node {
    /// The environment for a program that loads `libibverbs.so.1` at run time, with `FABBENCH_ROOT`
    /// set to [`Node::root`].
    pub fn env(&self) -> Vec<(&'static str, String)> {
        let inherited = env::var(SEARCH_PATH).map(|path| format!(":{path}")).unwrap_or_default();
        self.env_with(SEARCH_PATH, format!("{}/lib{inherited}", self.fabric.display()))
    }

    /// The environment for a program that is linked to libibverbs, such as perftest.
    pub fn preload_env(&self) -> Vec<(&'static str, String)> {
        self.env_with("LD_PRELOAD", format!("{}/lib/libibverbs.so.1", self.fabric.display()))
    }

    /// The folder that holds this host's made-up `sys`, `dev` and `proc`.
    pub fn root(&self) -> &Path {
        self.host.root.as_deref().expect("set when the host was added")
    }

    fn env_with(
        &self,
        loader_variable: &'static str,
        value: String,
    ) -> Vec<(&'static str, String)> {
        vec![
            (loader_variable, value),
            (FABRIC_VARIABLE, self.fabric.display().to_string()),
            (HOST_VARIABLE, serde_json::to_string(&self.host).expect("a host is plain data")),
            ("FABBENCH_ROOT", self.root().display().to_string()),
        ]
    }
}

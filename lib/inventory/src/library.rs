//! Installed fabric libraries, found where the dynamic loader looks but never loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::folder::{Folder, field};

/// A user-space library that programs reach a fabric through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stack {
    /// Verbs, from rdma-core.
    #[serde(rename = "libibverbs")]
    Verbs,
    /// The connection manager, from rdma-core.
    #[serde(rename = "librdmacm")]
    Rdmacm,
    /// Omni-Path's own interface.
    #[serde(rename = "libpsm2")]
    Psm2,
    /// TrueScale's own interface.
    #[serde(rename = "psm")]
    Psm,
    /// The OpenFabrics interfaces.
    #[serde(rename = "libfabric")]
    Libfabric,
    /// Unified Communication X.
    #[serde(rename = "ucx")]
    Ucx,
    /// uDAPL, which older Intel MPI uses.
    #[serde(rename = "dapl")]
    Dapl,
}

impl Stack {
    /// Every stack, from the bottom up.
    pub const ALL: [Self; 7] =
        [Self::Verbs, Self::Rdmacm, Self::Psm2, Self::Psm, Self::Libfabric, Self::Ucx, Self::Dapl];

    /// Its name, its file, its RHEL package and its Debian package.
    fn names(self) -> [&'static str; 4] {
        match self {
            Self::Verbs => ["libibverbs", "libibverbs.so.1", "libibverbs", "libibverbs1"],
            Self::Rdmacm => ["librdmacm", "librdmacm.so.1", "librdmacm", "librdmacm1"],
            Self::Psm2 => ["libpsm2", "libpsm2.so.2", "libpsm2", "libpsm2-2"],
            Self::Psm => ["PSM", "libpsm_infinipath.so.1", "infinipath-psm", "libpsm-infinipath1"],
            Self::Libfabric => ["libfabric", "libfabric.so.1", "libfabric", "libfabric1"],
            Self::Ucx => ["UCX", "libucp.so.0", "ucx ucx-ib", "libucx0"],
            Self::Dapl => ["DAPL", "libdat2.so.2", "dapl", "libdapl2"],
        }
    }

    /// The file name that programs load it by.
    pub fn soname(self) -> &'static str {
        self.names()[1]
    }

    /// How to install it, for both families of distributions.
    pub fn install_hint(self) -> String {
        install_hint(self.names()[2], self.names()[3])
    }
}

pub(crate) fn install_hint(rhel: &str, debian: &str) -> String {
    format!("`dnf install {rhel}` (RHEL, Rocky) or `apt install {debian}` (Debian, Ubuntu)")
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.names()[0])
    }
}

/// An installed library.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Library {
    /// Where the loader finds it.
    pub path: String,
    /// The numbers that end the real file's name. For most libraries this is not the release.
    pub file_version: Option<String>,
    /// The version of the package that installed it, where dpkg or a sosreport tells.
    pub package_version: Option<String>,
    /// The file's size, which tells apart builds that share a name.
    pub bytes: u64,
}

impl Library {
    fn read(root: &Folder, folder: &str, file: &str, stack: Stack) -> Option<Self> {
        let path = format!("{}/{file}", folder.trim_end_matches('/'));
        let real = follow(root, &path)?;
        let stem = stack.soname().trim_end_matches(|c: char| c.is_ascii_digit());
        Some(Self {
            file_version: real.name()?.strip_prefix(stem).map(str::to_owned),
            package_version: None,
            bytes: real.path().metadata().ok().filter(|file| file.is_file())?.len(),
            path,
        })
    }

    /// The best version known, for people to read.
    pub fn version(&self) -> &str {
        self.package_version.as_deref().or(self.file_version.as_deref()).unwrap_or("unknown")
    }
}

/// Follows links to a file, keeping absolute ones (Debian's alternatives) under the root.
fn follow(root: &Folder, path: &str) -> Option<Folder> {
    let mut file = root.at(path);
    for _ in 0..8 {
        let Ok(target) = file.path().read_link() else { return Some(file) };
        let from =
            if target.is_absolute() { root.clone() } else { Folder::new(file.path().parent()?) };
        file = from.at(target.to_str()?);
    }
    None
}

/// Installed libraries and their plug-ins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Software {
    /// Whether any library folder could be read. If not, what is installed is unknown.
    pub visible: bool,
    /// The rdma-core release, such as `44.0`.
    pub rdma_core: Option<String>,
    /// The libraries found.
    pub libraries: BTreeMap<Stack, Library>,
    /// libibverbs providers, such as `mlx5`.
    pub verbs_providers: BTreeSet<String>,
    /// libfabric providers in files of their own. Built-in ones show only once it is loaded.
    pub libfabric_plugins: BTreeSet<String>,
    /// The entries of `FI_PROVIDER_PATH` that are not folders.
    pub missing_provider_paths: BTreeSet<String>,
    /// UCX transport modules, such as `ib`.
    pub ucx_modules: BTreeSet<String>,
}

const SYSTEM_FOLDERS: [&str; 8] = [
    "/usr/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/lib64",
    "/lib/x86_64-linux-gnu",
    "/lib/aarch64-linux-gnu",
    "/usr/lib",
    "/lib",
];

impl Software {
    pub(crate) fn read(root: &Folder, variables: &BTreeMap<String, String>) -> Self {
        let paths = |name| variables.get(name).into_iter().flat_map(|list| list.split(':'));
        let mut folders: Vec<String> = paths("LD_LIBRARY_PATH").map(str::to_owned).collect();
        folders.extend(configured_folders(root));
        folders.extend(SYSTEM_FOLDERS.map(str::to_owned));
        folders.retain(|folder| !folder.is_empty() && root.at(folder).path().is_dir());

        let mut libraries = find_libraries(root, &folders);
        add_package_versions(root, &mut libraries);
        let beside =
            |subfolder: &'static str| folders.iter().map(move |f| root.at(f).at(subfolder));
        let provider_paths = || paths("FI_PROVIDER_PATH").filter(|path| path.starts_with('/'));
        let mut verbs_providers = plugins(beside("libibverbs"), "lib", "-rdmav");
        if verbs_providers.is_empty() && libraries.contains_key(&Stack::Verbs) {
            // Before rdma-core, providers lay among all the other libraries.
            verbs_providers = plugins(beside(""), "lib", "-rdmav");
        }
        Self {
            visible: !folders.is_empty(),
            rdma_core: libraries.get(&Stack::Verbs).and_then(rdma_core_release),
            verbs_providers,
            libfabric_plugins: plugins(
                beside("libfabric").chain(provider_paths().map(|path| root.at(path))),
                "lib",
                "-fi.so",
            ),
            missing_provider_paths: provider_paths()
                .filter(|path| !root.at(path).is_listable())
                .map(str::to_owned)
                .collect(),
            ucx_modules: plugins(beside("ucx"), "libuct_", ".so"),
            libraries,
        }
    }

    /// Whether the library is installed; `None` if the library folders cannot be read.
    pub fn has(&self, stack: Stack) -> Option<bool> {
        self.visible.then(|| self.libraries.contains_key(&stack))
    }
}

fn configured_folders(root: &Folder) -> Vec<String> {
    let mut files: Vec<_> = root.at("etc/ld.so.conf.d").names().collect();
    files.retain(|name| name.ends_with(".conf"));
    files.sort();
    let files = files.iter().map(|name| format!("etc/ld.so.conf.d/{name}"));
    let texts: Vec<_> =
        files.chain(["etc/ld.so.conf".into()]).flat_map(|f| root.text(&f)).collect();
    let lines = texts.iter().flat_map(|text| text.lines()).map(str::trim);
    let is_32_bit = |line: &str| line.contains("i386") || line.ends_with("32");
    lines.filter(|line| line.starts_with('/') && !is_32_bit(line)).map(str::to_owned).collect()
}

fn find_libraries(root: &Folder, folders: &[String]) -> BTreeMap<Stack, Library> {
    let find = |stack: Stack| {
        let found = folders.iter().find_map(|f| Library::read(root, f, stack.soname(), stack));
        Some((stack, found?))
    };
    Stack::ALL.into_iter().filter_map(find).collect()
}

/// rdma-core names the file `libibverbs.so.1.<ABI>.<release>`.
fn rdma_core_release(verbs: &Library) -> Option<String> {
    let release = verbs.file_version.as_ref()?.splitn(3, '.').nth(2)?;
    (release != "0").then(|| release.to_owned())
}

fn plugins(folders: impl Iterator<Item = Folder>, prefix: &str, suffix: &str) -> BTreeSet<String> {
    let name = |file: String| Some(file.strip_prefix(prefix)?.split_once(suffix)?.0.to_owned());
    folders.flat_map(|folder| folder.names()).filter_map(name).collect()
}

fn add_package_versions(root: &Folder, libraries: &mut BTreeMap<Stack, Library>) {
    let is_packaged = |library: &Library| {
        library.path.rsplit_once('/').is_some_and(|(folder, _)| SYSTEM_FOLDERS.contains(&folder))
    };
    let mut packaged: Vec<_> = libraries.iter_mut().filter(|(_, l)| is_packaged(l)).collect();
    if packaged.is_empty() {
        return;
    }
    let dpkg = root.bytes("var/lib/dpkg/status", 32 << 20).unwrap_or_default();
    let dpkg = dpkg_entries(&dpkg);
    let rpms = root.head("installed-rpms", 4 << 20).unwrap_or_default();
    for (stack, library) in &mut packaged {
        let [_, _, rhel, debian] = stack.names();
        library.package_version = dpkg_version(&dpkg, debian).or_else(|| rpm_version(&rpms, rhel));
    }
}

/// Where each package's entry starts in dpkg's database, by name. One pass, as it can be megabytes.
fn dpkg_entries(status: &[u8]) -> Vec<(&[u8], &[u8])> {
    const START: &[u8] = b"Package: ";
    let entry = |at: usize| {
        let entry = &status[at + START.len()..];
        let name = &entry[..memchr::memchr(b'\n', entry)?];
        // Debian 13 and Ubuntu 24.04 add `t64` to some names.
        Some((name.strip_suffix(b"t64").unwrap_or(name), entry))
    };
    memchr::memmem::find_iter(status, START).filter_map(entry).collect()
}

fn dpkg_version(entries: &[(&[u8], &[u8])], package: &str) -> Option<String> {
    let (_, entry) = entries.iter().find(|(name, _)| *name == package.as_bytes())?;
    let entry = &entry[..memchr::memmem::find(entry, b"\n\n").unwrap_or(entry.len())];
    field(str::from_utf8(entry).ok()?, "Version", ':').map(str::to_owned)
}

/// Reads a sosreport's lines, such as `libfabric-1.18.0-1.el9.x86_64   Mon Jan ...`.
fn rpm_version(list: &str, packages: &str) -> Option<String> {
    let package = packages.split(' ').next()?;
    list.lines().find_map(|line| {
        let rest = line.split(' ').next()?.strip_prefix(package)?.strip_prefix('-')?;
        let (version, _architecture) = rest.rsplit_once('.')?;
        version.starts_with(|c: char| c.is_ascii_digit()).then(|| version.to_owned())
    })
}

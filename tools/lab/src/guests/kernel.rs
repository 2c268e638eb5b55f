//! Debian's kernels, unpacked into a cache and never installed.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result};

use crate::process::{STEP, check, poll};

const INIT: &str = include_str!("../../scripts/initrd.sh");
const BUILD_SIW: &str = include_str!("../../scripts/build-siw.sh");
const MODULES: &str = "virtio_pci virtio_net virtio_console 9pnet_virtio 9p crc32_generic \
                       crc32c_generic libcrc32c rdma_rxe rdma_ucm ib_uverbs dummy sch_netem sch_tbf \
                       macvlan 8021q";
const SECURITY_SOURCE: &str = "deb http://deb.debian.org/debian-security bookworm-security main\n";
const DOWNLOAD: Duration = Duration::from_secs(900);

/// A kernel series of Debian 12.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Linux 6.1.
    V6_1,
    /// Linux 6.12.
    V6_12,
}

impl Kernel {
    /// Every series that a guest can boot.
    pub const ALL: [Self; 2] = [Self::V6_1, Self::V6_12];

    /// Whether siw is built for it. One series is enough, as each build needs the kernel's source.
    pub fn has_siw(self) -> bool {
        self == Self::V6_1
    }

    /// Whether [`fetch`](Self::fetch) has nothing left to do.
    pub fn is_cached(self) -> bool {
        self.folder().exists()
    }

    /// Downloads and unpacks the kernel unless it is cached, and returns the folder that holds its
    /// `vmlinuz` and `initrd`. Parallel callers share one download.
    pub fn fetch(self) -> Result<PathBuf> {
        let folder = self.folder();
        if !self.is_cached() {
            self.fill(&folder).with_context(|| format!("cannot fetch Linux {self}"))?;
        }
        Ok(folder)
    }

    /// Named after the recipe too, so that a changed recipe never meets an old initrd.
    fn folder(self) -> PathBuf {
        let mut recipe = DefaultHasher::new();
        (INIT, BUILD_SIW, MODULES).hash(&mut recipe);
        cache().join(format!("{self}-{:016x}", recipe.finish()))
    }

    fn fill(self, folder: &Path) -> Result<()> {
        fs::create_dir_all(cache())?;
        let lock = File::create(cache().join(format!("{self}.lock")))?;
        poll(DOWNLOAD, || Ok(lock.try_lock().ok()))?.context("another download is stuck")?;
        if folder.exists() {
            return Ok(());
        }
        let work = tempfile::tempdir_in(cache())?;
        let (tree, staged) = (work.path().join("tree"), work.path().join("staged"));
        self.download(work.path())?;
        let unpack = r#"for package in ./*.deb; do dpkg -x "$package" tree; done"#;
        check(Command::new("sh").args(["-ec", unpack]).current_dir(&work), DOWNLOAD)?;
        let modules = fs::read_dir(tree.join("lib/modules"))?.next().context("no modules")??;
        let release = modules.file_name().to_string_lossy().into_owned();
        fs::create_dir(&staged)?;
        fs::rename(tree.join(format!("boot/vmlinuz-{release}")), staged.join("vmlinuz"))?;
        let siw = self.has_siw().then(|| build_siw(work.path(), &release)).transpose()?;
        pack_initrd(&modules_in_order(&tree, &release)?, siw, &staged.join("initrd"))?;
        Ok(fs::rename(staged, folder)?)
    }

    fn download(self, work: &Path) -> Result<()> {
        // A minimal system's sources lack the security archive, and only that has Linux 6.12.
        let (package, options) = match self.package(&[]) {
            Ok(package) => (package, Vec::new()),
            Err(_) => {
                let options = security_archive(work)?;
                (self.package(&options)?, options)
            }
        };
        let mut download = Command::new("apt-get");
        download.args(options).args(["download", &package]).current_dir(work);
        if self.has_siw() {
            let headers = package.replace("-image-", "-headers-");
            download.args([headers.replace("-amd64", "-common"), headers]);
            download.args([format!("linux-kbuild-{self}"), format!("linux-source-{self}")]);
        }
        check(&mut download, DOWNLOAD).map(drop)
    }

    /// Numbered packages leave the archive, so ask the series' meta-package for today's.
    fn package(self, apt_options: &[String]) -> Result<String> {
        let meta = match self {
            Self::V6_1 => "linux-image-amd64",
            Self::V6_12 => "linux-image-6.12-amd64",
        };
        let mut query = Command::new("apt-cache");
        let depends =
            check(query.args(apt_options).args(["depends", meta]).env("LC_ALL", "C"), STEP)?;
        let prefix = format!("linux-image-{self}.");
        let package = depends.split_whitespace().find(|word| word.starts_with(&prefix));
        let advice = || format!("{meta} offers no {prefix}*; run `apt-get update` on Debian 12");
        Ok(package.with_context(advice)?.to_owned())
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        })
    }
}

impl FromStr for Kernel {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|kernel| kernel.to_string() == text.trim());
        known.context("the lab's kernels are 6.1 and 6.12")
    }
}

/// Options that turn apt to Debian's security archive, leaving the system's own lists as they are.
fn security_archive(work: &Path) -> Result<Vec<String>> {
    fs::write(work.join("sources.list"), SECURITY_SOURCE)?;
    fs::create_dir_all(work.join("lists/partial"))?;
    let work = work.display();
    let options = vec![
        format!("-oDir::Etc::SourceList={work}/sources.list"),
        "-oDir::Etc::SourceParts=/dev/null".to_owned(),
        format!("-oDir::State::Lists={work}/lists"),
        format!("-oDir::Cache={work}"),
    ];
    check(Command::new("apt-get").args(&options).arg("update"), DOWNLOAD)?;
    Ok(options)
}

fn cache() -> PathBuf {
    let in_home = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(in_home, PathBuf::from).join("fabbench-lab")
}

/// The files of [`MODULES`], each after those that it needs.
fn modules_in_order(tree: &Path, release: &str) -> Result<Vec<PathBuf>> {
    check(Command::new("/sbin/depmod").arg("-b").arg(tree).arg(release), DOWNLOAD)?;
    let mut modprobe = Command::new("/sbin/modprobe");
    modprobe.arg("-d").arg(tree).args(["-C", "/dev/null", "-S", release, "--show-depends", "-a"]);
    let mut files = Vec::new();
    for line in check(modprobe.args(MODULES.split(' ')), STEP)?.lines() {
        let file = line.strip_prefix("insmod ").map(|file| PathBuf::from(file.trim_end()));
        files.extend(file.filter(|file| !files.contains(file)));
    }
    Ok(files)
}

/// Returns the module's file.
fn build_siw(work: &Path, release: &str) -> Result<PathBuf> {
    let mut build = Command::new("sh");
    check(build.args(["-c", BUILD_SIW, "build-siw", release]).current_dir(work), DOWNLOAD)?;
    Ok(work.join("siw.ko"))
}

/// Every guest loads `modules`. Only a guest that uses `siw` loads that.
fn pack_initrd(modules: &[PathBuf], siw: Option<PathBuf>, initrd: &Path) -> Result<()> {
    let root = tempfile::tempdir()?;
    let inside = |name: &str| root.path().join(name);
    fs::create_dir(inside("bin"))?;
    fs::create_dir(inside("modules"))?;
    fs::copy("/bin/busybox", inside("bin/busybox")).context("busybox-static is not installed")?;
    if let Some(siw) = siw {
        fs::copy(siw, inside("siw.ko"))?;
    }
    fs::write(inside("init"), INIT)?;
    fs::set_permissions(inside("init"), fs::Permissions::from_mode(0o755))?;
    for (order, module) in modules.iter().enumerate() {
        // Unpacked here, where it is not emulated; a plain module passes through.
        let mut unpack = Command::new("sh");
        unpack.args(["-c", r#"xz -dcf "$0" >"$1""#]).arg(module);
        check(unpack.arg(inside(&format!("modules/{order:03}.ko"))), STEP)?;
    }
    let mut pack = Command::new("sh");
    pack.args(["-c", r#"find . | cpio -o -H newc -R 0:0 >"$0""#]).arg(initrd);
    check(pack.current_dir(&root), STEP).map(drop)
}

use std::path::PathBuf;

use fabbench_results::{Host, Round, RunInfo, RunWriter, Series};
use tempfile::TempDir;

use crate::support::fabbench;

/// A host name that a careless page, XML file or spreadsheet would run.
pub const HOST: &str = "=a<script>document.title='ran'</script>|\"";

/// A folder whose `nights/` holds a boot a night. From night 8, size 64 is 30% slower.
pub struct Site(TempDir);

impl Site {
    pub fn with_nights(count: u64) -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        (0..count).for_each(|night| site.save(night));
        site
    }

    fn save(&self, night: u64) {
        let mut info = RunInfo::new(().into());
        info.started = format!("2020-01-{:02}T02:00:00Z", night + 1);
        let kernel = if night < 8 { "6.1" } else { "6.12" }.into();
        let boot_id = night.to_string();
        info.hosts.push(Host { name: HOST.into(), boot_id, kernel, ..Host::default() });
        let mut writer =
            RunWriter::create(Some(&self.path(&format!("nights/{night}"))), info).unwrap();
        for size_bytes in [8, 64, 4096] {
            let nanos = if night >= 8 && size_bytes == 64 { 1300 } else { 1000 } + night % 3;
            let samples = (0..200).map(|sample| (nanos + sample) * 1000).collect();
            let (test, src) = ("latency".into(), HOST.into());
            let series = Series { test, src, size_bytes, ranks: 2, ..Series::default() };
            writer.append(&series, &[Round::new(samples)]).unwrap();
        }
        writer.finish(Ok(())).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Checks the status, and returns standard output, or standard error for status 2.
    #[track_caller]
    pub fn expect(&self, status: i32, arguments: &str) -> String {
        let output = fabbench(arguments).current_dir(&self.0).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        String::from_utf8(if status == 2 { output.stderr } else { output.stdout }).unwrap()
    }
}

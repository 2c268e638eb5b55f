use std::io;

use super::Layout;
use crate::{Row, RunInfo};

pub(super) struct Csv;

impl Layout for Csv {
    fn begin(&mut self, out: &mut Vec<u8>, _: &RunInfo) -> io::Result<()> {
        line(out, Row::COLUMNS)
    }

    fn row(&mut self, out: &mut Vec<u8>, row: &Row, _: bool) -> io::Result<()> {
        line(out, row.cells())
    }

    fn end(&mut self, _: &mut Vec<u8>, _: &RunInfo) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn line(
    out: &mut Vec<u8>,
    cells: impl IntoIterator<Item = impl AsRef<[u8]>>,
) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(cells)?;
    writer.flush()
}

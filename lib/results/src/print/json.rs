use std::io::{self, Write};

use super::Layout;
use crate::{Row, RunInfo};

#[derive(Default)]
pub(super) struct Json {
    separator: &'static str,
}

impl Layout for Json {
    fn begin(&mut self, out: &mut Vec<u8>, _: &RunInfo) -> io::Result<()> {
        write!(out, "{{\"rows\": [")
    }

    fn row(&mut self, out: &mut Vec<u8>, row: &Row, _: bool) -> io::Result<()> {
        let separator = std::mem::replace(&mut self.separator, ",");
        write!(out, "{separator}\n{}", serde_json::to_string(row)?)
    }

    fn end(&mut self, out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
        writeln!(out, "\n],\n\"run\": {}}}", serde_json::to_string_pretty(info)?)
    }
}

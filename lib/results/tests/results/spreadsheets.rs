use fabbench_results::{Format, SampleKind};

use crate::printing::{printed, rows};
use crate::world::open;

#[test]
fn a_csv_saved_again_reads_the_same() {
    let clean = printed(Format::Csv, &rows(), Ok(()));
    let (header, body) = clean.split_once('\n').unwrap();
    let each_cell = |change: fn(&str) -> String| {
        let line = |line: &str| line.split(',').map(change).collect::<Vec<_>>().join(",") + "\n";
        clean.lines().map(line).collect::<String>()
    };
    let utf16 = format!("\u{feff}{}", clean.replace(',', "\t"));
    let variants: [Vec<u8>; 9] = [
        clean.replace(',', ", ").into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
        format!("sep=;\n{}", clean.replace(',', ";").replace('.', ",")).into(),
        each_cell(|cell| format!("\"{}\"", cell.replace('.', ","))).into(),
        format!("Nightly results,,\n\n{}\n,,,\n{body}\nTotal,,,,10\n", header.to_uppercase())
            .into(),
        clean.trim_end().into(),
        clean.replace('\n', ",,\r").into(),
        clean.replace("1000000", "1.00E+06").into(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for (index, variant) in variants.iter().enumerate() {
        let run = open(variant).unwrap();
        assert_eq!((run.info.outcome(), run.rows), (Ok(()), rows()), "variant {index}");
    }
}

#[test]
fn what_could_be_misread_is_refused_with_its_line() {
    let header = "title\ntest,size_bytes,p50_us\nlatency,1,1\n";
    for (row, cause) in [
        ("latency,8,\"1,234\"\n", "line 4: p50_us is \"1,234\""),
        ("latency,4.096,1\n", "line 4: size_bytes is \"4.096\""),
        ("latency,8,1,5\n", "line 4: 4 cells under 3 headings"),
        ("latency,8,NaN\n", "line 4: p50_us"),
        ("latency,8,-1\n", "line 4: p50_us"),
        ("latency,8,1.5\nlatency,9,\"1,5\"\n", "line 4: p50_us is \"1.5\""),
    ] {
        let error = open(format!("{header}{row}")).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn basic_columns_are_enough_and_a_cut_is_reported() {
    let run = open("op,test,size_bytes,p50_us\nRead,latency,8,2\nsend,latency,1").unwrap();
    assert_eq!((run.rows.len(), run.rows[0].sample), (1, Some(SampleKind::RoundTrip)));
    assert!(run.info.outcome().unwrap_err().contains("cut off"));
}

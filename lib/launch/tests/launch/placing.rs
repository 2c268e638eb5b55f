use std::fs;
use std::process::{Command, Stdio};

use fabbench_launch::DefaultRanks::{self, AtLeastTwo, EverySlot, OnePerHost};
use fabbench_launch::Where;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::NamedTempFile;

use crate::support::*;

fn place(place: &Where, default: DefaultRanks) -> Result<String, String> {
    let placement = place.resolve(default).map_err(|bad| bad.to_string())?;
    Ok(placement.hosts().collect::<Vec<_>>().join(" "))
}

fn hosts(list: &str) -> Where {
    Where { hosts: Some(list.to_owned()), ..Where::default() }
}

fn from_file(content: impl AsRef<[u8]>, default: DefaultRanks) -> Result<String, String> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    place(&Where { hostfile: Some(file.path().into()), ..Where::default() }, default)
}

#[test]
fn ranges_keep_their_order_and_padding() {
    for (list, expected) in [
        ("b,a,b", "b a b"),
        ("n[098-101]", "n098 n099 n100 n101"),
        ("n[1-2, 08-09],x", "n1 n2 n08 n09 x"),
        ("r[0-1]_n[9-10].ib", "r0_n9.ib r0_n10.ib r1_n9.ib r1_n10.ib"),
        ("me@a, 10.0.0.[1-2] fd00::1,", "me@a 10.0.0.1 10.0.0.2 fd00::1"),
    ] {
        assert_eq!(place(&hosts(list), AtLeastTwo).as_deref(), Ok(expected));
    }
}

#[test]
fn ranks_are_dealt_by_the_commands_default_or_the_flags() {
    for (list, ranks, ppn, default, expected) in [
        ("a", None, None, AtLeastTwo, "a a"),
        ("a", Some(1), None, EverySlot, "a"),
        ("a,b,A", None, None, OnePerHost, "a b"),
        ("a,b,c", Some(2), None, AtLeastTwo, "a b"),
        ("a,b", Some(5), None, AtLeastTwo, "a a a b b"),
        ("a,b,a", None, Some(2), OnePerHost, "a a b b"),
        ("a,b,c", Some(3), Some(2), EverySlot, "a a b"),
    ] {
        assert_eq!(place(&Where { ranks, ppn, ..hosts(list) }, default).as_deref(), Ok(expected));
    }
    assert_eq!(from_file("a:4\nb:4", AtLeastTwo).as_deref(), Ok("a b"));
}

#[test]
fn host_files_of_every_dialect_agree() {
    let utf16: Vec<u8> = "\u{feff}n1:2\r\nn2".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [
        &b"n1\nn1\nn2\n"[..],
        b"n1\nn2\nN1",
        b"# rack 4\nn1 slots=2 max_slots=8 # new\n\nn2 SLOTS = 1\n",
        b"n1:2 ifhn=n1-ib\nn2:1",
        b"n1*2,n2",
        b"n[1-2]\nn1",
        b"\xef\xbb\xbf\"n1\";2\r\n;\r\n\tn2 \r\n",
        b"n1\t2\rn2\r",
        b"Host,Slots\nn1,2\nn2,1\n",
        b"n1 2 all.q@n1 UNDEFINED\nn2 1 all.q@n2 0,1\n",
        &utf16,
    ] {
        assert_eq!(
            from_file(content, EverySlot).as_deref(),
            Ok("n1 n1 n2"),
            "{}",
            content.escape_ascii()
        );
    }
}

#[test]
fn a_node_file_may_have_more_lines_than_a_job_has_ranks() {
    let cores: String = (0..600).map(|node| format!("n{node}\n").repeat(128)).collect();
    assert_eq!(from_file(&cores, OnePerHost).unwrap().split(' ').count(), 600);
    assert!(from_file(&cores, EverySlot).unwrap_err().contains("76800 ranks exceed the limit"));
}

#[test]
fn a_doubtful_host_file_is_refused_by_line() {
    for (content, words) in [
        ("# nothing\n", "names no host"),
        ("a\r\nb slots=x", "line 2: \"x\" is not a number of slots"),
        ("a:0", "line 1"),
        ("a,2\nb,#N/A", "line 2: the # in \"b,#N/A\" hides the slots"),
        ("a,2\nTotal,2", "line 2: \"Total\" may be a total"),
        ("Host,Rack #,Slots\na,#4,2", "line 2: the # in"),
        ("a,2.0", "line 1: \"2.0\" is neither"),
        ("Rack report,\na,2", "may be a title"),
        ("a slts=4", "line 1: unknown setting"),
        ("Nodes of rack four\na\nb", "line 1"),
        ("a\n-oProxyCommand", "line 2"),
        (&"a\n".repeat(20_000), "limit"),
        (&"a\nb\n".repeat(10_000), "limit"),
        (&"#".repeat(5 << 20), "limit"),
    ] {
        let complaint = from_file(content, EverySlot).unwrap_err();
        assert!(complaint.contains(words), "{complaint}");
    }
}

#[test]
fn bad_arguments_get_status_2() {
    for (arguments, words) in [
        ("--hosts=-oProxyCommand=x", "not a host name"),
        ("--hosts 'a$(id)'", "not a host name"),
        ("--hosts ,", "names no host"),
        ("--hosts n[3-1]", "not a host range"),
        ("--hosts n[1-3", "not a host range"),
        ("--hosts n[1-999999999]", "limit"),
        ("--hosts a[1-9999]b[1-9999]c[1-9999]", "limit"),
        ("--hosts n[1-5000]", "limit of 4096"),
        ("--hostfile /dev/zero", "limit"),
        ("--hostfile no-such-file", "no-such-file"),
        ("--ranks 0", "--ranks"),
        ("--ranks 2000", "limit of 1024"),
        ("--hosts a,b --ranks 5 --ppn 2", "needs 3 hosts"),
        ("--ssh ''", "--ssh"),
        ("--join a:1", "--rank"),
        ("--join a --rank 0 --ranks 2", "port"),
        ("--join a:1 --rank 2 --ranks 2", "not one of 0 to 1"),
        ("--join a:1 --rank 0 --ranks 2", "FABBENCH_TOKEN"),
        ("--join a:1 --rank 0 --ranks 2 --hosts a", "drop --hosts"),
    ] {
        run(launch(arguments).arg("--plan").env_remove("FABBENCH_TOKEN"))
            .assert_failed(2, &[words]);
    }
}

#[test]
fn an_allocation_is_the_default() {
    let planned =
        |variables: &[(&str, &str)]| run(launch("--plan").envs(variables.iter().copied())).out;
    let batch = [
        ("SLURM_JOB_ID", "7"),
        ("SLURM_PROCID", "0"),
        ("SLURM_JOB_NODELIST", "n[1-3]"),
        ("SLURM_TASKS_PER_NODE", "2(x2),1"),
    ];
    assert_eq!(planned(&batch), "n1 n1 n2 n2 n3\n");
    let terminal = [("SLURM_STEP_NUM_TASKS", "5"), ("SLURM_PTY_PORT", "1")];
    assert_eq!(planned(&[&batch[..], &terminal].concat()), "n1 n1 n2 n2 n3\n");
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, "a\na\nb\nb\n").unwrap();
    assert_eq!(planned(&[("PBS_NODEFILE", file.path().to_str().unwrap())]), "a a b b\n");
    assert_eq!(planned(&[("LSB_DJOB_HOSTFILE", file.path().to_str().unwrap())]), "a a b b\n");
    assert_eq!(planned(&[("LSB_MCPU_HOSTS", "a 1 b 3 ")]), "a b b b\n");
}

#[test]
fn a_step_started_from_an_interactive_one_is_joined() {
    let mut task = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let step = [("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_PTY_PORT", "1")];
    run(launch("--plan --ppn 1").envs(step).env("SLURM_TASK_PID", task.id().to_string()))
        .assert_failed(2, &["one of 2 processes"]);
    task.wait().unwrap();
}

#[test]
fn a_spreadsheet_is_read_by_its_headings() {
    for table in [
        "Rack 7,\nslots,host\n2,a\n1,b\n",
        "sep=;\r\nHost;;Slots;Remarks\r\na;;2.0;\"new; checked\"\r\n;;;\r\nb;;;old\r\n",
        "Host,Rack #,Slots # a core each\na,4,2 # new, checked\n#c,4,2\nb # old\n",
        "hostname\track\na\tr1\na\tr1\nb\tr2\n",
    ] {
        assert_eq!(from_file(table, EverySlot).as_deref(), Ok("a a b"), "{table}");
    }
    for (row, why) in [
        ("Total,2", "may be a total"),
        ("b,NaN", "number of slots"),
        ("b,#N/A", "hides the slots"),
        (",2", "empty"),
    ] {
        let refusal = from_file(format!("host,slots\na,2\n{row}"), EverySlot).unwrap_err();
        assert!(refusal.contains("line 3") && refusal.contains(why), "{refusal}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn any_text_gives_harmless_names_or_a_refusal(
        text in r#"(n|é|[0-9]{1,2}|4294967295|\[[0-9]-[0-9]{1,2}\]|slots=|[\[\],;:*=@#"$ \n-]){0,12}"#,
    ) {
        for names in [place(&hosts(&text), EverySlot), from_file(&text, EverySlot)].into_iter().flatten() {
            for name in names.split(' ') {
                prop_assert!(!name.is_empty() && !name.starts_with('-'));
                prop_assert!(name.chars().all(|c| c.is_ascii_alphanumeric() || "-:@".contains(c)));
            }
        }
    }
}

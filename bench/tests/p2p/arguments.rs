use crate::support::{fabbench, run};

#[test]
fn bad_arguments_get_status_2_before_anything_starts() {
    for (arguments, phrase) in [
        ("--test fastest", "--list"),
        ("--sizes 4M:1", "backwards"),
        ("--sizes 1T", "not a size"),
        ("--iters 0", "--iters"),
        ("--iters 5 --duration 1s", "cannot be used with"),
        ("--timeout 0", "above zero"),
        ("--transport tcp --op write", "no one-sided"),
        ("--op fetch-add --sizes 16", "8 bytes"),
        ("--test ib_read_lat --op write", "measures read"),
        ("--test latency --window 4", "bandwidth tests"),
        ("--test paced-latency", "--rate"),
        ("--test multi-bw --ranks 3", "even number"),
        ("--test loaded-latency --ranks 2", "at least 4"),
        ("--transport shm --mtu 1024", "does not apply to shm"),
        ("--mtu 1500", "not an RDMA MTU"),
        ("--transport ud --test incast", "reliable transport"),
        ("--transport tcp --provider efa", "--provider"),
        ("--device c=mlx5_0", "not in this job"),
    ] {
        // Reaching for a host would end in status 3.
        let ended = run(&mut fabbench(&format!("p2p --hosts a,b --ssh false {arguments}")));
        ended.assert_failed(2, &[phrase]);
        assert!(
            ended.output.stdout.is_empty()
                && !ended.folder.path().join("fabbench-results").exists()
        );
    }
}

#[test]
fn what_a_host_cannot_give_is_refused_at_once() {
    run(&mut fabbench("p2p --cpu 1023")).assert_failed(2, &["may not use CPU 1023"]);
    run(&mut fabbench("p2p --test bw --sizes 64G --window 4096 --verify all"))
        .assert_failed(2, &["of memory"]);
    run(&mut fabbench("p2p --transport tcp --device nosuch0")).assert_failed(3, &["nosuch0", "lo"]);
}

#[test]
fn other_tools_names_work_in_any_case_and_bring_their_counts() {
    let rows =
        run(&mut fabbench("p2p --test OSU_BW,pingpong,ib_send_lat --sizes 8,64K --rounds 2"))
            .rows();
    let found: Vec<_> =
        rows.iter().map(|row| (row.test.as_str(), row.samples.unwrap(), row.window)).collect();
    let expected = [
        ("osu_bw", 100, Some(64)),
        ("osu_bw", 20, Some(64)),
        ("PingPong", 1000, None),
        ("PingPong", 640, None),
    ];
    assert_eq!(found[..4], expected);
    assert_eq!(found[4], ("ib_send_lat", 1000, None));
}

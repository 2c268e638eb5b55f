//! Orders of completion that the real libraries allow but seldom produce.

use super::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Takes posts up to a limit, and completes the one that the test names.
struct Scripted {
    room: usize,
    pending: Vec<(u64, usize)>,
    next: Option<u64>,
}

// SAFETY: it never touches a buffer.
unsafe impl MatchedQueue for Scripted {
    type Config = usize;
    type Address = ();

    fn open(&room: &usize, _: usize, _: Duration) -> Result<Self> {
        Ok(Self { room, pending: Vec::new(), next: None })
    }
    fn address(&self) {}
    fn connect(&mut self, addresses: &[()], _: Duration) -> Result<Vec<Peer>> {
        Ok((0..addresses.len()).map(Peer).collect())
    }
    fn remove_shm_file(&mut self) {}
    fn describe(&self) -> Description {
        Description::default()
    }
    fn capacity(&self) -> usize {
        16
    }
    fn register(&mut self, _: &mut Buffer) -> Result<()> {
        Ok(())
    }
    fn check_message(&self, _: &Lent, _: usize) -> Result<()> {
        Ok(())
    }
    fn send(&mut self, _: Peer, message: Message<'_>) -> Result<Posted> {
        if message.len == 0 { Ok(Posted::Complete) } else { self.recv(message) }
    }
    fn recv(&mut self, message: Message<'_>) -> Result<Posted> {
        if self.pending.len() == self.room {
            return Ok(Posted::Refused);
        }
        self.pending.push((message.id, message.offset));
        Ok(Posted::Pending)
    }
    fn poll(&mut self) -> Result<Option<u64>> {
        Ok(self.next.take())
    }
}

fn scripted(room: usize, links: u32) -> (Tagged<Scripted>, Lent) {
    let endpoint = Scripted::open(&room, 0, Duration::ZERO).unwrap();
    let remote_ends: Vec<_> = (0..links).map(|link| (Peer(0), link)).collect();
    (Tagged::new(endpoint, &remote_ends), Buffer::new(100).unwrap().lend())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_receive_counts_only_once_all_before_it_do(
        room in 1..20usize,
        picks in prop::collection::vec(any::<prop::sample::Index>(), 100),
    ) {
        let (mut links, buffer) = scripted(room, 1);
        links.recv(0, &buffer, Burst::of(1).times(99).spaced(1)).unwrap();
        links.recv(0, &buffer, Burst::of(1).at(99)).unwrap();
        let mut arrived = [false; 101];
        for pick in picks {
            let (id, offset) = links.endpoint.pending.remove(pick.index(links.endpoint.pending.len()));
            (links.endpoint.next, arrived[offset]) = (Some(id), true);
            links.progress().unwrap();
            let count = arrived.iter().take_while(|&&here| here).count() as u64;
            prop_assert_eq!(links.queues[receives(0)].done(), count);
        }
        prop_assert_eq!(links.queues[receives(0)].done(), 100);
    }
}

#[test]
fn endless_receives_on_one_link_leave_room_for_another() {
    let (mut links, buffer) = scripted(16, 2);
    links.recv(0, &buffer, Burst::of(1).times(1 << 60)).unwrap();
    links.recv(1, &buffer, Burst::of(1).at(7)).unwrap();
    let offsets: Vec<_> = links.endpoint.pending.iter().map(|&(_, offset)| offset).collect();
    assert_eq!(offsets, [0, 0, 0, 0, 0, 0, 0, 0, 7]);
}

#[test]
fn a_copied_send_waits_its_turn_and_an_endless_burst_returns() {
    let (mut links, buffer) = scripted(16, 1);
    links.send(0, &buffer, Burst::of(50)).unwrap();
    let small = links.send(0, &buffer, Burst::of(0)).unwrap();
    let endless = links.send(0, &buffer, Burst::of(0).times(1 << 60)).unwrap();
    assert!(!links.poll_sent(small).unwrap());
    links.endpoint.next = Some(links.endpoint.pending[0].0);
    assert!(links.poll_sent(small).unwrap());
    assert!(!links.poll_sent(endless).unwrap());
}

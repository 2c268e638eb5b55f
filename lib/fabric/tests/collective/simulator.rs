//! Runs every rank's schedule in one thread, on a network with no buffers at all.
//!
//! A message moves only when both its send and its receive are posted. Each rank's steps are fixed
//! and messages match in order, so if one interleaving ends, all do. And since a step that could
//! race with a pending post is an error here, all give the same bytes.

use fabbench_fabric::collective::{
    Algorithm, Call, Check, Datatype, Operator, Reduction, Schedule, Step,
};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;

pub struct Simulator {
    call: Call,
    ranks: Vec<Rank>,
    /// Posts that have no match yet, by sender and receiver. They are all sends or all receives.
    unmatched: HashMap<(usize, usize), VecDeque<Post>>,
    runnable: VecDeque<usize>,
}

struct Rank {
    schedule: Schedule,
    buffer: Vec<u8>,
    next: usize,
    /// Posts that the rank has not waited for, even if they are complete.
    unawaited: Vec<Post>,
    complete: Vec<bool>,
}

#[derive(Clone)]
struct Post {
    step: usize,
    peer: usize,
    sends: bool,
    bytes: Range<usize>,
}

impl Simulator {
    pub fn new(call: &Call, algorithm: Algorithm) -> Self {
        let rank = |rank| {
            let schedule = Schedule::new(call, algorithm, rank).unwrap();
            let mut buffer = vec![0xee; schedule.footprint()];
            Check::new(&schedule, 7).prepare(&mut buffer);
            let complete = vec![false; schedule.steps().len()];
            Rank { schedule, buffer, next: 0, unawaited: Vec::new(), complete }
        };
        let ranks = (0..call.ranks).map(rank).collect();
        Self { call: *call, ranks, unmatched: HashMap::new(), runnable: VecDeque::new() }
    }

    /// Runs all ranks to their ends, and checks all that a schedule promises.
    pub fn prove(mut self) -> Result<(), String> {
        if self.run(None)? < self.ranks.len() {
            return Err("deadlock".into());
        }
        let peers: Vec<BTreeSet<_>> = self.ranks.iter().map(|r| r.schedule.peers()).collect();
        for (number, rank) in self.ranks.iter().enumerate() {
            if !rank.unawaited.is_empty() {
                return Err(format!("rank {number} ends with a post pending"));
            }
            if peers[number].iter().any(|&peer| peer == number || !peers[peer].contains(&number)) {
                return Err(format!("rank {number} has a peer that does not list it"));
            }
            Check::new(&rank.schedule, 7).verify(&rank.buffer).map_err(|e| e.to_string())?;
        }
        Ok(())
    }

    /// Runs all ranks but `absent` as far as they get, and returns how many ended.
    pub fn run(&mut self, absent: Option<usize>) -> Result<usize, String> {
        self.runnable.extend((0..self.ranks.len()).filter(|&rank| Some(rank) != absent));
        while let Some(rank) = self.runnable.pop_front() {
            while self.step(rank).map_err(|why| format!("rank {rank}: {why}"))? {
                self.ranks[rank].next += 1;
            }
        }
        Ok(self.ranks.iter().filter(|rank| rank.next == rank.schedule.steps().len()).count())
    }

    /// Returns false if the rank must wait, or has ended.
    fn step(&mut self, number: usize) -> Result<bool, String> {
        let rank = &mut self.ranks[number];
        let step = rank.next;
        match rank.schedule.steps().get(step).copied() {
            None => return Ok(false),
            Some(Step::Send { peer, from, len }) => {
                self.post(number, Post { step, peer, sends: true, bytes: from..from + len })?;
            }
            Some(Step::Receive { peer, into, len }) => {
                self.post(number, Post { step, peer, sends: false, bytes: into..into + len })?;
            }
            Some(Step::AwaitSend { peer, post }) => return rank.wait(peer, post, true),
            Some(Step::AwaitReceive { peer, post }) => return rank.wait(peer, post, false),
            Some(Step::Copy { from, into, len }) => {
                let (from, into) = rank.operands(from, into, len)?;
                into.copy_from_slice(from);
            }
            Some(Step::Reduce { from, into, len }) => {
                if [from, into, len].iter().any(|at| at % self.call.unit() != 0) {
                    return Err("a reduction splits a number".into());
                }
                let (from, into) = rank.operands(from, into, len)?;
                reduce(self.call.reduction, from, into);
            }
        }
        Ok(true)
    }

    fn post(&mut self, number: usize, post: Post) -> Result<(), String> {
        self.ranks[number].touch(&post.bytes, !post.sends)?;
        self.ranks[number].unawaited.push(post.clone());
        let pair = if post.sends { (number, post.peer) } else { (post.peer, number) };
        let queue = self.unmatched.entry(pair).or_default();
        if queue.front().is_none_or(|first| first.sends == post.sends) {
            queue.push_back(post);
            return Ok(());
        }
        let other = queue.pop_front().unwrap();
        if queue.is_empty() {
            self.unmatched.remove(&pair);
        }
        self.runnable.push_back(post.peer);
        let (send, receive) = if post.sends { (post, other) } else { (other, post) };
        if send.bytes.len() != receive.bytes.len() {
            return Err(format!("{:?} is sent into {:?}", send.bytes, receive.bytes));
        }
        let [sender, receiver] = self.ranks.get_disjoint_mut([pair.0, pair.1]).unwrap();
        receiver.buffer[receive.bytes].copy_from_slice(&sender.buffer[send.bytes]);
        (sender.complete[send.step], receiver.complete[receive.step]) = (true, true);
        Ok(())
    }
}

impl Rank {
    fn wait(&mut self, peer: usize, step: usize, sends: bool) -> Result<bool, String> {
        let alike = |post: &Post| post.peer == peer && post.sends == sends;
        if !self.unawaited.iter().any(|post| alike(post) && post.step == step) {
            return Err(format!("step {step} is not a pending post of that kind"));
        }
        if self.complete[step] {
            self.unawaited.retain(|post| !alike(post) || post.step > step);
        }
        Ok(self.complete[step])
    }

    fn touch(&self, bytes: &Range<usize>, writes: bool) -> Result<(), String> {
        let meets = |other: &Range<usize>| bytes.start.max(other.start) < bytes.end.min(other.end);
        if writes && meets(&self.schedule.input()) {
            return Err(format!("step {} writes the input", self.next));
        }
        match self.unawaited.iter().find(|post| (writes || !post.sends) && meets(&post.bytes)) {
            Some(post) => Err(format!("step {} races with step {}", self.next, post.step)),
            None => Ok(()),
        }
    }

    fn operands(
        &mut self,
        from: usize,
        into: usize,
        len: usize,
    ) -> Result<(&[u8], &mut [u8]), String> {
        let (from, into) = (from..from + len, into..into + len);
        self.touch(&from, false)?;
        self.touch(&into, true)?;
        let [from, into] = self.buffer.get_disjoint_mut([from, into]).map_err(|e| e.to_string())?;
        Ok((from, into))
    }
}

fn reduce(reduction: Reduction, from: &[u8], into: &mut [u8]) {
    macro_rules! each {
        ($number:ty) => {{
            let width = size_of::<$number>();
            for (from, into) in from.chunks(width).zip(into.chunks_mut(width)) {
                let [a, b] = [from, into].map(|n| <$number>::from_ne_bytes(n.try_into().unwrap()));
                let result = match reduction.operator {
                    Operator::Sum => a + b,
                    Operator::Min => a.min(b),
                    Operator::Max => a.max(b),
                };
                into.copy_from_slice(&result.to_ne_bytes());
            }
        }};
    }
    match reduction.datatype {
        Datatype::I32 => each!(i32),
        Datatype::I64 => each!(i64),
        Datatype::F32 => each!(f32),
        Datatype::F64 => each!(f64),
    }
}

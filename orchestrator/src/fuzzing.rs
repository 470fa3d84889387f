//! The fuzzers' ways in. Each must survive any input, and checks what must hold of whatever it accepts.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures::FutureExt;
use rankwise_core::ledger::{Decision, Ledger, Node};
use rankwise_node::probe::StandIn;
use rankwise_node::probe::mask::{self, AmdRuntime, Installed};
use rankwise_proto::address::HostPort;
use rankwise_proto::encoding::decode_message;
use rankwise_proto::ids::{JobId, NodeId, RequestId};
use rankwise_proto::messages::agent::{FromAgent, Hello, ToAgent};
use rankwise_proto::messages::call::{Reply, Request};
use rankwise_proto::messages::gateway::{FromGateway, ToGateway, Welcome};
use rankwise_proto::messages::head::{FromHead, Opening, ToHead, Want};
use rankwise_proto::messages::logs::{LogReply, LogRequest};
use rankwise_proto::messages::relay::{Down, Up};
use rankwise_proto::messages::status::JobEvent;
use rankwise_proto::messages::worker::{FromWorker, ToWorker};
use rankwise_proto::resources::{Health, Inventory, MAX_RANKS, Ranks};
use rankwise_transport::lane::Frame;

use crate::site::hosts;

/// Every kind of message and frame that a peer can send.
pub fn messages(bytes: &[u8]) {
    fn both<T: serde::de::DeserializeOwned>(mut bytes: &[u8]) {
        let _ = decode_message::<T>(bytes);
        let _ = Frame::<T>::read(&mut bytes, 1 << 16).now_or_never();
    }
    let decoders = [
        both::<ToHead>,
        both::<FromHead>,
        both::<Hello>,
        both::<ToAgent>,
        both::<FromAgent>,
        both::<ToWorker>,
        both::<FromWorker>,
        both::<Request>,
        both::<Reply>,
        both::<Down>,
        both::<Up>,
        both::<Opening>,
        both::<JobEvent>,
        both::<LogRequest>,
        both::<LogReply>,
        both::<ToGateway>,
        both::<FromGateway>,
        both::<Welcome>,
    ];
    for decode in &decoders {
        decode(bytes);
    }
    if let Ok(ToHead::Reserve(request_id, want, timeout)) = decode_message(bytes) {
        reserve(request_id, want, timeout);
    }
}

/// A head answers whatever a driver asks, and gives out only devices that exist.
fn reserve(request_id: RequestId, want: Want, timeout: Duration) {
    const GPUS: usize = 4;
    let mut ledger = Ledger::new(1, false);
    let inventory = Inventory::imagined(StandIn { gpus: GPUS, npus: GPUS }.unmasked());
    ledger.add_node(Node {
        id: NodeId(0),
        name: "node".to_owned(),
        node_rank: Some(0),
        inventory,
        health: Health::default(),
    });
    ledger.open(JobId(0), "job".to_owned());
    let now = Instant::now();
    ledger.ask(JobId(0), request_id, want, timeout, now);
    let decisions = ledger.decide(now);
    let [Decision::Answer(_, _, answer)] = &decisions[..] else { panic!("a job that is alone never waits") };
    for placement in answer.iter().flatten().flat_map(|group| &group.placements) {
        assert!(placement.devices.iter().all(|&device| device < GPUS));
    }
}

/// The `ranks` of a group.
pub fn ranks(text: &str) {
    match Ranks::parse(text) {
        Ok(Ranks::Count(count)) => assert!((1..=MAX_RANKS).contains(&count)),
        Ok(Ranks::Slots(slots)) => assert!(!slots.is_empty() && slots.iter().all(|&slot| slot < MAX_RANKS)),
        Err(_) => {}
    }
}

/// Device masks.
pub fn masks(text: &str) {
    let uuids = ["GPU-aa11", "GPU-aa22", "GPU-bb33"].map(String::from);
    for installed in [Installed::Known(&uuids), Installed::Counted(8)] {
        let entries: Vec<&str> = mask::cuda(text, &installed).into_iter().map(|(entry, _)| entry).collect();
        assert_eq!(entries.iter().collect::<HashSet<_>>().len(), entries.len());
        assert!(entries.iter().all(|entry| text.contains(entry) && !entry.contains(',')));
    }
    let of_amd = [AmdRuntime::Rocr, AmdRuntime::Hip].map(|runtime| mask::amd(text, &uuids, runtime));
    for indices in of_amd.into_iter().chain([mask::ascend(text, uuids.len())]) {
        assert_eq!(indices.iter().collect::<HashSet<_>>().len(), indices.len());
        assert!(indices.iter().all(|&index| index < uuids.len()));
    }
    let _ = text.parse::<StandIn>();
}

/// Host lists and addresses.
pub fn hosts(text: &str) {
    let hosts = hosts::expand(text).unwrap_or_default();
    assert!(
        hosts
            .iter()
            .all(|host| !host.is_empty() && !host.starts_with('-') && !host.contains([' ', ';', '\'', '[']))
    );
    let _ = text.parse::<HostPort>();
}

/// A short run of each fuzzer, whose assertions are in the functions above.
#[cfg(test)]
mod tests {
    use rankwise_proto::encoding::encode_message;
    use rankwise_proto::resources::{Demand, Device, PlacementRequest};

    use super::*;

    /// Gives `entry` the examples with a few bytes changed, added or taken out, the same in every run.
    fn mutate(examples: &[impl AsRef<[u8]>], entry: impl Fn(&[u8])) {
        let mut random = fastrand::Rng::with_seed(12);
        let alphabet: Vec<u8> = examples.iter().flat_map(AsRef::as_ref).copied().collect();
        for example in examples.iter().cycle().take(3000) {
            let mut bytes = example.as_ref().to_vec();
            for _ in 0..random.usize(..4) {
                let at = random.usize(..bytes.len());
                let known = alphabet[random.usize(..alphabet.len())];
                match random.u8(..4) {
                    0 => bytes[at] = random.u8(..),
                    1 => bytes[at] = known,
                    2 => bytes.insert(at, known),
                    _ => {
                        bytes.remove(at);
                    }
                }
            }
            entry(&bytes);
        }
    }

    fn mutate_text(examples: &[&str], entry: fn(&str)) {
        mutate(examples, |bytes| entry(&String::from_utf8_lossy(bytes)));
    }

    #[test]
    fn damaged_messages_and_frames_are_survived() {
        let groups = vec![
            Demand::new("a", Device::Gpu, Ranks::Slots(vec![0, 1])),
            Demand { colocate_with: Some("a".to_owned()), ..Demand::new("a2", Device::Gpu, Ranks::Count(1)) },
            Demand::new("b", Device::Cpu, Ranks::Count(2)),
        ];
        let want = Want::Groups(PlacementRequest { nproc_per_node: Some(2), groups });
        let request = encode_message(&ToHead::Reserve(RequestId(1), want, Duration::ZERO)).unwrap();
        let mut frame = Vec::new();
        let close = Frame { header: Down::Close(1), payload: vec![1, 2, 3].into() };
        close.write(&mut frame).now_or_never().unwrap().unwrap();
        mutate(&[request, frame], messages);
    }

    #[test]
    fn damaged_ranks_masks_and_hosts_are_survived() {
        mutate_text(&["list(range(0, 2**3, 2)) + [9]", "0-3, 7, 19", "1024"], ranks);
        mutate_text(&["0,1,2", "GPU-aa1,GPU-bb33", "MIG-aa, +1", "gpu:8,npu:2"], masks);
        mutate_text(&["a,n[01-03,07]-ib", "user@host b", "[::1]:7600"], hosts);
    }
}

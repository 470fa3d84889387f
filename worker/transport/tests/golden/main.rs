//! The layout of frames and payloads does not change unless the protocol's version does.

#[path = "../../../proto/tests/golden/file.rs"]
mod file;

use half::{bf16, f16};
use rankwise_transport::lane::Frame;
use rankwise_transport::net::write_message;
use rankwise_transport::payload::{Encoder, Payload};
use serde::Serialize;

#[derive(Serialize)]
struct Named {
    field: Option<i8>,
}

fn of<T: Serialize + 'static>(value: T) -> Payload {
    Payload::of(&value).unwrap()
}

fn payloads() -> Vec<(&'static str, Payload)> {
    let mut two_values = Encoder::default();
    two_values.put(&true).unwrap();
    two_values.put(&vec![2_u8]).unwrap();
    vec![
        ("nothing", Payload::default()),
        ("a struct", of(Named { field: Some(-1) })),
        ("two values", two_values.finish()),
        ("i8", of(vec![1_i8])),
        ("i16", of(vec![1_i16])),
        ("i32", of(vec![1_i32])),
        ("i64", of(vec![1_i64])),
        ("u8", of(vec![1_u8])),
        ("u16", of(vec![1_u16])),
        ("u32", of(vec![1_u32])),
        ("u64", of(vec![1_u64])),
        ("f16", of(vec![f16::ONE])),
        ("bf16", of(vec![bf16::ONE])),
        ("f32", of(vec![1_f32])),
        ("f64", of(vec![1_f64])),
        ("numbers in a block", of(vec![7_u16; 40_000])),
        ("numbers inside a value", of((vec![7_u16; 128],))),
        ("MessagePack in a block", of("x".repeat(40_000))),
    ]
}

fn line(name: &str, bytes: &[u8]) -> String {
    format!("{name}: {} bytes, from {}", bytes.len(), file::hex(&bytes[..bytes.len().min(64)]))
}

#[tokio::test]
async fn frames_and_payloads_are_those_of_the_protocol() {
    let mut greeting = Vec::new();
    write_message(&mut greeting, &"hello").await.unwrap();
    let mut lines = vec![line("a greeting", &greeting)];
    for (name, payload) in payloads() {
        let mut bytes = Vec::new();
        Frame { header: "head", payload }.write(&mut bytes).await.unwrap();
        lines.push(line(&format!("a frame of {name}"), &bytes));
    }
    file::compare(&lines);
}

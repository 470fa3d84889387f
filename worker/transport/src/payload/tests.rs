use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::{Deserialize, Serialize};

use super::decoder::Decoder;
use super::encoded::Payload;
use super::encoder::Encoder;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Marker;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Sparse {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    first: Option<u8>,
    #[serde(default)]
    second: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Value {
    Unit,
    Wide(i128, u128),
    Text(String, char),
    Bytes(Vec<u8>),
    Sparse(Sparse),
    Marked(Option<Marker>),
    Twice(Option<Option<bool>>),
    List(Vec<Value>),
    Map { entries: BTreeMap<(i8, String), Value> },
}

impl Value {
    fn is_ambiguous(&self) -> bool {
        match self {
            Self::Twice(twice) => *twice == Some(None),
            Self::List(values) => values.iter().any(Self::is_ambiguous),
            Self::Map { entries } => entries.values().any(Self::is_ambiguous),
            _ => false,
        }
    }
}

fn values() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Unit),
        any::<(i128, u128)>().prop_map(|(signed, unsigned)| Value::Wide(signed, unsigned)),
        any::<(String, char)>().prop_map(|(text, letter)| Value::Text(text, letter)),
        any::<Vec<u8>>().prop_map(Value::Bytes),
        any::<(Option<u8>, Option<u8>)>().prop_map(|(first, second)| Value::Sparse(Sparse { first, second })),
        any::<bool>().prop_map(|marked| Value::Marked(marked.then_some(Marker))),
        any::<Option<Option<bool>>>().prop_map(Value::Twice),
    ];
    leaf.prop_recursive(3, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::List),
            prop::collection::btree_map(any::<(i8, String)>(), inner, 0..4)
                .prop_map(|entries| Value::Map { entries }),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_stub_makes_the_reader_of_python_values_panic(fields in prop::collection::vec(0..3_u8, 0..30), len in 0..20_usize) {
        let mut encoder = Encoder::default();
        let make = || {
            let block = crate::shm::Block::copy_of(&vec![1; len]).unwrap();
            let stub = super::stubs::Array::flat(rankwise_proto::element::ElementKind::U8, block).attach().unwrap();
            Ok(rmpv::Value::Binary([&stub[..], &fields].concat()))
        };
        encoder.put_from_python(make).unwrap();
        let read = Decoder::new(encoder.finish()).take_from_any_language::<Vec<u16>>();
        if fields.is_empty() {
            prop_assert_eq!(read, Ok(vec![1; len]));
        } else if fields.len() % 8 != 0 {
            prop_assert!(read.unwrap_err().to_string().contains("damaged"));
        }
    }

    #[test]
    fn a_value_arrives_unchanged_or_is_refused(value in values()) {
        match Payload::of(&value) {
            Ok(payload) => prop_assert_eq!(payload.value::<Value>().unwrap(), value),
            Err(_) => prop_assert!(value.is_ambiguous()),
        }
    }

    #[test]
    fn floats_keep_every_bit_and_values_their_order(bits: Vec<u32>, wide: u64) {
        let mut encoder = Encoder::default();
        encoder.put(&bits.iter().copied().map(f32::from_bits).collect::<Vec<_>>()).unwrap();
        encoder.put(&f64::from_bits(wide)).unwrap();
        let payload = encoder.finish();
        let mut decoder = Decoder::new(payload);
        prop_assert_eq!(decoder.take::<Vec<f32>>().unwrap().into_iter().map(f32::to_bits).collect::<Vec<_>>(), bits);
        prop_assert_eq!(decoder.take::<f64>().unwrap().to_bits(), wide);
    }
}

#[test]
fn nil_inside_some_is_refused_through_any_wrapper() {
    #[derive(Serialize)]
    struct Wrapped(Option<u8>);
    assert!(Payload::of(&Some(())).is_err());
    assert!(Payload::of(&vec![Some(Wrapped(None))]).is_err());
    assert!(Payload::of(&Some(serde_json::Value::Null)).is_err());
    assert_eq!(Payload::of(&Some(vec![None::<u8>])).unwrap().value(), Ok(Some(vec![None::<u8>])));
}

#[test]
fn whatever_depth_is_accepted_can_be_read() {
    let nested = |depth| (0..depth).fold(Value::Unit, |inner, _| Value::List(vec![inner]));
    assert_eq!(Payload::of(&nested(64)).unwrap().value(), Ok(nested(64)));
    assert!(Payload::of(&nested(65)).unwrap_err().to_string().contains("nested more than 128"));
}

#[test]
fn numbers_never_read_as_another_type() {
    for len in [0, 3, 100_000] {
        let floats = Payload::of(&vec![1.5_f32; len]).unwrap();
        assert_eq!(floats.value(), Ok(vec![1.5_f32; len]));
        assert_eq!(
            floats.value::<Vec<u32>>().unwrap_err().to_string(),
            "it was sent as a `Vec` of f32, and is no `alloc::vec::Vec<u32>`"
        );
        assert!(floats.value::<String>().is_err());
    }
    // Its one byte would be the MessagePack of 7.
    assert!(Payload::of(&vec![7_u8]).unwrap().value::<u8>().is_err());
}

#[test]
fn a_message_pack_array_reads_into_a_vec_of_numbers() {
    assert_eq!(Payload::of(&[1_u32, 2, 300]).unwrap().value(), Ok(vec![1_u32, 2, 300]));
    assert!(Payload::of(&"text").unwrap().value::<Vec<f32>>().is_err());
}

#[test]
fn a_lead_that_is_unknown_or_wrong_is_refused() {
    let changed = |at: usize, byte: u8| {
        let mut bytes = Payload::of(&vec![1_u32]).unwrap().bytes().to_vec();
        bytes[at] = byte;
        Payload::from(bytes).value::<Vec<u32>>().unwrap_err().to_string()
    };
    assert_eq!(changed(0, 2), "it is a pickle, which only Python can read");
    for byte in [0, 4, 15, 30, 255] {
        assert_eq!(changed(0, byte), format!("it has an encoding that is not known here ({byte})"));
    }
    assert_eq!(changed(1, 3), "it ends inside a number");
    assert_eq!([changed(1, 8), changed(8, 1)], ["the message ends too early"; 2]);
}

#[test]
fn a_small_call_needs_no_allocation() {
    let mut encoder = Encoder::default();
    encoder.put(&u64::MAX).unwrap();
    encoder.put(&vec![1.0_f32]).unwrap();
    assert!(matches!(encoder.finish().inline, super::inline::Inline::Few(..)));
}

#[test]
fn a_large_vec_that_is_moved_is_encoded_as_one_that_is_copied() {
    let values: Vec<f32> = (0..10_000_u16).map(f32::from).collect();
    let (mut encoder, mut moved) = (Encoder::default(), values.clone());
    let address = moved.as_ptr().cast();
    assert!(!encoder.move_numbers(&mut vec![1.0_f32]) && !encoder.move_numbers(&mut vec![true; 100_000]));
    assert!(encoder.move_numbers(&mut moved));
    let payload = encoder.finish();
    assert_eq!(payload.bytes(), Payload::of(&values).unwrap().bytes());
    assert_eq!(payload.blocks()[0].as_ptr(), address);
    assert_eq!(payload.value::<Vec<f32>>().unwrap(), values);
}

mod inner_vecs {
    use std::collections::VecDeque;

    use half::bf16;
    use serde::de::{Deserializer, SeqAccess, Visitor};

    use super::super::decoder::Untyped;
    use super::super::inner_vecs::WithStubs;
    use super::super::lead::Lead;
    use super::super::msgpack::{encode_value, parse, read_value};
    use super::*;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum Column {
        Bytes(Vec<u8>),
        Named { narrow: Option<Vec<bf16>>, indices: Vec<usize> },
        Rows(Vec<Vec<i32>>, Vec<f64>),
    }

    fn columns(len: usize) -> Vec<Column> {
        let narrow = Some((0..len).map(|at| bf16::from_f32(at as f32)).collect());
        let rows = (0..20).map(|row| (0..len as i32).map(|at| row - at).collect()).collect();
        vec![
            Column::Bytes((0..len).map(|at| at as u8).collect()),
            Column::Named { narrow, indices: (0..len).collect() },
            Column::Rows(rows, vec![0.1; len]),
        ]
    }

    #[test]
    fn they_arrive_unchanged_and_as_lists_for_a_reader_without_types() {
        for len in [0, 31, 32, 300, 9000] {
            let payload = Payload::of(&columns(len)).unwrap();
            assert!(payload.blocks().len() <= 17 && payload.value() == Ok(columns(len)));
            let plain = parse(&encode_value(&columns(len)).unwrap()).unwrap();
            let is_plain =
                |untyped: Untyped<'_>| Ok(matches!(untyped, Untyped::MessagePack(value) if value == plain));
            assert_eq!(Decoder::new(payload).take_untyped(is_plain), Ok(true));
        }
    }

    #[test]
    fn they_are_read_at_the_first_try() {
        let payload = Payload::of(&columns(256)).unwrap();
        let value = WithStubs::open(&payload.bytes()[Lead::LEN..]).unwrap();
        assert!(value.message_pack.len() < 1000);
        assert_eq!(read_value(&value), Ok(columns(256)));
        assert!(value.are_all_read());
    }

    #[test]
    fn any_type_that_could_read_a_list_still_does() {
        #[derive(Debug, PartialEq, Deserialize)]
        #[serde(untagged)]
        enum Either {
            Numbers(Vec<u32>),
            Bytes(serde_bytes::ByteBuf),
        }
        #[derive(Deserialize)]
        struct Doubled(#[serde(deserialize_with = "doubled")] Vec<u32>);
        fn doubled<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u32>, D::Error> {
            struct Doubling;
            impl<'de> Visitor<'de> for Doubling {
                type Value = Vec<u32>;
                fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    f.write_str("numbers")
                }
                fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<Vec<u32>, A::Error> {
                    std::iter::from_fn(|| values.next_element::<u32>().transpose())
                        .map(|one| one.inspect(|one| assert_eq!(*one, 700)).map(|one| 2 * one))
                        .collect()
                }
            }
            deserializer.deserialize_seq(Doubling)
        }
        for len in [100, 10_000] {
            let payload = Payload::of(&(vec![700_u32; len],)).unwrap();
            assert_eq!(payload.value(), Ok((vec![700_u64; len],)));
            assert_eq!(payload.value(), Ok((VecDeque::from(vec![700_u32; len]),)));
            assert_eq!(payload.value(), Ok((Either::Numbers(vec![700; len]),)));
            assert_eq!(payload.value::<(Doubled,)>().unwrap().0.0, vec![1400; len]);
            assert!(payload.value::<(Vec<u8>,)>().unwrap_err().to_string().contains("700"));
        }
    }

    #[test]
    fn no_damage_makes_the_reader_panic() {
        let payload = Payload::of(&(vec![1_u32; 64], vec![2_u16; 20_000])).unwrap();
        let mut refused = 0;
        for (at, byte) in (0..payload.bytes().len()).flat_map(|at| [(at, 1), (at, 255)]) {
            let mut bytes = payload.bytes().to_vec();
            bytes[at] = byte;
            let damaged = Payload::new(bytes, payload.blocks().to_vec());
            refused += usize::from(damaged.value::<(Vec<u32>, Vec<u16>)>().is_err());
        }
        assert!(refused > 100, "{refused}");
    }
}

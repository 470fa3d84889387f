//! No message changes unless the protocol's version does.
//!
//! Fields travel by position, so two of one type could swap with no change in a sample's bytes. So the file has each
//! type's fields as well. Both are found through `Deserialize`, which cannot leave a variant out.

mod file;

use std::net::{IpAddr, SocketAddr};

use rankwise_proto::element::{ElementKind, ReduceOp};
use rankwise_proto::encoding::{decode_message, encode_message};
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::exit_cause::ExitCause;
use rankwise_proto::messages::{
    agent, call, collective, directory, gateway, head, link, logs, peer, relay, span, stack, status, tally,
    worker,
};
use rankwise_proto::program::EntryPoint;
use rankwise_proto::resources::{Device, Hardware, Ranks, Strategy};
use rankwise_proto::schema::{ClassDeclaration, Language, Targets};
use rankwise_proto::state;
use rankwise_proto::version::Version;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_reflection::{ContainerFormat, Format, Named, Tracer, TracerConfig, VariantFormat};

fn list<T>(items: &[T], words: impl Fn(&T) -> String) -> String {
    items.iter().map(words).collect::<Vec<_>>().join(", ")
}

fn type_name(format: &Format) -> String {
    match format {
        Format::TypeName(name) => name.clone(),
        Format::Option(inner) => format!("Option<{}>", type_name(inner)),
        Format::Seq(inner) => format!("[{}]", type_name(inner)),
        Format::Map { key, value } => format!("Map<{}, {}>", type_name(key), type_name(value)),
        Format::Tuple(members) => format!("({})", list(members, type_name)),
        Format::TupleArray { content, size } => format!("[{}; {size}]", type_name(content)),
        primitive => format!("{primitive:?}").to_lowercase(),
    }
}

fn fields(fields: &[Named<Format>]) -> String {
    format!(" {{ {} }}", list(fields, |field| format!("{}: {}", field.name, type_name(&field.value))))
}

fn variant(Named { name, value }: &Named<VariantFormat>) -> String {
    match value {
        VariantFormat::NewType(inner) => format!("{name}({})", type_name(inner)),
        VariantFormat::Tuple(members) => format!("{name}({})", list(members, type_name)),
        VariantFormat::Struct(named) => format!("{name}{}", fields(named)),
        VariantFormat::Unit | VariantFormat::Variable(_) => name.clone(),
    }
}

/// A line for a struct, or one for each variant of an enum.
fn definition(name: &str, container: &ContainerFormat) -> Vec<String> {
    match container {
        ContainerFormat::UnitStruct => vec![name.to_owned()],
        ContainerFormat::NewTypeStruct(inner) => vec![format!("{name}({})", type_name(inner))],
        ContainerFormat::TupleStruct(members) => vec![format!("{name}({})", list(members, type_name))],
        ContainerFormat::Struct(named) => vec![format!("{name}{}", fields(named))],
        ContainerFormat::Enum(variants) => {
            variants.values().map(|one| format!("{name}::{}", variant(one))).collect()
        }
    }
}

/// A line with the bytes of each variant, or of the struct.
fn samples<T: Serialize + DeserializeOwned>(tracer: &mut Tracer) -> Vec<String> {
    let (format, values) = tracer.trace_simple_type::<T>().unwrap();
    let line = |value: &T| {
        let bytes = encode_message(value).unwrap();
        assert_eq!(encode_message(&decode_message::<T>(&bytes).unwrap()).unwrap(), bytes);
        format!("{} = {}", type_name(&format), file::hex(&bytes))
    };
    values.iter().map(line).collect()
}

/// Every message, after the enums within it. One that is missing here fails the test by its name.
const TYPES: &[fn(&mut Tracer) -> Vec<String>] = &[
    samples::<Version>,
    samples::<IpAddr>,
    samples::<SocketAddr>,
    samples::<ErrorKind>,
    samples::<ElementKind>,
    samples::<ReduceOp>,
    samples::<ExitCause>,
    samples::<EntryPoint>,
    samples::<Device>,
    samples::<Hardware>,
    samples::<Ranks>,
    samples::<Strategy>,
    samples::<span::SpanKind>,
    samples::<stack::Stack>,
    samples::<status::RankState>,
    samples::<link::Content>,
    samples::<link::Packet>,
    samples::<Targets>,
    samples::<Language>,
    samples::<state::StateLayout>,
    samples::<state::StateFile>,
    samples::<ClassDeclaration>,
    samples::<call::Action>,
    samples::<call::CollectiveScope>,
    samples::<call::Signal>,
    samples::<call::Export>,
    samples::<call::ReplyKind>,
    samples::<call::Request>,
    samples::<call::Reply>,
    samples::<relay::Down>,
    samples::<relay::Up>,
    samples::<directory::Found>,
    samples::<worker::StopMode>,
    samples::<worker::Identity>,
    samples::<worker::ToWorker>,
    samples::<worker::FromWorker>,
    samples::<collective::Operation>,
    samples::<tally::Tally>,
    samples::<tally::Decision>,
    samples::<peer::Sequence>,
    samples::<peer::CommunicatorId>,
    samples::<peer::Channel>,
    samples::<peer::Absence>,
    samples::<peer::Greeting>,
    samples::<peer::WantedItems>,
    samples::<peer::PeerMessage>,
    samples::<agent::Fault>,
    samples::<agent::OutputChannel>,
    samples::<agent::Ask>,
    samples::<agent::Answer>,
    samples::<agent::Hello>,
    samples::<agent::ToAgent>,
    samples::<agent::FromAgent>,
    samples::<gateway::Layout>,
    samples::<gateway::CallEvent>,
    samples::<gateway::ToGateway>,
    samples::<gateway::FromGateway>,
    samples::<gateway::Welcome>,
    samples::<status::JobEvent>,
    samples::<logs::LogQuery>,
    samples::<logs::LogRequest>,
    samples::<logs::LogReply>,
    samples::<head::Opening>,
    samples::<head::Want>,
    samples::<Result<head::Grant, Box<Report>>>,
    samples::<head::ToHead>,
    samples::<head::FromHead>,
];

#[test]
fn the_messages_are_those_of_the_protocol() {
    let mut tracer = Tracer::new(TracerConfig::default());
    let samples: Vec<String> = TYPES.iter().flat_map(|samples| samples(&mut tracer)).collect();
    let registry = tracer.registry().expect("every enum should be in `TYPES`");
    let definitions = registry.iter().flat_map(|(name, container)| definition(name, container));
    file::compare(&definitions.chain(samples).collect::<Vec<_>>());
}

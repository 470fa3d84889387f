//! A call's arguments, until it is known how many ranks get them.

use rankwise_core::plan::Division;
use rankwise_proto::schema::Name;
use rankwise_transport::payload::{CodecError, Encoder, Payload};
use rankwise_worker::value::ValueCodec;

use super::columns::{self, Measure, common_count};
use super::split::{Split, SplitError};

/// Why the arguments cannot be sent.
pub struct Unsendable(pub String);

/// Encodes arguments one after another.
#[derive(Default)]
pub struct Packer(Encoder);

impl Packer {
    /// Appends one.
    ///
    /// # Errors
    /// When it would not arrive unchanged.
    pub fn put<T>(mut self, name: &str, codec: ValueCodec<T>, value: &T) -> Result<Self, Unsendable> {
        put(&mut self.0, name, &codec, value).map(|()| self)
    }

    /// The payload.
    ///
    /// # Errors
    /// Never. It ends a chain of calls that may fail.
    pub fn finish(self) -> Result<Payload, Unsendable> {
        Ok(self.0.finish())
    }
}

fn put<T>(encoder: &mut Encoder, name: &str, codec: &ValueCodec<T>, value: &T) -> Result<(), Unsendable> {
    (codec.put)(encoder, value).map_err(|cause| refusal(name, &cause))
}

fn refusal(name: &str, cause: &CodecError) -> Unsendable {
    Unsendable(format!("argument `{name}` cannot be sent: {cause}"))
}

#[expect(clippy::needless_pass_by_value, reason = "it is for `map_err`")]
fn uncuttable(cause: SplitError) -> Unsendable {
    Unsendable(cause.to_string())
}

/// One argument of a sliced call.
pub trait Column: Send {
    /// Its number of items.
    ///
    /// # Errors
    /// When it contradicts itself.
    fn measure(&self) -> Result<Measure, SplitError>;

    /// Appends each rank's part to that rank's encoder.
    ///
    /// # Errors
    /// When it cannot be cut or sent.
    fn deal(self: Box<Self>, sizes: &[usize], encoders: &mut [Encoder]) -> Result<(), Unsendable>;

    /// Whether every rank gets all of it.
    fn is_whole(&self) -> bool;

    /// Cuts it into columns with so many items each.
    ///
    /// # Errors
    /// When it cannot be cut.
    fn cut(self: Box<Self>, sizes: &[usize]) -> Result<Vec<Box<dyn Column>>, Unsendable>;
}

pub(crate) struct CutColumn<T> {
    pub name: Name,
    pub codec: ValueCodec<T>,
    pub value: T,
}

impl<T: Split + Send + 'static> Column for CutColumn<T> {
    fn is_whole(&self) -> bool {
        false
    }

    fn cut(self: Box<Self>, sizes: &[usize]) -> Result<Vec<Box<dyn Column>>, Unsendable> {
        let Self { name, codec, value } = *self;
        let mut cut: Vec<Box<dyn Column>> = Vec::new();
        for value in columns::cut_exactly(&name, value, sizes).map_err(uncuttable)? {
            cut.push(Box::new(Self { name: name.clone(), codec, value }));
        }
        Ok(cut)
    }

    fn measure(&self) -> Result<Measure, SplitError> {
        Measure::items(self.name.clone(), &self.value)
    }

    fn deal(self: Box<Self>, sizes: &[usize], encoders: &mut [Encoder]) -> Result<(), Unsendable> {
        let Self { name, codec, value } = *self;
        if let Some(dealt) = (codec.deal_numbers)(&value, sizes, encoders) {
            return dealt.map_err(|cause| refusal(&name, &cause));
        }
        let parts = columns::cut_exactly(&name, value, sizes).map_err(uncuttable)?;
        parts.into_iter().zip(encoders).try_for_each(|(part, encoder)| put(encoder, &name, &codec, &part))
    }
}

pub(crate) struct WholeColumn<T> {
    pub name: Name,
    pub codec: ValueCodec<T>,
    pub value: T,
}

impl<T: Send + 'static> Column for WholeColumn<T> {
    fn is_whole(&self) -> bool {
        true
    }

    fn cut(self: Box<Self>, _: &[usize]) -> Result<Vec<Box<dyn Column>>, Unsendable> {
        Ok(vec![self])
    }

    fn measure(&self) -> Result<Measure, SplitError> {
        Ok(Measure::Any)
    }

    fn deal(self: Box<Self>, _: &[usize], encoders: &mut [Encoder]) -> Result<(), Unsendable> {
        let encoded = Packer::default().put(&self.name, self.codec, &self.value)?.finish()?;
        encoders.iter_mut().for_each(|encoder| encoder.append(&encoded));
        Ok(())
    }
}

/// What the ranks get.
pub(crate) enum Encoded {
    Same(Payload),
    Each {
        payloads: Vec<Payload>,
        /// Each rank's number of items, if the call was sliced.
        item_counts: Option<Vec<usize>>,
    },
    Chunks(Chunks),
}

impl Encoded {
    /// None for chunks.
    pub fn payloads_mut(&mut self) -> &mut [Payload] {
        match self {
            Self::Same(payload) => std::slice::from_mut(payload),
            Self::Each { payloads, .. } => payloads,
            Self::Chunks(_) => &mut [],
        }
    }

    /// Undoes [`Chunks::into_parts`]. `None` unless the numbers fit each other.
    pub fn of_chunks(lengths: &[usize], parts: Vec<Payload>, item_counts: Vec<usize>) -> Option<Self> {
        let count = item_counts.len();
        // Where there is only one argument, its parts are taken and not copied.
        let fits = lengths.contains(&count) && lengths.iter().all(|length| [1, count].contains(length));
        let fits = fits && count > 1 && lengths.iter().sum::<usize>() == parts.len();
        let mut parts = parts.into_iter();
        let columns = lengths.iter().map(|&length| parts.by_ref().take(length).collect()).collect();
        fits.then_some(Self::Chunks(Chunks { columns, item_counts }))
    }
}

/// How many chunks of a column are being encoded at one time.
const CHUNKS_AT_ONCE: usize = 4096;

/// The arguments of a balanced call. A chunk's payload is put together only when it is needed, so that what goes to
/// every chunk is held once.
pub(crate) struct Chunks {
    /// For each argument: one part for all chunks, or one for each.
    columns: Vec<Vec<Payload>>,
    pub item_counts: Vec<usize>,
}

impl Chunks {
    fn encode(columns: Vec<Box<dyn Column>>, item_counts: Vec<usize>) -> Result<Self, Unsendable> {
        let mut encoded = Vec::new();
        for column in columns {
            let sizes = if column.is_whole() { &[0][..] } else { &item_counts };
            let stretches: Vec<usize> =
                sizes.chunks(CHUNKS_AT_ONCE).map(|sizes| sizes.iter().sum()).collect();
            let stretches = if stretches.len() == 1 { vec![column] } else { column.cut(&stretches)? };
            let mut parts = Vec::with_capacity(sizes.len());
            for (stretch, sizes) in stretches.into_iter().zip(sizes.chunks(CHUNKS_AT_ONCE)) {
                let mut encoders: Vec<Encoder> = sizes.iter().map(|_| Encoder::default()).collect();
                stretch.deal(sizes, &mut encoders)?;
                parts.extend(encoders.into_iter().map(Encoder::finish));
            }
            encoded.push(parts);
        }
        Ok(Self { columns: encoded, item_counts })
    }

    /// What a chunk's payload is made of.
    pub fn parts(&self, position: usize) -> impl Iterator<Item = &Payload> {
        self.columns.iter().map(move |parts| &parts[position.min(parts.len() - 1)])
    }

    /// How many parts each argument has, and all of those.
    pub fn into_parts(self) -> (Vec<usize>, Vec<Payload>) {
        (self.columns.iter().map(Vec::len).collect(), self.columns.into_iter().flatten().collect())
    }

    /// Each may be taken once.
    pub fn take(&mut self, position: usize) -> Payload {
        if let [only] = &mut self.columns[..] {
            return std::mem::take(&mut only[position]);
        }
        let mut encoder = Encoder::default();
        for parts in &mut self.columns {
            match &mut parts[..] {
                [for_all] => encoder.append(for_all),
                each => encoder.append(&std::mem::take(&mut each[position])),
            }
        }
        encoder.finish()
    }
}

/// The arguments of one call.
pub struct Arguments(Box<dyn FnOnce(Division) -> Result<Encoded, Unsendable> + Send>);

impl Arguments {
    pub(crate) fn none() -> Self {
        Self::same(|| Ok(Payload::default()))
    }

    /// As a client has cut them.
    pub(crate) fn encoded(encoded: Encoded) -> Self {
        Self(Box::new(|division| match (&encoded, division) {
            (Encoded::Each { payloads, .. }, Division::Even { takers }) if payloads.len() != takers => {
                Err(Unsendable("the group's size has changed since they were cut".to_owned()))
            }
            _ => Ok(encoded),
        }))
    }

    /// The same for every rank.
    pub fn same(pack: impl FnOnce() -> Result<Payload, Unsendable> + Send + 'static) -> Self {
        Self(Box::new(|_| pack().map(Encoded::Same)))
    }

    /// As the user's own function deals them.
    pub fn custom<A: Send + 'static>(
        arguments: A,
        dispatch: fn(usize, usize, &A) -> A,
        pack: fn(A) -> Result<Payload, Unsendable>,
    ) -> Self {
        Self::each(Box::new(move |ranks, rank| pack(dispatch(ranks, rank, &arguments))))
    }

    /// What `pack` gives for the number of ranks, and each of them.
    pub fn each(pack: Box<dyn Fn(usize, usize) -> Result<Payload, Unsendable> + Send>) -> Self {
        Self(Box::new(move |division| {
            let ranks = division.takers();
            let payloads = (0..ranks).map(|rank| pack(ranks, rank)).collect::<Result<_, _>>()?;
            Ok(Encoded::Each { payloads, item_counts: None })
        }))
    }

    /// Cut into contiguous parts.
    pub fn sliced(_: impl CutsSomething, columns: Vec<Box<dyn Column>>) -> Self {
        Self::of_columns(columns, "mark one `#[whole]`")
    }

    /// As [`Self::sliced`]. `to_keep_whole` says how the user keeps an argument from being cut.
    pub fn of_columns(columns: Vec<Box<dyn Column>>, to_keep_whole: &'static str) -> Self {
        Self(Box::new(move |division| {
            let measures = columns.iter().map(|column| column.measure()).collect::<Result<Vec<_>, _>>();
            let count = measures.and_then(common_count).map_err(|cause| {
                Unsendable(format!(
                    "{cause}; give them equal lengths, or {to_keep_whole} to send it to every rank"
                ))
            })?;
            let sizes = division.item_counts(count.unwrap_or(0));
            if matches!(division, Division::Chunks { .. }) && sizes.len() > 1 {
                return Chunks::encode(columns, sizes).map(Encoded::Chunks);
            }
            let mut encoders: Vec<Encoder> = sizes.iter().map(|_| Encoder::default()).collect();
            columns.into_iter().try_for_each(|column| column.deal(&sizes, &mut encoders))?;
            Ok(Encoded::Each {
                payloads: encoders.into_iter().map(Encoder::finish).collect(),
                item_counts: Some(sizes),
            })
        }))
    }

    pub(crate) fn encode(self, division: Division) -> Result<Encoded, Unsendable> {
        self.0(division)
    }
}

/// Holds when some argument is cut.
#[diagnostic::on_unimplemented(
    message = "`dispatch = \"slice\"` has no argument to cut",
    label = "no argument implements `Split`",
    note = "take a `Vec<T>` or another `Split` type, or use `dispatch = \"all\"`"
)]
pub trait CutsSomething {}

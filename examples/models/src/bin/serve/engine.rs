//! One replica of the model. Its loop makes one token for every open request in each step.

use std::sync::mpsc;

use candle_transformers::generation::LogitsProcessor;
use rankwise::{Context, Stream, worker};
use rankwise_models::hub::Files;
use rankwise_models::llama::{Llama, Sequence};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub end: u32,
    pub max_tokens: usize,
    pub temperature: f64,
    pub top_p: Option<f64>,
    pub seed: u64,
}

/// A token, and the replica that made it.
pub type Token = (u32, usize);

struct Open {
    request: Request,
    sequence: Sequence,
    picker: LogitsProcessor,
    /// It holds at most `max_tokens`, and closes when the caller drops its stream.
    tokens: UnboundedSender<Result<Token, String>>,
}

fn step(model: &Llama, open: &mut [Open], replica: usize) -> anyhow::Result<()> {
    let logits = model.step(&mut open.iter_mut().map(|open| &mut open.sequence).collect::<Vec<_>>(), None)?;
    for (open, logits) in open.iter_mut().zip(logits) {
        let token = open.picker.sample(&logits)?;
        open.sequence.tokens.push(token);
        let _ = open.tokens.send(Ok((token, replica)));
    }
    Ok(())
}

/// Requests join and leave between steps.
fn run(model: &Llama, arrivals: &mpsc::Receiver<Open>, replica: usize) {
    let mut open: Vec<Open> = Vec::new();
    loop {
        if open.is_empty() {
            let Ok(first) = arrivals.recv() else { return };
            open.push(first);
        }
        open.extend(arrivals.try_iter());
        if let Err(cause) = step(model, &mut open, replica) {
            open.drain(..).for_each(|open| drop(open.tokens.send(Err(cause.to_string()))));
        }
        open.retain(|Open { request, sequence, tokens, .. }| {
            let made = sequence.tokens.len() - request.prompt.len();
            let is_done = made >= request.max_tokens || sequence.tokens.last() == Some(&request.end);
            if !is_done && tokens.is_closed() {
                println!("a request was aborted after {made} tokens");
            }
            !is_done && !tokens.is_closed()
        });
    }
}

pub struct Engine(mpsc::Sender<Open>);

#[worker]
impl Engine {
    fn new(ctx: &Context, files: Files) -> anyhow::Result<Self> {
        let (model, replica, (requests, arrivals)) =
            (Llama::load(ctx, &files, false)?, ctx.rank(), mpsc::channel());
        // Started here, so that a replica that is restarted has its loop again.
        std::thread::spawn(move || run(&model, &arrivals, replica));
        println!("replica {replica} is ready, as process {}", std::process::id());
        Ok(Self(requests))
    }

    /// The limit is the largest batch. Further requests wait for the first replica that has room.
    #[function(execute = "any", concurrent = 16)]
    fn generate(&self, request: Request) -> anyhow::Result<impl Stream<Item = Result<Token, String>>> {
        let ((tokens, mut stream), picker) = (
            unbounded_channel(),
            LogitsProcessor::new(request.seed, Some(request.temperature), request.top_p),
        );
        let open = Open { sequence: request.prompt.clone().into(), request, picker, tokens };
        self.0.send(open).map_err(|_| anyhow::anyhow!("the engine's loop has ended"))?;
        Ok(futures::stream::poll_fn(move |cx| stream.poll_recv(cx)))
    }
}

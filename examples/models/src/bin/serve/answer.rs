//! A request's tokens as text that is safe to send: whole characters, and nothing of a stop string.

use std::sync::Arc;

use rankwise::Streaming;
use rankwise_models::chat::Chat;
use serde::Serialize;

use crate::engine::Token;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    Stop,
    Length,
}

/// Dropping it aborts the request.
pub struct Answer {
    stream: Streaming<Token>,
    chat: Arc<Chat>,
    stops: Vec<String>,
    sent: usize,
    pub tokens: Vec<u32>,
    pub replica: usize,
    pub finish: Option<Finish>,
}

impl Answer {
    pub fn new(stream: Streaming<Token>, chat: Arc<Chat>, mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stream, chat, stops, sent: 0, tokens: Vec::new(), replica: 0, finish: None }
    }

    /// The text that the next token adds, which may be none. With the last, `finish` is set.
    pub async fn next(&mut self) -> anyhow::Result<String> {
        match self.stream.next().await.transpose()? {
            Some((token, replica)) => {
                self.tokens.push(token);
                (self.replica, self.finish) = (replica, (token == self.chat.end).then_some(Finish::Stop));
            }
            None => self.finish = Some(Finish::Length),
        }
        let text = self.chat.decode(&self.tokens)?;
        let stop = self
            .stops
            .iter()
            .filter_map(|stop| text.find(stop))
            .min()
            .inspect(|_| self.finish = Some(Finish::Stop));
        let whole = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let may_become_a_stop = |at: &usize| self.stops.iter().any(|stop| stop.starts_with(&whole[*at..]));
        let end = match self.finish {
            Some(_) => stop.unwrap_or(text.len()),
            None => whole.char_indices().map(|(at, _)| at).find(may_become_a_stop).unwrap_or(whole.len()),
        };
        let start = self.sent;
        self.sent = start.max(end);
        Ok(text.get(start..self.sent).unwrap_or_default().to_owned())
    }
}

//! Turns records into tokens, and says which of those the loss counts.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use serde::Serialize;
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{DecoderWrapper, NormalizerWrapper};

use super::chat::Template;
use super::records::{Message, Record};
use crate::hub::read_json;

pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Its error matters only to conversations.
    template: Option<Result<Template, String>>,
    end_of_text: Option<u32>,
    special: Vec<(u32, String)>,
    words: usize,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Example {
    pub tokens: Vec<u32>,
    /// For each token, whether the loss counts how well it was predicted. The first cannot be.
    pub counted: Vec<bool>,
}

impl Tokenizer {
    /// `words` is how many the model has.
    pub(crate) fn read(folder: &Path, words: usize) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let inner = tokenizers::Tokenizer::from_file(&path).map_err(Error::from_boxed);
        let mut inner = inner.with_context(|| format!("cannot read {}", path.display()))?;
        inner.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;

        let (config, older) = (
            read_json(folder, "tokenizer_config.json")?,
            read_json(folder, "special_tokens_map.json")?,
        );
        if config["tokenizer_class"].as_str().is_some_and(|it| it.starts_with("LlamaTokenizer"))
            && !is_byte_level(&inner)
        {
            place_spaces_as_llama(&mut inner, &config);
        }
        let token = |name: &str| {
            let text = [&config, &older]
                .into_iter()
                .find_map(|it| it[name].as_str().or(it[name]["content"].as_str()));
            text.map(str::to_owned)
        };
        let named = ["bos_token", "eos_token", "unk_token", "pad_token"].into_iter();
        let named = named.filter_map(|name| Some((name.to_owned(), token(name)?))).collect();
        let template = template_in(folder, &config)?
            .map(|it| Template::new(&it, named).map_err(|error| format!("{error:#}")));
        let end_of_text = token("eos_token").and_then(|it| inner.token_to_id(&it));
        let special = inner
            .get_added_tokens_decoder()
            .into_iter()
            .filter(|(id, it)| it.special || Some(*id) == end_of_text);
        let special = special.map(|(id, token)| (id, token.content)).collect();
        Ok(Self { inner, template, end_of_text, special, words })
    }

    pub(super) fn example(&self, record: &Record) -> Result<Example> {
        let mut example = match (record, &self.template) {
            (Record::Chat { messages, first_counted }, _) => {
                self.conversation(messages, *first_counted)?
            }
            (Record::Completion { prompt, completion }, Some(_)) => self.conversation(
                &[Message::new("user", prompt), Message::new("assistant", completion)],
                0,
            )?,
            (Record::Completion { prompt, completion }, None) => {
                self.document(&format!("{prompt}{completion}"), prompt.len())?
            }
            (Record::Text(text), _) => self.document(text, 0)?,
        };
        let unknown = example.tokens.iter().find(|&&id| id as usize >= self.words);
        ensure!(
            unknown.is_none(),
            "the tokenizer gives the token {}, and the model has only {} words",
            unknown.unwrap_or(&0),
            self.words
        );
        example.counted.iter_mut().take(1).for_each(|first| *first = false);
        Ok(example)
    }

    /// Whether the model has finished its answer with this token.
    pub(crate) fn is_special(&self, token: u32) -> bool {
        self.special.iter().any(|(id, _)| *id == token)
    }

    pub(crate) fn text(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(Error::from_boxed)
    }

    /// An answer counts with the special token that ends its turn, so that the model learns to stop.
    fn conversation(&self, messages: &[Message], first_counted: usize) -> Result<Example> {
        let template = self
            .template
            .as_ref()
            .context("the model has no chat template. Take its instruct variant, or give `text`")?;
        let (text, mut answers) = template
            .as_ref()
            .map_err(|it| Error::msg(it.clone()))?
            .apply(messages, first_counted)?;
        for answer in &mut answers {
            let rest = text[answer.end..].trim_start();
            let ends = self.special.iter().filter(|(_, token)| rest.starts_with(token));
            answer.end = ends
                .map(|(_, token)| text.len() - rest.len() + token.len())
                .max()
                .unwrap_or(answer.end);
        }
        self.encode(&text, false, &answers)
    }

    /// It counts from the byte `start` on.
    fn document(&self, text: &str, start: usize) -> Result<Example> {
        let mut example = self.encode(text, true, std::slice::from_ref(&(start..usize::MAX)))?;
        if let Some(end) =
            self.end_of_text.filter(|end| !text.is_empty() && example.tokens.last() != Some(end))
        {
            example.tokens.push(end);
            example.counted.push(true);
        }
        Ok(example)
    }

    fn encode(
        &self,
        text: &str,
        adds_special_tokens: bool,
        counted: &[Range<usize>],
    ) -> Result<Example> {
        let encoding = self.inner.encode(text, adds_special_tokens).map_err(Error::from_boxed)?;
        // Some tokenizers give white space no bytes of its own.
        let overlaps = |&(start, end): &(usize, usize)| {
            counted.iter().any(|it| start < it.end && it.start < end.max(start + 1))
        };
        Ok(Example {
            tokens: encoding.get_ids().to_vec(),
            counted: encoding.get_offsets().iter().map(overlaps).collect(),
        })
    }
}

fn is_byte_level(tokenizer: &tokenizers::Tokenizer) -> bool {
    matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_)))
}

/// The file of such a tokenizer may put a space after each special token, which `transformers` does only for `legacy`.
fn place_spaces_as_llama(tokenizer: &mut tokenizers::Tokenizer, config: &Value) {
    let scheme = match (config["add_prefix_space"].as_bool(), config["legacy"].as_bool()) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    tokenizer
        .with_normalizer(None::<NormalizerWrapper>)
        .with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
}

fn template_in(folder: &Path, config: &Value) -> Result<Option<String>> {
    let path = folder.join("chat_template.jinja");
    if path.exists() {
        return std::fs::read_to_string(&path)
            .map(Some)
            .with_context(|| format!("cannot read {}", path.display()));
    }
    let mut named = config["chat_template"].as_array().into_iter().flatten();
    let template = named
        .find(|it| it["name"] == "default")
        .map_or(&config["chat_template"], |it| &it["template"]);
    Ok(template.as_str().map(str::to_owned))
}

impl Example {
    /// How many tokens the model runs on, which is all but the last.
    pub(crate) fn len(&self) -> usize {
        self.tokens.len().saturating_sub(1)
    }

    pub(crate) fn counted_len(&self) -> usize {
        self.counted.iter().filter(|&&is_counted| is_counted).count()
    }

    /// Examples of up to `len`, each of which starts with the last token of the one before.
    pub(super) fn pieces(&self, len: usize) -> impl Iterator<Item = Self> {
        (0..self.len()).step_by(len).map(move |start| {
            let end = self.len().min(start + len);
            Self {
                tokens: self.tokens[start..=end].to_vec(),
                counted: [&[false], &self.counted[start + 1..=end]].concat(),
            }
        })
    }
}

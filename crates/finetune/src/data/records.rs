//! Reads a file of examples as people save it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::Value;

use super::parquet;

const COLUMNS: [&str; 5] = ["messages", "prompt", "completion", "text", "tools"];

/// Things or an error, each with its place in a file.
type Placed<T> = Result<Vec<(String, T)>, (String, anyhow::Error)>;

#[derive(Debug, PartialEq)]
pub(super) enum Record {
    /// The loss counts what the assistant says from message `first_counted` on.
    Chat {
        messages: Vec<Message>,
        first_counted: usize,
    },
    Completion {
        prompt: String,
        completion: String,
    },
    Text(String),
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct Message {
    pub(super) role: String,
    pub(super) content: String,
}

/// Each record, with what follows the file's name where an error is about it.
pub(super) fn read(path: &Path) -> Result<Vec<(String, Record)>> {
    let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let named = |(place, error): (String, anyhow::Error)| {
        error.context(format!("{}{place}", path.display()))
    };
    if ending == "parquet" {
        let rows = parquet::rows(path, &COLUMNS)
            .with_context(|| format!("cannot read {}", path.display()))?;
        return records(numbered("row", rows)).map_err(named);
    }
    let is_other = ["arrow", "csv", "tsv", "gz", "zst", "zip"].contains(&&*ending);
    ensure!(
        !is_other,
        "{} is a .{ending} file, which is not implemented. Give JSON lines, Parquet or plain text",
        path.display()
    );
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text =
        text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace("\n\u{feff}", "\n");
    // Whatever its name, nobody means to learn a file of records as one text.
    let first_line = text.trim_start().lines().next().unwrap_or_default();
    let is_json = ending.contains("json")
        || serde_json::from_str(first_line).is_ok_and(|it: Value| it.is_object());
    match is_json {
        true => parse(&text).and_then(records).map_err(named),
        false => Ok(vec![(String::new(), Record::Text(text))]),
    }
}

fn numbered(unit: &str, values: Vec<Value>) -> Vec<(String, Value)> {
    values
        .into_iter()
        .zip(1..)
        .map(|(value, number)| (format!(", {unit} {number}"), value))
        .collect()
}

fn parse(text: &str) -> Placed<Value> {
    let line = |number| format!(", line {number}");
    if text.trim_start().starts_with('[') {
        let all: Vec<Value> =
            serde_json::from_str(text).map_err(|error| (line(error.line()), error.into()))?;
        Ok(numbered("item", all))
    } else {
        // A value may be indented, and so take several lines. It is named by its first.
        let mut stream = serde_json::Deserializer::from_str(text).into_iter();
        let (mut values, mut start, mut number) = (Vec::new(), 0, 1);
        loop {
            let next = text.len() - text[stream.byte_offset()..].trim_start().len();
            number += text[start..next].matches('\n').count();
            start = next;
            match stream.next() {
                Some(Ok(value)) => values.push((line(number), value)),
                Some(Err(error)) => return Err((line(number), error.into())),
                None => return Ok(values),
            }
        }
    }
}

fn records(values: Vec<(String, Value)>) -> Placed<Record> {
    let record = |(place, value): (String, Value)| match Record::of(&value) {
        Ok(record) => Ok((place, record)),
        Err(error) => Err((place, error)),
    };
    values.into_iter().map(record).collect()
}

impl Record {
    fn of(value: &Value) -> Result<Self> {
        let [messages, prompt, completion, text, tools] = COLUMNS.map(|name| &value[name]);
        ensure!(is_absent(tools), "`tools` is not implemented");
        let (messages, first_counted) = match (messages, prompt, completion, text) {
            (Value::Array(messages), ..) => (messages.clone(), 0),
            (Value::Null, Value::Array(prompt), Value::Array(completion), _) => {
                ([&prompt[..], completion].concat(), prompt.len())
            }
            (Value::Null, Value::String(prompt), Value::String(completion), _) => {
                return Ok(Self::Completion {
                    prompt: prompt.clone(),
                    completion: completion.clone(),
                });
            }
            (Value::Null, _, Value::Null, Value::String(text)) => {
                return Ok(Self::Text(text.clone()));
            }
            _ => {
                let names = value.as_object().into_iter().flat_map(|it| it.keys());
                bail!(
                    "it needs a list of `messages`, a `prompt` and a `completion`, or a `text`, and its members \
                     are {:?}. Each example must be a line of the file, or an item of its outermost array",
                    Vec::from_iter(names.take(8))
                )
            }
        };
        let message = |(value, number): (&Value, usize)| {
            Message::of(value).with_context(|| format!("message {number}"))
        };
        let messages: Vec<_> = messages.iter().zip(1..).map(message).collect::<Result<_>>()?;
        ensure!(
            messages[first_counted..].iter().any(Message::is_answer),
            "no message has the `role` \"assistant\""
        );
        Ok(Self::Chat { messages, first_counted })
    }
}

impl Message {
    pub(super) fn new(role: &str, content: &str) -> Self {
        Self { role: role.to_owned(), content: content.to_owned() }
    }

    pub(super) fn is_answer(&self) -> bool {
        self.role == "assistant"
    }

    fn of(value: &Value) -> Result<Self> {
        for name in
            ["tool_calls", "function_call", "reasoning_content", "reasoning", "thinking", "weight"]
        {
            ensure!(is_absent(&value[name]), "`{name}` is not implemented");
        }
        let [role, content] = ["role", "content"].map(|name| {
            value[name].as_str().with_context(|| format!("it needs a `{name}` that is text"))
        });
        let (role, roles) = (role?, ["system", "developer", "user", "assistant", "tool"]);
        ensure!(roles.contains(&role), "the `role` {role:?} is none of {}", roles.join(", "));
        Ok(Self::new(role, content?))
    }
}

/// A table that is written as JSON has every column in every row.
fn is_absent(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}
